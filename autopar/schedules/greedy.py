"""Builds an order from the jobs' costs: each rank runs its most urgent job that memory allows."""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence

from autopar.schedules.schedule import (
    FORWARD,
    INPUT_GRAD,
    LIVE_CHANGE,
    WEIGHT_GRAD,
    Duration,
    Job,
    Schedule,
    awaited,
)

_Urgency = Callable[[Job, str], tuple[float, ...]]
"""A sort key, given a job and the kind of the rank's last F or B job. The smallest runs first."""


@dataclasses.dataclass(frozen=True)
class JobCosts:
    """The durations and memory limits that a schedule is built for.

    Attributes:
        duration: The time that each job takes.
        sizes: For each segment, the size of one micro-batch's activations.
        limits: For each rank, the most activations that it may hold. This must allow at least one
            micro-batch in all of its segments.
    """

    duration: Duration
    sizes: Sequence[float]
    limits: Sequence[float]


def greedy_orders(placement: Sequence[int], count: int, costs: JobCosts) -> Iterator[Schedule]:
    """Several orders of `count` micro-batches, since no one rule of thumb is always the best."""
    for first, lag in itertools.product((None, INPUT_GRAD, FORWARD), (0, 1, len(placement))):
        yield _Scheduler(placement, count, costs, _urgency(first, lag)).run()


def _urgency(first: str | None, lag: int) -> _Urgency:
    """Prefers jobs of kind `first`, or alternates F and B if that is `None`. W jobs come last.

    Within a kind, the job furthest along wins, and each older micro-batch gets `lag` segments'
    lead.
    """

    def urgency(job: Job, last: str) -> tuple[float, ...]:
        waits = job.kind != first if first else job.kind == last
        progress = job.segment if job.kind == FORWARD else -job.segment
        return job.kind == WEIGHT_GRAD, waits, lag * job.micro_batch - progress, job.micro_batch

    return urgency


class _Scheduler:
    """Simulates the pipeline, starting the most urgent ready job whenever a rank is free."""

    def __init__(self, placement: Sequence[int], count: int, costs: JobCosts, urgency: _Urgency):
        self.count, self.costs, self.urgency = count, costs, urgency
        ranks = range(max(placement) + 1)
        self.segments = [[s for s, r in enumerate(placement) if r == rank] for rank in ranks]
        self.jobs: list[list[Job]] = [[] for _ in ranks]
        self.held, self.free_at = [0.0 for _ in ranks], [0.0 for _ in ranks]
        self.last = [INPUT_GRAD for _ in ranks]
        self.done = {(s, kind): 0 for s in range(len(placement)) for kind in "FBW"}
        self.ends: dict[Job, float] = {}

    def run(self) -> Schedule:
        events = [0.0]
        while events:
            now = heapq.heappop(events)
            for rank, jobs in enumerate(self.jobs):
                if self.free_at[rank] <= now and (job := self._next(rank, now)):
                    jobs.append(job)
                    self._start(job, rank, now)
                    heapq.heappush(events, self.ends[job])
        return Schedule(tuple(map(tuple, self.jobs)))

    def _start(self, job: Job, rank: int, now: float) -> None:
        self.done[job.segment, job.kind] += 1
        self.free_at[rank] = self.ends[job] = now + self.costs.duration(job)
        self.held[rank] += LIVE_CHANGE[job.kind] * self.costs.sizes[job.segment]
        if job.kind != WEIGHT_GRAD:
            self.last[rank] = job.kind

    def _next(self, rank: int, now: float) -> Job | None:
        heads = (Job(s, kind, self.done[s, kind]) for s in self.segments[rank] for kind in "FBW")
        ready = [
            job
            for job in heads
            if job.micro_batch < self.count
            and all(self.ends.get(j, now + 1) <= now for j in awaited(job, len(self.costs.sizes)))
            and (job.kind != FORWARD or self._fits(job, rank))
        ]
        return min(ready, key=lambda job: self.urgency(job, self.last[rank]), default=None)

    def _fits(self, job: Job, rank: int) -> bool:
        """Whether a forward job fits in memory, leaving room for the oldest micro-batch.

        If that one could not get through the rank's other segments, the ranks could deadlock.
        """
        started = {s: self.done[s, FORWARD] for s in self.segments[rank]}
        oldest = min(started.values())
        needed = {job.segment, *(s for s in started if started[s] == oldest)}
        return self.held[rank] + sum(self.costs.sizes[s] for s in needed) <= self.costs.limits[rank]
