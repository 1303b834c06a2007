"""Rules for matmuls and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

from autopar.ir.program import Op
from autopar.layout.placements import Shape
from autopar.rules.registry import cached_rule, register_rule
from autopar.rules.rule import Factor, Rule, factors, keeping


def _bilinear(op: Op, operands: list[Any], result: list[Any], **more: Any) -> Rule:
    """The rule of a product. It is linear in either operand, unless the op changes the dtype."""
    dtype = op.outputs[0].dtype
    exact = all(value.dtype == dtype for value in op.inputs[:2])
    return Rule(operands, [result], linear_in=[{0}, {1}] if exact else [], reduce="sum", **more)


@register_rule("dot_general")
@cached_rule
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


@register_rule("ragged_dot_general")
def _ragged_dot(op: Op) -> Rule | None:
    """The groups stay whole. If the ragged dimension is split, `lower_gather.py` trims them."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    (lhs_summed, rhs_summed), (lhs_batch, _) = numbers.dot_dimension_numbers
    if lhs_batch or op.inputs[2].ndim > 1 or op.params["group_offset"] is not None:
        return None
    lhs = factors(op.inputs[0].shape)
    rhs = keeping(factors(op.inputs[1].shape), numbers.rhs_group_dimensions)
    for left, right in zip(lhs_summed, rhs_summed, strict=True):
        rhs[right] = lhs[left]
    result: list[Any] = [None] if numbers.lhs_ragged_dimensions[0] in lhs_summed else []
    result += [factor for d, factor in enumerate(lhs) if d not in lhs_summed]
    result += [factor for d, factor in enumerate(rhs) if factor and d not in rhs_summed]
    return _bilinear(op, [lhs, rhs, [None]], result)


@register_rule("conv_general_dilated")
def _conv(op: Op) -> Rule:
    """Spatial dimensions stay whole. Groups, as of a depthwise convolution, can be split."""
    lhs_spec, rhs_spec, out_spec = op.params["dimension_numbers"]
    rhs_shape, out_shape = op.inputs[1].shape, op.outputs[0].shape
    counts = {name: op.params[name] for name in ("batch_group_count", "feature_group_count")}
    batch_groups, feature_groups = factors(list(counts.values()))  # One at most exceeds 1.
    batch, inputs = Factor(out_shape[out_spec[0]]), Factor(rhs_shape[rhs_spec[1]])
    outputs = Factor(rhs_shape[rhs_spec[0]] // math.prod(counts.values()))

    def laid_out(spec: Sequence[int], *first_two: tuple[Factor, ...]) -> list[Any]:
        dims = zip(spec, first_two, strict=False)
        parts = {d: tuple(f for f in dim if f.size > 1) for d, dim in dims}
        return [parts.get(d) for d in range(len(spec))]

    def resize(operands: Sequence[Shape], results: Sequence[Shape]) -> dict[str, int]:
        batches = operands[0][lhs_spec[0]] // max(results[0][out_spec[0]], 1)
        features = operands[0][lhs_spec[1]] // max(operands[1][rhs_spec[1]], 1)
        return {"batch_group_count": batches or 1, "feature_group_count": features or 1}

    grouped = (batch_groups, feature_groups, outputs)
    lhs = laid_out(lhs_spec, (batch_groups, batch), (feature_groups, inputs))
    rhs, result = laid_out(rhs_spec, grouped, (inputs,)), laid_out(out_spec, (batch,), grouped)
    return _bilinear(op, [lhs, rhs], result, resize=resize)
