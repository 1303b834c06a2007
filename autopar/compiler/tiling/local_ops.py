"""The JAX functions that a loop over tiles runs besides the step's own ops.

Each acts on one device's shards, wrapped in `Applied`, with its static arguments first. `at` says
where a tensor has the tiled index, and `trip` is the number of the scan's iteration.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from autopar.compiler.spmd.lower import COMBINE
from autopar.compiler.tiling.dims import TileDim
from autopar.layout.placements import Shape


@dataclasses.dataclass(frozen=True)
class Applied:
    """The `fn` param of a `LOCAL` op: calls `fn(*static, *shards)` and returns its one result.

    Unlike a `functools.partial`, it is hashed and fingerprinted by its fields, so identical loops
    get equal fingerprints. For that, `fn` must be a module-level function, and `static` plain data.
    """

    is_plain_data = True

    fn: Callable[..., Any]
    static: tuple[Any, ...] = ()

    def __call__(self, *shards: Any) -> list[Any]:
        return [self.fn(*self.static, *shards)]


@dataclasses.dataclass(frozen=True)
class TileRun:
    """`count` consecutive tiles of `size` positions each, from position `start`: one `scan`."""

    is_plain_data = True

    start: int
    size: int
    count: int

    def lies_in(self, at: TileDim) -> bool:
        """Whether a tensor covers this run. `runs_of` ensures that it covers all of it or none."""
        return at.start <= self.start < at.stop

    def offset(self, at: TileDim, trip: Any) -> Any:
        """Where the tile of iteration `trip` begins, counted from the tensor's first position."""
        return trip * self.size + (self.start - at.start)


def _unfolded(x: Any, at: TileDim, length: int) -> Any:
    """Reshapes dimension `at.dim` to `[outer, length, rest]`: the index is then `at.dim + 1`."""
    rest = x.shape[at.dim] // (at.outer * length)
    return x.reshape(*x.shape[: at.dim], at.outer, length, rest, *x.shape[at.dim + 1 :])


def take(at: TileDim, run: TileRun, whole: Any, trip: Any) -> Any:
    """Slices this iteration's tile out of `whole`."""
    shape = list(whole.shape)
    shape[at.dim] = shape[at.dim] // at.length * run.size
    unfolded, offset = _unfolded(whole, at, at.length), run.offset(at, trip)
    return lax.dynamic_slice_in_dim(unfolded, offset, run.size, at.dim + 1).reshape(shape)


def put(at: TileDim, run: TileRun, whole: Any, tile: Any, trip: Any) -> Any:
    """Writes this iteration's `tile` into its place in `whole`."""
    offset = run.offset(at, trip)
    unfolded = _unfolded(whole, at, at.length), _unfolded(tile, at, run.size)
    return lax.dynamic_update_slice_in_dim(*unfolded, offset, at.dim + 1).reshape(whole.shape)


def combine(kind: str, total: Any, term: Any, trip: Any) -> Any:
    """Updates a running sum, max or min with one tile's `term`.

    `trip` is unused, and is there so that this takes the same operands as `put`.
    """
    return COMBINE[kind](total, term.astype(total.dtype))


def fill(shape: Shape, value: Any) -> Any:
    """Makes a tile of a `pad`'s result that lies entirely in the padding."""
    return lax.broadcast(value, shape)


def cast(dtype: Any, total: Any) -> Any:
    """Casts a finished float32 sum back to the dtype that it has in the step."""
    return total.astype(dtype)


def _locate(at: TileDim, run: TileRun, indices: Any, trip: Any) -> tuple[Any, Any]:
    """Clamps `indices` to the table. Returns them relative to the tile, and which lie in it."""
    local = jnp.clip(indices.astype(int), 0, at.length - 1) - run.offset(at, trip)
    return local, (local >= 0) & (local < run.size)


def relocate(at: TileDim, run: TileRun, clips: bool, indices: Any, trip: Any) -> Any:
    """Translates indices into a table to indices into its tile, with -1 for those outside it.

    With `clips`, an index beyond the table means the nearest row. Without, it is -1 in every tile.
    """
    local, is_here = _locate(at, run, indices, trip)
    if not clips:
        is_here &= (indices.astype(int) >= 0) & (indices.astype(int) < at.length)
    return jnp.where(is_here, local, -1).astype("int32")


def zero_others(
    at: TileDim, run: TileRun, window_dims: tuple[int, ...], rows: Any, indices: Any, trip: Any
) -> Any:
    """Zeroes the gathered `rows` whose indices lie in other tiles, so that tiles can be summed."""
    is_here = _locate(at, run, indices, trip)[1][..., 0]
    return jnp.where(jnp.expand_dims(is_here, window_dims), rows, jnp.zeros_like(rows))
