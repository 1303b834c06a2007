"""Attention in a step that holds its gradient: one forward op, one backward op, and no scores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.rewrites.attention import blockwise
from autopar.rewrites.attention.kernels import Half
from benchmarks.plain_llama import PlainLlama
from tests.oracle import assert_same, gradient_step, normal, relative_error
from tests.rewrites.attentions import CAUSAL, NEAR_MISSES, SPELLINGS, K, Q, V, by_hand, causal
from tests.rewrites.rewrites import flat, with_gradients

FORCED = {"fuse_dot_product_attention": True, "tile": False}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "_BLOCK", 4)


def halves(step, *args):
    """How many forward and backward ops of attention the plan has."""
    ops = step.plan(*args)._execution.program.walk()
    found = [op.params["box"].fn for op in ops if "box" in op.params]
    wanted = [fn.wanted for fn in found if isinstance(fn, Half)]
    return wanted.count(None), len(wanted) - wanted.count(None)


def on_one_device(fn, **build):
    return ap.parallelize(fn, ap.make_mesh(dp=1), strategy={"build": FORCED | build})


def assert_halves(fn, args, expected, rtol=1e-5):
    whole = with_gradients(fn)
    step = on_one_device(whole)
    found, wanted = step(*args), jax.jit(whole)(*args)
    assert halves(step, *args) == expected
    for ours, theirs in zip(
        (*found[0].values(), found[1]), (*wanted[0].values(), wanted[1]), strict=True
    ):
        assert relative_error(flat(ours), flat(theirs)) <= rtol


def scanned(fn):
    """Two trips, of which the second reads what the first made."""

    def run(*args):
        def trip(carry, factor):
            out = fn(
                jax.tree.map(lambda x: x * (factor + carry).astype(x.dtype), args[0]), *args[1:]
            )
            return jnp.sin(jax.tree.leaves(out)[0]).mean().astype("float32"), out

        return lax.scan(trip, jnp.float32(0), jnp.array([1.0, 0.7]))[1]

    return run


def saving_matmuls(fn):
    return jax.checkpoint(fn, policy=jax.checkpoint_policies.dots_saveable)


WRAPPERS = {
    "plain": lambda fn: fn,
    "checkpoint": jax.checkpoint,
    "scan": scanned,
    "scan of checkpoints": lambda fn: scanned(jax.checkpoint(fn)),
    "checkpoint of a scan": lambda fn: jax.checkpoint(scanned(fn)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.wide(8)
def test_each_spelling_runs_its_forward_half_once(name, wrapper):
    fn, args = SPELLINGS[name]()
    assert_halves(WRAPPERS[wrapper](fn), args, (1, 1))


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (saving_matmuls, (1, 1)),
        (lambda fn: scanned(saving_matmuls(fn)), (1, 1)),
        (lambda fn: scanned(scanned(fn)), (1, 1)),
        (lambda fn: jax.checkpoint(jax.checkpoint(fn)), (1, 1)),
        (lambda fn: jax.checkpoint(scanned(fn)), (1, 1)),
        (lambda fn: scanned(jax.checkpoint(scanned(fn))), (1, 1)),
        (lambda fn: jax.checkpoint(scanned(jax.checkpoint(fn))), (1, 1)),
        (lambda fn: jax.checkpoint(scanned(scanned(fn))), (1, 1)),
        (lambda fn: jax.vmap(lambda *xs: fn(*(x[None] for x in xs))[0]), (1, 1)),
        (lambda fn: lambda q, k, v: fn(fn(q, k, v), k, v), (2, 2)),
        (lambda fn: lambda q, k, v: fn(q, q, q) + k + v, (1, 1)),
        (lambda fn: lambda q, k, v: fn(q, k, v) + lax.stop_gradient(fn(k, q, v)), (2, 1)),
    ],
)
@pytest.mark.wide(6)
def test_other_surroundings(wrap, expected):
    assert_halves(jax.jit(wrap(by_hand(causal))), (Q, K, V), expected)


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_alone_without_the_result(wanted):
    fn = jax.grad(lambda *xs: (jax.nn.dot_product_attention(*xs) * V).sum(), wanted)
    step, args = on_one_device(fn), (Q, K[:, :, :2], V[:, :, :2])
    assert_same(step(*args), jax.jit(fn)(*args))
    assert halves(step, *args) == (1, 1)


@pytest.mark.one_device
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.wide(4)
def test_sixteen_bits(wrapper):
    def attention(q, k, v):
        softmax = lambda s: jax.nn.softmax(causal(s.astype("float32"))).astype(v.dtype)  # noqa: E731
        return by_hand(softmax=softmax)(q, k, v)

    args = [jnp.asarray(x, "bfloat16") for x in (Q, K, V)]
    assert_halves(WRAPPERS[wrapper](attention), args, (1, 1), 2e-2)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("heads", [1, 2, 4])
@pytest.mark.wide(6)
def test_groups_that_are_joined_around_the_softmax(wrapper, heads):
    def attention(q, k, v, slopes):
        grouped = q.reshape(2, 11, heads, -1, 8)
        scores = jnp.einsum("btkgd,bskd->btkgs", grouped, k).reshape(2, 11, 4, 11)
        scores = jnp.where(jnp.tri(11, dtype=bool)[:, None], jnp.tanh(scores) * slopes, -1e30)
        weights = jax.nn.softmax(scores).reshape(2, 11, heads, -1, 11)
        return jnp.einsum("btkgs,bskd->btkgd", weights, v)

    args = Q, K[:, :, :heads], V[:, :, :heads], normal(4, 1)
    assert_halves(WRAPPERS[wrapper](attention), args, (1, 1))


def with_backward(backward, forward=lambda x: x):
    fn = jax.custom_vjp(forward)
    fn.defvjp(lambda x: (forward(x), x), lambda x, g: (backward(x, g),))
    return fn


def clip(scores):
    return jnp.clip(scores, -30, 30)


NOT_PLAIN = {
    **NEAR_MISSES,
    "a scaled gradient": by_hand(with_backward(lambda x, g: g * 1.001)),
    "a gradient that is clipped far out": by_hand(with_backward(lambda x, g: g.clip(-1e3, 1e3))),
    "the weights' gradient clipped": by_hand(after=with_backward(lambda x, g: g.clip(-1e3, 1e3))),
    "a rounded gradient": by_hand(with_backward(lambda x, g: g.astype("bfloat16").astype(g.dtype))),
    "no gradient for large scores": by_hand(with_backward(lambda x, g: jnp.where(x > 1e3, 0, g))),
    "a gradient straight through a clip": by_hand(with_backward(lambda x, g: g, clip)),
    "a gradient straight through a mask": by_hand(
        with_backward(lambda x, g: g, lambda s: jnp.where(CAUSAL, s, -3.0))
    ),
    "a transposed gradient": by_hand(with_backward(lambda x, g: g.swapaxes(-1, -2))),
    "a stopped sum": by_hand(
        softmax=lambda s: (e := jnp.exp(s)) / lax.stop_gradient(e.sum(-1, keepdims=True))
    ),
}


@pytest.mark.parametrize("name", NOT_PLAIN)
@pytest.mark.wide(2)
def test_what_is_not_the_plain_derivative_stays_exact(name):
    # In these two, only the values' gradient reads the scores, and that one is plain.
    is_fused = name in ("a stopped gradient", "a custom derivative")
    assert_halves(NOT_PLAIN[name], (Q, K, V), (1, 1) if is_fused else (0, 0))


@pytest.mark.parametrize("change", [clip, lambda s: lax.clamp(-1.0, s, 2.0), lambda s: -s])
def test_kinks_with_their_own_derivative_are_fused(change):
    assert_halves(by_hand(change), (Q, K, V), (1, 1))


def test_a_side_whose_gradient_is_stopped_on_one_of_its_ways():
    def biased(scores, slope):
        distance = abs(jnp.arange(11.0)[:, None] - jnp.arange(11.0))
        return scores - slope * jnp.log1p(lax.stop_gradient(slope) * distance)

    assert_halves(by_hand(biased), (Q, K, V, abs(normal(4, 1, 1))), (0, 0))


def test_forward_mode_and_second_derivatives_stay_exact():
    def loss(q, k):
        return jnp.sin(by_hand(causal)(q, k, V)).sum()

    for fn in (
        lambda q, k: jax.jvp(loss, (q, k), (k, q)),
        lambda q, k: jax.jvp(jax.grad(loss), (q, k), (k, q)),
        jax.grad(lambda q, k: (jax.grad(loss)(q, k) ** 2).sum(), 1),
    ):
        assert_same(on_one_device(fn)(Q, K), jax.jit(fn)(Q, K))


@pytest.mark.parametrize("wrap", [lambda fn: fn, with_gradients], ids=["alone", "checkpointed"])
def test_a_mask_from_outside_a_scan_without_a_backward_scan_is_no_matrix(wrap):
    def fn(q, k, v):
        mask = jnp.tri(11, dtype=bool)
        return scanned(by_hand(lambda s: jnp.where(mask, s, -1e30)))(q, k, v)

    step = on_one_device(wrap(jax.checkpoint(fn)))
    assert_same(step(Q, K, V), jax.jit(wrap(fn))(Q, K, V))
    values = (v for op in step.plan(Q, K, V)._execution.program.walk() for v in op.outputs)
    assert all(v.shape.count(11) < 2 for v in values)


def layers_loss(params, batch, is_scanned=False):
    def layer(x, p):
        q, k, v = (jnp.einsum("btm,mhd->bthd", x, p[name]) for name in "qkv")
        same = batch["documents"][:, None, :, None] == batch["documents"][:, None, None, :]
        out = by_hand(lambda s: jnp.where(same, causal(s), -1e30))(q, k, v)
        return x + jnp.einsum("bthd,hdm->btm", out, p["o"]), None

    def scan(params, x):
        return lax.scan(layer, x, params)[0]

    if is_scanned:
        run = jax.checkpoint(scan) if is_scanned == "checkpointed" else scan
        return (run(params, batch["x"]) ** 2).mean()
    return (functools.reduce(lambda x, p: layer(x, p)[0], params, batch["x"]) ** 2).mean()


def layers(is_scanned, length=12):
    shapes = {**dict.fromkeys("qkv", (8, 4, 8)), "o": (4, 8, 8)}
    params = [
        {name: normal(*shape, seed=4 * i + j) / 4 for j, (name, shape) in enumerate(shapes.items())}
        for i in range(4)
    ]
    params = jax.tree.map(lambda *xs: np.stack(xs), *params) if is_scanned else params
    documents = (normal(8, length) > 0.8).cumsum(1, dtype="int32")
    step = gradient_step(functools.partial(layers_loss, is_scanned=is_scanned))
    return step, (params, {"x": normal(8, length, 8), "documents": documents})


@pytest.mark.parametrize("is_scanned", [False, True, "checkpointed"], ids=str)
@pytest.mark.parametrize(
    ("axes", "strategy"),
    [
        ({"fsdp": 2, "tp": 2}, {}),
        ({"dp": 2, "cp": 2}, {"recompute": {"level": "layers"}}),
        ({"pp": 2, "dp": 2}, {"pipeline": {"accumulate_steps": 2, "schedule_mode": "ZBH1"}}),
        ({"pp": 2, "tp": 2}, {"pipeline": {"accumulate_steps": 4, "executor": "single_program"}}),
    ],
    ids=str,
)
@pytest.mark.wide(8)
def test_it_combines_with_every_kind_of_parallelism(axes, strategy, is_scanned):
    fn, args = layers(is_scanned)
    shardings = {"*.[qkv]": P(*[None] * (1 + bool(is_scanned)), "tp")} if "tp" in axes else None
    step = ap.parallelize(
        fn, ap.make_mesh(**axes), strategy={"build": FORCED, **strategy}, shardings=shardings
    )
    assert_same(step(*args), jax.jit(fn)(*args))
    plan = step.plan(*args)
    assert not plan.fallbacks
    assert len(plan.rewrites) == (1 if is_scanned else 4)
    assert all("attentions.py" in r.source and "portable" in r.what for r in plan.rewrites)


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
def test_long_sequences_need_no_option_and_hold_no_matrix(is_scanned, monkeypatch):
    monkeypatch.undo()
    fn, args = layers(is_scanned, 2048)
    plan = ap.parallelize(fn, ap.make_mesh(dp=2)).plan(*args)
    values = (v for op in plan._execution.program.walk() for v in op.outputs)
    assert all(v.shape.count(2048) < 2 for v in values)
    assert all(r.bytes_saved > 0.8 * 4 * 4 * 4 * 2048**2 for r in plan.rewrites) and plan.rewrites
    for build in ({"enable": False}, {"fuse_dot_product_attention": False, "tile": False}):
        assert (
            not ap.parallelize(fn, ap.make_mesh(dp=2), strategy={"build": build})
            .plan(*args)
            .rewrites
        )


def test_blocks_before_a_window_are_skipped():
    distance = jnp.arange(11)[:, None] - jnp.arange(11)
    fn = by_hand(lambda s: jnp.where((distance >= 0) & (distance < 3), s, -1e30))
    v = V.copy()
    v[:, 0] = np.nan  # A block that was computed would spread this, as 0 * NaN.
    assert np.isfinite(on_one_device(lambda *xs: jax.vjp(fn, *xs)[1](V)[0])(Q, K, v)[:, 8:]).all()


@pytest.mark.parametrize("build", [None, {}, FORCED], ids=["default", "a section", "forced"])
@pytest.mark.wide(4)
def test_check_compares_with_the_untouched_function(build, monkeypatch):
    monkeypatch.setattr("autopar.rewrites.build._SCORES_WORTH_FUSING", 1)
    fn, args = layers(is_scanned=False)

    def check():
        strategy = None if build is None else {"build": build}
        return ap.check(ap.parallelize(fn, ap.make_mesh(dp=2), strategy=strategy), *args)

    assert max(check().values()) < 1e-5
    matmul = blockwise._matmul
    monkeypatch.setattr(blockwise, "_matmul", lambda *args: 1.01 * matmul(*args))
    jax.clear_caches()
    with pytest.raises(ap.MismatchError):
        check()


@pytest.mark.parametrize("axes", [{"dp": 1}, {"pp": 2, "dp": 2}], ids=str)
@pytest.mark.wide(2)
def test_an_export_holds_no_scores(axes, tmp_path, monkeypatch):
    monkeypatch.undo()
    fn, args = layers(is_scanned=True, length=1024)
    args = args[0], jax.tree.map(lambda x: x[:2], args[1])
    step = ap.parallelize(fn, ap.make_mesh(**axes))
    assert "with the portable kernel in blocks of 256" in str(step.plan(*args))
    calls, original = [], blockwise.backward
    monkeypatch.setattr(blockwise, "backward", lambda *xs: calls.append(1) or original(*xs))
    ap.export(step, *args, path=tmp_path / "step")
    assert calls
    assert_same(ap.load_exported(tmp_path / "step")(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("sections", [{}, {"build": {}}, {"amp": {"dtype": "bfloat16"}}], ids=str)
@pytest.mark.wide(2)
def test_an_engine_fuses_and_tiles_unasked(sections, monkeypatch):
    monkeypatch.undo()
    model = PlainLlama(2, 16, 32, 2, 1, 16384, "float32")
    params, batch = model.arguments(2, 1024)
    strategy = {"pipeline": {"accumulate_steps": 2}, **sections}
    engine = ap.Engine(model.loss, optax.sgd(0.1), ap.make_mesh(pp=2), strategy)
    flags = [rewrite.flag for rewrite in engine.plan(engine.init(params, batch), batch).rewrites]
    assert sorted(flags) == ["fuse_dot_product_attention"] * 2 + ["tile"]


@pytest.mark.parametrize("pad", [(), "t"], ids=["symbolic", "padded"])
@pytest.mark.wide(2)
def test_an_export_with_dynamic_sizes_holds_no_scores_at_its_buckets(pad, tmp_path, recwarn):
    def fn(batch):
        return jax.nn.dot_product_attention(batch, batch, batch, is_causal=True)

    options = {"dynamic": {"batch": "_, t"}, "buckets": {"t": [1024, 2048]}, "pad": pad}
    ap.export(fn, normal(1, 8, 1, 8), path=tmp_path / "fn", **options)
    assert any("name those in pad" in str(w.message) for w in recwarn) == (not pad)
    loaded = ap.load_exported(tmp_path / "fn")
    for length in (2048, 1024, 100):
        batch = normal(1, length, 1, 8)
        assert_same(loaded(batch), jax.jit(fn)(batch))
    program = (tmp_path / "fn" / "script0.0.stablehlo").read_bytes()
    text = jax.export.deserialize(bytearray(program)).mlir_module()
    assert "2048x" in text and "2048x2048" not in text


@pytest.mark.parametrize(
    "build", [{"enable": False}, {"fuse_dot_product_attention": False, "tile": False}], ids=str
)
def test_an_engine_heeds_the_options_that_turn_them_off(build):
    model = PlainLlama(1, 16, 32, 2, 1, 16384, "float32")
    params, batch = model.arguments(2, 1024)
    engine = ap.Engine(model.loss, optax.sgd(0.1), ap.make_mesh(dp=1), {"build": build})
    assert not engine.plan(params, batch).rewrites
