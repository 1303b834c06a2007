"""Runs a reshard function on pieces of any dtype and size."""

import math

import jax
import jax.numpy as jnp

from autopar.ir.program import is_key
from autopar.layout.attrs import attr_of, entries_of
from autopar.layout.placements import Shape
from autopar.resharding.search import Move


def lower_move(move: Move, x: jax.Array, shape: Shape) -> jax.Array:
    """This device's piece after `move`, for a tensor of this whole shape."""
    if is_key(x.dtype):
        data = jax.random.key_data(x)
        src, dst = (attr_of(a.mesh, data.ndim, entries_of(a)) for a in (move.src, move.dst))
        moved = lower_move(Move(move.func, src, dst), data, shape + data.shape[x.ndim :])
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(x))
    if math.prod(shape) == 0:  # Collectives refuse empty arrays.
        return jnp.zeros(move.dst.local_shape(shape), x.dtype)
    return move.func.lower(x, move.src, move.dst, shape)
