"""Lowers gather, scatter and ragged dot when the dimension that they index into is sharded.

The usual case is an embedding table sharded by rows. Each device serves the indices that fall in
its shard. A gather returns zeros for the others, so its result is a partial sum.
"""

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
    """Runs `op` on the rows that this device holds. Its params must be resized to the shards."""
    if op.name == "ragged_dot_general":
        return _ragged_dot(op, *shards)
    return _gather(op, *shards) if op.name == "gather" else _scatter(op, *shards)


def _local_indices(op: Op, indices: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Translates indices into the whole table to indices into this device's shard.

    Returns the local indices, a mask of those that lie in this shard once clamped to the table, and
    a mask of those that needed no clamping.
    """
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
    """A gather or scatter with `params` changed, and no promise of sorted or unique indices.

    Those promises no longer hold once indices have been clamped or replaced by -1.
    """
    hints = {"indices_are_sorted": False, "unique_indices": False}
    return op.replace(params={**op.params, **hints, **params})


def _gather(op: Op, table: jax.Array, indices: jax.Array) -> jax.Array:
    """Looks up the rows that this device holds, and returns zeros for the others."""
    local, is_local, in_range = _local_indices(op, indices)
    if op.params["mode"] == _Mode.FILL_OR_DROP:
        # Keep an out-of-range index out of range. Only the device that holds the nearest row passes
        # the mask below, so the fill value enters the sum once.
        local = jnp.where(in_range[..., None], local, -1)
    (rows,) = bind(without_hints(op), [table, local])
    window_dims = op.params["dimension_numbers"].offset_dims
    return jnp.where(jnp.expand_dims(is_local, window_dims), rows, jnp.zeros_like(rows))


def _scatter(op: Op, table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """Applies the updates to the rows that this device holds, and drops the others."""
    local, is_local, in_range = _local_indices(op, indices)
    if op.params["mode"] != _Mode.CLIP:
        is_local &= in_range
    local = jnp.where(is_local[..., None], local, -1)  # A scatter drops the updates at -1.
    dropping = without_hints(op, mode=_Mode.FILL_OR_DROP)
    (scattered,) = bind(dropping, [table, lone_index_in_range(local), updates])
    return unless_dropped(scattered, table, local)


def lone_index_in_range(indices: jax.Array) -> jax.Array:
    """Replaces -1 ("drop this update") by 0 if a scatter has just one index.

    This works around XLA:CPU 0.10, which takes a single -1 for the row before the table if the
    table is a dynamic slice. Pass the scatter's result through `unless_dropped` afterwards.
    """
    return jnp.maximum(indices, 0) if indices.size == indices.shape[-1] else indices


def unless_dropped(scattered: jax.Array, table: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns the unchanged `table` if the scatter's only index was -1, and else `scattered`.

    This undoes the write to row 0 that `lone_index_in_range` causes.
    """
    is_lone = indices.size == indices.shape[-1]
    return jnp.where((indices < 0).any(), table, scattered) if is_lone else scattered


def _ragged_dot(op: Op, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
    """Runs a ragged dot with each group's size cut down to the rows that this device holds."""
    (dim,) = indexed_dims(op)
    ends = count_below(jnp.cumsum(sizes), op.dist.operands[0], op.inputs[0].shape, dim)
    return bind(op, [lhs, rhs, jnp.diff(ends, prepend=0).astype(sizes.dtype)])[0]
