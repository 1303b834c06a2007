"""All the passes together, and the ways in which a build strategy is given."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autopar as ap
from models.gpt2 import GPT2, GPT2Config
from tests import zoo
from tests.api.test_zoo import COUPLED, SHARDINGS
from tests.oracle import (
    assert_same,
    gradient_step,
    mlp,
    mlp_loss,
    relative_error,
    run_script,
    sgd_step,
)
from tests.rewrites.rewrites import flat

ALL = {name: True for name in ap.BuildStrategy.__dataclass_fields__ if "fus" in name}
QUICK = {
    ("nnx_gpt", "3d"),
    ("linen_scan_remat", "jit"),
    ("resnet_batchnorm", "fsdp"),
    ("custom_vjp", "3d"),
    ("control_flow", "jit"),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=() if (name, layout) in QUICK else pytest.mark.slow)
        for name in zoo.CASES
        for layout in ("jit", "3d", "fsdp")
    ],
)
@pytest.mark.wide(6)
def test_the_zoo_keeps_its_gradients(name, layout):
    case = zoo.CASES[name]()
    plain, args = gradient_step(case.loss_fn, case.has_aux), (case.params, case.batch)
    expected = jax.jit(plain)(*args)
    built = ap.apply_build_strategy(case.loss_fn, ALL)
    fn = gradient_step(built, case.has_aux)
    if layout == "jit":
        assert ap.apply_build_strategy(built, ALL).report(*args) == built.report(*args) != []
        found = jax.jit(fn)(*args)
    else:
        pipeline = {"accumulate_steps": 1 if name in COUPLED else 2}
        mesh, shardings = ap.make_mesh(pp=2, dp=2, tp=2), SHARDINGS[name]
        if layout == "fsdp":
            mesh, shardings, pipeline["executor"] = (
                ap.make_mesh(pp=2, fsdp=2),
                None,
                "single_program",
            )
        strategy = {"pipeline": pipeline, "build": {"fuse_all_optimizer_ops": True}}
        steps = [
            ap.parallelize(f, mesh, strategy=strategy, shardings=shardings) for f in (fn, plain)
        ]
        found, plans = steps[0](*args), [step.plan(*args) for step in steps]
        gathered = [
            sum(
                c.bytes * c.times
                for c in p.collectives
                if c.axes == ("tp",) and c.kind != "all_reduce"
            )
            for p in plans
        ]
        assert not plans[0].fallbacks and gathered[0] <= gathered[1]
    if name == "bf16_compute":
        assert relative_error(flat(found[1]), flat(expected[1])) <= 2e-2
    else:
        assert_same(found, expected)


def test_a_model_pass_on_a_finished_step_shows_how_to_wrap_the_loss():
    message = r"oracle.py:\d+: .*apply_build_strategy\(loss_fn, ap.BuildStrategy\(fuse_resunit=True"
    step = ap.parallelize(sgd_step, ap.make_mesh(dp=2), strategy={"build": {"fuse_resunit": True}})
    for fn in (step, ap.apply_build_strategy(sgd_step, {"fuse_resunit": True})):
        with pytest.raises(ap.StrategyError, match=message):
            fn(*mlp())


def gpt2():
    config = GPT2Config(vocab_size=32, max_length=8, width=16, depth=2, heads=2, dropout=0.1)
    return GPT2(config, rngs=nnx.Rngs(0))


TOKENS = np.random.default_rng(0).integers(32, size=(8, 8), dtype=np.int32)


def test_a_forward_only_function_of_an_nnx_module():
    def forward(model, batch):
        return model(batch)

    strategy = {
        "build": ALL | {"sync_batch_norm": True},
        "pipeline": {"accumulate_steps": 2, "cuts": ["blocks_1"]},
    }
    step, ours, theirs = (
        ap.parallelize(forward, ap.make_mesh(pp=2, dp=2), strategy=strategy),
        gpt2(),
        gpt2(),
    )
    for _ in range(2):
        assert_same(step(ours, TOKENS), nnx.jit(forward)(theirs, TOKENS))
    found = [r for r in step.plan(ours, TOKENS).rewrites if "attention" in r.flag]
    assert len(found) == 2 and found[0].source.startswith("models/gpt2.py:")


def test_check_compares_with_the_function_before_its_fusions(monkeypatch):
    step = ap.parallelize(
        lambda b, batch: jax.nn.relu(batch + b),
        ap.make_mesh(dp=2),
        strategy={"build": {"fuse_elewise_add_act_ops": True}},
    )
    ap.check(step, np.ones(4), np.ones((2, 4)))
    monkeypatch.setitem(ap.ops.fused.ACTIVATIONS, "relu", jnp.tanh)
    with pytest.raises(ap.MismatchError):
        ap.check(step, np.ones(3), np.ones((2, 3)))


def test_engine():
    def loss_fn(model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch), batch).mean()

    results = []
    for build in (None, ALL):
        engine = ap.Engine(loss_fn, optax.sgd(0.1), ap.make_mesh(dp=2), {"build": build})
        state, _ = engine.step(engine.init(gpt2(), TOKENS), TOKENS)
        results.append(flat((state.params, engine.evaluate(state, [TOKENS]))))
    assert relative_error(*results) < 1e-6
    assert {"fuse_dot_product_attention", "fuse_all_optimizer_ops"} <= {
        r.flag for r in engine.plan(state, TOKENS).rewrites
    }


def test_effects_and_symbolic_sizes_survive():
    seen = []

    def noisy(x, y):
        jax.debug.callback(lambda: seen.append(1))
        return nnx.gelu(x + y)

    ap.apply_build_strategy(noisy, ALL)(jnp.ones(2), jnp.ones(2))
    (model := gpt2()).eval()
    built = ap.apply_build_strategy(lambda tokens: model(tokens), ALL)
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.int32)
    assert_same(jax.export.export(jax.jit(built))(like).call(TOKENS), model(TOKENS))
    assert seen == [1]


def test_a_second_run_compiles_nothing(tmp_path):
    source = f"""
        import collections, jax, autopar as ap
        ap.simulate_devices(4)
        from tests.oracle import mlp, sgd_step
        jax.numpy.ones(2) + 1
        events = collections.Counter()
        jax.monitoring.register_event_listener(lambda name, **_: events.update([name]))
        build = dict(cache_runtime_context="{tmp_path}/cache")
        strategy = dict(pipeline=dict(accumulate_steps=2), build=build)
        step = ap.parallelize(sgd_step, ap.make_mesh(pp=2, dp=2), strategy=strategy)
        loss = float(step(*mlp())[1])
        print(*(events["/jax/compilation_cache/cache_" + e] for e in ("hits", "misses")), loss)
    """
    first, second = (run_script(source).split() for _ in range(2))
    assert first[0] == "0" and int(first[1]) >= 4 and second == [first[1], "0", first[2]]


def test_bad_strategies():
    for options, message in [
        ({"fuse_attention": True}, "Did you mean 'fuse_dot_product_attention'"),
        ({"fuse_resunit": "yes"}, "fuse_resunit must be True or False"),
        ({"cache_runtime_context": __file__}, "Name another folder"),
    ]:
        with pytest.raises(ap.StrategyError, match=message):
            ap.apply_build_strategy(mlp_loss, options)


def test_a_linear_solve_is_not_taken_for_a_gradient():
    def fn(a, b):
        return jax.nn.relu(jnp.linalg.solve(a, b) @ a + b[0])

    built = ap.apply_build_strategy(fn, ap.BuildStrategy(fuse_gemm_epilogue=True))
    assert len(built.report(jnp.eye(3), jnp.ones((3, 3)))) == 1
