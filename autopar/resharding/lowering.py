"""Runs a reshard function on shards of any dtype and size."""

import math

import jax
import jax.numpy as jnp

from autopar.errors import ProgramError
from autopar.ir.program import is_key
from autopar.layout.attrs import attr_of, entries_of
from autopar.layout.placements import Shape
from autopar.resharding.search import Move


def lower_move(move: Move, x: jax.Array, shape: Shape) -> jax.Array:
    """This device's shard after `move`, for a tensor of this whole shape."""
    if is_key(x.dtype):
        data = jax.random.key_data(x)
        src, dst = (attr_of(a.mesh, data.ndim, entries_of(a)) for a in (move.src, move.dst))
        moved = lower_move(Move(move.func, src, dst), data, shape + data.shape[x.ndim :])
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(x))
    if math.prod(shape) == 0:  # Collectives refuse empty arrays.
        return jnp.zeros(move.dst.local_shape(shape), x.dtype)
    x = jnp.asarray(x)
    shard = move.func.lower(x, move.src, move.dst, shape)
    found = (jnp.shape(shard), jnp.result_type(shard))
    wanted = (move.dst.local_shape(shape), x.dtype)
    if found != wanted:
        raise ProgramError(
            f"From {move.src} to {move.dst}, the reshard function {move.func.name} must give a "
            f"piece of shape {wanted[0]} and type {wanted[1]}, but gave {found[0]} and {found[1]}."
        )
    return shard
