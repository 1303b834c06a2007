"""Groups the ops of a laid-out program into job programs, each compiled once for one stage."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from autopar.cost.ops import local_bytes
from autopar.cost.seconds import job_seconds
from autopar.ir import primitives
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.site import JobKind, Phase, Site
from autopar.options.hardware import Hardware
from autopar.schedules.schedule import BACKWARD, FORWARD, INPUT_GRAD, WEIGHT_GRAD, Duration, Job

_SCHEDULED_AS = {
    JobKind.FORWARD: [FORWARD],
    JobKind.BACKWARD: [INPUT_GRAD, BACKWARD],
    JobKind.WEIGHTS: [WEIGHT_GRAD, BACKWARD],
}
"""The jobs of a schedule in which each kind of program runs."""


@dataclasses.dataclass(frozen=True, eq=False)
class JobProgram:
    """What one stage runs between two transfers.

    Attributes:
        name: Such as `stage0.forward`, or `stage0.update2` for the stage's second of that kind.
            Those of the whole mesh begin with `stacks`.
        round: Outside the loops, the jobs of a round need nothing from each other.
        ops: All its ops, with the transfers that follow it and the micro-batch number.
        program: The part that is compiled. Its inputs and outputs are values of the whole program.
        seconds: Its compute, and the traffic that this does not hide.
        donated: How many of its first inputs give their memory to its first outputs.
    """

    name: str
    site: Site
    round: int
    ops: tuple[Op, ...]
    program: Program
    seconds: np.ndarray
    donated: int = 0

    @functools.cached_property
    def transfers(self) -> list[Op]:
        return [op for op in self.ops if op.name in primitives.TRANSFERS]

    def label(self, micro_batch: int) -> str:
        """Its name in traces."""
        return f"{self.name} {micro_batch}" if self.site.in_loop else self.name


def make_jobs(program: Program, stages: int, hardware: Hardware) -> list[JobProgram]:
    """The job programs, in an order in which they can run."""
    rounds = _rounds_left(program)
    groups = collections.defaultdict(list)
    for op in program.ops:
        groups[op.site, rounds[op]].append(op)
    exported = set(program.outputs)
    for ops in groups.values():
        made_here = {value for op in ops for value in op.outputs}
        for op in ops:
            is_transfer = op.name in primitives.TRANSFERS
            exported.update(value for value in op.inputs if is_transfer or value not in made_here)

    jobs, seen = [], collections.Counter[str]()
    has_loop = any(site.in_loop for site, _ in groups)
    for site, rounds_left in sorted(groups, key=lambda key: _run_order(*key)):
        ops = groups[site, rounds_left]
        compiled = _compiled_part(program, ops, exported)
        owner = f"stage{site.stage}" if site.stage < stages else "stacks"
        name = f"{owner}.{_kind_name(site, has_loop)}"
        if compiled.ops:
            seen[name] += 1
        if seen[name] > 1:
            name += str(seen[name])
        seconds = job_seconds(compiled, ops, hardware)
        jobs.append(JobProgram(name, site, -rounds_left, tuple(ops), compiled, seconds))
    return jobs


def by_round(jobs: Iterable[JobProgram]) -> Iterator[tuple[tuple[Phase, int], list[JobProgram]]]:
    """Each phase and round with its jobs, which must be in the order of `make_jobs`."""
    groups = itertools.groupby(jobs, lambda job: (job.site.phase, job.round))
    return ((key, list(group)) for key, group in groups)


def _run_order(site: Site, rounds_left: int) -> tuple[Phase, int, tuple[JobKind, int], int]:
    return site.phase, -rounds_left, site.job_order, site.stage


def _kind_name(site: Site, has_loop: bool) -> str:
    if site.in_loop:
        return site.scheduled_kind.name.lower()
    if site.phase.loops_done:
        return "update"
    return "prepare" if has_loop else "step"


def _rounds_left(program: Program) -> dict[Op, int]:
    """How many rounds of transfers follow each op in its phase.

    An op outside the loops runs as late as it can, so that little is held between jobs.
    """
    rounds: dict[Op, int] = {}
    needed_with: dict[tuple[Value, Phase], int] = {}
    for op in reversed(program.ops):
        phase = op.site.phase
        waits = [needed_with[v, phase] for v in op.outputs if (v, phase) in needed_with]
        own_round = int(op.name in primitives.TRANSFERS)
        rounds[op] = 0 if op.site.in_loop or not waits else max(waits) + own_round
        for value in op.inputs:
            needed_with[value, phase] = max(needed_with.get((value, phase), 0), rounds[op])
    return rounds


def _compiled_part(whole: Program, group: Sequence[Op], exported: set[Value]) -> Program:
    by_executor = primitives.TRANSFERS | {primitives.MICRO_BATCH}
    ops = tuple(op for op in group if op.name not in by_executor)
    made = dict.fromkeys(value for op in ops for value in op.outputs)
    used = dict.fromkeys(value for op in ops for value in op.inputs)
    inputs = tuple(v for v in used if v not in made and not isinstance(v, Constant))
    outputs = tuple(value for value in made if value in exported)
    return Program(inputs, ops, outputs, tuple(whole.attrs[value] for value in inputs))


def fuse_jobs(program: Program, segment: int) -> Program:
    """Joins a segment's forward and backward jobs, so that nothing is kept between them."""
    sites = {op.site for op in program.ops}
    backward = [site for site in sites if site.has_backward and site.segment == segment]
    parts = JobKind.FORWARD, JobKind.BACKWARD
    fused = {site.in_job(kind): site.in_job(JobKind.FUSED) for site in backward for kind in parts}
    ops = [op.replace(site=fused[op.site]) if op.site in fused else op for op in program.ops]
    return program.with_ops(ops)


Spans = dict[tuple[JobProgram, int], tuple[float, float]]
"""For a job and its micro-batch, the seconds at which it starts and ends."""


def programs_of(jobs: Iterable[JobProgram]) -> Callable[[Job], list[JobProgram]]:
    """Gives the programs that run for a job of the schedule, in order."""
    found = collections.defaultdict(list)
    for job in jobs:
        if job.site.in_loop:
            for letter in _SCHEDULED_AS[job.site.scheduled_kind]:
                found[job.site.segment, letter].append(job)
    return lambda job: found[job.segment, job.kind]


def durations(jobs: Iterable[JobProgram]) -> Duration:
    """The seconds of each job of the schedule. None is 0, so that jobs have an order in time."""
    programs = programs_of(jobs)
    seconds = functools.cache(lambda job: sum(float(x.seconds.sum()) for x in programs(job)))
    return lambda job: seconds(job._replace(micro_batch=0)) or 1e-15


def activation_bytes(program: Program, segments: int) -> list[int]:
    """What each segment keeps of one micro-batch between its jobs, on one device."""
    kept = {
        (op.site.segment, value)
        for op in program.ops
        if op.site.has_backward
        for value in op.inputs
        if (made := program.producers.get(value)) and made.name != primitives.MICRO_BATCH
        if made.site.phase == op.site.phase and made.site.scheduled_kind < op.site.scheduled_kind
    }
    sizes = [1] * segments
    for segment, value in kept:
        sizes[segment] += local_bytes(value, program.attrs[value])
    return sizes
