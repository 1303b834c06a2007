"""Rules for ops that combine or reorder the elements along some dimensions."""

from autopar.ir.program import Op
from autopar.rules.registry import cached_rule, register_rule
from autopar.rules.rule import Rule, factors, keeping

_COMBINED_BY = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_and": "min",
}
_SUMS = {"cumsum", "reduce_sum", "reduce_window_sum"}


def _linear(op: Op) -> list[set[int]]:
    return [{0}] if op.name in _SUMS else []


@register_rule(*_COMBINED_BY, "argmax", "argmin", "reduce_prod", "reduce_xor")
@cached_rule
def _reduce(op: Op) -> Rule:
    operand = op.inputs[0]
    dims = factors(operand.shape)
    kept = [factor for d, factor in enumerate(dims) if d not in op.params["axes"]]
    kind = _COMBINED_BY.get(op.name)
    is_bitwise = op.name in ("reduce_or", "reduce_and") and operand.dtype != bool
    if is_bitwise or (operand.dtype.kind == "c" and kind != "sum"):
        kind = None  # No collective combines these.
    return Rule([dims], [kept], linear_in=_linear(op), reduce=kind)


@register_rule("reduce")
def _reduce_by_function(op: Op) -> Rule:
    dims, count = factors(op.inputs[0].shape), len(op.outputs)
    kept = [factor for d, factor in enumerate(dims) if d not in op.params["dimensions"]]
    return Rule([dims] * count + [[]] * count, [kept] * count)


@register_rule(
    "approx_top_k", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort", "top_k"
)
def _along_one_dim(op: Op) -> Rule:
    param = {"sort": "dimension", "approx_top_k": "reduction_dimension"}.get(op.name, "axis")
    dims = keeping(factors(op.inputs[0].shape), [op.params[param] % op.inputs[0].ndim])
    return Rule([dims] * len(op.inputs), [dims] * len(op.outputs), linear_in=_linear(op))


@register_rule(
    "reduce_window",
    "reduce_window_max",
    "reduce_window_min",
    "reduce_window_sum",
    "select_and_gather_add",
    "select_and_scatter",
    "select_and_scatter_add",
)
def _pool(op: Op) -> Rule:
    extents = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    touched = {d for name in extents for d, n in enumerate(op.params.get(name, ())) if n != 1}
    touched |= {d for d, padding in enumerate(op.params["padding"]) if any(padding)}
    dims = keeping(factors(op.outputs[0].shape), touched)
    operands = [dims if value.ndim else [] for value in op.inputs]  # Initial values are scalars.
    return Rule(operands, [dims] * len(op.outputs), linear_in=_linear(op))
