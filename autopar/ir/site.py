"""`Site`: when and where an op runs."""

import enum
from typing import NamedTuple


class JobKind(enum.IntEnum):
    """A segment's jobs for one micro-batch, in the order in which they run."""

    FORWARD = 0
    BACKWARD = 1
    WEIGHTS = 2
    """The weights' gradients, where a schedule takes them apart from the rest of backward."""


class Site(NamedTuple):
    """When and where an op runs. On one stage, sites run in their sorted order.

    Attributes:
        phase: Phases alternate between running once per step and looping over the micro-batches.
        stage: The pipeline stage.
        kind: In a loop, the job that holds the op.
        turn: That job's segment, negated for backward, which meets the segments in reverse.
    """

    phase: int = 0
    stage: int = 0
    kind: JobKind = JobKind.FORWARD
    turn: int = 0

    @staticmethod
    def of_job(phase: int, stage: int, kind: JobKind, segment: int) -> "Site":
        return Site(phase, stage, kind, segment if kind is JobKind.FORWARD else -segment)

    @property
    def segment(self) -> int:
        return abs(self.turn)

    def in_job(self, kind: JobKind) -> "Site":
        """The site of another job of this segment."""
        return Site.of_job(self.phase, self.stage, kind, self.segment)

    @staticmethod
    def after_loops(count: int) -> "Site":
        """Once per step, when `count` loops have finished."""
        return Site(2 * count)

    @staticmethod
    def in_loop_number(number: int) -> "Site":
        """In a loop, counting from 0."""
        return Site(2 * number + 1)

    @property
    def in_loop(self) -> bool:
        return self.phase % 2 == 1

    @property
    def is_backward(self) -> bool:
        return self.kind is not JobKind.FORWARD

    def before_loop(self) -> "Site":
        """The last site on this stage, up to this one, that runs once per step."""
        return Site(self.phase - self.in_loop, self.stage)

    def after_loop(self) -> "Site":
        """The first site on this stage, from this one on, that runs once per step."""
        return Site(self.phase + self.in_loop, self.stage)

    def on_stage(self, stage: int) -> "Site":
        return self._replace(stage=stage)

    def reaches(self, user: "Site") -> bool:
        """Whether an op at `user`, on the same stage, can read a value made here as it is."""
        return self <= user and (self.phase == user.phase or not self.in_loop)
