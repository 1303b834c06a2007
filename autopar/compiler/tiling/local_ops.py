"""What a loop over tiles does to a device's pieces, besides running the step's own ops."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from autopar.compiler.spmd.lower import COMBINE
from autopar.compiler.tiling.dims import TileDim


@dataclasses.dataclass(frozen=True)
class TileRun:
    """`count` tiles of `size` positions each, from `start` on."""

    is_plain_data = True

    start: int
    size: int
    count: int

    def lies_in(self, at: TileDim) -> bool:
        return at.start <= self.start < at.stop

    def offset(self, at: TileDim, trip: Any) -> Any:
        return trip * self.size + (self.start - at.start)


def _unfolded(x: Any, at: TileDim, length: int) -> Any:
    """`x` with the tiled index as a dimension of its own, after `at.dim`."""
    rest = x.shape[at.dim] // (at.outer * length)
    return x.reshape(*x.shape[: at.dim], at.outer, length, rest, *x.shape[at.dim + 1 :])


@dataclasses.dataclass(frozen=True)
class Take:
    """The tile of this trip."""

    is_plain_data = True

    at: TileDim
    run: TileRun

    def __call__(self, whole: Any, trip: Any) -> list[Any]:
        at, size = self.at, self.run.size
        shape = list(whole.shape)
        shape[at.dim] = shape[at.dim] // at.length * size
        unfolded, offset = _unfolded(whole, at, at.length), self.run.offset(at, trip)
        return [lax.dynamic_slice_in_dim(unfolded, offset, size, at.dim + 1).reshape(shape)]


@dataclasses.dataclass(frozen=True)
class Put:
    """A joined result with the tile of this trip in its place."""

    is_plain_data = True

    at: TileDim
    run: TileRun

    def __call__(self, whole: Any, tile: Any, trip: Any) -> list[Any]:
        at, offset = self.at, self.run.offset(self.at, trip)
        unfolded = _unfolded(whole, at, at.length), _unfolded(tile, at, self.run.size)
        return [lax.dynamic_update_slice_in_dim(*unfolded, offset, at.dim + 1).reshape(whole.shape)]


@dataclasses.dataclass(frozen=True)
class Combine:
    """A running result with one more term."""

    is_plain_data = True

    kind: str

    def __call__(self, total: Any, term: Any, trip: Any) -> list[Any]:
        return [COMBINE[self.kind](total, term.astype(total.dtype))]


@dataclasses.dataclass(frozen=True)
class Fill:
    """A tile that is all padding."""

    is_plain_data = True

    shape: tuple[int, ...]

    def __call__(self, value: Any) -> list[Any]:
        return [lax.broadcast(value, self.shape)]


@dataclasses.dataclass(frozen=True)
class Cast:
    """A finished sum in the type that the step gave it."""

    is_plain_data = True

    dtype: Any

    def __call__(self, total: Any) -> list[Any]:
        return [total.astype(self.dtype)]


@dataclasses.dataclass(frozen=True)
class Relocate:
    """Indices into a table as indices into its tile, with -1 for those that lie elsewhere.

    Attributes:
        clips: Whether an index beyond the table stands for the nearest row, or else for none.
    """

    is_plain_data = True

    at: TileDim
    run: TileRun
    clips: bool

    def locate(self, indices: Any, trip: Any) -> tuple[Any, Any]:
        """The nearest row's place in the tile, and whether the tile has it."""
        local = jnp.clip(indices.astype(int), 0, self.at.length - 1)
        local -= self.run.offset(self.at, trip)
        return local, (local >= 0) & (local < self.run.size)

    def __call__(self, indices: Any, trip: Any) -> list[Any]:
        local, is_here = self.locate(indices, trip)
        if not self.clips:
            is_here &= (indices.astype(int) >= 0) & (indices.astype(int) < self.at.length)
        return [jnp.where(is_here, local, -1).astype("int32")]


@dataclasses.dataclass(frozen=True)
class ZeroOthers:
    """The rows that a gather found in a tile, with zeros for those of other tiles."""

    is_plain_data = True

    relocate: Relocate
    window_dims: tuple[int, ...]

    def __call__(self, rows: Any, indices: Any, trip: Any) -> list[Any]:
        is_here = self.relocate.locate(indices, trip)[1][..., 0]
        return [jnp.where(jnp.expand_dims(is_here, self.window_dims), rows, jnp.zeros_like(rows))]


@dataclasses.dataclass(frozen=True)
class Applied:
    """A function of the pieces."""

    is_plain_data = True

    fn: Callable[..., Any]

    def __call__(self, *pieces: Any) -> list[Any]:
        return [self.fn(*pieces)]
