"""What an execution will cost: traffic, memory and idle time, from shapes alone."""

import dataclasses
from collections.abc import Iterator

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.programs import durations
from autopar.cost.ops import trip_count
from autopar.cost.seconds import work
from autopar.ir import primitives
from autopar.ir.program import Op, Program
from autopar.layout.mesh import PIPELINE_AXIS, stage_axis
from autopar.resharding.functions import changed_axes
from autopar.resharding.search import Move
from autopar.rules.registry import rule_for
from autopar.schedules.schedule import simulate


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange between devices.

    Attributes:
        kind: `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, or `send` between stages.
        axes: The mesh axes that it runs along.
        bytes: What one device sends each time.
        times: How often it runs per step. The trips of a `while` loop count as one.
        source: The user's line that needs it.
        stage: The stage that runs it, or that sends. One past the last is the whole mesh.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    times: int
    source: str
    stage: int


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An op that runs whole on every device of its stage, for want of a rule."""

    name: str
    source: str


def collectives(execution: Execution) -> list[Collective]:
    def within(op: Op, times: int, stage: int) -> Iterator[Collective]:
        for region in op.regions:
            for inner in region.ops:
                yield from within(inner, times * trip_count(op), stage)
        if op.name not in primitives.RESHARDS:
            return
        move, (value,) = Move.of(op), op.inputs
        if sent := round(move.sent(value.shape) * value.dtype.itemsize):
            crosses = op.name == primitives.TRANSFER
            between = (stage_axis(move.src.mesh) or PIPELINE_AXIS,)
            axes = between if crosses else changed_axes(move.src, move.dst)
            yield Collective(
                "send" if crosses else move.func.kind, axes, sent, times, op.source, stage
            )

    return [
        found
        for op in execution.program.ops
        for found in within(op, execution.micro_batches if op.site.in_loop else 1, op.site.stage)
    ]


def fallbacks(program: Program) -> list[Fallback]:
    unknown = (op for op in program.walk() if op.primitive and not op.regions and not rule_for(op))
    return list(dict.fromkeys(Fallback(op.name, op.source) for op in unknown))


def stage_work(execution: Execution) -> list[float]:
    """Each stage's work in the loops, in the cuts' measure, with the bytes that it sends."""
    totals = [0.0] * len(execution.stages)
    for op in execution.program.ops:
        if op.site.in_loop:
            totals[op.site.stage] += work(op)
    return totals


def bubble(execution: Execution) -> float:
    return simulate(execution.schedule, durations(execution.jobs)).bubble
