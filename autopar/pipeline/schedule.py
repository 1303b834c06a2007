"""Schedules, as data: the order of the jobs on each pipeline rank."""

import dataclasses
from typing import NamedTuple

from autopar.errors import StrategyError, require_count
from autopar.ir.site import JobKind
from autopar.strategy import SCHEDULE_MODES, canonical_mode

FORWARD, BACKWARD = "F", "D"
JOB_KINDS = {FORWARD: JobKind.FORWARD, BACKWARD: JobKind.BACKWARD}


class Job(NamedTuple):
    """One stage's work on one micro-batch. `kind` is F for forward, or D for all of backward.

    >>> print(Job(3, "F", 0))
    3F0
    """

    stage: int
    kind: str
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.micro_batch}"


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The jobs of each pipeline rank, in order. Transfers follow from them."""

    ranks: tuple[tuple[Job, ...], ...]

    def __str__(self) -> str:
        return "\n".join(" ".join(map(str, jobs)) for jobs in self.ranks)


def make_schedule(mode: str, stages: int, micro_batches: int) -> Schedule:
    """The schedule of a mode: some forward jobs, then one of each in turn, then the rest.

    >>> print(make_schedule("1F1B", 2, 3))
    0F0 0F1 0D0 0F2 0D1 0D2
    1F0 1D0 1F1 1D1 1F2 1D2
    """
    mode = canonical_mode("schedule_mode", mode, SCHEDULE_MODES)
    require_count("stages", stages, StrategyError)
    require_count("micro_batches", micro_batches, StrategyError)
    ranks = []
    for stage in range(stages):
        lead = micro_batches if mode == "FThenB" else min(stages - stage, micro_batches)
        jobs = [Job(stage, FORWARD, m) for m in range(lead)]
        for m in range(micro_batches):
            jobs.append(Job(stage, BACKWARD, m))
            if m + lead < micro_batches:
                jobs.append(Job(stage, FORWARD, m + lead))
        ranks.append(tuple(jobs))
    return Schedule(tuple(ranks))


def forward_only(schedule: Schedule) -> Schedule:
    """The schedule of a function without gradients."""
    return Schedule(tuple(tuple(j for j in jobs if j.kind == FORWARD) for jobs in schedule.ranks))


def fusable_stages(schedule: Schedule) -> set[int]:
    """The last stage, if each of its forward jobs is followed at once by its backward job."""
    last = max(job.stage for jobs in schedule.ranks for job in jobs)
    for jobs in schedule.ranks:
        for job, following in zip(jobs, (*jobs[1:], None), strict=True):
            if job[:2] == (last, FORWARD) and following != job._replace(kind=BACKWARD):
                return set()
    return {last}
