"""Rules for gather and scatter. A table can be split along the dimension that is looked up."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.ir.evaluate import bind
from autopar.ir.program import Op, Value
from autopar.layout.placements import Shape
from autopar.resharding.shards import locate
from autopar.rules.rule import Factor, Rule, factors, register_rule

_Mode = lax.GatherScatterMode


@dataclasses.dataclass(frozen=True)
class _Lookup:
    """The factors of a gather, or of a scatter, whose updates are like a gather's result.

    Attributes:
        window: The size of each looked-up slice along each of the table's dimensions.
        indexed: The table's factors from which each index picks one position.
    """

    table: list[Factor | None]
    indices: list[Factor | None]
    values: list[Factor | None]
    window: list[int]
    indexed: list[Factor]

    @staticmethod
    def of(op: Op) -> "_Lookup":
        values_shape = (op.outputs[0] if op.name == "gather" else op.inputs[2]).shape
        window_dims, dropped, index_map, table_batch, index_batch = op.params["dimension_numbers"]
        table: list[Any] = factors(op.inputs[0].shape)
        indices = factors(op.inputs[1].shape[:-1])
        for table_dim, index_dim in zip(table_batch, index_batch, strict=True):
            indices[index_dim] = table[table_dim]
        sliced = [d for d in range(len(table)) if d not in (*dropped, *table_batch)]
        window, values = [1] * len(table), list[Factor | None](indices)
        for table_dim, dim in zip(sliced, window_dims, strict=True):
            window[table_dim] = size = values_shape[dim]
            values.insert(dim, table[table_dim] if size == table[table_dim].size else None)
        indexed = [table[d] for d in index_map if window[d] == 1 < table[d].size]
        table = [f if f in indexed or f in values else None for f in table]
        return _Lookup(table, [*indices, None], values, window, indexed)


@register_rule("gather")
def _gather(op: Op) -> Rule:
    lookup = _Lookup.of(op)
    dtype = op.outputs[0].dtype
    fills = op.params["mode"] == _Mode.FILL_OR_DROP and op.params["fill_value"] != 0

    def resize(operands: Sequence[Shape], results: Sequence[Shape]) -> dict[str, Any]:
        sizes = zip(op.params["slice_sizes"], op.inputs[0].shape, operands[0], strict=True)
        return {"slice_sizes": tuple(local if n == whole else n for n, whole, local in sizes)}

    return Rule(
        [lookup.table, lookup.indices],
        [lookup.values],
        linear_in=[] if fills else [{0}],
        reduce="sum" if jnp.issubdtype(dtype, np.number) else None,
        resize=resize,
        positional=lookup.indexed,
        lower=_gather_mine,
    )


@register_rule("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub")
def _scatter(op: Op) -> Rule:
    lookup = _Lookup.of(op)
    adds = op.name in ("scatter-add", "scatter-sub") and op.outputs[0].dtype != bool
    return Rule(
        [lookup.table, lookup.indices, lookup.values],
        [lookup.table],
        linear_in=[{0, 2}] if adds else [],
        reduce="sum" if adds else None,
        addends={0},
        positional=lookup.indexed,
        lower=_scatter_mine,
    )


def _local_indices(op: Op, indices: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The clamped indices into this device's piece, which are its own, and which were in range."""
    table: Value = op.inputs[0]
    lookup = _Lookup.of(op)
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    mine = in_range = jnp.ones(indices.shape[:-1], bool)
    columns = []
    for column, dim in enumerate(op.params["dimension_numbers"][2]):
        index = jnp.clip(indices[..., column], 0, table.shape[dim] - lookup.window[dim])
        in_range &= index == indices[..., column]
        index = index.astype(int)
        if lookup.table[dim] in lookup.indexed:
            index, here = locate(index, op.dist.operands[0], table.shape, dim)
            mine &= here
        columns.append(index)
    return jnp.stack(columns, -1), mine, in_range


def _without_hints(op: Op, **params: Any) -> Op:
    return op.replace(
        params={**op.params, "indices_are_sorted": False, "unique_indices": False, **params}
    )


def _gather_mine(op: Op, table: jax.Array, indices: jax.Array) -> jax.Array:
    """Looks up the rows that this device holds, and gives zeros for the others."""
    local, mine, in_range = _local_indices(op, indices)
    if op.params["mode"] == _Mode.FILL_OR_DROP:  # The nearest row's device gives the fill value.
        local = jnp.where(in_range[..., None], local, -1)
    (rows,) = bind(_without_hints(op), [table, local])
    window_dims = op.params["dimension_numbers"].offset_dims
    return jnp.where(jnp.expand_dims(mine, window_dims), rows, jnp.zeros_like(rows))


def _scatter_mine(op: Op, table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """Applies the updates to the rows that this device holds, and drops the others."""
    local, mine, in_range = _local_indices(op, indices)
    if op.params["mode"] != _Mode.CLIP:
        mine &= in_range
    local = jnp.where(mine[..., None], local, -1)
    return bind(_without_hints(op, mode=_Mode.FILL_OR_DROP), [table, local, updates])[0]
