"""`fuse_dot_product_attention`, with blocks small enough for short sequences to have several."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.rewrites.attention import blockwise
from tests.oracle import assert_same, gradient_step, normal, parallel, traffic
from tests.rewrites.attentions import (
    CAUSAL,
    NEAR_MISSES,
    REAL,
    SPELLINGS,
    K,
    Q,
    V,
    by_hand,
    causal,
    linen_case,
)
from tests.rewrites.rewrites import assert_rewrites, residual_bytes

FLAG = "fuse_dot_product_attention"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "_BLOCK", 4)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.wide(6)
def test_it_fires_and_keeps_values_and_gradients(name):
    assert_rewrites(*SPELLINGS[name](), FLAG, ["attention over"])


def test_bfloat16_and_mixed_precision():
    assert_rewrites(*linen_case(dtype=jnp.bfloat16), FLAG, ["attention"], 2e-2)
    for fn in (by_hand(causal), nn.dot_product_attention):
        assert_rewrites(ap.amp(fn), (Q, K, V), FLAG, ["attention"], 2e-2)
    masked = by_hand(lambda s: s + jnp.where(REAL[1] & CAUSAL, 0, -1e4).astype(s.dtype))
    assert_rewrites(
        masked, [jnp.asarray(x / 2, "bfloat16") for x in (Q, K, V)], FLAG, ["attention"], 2e-2
    )


def test_explicitly_sharded_arrays_are_left_alone():
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        args = jax.device_put((Q, K, V), P("x"))
        built = ap.apply_build_strategy(by_hand(causal), {FLAG: True})
        assert_same(jax.jit(built)(*args), by_hand(causal)(*args))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_it_declines(name):
    assert not ap.apply_build_strategy(NEAR_MISSES[name], {FLAG: True}).report(Q, K, V)


def test_by_default_only_long_sequences_are_fused_and_their_memory_is_linear(monkeypatch):
    monkeypatch.undo()
    built = ap.apply_build_strategy(by_hand(causal))
    short, long, longer = (
        [jax.ShapeDtypeStruct((1, n, 2, 16), "float32")] * 3 for n in (512, 2048, 4096)
    )
    assert not built.report(*short) and "attentions.py" in built.report(*long)[0].source
    assert residual_bytes(built, *longer) < 2.01 * residual_bytes(built, *long)

    def temporaries(fn):
        return (
            jax.jit(jax.grad(lambda *xs: fn(*xs).sum(), (0, 1, 2)))
            .lower(*longer)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporaries(built) < temporaries(by_hand(causal)) / 20


def test_masked_blocks_are_skipped():
    v = V.copy()
    v[:, -1] = np.nan  # A block that was computed would spread this, as 0 * NaN.
    out = ap.apply_build_strategy(by_hand(causal), {FLAG: True})(Q, K, v)
    assert np.isfinite(out[:, :8]).all() and np.isnan(out[:, -1]).all()


def test_second_derivatives_vmap_and_shard_map():
    plain = by_hand(causal)
    built, mesh = ap.apply_build_strategy(plain, {FLAG: True}), ap.make_mesh(dp=2).to_jax()

    def penalty(fn):
        return jax.jit(
            jax.grad(lambda k: (jax.grad(lambda q: jnp.sin(fn(q, k, V)).sum())(Q) ** 2).sum())
        )(K)

    assert_same(penalty(built), penalty(plain))
    assert_same(jax.jit(jax.vmap(built, (0, None, None)))(Q[None], K, V)[0], plain(Q, K, V))
    assert_rewrites(
        jax.shard_map(plain, mesh=mesh, in_specs=P("dp"), out_specs=P("dp")),
        (Q, K, V),
        FLAG,
        ["attention"],
    )


def projected(attention):
    def loss_fn(p, batch):
        q, k, v = (jnp.einsum("btm,mhd->bthd", batch, p[name]) for name in "qkv")
        return (jnp.einsum("bthd,hdm->btm", attention(q, k, v), p["o"]) ** 2).mean()

    params = {name: normal(8, 4, 8, seed=i) / 3 for i, name in enumerate("qkv")}
    return loss_fn, ({**params, "o": normal(4, 8, 8)}, normal(4, 12, 8))


@pytest.mark.parametrize("axes", [{"dp": 2, "tp": 2}, {"cp": 4}], ids=str)
@pytest.mark.wide(2)
def test_fusing_costs_no_gather(axes):
    loss_fn, args = projected(by_hand(causal))
    shardings = {"*.[qkv]": P(None, "tp")} if "tp" in axes else None
    plain, built = (
        parallel(gradient_step(fn), 2, shardings, **axes)
        for fn in (loss_fn, ap.apply_build_strategy(loss_fn, {FLAG: True}))
    )
    assert_same(built(*args), jax.jit(gradient_step(loss_fn))(*args))
    plans = built.plan(*args), plain.plan(*args)
    assert len(plans[0].rewrites) == 1 and not plans[0].fallbacks
    assert set(traffic(plans[0]) - traffic(plans[1])) <= {("all_to_all", "cp")}
    sent = [sum(c.bytes * c.times for c in plan.collectives) for plan in plans]
    assert sent[0] <= sent[1]


@pytest.mark.parametrize("dim", [2, 1], ids=["heads", "queries"])
@pytest.mark.wide(2)
def test_an_uneven_split_costs_no_gather_and_its_padding_reaches_no_gradient(dim):
    mesh = ap.make_mesh(tp=3)

    def loss_fn(p, batch):
        q = ap.shard_tensor(batch * p["q"], mesh, [ap.Shard(dim)])
        scores = jnp.einsum("bthd,bsd->bhts", q, p["k"]) / p["heat"] + p["bias"]
        weights = jax.nn.softmax(jnp.where(jnp.tri(7, dtype=bool), scores, -jnp.inf))
        return (jnp.einsum("bhts,bsd->bthd", weights, p["v"]) ** 2).mean()

    shapes = {"q": (8,), "k": (2, 7, 8), "v": (2, 7, 8), "bias": (7,), "heat": (4, 7, 1)}
    params = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    args = {**params, "heat": 2 + abs(params["heat"])}, normal(2, 7, 4, 8)
    plain, built = (
        ap.parallelize(gradient_step(fn), mesh)
        for fn in (loss_fn, ap.apply_build_strategy(loss_fn, {FLAG: True}))
    )
    assert_same(built(*args), jax.jit(gradient_step(loss_fn))(*args))
    assert len(built.plan(*args).rewrites) == 1
    assert traffic(built.plan(*args)) <= traffic(plain.plan(*args))


def test_a_softmax_may_round_to_its_own_dtype():
    def attend(q, k, v):
        scores = q @ k.mT
        weights = jax.lax.reduce_precision(jnp.exp(scores - scores.max(-1, keepdims=True)), 8, 23)
        return weights / weights.sum(-1, keepdims=True) @ v

    args = [normal(2, 6, 4, seed=i) for i in range(3)]
    built = ap.apply_build_strategy(attend, {"fuse_dot_product_attention": True})
    assert len(built.report(*args)) == 1
    assert_same(jax.jit(built)(*args), jax.jit(attend)(*args))
