"""`Site`: when and where an op runs."""

import enum
from typing import Any, NamedTuple


class Phase(NamedTuple):
    """A loop over the micro-batches, or the ops that run once per step between two such loops.

    Phases run in their sorted order. `Phase()` comes before the first loop.
    """

    loops_done: int = 0
    is_loop: bool = False


class JobKind(enum.IntEnum):
    """A segment's jobs for one micro-batch, in the order in which they run."""

    FORWARD = 0
    FUSED = 1
    """Forward and backward as one job, which takes the backward job's place in the schedule."""
    BACKWARD = 2
    WEIGHTS = 3
    """The weights' gradients, where a schedule runs them apart from the rest of backward."""


class Site(NamedTuple):
    """When and where an op runs. On one stage, sites run in their sorted order.

    Attributes:
        phase: The micro-batch loop that holds the op, or else how many loops precede it.
        stage: The pipeline stage.
        kind: In a loop, the kind of job that holds the op.
        segment: The consecutive part of the model that this job runs.
    """

    phase: Phase = Phase()
    stage: int = 0
    kind: JobKind = JobKind.FORWARD
    segment: int = 0

    @property
    def job_order(self) -> tuple[JobKind, int]:
        """A sort key for a loop's jobs. The backward pass visits the segments in reverse."""
        return self.kind, -self.segment if self.has_backward else self.segment

    def __lt__(self, other: Any) -> bool:
        return (*self[:2], self.job_order) < (*other[:2], other.job_order)

    def __gt__(self, other: Any) -> bool:
        return other < self

    def __le__(self, other: Any) -> bool:
        return not other < self

    def __ge__(self, other: Any) -> bool:
        return not self < other

    @property
    def in_loop(self) -> bool:
        return self.phase.is_loop

    @property
    def has_backward(self) -> bool:
        """Whether the job runs backward ops. A fused job also runs forward ones."""
        return self.kind is not JobKind.FORWARD

    @property
    def scheduled_kind(self) -> JobKind:
        """The kind under which a schedule lists the job: a fused job counts as backward."""
        return JobKind.BACKWARD if self.kind is JobKind.FUSED else self.kind

    def in_job(self, kind: JobKind) -> "Site":
        """The site of the same segment's job of another kind."""
        return Site(self.phase, self.stage, kind, self.segment)

    def before_loop(self) -> "Site":
        """The once-per-step site just before this loop, or this site if it is outside a loop."""
        return Site(Phase(self.phase.loops_done), self.stage)

    def after_loop(self) -> "Site":
        """The once-per-step site just after this loop, or this site if it is outside a loop."""
        return Site(Phase(self.phase.loops_done + self.in_loop), self.stage)

    def on_stage(self, stage: int) -> "Site":
        return self._replace(stage=stage)

    def reaches(self, user: "Site") -> bool:
        """Whether an op at `user`, on the same stage, can directly read a value produced here.

        A value from inside a loop is not visible after it unless the micro-batches are combined.
        """
        return self <= user and (self.phase == user.phase or not self.in_loop)
