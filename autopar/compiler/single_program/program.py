"""`SingleProgram`: a step as a list of parts that all devices run together, in order.

A part is a `Switch` (jobs outside the loops, such as the optimizer's), a `Channel` (transfers
between such jobs) or a `TickLoop` (a loop over micro-batches).
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.programs import JobProgram, by_round
from autopar.compiler.single_program.arguments import SlotArray, SlotArrays
from autopar.compiler.single_program.slots import Branches, JobBranch, Place, Slots
from autopar.compiler.single_program.tick_table import Channel, TickLoop, channel_key, make_loop
from autopar.ir import primitives
from autopar.ir.program import Op, Program
from autopar.layout.mesh import ProcessMesh


class Switch(NamedTuple):
    """Jobs outside the loops, at most one per rank.

    `numbers[rank]` is the rank's branch, counting from 1, or 0 if the rank is idle.
    """

    branches: Sequence[JobBranch]
    numbers: Sequence[int]


Part = Switch | Channel | TickLoop


class SingleProgram:
    """Describes a step as one program for all devices. Building it needs no devices.

    Attributes:
        ranks: The device ids of each rank.
        rank_axes: The mesh axes whose index is a device's rank.
        ports: The program's inputs and outputs.
        parts: What the program runs, in order.
    """

    def __init__(self, execution: Execution, mesh: ProcessMesh) -> None:
        self.execution, self.mesh = execution, mesh
        self._slots = Slots(execution, mesh)
        self.ranks, self.rank_axes = self._slots.ranks, self._slots.axes
        self.slot_arrays = SlotArrays(execution, mesh, self._slots)
        merges = (op for op in execution.program.ops if op.name in primitives.MERGES)
        # The accumulators' initial values. They get their own slots, which a loop updates in place.
        self._totals = {op.inputs[1] for op in merges}
        self.parts: list[Part] = []
        for key, jobs in by_round(execution.jobs):
            if jobs[0].site.in_loop:
                self.parts.append(make_loop(execution, self._slots, key[0]))
                continue
            self.parts += self._switches([job for job in jobs if job.program.ops], key)
            self.parts += self._transfers([op for job in jobs for op in job.transfers], key)
        self.parts += [
            self._fill_unused(p) for p in self.slot_arrays.outputs if p.whole and p.unused
        ]

    @property
    def branches(self) -> list[JobBranch]:
        """Every branch of the program: those in the loops, then those outside."""
        in_loops = (b for loop in self.loops for _, found in loop.switches for b in found)
        return [*in_loops, *(b for p in self.parts if isinstance(p, Switch) for b in p.branches)]

    @property
    def loops(self) -> list[TickLoop]:
        return [part for part in self.parts if isinstance(part, TickLoop)]

    @property
    def padding_bytes(self) -> int:
        """The most bytes of padding on any device, in input slots that its rank does not use."""
        ranks, ports = range(len(self._slots.ranks)), self.slot_arrays.inputs
        return max(sum(p.slot.nbytes for p in ports if rank in p.unused) for rank in ranks)

    def peak_parts(self, temporaries: Callable[[JobProgram], int]) -> list[int]:
        """Peak bytes per device, as [arguments and results, other slots, rings, temporaries].

        It assumes that no slot is ever freed. `temporaries(job)` is a job's own scratch memory, of
        which the largest counts.
        """
        ports = self.slot_arrays
        ends = {port.slot for port in (*ports.inputs, *ports.outputs[ports.donated :])}
        reused = {port.slot for port in ports.outputs[: ports.donated]}
        depths = {ring: depth for loop in self.loops for ring, depth in loop.depths.items()}
        others = {place.slot for place in self._slots.places.values()} - ends - reused - {*depths}
        return [
            sum(slot.nbytes for slot in ends),
            sum(slot.nbytes for slot in others if slot),
            sum(ring.nbytes * depth for ring, depth in depths.items()),
            max(map(temporaries, self.execution.jobs), default=0),
        ]

    def _switches(self, jobs: Sequence[JobProgram], key: Hashable) -> Iterator[Switch]:
        """The switches that run one round of jobs outside the loops. Gives their results slots.

        One switch is usually enough. A rank that belongs to two stages, as can happen when they are
        placed by hand, has two jobs in the round and so needs two. `key` identifies the round.
        """
        slots = self._slots
        rows: list[dict[int, JobBranch]] = []
        for job in jobs:
            ranks = slots.ranks_of(job.program.ops[0].dist.mesh)
            for value in (v for v in job.program.outputs if v not in slots.places):
                purpose = key, value in self._totals, len(ranks)
                slots.put([value], slots.new(value, purpose, *ranks))
            reads = [slots.places[value] for value in job.program.inputs]
            writes = [slots.places[value] for value in job.program.outputs]
            if (row := next((r for r in rows if r.keys().isdisjoint(ranks)), None)) is None:
                rows.append(row := {})
            row.update(dict.fromkeys(ranks, slots.branch(job.program, reads, writes)))
        return (_switch([row.get(rank) for rank in range(len(slots.ranks))]) for row in rows)

    def _fill_unused(self, port: SlotArray) -> Channel:
        """A channel that copies a replicated result to the devices that computed no copy of it.

        An ordinary `jax.Array` must have its value on every device, even one that is in no stage.
        """
        sender = self._slots.attrs[port.members[0].value].mesh.process_ids[0]
        senders = {device: sender for rank in port.unused for device in self.ranks[rank]}
        return Channel(Place(port.slot), Place(port.slot), senders, True)

    def _transfers(self, ops: Sequence[Op], key: Hashable) -> Iterator[Part]:
        """The parts that run one round's transfers outside the loops. Gives their results slots.

        Transfers from the same slot with the same `channel_key` share one channel.
        """
        slots = self._slots
        channels: dict[Hashable, Channel] = {}
        for op in ops:
            (result,), sources = op.outputs, [slots.places[value] for value in op.inputs]
            if op.name == primitives.RESTACK:
                yield from self._restack(op, sources)
                continue
            name = key, sources[0], channel_key(op, slots)
            slots.put([result], slots.new(result, name, op))
            Channel.add(channels, name, op, sources[0], slots.places[result])
        yield from channels.values()

    def _restack(self, op: Op, sources: Sequence[Place]) -> Iterator[Switch]:
        """Gives the result of a `RESTACK` op its place. No data moves between devices.

        If all its operands are in one slot, the result is that slot. Otherwise a switch has each
        rank copy its own operand into a new one.
        """
        slots, (result,) = self._slots, op.outputs
        if len(set(sources)) == 1:
            slots.places[result] = sources[0]
            return
        slots.put([result], slots.new(result, op, None))
        copies = zip(op.inputs, sources, strict=True)
        writes = (slots.places[result],)
        yield _switch([JobBranch(Program((v,), (), (v,)), (place,), writes) for v, place in copies])


def _switch(by_rank: Sequence[JobBranch | None]) -> Switch:
    """A `Switch` from each rank's branch, or None for an idle rank. Equal branches are merged."""
    branches = Branches()
    distinct = {id(branch): branch for branch in by_rank if branch}
    numbers = {key: branches.number(branch) for key, branch in distinct.items()}
    return Switch(branches.found, [numbers.get(id(branch), 0) for branch in by_rank])
