"""Activations and norms that compute in float32, and keep little for the backward pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autopar.errors import OperandError, unknown_name
from autopar.ops.operands import FLOATS, operand, per_column, require_elements

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
GATED = {"geglu": "gelu", "geglu_tanh": "gelu_tanh", "swiglu": "silu"}
_COSTLY = {"conv_general_dilated", "dot_general", "reduce_sum"}


def recomputed(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, whose backward pass keeps its arguments, matmuls and sums, and recomputes the rest."""
    return jax.checkpoint(fn, policy=_is_costly)


def _is_costly(primitive: Any, *operands: Any, **params: Any) -> bool:
    return primitive.name in _COSTLY or primitive.name.startswith("psum")


class _Quantiser(NamedTuple):
    scale: float
    round_type: int
    largest: float
    smallest: float

    def checked(self) -> "_Quantiser":
        if self.round_type not in (0, 1):
            raise OperandError(
                f"quant_round_type is {self.round_type!r}. Use 0 to round ties to even, or 1 for "
                "away from zero."
            )
        low, high = self.smallest, self.largest
        if self.scale > 0 and not (-128 <= low < high <= 127 and high > 0):
            raise OperandError(
                f"quant_min_bound is {low} and quant_max_bound {high}. With "
                "quant_scale they must be a range of int8, such as -127 and 127."
            )
        return self

    def __call__(self, y: jax.Array, dtype: Any) -> jax.Array:
        if self.scale <= 0:
            return y.astype(dtype)
        methods = lax.RoundingMethod
        ties = methods.AWAY_FROM_ZERO if self.round_type else methods.TO_NEAREST_EVEN
        rounded = lax.round(y * self.scale * self.largest, ties)
        return jnp.clip(rounded, self.smallest, self.largest).astype(jnp.int8)


def fused_bias_act(
    x: Any,
    bias: Any = None,
    dequant_scales: Any = None,
    shift: Any = None,
    smooth: Any = None,
    act_method: str = "gelu",
    compute_dtype: str = "default",
    quant_scale: float = -1,
    quant_round_type: int = 0,
    quant_max_bound: float = 0,
    quant_min_bound: float = 0,
) -> jax.Array:
    """`(act(x * dequant_scales + bias) + shift) * smooth` along the last axis, perhaps as int8.

    Args:
        x: Floats, or int32 with `dequant_scales` and `compute_dtype`.
        bias: One value for each column of `x`.
        dequant_scales: Likewise.
        shift: One value for each column of the result. It comes with `smooth`.
        smooth: Likewise.
        act_method: `"gelu"`, `"gelu_tanh"`, `"relu"`, `"silu"` or `"identity"`; or `"geglu"`,
            `"geglu_tanh"` or `"swiglu"`, which multiply the activated first half of the columns by
            the second.
        compute_dtype: The result's type: `"fp32"`, `"fp16"`, `"bf16"`, or by default that of `x`.
        quant_scale: If positive, the result is `y * quant_scale * quant_max_bound`, as int8.
        quant_round_type: 0 rounds ties to even, and 1 away from zero.
        quant_max_bound: The largest int8 result.
        quant_min_bound: The smallest.

    >>> fused_bias_act(jnp.array([[-1.0, 2.0]]), jnp.array([0.5, 0.5]), act_method="relu").tolist()
    [[0.0, 2.5]]
    """
    x = operand("x", x, (*FLOATS.values(), "int32"))
    require_elements("x", x)
    quantise = _Quantiser(quant_scale, quant_round_type, quant_max_bound, quant_min_bound).checked()
    dtype, width = _result_dtype(x, compute_dtype, dequant_scales), x.shape[-1]
    if act_method not in (methods := (*ACTIVATIONS, *GATED, "identity")):
        raise OperandError(unknown_name("act_method", str(act_method), methods))
    if act_method in GATED and isinstance(width, int) and width % 2:
        raise OperandError(f"{act_method} halves the last axis, but x has shape {x.shape}.")
    if (shift is None) != (smooth is None):
        raise OperandError("shift and smooth come together. Pass zeros or ones for the other.")
    columns = [width // 2 if act_method in GATED else width]

    def run(x: Any, scales: Any, bias: Any, shift: Any, smooth: Any) -> jax.Array:
        h = _affine(x.astype(jnp.float32), scales, bias)
        if act_method in GATED:
            gate, value = jnp.split(h, 2, axis=-1)
            y = ACTIVATIONS[GATED[act_method]](gate) * value
        else:
            y = h if act_method == "identity" else ACTIVATIONS[act_method](h)
        return quantise(_affine(_affine(y, None, shift), smooth, None), dtype)

    return recomputed(run)(
        x,
        per_column("dequant_scales", dequant_scales, [width]),
        per_column("bias", bias, [width]),
        per_column("shift", shift, columns),
        per_column("smooth", smooth, columns),
    )


def _result_dtype(x: jax.Array, compute_dtype: str, scales: Any) -> Any:
    if compute_dtype not in (names := ("default", *FLOATS)):
        raise OperandError(unknown_name("compute_dtype", str(compute_dtype), names))
    if x.dtype == jnp.int32 and (scales is None or compute_dtype == "default"):
        raise OperandError('x is int32, so it needs dequant_scales and a compute_dtype, as "fp32".')
    if x.dtype != jnp.int32 and scales is not None:
        raise OperandError(f"dequant_scales are for int32, but x is {x.dtype}. Leave them out.")
    return FLOATS.get(compute_dtype, x.dtype)


def _affine(x: jax.Array, scale: Any, shift: Any) -> jax.Array:
    x = x if scale is None else x * lax.broadcast_to_rank(scale, x.ndim)
    return x if shift is None else x + lax.broadcast_to_rank(shift, x.ndim)


def fused_layer_norm(
    x: Any,
    norm_weight: Any = None,
    norm_bias: Any = None,
    epsilon: float = 1e-5,
    residual_alpha: float = 1.0,
    begin_norm_axis: int = 1,
    bias: Any = None,
    residual: Any = None,
    quant_scale: float = -1,
    quant_round_type: int = 0,
    quant_max_bound: float = 0,
    quant_min_bound: float = 0,
) -> tuple[jax.Array, jax.Array | None]:
    """The layer norm of `h = x + residual_alpha * residual + bias`, and `h` if there is a residual.

    The norm spans all axes from `begin_norm_axis` on, so pass -1 for the last alone. With neither
    `norm_weight` nor `norm_bias`, nothing is normalised. Quantisation is as in `fused_bias_act`.

    >>> out, h = fused_layer_norm(jnp.array([[1.0, 2.0]]), jnp.ones(2), residual=jnp.ones((1, 2)))
    >>> out.round(2).tolist(), h.tolist()
    ([[-1.0, 1.0]], [[2.0, 3.0]])
    """
    quantise = _Quantiser(quant_scale, quant_round_type, quant_max_bound, quant_min_bound).checked()
    kind = "sum" if norm_weight is None and norm_bias is None else "layer"
    norm = _Norm(kind, epsilon, begin_norm_axis, quantise)
    return norm(x, norm_weight, norm_bias, bias, residual, residual_alpha)


def fused_rms_norm(
    x: Any,
    norm_weight: Any = None,
    norm_bias: Any = None,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
    bias: Any = None,
    residual: Any = None,
    quant_scale: float = -1,
    quant_round_type: int = 0,
    quant_max_bound: float = 0,
    quant_min_bound: float = 0,
    residual_alpha: float = 1.0,
) -> tuple[jax.Array, jax.Array | None]:
    """As `fused_layer_norm`, but it always normalises, by the root of the mean square."""
    quantise = _Quantiser(quant_scale, quant_round_type, quant_max_bound, quant_min_bound).checked()
    norm = _Norm("rms", epsilon, begin_norm_axis, quantise)
    return norm(x, norm_weight, norm_bias, bias, residual, residual_alpha)


class _Norm(NamedTuple):
    kind: str
    epsilon: float
    first_axis: int
    quantise: _Quantiser

    def __call__(
        self, x: Any, weight: Any, shift: Any, bias: Any, residual: Any, alpha: float
    ) -> tuple[jax.Array, jax.Array | None]:
        x = operand("x", x)
        require_elements("x", x)
        if not -x.ndim <= self.first_axis < x.ndim:
            raise OperandError(
                f"begin_norm_axis is {self.first_axis}, but x has shape {x.shape}. Pass -1 for its "
                "last axis."
            )
        shape, h = x.shape[self.first_axis :], x
        is_unscaled = isinstance(alpha, int | float) and alpha == 1
        if residual is not None:
            if (residual := operand("residual", residual)).shape != x.shape:
                raise OperandError(f"residual has shape {residual.shape}, but x has {x.shape}.")
            h, residual = x.astype(jnp.float32), residual.astype(jnp.float32)
            h = h + (residual if is_unscaled else alpha * residual)
        elif (bias is not None and self.kind != "sum") or not is_unscaled:
            raise OperandError(
                "bias and residual_alpha apply to the sum with a residual, and there is none. Add "
                "the bias to x, or use norm_bias for one after the norm."
            )
        h = _affine(h, None, per_column("bias", bias, shape)).astype(x.dtype)
        vectors = per_column("norm_weight", weight, shape), per_column("norm_bias", shift, shape)
        out = recomputed(lambda *args: self._normalised(*args))(h, *vectors)
        return out, None if residual is None else h

    def _normalised(self, h: jax.Array, weight: Any, shift: Any) -> jax.Array:
        y, axes = h.astype(jnp.float32), tuple(range(h.ndim)[self.first_axis :])
        if self.kind == "layer":
            y -= y.mean(axes, keepdims=True)
        if self.kind != "sum":
            y *= lax.rsqrt(jnp.square(y).mean(axes, keepdims=True) + self.epsilon)
        return self.quantise(_affine(y, weight, shift), h.dtype)
