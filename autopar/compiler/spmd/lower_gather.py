"""Runs an op whose first operand is split along a dimension in which it looks up positions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.ir.evaluate import bind
from autopar.ir.program import Op, Value
from autopar.resharding.shards import count_below, locate
from autopar.rules.indexing import Lookup, indexed_dims

_Mode = lax.GatherScatterMode


def look_up_in_shard(op: Op, shards: Sequence[jax.Array]) -> jax.Array:
    """Runs `op`, whose params are resized already, on the rows that this device holds."""
    if op.name == "ragged_dot_general":
        return _ragged_dot(op, *shards)
    return _gather(op, *shards) if op.name == "gather" else _scatter(op, *shards)


def _local_indices(op: Op, indices: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The clamped indices into this device's piece, which are its own, and which were in range."""
    table: Value = op.inputs[0]
    lookup = Lookup.of(op)
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    is_local = in_range = jnp.ones(indices.shape[:-1], bool)
    columns = []
    for column, dim in enumerate(op.params["dimension_numbers"][2]):
        index = jnp.clip(indices[..., column], 0, table.shape[dim] - lookup.window[dim])
        in_range &= index == indices[..., column]
        index = index.astype(int)
        if dim in lookup.indexed:
            index, here = locate(index, op.dist.operands[0], table.shape, dim)
            is_local &= here
        columns.append(index)
    return jnp.stack(columns, -1), is_local, in_range


def without_hints(op: Op, **params: Any) -> Op:
    hints = {"indices_are_sorted": False, "unique_indices": False}
    return op.replace(params={**op.params, **hints, **params})


def _gather(op: Op, table: jax.Array, indices: jax.Array) -> jax.Array:
    """Looks up the rows that this device holds, and gives zeros for the others."""
    local, is_local, in_range = _local_indices(op, indices)
    if op.params["mode"] == _Mode.FILL_OR_DROP:  # The nearest row's device gives the fill value.
        local = jnp.where(in_range[..., None], local, -1)
    (rows,) = bind(without_hints(op), [table, local])
    window_dims = op.params["dimension_numbers"].offset_dims
    return jnp.where(jnp.expand_dims(is_local, window_dims), rows, jnp.zeros_like(rows))


def _scatter(op: Op, table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """Applies the updates to the rows that this device holds, and drops the others."""
    local, is_local, in_range = _local_indices(op, indices)
    if op.params["mode"] != _Mode.CLIP:
        is_local &= in_range
    local = jnp.where(is_local[..., None], local, -1)
    dropping = without_hints(op, mode=_Mode.FILL_OR_DROP)
    (scattered,) = bind(dropping, [table, lone_index_in_range(local), updates])
    return unless_dropped(scattered, table, local)


def lone_index_in_range(indices: jax.Array) -> jax.Array:
    """A scatter's indices, of which -1 drops an update. A lone one is made 0 instead.

    XLA:CPU 0.10 would read it as the row before the table, if that is a dynamic slice.
    """
    return jnp.maximum(indices, 0) if indices.size == indices.shape[-1] else indices


def unless_dropped(scattered: jax.Array, table: jax.Array, indices: jax.Array) -> jax.Array:
    """Undoes the update at a lone index that was -1."""
    is_lone = indices.size == indices.shape[-1]
    return jnp.where((indices < 0).any(), table, scattered) if is_lone else scattered


def _ragged_dot(op: Op, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
    """Trims each group to the rows that this device holds."""
    (dim,) = indexed_dims(op)
    ends = count_below(jnp.cumsum(sizes), op.dist.operands[0], op.inputs[0].shape, dim)
    return bind(op, [lhs, rhs, jnp.diff(ends, prepend=0).astype(sizes.dtype)])[0]
