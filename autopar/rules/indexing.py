"""Rules for gather and scatter. A table can be split along the dimension that is looked up."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.ir import primitives
from autopar.ir.program import Op
from autopar.layout.placements import Shape
from autopar.rules.registry import register_rule
from autopar.rules.rule import Factor, Rule, factors


@dataclasses.dataclass(frozen=True)
class Lookup:
    """The factors of a gather, or of a scatter, whose updates are like a gather's result.

    Attributes:
        window: The size of each looked-up slice along each of the table's dimensions.
        indexed: The table's dimensions from which each index picks one position.
    """

    table: list[Factor | None]
    indices: list[Factor | None]
    values: list[Factor | None]
    window: list[int]
    indexed: list[int]

    @staticmethod
    def of(op: Op) -> "Lookup":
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
        indexed = [d for d in index_map if window[d] == 1 < table[d].size]
        table = [f if d in indexed or f in values else None for d, f in enumerate(table)]
        return Lookup(table, [*indices, None], values, window, indexed)


@register_rule("gather")
def _gather(op: Op) -> Rule:
    lookup = Lookup.of(op)
    dtype = op.outputs[0].dtype
    fills = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and op.params["fill_value"] != 0

    def resize(operands: Sequence[Shape], results: Sequence[Shape]) -> dict[str, Any]:
        sizes = zip(op.params["slice_sizes"], op.inputs[0].shape, operands[0], strict=True)
        return {"slice_sizes": tuple(local if n == whole else n for n, whole, local in sizes)}

    return Rule(
        [lookup.table, lookup.indices],
        [lookup.values],
        linear_in=[] if fills else [{0}],
        reduce="sum" if jnp.issubdtype(dtype, np.number) else None,
        resize=resize,
    )


@register_rule(*primitives.SCATTERS)
def _scatter(op: Op) -> Rule:
    lookup = Lookup.of(op)
    adds = op.name in ("scatter-add", "scatter-sub") and op.outputs[0].dtype != bool
    return Rule(
        [lookup.table, lookup.indices, lookup.values],
        [lookup.table],
        linear_in=[{0, 2}] if adds else [],
        reduce="sum" if adds else None,
        addends={0},
    )


def indexed_dims(op: Op) -> list[int]:
    """The dimensions of operand 0 in which `op` looks positions up, if it does."""
    if op.name == "ragged_dot_general":
        return list(op.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions)
    return Lookup.of(op).indexed if op.name == "gather" or op.name in primitives.SCATTERS else []
