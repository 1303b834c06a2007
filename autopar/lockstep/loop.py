"""A loop over micro-batches as a table: for each rank and tick, its branches and their places.

A value that lives within the loop has a position in a ring, which is as deep as the schedule needs.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from autopar.ir import names
from autopar.ir.program import Op, Value
from autopar.lockstep.slots import Branch, Branches, Place, Slot, Slots
from autopar.lockstep.ticks import assign_ticks
from autopar.pipeline.buffers import Buffer
from autopar.pipeline.execution import Execution, Instruction
from autopar.pipeline.jobs import JobProgram
from autopar.resharding.routing import SAME_STATUS, route


class Channel(NamedTuple):
    """One permute. `senders` has the device from which each receiving one gets its piece.

    With `has_stayers`, some receivers may have their pieces already.
    """

    source: Place
    target: Place
    senders: dict[int, int]
    has_stayers: bool

    @staticmethod
    def add(channels: dict[Hashable, "Channel"], key: Hashable, op: Op, *places: Place) -> None:
        """Has the channel of this key, which may be new, make a transfer too."""
        senders = route(op.dist.operands[0], op.dist.results[0])
        stay = len(senders) < op.dist.results[0].mesh.size
        channels.setdefault(key, Channel(places[0], places[1], {}, stay)).senders.update(senders)


@dataclasses.dataclass(frozen=True)
class Loop:
    """A scan over ticks.

    Attributes:
        switches: For each kind of job, the column that has its branch's number, and the branches.
        depths: The positions of each ring. A rank that receives nothing writes to position 0.
        table: By rank, tick and column.
        columns: The column of the table for each that a place names, since many are equal.
    """

    switches: Sequence[tuple[int, Sequence[Branch]]]
    channels: Sequence[Channel]
    depths: dict[Slot, int]
    table: np.ndarray
    columns: Sequence[int]


def make_loop(execution: Execution, slots: Slots, phase: int) -> Loop:
    steps = [step for step in execution.instructions if step.job.site.phase == phase]
    later = [op for op in execution.program.ops if op.site.phase > phase]
    return _Builder(execution, slots, steps, {v for op in later for v in op.inputs}).build()


def channel_key(op: Op, slots: Slots) -> Hashable:
    """Transfers with equal keys never have a sender or a receiver in common."""
    source, target = slots.rank(op.inputs[0]), slots.rank(op.outputs[0])
    if op.params["func"] is not SAME_STATUS or source is None or target is None:
        return op
    return (target - source) % len(slots.ranks)


class _Builder:
    def __init__(
        self,
        execution: Execution,
        slots: Slots,
        steps: list[Instruction],
        outliving: Collection[Value],
    ) -> None:
        self.slots, self.steps, self.counters = slots, steps, execution.counters
        self.ranks = [slots.ranks.index(stage) for stage in execution.stages]
        self.ticks, self.kinds = assign_ticks(steps, self.ranks)
        self.rings: dict[Value, Slot] = {}
        for job, is_transfer in dict.fromkeys((step.job, step.is_transfer) for step in steps):
            self._name_rings(job, is_transfer)
        self.depths: dict[Slot, int] = {}
        self.positions = self._allocate(outliving)
        self.columns: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
        self.cells: dict[tuple[int, int, int], int] = {}

    def _name_rings(self, job: JobProgram, is_transfer: bool) -> None:
        slots, (phase, _, kind, _) = self.slots, job.site
        for op in job.transfers if is_transfer else ():
            purpose = phase, kind, "received", channel_key(op, slots)
            self.rings[op.outputs[0]] = slots.new(op.outputs[0], purpose, job)
        sent = {op.inputs[0] for op in job.transfers}
        for value in () if is_transfer else job.program.outputs:
            if (op := job.program.producers[value]).name in names.MERGES:
                slots.places[value] = slots.places[op.inputs[1]]
            else:
                self.rings[value] = slots.new(value, (phase, kind, value in sent), job)

    def _time(self, step: Instruction) -> tuple[int, int]:
        """A tick, and a moment in it. What a job sends moves at the start of the next tick."""
        tick = self.ticks[step.job, step.micro_batch]
        return (tick + 1, -1) if step.is_transfer else (tick, self.kinds.index(step.job.site.kind))

    def _allocate(self, outliving: Collection[Value]) -> dict[Buffer, int]:
        steps = sorted(self.steps, key=self._time)
        last_read = {b: self._time(step) for step in steps for b in (*step.outputs, *step.inputs)}
        positions: dict[Buffer, int] = {}
        busy_until: dict[Hashable, list[tuple[int, int]]] = collections.defaultdict(list)
        for step in steps:
            for buffer in (b for b in step.outputs if b.value in self.rings):
                ring, never = self.rings[buffer.value], (len(steps) + 1, 0)
                taken = busy_until[ring, self.slots.rank(buffer.value)]
                taken += [never] * (step.is_transfer and not taken)
                free = (i for i, until in enumerate(taken) if until < self._time(step))
                positions[buffer] = at = next(free, len(taken))
                taken[at : at + 1] = [never if buffer.value in outliving else last_read[buffer]]
                self.depths[ring] = max(self.depths.get(ring, 0), len(taken))
                if buffer.value in outliving:  # Only with one micro-batch.
                    self.slots.places[buffer.value] = Place(ring, at)
        return positions

    def build(self) -> Loop:
        branches = {kind: Branches() for kind in self.kinds}
        numbers: dict[JobProgram, int] = {}
        channels: dict[Hashable, Channel] = {}
        for step in self.steps:
            job, kind = step.job, step.job.site.kind
            if step.is_transfer:
                self._add_transfers(step, channels)
                continue
            seen: collections.Counter[Hashable] = collections.Counter()
            reads, writes = (
                tuple(self._place(buffer, step, (kind, side), seen) for buffer in buffers)
                for side, buffers in enumerate((step.inputs, step.outputs))
            )
            if job not in numbers:
                numbers[job] = branches[kind].number(Branch(job.program, reads, writes))
            self._set(self.ranks[job.site.stage], step, kind, numbers[job])
        switches = [(self.columns[kind], b.found) for kind, b in branches.items() if b.found]
        shape = (
            len(self.slots.ranks),
            max(map(self._time, self.steps))[0] + 1,
            max(len(self.columns), 1),
        )
        table = np.zeros(shape, np.uint32)
        for cell, entry in self.cells.items():
            table[cell] = entry
        table, columns = np.unique(table, axis=2, return_inverse=True)
        return Loop(switches, [*channels.values()], self.depths, table, columns.ravel().tolist())

    def _add_transfers(self, step: Instruction, channels: dict[Hashable, Channel]) -> None:
        for op, sent, received in zip(step.job.transfers, step.inputs, step.outputs, strict=True):
            source = self.rings.get(sent.value) or self.slots.places[sent.value]
            key = source, self.rings[received.value]
            places = [
                self._place(buffer, step, (key, side), collections.Counter())
                for side, buffer in enumerate((sent, received))
            ]
            Channel.add(channels, key, op, *places)

    def _place(
        self, buffer: Buffer, step: Instruction, use: Hashable, seen: collections.Counter[Hashable]
    ) -> Place:
        value, rank = buffer.value, self.slots.rank(buffer.value) or 0
        if value in self.counters:
            return Place(None, column=self._set(rank, step, (use, "counter"), step.micro_batch))
        if (ring := self.rings.get(value)) is None:
            return self.slots.places[value]
        if self.depths[ring] == 1:
            return Place(ring, 0)
        seen[use, ring] += 1
        name = use, ring, seen[use, ring]
        return Place(ring, column=self._set(rank, step, name, self.positions[buffer]))

    def _set(self, rank: int, step: Instruction, column: Hashable, entry: int) -> int:
        self.cells[rank, self._time(step)[0], self.columns[column]] = entry
        return self.columns[column]
