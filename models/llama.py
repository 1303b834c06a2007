"""Llama in Flax Linen: grouped-query attention, rotary positions, SwiGLU and RMSNorm.

With the options of `LlamaConfig`, the same decoder is Mistral, Qwen 2 and 3, and Gemma 3.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jax.typing import DTypeLike

from models import cache as caches
from models import families, hub, saving
from models.llama_config import LlamaConfig
from models.positions import in_documents, rotate, visible

_INIT = nn.initializers.normal(0.02)


def _dense(config: LlamaConfig, features: int, name: str) -> nn.Dense:
    return nn.Dense(
        features,
        use_bias=name in config.biases,
        kernel_init=_INIT,
        dtype=config.dtype,
        param_dtype=config.param_dtype,
        name=name,
    )


class OffsetNorm(nn.Module):
    """Gemma's RMSNorm, which scales by `1 + scale`. Adding 1 on loading would round 16 bits."""

    config: LlamaConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.zeros, x.shape[-1:], self.config.param_dtype)
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.config.norm_eps)
        return (x * (1 + scale.astype(x.dtype))).astype(self.config.dtype)


def _norm(config: LlamaConfig, name: str) -> nn.Module:
    if config.gemma:
        return OffsetNorm(config, name=name)
    return nn.RMSNorm(
        epsilon=config.norm_eps, dtype=config.dtype, param_dtype=config.param_dtype, name=name
    )


class Attention(nn.Module):
    """Given a layer's `cache` and the `positions`, it returns the new cache too.

    Without a cache, a position of 0 starts a new document. `index` is the layer's number.
    """

    config: LlamaConfig
    index: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, cache: Any = None, positions: Any = None) -> Any:
        config, rows = self.config, x.shape[:-1]
        window = None if self.index in config.full_layers else config.window
        theta, scaling = config.rope_theta, config.rope_scaling
        if window and config.window_rope_theta:
            theta, scaling = config.window_rope_theta, None

        def project(heads: int, name: str) -> jax.Array:
            features = _dense(config, heads * config.head_dim, name)(x)
            return features.reshape(*rows, heads, config.head_dim)

        def placed(features: jax.Array, norm: str) -> jax.Array:
            if config.qk_norm:
                features = _norm(config, norm)(features)
            return rotate(features, theta, scaling, positions)

        q = placed(project(config.heads, "q_proj"), "q_norm")
        k = placed(project(config.kv_heads, "k_proj"), "k_norm")
        v = project(config.kv_heads, "v_proj")
        # Each key-value head h serves a group g of consecutive query heads.
        q = q.reshape(*rows, config.kv_heads, -1, config.head_dim)
        output = _dense(config, config.width, "o_proj")
        merged = *rows, config.heads * config.head_dim
        score_width = config.score_width or config.head_dim
        if cache is not None:
            mixed, cache = caches.attend(q, k, v, cache, positions, window, score_width)
            return output(mixed.reshape(merged)), cache
        scores = jnp.einsum("...qhgd,...khd->...hgqk", q, k, preferred_element_type=jnp.float32)
        is_seen = visible(x.shape[-2], window, positions)
        scores = jnp.where(is_seen, scores / math.sqrt(score_width), -jnp.inf)
        mixed = jnp.einsum("...hgqk,...khd->...qhgd", jax.nn.softmax(scores).astype(v.dtype), v)
        return output(mixed.reshape(merged))


class MLP(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate = _dense(self.config, self.config.hidden, "gate_proj")(x)
        up = _dense(self.config, self.config.hidden, "up_proj")(x)
        gate = jax.nn.gelu(gate) if self.config.gemma else jax.nn.silu(gate)
        return _dense(self.config, self.config.width, "down_proj")(gate * up)


class Layer(nn.Module):
    config: LlamaConfig
    index: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, cache: Any = None, positions: Any = None) -> Any:
        config = self.config

        def added(x: jax.Array, result: jax.Array, norm: str) -> jax.Array:
            return x + (_norm(config, norm)(result) if config.gemma else result)

        attention = Attention(config, self.index, name="attn")
        mixed = attention(_norm(config, "attn_norm")(x), cache, positions)
        mixed, cache = mixed if cache else (mixed, None)
        x = added(x, mixed, "attn_out_norm")
        x = added(x, MLP(config, name="mlp")(_norm(config, "mlp_norm")(x)), "mlp_out_norm")
        return (x, cache) if cache else x


class Llama(nn.Module):
    """Maps tokens `[..., length]` to logits `[..., length, vocab_size]`.

    `segments` has the shape of the tokens. Each run of one number in it is a document, which gets
    the logits that it would get alone. 0 marks padding, whose logits are finite and mean nothing.
    """

    config: LlamaConfig

    @nn.compact
    def __call__(
        self, tokens: jax.Array, cache: Any = None, start: Any = None, *, segments: Any = None
    ) -> Any:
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
        if config.gemma:
            x *= math.sqrt(config.width)
        positions = _positions(tokens, cache, start, segments)
        for i in range(config.depth):
            result = Layer(config, i, name=f"layers_{i}")(x, layers[i], positions)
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


def _positions(tokens: jax.Array, cache: Any, start: Any, segments: Any) -> jax.Array | None:
    """Each token's position, or `None` if every row counts from 0."""
    if segments is None:
        return caches.positions(tokens, start) if cache else None
    if cache:
        raise ValueError("A row of the cache holds one document, so it cannot take segments.")
    segments = jnp.asarray(segments)
    if segments.shape != tokens.shape:
        raise ValueError(f"segments has shape {segments.shape}, but tokens has {tokens.shape}.")
    return in_documents(segments)


_STORED_NAMES = {
    "embed": "embed_tokens",
    "attn": "self_attn",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "embedding": "weight",
    "kernel": "weight",
    "scale": "weight",
}
_GEMMA_NAMES = _STORED_NAMES | {
    "attn_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
# A Gemma 3 that also sees keeps its text model under one of the first three.
_PREFIXES = ("language_model.model.", "model.language_model.", "language_model.", "model.")
_VISION = ("vision_tower.", "multi_modal_projector.")

Params = dict[str, Any]


def open_llama(
    name_or_folder: hub.Source,
    *,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike | None = jnp.float32,
) -> tuple[Llama, Path, Callable[[Mapping[str, Any]], Params]]:
    """Check a Hugging Face checkpoint from the hub or a local folder, without loading it.

    Returns the model, the local folder of its safetensors files, and a pure function from their
    tensors, by stored name, to the parameters. `param_dtype=None` keeps each tensor's dtype.
    Only the files' headers are read, unless a tied head is stored too and must be compared.
    """
    stored = families.text_config(name_or_folder)
    config = families.read_config(stored)
    weights = hub.Weights(name_or_folder, _PREFIXES)
    found = {
        # PyTorch keeps a linear layer's matrix as [outputs, inputs].
        path: weights.find(_stored_name(config, path), shape[:: -1 if path[-1] == "kernel" else 1])
        for path, shape in _param_shapes(config).items()
    }
    if config.tie_embeddings:
        weights.check_tied("lm_head.weight", "embed_tokens.weight")
    weights.check_all_used(buffers=("rotary_emb.inv_freq",), parts=_VISION if config.gemma else ())

    def make_params(tensors: Mapping[str, Any]) -> Params:
        params = {}
        for path, (name, stored_dtype) in found.items():
            tensor = tensors[name].T if path[-1] == "kernel" else tensors[name]
            params[path] = jnp.asarray(tensor, kept(stored_dtype))
        return traverse_util.unflatten_dict(params)

    def kept(stored_dtype: np.dtype) -> DTypeLike:
        return jax.dtypes.canonicalize_dtype(stored_dtype) if param_dtype is None else param_dtype

    _, embedding_dtype = found["embed", "embedding"]
    model = Llama(dataclasses.replace(config, dtype=dtype, param_dtype=kept(embedding_dtype)))
    return model, stored.folder, make_params


def load_llama(
    name_or_folder: hub.Source,
    *,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike | None = jnp.float32,
) -> tuple[Llama, Params]:
    """Load a Hugging Face checkpoint from the hub or a local folder onto the default device.

    Returns the model and its parameters, cast to `param_dtype` unless that is `None`.
    """
    model, folder, make_params = open_llama(name_or_folder, dtype=dtype, param_dtype=param_dtype)
    return model, make_params(hub.Weights(folder, _PREFIXES))


def _to_host(leaf: Any) -> np.ndarray:
    """`np.asarray`, but of a copy, since a JAX array keeps what was fetched from it."""
    return np.asarray(leaf.copy() if isinstance(leaf, jax.Array) else leaf)


def save_llama(
    params: Params,
    folder: hub.Source,
    like: hub.Source,
    *,
    fetch: Callable[[Any], np.ndarray] = _to_host,
    max_shard_bytes: int = 5 * 10**9,
    write: bool = True,
) -> None:
    """Write parameters in Hugging Face's format, with the config and tokenizer of `like`.

    Args:
        params: The parameters. Before `fetch`, a leaf needs only `shape` and `dtype`.
        folder: Where to write. An earlier model there stays until the new one is whole.
        like: The checkpoint that the model came from.
        fetch: Turns one leaf into a NumPy array.
        max_shard_bytes: The most in one file, and so on the host at once.
        write: With several processes, all call this function, and only one with `True`.
    """
    stored = families.text_config(like)
    config = families.read_config(stored)
    leaves, shapes = traverse_util.flatten_dict(params), _param_shapes(config)
    for path in (*shapes, *leaves):
        _check_shape(path, leaves.get(path), shapes.get(path), like)
    paths = {
        ("" if path[0] == "lm_head" else "model.") + _stored_name(config, path): path
        for path in shapes
    }

    def tensor(name: str) -> np.ndarray:
        path = paths[name]
        array = np.asarray(fetch(leaves[path]))
        _check_shape(path, array, shapes[path], like)
        return array.T if path[-1] == "kernel" else array

    named = {name: leaves[path] for name, path in paths.items()}
    saving.write_checkpoint(
        named, tensor, folder, stored, max_shard_bytes=max_shard_bytes, write=write
    )


def _check_shape(path: tuple[str, ...], leaf: Any, expected: Any, like: hub.Source) -> None:
    if (found := None if leaf is None else tuple(leaf.shape)) != expected:
        raise hub.CheckpointError(
            f"params has {found or 'nothing'} at {'.'.join(path)}, but the model in {like} has "
            f"{expected or 'nothing'}. Pass the checkpoint that the parameters came from as like."
        )


def _param_shapes(config: LlamaConfig) -> dict[tuple[str, ...], tuple[int, ...]]:
    variables = jax.eval_shape(Llama(config).init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    return {path: x.shape for path, x in traverse_util.flatten_dict(variables["params"]).items()}


def _stored_name(config: LlamaConfig, path: tuple[str, ...]) -> str:
    names = _GEMMA_NAMES if config.gemma else _STORED_NAMES
    return ".".join(names.get(part, part) for part in path).replace("layers_", "layers.")
