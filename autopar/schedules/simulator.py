"""Plays a schedule out in time, with free transfers: its checks, idle time and memory."""

import collections
import dataclasses
import itertools
from collections.abc import Callable

from autopar.errors import StrategyError
from autopar.schedules.schedule import BACKWARD, FORWARD, INPUT_GRAD, WEIGHT_GRAD, Job, Schedule

Duration = Callable[[Job], float]
_WHOLE_SETS = ([BACKWARD, FORWARD], [INPUT_GRAD, FORWARD, WEIGHT_GRAD])  # Each sorted.


@dataclasses.dataclass(frozen=True)
class Timeline:
    """When each job starts and ends, if each runs as early as it can."""

    spans: dict[Job, tuple[float, float]]
    ranks: int

    @property
    def length(self) -> float:
        return max(end for _, end in self.spans.values())

    @property
    def bubble(self) -> float:
        """The share of the ranks' time that they spend waiting."""
        busy = sum(end - start for start, end in self.spans.values())
        return max(0.0, 1 - busy / (self.ranks * self.length)) if self.length else 0.0


def unit_duration(job: Job) -> float:
    """Forward takes as long as each half of backward."""
    return 2 if job.kind == BACKWARD else 1


def awaited(job: Job, segments: int) -> list[Job]:
    """What must end before `job` starts. A D job stands as B here."""
    if job.kind == FORWARD:
        return [job._replace(segment=job.segment - 1)] if job.segment else []
    if job.kind == WEIGHT_GRAD:
        return [job._replace(kind=INPUT_GRAD)]
    later = [Job(job.segment + 1, INPUT_GRAD, job.micro_batch)] * (job.segment + 1 < segments)
    return [job._replace(kind=FORWARD), *later]


def simulate(schedule: Schedule, duration: Duration = unit_duration) -> Timeline:
    """Times each job, or raises `StrategyError` naming the jobs that wait for ever."""
    segments = len(schedule.placement)
    queues = [collections.deque(jobs) for jobs in schedule.ranks]
    free_at = [0.0] * len(queues)
    spans: dict[Job, tuple[float, float]] = {}
    ends: dict[Job, float] = {}
    while any(queues):
        started = len(spans)
        for rank, queue in enumerate(queues):
            while queue and all(job in ends for job in awaited(queue[0], segments)):
                job = queue.popleft()
                start = max([free_at[rank], *(ends[other] for other in awaited(job, segments))])
                free_at[rank] = start + duration(job)
                spans[job] = start, free_at[rank]
                ends[job._replace(kind=INPUT_GRAD) if job.kind == BACKWARD else job] = free_at[rank]
        if len(spans) == started:
            raise StrategyError(f"The schedule cannot finish: {_stuck(queues, ends, segments)}.")
    return Timeline(spans, len(queues))


def _stuck(queues: list[collections.deque[Job]], ends: dict[Job, float], segments: int) -> str:
    left = {job for queue in queues for job in queue}
    return ", ".join(
        f"on rank {rank} {queue[0]} waits for {job if job in left else job._replace(kind=BACKWARD)}"
        for rank, queue in enumerate(queues)
        for job in (awaited(queue[0], segments) if queue else ())
        if job not in ends
    )


def peak_live(schedule: Schedule, size: Callable[[int], float] = lambda segment: 1) -> list[float]:
    """The most activations that each rank holds, from a forward job to its W or D."""
    change = {FORWARD: 1, INPUT_GRAD: 0, WEIGHT_GRAD: -1, BACKWARD: -1}
    return [
        max(itertools.accumulate(change[job.kind] * size(job.segment) for job in jobs))
        for jobs in schedule.ranks
    ]


def validate(schedule: Schedule) -> Schedule:
    """Returns `schedule` if it has each job once, each segment on one rank, and can finish."""
    if not schedule.ranks or not all(schedule.ranks):
        raise StrategyError("A schedule needs at least one rank, and each rank at least one job.")
    rank_of: dict[int, int] = {}
    kinds = collections.defaultdict(list)
    for rank, jobs in enumerate(schedule.ranks):
        for job in jobs:
            if min(job.segment, job.micro_batch) < 0:
                raise StrategyError(f"Rank {rank} has {job!r}, but a schedule counts from 0.")
            if rank_of.setdefault(job.segment, rank) != rank:
                raise StrategyError(
                    f"Rank {rank} has {job}, but segment {job.segment} is on rank "
                    f"{rank_of[job.segment]}. A segment's jobs must all be on one rank."
                )
            kinds[job.segment, job.micro_batch].append(job.kind)
    for segment in range(max(rank_of) + 1):
        for micro_batch in range(schedule.micro_batches):
            if sorted(found := kinds[segment, micro_batch]) not in _WHOLE_SETS:
                f, b, w, d = (Job(segment, kind, micro_batch) for kind in "FBWD")
                has = " ".join(str(f._replace(kind=kind)) for kind in found) or "none of them"
                raise StrategyError(
                    f"The schedule needs {f}, and either {d} or both {b} and {w}, but has {has}."
                )
    simulate(schedule)
    return schedule
