"""Works out whether an op can run on tiles, and where its tensors have the tiled index.

Tiling an index is like sharding it over time, so the ops' sharding rules give the answer. All sizes
here are those of one device's shards.
"""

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

_NEVER_TILED = primitives.MERGES | primitives.TRANSFERS | {primitives.LOCAL}


class TileDim(NamedTuple):
    """Where the tiled index lies in one device's shard of a tensor.

    Dimension `dim` is viewed as `[outer, length, rest]`, and the index runs over `length`. For
    example, after `[B, T] -> [B * T]`, the index T is `TileDim(0, outer=B, length=T)`.

    The tensor covers the index's positions from `start` to `stop`. That lines a slice up with its
    source: if `tokens` has `start=0`, then `tokens[:, 1:]` has `start=1`.
    """

    dim: int
    outer: int
    length: int
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.length


class OpDims(NamedTuple):
    """The `TileDim` of each operand and result of an op. `None` where a tensor lacks the index.

    Attributes:
        reduce: If the op reduces over the index, how the tiles' results combine: sum, max or min.
    """

    operands: tuple[TileDim | None, ...]
    results: tuple[TileDim | None, ...]
    reduce: str | None = None

    @property
    def extent(self) -> TileDim:
        """The positions that the op runs over: those of its first tiled result, or else operand."""
        return next(filter(None, (*self.results, *self.operands)))


def tile_dims(op: Op, tensor: int, at: TileDim) -> OpDims | None:
    """How `op` runs on tiles if its tensor number `tensor` is tiled `at`. `None` if it cannot.

    Tensors are numbered operands first, then results.
    """
    if op.regions or op.name in _NEVER_TILED:
        return None
    # A kernel such as flash attention was chosen for its shapes, and has no large intermediates.
    if op.name == primitives.CUSTOM_CALL and isinstance(op.params["box"].fn, KnowsItsWork):
        return None
    if op.name == primitives.RESHARD:
        found = _through_reshard(op, at)
    elif op.name == primitives.FENCE:  # One with a lag times the gathering of a whole weight.
        found = None if op.params["lag"] else OpDims((at,), (at,))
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
        # Padding is masked by its position in the whole shard, which an op on a tile does not know.
        is_padded = own is not None and own.dim in padded_dims(attr, value.shape)
        if is_padded or value.dtype == jax.dtypes.float0:
            return None
    return found


def shifts(op: Op, dim: int) -> bool:
    """Whether the op is a `slice` or `pad` along `dim`, such as the one in `labels[:, 1:]`."""
    if op.name == "pad":
        return any(op.params["padding_config"][dim])
    return op.name == "slice" and op.inputs[0].shape[dim] != op.outputs[0].shape[dim]


def _through_reshard(op: Op, at: TileDim) -> OpDims | None:
    """A reshard can run on tiles if it leaves the sharding of the tiled dimension as it is."""
    (src,), (dst,) = op.dist.operands, op.dist.results
    before, after = ((a.mesh, a.dims_mapping[at.dim], spans_of(a, at.dim)) for a in (src, dst))
    return OpDims((at,), (at,)) if before == after else None


def _through_shift(op: Op, tensor: int, at: TileDim) -> OpDims | None:
    """Tiles a `slice` or `pad` along the tiled index, by giving its result another `start`.

    Strides and interior padding are not supported, and the index must span the whole dimension.
    """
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
    """Tiles an op by its sharding rule: each tensor that has the tiled factor is tiled along it.

    A gather or scatter can be tiled along the dimension that it indexes into only if each index is
    one number, and the tiled index spans that dimension. A reduction with addends cannot be tiled,
    since they would be added once per tile.
    """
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
    """A copy of the op with the shapes and params that one device sees. `None` without a rule."""
    if (rule := rule_for(op)) is None:
        return None
    inputs, outputs = (
        tuple(v.like(a.local_shape(v.shape)) for v, a in zip(values, attrs, strict=True))
        for values, attrs in ((op.inputs, op.dist.operands), (op.outputs, op.dist.results))
    )
    shapes = [v.shape for v in inputs], [v.shape for v in outputs]
    params = factor_map(rule).resized(op.params, *shapes)
    return op.replace(inputs=inputs, outputs=outputs, params=params)
