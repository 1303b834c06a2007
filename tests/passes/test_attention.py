"""`fuse_dot_product_attention`, with blocks small enough for short sequences to have several."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.passes import blockwise, flash
from tests.oracle import assert_same, gradient_step, normal, parallel, traffic
from tests.passes.rewrites import assert_rewrites, linen, residual_bytes

FLAG = "fuse_dot_product_attention"
Q, K, V = (normal(2, 11, 4, 8, seed=i) for i in range(3))
CAUSAL = np.tri(11, dtype=bool)
REAL = np.arange(11) >= np.array([[0], [6]])  # The second example is padded on the left.


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "_BLOCK", 4)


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


@pytest.mark.parametrize("name", SPELLINGS)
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


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_it_declines(name):
    assert not ap.apply_build_strategy(NEAR_MISSES[name], {FLAG: True}).report(Q, K, V)


def test_by_default_only_long_sequences_are_fused_and_their_memory_is_linear(monkeypatch):
    monkeypatch.undo()
    built = ap.apply_build_strategy(by_hand(causal))
    short, long, longer = (
        [jax.ShapeDtypeStruct((1, n, 2, 16), "float32")] * 3 for n in (512, 2048, 4096)
    )
    assert not built.report(*short) and "test_attention.py" in built.report(*long)[0].source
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
    assert traffic(plans[0]) <= traffic(plans[1])


@pytest.mark.parametrize("dim", [2, 1], ids=["heads", "queries"])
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


@pytest.mark.parametrize(
    ("fn", "args", "calls"),
    [
        (by_hand(causal), (Q, K, V), [True]),
        (by_hand(lambda s: s / 3 + jnp.where(CAUSAL, 0, -1e9)), (Q, K, V), [True]),
        (jax.nn.dot_product_attention, (Q, K[:, :7, :2], V[:, :7, :2]), [False]),
        (by_hand(lambda s: jnp.where(CAUSAL.T, s, -1e9)), (Q, K, V), []),
        (by_hand(lambda s: jnp.where(CAUSAL, s, -5.0)), (Q, K, V), []),
        (by_hand(alibi), (Q, K, V), []),
        (by_hand(causal), (Q[:, :7], K, V), []),
    ],
)
def test_what_is_handed_to_cudnn(fn, args, calls, monkeypatch):
    """XLA's implementation of the same call stands in for cuDNN's."""
    found, original = set(), jax.nn.dot_product_attention

    def noting(*arrays, **options):
        found.add(options["is_causal"])
        return original(*arrays, **options)

    monkeypatch.setattr(flash, "implementation", lambda dtype: "xla")
    monkeypatch.setattr(jax.nn, "dot_product_attention", noting)
    assert_rewrites(fn, args, FLAG, ["attention"])
    assert [*found] == calls


@pytest.mark.skipif(not flash.implementation(jnp.dtype("bfloat16")), reason="needs an NVIDIA GPU")
def test_cudnn_itself():
    args = [jnp.asarray(normal(2, 128, 4, 64, seed=i) / 2, "bfloat16") for i in range(3)]
    built = assert_rewrites(by_hand(causal), args, FLAG, ["attention"], 2e-2)
    assert "cudnn" in jax.jit(built).lower(*args).as_text()
