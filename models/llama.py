"""Llama in Flax Linen: grouped-query attention, rotary positions, SwiGLU and RMSNorm."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jax.typing import DTypeLike

from models import cache as caches
from models import hub

_INIT = nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    """The sizes of a Llama. Logits are float32 whatever the compute `dtype`."""

    vocab_size: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    hidden: int
    tie_embeddings: bool = False
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    dtype: DTypeLike = jnp.float32
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        for name in ("vocab_size", "width", "depth", "heads", "kv_heads", "hidden"):
            if (size := getattr(self, name)) < 1:
                raise ValueError(f"{name}={size} must be at least 1.")
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width={self.width} must be a multiple of twice heads={self.heads}, "
                "because each head's features are rotated in pairs."
            )
        if self.heads % self.kv_heads:
            raise ValueError(f"heads={self.heads} must be a multiple of kv_heads={self.kv_heads}.")

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


def _dense(config: LlamaConfig, features: int, name: str) -> nn.Dense:
    return nn.Dense(
        features,
        use_bias=False,
        kernel_init=_INIT,
        dtype=config.dtype,
        param_dtype=config.param_dtype,
        name=name,
    )


def _norm(config: LlamaConfig, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(
        epsilon=config.norm_eps, dtype=config.dtype, param_dtype=config.param_dtype, name=name
    )


def _rotate(x: jax.Array, theta: float, positions: jax.Array | None) -> jax.Array:
    """Apply rotary positions to `[..., length, heads, head_dim]`. By default they count from 0."""
    length, _, head_dim = x.shape[-3:]
    frequencies = 1 / theta ** (jnp.arange(0, head_dim, 2, dtype=jnp.float32) / head_dim)
    positions = jnp.arange(length, dtype=jnp.float32) if positions is None else positions
    angles = positions[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Hugging Face's weights pair feature i with i + head_dim / 2, not with its neighbour.
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Attention(nn.Module):
    """Given a layer's `cache` and the `positions`, it returns the new cache too."""

    config: LlamaConfig

    @nn.compact
    def __call__(self, x: jax.Array, cache: Any = None, positions: Any = None) -> Any:
        config = self.config

        def project(heads: int, name: str) -> jax.Array:
            features = _dense(config, heads * config.head_dim, name)(x)
            return features.reshape(*x.shape[:-1], heads, config.head_dim)

        q = _rotate(project(config.heads, "q_proj"), config.rope_theta, positions)
        k = _rotate(project(config.kv_heads, "k_proj"), config.rope_theta, positions)
        v = project(config.kv_heads, "v_proj")
        # Each key-value head h serves a group g of consecutive query heads.
        q = q.reshape(*x.shape[:-1], config.kv_heads, -1, config.head_dim)
        output = _dense(config, config.width, "o_proj")
        if cache is not None:
            mixed, cache = caches.attend(q, k, v, cache, positions)
            return output(mixed.reshape(x.shape)), cache
        scores = jnp.einsum("...qhgd,...khd->...hgqk", q, k, preferred_element_type=jnp.float32)
        causal = jnp.tri(x.shape[-2], dtype=bool)
        scores = jnp.where(causal, scores / math.sqrt(config.head_dim), -jnp.inf)
        mixed = jnp.einsum("...hgqk,...khd->...qhgd", jax.nn.softmax(scores).astype(v.dtype), v)
        return output(mixed.reshape(x.shape))


class MLP(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate = _dense(self.config, self.config.hidden, "gate_proj")(x)
        up = _dense(self.config, self.config.hidden, "up_proj")(x)
        return _dense(self.config, self.config.width, "down_proj")(jax.nn.silu(gate) * up)


class Layer(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(self, x: jax.Array, cache: Any = None, positions: Any = None) -> Any:
        attention = Attention(self.config, name="attn")
        mixed = attention(_norm(self.config, "attn_norm")(x), cache, positions)
        mixed, cache = mixed if cache else (mixed, None)
        x = x + mixed
        x = x + MLP(self.config, name="mlp")(_norm(self.config, "mlp_norm")(x))
        return (x, cache) if cache else x


class Llama(nn.Module):
    """Maps tokens `[..., length]` to logits `[..., length, vocab_size]`."""

    config: LlamaConfig

    @nn.compact
    def __call__(self, tokens: jax.Array, cache: Any = None, start: Any = None) -> Any:
        config = self.config
        embed = nn.Embed(
            config.vocab_size,
            config.width,
            embedding_init=_INIT,
            dtype=config.dtype,
            param_dtype=config.param_dtype,
            name="embed",
        )
        x, layers = embed(tokens), list(cache or [None] * config.depth)
        positions = caches.positions(tokens, start) if cache else None
        for i in range(config.depth):
            result = Layer(config, name=f"layers_{i}")(x, layers[i], positions)
            x, layers[i] = result if cache else (result, None)
        x = _norm(config, "norm")(x)
        head = (
            embed.attend if config.tie_embeddings else _dense(config, config.vocab_size, "lm_head")
        )
        logits = head(x).astype(jnp.float32)
        return (logits, layers) if cache else logits

    @nn.nowrap
    def cache_shapes(self, batch_size: int, length: int) -> caches.Cache:
        """The types of the cache that `decode` takes."""
        shape = batch_size, self.config.kv_heads, length, self.config.head_dim
        return caches.shapes(self.config.depth, shape, self.config.dtype)

    @nn.nowrap
    def decode(self, params: Any, cache: caches.Cache, tokens: jax.Array, start: jax.Array) -> Any:
        """The logits of rows of tokens that stand from `start` on, and the updated cache."""
        return self.apply({"params": params}, tokens, cache, start)


_STORED_NAMES = {
    "embed": "embed_tokens",
    "attn": "self_attn",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "embedding": "weight",
    "kernel": "weight",
    "scale": "weight",
}


def load_llama(
    name_or_folder: hub.Source,
    *,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike = jnp.float32,
) -> tuple[Llama, dict[str, Any]]:
    """Load a Hugging Face Llama checkpoint from the hub or a local folder.

    Returns the model and its parameters, cast to `param_dtype` from whatever the files hold.
    """
    config = dataclasses.replace(_read_config(name_or_folder), dtype=dtype, param_dtype=param_dtype)
    weights = hub.Weights(name_or_folder, prefix="model.")
    model = Llama(config)
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    params = {
        # PyTorch keeps a linear layer's matrix as [outputs, inputs].
        path: weights.take(_stored_name(path), like, transpose=path[-1] == "kernel")
        for path, like in traverse_util.flatten_dict(shapes["params"]).items()
    }
    if config.tie_embeddings:
        weights.check_tied("lm_head.weight", "embed_tokens.weight")
    weights.check_all_used(buffers=("rotary_emb.inv_freq",))
    return model, traverse_util.unflatten_dict(params)


def save_llama(params: dict[str, Any], folder: hub.Source, like: hub.Source) -> None:
    """Write parameters in Hugging Face's format, with the config and tokenizer of `like`."""
    tensors = {}
    for path, array in traverse_util.flatten_dict(params).items():
        name = _stored_name(path) if path[0] == "lm_head" else f"model.{_stored_name(path)}"
        tensors[name] = np.asarray(array).T if path[-1] == "kernel" else np.asarray(array)
    hub.write_checkpoint(tensors, folder, like)


def _stored_name(path: tuple[str, ...]) -> str:
    return ".".join(_STORED_NAMES.get(part, part) for part in path).replace("layers_", "layers.")


def _read_config(source: hub.Source) -> LlamaConfig:
    stored = hub.Config(source, model_type="llama")
    stored.require("attention_bias", False)
    stored.require("hidden_act", "silu", "swish")
    stored.require("mlp_bias", False)
    stored.require("partial_rotary_factor", 1.0)
    stored.require("rope_interleaved", False)
    stored.require("rope_scaling", None)
    # transformers 5 writes the rotary options under rope_parameters.
    stored.require("rope_parameters.partial_rotary_factor", 1.0)
    stored.require("rope_parameters.rope_type", "default")
    stored.require("rope_parameters.type", "default")
    heads = stored.size("num_attention_heads")
    config = LlamaConfig(
        vocab_size=stored.size("vocab_size"),
        width=stored.size("hidden_size"),
        depth=stored.size("num_hidden_layers"),
        heads=heads,
        kv_heads=stored.size("num_key_value_heads", heads),
        hidden=stored.size("intermediate_size"),
        tie_embeddings=stored.get("tie_word_embeddings", False),
        rope_theta=float(stored.get("rope_parameters.rope_theta", stored.get("rope_theta", 1e4))),
        norm_eps=stored.get("rms_norm_eps", 1e-6),
    )
    stored.require("head_dim", config.head_dim)
    return config
