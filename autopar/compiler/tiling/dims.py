"""Follows the index along which a value is tiled through an op, at one device's shapes."""

from typing import NamedTuple

import jax

from autopar.ir import primitives
from autopar.ir.custom_call import KnowsItsWork
from autopar.ir.program import Op
from autopar.layout.attrs import padded_dims, spans_of
from autopar.layout.placements import Split
from autopar.rules.factor_map import factor_map
from autopar.rules.indexing import indexed_dims
from autopar.rules.registry import rule_for

_NEVER_TILED = primitives.MERGES | primitives.TRANSFERS | {primitives.FENCE, primitives.LOCAL}


class TileDim(NamedTuple):
    """Where the tiled index lies in a device's piece of a tensor.

    The dimension `dim` is read as `[outer, length, rest]`, and the index runs over `length`. It
    counts from `start`, by which a slice of a tensor lines up with the tensor.
    """

    dim: int
    outer: int
    length: int
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.length


class OpDims(NamedTuple):
    """The same for each operand and result of an op, or `None` where a tensor lacks the index.

    Attributes:
        reduce: How the tiles' terms combine, if the results lack the index.
    """

    operands: tuple[TileDim | None, ...]
    results: tuple[TileDim | None, ...]
    reduce: str | None = None

    @property
    def extent(self) -> TileDim:
        """A tensor over whose positions the op runs."""
        return next(filter(None, (*self.results, *self.operands)))


def tile_dims(op: Op, tensor: int, at: TileDim) -> OpDims | None:
    """How `op` runs on tiles, if it can. Tensors are numbered operands first, then results."""
    if op.regions or op.name in _NEVER_TILED:
        return None
    # A kernel was chosen for the shapes that it has, and holds nothing large.
    if op.name == primitives.CUSTOM_CALL and isinstance(op.params["box"].fn, KnowsItsWork):
        return None
    if op.name == primitives.RESHARD:
        found = _through_reshard(op, at)
    elif op.name == primitives.FULL:
        found = OpDims((), (at,))
    elif shifts(op, at.dim):
        found = _through_shift(op, tensor, at)
    else:
        found = _by_rule(op, tensor, at)
    if found is None:
        return None
    values, attrs = (*op.inputs, *op.outputs), (*op.dist.operands, *op.dist.results)
    for value, attr, own in zip(values, attrs, (*found.operands, *found.results), strict=True):
        # Padding is hidden by its position in the whole piece, which a tile does not know.
        is_padded = own is not None and own.dim in padded_dims(attr, value.shape)
        if is_padded or value.dtype == jax.dtypes.float0:
            return None
    return found


def shifts(op: Op, dim: int) -> bool:
    """Whether the op drops or adds positions at the ends of a dimension, as for shifted labels."""
    if op.name == "pad":
        return any(op.params["padding_config"][dim])
    return op.name == "slice" and op.inputs[0].shape[dim] != op.outputs[0].shape[dim]


def _through_reshard(op: Op, at: TileDim) -> OpDims | None:
    (src,), (dst,) = op.dist.operands, op.dist.results
    before, after = ((a.mesh, a.dims_mapping[at.dim], spans_of(a, at.dim)) for a in (src, dst))
    return OpDims((at,), (at,)) if before == after else None


def _through_shift(op: Op, tensor: int, at: TileDim) -> OpDims | None:
    if op.name == "pad":
        low, _, interior = op.params["padding_config"][at.dim]
        offset, has_gaps = -int(low), interior != 0
    else:
        strides = op.params["strides"]
        offset = int(op.params["start_indices"][at.dim])
        has_gaps = strides is not None and strides[at.dim] != 1
    old, new = op.inputs[0].shape[at.dim], op.outputs[0].shape[at.dim]
    if has_gaps or at.length != (new if tensor else old) or not min(old, new):
        return None
    start = at.start - offset if tensor else at.start
    operand, result = TileDim(at.dim, 1, old, start), TileDim(at.dim, 1, new, start + offset)
    return OpDims((operand, *[None] * (len(op.inputs) - 1)), (result,))


def _by_rule(op: Op, tensor: int, at: TileDim) -> OpDims | None:
    local = _at_shard_shapes(op)
    if local is None or (rule := rule_for(local)) is None:
        return None
    factors = factor_map(rule)
    choice = factors.project(tensor, Split(at.dim, at.outer))
    if choice is None or choice.factor.size % (choice.outer * at.length):
        return None
    dims = tuple(
        at._replace(dim=entry.dim, outer=entry.outer) if isinstance(entry, Split) else None
        for entry in factors.entries(choice)
    )
    operands, results = dims[: len(op.inputs)], dims[len(op.inputs) :]
    if (table := operands[0] if operands else None) and table.dim in indexed_dims(op):
        is_simple = op.name != "ragged_dot_general" and op.inputs[1].shape[-1] == 1
        if not is_simple or table.length != op.inputs[0].shape[table.dim]:
            return None
    if not factors.reduces(choice.factor):
        return OpDims(operands, results)
    return None if rule.addends else OpDims(operands, results, rule.reduce)


def _at_shard_shapes(op: Op) -> Op | None:
    """The op as one device runs it, if it has a rule."""
    if (rule := rule_for(op)) is None:
        return None
    inputs, outputs = (
        tuple(v.like(a.local_shape(v.shape)) for v, a in zip(values, attrs, strict=True))
        for values, attrs in ((op.inputs, op.dist.operands), (op.outputs, op.dist.results))
    )
    shapes = [v.shape for v in inputs], [v.shape for v in outputs]
    params = factor_map(rule).resized(op.params, *shapes)
    return op.replace(inputs=inputs, outputs=outputs, params=params)
