"""Attention and a head as an expert rewrites them for long sequences, with gradients by hand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

# The fastest and leanest on a CPU, of blocks from 128 to 1,024 and 64 to 512 tokens.
BLOCK, TOKENS_ON_A_CPU = 512, 128
TOKENS_ON_A_GPU = 2048
_dot = functools.partial(jnp.einsum, preferred_element_type="float32")


def _block(x: jax.Array, i: Any) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, i * BLOCK, BLOCK, 2)


def _put(x: jax.Array, block: jax.Array, i: Any) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(x, block.astype(x.dtype), i * BLOCK, 2)


def _scores(q: jax.Array, k: jax.Array, i: Any, j: Any) -> jax.Array:
    scores = _dot("bhtd,bhsd->bhts", _block(q, i), _block(k, j)) * q.shape[-1] ** -0.5
    return jnp.where(jnp.tri(BLOCK, dtype=bool) | (j < i), scores, -1e30)


def _forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
    """A running softmax over the blocks of keys up to the diagonal."""

    def rows(i: Any, results: Any) -> Any:
        def add(j: Any, running: Any) -> Any:
            out, largest, total = running
            scores = _scores(q, k, i, j)
            now = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - now), jnp.exp(largest - now)
            mixed = _dot("bhts,bhsd->bhtd", weights.astype(v.dtype), _block(v, j))
            return decay * out + mixed, now, decay * total + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros((*q.shape[:2], BLOCK, 1))
        start = jnp.zeros(_block(q, 0).shape), zeros - 1e30, zeros
        out, largest, total = lax.fori_loop(0, i + 1, add, start)
        return _put(results[0], out / total, i), _put(results[1], largest + jnp.log(total), i)

    empty = jnp.zeros_like(q), jnp.zeros((*q.shape[:3], 1))
    out, log_total = lax.fori_loop(0, q.shape[2] // BLOCK, rows, empty)
    return out, (q, k, v, out, log_total)


def _backward(kept: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
    q, k, v, out, log_total = kept
    mean = (cotangent.astype("float32") * out).sum(-1, keepdims=True)

    def add(i: Any, j: Any, sums: Any) -> Any:
        weights, given = jnp.exp(_scores(q, k, i, j) - _block(log_total, i)), _block(cotangent, i)
        of_weights = _dot("bhtd,bhsd->bhts", given, _block(v, j))
        of_scores = (weights * (of_weights - _block(mean, i)) * q.shape[-1] ** -0.5).astype(q.dtype)
        terms = (
            _dot("bhts,bhsd->bhtd", of_scores, _block(k, j)),
            _dot("bhts,bhtd->bhsd", of_scores, _block(q, i)),
            _dot("bhts,bhtd->bhsd", weights.astype(v.dtype), given),
        )
        found = zip(sums, terms, (i, j, j), strict=True)
        return [_put(x, _block(x, at) + term, at) for x, term, at in found]

    def rows(i: Any, sums: Any) -> Any:
        return lax.fori_loop(0, i + 1, functools.partial(add, i), sums)

    sums = lax.fori_loop(0, q.shape[2] // BLOCK, rows, [jnp.zeros(q.shape)] * 3)
    return tuple(x.astype(q.dtype) for x in sums)


_flash = jax.custom_vjp(lambda q, k, v: _forward(q, k, v)[0])
_flash.defvjp(_forward, _backward)


def flash_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    heads_first = (x.repeat(q.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v))
    return _flash(*heads_first).swapaxes(1, 2)


def cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def _loss_and_gradients(x: jax.Array, weight: jax.Array, targets: jax.Array) -> Any:
    narrow = weight.astype(x.dtype)

    def loss(x: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
        logits = (x @ weight).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum() / targets.size

    def add(sums: Any, chunk: Any) -> Any:
        value, (of_x, of_weight) = jax.value_and_grad(loss, (0, 1))(chunk[0], narrow, chunk[1])
        return (sums[0] + value, sums[1] + of_weight), of_x

    tokens = TOKENS_ON_A_CPU if jax.default_backend() == "cpu" else TOKENS_ON_A_GPU
    chunks = x.reshape(-1, tokens, x.shape[-1]), targets.reshape(-1, tokens)
    (value, of_weight), of_x = lax.scan(add, (0.0, jnp.zeros_like(weight)), chunks)
    return value, (of_x.reshape(x.shape), of_weight)


chunked_head = jax.custom_vjp(lambda *args: _loss_and_gradients(*args)[0])
"""The loss and its gradients come from one pass over chunks of the tokens."""
chunked_head.defvjp(
    _loss_and_gradients, lambda kept, scale: (*((scale * x).astype(x.dtype) for x in kept), None)
)
