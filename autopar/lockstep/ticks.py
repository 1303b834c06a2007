"""Puts the jobs of a loop on ticks, which all ranks take together. Transfers end each tick."""

import collections
from collections.abc import Mapping, Sequence

from autopar.cost.ops import work
from autopar.pipeline.buffers import Buffer
from autopar.pipeline.execution import Instruction
from autopar.pipeline.jobs import JobProgram

Turn = tuple[JobProgram, int]
"""A job on one micro-batch, with its transfers."""


def assign_ticks(instructions: Sequence[Instruction], ranks: Sequence[int]) -> dict[Turn, int]:
    """The tick of each turn, keeping each rank's order. `ranks` has the rank of each stage.

    A tick lasts as long as its slowest rank. If it holds a job of each kind, short jobs do not
    wait for long ones, but transfers wait longer. Which is better depends on the schedule.
    """
    costs = {
        step.job: sum(map(work, step.job.ops)) for step in {s.job: s for s in instructions}.values()
    }

    def length(ticks: Mapping[Turn, int]) -> tuple[int, int]:
        busy: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for (job, _), tick in ticks.items():
            busy[tick][ranks[job.site.stage]] += costs[job]
        return sum(max(loads.values()) for loads in busy.values()), len(busy)

    return min((_ticks(instructions, ranks, shares) for shares in (False, True)), key=length)


def _ticks(
    instructions: Sequence[Instruction], ranks: Sequence[int], shares: bool
) -> dict[Turn, int]:
    ticks: dict[Turn, int] = {}
    arrives: dict[Buffer, int] = {}
    last: dict[int, tuple[int, int]] = {}  # Each rank's latest tick, and kind of job.
    for step in instructions:
        turn, rank, kind = (
            (step.job, step.micro_batch),
            ranks[step.job.site.stage],
            step.job.site.kind,
        )
        if turn not in ticks:
            tick, earlier = last.get(rank, (-1, kind))
            tick += not (shares and kind > earlier)
            ticks[turn] = max([tick, *(arrives.get(buffer, 0) for buffer in step.inputs)])
            last[rank] = ticks[turn], kind
        if step.is_transfer:
            arrives.update(dict.fromkeys(step.outputs, ticks[turn] + 1))
    return ticks
