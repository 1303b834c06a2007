"""Rules for ops that treat every position alike."""

import functools

import jax.numpy as jnp
import numpy as np

from autopar.ir import names
from autopar.ir.program import Op
from autopar.layout.placements import Shape
from autopar.rules.rule import Rule, factors, register_rule, result_shape

_Groups = tuple[tuple[int, ...], ...]
_LINEAR: dict[str, _Groups] = {
    **dict.fromkeys(["add", "add_any", "sub"], ((0, 1),)),
    **dict.fromkeys(["conj", "copy", "imag", names.IDENTITY, "neg", "real"], ((0,),)),
    "mul": ((0,), (1,)),
}


@functools.lru_cache(maxsize=4096)
def broadcasting(operands: tuple[Shape, ...], shape: Shape, results: int, linear: _Groups) -> Rule:
    """The rule of an op whose operands are scalars, or have the result's sizes or 1."""
    dims = factors(shape)
    operand_dims = [
        [dims[d] if size == shape[d] else None for d, size in enumerate(operand)]
        for operand in operands
    ]
    return Rule(operand_dims, [dims] * results, linear_in=linear)


@register_rule(
    *names.ELEMENTWISE,
    names.ACCUMULATE,
    names.MICRO_BATCH,
    names.TRANSFER,
    "optimization_barrier",
    "platform_index",
    "random_clone",
    "random_fold_in",
    "random_seed",
    "threefry2x32",
)
def _elementwise(op: Op) -> Rule:
    shapes = tuple(value.shape for value in op.inputs)
    return broadcasting(shapes, op.outputs[0].shape, len(op.outputs), _linear_groups(op))


def _linear_groups(op: Op) -> _Groups:
    dtype = op.outputs[0].dtype
    if op.name == "select_n":
        return (tuple(range(1, len(op.inputs))),)
    if op.name == names.ACCUMULATE:
        return ((0,),) if op.params["kind"] in ("sum", "last") else ()
    if op.name == "div":
        return ((0,),) if jnp.issubdtype(dtype, np.inexact) else ()
    if op.name == "convert_element_type":
        # Terms that were rounded one by one would no longer add up to the rounded sum.
        old = op.inputs[0].dtype
        floats = jnp.issubdtype(old, np.floating) and jnp.issubdtype(dtype, np.floating)
        return ((0,),) if old == dtype or (floats and dtype.itemsize > old.itemsize) else ()
    return _LINEAR.get(op.name, ()) if all(value.dtype == dtype for value in op.inputs) else ()


@register_rule(
    "bitcast_convert_type", "random_bits", "random_split", "random_unwrap", "random_wrap"
)
def _leading_dims(op: Op) -> Rule:
    """Each element becomes, or is made from, some trailing dimensions."""
    ranks = [value.ndim for value in (*op.inputs, *op.outputs)]
    shared = factors(op.inputs[0].shape[: min(ranks)])
    operand, *results = ([*shared, *[None] * (rank - len(shared))] for rank in ranks)
    return Rule([operand], results)


@register_rule("empty", "empty2", "iota")
def _filled(op: Op) -> Rule:
    dims = factors(op.outputs[0].shape)
    counted = [dims[op.params["dimension"]]] if op.name == "iota" else []
    resize = result_shape("shape") if "shape" in op.params else None
    return Rule([], [dims], whole=counted, resize=resize)
