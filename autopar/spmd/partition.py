"""Runs a laid-out program on one device's pieces, inside `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from autopar.errors import ProgramError
from autopar.ir import names
from autopar.ir.evaluate import bind, evaluate
from autopar.ir.program import Op, Program
from autopar.layout.dist_attr import padded_dims
from autopar.layout.placements import Split
from autopar.resharding.lowering import lower_move
from autopar.resharding.search import Move
from autopar.resharding.shards import fill_padding
from autopar.rules.rule import Rule, resized, rule_for

_COMBINE: dict[str, Any] = {
    "sum": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "last": lambda _, new: new,
}


def run_on_pieces(program: Program, pieces: Sequence[Any]) -> list[Any]:
    """This device's pieces of the outputs, from its pieces of the inputs."""
    return evaluate(program, pieces, _apply)


def _apply(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    dist = op.dist
    shapes = [attr.local_shape(v.shape) for v, attr in zip(op.outputs, dist.results, strict=True)]
    match op.name:
        case names.IDENTITY:
            return args
        case names.FULL:
            dtype = op.outputs[0].dtype
            value = op.params["value"]
            return [jnp.full(shapes[0], value, dtype) if value else jnp.zeros(shapes[0], dtype)]
        case names.RESHARD:
            move = Move(op.params["func"], *dist.operands, *dist.results)
            return [lower_move(move, args[0], op.outputs[0].shape)]
        case names.ACCUMULATE:
            term, total = args
            return [_COMBINE[op.params["kind"]](total, term)]
        case names.COLLECT:
            part, parts, index = args
            return [lax.dynamic_update_index_in_dim(parts, part, index, op.params["dim"])]
    if op.regions or not any(any(a.entries) for a in (*dist.operands, *dist.results)):
        return bind(op, args, _apply)
    results = _apply_split(op, args, shapes)
    if [jnp.shape(result) for result in results] != shapes:
        raise ProgramError(
            f"{op.source}: by its rule, {op.name} should give pieces of shapes {shapes}, but it "
            f"gave {[jnp.shape(result) for result in results]}. The rule may need a `resize`."
        )
    return results


def _apply_split(op: Op, args: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Sequence[Any]:
    rule = rule_for(op)
    assert rule is not None
    local = op.replace(params=resized(op, [jnp.shape(arg) for arg in args], shapes))
    args = [_hide_padding(op, rule, i, arg) for i, arg in enumerate(args)]
    is_positional = any(
        factor in rule.positional
        for i, attr in enumerate(op.dist.operands)
        for entry in attr.entries
        if isinstance(entry, Split)
        for factor in rule.tensors[i][entry.dim]
    )
    return [rule.lower(local, *args)] if is_positional and rule.lower else bind(local, args)


def _hide_padding(op: Op, rule: Rule, index: int, piece: Any) -> Any:
    """Keeps the padding of the dimensions that an op reduces over out of its result."""
    attr, shape = op.dist.operands[index], op.inputs[index].shape
    for dim in padded_dims(attr, shape):
        if rule.reduce and rule.reduces(rule.tensors[index][dim][0]):
            piece = fill_padding(piece, attr.dims_mapping[dim], dim, shape[dim], rule.reduce)
    return piece
