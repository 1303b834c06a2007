"""The passes over matmuls, activations, residual norms and elementwise chains."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax

from autopar.ir import primitives
from autopar.ir.program import Op, Value
from autopar.ir.replace import Replacement
from autopar.ops.fused import GATED, fused_bias_act, fused_layer_norm, fused_rms_norm
from autopar.ops.operands import FLOATS
from autopar.rewrites import layer_patterns
from autopar.rewrites.layer_patterns import SYNCED_MEAN_OP, varies_only_along, vectors_of
from autopar.rewrites.patterns import Match, either, labelled, leaf, matches, node, then, uncast
from autopar.rewrites.replay import fused, region
from autopar.rewrites.uses import Uses, is_cast, is_usual_float, long_dims

_LINEAR = frozenset({"add", "convert_element_type", "copy", "neg", "sub"})


def sibling_matmuls(graph: Uses) -> Iterator[Replacement]:
    """Neighbouring matmuls of one input and like weights become one, over the stacked weights.

    Stacking keeps each weight's own split. Its copy pays only if there are more rows than columns.
    """

    def kind(op: Op) -> Any:
        if op.name != "dot_general" or op.params["dimension_numbers"][1][0]:
            return op
        (x, w), ((summed, _), _) = op.inputs, op.params["dimension_numbers"]
        shared = math.prod(x.shape[d] for d in summed)
        pays = isinstance(x.size, int) and isinstance(w.size, int) and x.size >= w.size > shared
        return (_with_casts(graph, x), w.shape, w.dtype, str(op.params)) if pays else op

    matmuls = (op for op in graph.ops if op.name in primitives.MATMULS)
    for _, group in itertools.groupby(matmuls, kind):
        if len(dots := list(group)) > 1:
            inputs = [dots[0].inputs[0], *(op.inputs[1] for op in dots)]
            run = functools.partial(_stacked_matmul, dots[0])
            new = fused("matmuls", run, inputs, [op.outputs[0] for op in dots], dots[0])
            yield Replacement(f"{len(dots)} matmuls of one input", dots, [new])


def _with_casts(graph: Uses, value: Value) -> Any:
    """Equal for values that are the same casts of one value."""
    op = graph.producers.get(value)
    return (_with_casts(graph, op.inputs[0]), value.dtype) if op and is_cast(op) else value


def _stacked_matmul(like: Op, x: Any, *weights: Any) -> Any:
    (left, right), batch = like.params["dimension_numbers"]
    options = {name: like.params[name] for name in ("precision", "preferred_element_type")}
    y = lax.dot_general(x, jnp.stack(weights), ((left, [d + 1 for d in right]), batch), **options)
    return jnp.unstack(y, axis=x.ndim - len(left))


def gemm_epilogues(graph: Uses) -> Iterator[Replacement]:
    """Of a matmul, a bias and an activation, the backward pass keeps only the matmul's result."""
    linear = node("add", node("dot_general", leaf("x"), leaf("w")), leaf("bias"))
    pattern = either(
        then(layer_patterns.activation(), "h", linear),
        labelled("act", "relu", layer_patterns.relu(linear)),
    )
    for root, match in matches(graph, pattern):
        is_vector = len(long_dims(match.bound["bias"].shape)) <= 1
        if is_vector and graph.leaving(match.ops) == [*root.outputs]:
            new = region("gemm_epilogue", graph.in_order(match.ops), root.outputs)
            yield Replacement(f"matmul, bias and {match.bound['act']}", match.ops, [new])


def bias_activations(graph: Uses) -> Iterator[Replacement]:
    """An add and its activation, gated or not, become `fused_bias_act`."""
    total = node("add", leaf("x"), leaf("bias"))
    halves = node("split", total)
    gated = then(node("mul", layer_patterns.activation(), leaf("value")), "h", halves)
    for root, match in matches(graph, either(gated, then(layer_patterns.activation(), "h", total))):
        method = _method(graph, match) if "value" in match.bound else match.bound["act"]
        if method and _shapes_fit(match, root) and graph.leaving(match.ops) == [*root.outputs]:
            run = functools.partial(_bias_act, method, root.outputs[0].dtype)
            inputs = [match.bound["x"], match.bound["bias"]]
            new = fused("bias_act", run, inputs, root.outputs, root)
            yield Replacement(f"add and {method}", match.ops, [new])


def _shapes_fit(match: Match, root: Op) -> bool:
    """Whether `x` has the sum's shape, and only the split of a gated activation changes that."""
    shape = match.named("add")[-1].outputs[0].shape
    shapes = {shape, root.outputs[0].shape}
    if any(op.name == "broadcast_in_dim" or op.outputs[0].shape not in shapes for op in match.ops):
        return False
    if match.bound["x"].shape != shape or not shape or 0 in shape:
        return False
    return len(shapes) == (2 if "value" in match.bound else 1)


def _method(graph: Uses, match: Match) -> str | None:
    (split,), halves = match.named("split"), (match.bound["h"], match.bound["value"])
    is_last = split.params["axis"] == split.inputs[0].ndim - 1
    is_even = halves[0].shape == halves[1].shape
    if is_last and is_even and tuple(uncast(graph, half) for half in halves) == split.outputs:
        return next((name for name, act in GATED.items() if act == match.bound["act"]), None)
    return None


def _bias_act(method: str, dtype: Any, x: Any, other: Any) -> Any:
    result = next(short for short, name in FLOATS.items() if name == dtype.name)
    is_bias = other.shape == (*[1] * (x.ndim - 1), x.shape[-1])
    x, bias = (x, other.reshape(-1)) if is_bias else (x + other, None)
    return fused_bias_act(x, bias, act_method=method, compute_dtype=result)


def residual_norms(graph: Uses) -> Iterator[Replacement]:
    """An add and the norm of its sum become `fused_layer_norm` or `fused_rms_norm`."""
    kinds = {"layer": layer_patterns.STANDARDISED, "RMS": layer_patterns.RMS_NORM}
    for root, match in matches(graph, either(*(labelled("kind", *pair) for pair in kinds.items()))):
        h, axes = uncast(graph, match.bound["x"]), layer_patterns.norm_axes(match)
        if not axes or axes != tuple(range(axes[0], h.ndim)) or match.named(SYNCED_MEAN_OP):
            continue
        if not (add := graph.producers.get(h)) or add.name != "add":
            continue
        if {v.shape for v in (*add.inputs, *root.outputs)} != {h.shape} or 0 in h.shape:
            continue
        vectors = vectors_of(match).values()
        fits = all(v.ndim in (0, h.ndim) and varies_only_along(v, axes) for v in vectors)
        if fits and graph.leaving(match.ops) == [*root.outputs]:
            run = functools.partial(_norm, match, axes[0], root.outputs[0].dtype)
            new = fused("norm", run, [*add.inputs, *vectors], [*root.outputs, h], root)
            yield Replacement(f"add and {match.bound['kind']} norm", [add, *match.ops], [new])


def _norm(match: Match, first: int, dtype: Any, x: Any, residual: Any, *vectors: Any) -> Any:
    shape, is_layer = x.shape[first:], match.bound["kind"] == "layer"
    whole = [jnp.broadcast_to(v.reshape(v.shape[first:]), shape) for v in vectors]
    given = dict(zip(vectors_of(match), whole, strict=True))
    weight = given.get("weight", jnp.ones(shape, x.dtype) if is_layer else None)
    norm: Any = fused_layer_norm if is_layer else fused_rms_norm
    options = {"epsilon": match.bound["epsilon"], "begin_norm_axis": first}
    if dtype == x.dtype:
        return norm(x, weight, given.get("shift"), residual=residual, **options)
    h = x + residual  # The op's results have one dtype, and the model's have two.
    return norm(h.astype("float32"), weight, given.get("shift"), **options)[0], h


def elementwise_chains(graph: Uses) -> Iterator[Replacement]:
    """Fuses chains of elementwise ops. Each grows backwards while only it reads the values."""
    taken: set[Op] = set()
    for root in reversed(graph.ops):
        if root in taken or not _is_elementwise(root) or not root.outputs[0].ndim:
            continue
        ops, open_values = {root}, list(root.inputs)
        while open_values:
            op = graph.producers.get(value := open_values.pop())
            is_new = op not in ops
            if op and is_new and _joins(op, root.outputs[0]) and ops.issuperset(graph.users[value]):
                ops.add(op)
                open_values += op.inputs
        taken |= ops
        steps = [op for op in ops if not is_cast(op)]
        if len(steps) > 1 and any(_keeps_residuals(graph, op) for op in steps):
            chain = graph.in_order(ops)
            new = region("chain", chain, root.outputs)
            yield Replacement(f"{len(steps)} elementwise ops", chain, [new])


def _is_elementwise(op: Op) -> bool:
    """Only ops with float results count: a boolean mask is smaller to keep than its operands."""
    is_known = op.name in primitives.ELEMENTWISE - {primitives.ANNOTATE} or op.name == "relu"
    return is_known and is_usual_float(op.outputs[0])


def _joins(op: Op, result: Value) -> bool:
    return _is_elementwise(op) and op.outputs[0].shape == result.shape


def _keeps_residuals(graph: Uses, op: Op) -> bool:
    is_scaling = op.name in ("div", "mul") and any(graph.scalar(v) is not None for v in op.inputs)
    return op.name not in _LINEAR and not is_scaling
