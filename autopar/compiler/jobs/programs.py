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
from autopar.ir.dataflow import extract
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import JobKind, Phase, Site
from autopar.options.hardware import Hardware
from autopar.schedules.schedule import BACKWARD, FORWARD, INPUT_GRAD, WEIGHT_GRAD, Duration, Job

_SCHEDULED_AS = {
    JobKind.FORWARD: [FORWARD],
    JobKind.BACKWARD: [INPUT_GRAD, BACKWARD],
    JobKind.WEIGHTS: [WEIGHT_GRAD, BACKWARD],
}
"""For each kind of program, the kinds of the schedule's jobs that run it."""


@dataclasses.dataclass(frozen=True, eq=False)
class JobProgram:
    """The ops that one stage runs between two transfers, compiled as one XLA program.

    In a loop, the same program is called for every micro-batch.

    Attributes:
        name: Such as `stage0.forward`, or `stage0.update2` for the stage's second job of that
            kind. Jobs on the whole mesh begin with `stacks`.
        site: The site of all its ops.
        round: Orders the jobs of a phase outside the loops, counting up to 0. Jobs of the same
            round need nothing from each other, and transfers run between rounds.
        ops: All its ops, including the transfers that follow it and the micro-batch counter.
        program: The part that is compiled. Its inputs and outputs are values of the whole program.
        timing: Gives `seconds`, which a plan that is only tried for its memory never needs.
        donated: How many of its first inputs are donated to its first outputs.
    """

    name: str
    site: Site
    round: int
    ops: tuple[Op, ...]
    program: Program
    timing: Callable[[], np.ndarray]
    donated: int = 0

    @property
    def seconds(self) -> np.ndarray:
        """Two predicted times: compute, and the communication that compute does not hide."""
        return self.timing()

    @functools.cached_property
    def transfers(self) -> list[Op]:
        return [op for op in self.ops if op.name in primitives.TRANSFERS]

    def label(self, micro_batch: int) -> str:
        """The name of one call in profiler traces, such as `stage0.forward 3`."""
        return f"{self.name} {micro_batch}" if self.site.in_loop else self.name


def make_jobs(program: Program, stages: int, hardware: Hardware) -> list[JobProgram]:
    """Groups the ops by site and round into job programs, in an order in which they can run.

    `stages` is the number of pipeline stages. A site beyond those is on the whole mesh.
    """
    rounds = _rounds_left(program)
    groups = collections.defaultdict(list)
    for op in program.ops:
        groups[op.site, rounds[op]].append(op)
    # A job must return the values that a transfer or another job reads.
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
        timing = functools.cache(functools.partial(job_seconds, compiled, ops, hardware))
        jobs.append(JobProgram(name, site, -rounds_left, tuple(ops), compiled, timing))
    return jobs


def by_round(jobs: Iterable[JobProgram]) -> Iterator[tuple[tuple[Phase, int], list[JobProgram]]]:
    """Groups `jobs` by (phase, round). They must be in the order that `make_jobs` returns."""
    groups = itertools.groupby(jobs, lambda job: (job.site.phase, job.round))
    return ((key, list(group)) for key, group in groups)


def _run_order(site: Site, rounds_left: int) -> tuple[Phase, int, tuple[JobKind, int], int]:
    return site.phase, -rounds_left, site.job_order, site.stage


def _kind_name(site: Site, has_loop: bool) -> str:
    """The last part of a job's name: its kind in a loop, or else where it lies around loops."""
    if site.in_loop:
        return site.scheduled_kind.name.lower()
    if site.phase.loops_done:
        return "update"
    return "prepare" if has_loop else "step"


def _rounds_left(program: Program) -> dict[Op, int]:
    """For each op outside the loops, the longest chain of transfers from it within its phase.

    Grouping by this count runs each op as late as possible, so that little is held between jobs. A
    transfer belongs to the round that it ends. Ops in a loop get 0, since the schedule orders them.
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
    """Builds the program that XLA compiles for a job, which returns its `exported` values.

    Transfers and the micro-batch counter are left out, because the executor handles them.
    """
    by_executor = primitives.TRANSFERS | {primitives.MICRO_BATCH}
    ops = tuple(op for op in group if op.name not in by_executor)
    outputs = [value for op in ops for value in op.outputs if value in exported]
    return extract(whole, ops, outputs)


def fuse_jobs(program: Program, segment: int) -> Program:
    """Fuses a segment's forward and backward jobs, so that no residuals are kept between them.

    This suits the last segment, whose backward job can directly follow its forward job.
    """
    sites = {op.site for op in program.ops}
    backward = [site for site in sites if site.has_backward and site.segment == segment]
    parts = JobKind.FORWARD, JobKind.BACKWARD
    fused = {site.in_job(kind): site.in_job(JobKind.FUSED) for site in backward for kind in parts}
    ops = [op.replace(site=fused[op.site]) if op.site in fused else op for op in program.ops]
    return program.with_ops(ops)


Spans = dict[tuple[JobProgram, int], tuple[float, float]]
"""The start and end time, in seconds, of each (job, micro-batch)."""


def programs_of(jobs: Iterable[JobProgram]) -> Callable[[Job], list[JobProgram]]:
    """Returns a lookup from a job of the schedule to the programs that run for it, in order.

    There can be two: a full backward job runs both halves of a backward pass that was split.
    """
    found = collections.defaultdict(list)
    for job in jobs:
        if job.site.in_loop:
            for letter in _SCHEDULED_AS[job.site.scheduled_kind]:
                found[job.site.segment, letter].append(job)
    return lambda job: found[job.segment, job.kind]


def durations(jobs: Iterable[JobProgram]) -> Duration:
    """Returns a function that gives the predicted seconds of each job of the schedule.

    No duration is 0, so that a job always ends after it starts, and sorting by time gives a valid
    order.
    """
    programs = programs_of(jobs)
    seconds = functools.cache(lambda job: sum(float(x.seconds.sum()) for x in programs(job)))
    return lambda job: seconds(job._replace(micro_batch=0)) or 1e-15


def activation_bytes(program: Program, segments: int) -> list[int]:
    """The bytes per device that each segment keeps between its jobs for one micro-batch.

    These are the values that a backward job reads from an earlier kind of job in the same loop.
    Each size starts at 1, so that none is 0.
    """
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
