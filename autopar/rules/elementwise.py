"""Rules for ops that treat every position alike."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from autopar.ir import primitives
from autopar.ir.program import Constant, Op, Value
from autopar.layout.placements import Shape
from autopar.rules.registry import register_rule
from autopar.rules.rule import Rule, factors, result_shape

_Groups = tuple[tuple[int, ...], ...]
_LINEAR_UNARY = ("conj", "copy", primitives.FENCE, "imag", primitives.IDENTITY, "neg", "real")
_LINEAR: dict[str, _Groups] = {
    **dict.fromkeys(["add", "add_any", "sub"], ((0, 1),)),
    **dict.fromkeys(_LINEAR_UNARY, ((0,),)),
}


@functools.lru_cache(maxsize=4096)
def _broadcasting(operands: tuple[Shape, ...], shape: Shape, results: int, linear: _Groups) -> Rule:
    """The rule of an op whose operands are scalars, or have the result's sizes or 1."""
    dims = factors(shape)
    operand_dims = [
        [dims[d] if size == shape[d] else None for d, size in enumerate(operand)]
        for operand in operands
    ]
    return Rule(operand_dims, [dims] * results, linear_in=linear)


@register_rule(
    *primitives.ELEMENTWISE,
    primitives.LOOP_REDUCE,
    primitives.FENCE,
    primitives.FETCH,
    primitives.MICRO_BATCH,
    primitives.OFFLOAD,
    primitives.TRANSFER,
    "optimization_barrier",
    "platform_index",
    "random_clone",
    "random_gamma_grad",
    "random_seed",
    "threefry2x32",
)
def elementwise(op: Op) -> Rule:
    shapes = tuple(value.shape for value in op.inputs)
    return _broadcasting(shapes, op.outputs[0].shape, len(op.outputs), _linear_groups(op))


def _linear_groups(op: Op) -> _Groups:
    """The op's `Rule.linear_in`: the sets of operands that may be partial sums together."""
    dtype = op.outputs[0].dtype
    if op.name == "select_n":
        return (tuple(range(1, len(op.inputs))),)
    if op.name == primitives.LOOP_REDUCE:
        return ((0,),) if op.params["kind"] in ("sum", "last") else ()
    if op.name == "mul" or (op.name == "div" and jnp.issubdtype(dtype, np.inexact)):
        # Scaling by 0 or infinity would turn some terms into NaN, where the sum is not.
        scaled = [0, 1] if op.name == "mul" else [0]
        return tuple((i,) for i in scaled if _is_finite_nonzero_constant(op.inputs[1 - i], dtype))
    if op.name == "convert_element_type":
        # Terms that were rounded one by one would no longer add up to the rounded sum.
        old = op.inputs[0].dtype
        floats = jnp.issubdtype(old, np.floating) and jnp.issubdtype(dtype, np.floating)
        return ((0,),) if old == dtype or (floats and dtype.itemsize > old.itemsize) else ()
    return _LINEAR.get(op.name, ()) if all(value.dtype == dtype for value in op.inputs) else ()


def _is_finite_nonzero_constant(value: Value, dtype: Any) -> bool:
    if not isinstance(value, Constant) or value.dtype != dtype:
        return False
    data = np.asarray(value.data)
    if not data.ndim and data.dtype.kind == "f":  # The usual case, at a tenth of the time.
        return 0 < abs(float(data)) < math.inf
    return bool(np.all(np.isfinite(data) & (data != 0)))


@register_rule("bitcast_convert_type", "random_unwrap", "random_wrap")
def leading_dims(op: Op) -> Rule:
    """The rule of an op that adds or removes trailing dimensions. The leading ones can shard."""
    ndims = [value.ndim for value in (*op.inputs, *op.outputs)]
    shared = factors(op.inputs[0].shape[: min(ndims)])
    operand, *results = ([*shared, *[None] * (ndim - len(shared))] for ndim in ndims)
    return Rule([operand], results)


@register_rule("empty", "empty2", "iota")
def _filled(op: Op) -> Rule:
    dims = factors(op.outputs[0].shape)
    counted = [dims[op.params["dimension"]]] if op.name == "iota" else []
    resize = result_shape("shape") if "shape" in op.params else None
    return Rule([], [dims], whole=counted, resize=resize)
