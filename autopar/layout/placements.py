"""What one mesh axis does with a tensor."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from autopar.errors import LayoutError, unknown_name

Shape = tuple[int, ...]
REDUCE_TYPES = ("sum", "avg", "max", "min")


@dataclasses.dataclass(frozen=True)
class Shard:
    """The devices along a mesh axis hold consecutive shards of tensor dimension `dim`."""

    dim: int


@dataclasses.dataclass(frozen=True)
class Replicate:
    """The devices along a mesh axis hold the same values."""


@dataclasses.dataclass(frozen=True)
class Partial:
    """The tensor is the sum, avg, max or min of what the devices along a mesh axis hold."""

    reduce_type: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_type not in REDUCE_TYPES:
            raise LayoutError(unknown_name("reduce_type", str(self.reduce_type), REDUCE_TYPES))


Placement = Shard | Replicate | Partial
SUM = Partial("sum")


class Split(NamedTuple):
    """An axis of n devices views `dim` as `(outer, n, rest)`, and each takes one middle index.

    `outer` orders the axes that share a dimension: under `P(("x", "y"))` it is 1 for x, and the
    size of x for y. Any larger `outer` leaves a strided shard. So each axis can be reasoned about
    alone, and `[T, B] -> [T * B]` keeps a split of B without moving data.
    """

    dim: int
    outer: int = 1


Entry = Split | Partial | None
"""The internal form of a placement. `None` is replicated."""

Span = tuple[int, int]
"""The `outer` of one axis on a dimension, and its number of devices."""


def are_contiguous(spans: Iterable[Span]) -> bool:
    """Whether the spans leave each device one consecutive shard."""
    covered = 1
    for outer, count in sorted(spans):
        if outer != covered:
            return False
        covered *= count
    return True


def divide_evenly(size: int, spans: Iterable[Span]) -> bool:
    """Whether the spans nest in one another, and split `size` without padding."""
    covered = 1
    for outer, count in sorted(spans):
        if outer % covered:
            return False
        covered = outer * count
    return size % covered == 0


def with_dim(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`shape`, with `sizes` in place of one dimension."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])
