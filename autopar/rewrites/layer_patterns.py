"""Patterns for activations and norms, as Flax, Equinox and users write them."""

import functools
import math

from autopar.ir.program import Value
from autopar.ops.fused import ACTIVATIONS
from autopar.rewrites.patterns import Match, Pattern, either, labelled, leaf, node, number, traced
from autopar.rewrites.read import FUSED

SYNCED_MEAN = "synced_mean"
SYNCED_MEAN_OP = FUSED + SYNCED_MEAN
X = leaf("x")


@functools.cache
def activation() -> Pattern:
    """One of `ACTIVATIONS`, named `act`, of the leaf `h`."""
    return either(
        *(labelled("act", name, traced(fn, leaf("h"))) for name, fn in ACTIVATIONS.items())
    )


def relu(operand: Pattern) -> Pattern:
    """`relu(x)` or `max(x, 0)`. Their gradients differ at 0, so a pass must keep the matched op."""
    return either(node("relu", operand), node("max", operand, number(0)))


def _mean(operand: Pattern) -> Pattern:
    total = node("reduce_sum", operand)
    return either(node("div", total, number("count")), node(SYNCED_MEAN_OP, total))


def _square(x: Pattern) -> Pattern:
    return either(node("square", x), node("integer_pow", x, y=2), node("mul", x, x))


def _normalised(top: Pattern, variance: Pattern) -> Pattern:
    padded = node("add", either(node("max", variance, number(0)), variance), number("epsilon"))
    inverse, weight = node("rsqrt", padded), leaf("weight")

    def divided(x: Pattern) -> Pattern:
        return either(node("mul", x, inverse), node("div", x, node("sqrt", padded)))

    scaled = either(
        node("mul", top, node("mul", inverse, weight)),
        node("mul", divided(top), weight),
        divided(node("mul", top, weight)),
        divided(top),
    )
    return either(node("add", scaled, leaf("shift")), scaled)


_CENTRED = node("sub", X, _mean(X))
_VARIANCE = either(_mean(_square(_CENTRED)), node("sub", _mean(_square(X)), _square(_mean(X))))
STANDARDISED = _normalised(_CENTRED, _VARIANCE)
"""A layer norm or a batch norm of `x`, perhaps with a `weight` and a `shift`."""
RMS_NORM = _normalised(either(node("sub", X, number(0)), X), _mean(_square(X)))


def norm_axes(match: Match) -> tuple[int, ...] | None:
    """The axes of a norm, if each statistic is a mean over them and is broadcast back over them."""
    shape, sums = match.bound["x"].shape, match.named("reduce_sum")
    axes = tuple(sorted(map(int, sums[0].params["axes"])))
    kept = tuple(d for d in range(len(shape)) if d not in axes)
    count = math.prod(shape[d] for d in axes)
    if any((op.inputs[0].shape, tuple(sorted(op.params["axes"]))) != (shape, axes) for op in sums):
        return None
    if match.bound.get("count", count) != count:
        return None
    reduced = tuple(shape[d] for d in kept)
    keepdims = tuple(1 if d in axes else size for d, size in enumerate(shape))
    for op in match.ops:
        found, dims = op.outputs[0].shape, op.params.get("broadcast_dimensions")
        is_scale = op.name == "mul" and len(found) == len(shape)
        if found not in (shape, reduced, keepdims) and not is_scale:
            return None
        if dims is not None and tuple(dims) not in (kept, tuple(range(len(found)))):
            return None
    return axes


def varies_only_along(value: Value, axes: tuple[int, ...]) -> bool:
    """Whether all other dimensions have size 1. `value` must be a scalar or have the full rank."""
    return all(size == 1 or d in axes for d, size in enumerate(value.shape))


def batch_norm_axes(match: Match) -> tuple[int, ...] | None:
    """A batch norm averages over the first axis, and over all others but the channels'."""
    axes, ndim = norm_axes(match), match.bound["x"].ndim
    if not axes or axes[0] != 0 or len(axes) != ndim - 1:
        return None
    channels = tuple({*range(ndim)} - {*axes})
    return axes if all(varies_only_along(v, channels) for v in vectors_of(match).values()) else None


def vectors_of(match: Match) -> dict[str, Value]:
    """Those of `weight` and `shift` that a norm has."""
    return {name: match.bound[name] for name in ("weight", "shift") if name in match.bound}
