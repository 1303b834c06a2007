"""Unrolls a step into the list of jobs and transfers that an executor walks."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from autopar.compiler.jobs.liveness import Buffer, Buffers, with_donations
from autopar.compiler.jobs.programs import (
    JobProgram,
    by_round,
    durations,
    programs_of,
)
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.program import Op, Program, Value
from autopar.ir.settings import is_wide, own_settings
from autopar.ir.stages import Stages
from autopar.layout.mesh import ProcessMesh
from autopar.schedules.schedule import Schedule, Timeline, simulate


@dataclasses.dataclass(frozen=True)
class JobCall:
    """Runs a job's program, or else the transfers that follow it. Then frees buffers."""

    job: JobProgram
    is_transfer: bool
    micro_batch: int
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    frees: tuple[Buffer, ...]


@dataclasses.dataclass(frozen=True)
class Execution:
    """All that an executor needs to run a step.

    Attributes:
        meshes: The mesh of each stage, then the whole one if that holds stacks of layers.
        arguments: For each of the step's inputs, its value on each stage that holds it.
        results: The same for its outputs.
        counters: The values that an executor provides: the number of the micro-batch.
    """

    program: Program
    boundary: Boundary
    meshes: tuple[ProcessMesh, ...]
    schedule: Schedule
    jobs: tuple[JobProgram, ...]
    instructions: tuple[JobCall, ...]
    arguments: tuple[tuple[Value, ...], ...]
    results: tuple[tuple[Value, ...], ...]
    counters: frozenset[Value]

    @functools.cached_property
    def micro_batches(self) -> int:
        return self.schedule.micro_batches

    def settings(self) -> contextlib.AbstractContextManager[None]:
        """Those under which its programs are traced, compiled and run."""
        return own_settings(self._is_wide)

    @functools.cached_property
    def _is_wide(self) -> bool:
        return is_wide(self.program)

    @property
    def stages(self) -> tuple[ProcessMesh, ...]:
        return self.meshes[: len(self.schedule.ranks)]


class _Turn(NamedTuple):
    """An instruction before its buffers are known."""

    job: JobProgram
    is_transfer: bool
    micro_batch: int

    @property
    def reads(self) -> Sequence[Value]:
        transfers: Sequence[Op] = self.job.transfers
        return (
            [v for op in transfers for v in op.inputs]
            if self.is_transfer
            else self.job.program.inputs
        )

    @property
    def writes(self) -> Sequence[Value]:
        transfers: Sequence[Op] = self.job.transfers
        return [op.outputs[0] for op in transfers] if self.is_transfer else self.job.program.outputs


def unroll(
    program: Program,
    stages: Stages,
    boundary: Boundary,
    jobs: Sequence[JobProgram],
    schedule: Schedule,
) -> Execution:
    """Orders the jobs of a laid-out program, with what each can reuse and free."""
    arguments = tuple(tuple(program.inputs[i] for i in port.inputs) for port in stages.arguments)
    results = tuple(tuple(program.outputs[i] for i in port.outputs) for port in stages.results)
    counters = frozenset(op.outputs[0] for op in program.ops if op.name == primitives.MICRO_BATCH)
    lent = [vs for vs, leaf in zip(arguments, boundary.leaves, strict=True) if not leaf.donated]
    kept = {*program.outputs, *counters, *itertools.chain(*lent)}
    successors = {
        program.inputs[old]: program.outputs[new]
        for port in stages.arguments
        for old, new in zip(port.inputs, port.outputs, strict=False)
    }

    turns = list(_turns(jobs, simulate(schedule, durations(jobs))))
    buffers = Buffers(program, [(turn.reads, turn.micro_batch) for turn in turns], kept)
    frees = [buffers.dying(turn.reads, turn.micro_batch, i) for i, turn in enumerate(turns)]
    donating = _donate(
        jobs, turns, [buffers.owned({b.value for b in f}) for f in frees], successors
    )
    instructions = []
    for turn, freed in zip(turns, frees, strict=True):
        turn = turn._replace(job=donating[turn.job])
        inputs, outputs = (buffers.of(vs, turn.micro_batch) for vs in (turn.reads, turn.writes))
        instructions.append(JobCall(*turn, inputs, outputs, freed))
    return Execution(
        program=program,
        boundary=boundary,
        meshes=stages.meshes,
        schedule=schedule,
        jobs=tuple(donating.values()),
        instructions=tuple(instructions),
        arguments=arguments,
        results=results,
        counters=counters,
    )


def _turns(jobs: Sequence[JobProgram], timeline: Timeline) -> Iterator[_Turn]:
    """A transfer comes when its job should end. Any earlier, its receiver could wait for it."""
    events = [(end, False, job) for job, (_, end) in timeline.spans.items()]
    events += [(start, True, job) for job, (start, _) in timeline.spans.items()]
    events.sort(key=lambda event: event[:2])
    for _, at in by_round(jobs):
        turns = [_Turn(job, sends, 0) for sends in (False, True) for job in at]
        if turns[0].job.site.in_loop:
            programs = programs_of(at)
            turns = [
                _Turn(program, not starts, job.micro_batch)
                for _, starts, job in events
                for program in programs(job)
            ]
        yield from (t for t in turns if (t.job.transfers if t.is_transfer else t.job.program.ops))


def _donate(
    jobs: Sequence[JobProgram],
    turns: Sequence[_Turn],
    frees: Sequence[set[Value]],
    successors: Mapping[Value, Value],
) -> dict[JobProgram, JobProgram]:
    """A job is compiled once, so it can donate only what dies in every one of its turns."""
    dying = {job: set(job.program.inputs) for job in jobs}
    for turn, freed in zip(turns, frees, strict=True):
        if not turn.is_transfer:
            dying[turn.job] &= freed
    return {job: with_donations(job, dying[job], successors) for job in jobs}
