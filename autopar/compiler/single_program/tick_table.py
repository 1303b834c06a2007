"""A loop over micro-batches as a table: for each rank and tick, its branches and their places.

A value that lives within the loop has a position in a ring, which is as deep as the schedule needs.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.compiler.jobs.execution import Execution, JobCall
from autopar.compiler.jobs.liveness import Buffer
from autopar.compiler.jobs.programs import JobProgram
from autopar.compiler.single_program.slots import Branches, JobBranch, Place, Slot, Slots
from autopar.ir import primitives
from autopar.ir.program import Op, Value
from autopar.ir.site import JobKind, Phase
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
class TickLoop:
    """A scan over ticks.

    Attributes:
        switches: For each kind of job, the column that has its branch's number, and the branches.
        depths: The positions of each ring. A rank that receives nothing writes to position 0.
        table: By rank, tick and column.
        columns: The column of the table for each that a place names, since many are equal.
    """

    switches: Sequence[tuple[int, Sequence[JobBranch]]]
    channels: Sequence[Channel]
    depths: dict[Slot, int]
    table: np.ndarray
    columns: Sequence[int]


def make_loop(execution: Execution, slots: Slots, phase: Phase) -> TickLoop:
    return _TableBuilder(execution, slots, phase).build()


def channel_key(op: Op, slots: Slots) -> Hashable:
    """Transfers with equal keys never have a sender or a receiver in common."""
    if op.params["func"] is not SAME_STATUS or not slots.apart:
        return op
    source, target = (slots.apart.index(slots.attrs[v].mesh) for v in (*op.inputs, *op.outputs))
    return (target - source) % len(slots.apart)


class _TableBuilder:
    def __init__(self, execution: Execution, slots: Slots, phase: Phase) -> None:
        self.slots, self.counters = slots, execution.counters
        self.steps = [step for step in execution.instructions if step.job.site.phase == phase]
        self.ranks = [slots.ranks_of(stage) for stage in execution.stages]
        self.ticks, self.kinds = assign_ticks(self.steps, self.ranks)
        self.rings: dict[Value, Slot] = {}
        for job, is_transfer in dict.fromkeys((step.job, step.is_transfer) for step in self.steps):
            self._name_rings(job, is_transfer)
        self.depths: dict[Slot, int] = {}
        later = [op for op in execution.program.ops if op.site.phase > phase]
        self.positions = self._allocate({value for op in later for value in op.inputs})
        self.columns: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
        self.cells: dict[tuple[int, int, int], int] = {}

    def _name_rings(self, job: JobProgram, is_transfer: bool) -> None:
        slots, phase, kind = self.slots, job.site.phase, job.site.scheduled_kind
        if is_transfer:
            for op in job.transfers:
                purpose = phase, kind, "received", channel_key(op, slots)
                self.rings[op.outputs[0]] = slots.new(op.outputs[0], purpose, job)
            return
        sent = {op.inputs[0] for op in job.transfers}
        for value in job.program.outputs:
            if (op := job.program.producers[value]).name in primitives.MERGES:
                slots.places[value] = slots.places[op.inputs[1]]
            else:
                self.rings[value] = slots.new(value, (phase, kind, value in sent), job)

    def _time(self, step: JobCall) -> tuple[int, int]:
        """A tick, and a moment in it. What a job sends moves at the start of the next tick."""
        tick = self.ticks[step.job, step.micro_batch]
        if step.is_transfer:
            return tick + 1, -1
        return tick, self.kinds.index(step.job.site.scheduled_kind)

    def _allocate(self, outliving: Collection[Value]) -> dict[Buffer, int]:
        steps = sorted(self.steps, key=self._time)
        last_read = {b: self._time(step) for step in steps for b in (*step.outputs, *step.inputs)}
        positions: dict[Buffer, int] = {}
        busy_until: dict[Hashable, tuple[int, int]] = {}  # By ring, rank and position.
        for step in steps:
            for buffer in (b for b in step.outputs if b.value in self.rings):
                ring, ranks = self.rings[buffer.value], self.slots.ranks_of(buffer.value)
                now = self._time(step)
                at = 1 if step.is_transfer else 0
                while any(busy_until.get((ring, rank, at), (-1, 0)) >= now for rank in ranks):
                    at += 1
                positions[buffer] = at
                until = (len(steps) + 1, 0) if buffer.value in outliving else last_read[buffer]
                busy_until.update({(ring, rank, at): until for rank in ranks})
                self.depths[ring] = max(self.depths.get(ring, 0), at + 1)
                if buffer.value in outliving:  # Only with one micro-batch.
                    self.slots.places[buffer.value] = Place(ring, at)
        return positions

    def build(self) -> TickLoop:
        branches = {kind: Branches() for kind in self.kinds}
        numbers: dict[JobProgram, int] = {}
        channels: dict[Hashable, Channel] = {}
        for step in self.steps:
            if step.is_transfer:
                self._add_transfers(step, channels)
                continue
            job, kind, places = step.job, step.job.site.scheduled_kind, self._places(step)
            if job not in numbers:
                numbers[job] = branches[kind].number(self.slots.branch(job.program, *places))
            self._set(self.ranks[job.site.stage], step, kind, numbers[job])
        switches = [(self.columns[kind], b.found) for kind, b in branches.items() if b.found]
        ticks = max(map(self._time, self.steps))[0] + 1
        table = np.zeros((len(self.slots.ranks), ticks, max(len(self.columns), 1)), np.uint32)
        for cell, entry in self.cells.items():
            table[cell] = entry
        table, inverse = np.unique(table, axis=2, return_inverse=True)
        columns = inverse.ravel().tolist()
        return TickLoop(switches, list(channels.values()), self.depths, table, columns)

    def _places(self, step: JobCall) -> tuple[list[Place], list[Place]]:
        """What a job reads and writes. The places are the same in each turn, but not the cells."""
        seen: collections.Counter[Hashable] = collections.Counter()
        kind = step.job.site.scheduled_kind
        reads = [self._place(buffer, step, (kind, "read"), seen) for buffer in step.inputs]
        writes = [self._place(buffer, step, (kind, "write"), seen) for buffer in step.outputs]
        return reads, writes

    def _add_transfers(self, step: JobCall, channels: dict[Hashable, Channel]) -> None:
        for op, sent, received in zip(step.job.transfers, step.inputs, step.outputs, strict=True):
            held = self.rings.get(sent.value) or self.slots.places[sent.value]
            key = held, self.rings[received.value]
            source = self._place(sent, step, (key, "read"), collections.Counter())
            target = self._place(received, step, (key, "write"), collections.Counter())
            Channel.add(channels, key, op, source, target)

    def _place(
        self, buffer: Buffer, step: JobCall, use: Hashable, seen: collections.Counter[Hashable]
    ) -> Place:
        value, ranks = buffer.value, self.slots.ranks_of(buffer.value)
        if value in self.counters:
            return Place(None, column=self._set(ranks, step, (use, "counter"), step.micro_batch))
        if (ring := self.rings.get(value)) is None:
            return self.slots.places[value]
        if self.depths[ring] == 1:
            return Place(ring, 0)
        seen[use, ring] += 1
        name = use, ring, seen[use, ring]
        return Place(ring, column=self._set(ranks, step, name, self.positions[buffer]))

    def _set(self, ranks: Sequence[int], step: JobCall, column: Hashable, entry: int) -> int:
        for rank in ranks:
            self.cells[rank, self._time(step)[0], self.columns[column]] = entry
        return self.columns[column]


Turn = tuple[JobProgram, int]
"""A job on one micro-batch, with its transfers."""


class Ticks(NamedTuple):
    """The tick of each turn, and the order in which a tick runs the kinds of job."""

    of: Mapping[Turn, int]
    kinds: Sequence[JobKind]


def assign_ticks(instructions: Sequence[JobCall], ranks: Sequence[Sequence[int]]) -> Ticks:
    """Keeps each rank's order. `ranks` has the ranks of each stage.

    A tick lasts as long as its slowest rank. If it holds a job of each kind, short jobs do not
    wait for long ones, but transfers wait longer. Which is better depends on the schedule.
    """
    nanoseconds = {step.job: round(1e9 * step.job.seconds.sum()) for step in instructions}

    def length(ticks: Ticks) -> tuple[int, int]:
        busy: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for (job, _), tick in ticks.of.items():
            busy[tick].update(dict.fromkeys(ranks[job.site.stage], nanoseconds[job]))
        return sum(max(loads.values()) for loads in busy.values()), len(busy)

    forward_first = JobKind.FORWARD, JobKind.BACKWARD, JobKind.WEIGHTS
    forward_last = JobKind.BACKWARD, JobKind.WEIGHTS, JobKind.FORWARD
    options = [(forward_first, False), (forward_first, True), (forward_last, True)]
    return min((_ticks(instructions, ranks, *option) for option in options), key=length)


def _ticks(
    steps: Sequence[JobCall], ranks: Sequence[Sequence[int]], kinds: Sequence[JobKind], share: bool
) -> Ticks:
    ticks: dict[Turn, int] = {}
    arrives: dict[Buffer, int] = {}
    last: dict[int, tuple[int, int]] = {}  # Each rank's latest tick, and kind of job.
    for step in steps:
        turn, kind = (step.job, step.micro_batch), kinds.index(step.job.site.scheduled_kind)
        if turn not in ticks:
            own = ranks[step.job.site.stage]
            latest = (last.get(rank, (-1, kind)) for rank in own)
            free = [tick if share and kind > earlier else tick + 1 for tick, earlier in latest]
            ticks[turn] = max([*free, *(arrives.get(buffer, 0) for buffer in step.inputs)])
            last.update(dict.fromkeys(own, (ticks[turn], kind)))
        if step.is_transfer:
            arrives.update(dict.fromkeys(step.outputs, ticks[turn] + 1))
    return Ticks(ticks, kinds)
