"""The cache of keys and values with which GPT-2 and Llama decode."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Cache = list[dict[str, Any]]
"""For each layer, `"k"` is `[batch, heads, head_dim, length]` and `"v"` has the last two swapped.

So neither matmul needs a transposed copy.
"""


def shapes(depth: int, shape: tuple[int, int, int, int], dtype: DTypeLike) -> Cache:
    """`shape` is that of `"v"`."""
    k, v = (jax.ShapeDtypeStruct(own, dtype) for own in ((*shape[:2], shape[3], shape[2]), shape))
    return [{"k": k, "v": v} for _ in range(depth)]


def positions(tokens: jax.Array, start: jax.Array) -> jax.Array:
    """The position of each token, where each row has its own `start`."""
    return start[:, None] + jnp.arange(tokens.shape[1], dtype=start.dtype)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    layer: dict[str, Any],
    positions: jax.Array,
    window: int | None = None,
    score_width: float | None = None,
) -> tuple[jax.Array, dict[str, Any]]:
    """Writes `k` and `v` into a layer's cache, and attends to it up to each query's position.

    `q` and the result are `[batch, tokens, heads, group, head_dim]`. `k` and `v` have no group.
    A query sees the last `window` tokens, or all. Scores are divided by the square root of
    `score_width`, or of `head_dim`.
    """
    # XLA:CPU turns a scatter of one slice into an update that copies the cache. Two stay a scatter.
    times = 2 if k.shape[1] == 1 else 1
    at, k, v = (x.repeat(times, axis=1) for x in (positions, k, v))
    k = jax.vmap(lambda old, at, new: old.at[..., at].set(new.transpose(1, 2, 0)))(
        layer["k"], at, k
    )
    v = jax.vmap(lambda old, at, new: old.at[:, at].set(new.swapaxes(0, 1)))(layer["v"], at, v)
    scores = jnp.einsum("bqhgd,bhdk->bhqgk", q, k, preferred_element_type=jnp.float32)
    is_seen = jnp.arange(v.shape[2]) <= positions[:, None, :, None, None]
    if window is not None and window < v.shape[2]:
        is_seen &= jnp.arange(v.shape[2]) > positions[:, None, :, None, None] - window
    scores /= math.sqrt(score_width or q.shape[-1])
    weights = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf))
    mixed = jnp.einsum("bhqgk,bhkd->bhqgd", weights.astype(v.dtype), v)
    return mixed.swapaxes(1, 2), {"k": k, "v": v}
