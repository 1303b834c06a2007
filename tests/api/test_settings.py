"""JAX's settings, and dtypes out of the ordinary: a step does what `jax.jit` does."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autopar as ap
from tests.oracle import assert_same, mlp, mlp_loss, normal, parallel, run_script, training

LAYOUTS = {
    "dp": {"dp": 2},
    "micro-batches": {"fsdp": 2, "micro": 2},
    "jobs": {"pp": 2, "dp": 2, "micro": 2},
    "single program": {"pp": 2, "dp": 2, "micro": 2, "options": {"executor": "single_program"}},
}
WS, X = [normal(8, 8, seed=i) / 3 for i in range(2)], normal(8, 8)
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))


@each_layout
@pytest.mark.filterwarnings("error")
def test_64_bits_for_some_ops(layout):
    def fn(ws, batch):
        h = jnp.tanh(batch @ ws[0])
        with jax.enable_x64(True):
            count = ((h > 0).astype("int64") * 2**30).sum()
            small = (h.astype("float64") * 1e-60).sum(0)
            looped = lax.while_loop(lambda n: n < 2**40, lambda n: 2 * n, count)
            wide = count, (small * 1e60).astype("float32"), looped, (h > 0).astype("int64") << 40
        return jax.grad(lambda w: (h @ w).sum())(ws[1]), wide

    step = parallel(fn, **layout)
    assert_same(step(WS, X), jax.jit(fn)(WS, X))
    assert step.plan(WS, X).program(0).jaxpr.eqns
    ap.check(step, WS, X)


def test_64_bits_for_some_ops_in_an_export(tmp_path):
    def fn(w, batch):
        with jax.enable_x64(True):
            return ((batch @ w > 0).astype("int64") * 2**30).sum().astype("float32")

    ap.export(parallel(fn, dp=2, micro=2), WS[0], X, path=tmp_path / "e", platforms=["cpu"])
    assert_same(ap.load_exported(tmp_path / "e")(WS[0], X), jax.jit(fn)(WS[0], X))


def test_a_plan_is_reused_just_where_jit_reuses_a_trace():
    scale, traces = jax.make_user_context(1.0), []

    def fn(w, batch):
        traces.append(1)
        return (batch @ w).sum() * scale.value

    step, expected = parallel(fn, dp=2), (X @ WS[0]).sum()
    for value in (1.0, 0.0, 2.0, 0.0, 1.0):
        with scale(value):
            assert_same(step(WS[0], X), np.float32(value) * expected)
            step.plan(WS[0], X)
    assert len(traces) == 3


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@each_layout
@pytest.mark.parametrize(
    "mode", [strict, lambda: jax.debug_infs(True), lambda: jax.debug_nans(True)]
)
@pytest.mark.wide(6)
def test_a_healthy_step_runs_in_the_debugging_modes(layout, mode):
    def loss(ws, batch):
        q = jnp.tanh(batch @ ws[0])
        h = jax.nn.softmax(jnp.einsum("btd,bsd->bts", q, q)) @ q @ ws[1]
        return h.sum(), (h.max(), h[:, :3].min(0))

    def fn(ws, batch):
        return jax.grad(loss, has_aux=True)(ws, batch)

    batch, step = normal(8, 4, 8), parallel(fn, **layout)
    build = {"fuse_dot_product_attention": True, "tile": True}
    strategy = {"pipeline": step._core.request.strategy.pipeline, "build": build}
    expected = jax.jit(fn)(WS, batch)
    with mode():
        found = (
            step(WS, batch),
            ap.parallelize(fn, step._core.request.mesh, strategy=strategy)(WS, batch),
        )
    assert_same(found, (expected, expected))


@pytest.mark.parametrize(
    "mode", [strict, lambda: jax.debug_infs(True), lambda: jax.debug_nans(True)]
)
@pytest.mark.wide(4)
def test_an_engine_runs_in_the_debugging_modes(mode, tmp_path):
    def loss_fn(ws, batch):
        q = jax.nn.standardize(jax.nn.gelu(batch @ ws[0] + ws[1][None, :1]) + batch)
        return (jax.nn.softmax(jnp.einsum("btd,bsd->bts", q, q)) @ q @ ws[1]).mean()

    flags = "fuse_dot_product_attention", "fuse_gemm_epilogue", "fuse_elewise_add_act_ops"
    strategy = {"amp": {"dtype": "float16"}, "build": dict.fromkeys(flags, True)}
    strategy["gradient_merge"] = {"k_steps": 2}
    batch, losses = normal(8, 4, 8), []
    for context in (mode(), contextlib.nullcontext()):
        with context:
            engine = ap.Engine(loss_fn, optax.sgd(0.1), ap.make_mesh(pp=2, fsdp=2), strategy)
            folder = tmp_path / str(len(losses))
            state, history = engine.fit(engine.init(WS, batch), [batch] * 2, checkpoint_dir=folder)
            losses.append([*history["loss"], engine.evaluate(state, [batch])["loss"]])
    assert losses[0] == losses[1]


@pytest.mark.parametrize(("mode", "bad"), [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)])
def test_the_debugging_modes_name_a_result_that_is_not_finite(mode, bad):
    step = parallel(lambda w, batch: {"a": w, "b": (batch * w).sum()}, dp=2, micro=2)
    with mode(True), pytest.raises(FloatingPointError, match=rf"\({bad}\) encountered in result.b"):
        step(np.float32(1), np.float32([1, bad, 1, 1]))


@each_layout
def test_weak_types_are_kept(layout):
    def fn(ws, scale, row, batch):
        return scale * 0.5, row * 2, (batch @ ws[0] @ ws[1]) * scale * row

    ws, batch = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (WS, X))
    step, found = parallel(fn, **layout), (1.0, jnp.full(8, 2.0))
    for _ in range(2):
        *found, result = step(ws, *found, batch)
        assert [x.weak_type for x in (*found, result)] == [True, True, False]
        assert result.dtype == jnp.bfloat16


@each_layout
@pytest.mark.parametrize("dtype", ["int2", "int4", "uint4", "uint2", "float4_e2m1fn"])
@pytest.mark.wide(2)
def test_weights_of_2_and_4_bits(layout, dtype):
    def fn(qs, ws, batch):
        def loss(ws):
            h = batch
            for q, w in zip(qs, ws, strict=True):
                h = jnp.tanh(h @ (q.astype("float32") / 9 + w))
            return h.sum(), (h > 0).astype(dtype)

        return qs, jax.grad(loss, has_aux=True)(ws)

    qs = [(abs(normal(8, 8, seed=i)) * 2).astype("int8").astype(jnp.dtype(dtype)) for i in (0, 1)]
    step, expected = parallel(fn, **layout), jax.jit(fn)(qs, WS, X)
    assert_same(step(step(qs, WS, X)[0], WS, X), expected)


def test_2_bit_integers_move_between_devices():
    """In a process of its own, since XLA's collectives can corrupt the heap."""
    script = """
        import jax, jax.numpy as jnp, numpy as np, autopar as ap
        from jax.sharding import PartitionSpec as P

        ap.simulate_devices(4)
        mesh = ap.make_mesh(x=2, tp=2)

        def fn(q):
            specs = P(), P(None, "tp"), P("x")
            shardings = [jax.NamedSharding(mesh.to_jax(), spec) for spec in specs]
            return [jax.lax.with_sharding_constraint(q, s) for s in shardings], q[np.array([7, 0])]

        step = ap.parallelize(fn, mesh, shardings={"q": P("tp")})
        for dtype in jnp.int2, jnp.uint2:
            q = np.random.default_rng(0).integers(0, 4, (8, 8)).astype(dtype)
            moved, rows = step(q)
            kinds = {c.kind for c in step.plan(q).collectives}
            assert {"all_gather", "all_to_all", "permute"} <= kinds, kinds
            for found, expected in [(x, q) for x in moved] + [(rows, q[[7, 0]])]:
                assert found.dtype == dtype and np.array_equal(found, expected)
        print("equal")
    """
    assert "equal" in run_script(script)


def test_4_bit_arguments_of_an_export(tmp_path):
    def fn(q, batch):
        return batch @ q.astype("float32")

    q = np.arange(-8, 8).reshape(8, 2).astype(jnp.int4)
    ap.export(parallel(fn, dp=2), q, X, path=tmp_path / "e", platforms=["cpu"])
    assert_same(ap.load_exported(tmp_path / "e")(q, X), jax.jit(fn)(q, X))


@pytest.mark.parametrize(
    "call",
    [
        lambda: ap.make_mesh(pp=10**6),
        lambda: ap.make_mesh(dp=10**10),
        lambda: ap.make_mesh(dp=np.int32(2**16), tp=np.int32(2**16)),
        lambda: ap.ProcessMesh(range(10**10)),
        lambda: ap.ProcessMesh(range(10**5), ["pp"]),
        lambda: ap.Pipeline(schedule_mode="VPP", vpp_degree=10**9),
        lambda: ap.make_schedule("1F1B", 4, 10**9),
        lambda: ap.make_schedule("ZBVPP", 1024, 1, 1024),
        lambda: ap.Auto(devices=10**10),
        lambda: ap.simulate_devices(10**6),
        lambda: parallel(training(optax.sgd(1)), micro=10**9).plan(
            mlp()[0],
            optax.sgd(1).init(0),
            dict.fromkeys("xy", jax.ShapeDtypeStruct((10**9, 16), "f")),
        ),
    ],
)
def test_absurd_sizes_are_refused_by_a_stated_limit(call):
    with pytest.raises(ap.AutoparError, match=r"but the limit is [\d,]+"):
        call()


def test_evaluation_takes_any_number_of_micro_batches():
    params, batch = mlp()
    strategy = {"pipeline": {"accumulate_steps": 10**9}}
    engine = ap.Engine(mlp_loss, optax.sgd(0.1), ap.make_mesh(dp=1), strategy)
    found = engine.evaluate(engine.init(params), [batch])["loss"]
    assert found == pytest.approx(float(mlp_loss(params, batch)), rel=1e-5)
