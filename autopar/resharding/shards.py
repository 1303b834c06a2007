"""Arithmetic on one device's shard of a tensor. These run inside `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.layout.attrs import spans_of
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.placements import Shape

Axes = tuple[str, ...]


def neutral(kind: str, dtype: Any) -> Any:
    """The value that leaves a reduction of this kind unchanged."""
    if kind not in ("max", "min"):
        return np.zeros((), dtype)
    if dtype == np.bool_:
        return np.asarray(kind == "min")
    if jnp.issubdtype(dtype, np.integer):
        return np.asarray(jnp.iinfo(dtype).max if kind == "min" else jnp.iinfo(dtype).min, dtype)
    has_infinity = np.isinf(np.asarray(np.inf).astype(dtype))  # Some 8-bit floats do not.
    largest = np.inf if has_infinity else jnp.finfo(dtype).max
    return np.asarray(largest if kind == "min" else -largest, dtype)


def fill_padding(x: jax.Array, axes: Axes, dim: int, size: int, kind: str) -> jax.Array:
    """Fills a shard's padding, past the global `size` of `dim`, with a reduction's identity."""
    position = lax.axis_index(axes) * x.shape[dim] + lax.broadcasted_iota(np.int32, x.shape, dim)
    return jnp.where(position < size, x, neutral(kind, x.dtype))


def locate(
    index: jax.Array, attr: TensorDistAttr, shape: Shape, dim: int
) -> tuple[jax.Array, jax.Array]:
    """Where positions along `dim` lie in their device's shard, and which are this device's."""
    axes = attr.dims_mapping[dim]
    padded = attr.local_shape(shape)[dim] * attr.mesh.axis_size(*axes)
    mine = jnp.ones(index.shape, bool)
    for axis, (outer, count) in zip(axes, spans_of(attr, dim), strict=True):
        rest = padded // (outer * count)
        mine &= index // rest % count == lax.axis_index(axis)
        index = index // (rest * count) * rest + index % rest
    return index, mine


def count_below(ends: jax.Array, attr: TensorDistAttr, shape: Shape, dim: int) -> jax.Array:
    """How many of this device's positions along `dim` lie before each of `ends`."""
    axes = attr.dims_mapping[dim]
    padded = attr.local_shape(shape)[dim] * attr.mesh.axis_size(*axes)
    ends = jnp.minimum(ends, shape[dim])
    for axis, (outer, count) in zip(axes, spans_of(attr, dim), strict=True):
        rest = padded // (outer * count)
        in_last_stretch = jnp.clip(ends % (rest * count) - lax.axis_index(axis) * rest, 0, rest)
        ends = ends // (rest * count) * rest + in_last_stretch
    return ends


def with_wide_integers(collective: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Runs a collective. 2-bit integers travel as bytes, or XLA:CPU writes past their array."""
    if x.dtype in (jnp.int2, jnp.uint2):
        return collective(x.astype(np.int8)).astype(x.dtype)
    return collective(x)


def all_reduce(x: jax.Array, axes: Axes, kind: str) -> jax.Array:
    """Reduces over mesh axes in the tensor's own dtype."""
    if kind in ("sum", "avg"):
        return summed(lambda x: lax.psum(x, axes), x, axes, kind)
    reduce = lax.pmax if kind == "max" else lax.pmin
    if x.dtype == np.bool_:
        return reduce(x.astype(np.uint8), axes).astype(bool)
    if not jnp.issubdtype(x.dtype, np.floating):
        return reduce(x, axes)
    if x.dtype.itemsize == 1:  # Each 8-bit float encodes NaN differently.
        return all_reduce(x.astype(np.float32), axes, kind).astype(x.dtype)
    # A collective max may drop a NaN, which `jnp.max` never does. So reduce integers that sort
    # as the floats do, with NaN at the winning end.
    info = np.iinfo(f"int{8 * x.dtype.itemsize}")

    def flip_negatives(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ info.max, bits)

    order = flip_negatives(lax.bitcast_convert_type(x, info.dtype))
    order = jnp.where(jnp.isnan(x), info.max if kind == "max" else info.min, order)
    return lax.bitcast_convert_type(flip_negatives(reduce(order, axes)), x.dtype)


def summed(
    collective: Callable[[jax.Array], jax.Array], x: jax.Array, axes: Axes, kind: str
) -> jax.Array:
    """Runs a summing collective for the kind sum or avg. Booleans add as `or`."""
    total = collective(x.astype(np.int32) if x.dtype == np.bool_ else x)
    return (total / lax.axis_size(axes) if kind == "avg" else total).astype(x.dtype)
