"""Rules for matmuls and convolutions."""

from typing import Any

from autopar.ir.program import Op
from autopar.rules.registry import register_rule
from autopar.rules.rule import Factor, Rule, factors


def _bilinear(op: Op, operands: list[Any], result: list[Any]) -> Rule:
    dtype = op.outputs[0].dtype
    exact = all(value.dtype == dtype for value in op.inputs)
    return Rule(operands, [result], linear_in=[{0}, {1}] if exact else [], reduce="sum")


@register_rule("dot_general")
def _dot(op: Op) -> Rule:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = op.params["dimension_numbers"]
    lhs, rhs = (factors(value.shape) for value in op.inputs)
    lhs_paired, rhs_paired = (*lhs_summed, *lhs_batch), (*rhs_summed, *rhs_batch)
    for left, right in zip(lhs_paired, rhs_paired, strict=True):
        rhs[right] = lhs[left]
    result = [lhs[d] for d in lhs_batch]
    result += [factor for d, factor in enumerate(lhs) if d not in lhs_paired]
    result += [factor for d, factor in enumerate(rhs) if d not in rhs_paired]
    return _bilinear(op, [lhs, rhs], result)


@register_rule("conv_general_dilated")
def _conv(op: Op) -> Rule:
    """Spatial dimensions stay whole, as do those that are divided into groups."""
    lhs_spec, rhs_spec, out_spec = op.params["dimension_numbers"]
    (lhs_shape, rhs_shape), ndim = (value.shape for value in op.inputs), op.outputs[0].ndim
    lhs, rhs, result = (list[Factor | None]([None] * ndim) for _ in range(3))
    one_batch, one_feature = (
        op.params[f"{kind}_group_count"] == 1 for kind in ("batch", "feature")
    )
    if one_batch:
        lhs[lhs_spec[0]] = result[out_spec[0]] = Factor(lhs_shape[lhs_spec[0]])
    if one_feature:
        lhs[lhs_spec[1]] = rhs[rhs_spec[1]] = Factor(rhs_shape[rhs_spec[1]])
    if one_batch and one_feature:
        rhs[rhs_spec[0]] = result[out_spec[1]] = Factor(rhs_shape[rhs_spec[0]])
    return _bilinear(op, [lhs, rhs], result)
