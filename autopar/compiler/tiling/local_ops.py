"""What a loop over tiles does to a device's pieces, besides running the step's own ops."""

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
    is_plain_data = True

    fn: Callable[..., Any]
    static: tuple[Any, ...] = ()

    def __call__(self, *shards: Any) -> list[Any]:
        return [self.fn(*self.static, *shards)]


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


def take(at: TileDim, run: TileRun, whole: Any, trip: Any) -> Any:
    shape = list(whole.shape)
    shape[at.dim] = shape[at.dim] // at.length * run.size
    unfolded, offset = _unfolded(whole, at, at.length), run.offset(at, trip)
    return lax.dynamic_slice_in_dim(unfolded, offset, run.size, at.dim + 1).reshape(shape)


def put(at: TileDim, run: TileRun, whole: Any, tile: Any, trip: Any) -> Any:
    offset = run.offset(at, trip)
    unfolded = _unfolded(whole, at, at.length), _unfolded(tile, at, run.size)
    return lax.dynamic_update_slice_in_dim(*unfolded, offset, at.dim + 1).reshape(whole.shape)


def combine(kind: str, total: Any, term: Any, trip: Any) -> Any:
    return COMBINE[kind](total, term.astype(total.dtype))


def fill(shape: Shape, value: Any) -> Any:
    return lax.broadcast(value, shape)


def cast(dtype: Any, total: Any) -> Any:
    return total.astype(dtype)


def _locate(at: TileDim, run: TileRun, indices: Any, trip: Any) -> tuple[Any, Any]:
    local = jnp.clip(indices.astype(int), 0, at.length - 1) - run.offset(at, trip)
    return local, (local >= 0) & (local < run.size)


def relocate(at: TileDim, run: TileRun, clips: bool, indices: Any, trip: Any) -> Any:
    local, is_here = _locate(at, run, indices, trip)
    if not clips:
        is_here &= (indices.astype(int) >= 0) & (indices.astype(int) < at.length)
    return jnp.where(is_here, local, -1).astype("int32")


def zero_others(
    at: TileDim, run: TileRun, window_dims: tuple[int, ...], rows: Any, indices: Any, trip: Any
) -> Any:
    is_here = _locate(at, run, indices, trip)[1][..., 0]
    return jnp.where(jnp.expand_dims(is_here, window_dims), rows, jnp.zeros_like(rows))
