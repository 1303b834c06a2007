"""Evaluates a laid-out program on one device's shards, to be traced inside `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autopar.compiler.spmd.lower_gather import look_up_in_shard
from autopar.compiler.spmd.user_shard_map import emulate_shard_map
from autopar.errors import ProgramError
from autopar.ir import primitives
from autopar.ir.custom_call import CustomCall
from autopar.ir.evaluate import bind
from autopar.ir.outlining import evaluate_outlined
from autopar.ir.program import Op, Program
from autopar.layout.attrs import padded_dims
from autopar.layout.mesh import EXPERT_AXIS
from autopar.layout.placements import Shape
from autopar.resharding.lowering import lower_move
from autopar.resharding.search import Move
from autopar.resharding.shards import fill_padding
from autopar.rules.factor_map import FactorMap, factor_map
from autopar.rules.indexing import indexed_dims
from autopar.rules.registry import rule_for

# How each kind of reduction updates a running total with a new term.
COMBINE: dict[str, Any] = {
    "sum": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "last": lambda _, new: new,
}


def run_on_shards(program: Program, shards: Sequence[Any]) -> list[Any]:
    """Computes this device's shards of the outputs from its shards of the inputs."""
    return evaluate_outlined(program, shards, apply_to_shards)


def apply_to_shards(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """Runs one op on shards. autopar's own ops are implemented here, and JAX's are bound."""
    dist = op.dist
    shapes = [attr.local_shape(v.shape) for v, attr in zip(op.outputs, dist.results, strict=True)]
    match op.name:
        case "shard_map":
            return emulate_shard_map(op, args)
        case primitives.FULL:
            dtype = op.outputs[0].dtype
            value = op.params["value"]
            return [jnp.full(shapes[0], value, dtype) if value else jnp.zeros(shapes[0], dtype)]
        case primitives.RESTACK:  # A device's shard is the same before and after.
            return args
        case primitives.OFFLOAD:
            return [jax.device_put(args[0], jax.memory.Space.Host)]
        case primitives.FETCH:
            return [jax.device_put(args[0], jax.memory.Space.Device)]
        case primitives.AFTER:
            return lax.optimization_barrier(list(args))[:1]
        case primitives.LOCAL:
            return op.params["fn"](*args)
        case primitives.CUSTOM_CALL if _is_inlined(op.params["box"]):
            return op.params["box"].fn(*args)
        case primitives.RESHARD:
            return [lower_move(Move.of(op), args[0], op.outputs[0].shape)]
        case primitives.ACCUMULATE:
            term, total = args
            return [COMBINE[op.params["kind"]](total, term)]
        case primitives.COLLECT:
            part, parts, index = args
            return [lax.dynamic_update_index_in_dim(parts, part, index, op.params["dim"])]
    attrs = (*dist.operands, *dist.results)
    if op.regions or op.primitive is None or all(attr.is_replicated for attr in attrs):
        return bind(op, args, apply_to_shards)
    results = _apply_sharded(op, args, shapes)
    if [jnp.shape(result) for result in results] != shapes:
        raise ProgramError(
            f"{op.source}: by its rule, {op.name} should give pieces of shapes {shapes}, but it "
            f"gave {[jnp.shape(result) for result in results]}. The rule may need a `resize`."
        )
    return results


def _is_inlined(box: CustomCall) -> bool:
    """Collectives must be visible to the executors, and the experts' ops to a program's reader."""
    return bool(box.axes or (box.exchange and box.exchange.role == EXPERT_AXIS))


def _apply_sharded(op: Op, args: Sequence[Any], shapes: Sequence[Shape]) -> Sequence[Any]:
    """Binds a primitive to shards, with its shape params resized and its padding masked."""
    rule = rule_for(op)
    assert rule is not None
    factors = factor_map(rule)
    local = op.replace(params=factors.resized(op.params, [jnp.shape(x) for x in args], shapes))
    shards = [_mask_padding(op, factors, i, arg) for i, arg in enumerate(args)]
    if any(op.dist.operands[0].dims_mapping[dim] for dim in indexed_dims(op)):
        return [look_up_in_shard(local, shards)]
    return bind(local, shards)


def _mask_padding(op: Op, factors: FactorMap, index: int, shard: Any) -> Any:
    """Fills the padding of operand `index` with the identity of the op's reduction.

    A dimension that does not divide evenly is padded with arbitrary values. If the op reduces over
    it, they must not reach the result, so they become 0 for a sum, for example.
    """
    attr, shape, kind = op.dist.operands[index], op.inputs[index].shape, factors.rule.reduce
    for dim in padded_dims(attr, shape):
        if kind and factors.reduces(factors.tensors[index][dim][0]):
            shard = fill_padding(shard, attr.dims_mapping[dim], dim, shape[dim], kind)
    return shard
