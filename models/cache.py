"""The cache of keys and values with which GPT-2 and Llama decode."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Cache = list[dict[str, Any]]
"""For each layer, `"k"` and `"v"` of shape `[batch, heads, length, head_dim]`."""


def shapes(depth: int, shape: tuple[int, ...], dtype: DTypeLike) -> Cache:
    return [dict.fromkeys("kv", jax.ShapeDtypeStruct(shape, dtype)) for _ in range(depth)]


def positions(tokens: jax.Array, start: jax.Array) -> jax.Array:
    """The position of each token, where each row has its own `start`."""
    return start[:, None] + jnp.arange(tokens.shape[1], dtype=start.dtype)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: dict[str, Any], positions: jax.Array
) -> tuple[jax.Array, dict[str, Any]]:
    """Writes `k` and `v` into a layer's cache, and attends to it up to each query's position.

    `q` and the result are `[batch, tokens, heads, group, head_dim]`. `k` and `v` have no group.
    """

    def write(old: jax.Array, new: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new.swapaxes(0, 1), start, axis=1)

    # With the heads first, neither matmul needs a transposed copy of the cache.
    k, v = (jax.vmap(write)(layer[n], x, positions[:, 0]) for n, x in (("k", k), ("v", v)))
    scores = jnp.einsum("bqhgd,bhkd->bhqgk", q, k, preferred_element_type=jnp.float32)
    is_seen = jnp.arange(k.shape[2]) <= positions[:, None, :, None, None]
    weights = jax.nn.softmax(jnp.where(is_seen, scores / math.sqrt(q.shape[-1]), -jnp.inf))
    mixed = jnp.einsum("bhqgk,bhkd->bhqgd", weights.astype(v.dtype), v)
    return mixed.swapaxes(1, 2), {"k": k, "v": v}
