"""Rewrites a lookup that only repeats its table's rows as a broadcast, which can be sharded.

`x[arange(n) // 2]` is `repeat(x, 2)`, and its transpose, a scatter-add, is a reshape and a sum.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.ir.constants import at_once, constant_producers, formula, remembered
from autopar.ir.dataflow import zero_values
from autopar.ir.edit import Builder, prune, rewrite
from autopar.ir.program import Constant, Op, Program, Value
from autopar.layout.placements import with_dim


class _Repeat(NamedTuple):
    """`times` copies along `dim`: of the whole table if `is_tiled`, else of each row in turn."""

    dim: int
    times: int
    is_tiled: bool

    def spread(self, x: jax.Array) -> jax.Array:
        at = self.dim + (not self.is_tiled)
        copies = jnp.broadcast_to(
            jnp.expand_dims(x, at), (*x.shape[:at], self.times, *x.shape[at:])
        )
        return copies.reshape(with_dim(x.shape, self.dim, x.shape[self.dim] * self.times))

    def summed(self, x: jax.Array) -> jax.Array:
        sizes = (self.times, -1) if self.is_tiled else (-1, self.times)
        copies = x.reshape(with_dim(x.shape, self.dim, *sizes))
        return copies.sum(self.dim + (not self.is_tiled), x.dtype)


def lookups_as_repeats(program: Program, wanted: Callable[[Op], bool]) -> Program:
    """Rewrites the gathers, scatters and tiles that `wanted` accepts, where they only repeat."""
    names = ("gather", "scatter", "scatter-add", "tile")
    if not any(op.name in names and wanted(op) for op in program.ops):
        return program
    fixed, zeros, changed = constant_producers(program), zero_values(program), []

    def repeat_of(op: Op) -> _Repeat | None:
        if op.name == "tile":
            dims = [d for d, times in enumerate(op.params["reps"]) if times > 1]
            return _Repeat(dims[0], op.params["reps"][dims[0]], True) if len(dims) == 1 else None
        indices = op.inputs[1]
        if (dim := _looked_up_dim(op)) is None or not (
            isinstance(indices, Constant) or indices in fixed
        ):
            return None
        rows = op.inputs[0].shape[dim]
        is_tiled = _is_tiled(formula(fixed, (), indices), rows)
        return None if is_tiled is None else _Repeat(dim, indices.size // rows, is_tiled)

    def rewriter(op: Op, builder: Builder) -> Value | None:
        repeat = repeat_of(op) if op.name in names and wanted(op) else None
        if (
            repeat is None
            or (op.name == "scatter" and repeat.times > 1)
            or op.outputs[0].dtype == bool
        ):
            return None
        changed.append(op)
        if op.name in ("gather", "tile"):
            return builder.call(
                lambda x: repeat.spread(x).reshape(op.outputs[0].shape), op.inputs[:1]
            )
        flat = with_dim(op.inputs[0].shape, repeat.dim, -1)
        total = builder.call(lambda x: repeat.summed(x.reshape(flat)), op.inputs[2:])
        is_all = op.name == "scatter" or op.inputs[0] in zeros
        return total if is_all else builder.call(jnp.add, [op.inputs[0], total])

    new = rewrite(program, rewriter, regions=False)
    return prune(new) if changed else program


def _looked_up_dim(op: Op) -> int | None:
    """The dimension of the table in which the indices pick whole slices, in place."""
    table, indices = op.inputs[:2]
    values = op.outputs[0] if op.name == "gather" else op.inputs[2]
    window, dropped, index_map, batching, _ = op.params["dimension_numbers"]
    if len(index_map) != 1 or tuple(dropped) != tuple(index_map) or batching:
        return None
    (dim,) = index_map
    fits = values.shape == with_dim(table.shape, dim, *indices.shape[:-1])
    fits &= {*window}.isdisjoint(range(dim, dim + indices.ndim - 1))
    return dim if fits and table.size and indices.size % table.shape[dim] == 0 else None


@remembered
def _is_tiled(indices: Program, rows: int) -> bool | None:
    """Whether the indices count the rows again and again, or repeat each. None if neither."""
    found = at_once(indices)().ravel()
    positions = np.arange(len(found))
    if np.array_equal(found, positions // max(len(found) // rows, 1)):
        return False
    return True if np.array_equal(found, positions % rows) else None
