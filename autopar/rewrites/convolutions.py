"""The passes over batch norms and convolutions."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from autopar.ir.program import Op, Value
from autopar.ir.replace import Replacement
from autopar.rewrites import layer_patterns, replay
from autopar.rewrites.layer_patterns import STANDARDISED, batch_norm_axes, relu
from autopar.rewrites.patterns import Match, Pattern, apart, either, leaf, matches, node, then
from autopar.rewrites.replay import fused, region
from autopar.rewrites.uses import Uses, is_cast, is_usual_float, long_dims

_CONV = "conv_general_dilated"
_ARITHMETIC = dict[str, Any](add=jnp.add, sub=jnp.subtract, mul=jnp.multiply, div=jnp.divide)
_ANY = apart(leaf("any"))


def _conv(operand: Pattern) -> Pattern:
    plain = node(_CONV, operand, _ANY)
    return either(plain, node("add", plain, apart(leaf("bias"), _is_vector)))


def _is_vector(match: Match) -> bool:
    return len(long_dims(match.bound["bias"].shape)) <= 1


def _norm(operand: Pattern | None = None) -> Pattern:
    def checked(graph: Uses, value: Any, match: Match) -> Iterator[Match]:
        return filter(batch_norm_axes, STANDARDISED(graph, value, match))

    return apart(then(checked, "x", operand) if operand else checked)


def _sealed(graph: Uses, pattern: Pattern) -> Iterator[tuple[list[Op], list[Value]]]:
    """The ops and results of each match. Its statistics may also feed running means."""
    for root, match in matches(graph, pattern):
        outputs = graph.leaving(match.ops)
        if [v for v in outputs if len(long_dims(v.shape)) > 1] == [*root.outputs]:
            yield graph.in_order(match.ops), outputs


def _regions(graph: Uses, name: str, what: str, pattern: Pattern) -> Iterator[Replacement]:
    for ops, outputs in _sealed(graph, pattern):
        yield Replacement(what, ops, [region(name, ops, outputs)])


def norm_activations(graph: Uses) -> Iterator[Replacement]:
    return _regions(graph, "bn_act", "batch norm and relu", relu(_norm()))


def norm_add_activations(graph: Uses) -> Iterator[Replacement]:
    pattern = relu(node("add", _norm(), _ANY))
    return _regions(graph, "bn_add_act", "batch norm, add and relu", pattern)


def residual_units(graph: Uses) -> Iterator[Replacement]:
    """Up to three convolutions with their norms, and a shortcut that may have one too."""
    path = first = _norm(_conv(_ANY))
    for _ in range(2):
        path = either(_norm(_conv(relu(path))), first)
    unit = relu(either(node("add", path, first), node("add", path, _ANY)))
    # Of the matches that end at one op, the longest comes first.
    for ops, outputs in sorted(_sealed(graph, unit), key=lambda found: -len(found[0])):
        parts: list[Op] = []
        # A convolution keeps its input: under tp, a recomputed one would be gathered again.
        for is_conv, group in itertools.groupby(ops, lambda op: op.name == _CONV):
            stretch = list(group)
            parts += stretch if is_conv else [region("bn_act", stretch, graph.leaving(stretch))]
        yield Replacement("a residual unit", ops, [region("resunit", parts, outputs, remat=False)])


def relu_depthwise_convs(graph: Uses) -> Iterator[Replacement]:
    def is_depthwise(match: Match) -> bool:
        conv = match.ops[0]
        inputs = conv.inputs[1].shape[conv.params["dimension_numbers"].rhs_spec[1]]
        return inputs == 1 and conv.params["feature_group_count"] > 1

    pattern = apart(node(_CONV, relu(_ANY), _ANY), is_depthwise)
    return _regions(graph, "relu_depthwise_conv", "relu and depthwise convolution", pattern)


def folded_norms(graph: Uses) -> Iterator[Replacement]:
    """Folds a batch norm with stored statistics into the convolution's kernel and a bias."""
    for conv in graph.ops:
        if conv.name != _CONV or not all(map(is_usual_float, conv.inputs)):
            continue
        channel, value, chain = conv.params["dimension_numbers"].out_spec[1], conv.outputs[0], []
        while (op := graph.only_user(value)) and _is_per_channel(op, value, channel):
            chain.append((op, [other for other in op.inputs if other is not value]))
            value = op.outputs[0]
        scales = any(op.name in ("div", "mul") and graph.scalar(v[0]) is None for op, v in chain)
        if scales and any(op.name == "sub" for op, _ in chain):
            steps = [(op.name, others[0]) for op, others in chain if others]
            run = functools.partial(_folded, conv, [name for name, _ in steps])
            new = fused("conv_bn", run, [*conv.inputs, *(v for _, v in steps)], [value], conv)
            old = [conv, *(op for op, _ in chain)]
            yield Replacement("a stored batch norm, folded", old, [new])


def _is_per_channel(op: Op, value: Any, channel: int) -> bool:
    if op.name in ("add", "mul") or (op.name in ("div", "sub") and op.inputs[0] is value):
        return op.outputs[0].shape == value.shape and all(
            other is value or layer_patterns.varies_only_along(other, (channel,))
            for other in op.inputs
        )
    return is_cast(op)


def _folded(conv: Op, steps: Sequence[str], x: Any, kernel: Any, *operands: Any) -> Any:
    numbers, scale, shift = conv.params["dimension_numbers"], jnp.ones(1), jnp.zeros(1)
    for name, operand in zip(steps, operands, strict=True):
        apply, vector = _ARITHMETIC[name], jnp.ravel(operand).astype("float32")
        scale = apply(scale, vector) if name in ("div", "mul") else scale
        shift = apply(shift, vector)

    def along(vector: Any, dim: int) -> Any:
        return jnp.expand_dims(vector, [d for d in range(x.ndim) if d != dim])

    kernel = (kernel * along(scale, numbers.rhs_spec[0])).astype(kernel.dtype)
    return replay.bind(conv, [x, kernel])[0] + along(shift, numbers.out_spec[1])
