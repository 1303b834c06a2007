"""Picks each sequence's next token from its logits."""

import dataclasses
import functools
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import GenerationError, require_count

NOT_FINITE = -1
"""The token of a row whose logits hold NaN, or no finite largest one."""


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The options of `generate` that decide how a token is picked."""

    temperature: float | None
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        heat, share = self.temperature, self.top_p
        if heat is not None and not (isinstance(heat, Real) and 0 <= float(heat) < float("inf")):
            raise GenerationError(f"temperature must be a number from 0 on, but is {heat!r}.")
        if share is not None and not (isinstance(share, Real) and 0 < float(share) <= 1):
            raise GenerationError(f"top_p must be above 0 and at most 1, but is {share!r}.")
        if self.top_k is not None:
            require_count("top_k", self.top_k, GenerationError)

    def sampler(self, tokens: NamedSharding) -> Any:
        """A function from logits, a seed, sequences' numbers and a step's number, to tokens."""
        if self.temperature == 0 or self == Sampling(None, None, None):
            return lambda logits, *_: _greedy(logits, tokens)
        numbers = float(self.temperature or 1), float(self.top_p or 1)
        kinds = self.top_k and int(self.top_k), numbers[1] < 1
        return lambda *args: _sampled(*args, *numbers, *kinds, tokens)


def _finished(tokens: jax.Array, logits: jax.Array, sharding: NamedSharding) -> jax.Array:
    is_sound = jnp.isfinite(logits.max(-1)) & ~jnp.isnan(logits).any(-1)
    tokens = jnp.where(is_sound, tokens, NOT_FINITE).astype(jnp.int32)
    return lax.with_sharding_constraint(tokens[:, None], sharding)


@functools.partial(jax.jit, static_argnames="sharding")
def _greedy(logits: jax.Array, sharding: NamedSharding) -> jax.Array:
    return _finished(logits.argmax(-1), logits, sharding)


@functools.partial(jax.jit, static_argnames=("top_k", "has_top_p", "sharding"))
def _sampled(
    logits: jax.Array,
    seed: jax.Array,
    sequences: jax.Array,
    step: jax.Array,
    temperature: jax.Array,
    top_p: jax.Array,
    top_k: int | None,
    has_top_p: bool,
    sharding: NamedSharding,
) -> jax.Array:
    """Each draw has its own key, so neither the mesh nor the micro-batches change it."""
    by_row = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
    logits = lax.with_sharding_constraint(logits.astype(jnp.float32), by_row)
    scores, ids = (logits - logits.max(-1, keepdims=True)) / temperature, None
    if top_k or has_top_p:
        scores, ids = lax.top_k(scores, min(top_k or scores.shape[-1], scores.shape[-1]))
    if has_top_p:
        shares = jax.nn.softmax(scores)
        scores = jnp.where(jnp.cumsum(shares, -1) - shares < top_p, scores, -jnp.inf)

    def draw(sequence: jax.Array, row: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), sequence)
        return jax.random.categorical(jax.random.fold_in(key, step), row)

    picks = jax.vmap(draw)(sequences, scores)
    picks = picks if ids is None else jnp.take_along_axis(ids, picks[:, None], -1)[:, 0]
    return _finished(picks, logits, sharding)
