"""Megatron's collectives, for the inside of a `shard_map` with `check_vma=True`.

Without that check, JAX transposes a collective one way for a gradient taken inside the
`shard_map`, and needs another for one taken outside. No op could be right for both.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autopar.errors import OperandError
from autopar.ir import compat
from autopar.ops.operands import DTYPES, INTEGERS, operand, require_elements


def _on_axis(op: str, x: Any, axis_name: str, dtypes: Any = DTYPES) -> jax.Array:
    try:
        lax.axis_size(axis_name)
    except NameError:
        raise OperandError(
            f"{op} must run in a shard_map that has the axis {axis_name!r}."
        ) from None
    if not compat.varying_axes(compat.varying(jnp.zeros(()), [axis_name])):
        raise OperandError(
            f"{op} needs shard_map's check_vma=True, or its gradient would be wrong."
        )
    return operand(f"The operand of {op}", x, dtypes)


def c_identity(x: Any, axis_name: str = "tp") -> jax.Array:
    """`x`, for use on each device of the axis. Its gradient is summed over them."""
    return compat.varying(_on_axis("c_identity", x, axis_name), [axis_name])


def mp_allreduce(x: Any, axis_name: str = "tp") -> jax.Array:
    """The sum of `x` over the axis. Its gradient is passed on to each device."""
    return lax.psum(_on_axis("mp_allreduce", x, axis_name), axis_name)


def c_concat(x: Any, axis_name: str = "tp") -> jax.Array:
    """All the devices' `x`, joined along the last dimension. The gradient is sliced."""
    x = _on_axis("c_concat", x, axis_name)
    require_elements("x", x)
    return _gathered(compat.varying(x, [axis_name]), axis_name)


def c_split(x: Any, axis_name: str = "tp") -> jax.Array:
    """This device's equal slice of the last dimension. The gradient is gathered along it."""
    x, count = _on_axis("c_split", x, axis_name), lax.axis_size(axis_name)
    require_elements("x", x)
    if isinstance(x.shape[-1], int) and x.shape[-1] % count:
        raise OperandError(
            f"x has shape {x.shape}, whose last dimension cannot be split over {count} devices."
        )
    return (_own_slice if axis_name in compat.varying_axes(x) else _split)(x, axis_name)


def _gathered(x: jax.Array, axis_name: str) -> jax.Array:
    return lax.all_gather(x, axis_name, axis=x.ndim - 1, tiled=True, to="invarying")


def _own_slice(x: jax.Array, axis_name: str) -> jax.Array:
    width = x.shape[-1] // lax.axis_size(axis_name)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axis_name) * width, width, axis=-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _split(x: jax.Array, axis_name: str) -> jax.Array:
    """A slice whose gradient is gathered. JAX would sum padded slices: twice the bytes."""
    return _own_slice(x, axis_name)


_split.defvjp(lambda x, axis: (_split(x, axis), None), lambda axis, _, g: (_gathered(g, axis),))


def c_embedding(table: Any, ids: Any, start_index: Any = 0) -> jax.Array:
    """The rows `ids - start_index` of this device's `table`, and zeros for ids beyond it.

    Pass the result to `mp_allreduce`.

    >>> c_embedding(jnp.array([[1.0], [2.0]]), jnp.array([3, 4]), start_index=2).tolist()
    [[2.0], [0.0]]
    """
    table, ids = operand("table", table, DTYPES), operand("ids", ids, INTEGERS)
    require_elements("table", table)
    rows = ids.astype(int) - start_index
    is_held = (rows >= 0) & (rows < table.shape[0])
    found = table[jnp.where(is_held, rows, 0)]
    return jnp.where(is_held.reshape(*ids.shape, *[1] * (table.ndim - 1)), found, 0)


def c_softmax_with_cross_entropy(
    logits: Any,
    label: Any,
    axis_name: str = "tp",
    ignore_index: int = -100,
    return_softmax: bool = False,
) -> Any:
    """The cross-entropy of logits whose classes are split evenly, in order, over the axis.

    Args:
        logits: This device's classes, along the last dimension.
        label: The class of each row, with or without a last dimension of 1. One that no device
            holds gives NaN.
        axis_name: The axis of the mesh.
        ignore_index: Rows with this label get no loss and no gradient.
        return_softmax: Whether to return this device's part of the softmax too.

    Returns:
        The float32 loss, of shape `[..., 1]`. Its backward pass sends nothing.
    """
    logits = _on_axis("c_softmax_with_cross_entropy", logits, axis_name, DTYPES[: -len(INTEGERS)])
    require_elements("logits", logits)
    label, (*rows, classes) = operand("label", label, INTEGERS), logits.shape
    if label.shape not in ((*rows,), (*rows, 1)):
        raise OperandError(f"label has shape {label.shape}, but logits has {logits.shape}.")
    label = label.reshape(*rows, 1).astype(int)
    x = logits.astype(jnp.promote_types(logits.dtype, "float32"))
    x -= lax.pmax(lax.stop_gradient(x).max(-1, keepdims=True), axis_name)
    own_label = label - lax.axis_index(axis_name) * classes
    is_label = own_label == lax.broadcasted_iota(int, x.shape, x.ndim - 1)
    target = lax.psum(jnp.where(is_label, x, 0).sum(-1, keepdims=True), axis_name)
    total = lax.psum(jnp.exp(x).sum(-1, keepdims=True), axis_name)
    is_known = (label >= 0) & (label < classes * lax.axis_size(axis_name))
    is_ignored = label == ignore_index
    loss = jnp.where(is_ignored, 0, jnp.where(is_known, jnp.log(total) - target, jnp.nan))
    return (loss, (jnp.exp(x) / total).astype(logits.dtype)) if return_softmax else loss
