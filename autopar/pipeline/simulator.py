"""Plays a schedule out in time, with free transfers."""

import collections
import dataclasses
from collections.abc import Callable

from autopar.errors import StrategyError
from autopar.pipeline.schedule import FORWARD, Job, Schedule


@dataclasses.dataclass(frozen=True)
class Timeline:
    """When each job starts and ends, if each runs as early as it can."""

    spans: dict[Job, tuple[float, float]]
    ranks: int

    @property
    def order(self) -> list[Job]:
        """The jobs by start time: an order in which one thread can dispatch them."""
        return sorted(self.spans, key=lambda job: self.spans[job][0])

    @property
    def bubble(self) -> float:
        """The share of the ranks' time that they spend waiting."""
        length = max(end for _, end in self.spans.values())
        busy = sum(end - start for start, end in self.spans.values())
        return max(0.0, 1 - busy / (self.ranks * length)) if length else 0.0


def unit_duration(job: Job) -> float:
    """Backward takes twice as long as forward."""
    return 1 if job.kind == FORWARD else 2


def simulate(schedule: Schedule, duration: Callable[[Job], float] = unit_duration) -> Timeline:
    """Times each job, or raises `StrategyError` naming the jobs that wait for ever."""
    last = max(job.stage for jobs in schedule.ranks for job in jobs)
    queues = [collections.deque(jobs) for jobs in schedule.ranks]
    free_at = [0.0] * len(queues)
    spans: dict[Job, tuple[float, float]] = {}
    while any(queues):
        started = len(spans)
        for rank, queue in enumerate(queues):
            while queue and all(job in spans for job in _awaited(queue[0], last)):
                job = queue.popleft()
                start = max([free_at[rank], *(spans[other][1] for other in _awaited(job, last))])
                free_at[rank] = start + duration(job)
                spans[job] = start, free_at[rank]
        if len(spans) == started:
            stuck = [
                f"{queue[0]} waits for {job}"
                for queue in filter(None, queues)
                for job in _awaited(queue[0], last)
                if job not in spans
            ]
            raise StrategyError(f"The schedule cannot finish: {', '.join(stuck)}.")
    return Timeline(spans, len(queues))


def _awaited(job: Job, last_stage: int) -> list[Job]:
    if job.kind == FORWARD:
        return [job._replace(stage=job.stage - 1)] if job.stage else []
    later = [job._replace(stage=job.stage + 1)] if job.stage < last_stage else []
    return [job._replace(kind=FORWARD), *later]
