"""Unrolls a step into the list of jobs and transfers that an executor walks."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from autopar.ir import names
from autopar.ir.program import Op, Program, Value
from autopar.layout.dist_attr import TensorDistAttr
from autopar.pipeline.boundary import Boundary
from autopar.pipeline.jobs import JobProgram, make_jobs
from autopar.pipeline.schedule import BACKWARD, Schedule
from autopar.pipeline.simulator import simulate
from autopar.pipeline.staging import Staged


class Buffer(NamedTuple):
    """A value on its stage: of one micro-batch, or with 0 there, of the whole step."""

    value: Value
    micro_batch: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A job program, ready to compile. Its first `donated` inputs become its first outputs."""

    name: str
    job: JobProgram
    program: Program
    donated: int


@dataclasses.dataclass(frozen=True)
class Instruction:
    """Runs a task, or with none, sends each input to its output's stage. Then frees buffers."""

    task: Task | None
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    frees: tuple[Buffer, ...]


@dataclasses.dataclass(frozen=True)
class Execution:
    """All that an executor needs to run a step.

    Attributes:
        arguments: For each of the step's inputs, its value on each stage that holds it.
        results: The same for its outputs.
        counters: The values that an executor provides: the number of the micro-batch.
    """

    program: Program
    schedule: Schedule
    micro_batches: int
    tasks: tuple[Task, ...]
    instructions: tuple[Instruction, ...]
    arguments: tuple[tuple[Value, ...], ...]
    results: tuple[tuple[Value, ...], ...]
    counters: frozenset[Value]
    attrs: Mapping[Value, TensorDistAttr]


def unroll(staged: Staged, boundary: Boundary, schedule: Schedule, count: int) -> Execution:
    """Orders the jobs of a laid-out program, and works out what each can reuse and free."""
    program, jobs = staged.program, make_jobs(staged.program)
    arguments = tuple(
        tuple(program.inputs[i] for i in port.inputs)
        for port in staged.ports[: len(boundary.leaves)]
    )
    results = tuple(tuple(program.outputs[i] for i in held) for held in staged.results)
    buffers = _Buffers(jobs)
    events = list(_events(jobs, schedule))
    last_use = {
        buffers.of(value, m): i for i, (event, m) in enumerate(events) for value in _reads(event)
    }
    kept = {*program.outputs, *buffers.counters}
    kept.update(
        v
        for vs, leaf in zip(arguments, boundary.leaves, strict=True)
        if not leaf.donated
        for v in vs
    )
    last_use = {buffer: i for buffer, i in last_use.items() if buffer.value not in kept}

    still_needed: dict[JobProgram, set[Value]] = collections.defaultdict(set)
    for i, (event, m) in enumerate(events):
        if isinstance(event, JobProgram):
            still_needed[event] |= {v for v in _reads(event) if last_use.get(buffers.of(v, m)) != i}
    successors = {
        old: new
        for news, replaced in zip(results, boundary.replaces, strict=True)
        if replaced is not None
        for old, new in zip(arguments[replaced], news, strict=True)
    }
    tasks = {job: _task(job, name, still_needed[job], successors) for job, name in _names(jobs)}

    instructions = []
    for i, (event, m) in enumerate(events):
        task = tasks[event] if isinstance(event, JobProgram) else None
        reads = task.program.inputs if task else _reads(event)
        writes = task.program.outputs if task else [op.outputs[0] for op in _sends(event)]
        inputs, outputs = (tuple(buffers.of(v, m) for v in vs) for vs in (reads, writes))
        frees = tuple(b for b in dict.fromkeys(inputs) if last_use.get(b) == i)
        instructions.append(Instruction(task, inputs, outputs, frees))
    attrs = {**program.attrs, **{v: a for job in jobs for v, a in job.program.attrs.items()}}
    return Execution(
        program,
        schedule,
        count,
        tuple(tasks.values()),
        tuple(instructions),
        arguments,
        results,
        buffers.counters,
        attrs,
    )


_Event = JobProgram | tuple[Op, ...]
"""A job, or the transfers that follow one."""


def _sends(event: _Event) -> tuple[Op, ...]:
    return () if isinstance(event, JobProgram) else event


def _reads(event: _Event) -> Sequence[Value]:
    return event.program.inputs if isinstance(event, JobProgram) else [op.inputs[0] for op in event]


def _events(jobs: Sequence[JobProgram], schedule: Schedule) -> Iterator[tuple[_Event, int]]:
    order = simulate(schedule).order
    for _, group in itertools.groupby(jobs, lambda job: job.site.phase):
        runs = [(job, 0) for job in group]
        if runs[0][0].site.in_loop:
            at = {job.site[1:]: job for job, _ in runs}
            wanted = [((j.stage, j.kind == BACKWARD), j.micro_batch) for j in order]
            runs = [(at[key], m) for key, m in wanted if key in at]
        for job, m in runs:
            if job.program.outputs:
                yield job, m
            if job.transfers:
                yield job.transfers, m


class _Buffers:
    """Names the buffer that holds a value while a given micro-batch runs."""

    def __init__(self, jobs: Sequence[JobProgram]) -> None:
        self.counters = frozenset().union(*(job.counters for job in jobs))
        self.totals = {start: total for job in jobs for total, start in job.carries.items()}
        self.varying = self.counters | {
            value
            for job in jobs
            if job.site.in_loop
            for op in (*job.program.ops, *job.transfers)
            if op.name not in names.MERGES
            for value in op.outputs
        }

    def of(self, value: Value, micro_batch: int) -> Buffer:
        return Buffer(self.totals.get(value, value), micro_batch if value in self.varying else 0)


def _task(
    job: JobProgram, name: str, still_needed: set[Value], successors: Mapping[Value, Value]
) -> Task:
    """Pairs the inputs that die in a job with outputs of their type, which reuse their memory."""
    program, attrs = job.program, job.program.attrs
    reused = dict(job.carries)
    dying = [v for v in program.inputs if v not in still_needed and v not in set(reused.values())]
    outputs = set(program.outputs)
    reused.update((successors[old], old) for old in dying if successors.get(old) in outputs)
    spare, taken = collections.defaultdict(list), set(reused.values())
    for value in dying:
        if value not in taken:
            spare[value.shape, value.dtype, attrs[value]].append(value)
    for value in program.outputs:
        if value not in reused and (same := spare[value.shape, value.dtype, attrs[value]]):
            reused[value] = same.pop(0)
    # JAX pairs donated inputs with outputs in order, so the pairs go first on both sides.
    inputs = tuple(dict.fromkeys([*reused.values(), *program.inputs]))
    ordered = program.replace(
        inputs=inputs,
        outputs=tuple(dict.fromkeys([*reused, *program.outputs])),
        input_attrs=tuple(attrs[value] for value in inputs),
    )
    return Task(name, job, ordered, len(reused))


def _names(jobs: Sequence[JobProgram]) -> Iterator[tuple[JobProgram, str]]:
    """Such as `stage0.forward`, or `stage0.update2` for the stage's second job of that kind."""
    has_loop = any(job.site.in_loop for job in jobs)
    seen: collections.Counter[str] = collections.Counter()
    for job in jobs:
        if not job.program.outputs:
            continue
        if job.site.in_loop:
            kind = "backward" if job.site.backward else "forward"
        else:
            kind = "update" if job.site.phase else "prepare" if has_loop else "step"
        name = f"stage{job.site.stage}.{kind}"
        seen[name] += 1
        yield job, name + (str(seen[name]) if seen[name] > 1 else "")
