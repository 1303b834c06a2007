"""With no option, long attention keeps its gradients in a quarter of `jax.jit`'s memory."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import autopar as ap
from tests.oracle import assert_same, gradient_step, normal
from tests.rewrites.attentions import by_hand, causal, own_softmax

LENGTH = 2048


def distance():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


def documents(q, k, v, ids):
    same = ids[:, None, :, None] == ids[:, None, None, :]
    return by_hand(lambda s: jnp.where(same & (distance() >= 0), s, -1e30))(q, k, v)


def scanned(attention):
    def run(q, k, v):
        return lax.scan(lambda q, _: (q + attention(q, k, v), None), q, length=2)[0]

    return run


def equinox(q, k, v):
    mask, by_head = distance() >= 0, functools.partial(jax.vmap, in_axes=1, out_axes=1)
    return jax.vmap(by_head(lambda *xs: eqx.nn._attention.dot_product_attention(*xs, mask)))(
        q, k, v
    )


def sigmoid(scores):
    return jax.nn.sigmoid(causal(scores)) / 50


SPELLINGS = {
    "causal": by_hand(causal),
    "a softmax by hand": by_hand(softmax=own_softmax),
    "a window and a cap": by_hand(
        lambda s: jnp.where(abs(distance()) < 99, 5 * jnp.tanh(s / 5), -1e9)
    ),
    "slopes": by_hand(lambda s: causal(s) - 0.5 ** jnp.arange(4.0)[:, None, None] * distance()),
    "documents": documents,
    "lengths and groups": lambda q, k, v, ids: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], key_value_seq_lengths=(ids < 3).sum(1)
    ),
    "linen with padding": lambda q, k, v, ids: nn.dot_product_attention(
        q,
        k,
        v,
        mask=nn.combine_masks(nn.make_causal_mask(ids), nn.make_attention_mask(ids < 3, ids < 3)),
    ),
    "nnx with dropout": functools.partial(
        nnx.dot_product_attention,
        dropout_rng=jax.random.key(0),
        dropout_rate=0.1,
        broadcast_dropout=False,
    ),
    "equinox": equinox,
    "a checkpoint": jax.checkpoint(by_hand(causal)),
    "a scan": scanned(by_hand(causal)),
    "a scan of checkpoints": scanned(jax.checkpoint(by_hand(causal))),
    "tiled: softmax with where": by_hand(
        softmax=lambda s: jax.nn.softmax(s, where=distance() >= 0)
    ),
    "tiled: sigmoid": by_hand(softmax=sigmoid),
    "tiled: sigmoid in a scan": scanned(by_hand(softmax=sigmoid)),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.wide(8)
def test_gradients_match_in_a_quarter_of_the_memory(name):
    def loss_fn(params, batch):
        arrays = [jnp.einsum("btm,mhd->bthd", batch["x"], params[name]) for name in "qkv"]
        has_ids = name in ("documents", "lengths and groups", "linen with padding")
        return jnp.sin(SPELLINGS[name](*arrays, *[batch["ids"]] * has_ids)).mean()

    params = {name: normal(8, 4, 8, seed=i) / 4 for i, name in enumerate("qkv")}
    batch = {"x": normal(1, LENGTH, 8), "ids": jnp.arange(LENGTH)[None] // 500}
    fn = gradient_step(loss_fn)
    step, plain = ap.parallelize(fn, ap.make_mesh(dp=1)), jax.jit(fn).lower(params, batch).compile()
    assert_same(step(params, batch), plain(params, batch), 1e-4)
    ours, theirs = (
        executable.memory_analysis().temp_size_in_bytes
        for executable in (*step.compile(params, batch).values(), plain)
    )
    assert ours <= theirs / 4
    flags = {rewrite.flag for rewrite in step.plan(params, batch).rewrites}
    assert flags == {"tile" if name.startswith("tiled") else "fuse_dot_product_attention"}
