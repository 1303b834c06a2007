"""`Schedule`: the order of the jobs on each pipeline rank."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from autopar.errors import ArgumentError, StrategyError

FORWARD, INPUT_GRAD, WEIGHT_GRAD, BACKWARD = "F", "B", "W", "D"


class Job(NamedTuple):
    """The work of one segment of the model on one micro-batch.

    Attributes:
        segment: Counted along the model. With one segment on each stage, it is the stage.
        kind: F for forward and D for all of backward; or B for the input's gradient, then W for
            the weights'.

    >>> print(Job(3, "F", 0))
    3F0
    """

    segment: int
    kind: str
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.segment}{self.kind}{self.micro_batch}"


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The jobs of each pipeline rank, in order. Transfers follow from them."""

    ranks: tuple[tuple[Job, ...], ...]

    def __post_init__(self) -> None:
        ranks = tuple(tuple(Job(*job) for job in jobs) for jobs in self.ranks)
        object.__setattr__(self, "ranks", ranks)

    @classmethod
    def parse(cls, ranks: Iterable[str] | str) -> "Schedule":
        """Reads and checks a string for each rank, or a line for each. `a+b` runs a, then b.

        >>> Schedule.parse(["0F0 0F1 0D0 0D1", "1F0 1B0 1F1+1D1 1W0"]).micro_batches
        2
        """
        from autopar.schedules.simulator import validate

        lines = ranks.strip().splitlines() if isinstance(ranks, str) else ranks
        if not isinstance(lines, Iterable):
            raise ArgumentError(f"Expected a string for each rank, but got {ranks!r}.")
        return validate(cls(tuple(_parse_rank(i, line) for i, line in enumerate(lines))))

    @functools.cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each segment."""
        found = {job.segment: rank for rank, jobs in enumerate(self.ranks) for job in jobs}
        return tuple(found[segment] for segment in sorted(found))

    @functools.cached_property
    def micro_batches(self) -> int:
        """How many micro-batches it runs."""
        return 1 + max(job.micro_batch for jobs in self.ranks for job in jobs)

    def __str__(self) -> str:
        return "\n".join(" ".join(map(str, jobs)) for jobs in self.ranks)


def _parse_rank(rank: int, line: str) -> tuple[Job, ...]:
    if not isinstance(line, str):
        raise ArgumentError(f'Rank {rank} must be a string such as "0F0 0D0", but is {line!r}.')
    jobs: list[Job] = []
    for word in re.findall(r"[^\s,+\ufeff]+", line):
        if not (match := re.fullmatch(r"([0-9]{1,6})([FBWD])([0-9]{1,6})", word.upper())):
            raise StrategyError(
                f"Job {len(jobs)} of rank {rank} is {word!r}. A job is a segment, one of F, B, W "
                "and D, and a micro-batch, as in 3F0."
            )
        jobs.append(Job(int(match[1]), match[2], int(match[3])))
    return tuple(jobs)


def forward_only(schedule: Schedule) -> Schedule:
    """The schedule of a function without gradients."""
    return Schedule(tuple(tuple(j for j in jobs if j.kind == FORWARD) for jobs in schedule.ranks))


def split_segments(schedule: Schedule) -> set[int]:
    """The segments whose backward pass is ever two jobs."""
    return {job.segment for jobs in schedule.ranks for job in jobs if job.kind == WEIGHT_GRAD}


def can_fuse_last(schedule: Schedule) -> bool:
    """Whether each forward job of the last segment is followed at once by its backward job."""
    last, jobs = len(schedule.placement) - 1, schedule.ranks[schedule.placement[-1]]
    return all(
        following in (job._replace(kind=BACKWARD), job._replace(kind=INPUT_GRAD))
        for job, following in zip(jobs, (*jobs[1:], None), strict=True)
        if job[:2] == (last, FORWARD)
    )
