"""A causal language model in Flax Linen whose MLPs are top-k mixtures of experts."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from models.llama import Attention, LlamaConfig

_INIT = nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    """The sizes of an MoE. Parameters, routing and outputs are float32 whatever the `dtype`.

    An expert takes up to `ceil(capacity_factor * top_k * length / experts)` tokens of a sequence,
    and later tokens skip it. With `dropless`, the experts are SwiGLUs under `lax.ragged_dot` that
    no token skips, and `shared_hidden` adds one that every token goes through.
    """

    vocab_size: int
    width: int
    depth: int
    heads: int
    hidden: int  # Each expert's width.
    experts: int
    top_k: int = 2
    capacity_factor: float = 1.25
    dtype: DTypeLike = jnp.float32
    dropless: bool = False
    shared_hidden: int = 0
    kv_heads: int | None = None

    def __post_init__(self) -> None:
        self.as_llama()  # Checks the sizes that the two models share.
        if not 1 <= self.top_k <= self.experts:
            raise ValueError(f"top_k={self.top_k} must be between 1 and experts={self.experts}.")
        if not 0 < self.capacity_factor < math.inf:
            raise ValueError(f"capacity_factor={self.capacity_factor} must be positive and finite.")
        if self.shared_hidden < 0 or (self.shared_hidden and not self.dropless):
            raise ValueError(
                f"shared_hidden={self.shared_hidden} needs dropless=True, and must be positive."
            )

    def as_llama(self) -> LlamaConfig:
        """The dense model whose attention this one uses."""
        return LlamaConfig(
            vocab_size=self.vocab_size,
            width=self.width,
            depth=self.depth,
            heads=self.heads,
            kv_heads=self.kv_heads or self.heads,
            hidden=self.hidden,
            dtype=self.dtype,
        )

    def capacity(self, length: int) -> int:
        """How many of a sequence's `length` tokens one expert takes."""
        return min(length, math.ceil(self.capacity_factor * self.top_k * length / self.experts))


def _route(config: MoEConfig, probs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Turn `[batch, length, experts]` probabilities into dispatch, combine and balance loss.

    Dispatch and combine are `[batch, length, experts, capacity]`.
    """
    _, choices = jax.lax.top_k(probs, config.top_k)
    chosen = jax.nn.one_hot(choices, config.experts, dtype=jnp.int32).sum(axis=-2)
    gates = probs * chosen
    # A lone gate would be normalized to 1, leaving the router no gradient from the logits.
    if config.top_k > 1:
        gates = gates / gates.sum(axis=-1, keepdims=True)
    # Slots fill in token order. Seating all first choices before any second choice, as GShard
    # does, would let a later token displace an earlier one and so break causality.
    slots = jnp.cumsum(chosen, axis=1) * chosen - 1
    # An unchosen expert (-1) and an overflowing slot are out of range, so their rows are zero.
    dispatch = jax.nn.one_hot(slots, config.capacity(probs.shape[1]), dtype=probs.dtype)
    load = chosen.mean(axis=1) / config.top_k
    balance_loss = config.experts * (load * probs.mean(axis=1)).sum(axis=-1).mean()
    return dispatch, dispatch * gates[..., None], balance_loss


class Experts(nn.Module):
    config: MoEConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        config = self.config
        # Rounding to a narrower type would tie experts that differ.
        router = nn.Dense(
            config.experts, use_bias=False, kernel_init=_INIT, dtype=jnp.float32, name="router"
        )
        up = self.param("up", _INIT, (config.experts, config.width, config.hidden))
        down = self.param("down", _INIT, (config.experts, config.hidden, config.width))
        dispatch, combine, balance_loss = _route(config, jax.nn.softmax(router(x)))
        inputs = jnp.einsum("blec,blw->becw", dispatch.astype(x.dtype), x)
        hidden = jax.nn.gelu(jnp.einsum("becw,ewh->bech", inputs, up.astype(x.dtype)))
        outputs = jnp.einsum("bech,ehw->becw", hidden, down.astype(x.dtype))
        return jnp.einsum("blec,becw->blw", combine.astype(x.dtype), outputs), balance_loss


class DroplessExperts(nn.Module):
    """Sorts the tokens by expert, and multiplies them in ragged groups. Each expert is a SwiGLU."""

    config: MoEConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        config, tokens = self.config, x.reshape(-1, x.shape[-1])
        dense = functools.partial(nn.Dense, use_bias=False, kernel_init=_INIT, dtype=x.dtype)
        probs = jax.nn.softmax(dense(config.experts, dtype=jnp.float32, name="router")(tokens))
        gates, chosen = jax.lax.top_k(probs, config.top_k)
        if config.top_k > 1:
            gates = gates / gates.sum(axis=-1, keepdims=True)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=config.experts)

        def grouped(name: str, rows: jax.Array, width: int) -> jax.Array:
            weights = self.param(name, _INIT, (config.experts, rows.shape[-1], width))
            return jax.lax.ragged_dot(rows, weights.astype(x.dtype), sizes)

        rows = tokens[order // config.top_k]
        gate, up = (grouped(name, rows, config.hidden) for name in ("gate", "up"))
        outputs = grouped("down", jax.nn.silu(gate) * up, config.width)[jnp.argsort(order)]
        mixed = (outputs.reshape(*chosen.shape, -1) * gates[..., None].astype(x.dtype)).sum(axis=1)
        if config.shared_hidden:
            gate, up = (
                dense(config.shared_hidden, name=f"shared_{n}")(tokens) for n in ("gate", "up")
            )
            mixed += dense(config.width, name="shared_down")(jax.nn.silu(gate) * up)
        balance_loss = config.experts * (sizes / chosen.size * probs.mean(axis=0)).sum()
        return mixed.reshape(x.shape), balance_loss


class Layer(nn.Module):
    config: MoEConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        config = self.config
        normed = nn.RMSNorm(dtype=config.dtype, name="attn_norm")(x)
        x = x + Attention(config.as_llama(), name="attn")(normed)
        normed = nn.RMSNorm(dtype=config.dtype, name="experts_norm")(x)
        experts = DroplessExperts if config.dropless else Experts
        mixed, balance_loss = experts(config, name="experts")(normed)
        return x + mixed, balance_loss


class MoE(nn.Module):
    """Maps tokens `[batch, length]` to logits `[batch, length, vocab_size]` and a balance loss.

    With a capacity, each sequence is routed alone and has its own balance loss. A dropless model's
    is that of the whole batch. The mean over the layers is 1 when the experts are evenly loaded.
    """

    config: MoEConfig

    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        config = self.config
        if tokens.ndim != 2:
            raise ValueError(
                f"tokens has shape {tokens.shape}, but the model takes (batch, length)."
            )
        x = nn.Embed(
            config.vocab_size, config.width, embedding_init=_INIT, dtype=config.dtype, name="embed"
        )(tokens)
        balance_loss = jnp.zeros((), jnp.float32)
        for i in range(config.depth):
            x, layer_loss = Layer(config, name=f"layers_{i}")(x)
            balance_loss += layer_loss
        x = nn.RMSNorm(dtype=config.dtype, name="norm")(x)
        logits = nn.Dense(
            config.vocab_size, use_bias=False, kernel_init=_INIT, dtype=config.dtype, name="lm_head"
        )(x)
        return logits.astype(jnp.float32), balance_loss / config.depth
