"""Where tokens stand in their documents, which tokens they see, and rotary positions."""

import math

import jax
import jax.numpy as jnp

from models.llama_config import RopeScaling


def in_documents(segments: jax.Array) -> jax.Array:
    """Each token's position in its run of equal numbers: `[7, 7, 2, 7]` gives `[0, 1, 0, 0]`."""
    index, last = jnp.arange(segments.shape[-1]), segments.ndim - 1
    is_first = segments != jnp.roll(segments, 1, axis=last)
    return index - jax.lax.cummax(jnp.where(is_first, index, 0), axis=last)


def visible(length: int, window: int | None, positions: jax.Array | None) -> jax.Array:
    """Which keys each query sees, to broadcast against `[..., heads, group, queries, keys]`.

    `positions` come from `in_documents`. A run of padding counts as a document there, so every
    query sees at least itself, and no softmax is over nothing.
    """
    mask = jnp.tri(length, dtype=bool)
    if window is not None and window < length:
        mask &= ~jnp.tri(length, k=-window, dtype=bool)
    if positions is not None:
        # Two documents may have the same number in `segments`, but never the same start.
        starts = (jnp.arange(length) - positions)[..., None, None, :]
        mask &= starts[..., :, None] == starts[..., None, :]
    return mask


def rotate(
    x: jax.Array, theta: float, scaling: RopeScaling | None, positions: jax.Array | None
) -> jax.Array:
    """Apply rotary positions to `[..., length, heads, head_dim]`. By default they count from 0."""
    length, _, head_dim = x.shape[-3:]
    frequencies = 1 / theta ** (jnp.arange(0, head_dim, 2, dtype=jnp.float32) / head_dim)
    if scaling is not None:
        frequencies = _scaled(frequencies, scaling)
    positions = jnp.arange(length, dtype=jnp.float32) if positions is None else positions
    angles = positions[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Hugging Face's weights pair feature i with i + head_dim / 2, not with its neighbour.
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _scaled(frequencies: jax.Array, scaling: RopeScaling) -> jax.Array:
    slowed = frequencies / scaling.factor
    if scaling.original_length is None:
        return slowed
    turns = frequencies * (scaling.original_length / math.tau)
    kept = jnp.clip((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns), 0, 1)
    return kept * frequencies + (1 - kept) * slowed
