"""GPT-2 in Flax NNX."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from models import cache as caches
from models import hub

_INIT_STD = 0.02


@dataclasses.dataclass(frozen=True)
class GPT2Config:
    """The sizes of a GPT-2. Parameters and logits are float32 whatever the compute `dtype`."""

    vocab_size: int
    max_length: int
    width: int
    depth: int
    heads: int
    dropout: float = 0.0
    hidden: int | None = None  # The MLP's width; None means 4 * width.
    norm_eps: float = 1e-5
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        for name in ("vocab_size", "max_length", "width", "depth", "heads", "hidden"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise ValueError(f"{name}={size} must be at least 1.")
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout={self.dropout} must be at least 0 and less than 1.")


def _linear(
    config: GPT2Config, inputs: int, outputs: int, rngs: nnx.Rngs, residual: bool = False
) -> nnx.Linear:
    # Each block adds to the residual stream twice; this keeps its variance independent of depth.
    std = _INIT_STD / math.sqrt(2 * config.depth) if residual else _INIT_STD
    init = nnx.initializers.normal(std)
    return nnx.Linear(inputs, outputs, kernel_init=init, dtype=config.dtype, rngs=rngs)


def _embed(config: GPT2Config, rows: int, rngs: nnx.Rngs) -> nnx.Embed:
    init = nnx.initializers.normal(_INIT_STD)
    return nnx.Embed(rows, config.width, embedding_init=init, dtype=config.dtype, rngs=rngs)


def _norm(config: GPT2Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config.width, epsilon=config.norm_eps, dtype=config.dtype, rngs=rngs)


def _dropout(config: GPT2Config, rngs: nnx.Rngs) -> nnx.Dropout:
    # Without dropout the model holds no keys, so its state is its parameters alone.
    return nnx.Dropout(config.dropout, rngs=rngs if config.dropout else None)


class Attention(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        self.heads = config.heads
        self.qkv = _linear(config, config.width, 3 * config.width, rngs)
        self.proj = _linear(config, config.width, config.width, rngs, residual=True)
        self.dropout = _dropout(config, rngs)

    def _project(self, x: jax.Array) -> list[jax.Array]:
        parts = jnp.split(self.qkv(x), 3, axis=-1)
        return [part.reshape(*x.shape[:-1], self.heads, -1) for part in parts]

    def decode(self, x: jax.Array, cache: Any, positions: jax.Array) -> tuple[jax.Array, Any]:
        q, k, v = self._project(x)
        mixed, cache = caches.attend(q[..., None, :], k, v, cache, positions)
        return self.proj(mixed.reshape(x.shape)), cache

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = self._project(x)
        scores = jnp.einsum("...qhd,...khd->...hqk", q, k, preferred_element_type=jnp.float32)
        causal = jnp.tri(x.shape[-2], dtype=bool)
        scores = jnp.where(causal, scores / math.sqrt(q.shape[-1]), -jnp.inf)
        weights = self.dropout(jax.nn.softmax(scores).astype(v.dtype))
        return self.proj(jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        hidden = config.hidden or 4 * config.width
        self.up = _linear(config, config.width, hidden, rngs)
        self.down = _linear(config, hidden, config.width, rngs, residual=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.gelu(self.up(x), approximate=True))


class Block(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        self.ln_1 = _norm(config, rngs)
        self.attn = Attention(config, rngs)
        self.ln_2 = _norm(config, rngs)
        self.mlp = MLP(config, rngs)
        self.dropout = _dropout(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.dropout(self.attn(self.ln_1(x)))
        return x + self.dropout(self.mlp(self.ln_2(x)))

    def decode(self, x: jax.Array, cache: Any, positions: jax.Array) -> tuple[jax.Array, Any]:
        mixed, cache = self.attn.decode(self.ln_1(x), cache, positions)
        x = x + mixed
        return x + self.mlp(self.ln_2(x)), cache


class GPT2(nnx.Module):
    """Maps tokens `[..., length]` to logits `[..., length, vocab_size]`."""

    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.wte = _embed(config, config.vocab_size, rngs)
        self.wpe = _embed(config, config.max_length, rngs)
        self.dropout = _dropout(config, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.depth)])
        self.ln_f = _norm(config, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[-1]
        self._check_length("tokens", length)
        x = self.dropout(self.wte(tokens) + self.wpe(jnp.arange(length)))
        for block in self.blocks:
            x = block(x)
        return self._logits(x)

    def cache_shapes(self, batch_size: int, length: int) -> caches.Cache:
        """The types of the cache that `decode` takes."""
        self._check_length("The cache", length)
        config = self.config
        shape = batch_size, config.heads, length, config.width // config.heads
        return caches.shapes(config.depth, shape, config.dtype)

    def decode(
        self, cache: caches.Cache, tokens: jax.Array, start: jax.Array
    ) -> tuple[jax.Array, caches.Cache]:
        """The logits of rows of tokens that stand from `start` on, and the updated cache.

        There is no dropout here.
        """
        positions, cache = caches.positions(tokens, start), list(cache)
        x = self.wte(tokens) + self.wpe(positions)
        for i, block in enumerate(self.blocks):
            x, cache[i] = block.decode(x, cache[i], positions)
        return self._logits(x), cache

    def _logits(self, x: jax.Array) -> jax.Array:
        return self.wte.attend(self.ln_f(x)).astype(jnp.float32)

    def _check_length(self, what: str, length: int) -> None:
        if length > self.config.max_length:
            raise ValueError(
                f"{what} has length {length}, but the model has only "
                f"max_length={self.config.max_length} positions."
            )


_STORED_NAMES = {
    "blocks": "h",
    "qkv": "c_attn",
    "proj": "c_proj",
    "up": "c_fc",
    "down": "c_proj",
    "embedding": "weight",
    "kernel": "weight",
    "scale": "weight",
}


def load_gpt2(
    name_or_folder: hub.Source,
    *,
    dropout: float = 0.0,
    dtype: DTypeLike = jnp.float32,
    seed: int = 0,
) -> GPT2:
    """Load a Hugging Face GPT-2 checkpoint from the hub or a local folder.

    `dropout` replaces the checkpoint's own rates, and `seed` seeds its masks.
    """
    config = dataclasses.replace(_read_config(name_or_folder), dropout=dropout, dtype=dtype)
    weights = hub.Weights(name_or_folder, prefix="transformer.")
    model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
    rngs = nnx.Rngs(dropout=seed)
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            node.set_value(weights.take(_stored_name(path), node.get_value()))
        elif isinstance(node, nnx.Dropout) and dropout:
            node.rngs = rngs.dropout.fork()
    weights.check_tied("lm_head.weight", "wte.weight")
    weights.check_all_used(buffers=(".attn.bias", ".attn.masked_bias"))
    return model


def _stored_name(path: tuple[object, ...]) -> str:
    return ".".join(_STORED_NAMES.get(part, part) for part in map(str, path))


def _read_config(source: hub.Source) -> GPT2Config:
    stored = hub.Config(source, model_type="gpt2")
    # Three names for the tanh approximation; plain "gelu" is the exact function.
    stored.require("activation_function", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
    stored.require("add_cross_attention", False)
    stored.require("scale_attn_by_inverse_layer_idx", False)
    stored.require("scale_attn_weights", True)
    stored.require("tie_word_embeddings", True)
    width = stored.size("n_embd")
    return GPT2Config(
        vocab_size=stored.size("vocab_size"),
        max_length=stored.size("n_positions"),
        width=width,
        depth=stored.size("n_layer"),
        heads=stored.size("n_head"),
        hidden=stored.size("n_inner", 4 * width),
        norm_eps=stored.get("layer_norm_epsilon", 1e-5),
    )
