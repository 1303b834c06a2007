"""`Rule`: a description, as data, of the ways in which an op can be split."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from autopar.layout.placements import Shape


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Factor:
    """One index of an op's loop nest, such as m, k or n of a matmul."""

    size: int


def factors(shape: Sequence[int]) -> list[Factor]:
    """A new factor for each dimension of `shape`."""
    return [Factor(size) for size in shape]


Dims = Sequence[Factor | tuple[Factor, ...] | None]
"""For each dimension of a tensor: its factor, its factors from major to minor, or `None`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """The factors of an op's operands and results.

    Splitting a factor splits every dimension that has it, and the op then runs on the shards. A
    dimension given as `None` stays whole.

    Attributes:
        linear_in: Sets of operands that may be partial sums together, leaving a partial sum.
        reduce: How a result's terms combine when a factor that it lacks is split: `"sum"`, `"max"`
            or `"min"`. With `None`, such factors stay whole.
        addends: Operands that are added to such a sum, and so must count once.
        whole: Factors that must not be split.
        can_pad: Whether the op may run on shards that end in arbitrary values, or along which
            factors it may. Along one that it reduces, they end in the reduction's identity.
        resize: Takes the shapes of the operands' and results' shards, and gives the params
            that change with them.
    """

    operands: Sequence[Dims]
    results: Sequence[Dims]
    linear_in: Sequence[Collection[int]] = ()
    reduce: str | None = None
    addends: Collection[int] = ()
    whole: Collection[Factor] = ()
    can_pad: bool | Collection[Factor] = True
    resize: Callable[[Sequence[Shape], Sequence[Shape]], Mapping[str, Any]] | None = None


def result_shape(param: str) -> Callable[[Sequence[Shape], Sequence[Shape]], dict[str, Shape]]:
    """A `resize` for ops with a param that is their result's shape."""
    return lambda operands, results: {param: results[0]}


def keeping(dims: Dims, touched: Collection[int]) -> list[Any]:
    """`dims`, with those in `touched` kept whole."""
    return [None if d in touched else factor for d, factor in enumerate(dims)]
