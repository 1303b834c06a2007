"""Unrolls a step into the list of jobs and transfers that an executor walks."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from autopar.ir import names
from autopar.ir.program import Op, Program, Value
from autopar.layout.mesh import ProcessMesh
from autopar.pipeline.boundary import Boundary
from autopar.pipeline.buffers import Buffer, Buffers, with_donations
from autopar.pipeline.job_costs import JOB_KINDS
from autopar.pipeline.jobs import JobProgram, make_jobs
from autopar.pipeline.staging import Stages
from autopar.schedules.schedule import Schedule
from autopar.schedules.simulator import simulate


@dataclasses.dataclass(frozen=True)
class Instruction:
    """Runs a job's program, or else the transfers that follow it. Then frees buffers."""

    job: JobProgram
    is_transfer: bool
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
    meshes: tuple[ProcessMesh, ...]
    schedule: Schedule
    micro_batches: int
    jobs: tuple[JobProgram, ...]
    instructions: tuple[Instruction, ...]
    arguments: tuple[tuple[Value, ...], ...]
    results: tuple[tuple[Value, ...], ...]
    counters: frozenset[Value]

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
    schedule: Schedule,
) -> Execution:
    """Orders the jobs of a laid-out program, with what each can reuse and free."""
    arguments = tuple(tuple(program.inputs[i] for i in port.inputs) for port in stages.arguments)
    results = tuple(tuple(program.outputs[i] for i in port.outputs) for port in stages.results)
    counters = frozenset(op.outputs[0] for op in program.ops if op.name == names.MICRO_BATCH)
    lent = [vs for vs, leaf in zip(arguments, boundary.leaves, strict=True) if not leaf.donated]
    kept = {*program.outputs, *counters, *itertools.chain(*lent)}
    successors = {
        program.inputs[old]: program.outputs[new]
        for port in stages.arguments
        for old, new in zip(port.inputs, port.outputs, strict=False)
    }

    jobs = make_jobs(program, len(schedule.ranks))
    turns = list(_turns(jobs, schedule))
    buffers = Buffers(program, [(turn.reads, turn.micro_batch) for turn in turns], kept)
    frees = [buffers.dying(turn.reads, turn.micro_batch, i) for i, turn in enumerate(turns)]
    donating = _donate(
        jobs, turns, [buffers.owned({b.value for b in f}) for f in frees], successors
    )
    instructions = []
    for turn, freed in zip(turns, frees, strict=True):
        turn = turn._replace(job=donating[turn.job])
        inputs, outputs = (buffers.of(vs, turn.micro_batch) for vs in (turn.reads, turn.writes))
        instructions.append(Instruction(turn.job, turn.is_transfer, inputs, outputs, freed))
    return Execution(
        program=program,
        meshes=stages.meshes,
        schedule=schedule,
        micro_batches=schedule.micro_batches,
        jobs=tuple(donating.values()),
        instructions=tuple(instructions),
        arguments=arguments,
        results=results,
        counters=counters,
    )


def _turns(jobs: Sequence[JobProgram], schedule: Schedule) -> Iterator[_Turn]:
    order = simulate(schedule).order
    for _, group in itertools.groupby(jobs, lambda job: job.site.phase):
        runs = [(job, 0) for job in group]
        if runs[0][0].site.in_loop:
            at = {(job.site.segment, job.site.kind): job for job, _ in runs}
            wanted = [((s, kind), m) for s, letter, m in order for kind in JOB_KINDS[letter]]
            runs = [(at[key], micro_batch) for key, micro_batch in wanted if key in at]
        for job, micro_batch in runs:
            if job.program.ops:
                yield _Turn(job, False, micro_batch)
            if job.transfers:
                yield _Turn(job, True, micro_batch)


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
