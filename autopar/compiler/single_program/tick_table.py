"""Turns a loop over micro-batches into a table that drives one `lax.scan`.

Each iteration of the scan is a tick. In a tick, all ranks first send what the previous tick
computed, and then each runs at most one job of each kind. There are two steps:

1. `assign_ticks` puts each job of the schedule into a tick.
2. `make_loop` builds the table, which tells each rank in each tick which branches to run and where
   their operands are.

A value that is computed in the loop, such as a residual, is stored in a ring: a slot with one
position for each micro-batch that the schedule keeps alive at once.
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
    """A permute from the place `source` to the place `target`, which carries one or more transfers.

    Attributes:
        senders: `{receiving device: sending device}`.
        has_stayers: Whether some target devices have their shard already, and must keep it.
    """

    source: Place
    target: Place
    senders: dict[int, int]
    has_stayers: bool

    @staticmethod
    def add(channels: dict[Hashable, "Channel"], key: Hashable, op: Op, *places: Place) -> None:
        """Adds the transfer `op` to `channels[key]`. `places` are a new one's source and target."""
        senders = route(op.dist.operands[0], op.dist.results[0])
        stay = len(senders) < op.dist.results[0].mesh.size
        channels.setdefault(key, Channel(places[0], places[1], {}, stay)).senders.update(senders)


@dataclasses.dataclass(frozen=True)
class TickLoop:
    """A loop over micro-batches, as a scan over ticks.

    Attributes:
        switches: For each kind of job, the column that holds the number of the branch to run (0 for
            none), and the branches.
        channels: The permutes that start every tick.
        depths: The number of positions in each ring. A ring that receives transfers keeps position
            0 free, for a rank that receives nothing in a tick to write to.
        table: Branch numbers, ring positions and micro-batch numbers, indexed by rank, tick and
            column.
        columns: Maps a column that a place or switch names to its column in `table`, which stores
            equal columns only once.
    """

    switches: Sequence[tuple[int, Sequence[JobBranch]]]
    channels: Sequence[Channel]
    depths: dict[Slot, int]
    table: np.ndarray
    columns: Sequence[int]


def make_loop(execution: Execution, slots: Slots, phase: Phase) -> TickLoop:
    """Builds the tick table and the branches for the loop that `phase` identifies."""
    return _TableBuilder(execution, slots, phase).build()


def channel_key(op: Op, slots: Slots) -> Hashable:
    """A key under which transfers can share a permute, having no sender or receiver in common.

    For a transfer that keeps its layout between disjoint stages, it is the distance between them:
    all sends to the next stage share one permute. Any other transfer is its own key.
    """
    stages = slots.disjoint_stages
    if op.params["func"] is not SAME_STATUS or not stages:
        return op
    source, target = (stages.index(slots.attrs[v].mesh) for v in (*op.inputs, *op.outputs))
    return (target - source) % len(stages)


class _TableBuilder:
    """Builds one `TickLoop`. The constructor assigns ticks and rings, and `build` fills the table.

    Attributes:
        steps: The loop's instructions. Each runs a job, or its transfers, on one micro-batch.
        ranks: The ranks of each stage.
        rings: The ring of each value that the loop computes or receives.
        positions: The position in its ring of each buffer, which is a value for one micro-batch.
        columns: Numbers the table's columns, by any key, in the order of first use.
        cells: The table's entries, by rank, tick and column. The others are 0.
    """

    def __init__(self, execution: Execution, slots: Slots, phase: Phase) -> None:
        self.slots, self.counters = slots, execution.counters
        self.steps = [step for step in execution.instructions if step.job.site.phase == phase]
        self.ranks = [slots.ranks_of(stage) for stage in execution.stages]
        self.ticks, self.kinds = assign_ticks(self.steps, self.ranks)
        self.rings: dict[Value, Slot] = {}
        for job, is_transfer in dict.fromkeys((step.job, step.is_transfer) for step in self.steps):
            self._assign_rings(job, is_transfer)
        self.depths: dict[Slot, int] = {}
        later = [op for op in execution.program.ops if op.site.phase > phase]
        self.positions = self._allocate({value for op in later for value in op.inputs})
        self.columns: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
        self.cells: dict[tuple[int, int, int], int] = {}

    def _assign_rings(self, job: JobProgram, is_transfer: bool) -> None:
        """Gives a ring to each result of `job`, or with `is_transfer` to each value it delivers.

        An accumulator needs no ring: it updates the slot of its running total in place.
        """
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
        """When `step` runs, as (tick, order within the tick).

        A job's transfers run at the start of the next tick, before all of that tick's jobs.
        """
        tick = self.ticks[step.job, step.micro_batch]
        if step.is_transfer:
            return tick + 1, -1
        return tick, self.kinds.index(step.job.site.scheduled_kind)

    def _allocate(self, read_later: Collection[Value]) -> dict[Buffer, int]:
        """Gives each buffer the lowest position in its ring that is free, and sets `depths`.

        A position is free again after its buffer's last read. Values in `read_later` are read after
        the loop, so they keep theirs.
        """
        steps = sorted(self.steps, key=self._time)
        last_read = {b: self._time(step) for step in steps for b in (*step.outputs, *step.inputs)}
        positions: dict[Buffer, int] = {}
        busy_until: dict[Hashable, tuple[int, int]] = {}  # By ring, rank and position.
        for step in steps:
            for buffer in (b for b in step.outputs if b.value in self.rings):
                ring, ranks = self.rings[buffer.value], self.slots.ranks_of(buffer.value)
                now = self._time(step)
                at = 1 if step.is_transfer else 0  # Ranks that receive nothing write to position 0.
                while any(busy_until.get((ring, rank, at), (-1, 0)) >= now for rank in ranks):
                    at += 1
                positions[buffer] = at
                until = (len(steps) + 1, 0) if buffer.value in read_later else last_read[buffer]
                busy_until.update({(ring, rank, at): until for rank in ranks})
                self.depths[ring] = max(self.depths.get(ring, 0), at + 1)
                if buffer.value in read_later:  # This happens only with one micro-batch.
                    self.slots.places[buffer.value] = Place(ring, at)
        return positions

    def build(self) -> TickLoop:
        """Fills the table from every instruction, and merges its equal columns."""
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
            self._fill(self.ranks[job.site.stage], step, kind, numbers[job])
        switches = [(self.columns[kind], b.found) for kind, b in branches.items() if b.found]
        ticks = max(map(self._time, self.steps))[0] + 1
        table = np.zeros((len(self.slots.ranks), ticks, max(len(self.columns), 1)), np.uint32)
        for cell, entry in self.cells.items():
            table[cell] = entry
        table, inverse = np.unique(table, axis=2, return_inverse=True)
        columns = inverse.ravel().tolist()
        return TickLoop(switches, list(channels.values()), self.depths, table, columns)

    def _places(self, step: JobCall) -> tuple[list[Place], list[Place]]:
        """The places that a job reads and writes. Also fills this tick's cells for them.

        The places are the same for every micro-batch, so one branch serves them all. Only the
        positions in the table differ.
        """
        seen: collections.Counter[Hashable] = collections.Counter()
        kind = step.job.site.scheduled_kind
        reads = [self._place(buffer, step, (kind, "read"), seen) for buffer in step.inputs]
        writes = [self._place(buffer, step, (kind, "write"), seen) for buffer in step.outputs]
        return reads, writes

    def _add_transfers(self, step: JobCall, channels: dict[Hashable, Channel]) -> None:
        """Adds a job's transfers to `channels`, and fills this tick's cells for their places."""
        for op, sent, received in zip(step.job.transfers, step.inputs, step.outputs, strict=True):
            held = self.rings.get(sent.value) or self.slots.places[sent.value]
            key = held, self.rings[received.value]
            source = self._place(sent, step, (key, "read"), collections.Counter())
            target = self._place(received, step, (key, "write"), collections.Counter())
            Channel.add(channels, key, op, source, target)

    def _place(
        self, buffer: Buffer, step: JobCall, use: Hashable, seen: collections.Counter[Hashable]
    ) -> Place:
        """The place of `buffer`. If that depends on the micro-batch, its cell is filled too.

        A ring deeper than 1 gets a column for each time that one `use`, such as a forward job's
        reads, refers to it. `seen` counts those times.
        """
        value, ranks = buffer.value, self.slots.ranks_of(buffer.value)
        if value in self.counters:
            return Place(None, column=self._fill(ranks, step, (use, "counter"), step.micro_batch))
        if (ring := self.rings.get(value)) is None:
            return self.slots.places[value]
        if self.depths[ring] == 1:
            return Place(ring, 0)
        seen[use, ring] += 1
        name = use, ring, seen[use, ring]
        return Place(ring, column=self._fill(ranks, step, name, self.positions[buffer]))

    def _fill(self, ranks: Sequence[int], step: JobCall, column: Hashable, entry: int) -> int:
        """Writes `entry` in `column` for `ranks`, in `step`'s tick. Returns the column's index."""
        for rank in ranks:
            self.cells[rank, self._time(step)[0], self.columns[column]] = entry
        return self.columns[column]


JobRun = tuple[JobProgram, int]
"""A job and the number of a micro-batch: one run of the job, with the transfers that follow it."""


class Ticks(NamedTuple):
    """The tick of each run of a job, and the order in which a tick runs the `kinds` of job."""

    tick_of: Mapping[JobRun, int]
    kinds: Sequence[JobKind]


def assign_ticks(instructions: Sequence[JobCall], ranks: Sequence[Sequence[int]]) -> Ticks:
    """Puts each run of a job into a tick, keeping each rank's order. `ranks` is by stage.

    A tick lasts as long as its slowest rank. If it may hold one job of each kind, short jobs do not
    wait for long ones, but transfers wait longer. Which is better depends on the schedule, so three
    ways are tried: one job per tick, and shared ticks with forward first or last. The shortest
    estimated time wins.
    """
    nanoseconds = {step.job: round(1e9 * step.job.seconds.sum()) for step in instructions}

    def length(ticks: Ticks) -> tuple[int, int]:
        """The loop's time in nanoseconds, and then its number of busy ticks to break ties."""
        busy: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for (job, _), tick in ticks.tick_of.items():
            busy[tick].update(dict.fromkeys(ranks[job.site.stage], nanoseconds[job]))
        return sum(max(loads.values()) for loads in busy.values()), len(busy)

    forward_first = JobKind.FORWARD, JobKind.BACKWARD, JobKind.WEIGHTS
    forward_last = JobKind.BACKWARD, JobKind.WEIGHTS, JobKind.FORWARD
    options = [(forward_first, False), (forward_first, True), (forward_last, True)]
    return min((_ticks(instructions, ranks, *option) for option in options), key=length)


def _ticks(
    steps: Sequence[JobCall], ranks: Sequence[Sequence[int]], kinds: Sequence[JobKind], share: bool
) -> Ticks:
    """Gives each run the earliest tick in which its ranks are free and its inputs have arrived.

    With `share`, a job may join the tick of its rank's previous job, if it comes later in `kinds`.
    """
    ticks: dict[JobRun, int] = {}
    arrives: dict[Buffer, int] = {}
    last: dict[int, tuple[int, int]] = {}  # The tick and kind of each rank's latest job.
    for step in steps:
        run, kind = (step.job, step.micro_batch), kinds.index(step.job.site.scheduled_kind)
        if run not in ticks:
            own = ranks[step.job.site.stage]
            latest = (last.get(rank, (-1, kind)) for rank in own)
            free = [tick if share and kind > earlier else tick + 1 for tick, earlier in latest]
            ticks[run] = max([*free, *(arrives.get(buffer, 0) for buffer in step.inputs)])
            last.update(dict.fromkeys(own, (ticks[run], kind)))
        if step.is_transfer:
            arrives.update(dict.fromkeys(step.outputs, ticks[run] + 1))
    return Ticks(ticks, kinds)
