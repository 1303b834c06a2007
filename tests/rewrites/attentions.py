"""Ways to write attention, and functions that only look like it."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

from tests.oracle import normal
from tests.rewrites.rewrites import linen

Q, K, V = (normal(2, 11, 4, 8, seed=i) for i in range(3))
CAUSAL = np.tri(11, dtype=bool)
REAL = np.arange(11) >= np.array([[0], [6]])  # The second example is padded on the left.


def by_hand(change=lambda s: s, softmax=jax.nn.softmax, after=lambda p: p):
    def attention(q, k, v, *sides):
        scores = change(jnp.einsum("bthd,bshd->bhts", q, k), *sides)
        return jnp.einsum("bhts,bshd->bthd", after(softmax(scores)), v)

    return attention


def causal(scores):
    return jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores / 3, -jnp.inf)


def own_softmax(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1)[..., None]


def nnx_case():
    graph, state = nnx.split(nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x, mask=nnx.make_causal_mask(x[..., 0])), (
        state,
        Q[:, :, 0],
    )


def equinox_case():
    params, static = eqx.partition(
        eqx.nn.MultiheadAttention(2, 8, dropout_p=0.2, key=jax.random.key(0)), eqx.is_array
    )

    def apply(params, x):
        return jax.vmap(
            lambda x: eqx.combine(params, static)(x, x, x, CAUSAL, key=jax.random.key(1))
        )(x)

    return apply, (params, Q[:, :, 0])


def linen_case(**options):
    mask = nn.combine_masks(nn.make_causal_mask(REAL), nn.make_attention_mask(REAL, REAL))
    module = nn.MultiHeadDotProductAttention(2, deterministic=False, **options)
    return linen(module, Q[:, :, 0], mask=mask, rngs={"dropout": jax.random.key(1)})


def alibi(scores):
    distance = jnp.arange(11)[:, None] - jnp.arange(11)
    slopes = 0.5 ** jnp.arange(4.0)[:, None, None]
    return (
        5 * jnp.tanh(scores / 5)
        - slopes * distance
        + jnp.where((distance < 0) | (distance > 2), -1e9, 0)
    )


SPELLINGS = {
    "nnx": nnx_case,
    "linen with rows that are all masked": linen_case,
    "equinox with dropout": equinox_case,
    "linen with dropout": lambda: (
        functools.partial(
            nn.dot_product_attention, dropout_rng=jax.random.key(0), dropout_rate=0.3
        ),
        (Q, K, V),
    ),
    "jax.nn with groups and lengths": lambda: (
        lambda q, k, v, n: jax.nn.dot_product_attention(
            q, k, v, is_causal=True, key_value_seq_lengths=n
        ),
        (Q, K[:, :, :2], V[:, :, :2], np.array([11, 0], np.int32)),
    ),
    "a learned bias": lambda: (nn.dot_product_attention, (Q, K, V, normal(1, 4, 11, 11))),
    "causal": lambda: (by_hand(causal), (Q, K, V)),
    "a window, slopes and a cap": lambda: (by_hand(alibi), (Q, K, V)),
    "a softmax by hand": lambda: (by_hand(softmax=own_softmax), (Q, K, V)),
    "empty rows set to zero": lambda: (
        by_hand(
            lambda s: jnp.where(REAL[1] & CAUSAL, s, -jnp.inf),
            after=lambda p: jnp.where(REAL[1] & CAUSAL, p, 0),
        ),
        (Q, K, V),
    ),
    "a learned scale": lambda: (by_hand(jnp.multiply), (Q, K, V, normal(4, 1, 1))),
    "other lengths and widths": lambda: (by_hand(), (Q[:1, :5], K[:1], V[:1, ..., :3])),
    "one head, transposed": lambda: (
        lambda q, k, v: v.T @ jax.nn.softmax(jnp.where(CAUSAL.T, k @ q.T, -1e30), axis=0),
        (Q[0, :, 0], K[0, :, 0], V[0, :, 0]),
    ),
    "scores that outweigh their mask": lambda: (
        by_hand(lambda s: s - 150.0 * ~CAUSAL),
        (Q * 5, K * 5, V),
    ),
}


@jax.custom_jvp
def _softmax(x):
    return jax.nn.softmax(x)


_softmax.defjvp(lambda x, dx: (_softmax(*x), dx[0]))


def also_returns_weights(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k))
    return jnp.einsum("bhts,bshd->bthd", weights, v), weights


NEAR_MISSES = {
    "weights that are used again": also_returns_weights,
    "a softmax over the queries": by_hand(softmax=functools.partial(jax.nn.softmax, axis=-2)),
    "a custom derivative": by_hand(softmax=_softmax),
    "a stopped gradient": by_hand(lambda s: jax.lax.stop_gradient(s)),
    "a sum that goes back to the wrong axis": by_hand(
        softmax=lambda s: jnp.exp(s) / jnp.exp(s).sum(-1)[:, :, None]
    ),
    "weights that are filled in": by_hand(after=lambda p: jnp.where(CAUSAL, p, 0.5)),
    "a shift on one side only": by_hand(
        softmax=lambda s: jnp.exp(s - s.max(-1, keepdims=True)) / jnp.exp(s).sum(-1, keepdims=True)
    ),
    "squared scores": by_hand(lambda s: s * s),
}
