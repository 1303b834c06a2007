"""`Engine`'s steps, against loops written by hand for one device."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import autopar as ap
from tests.oracle import (
    assert_same,
    bytes_on,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    relative_error,
    training,
)

TX = optax.sgd(0.1, momentum=0.9)
TWO = {"pipeline": {"accumulate_steps": 2}}
LAYOUTS = {
    "3d": (ap.make_mesh(pp=2, dp=2, tp=2), TWO),
    "fsdp": (ap.make_mesh(fsdp=4), {"pipeline": {"micro_batch_size": 2}}),
    "single program": (
        ap.make_mesh(pp=2, dp=2),
        {"pipeline": {"accumulate_steps": 4, "executor": "single_program"}},
    ),
    "vpp": (
        ap.make_mesh(pp=2),
        {"pipeline": {"schedule_mode": ap.make_schedule("VPP", 2, 4, 2)}, "recompute": {}},
    ),
    "planner": (None, None),
}


def batches(*sizes):
    return [
        {"x": normal(n, 16, seed=i), "y": normal(n, 16, seed=50 + i)} for i, n in enumerate(sizes)
    ]


def joined(data):
    return jax.tree.map(lambda *xs: np.concatenate(xs), *data)


def by_hand(params, data, tx=TX):
    opt_state, losses, step = tx.init(params), [], jax.jit(training(tx))
    for batch in data:
        params, opt_state, loss = step(params, opt_state, batch)
        losses.append(loss)
    return params, losses


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.wide(6)
def test_training_evaluation_and_prediction_with_short_batches(layout, monkeypatch):
    params, data = mlp()[0], batches(16, 5, 16)
    engine = ap.Engine(mlp_loss, TX, *LAYOUTS[layout])
    state, history = engine.fit(engine.init(params, data[0]), data)
    expected, losses = by_hand(params, data)
    assert_same(state.model, expected)
    np.testing.assert_allclose(history["loss"], losses, rtol=1e-5)
    assert history["step"] == [1, 2, 3] and state.step == 3

    place, moved = ap.Step.place, []

    def watched(step, weights, *rest):
        placed = place(step, weights, *rest)
        moved.extend(jax.tree.leaves(jax.tree.map(lambda a, b: a is not b, weights, placed[0])))
        return placed

    monkeypatch.setattr(ap.Step, "place", watched)
    data = batches(16, 12, 1)
    loss = engine.evaluate(state, data)["loss"]
    assert loss == pytest.approx(float(mlp_loss(expected, joined(data))), rel=1e-5)
    found = engine.predict(state, iter(data[:1] + batches(7)), lambda w, b: mlp_apply(w, b["x"]))
    assert_same(found, mlp_apply(expected, joined(data[:1] + batches(7))["x"]))
    assert moved and not any(moved)


def test_state_is_born_sharded_and_the_model_is_spared():
    params, batch = jax.tree.map(jnp.asarray, mlp())
    engine = ap.Engine(mlp_loss, optax.adam(0.1), ap.make_mesh(pp=2, fsdp=4))
    whole = 3 * sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    for model in (
        params,
        lambda: params,
        lambda key: jax.tree.map(lambda w: jax.random.normal(key, w.shape), params),
    ):
        state = engine.init(model, batch)
        assert bytes_on(7, (state.params, state.opt_state)) <= whole / 8 + 4
        engine.step(state, batch)
        assert state.params[0]["w"].is_deleted() and not params[0]["w"].is_deleted()
    state = engine.init(lambda source: jax.tree.map(jnp.negative, source), batch, source=params)
    assert_same(state.params[1]["w"], -params[1]["w"], 0)


def test_a_state_from_a_file_without_a_batch(tmp_path):
    save_file({"w": np.eye(2, dtype=np.float32)}, tmp_path / "w.safetensors")
    engine = ap.Engine(lambda p, batch: (batch @ p).sum(), optax.sgd(0.1), ap.make_mesh(dp=2))
    state = engine.init(
        lambda x: 2 * x["w"], source=ap.open_safetensors(tmp_path / "w.safetensors")
    )
    np.testing.assert_array_equal(state.params, 2 * np.eye(2))


def test_a_state_without_a_batch_and_without_donation():
    (params, batch), mesh = mlp(), ap.make_mesh(pp=2, tp=2)
    engine = ap.Engine(
        mlp_loss,
        TX,
        mesh,
        shardings={"params.*.w": P(None, "tp"), "opt_state.*.b": P()},
        donate=False,
    )
    state = engine.init(params)
    assert engine.evaluate(state, [batch])["loss"] == pytest.approx(float(mlp_loss(params, batch)))
    first, second = (engine.step(state, batch)[0] for _ in range(2))
    assert_same(first.params, second.params, 0)
    assert first.params[0]["w"].addressable_shards[0].data.shape == (16, 8)


def test_aux_keys_and_weighted_evaluation():
    def loss_fn(params, batch, key, train):
        mask, errors = batch["y"] > 0, (mlp_apply(params, batch["x"]) - batch["y"]) ** 2
        aux = {"count": mask.sum(), "rows": errors.sum(1), "of": {"noise": jax.random.uniform(key)}}
        return (errors * mask).sum() / mask.sum(), aux | {"train": jnp.float32(train)}

    params, data = mlp()[0], batches(8, 8, 3)
    engines = [ap.Engine(loss_fn, TX, *layout) for layout in (LAYOUTS["3d"], [ap.make_mesh(dp=1)])]
    runs = [
        e.fit(e.init(params, data[0], seed=s), data[:2])
        for e, s in zip(engines + engines[:1], (0, 0, 1), strict=True)
    ]
    noises = [history["of.noise"] for _, history in runs]
    assert noises[0] == noises[1] != noises[2] and len({*noises[0]}) == 2
    (state, history), engine = runs[0], engines[0]
    assert history["train"] == [1, 1] and "rows" not in history

    data[1]["y"][:] = -1  # This batch's loss is 0 / 0.
    loss, aux = loss_fn(ap.gather(state.model), joined(data), jax.random.key(0), False)
    found = engine.evaluate(state, data, weight="count")
    assert found["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert found["count"] == aux["count"] and found["train"] == 0
    assert engine.step(state, data[0])[1]["rows"].shape == (8,)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = (nnx.Linear(16, 16, use_bias=False, rngs=rngs) for _ in range(2))
        self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        self.input = nnx.Intermediate(x.mean())
        return self.last(self.dropout(jax.nn.gelu(self.norm(self.first(x)))))


def module_loss(model, batch):
    return ((model(batch["x"]) - batch["y"]) ** 2).mean()


@pytest.mark.parametrize("trainable", [None, nnx.PathContains("last")])
@pytest.mark.wide(2)
def test_nnx_dropout_and_batch_statistics(trainable):
    data, model, wrt = batches(8, 8, 8), Net(nnx.Rngs(0)), trainable or nnx.Param
    engine = ap.Engine(module_loss, TX, ap.make_mesh(pp=2, dp=2), trainable=trainable)
    state = engine.init(model if trainable else lambda: Net(nnx.Rngs(0)), data[0])
    state, _ = engine.fit(state, data)

    optimizer = nnx.Optimizer(model, TX, wrt=wrt)
    for batch in data:
        optimizer.update(model, nnx.grad(module_loss, argnums=nnx.DiffState(0, wrt))(model, batch))
    del model.input
    assert_same(nnx.state(state.model), nnx.state(model))
    model.eval()
    loss = float(module_loss(model, joined(batches(8, 3))))
    assert engine.evaluate(state, batches(8, 3))["loss"] == pytest.approx(loss, rel=1e-5)
    assert not state.model.dropout.deterministic


def test_a_dict_of_nnx_modules_with_transforms_and_a_weight_that_changes_itself():
    def loss_fn(nets, batch):
        nets["b"].last.kernel[...] *= 0.9
        return module_loss(lambda x: nets["b"](nnx.remat(Net.__call__)(nets["a"], x)), batch)

    nets, data = {"a": Net(nnx.Rngs(0)), "b": Net(nnx.Rngs(1))}, batches(8, 8)
    engine = ap.Engine(loss_fn, optax.sgd(0.1), ap.make_mesh(pp=2, dp=2))
    state, _ = engine.fit(engine.init(nets, data[0]), data)
    for batch in data:
        grads = nnx.grad(loss_fn)(nets, batch)
        for name, net in nets.items():
            nnx.update(
                net, jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(net, nnx.Param), grads[name])
            )
    del nets["a"].input, nets["b"].input
    assert_same(nnx.state(state.model), nnx.state(nets))
    assert np.isfinite(engine.evaluate(state, data)["loss"])


def test_an_overflow_spares_the_statistics_and_16_bit_weights_are_widened():
    model, (batch,) = Net(nnx.Rngs(0)), batches(8)
    model.last.kernel = nnx.Param(model.last.kernel[...].astype("bfloat16"))
    engine = ap.Engine(module_loss, TX, ap.make_mesh(dp=2), {"amp": {"dtype": "float16"}})
    state, metrics = engine.step(engine.init(model, batch), batch | {"x": batch["x"] * 1e6})
    assert metrics["skipped"] == 1 and state.model.last.kernel.dtype == np.float32
    assert_same(*(nnx.state(m, nnx.BatchStat) for m in (state.model, model)), 0)


def test_a_nan_does_not_outlive_its_merge():
    data, tx = batches(4, 4, 4, 4), optax.apply_if_finite(optax.sgd(0.1), 5)
    data[0]["x"][0, 0] = np.nan
    engine = ap.Engine(mlp_loss, tx, ap.make_mesh(dp=2), {"gradient_merge": {"k_steps": 2}})
    with pytest.warns(RuntimeWarning, match="at step 1"):
        state, _ = engine.fit(engine.init(mlp()[0]), data, stop_on_nonfinite=False)
    assert_same(state.params, by_hand(mlp()[0], [joined(data[2:])], tx)[0])


@pytest.mark.parametrize(
    "batch", [{"class_weight": normal(3), "x": normal(4, 3)}, {"x": [1.0, 2.0]}]
)
def test_examples_that_cannot_be_counted(batch):
    engine = ap.Engine(lambda w, batch: (w * jnp.asarray(batch["x"])).sum(), TX, ap.make_mesh(dp=1))
    with pytest.raises(ap.BatchError, match=r"cannot be counted: batch.*has shape"):
        engine.evaluate(engine.init(normal(1)), [batch])


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(nn.Dense(16, use_bias=False)(x))
        return nn.Dense(16)(nn.Dropout(0.3, deterministic=not train)(nn.gelu(x)))


def test_linen_variables():
    def loss_fn(variables, batch, key, train):
        y, updates = LinenNet().apply(
            variables, batch["x"], train, rngs=key, mutable=["batch_stats"]
        )
        return ((y - batch["y"]) ** 2).mean(), {"size": abs(y).mean(), **updates}

    data, engine = batches(8, 8), ap.Engine(loss_fn, optax.sgd(0.1), ap.make_mesh(pp=2, fsdp=2))
    state = engine.init(lambda key: LinenNet().init(key, data[0]["x"], False), data[0])
    variables = ap.gather(state.model)
    for i, batch in enumerate(data):
        key = jax.random.fold_in(state.key, i)
        grads, aux = jax.grad(loss_fn, has_aux=True)(variables, batch, key, True)
        variables = jax.tree.map(lambda w, g: w - 0.1 * g, variables, grads)
        variables["batch_stats"] = aux["batch_stats"]
        state, metrics = engine.step(state, batch)
    assert_same(state.model, variables)
    assert sorted(metrics) == sorted(engine.evaluate(state, data)) == ["loss", "size"]


def test_an_equinox_model(tmp_path):
    model, data = eqx.nn.MLP(16, 16, 16, 2, key=jax.random.key(0)), batches(8)
    engine = ap.Engine(lambda m, b: module_loss(jax.vmap(m), b), TX, ap.make_mesh(pp=2), TWO)
    engine.save(tmp_path / "c", engine.step(engine.init(model, data[0]), data[0])[0])
    grads = eqx.filter_grad(lambda m: module_loss(jax.vmap(m), data[0]))(model)
    expected = eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))
    found = engine.load(tmp_path / "c", engine.init(model)).model
    assert_same(found(data[0]["x"][0]), expected(data[0]["x"][0]))


@pytest.mark.parametrize("avg", [True, False])
def test_merged_gradients_are_sharded_and_saved(avg, tmp_path):
    params, data = mlp()[0], batches(*[8] * 6)
    strategy = {"gradient_merge": {"k_steps": 3, "avg": avg}, **TWO}
    engine = ap.Engine(mlp_loss, TX, ap.make_mesh(pp=2, fsdp=2, tp=2), strategy)
    state, _ = engine.fit(engine.init(params, data[0]), data[:2])
    assert_same(state.params, params, 0)
    pairs = zip(*map(jax.tree.leaves, (state.params, state.opt_state.acc_grads)), strict=True)
    assert all(w.sharding == g.sharding and np.any(g) for w, g in pairs)
    engine.save(tmp_path / "c", state)

    engine = ap.Engine(mlp_loss, TX, ap.make_mesh(dp=2), strategy)
    state, _ = engine.fit(engine.load(tmp_path / "c", engine.init(params, data[0])), data[2:])
    tx = TX if avg else optax.chain(optax.scale(3), TX)
    assert_same(state.params, by_hand(params, [joined(data[:3]), joined(data[3:])], tx)[0])


def test_float16_skips_until_the_scale_fits_and_merges_no_overflow():
    amp = ap.Amp(
        dtype="float16", init_loss_scaling=2**30, decr_ratio=2**-20, decr_every_n_nan_or_inf=1
    )
    strategy = {"amp": amp, "gradient_merge": {"k_steps": 2}, **TWO}
    params, data = mlp()[0], batches(8, 8, 8)
    engine = ap.Engine(mlp_loss, TX, ap.make_mesh(pp=2, dp=2), strategy)
    state, history = engine.fit(engine.init(params, data[0]), data)
    assert history["skipped"] == [1, 0, 0] and history["loss_scale"] == [2**30, 2**10, 2**10]
    expected = by_hand(params, [joined(data[1:])])[0]
    for found, after, before in zip(
        *map(jax.tree.leaves, (state.params, expected, params)), strict=True
    ):
        assert 0 < relative_error(found - before, after - before) < 5e-3


def test_recomputation_saves_compiled_memory_and_changes_no_gradient():
    (params, batch), found = mlp(depth=16, width=32, batch=2048), []
    for strategy in (None, {"recompute": {}}):
        engine = ap.Engine(mlp_loss, TX, ap.make_mesh(dp=2), strategy)
        state = engine.init(params, batch)
        compiled = engine.compile(state, batch).values()
        held = max(job.memory_analysis().temp_size_in_bytes for job in compiled)
        found.append((held, engine.step(state, batch)[0].opt_state))
    assert found[1][0] < 0.7 * found[0][0]
    assert_same(found[1][1], found[0][1])


def test_mixed_precision_saves_compiled_memory():
    (params, batch), found = mlp(depth=16, width=32, batch=2048), []
    for on in (False, True):
        engine = ap.Engine(mlp_loss, TX, ap.make_mesh(pp=2), {"amp": {"enable": on}, **TWO})
        state = engine.init(params, batch)
        compiled = engine.compile(state, batch).values()
        kept = max(job.memory_analysis().output_size_in_bytes for job in compiled)
        found.append((kept, engine.step(state, batch)[0].opt_state))
    assert found[1][0] < 0.7 * found[0][0]
    assert_same(found[1][1], found[0][1], 2e-2)


def test_cost_needs_no_devices():
    def make():
        return [{"w": jnp.ones((8192, 8192)), "b": jnp.ones(8192)} for _ in range(8)]

    batch = dict.fromkeys("xy", jax.ShapeDtypeStruct((2**18, 8192), np.float32))
    strategies = [{"auto": {"hardware": "h100"}, "amp": {"enable": on}} for on in (False, True)]
    plain, mixed = (
        ap.Engine(mlp_loss, TX, ap.make_mesh(dp=64), s).cost(make, batch) for s in strategies
    )
    assert 0 < mixed.seconds < plain.seconds and plain.peak_bytes > 2 * 8 * 4 * 8192**2


def one_step(loss_fn, model, **options):
    engine, (batch,) = ap.Engine(loss_fn, TX, ap.make_mesh(dp=2), **options), batches(4)
    return engine.step(engine.init(model, batch), batch)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ap.Engine(lambda w, x, rng: 0, TX), r"takes \(w, x, rng\).*`key`"),
        (lambda: ap.Engine(mlp_loss, optax.adam), "optimizer must be optax's"),
        (lambda: ap.Engine(mlp_loss, TX).step(mlp()[0], {}), "state that engine.init gives"),
        (lambda: one_step(lambda w, b: b["x"] @ w, normal(16)), r"its loss is float32\[4\]"),
        (lambda: one_step(mlp_loss, {"n": np.arange(3)}), "has no weights to train"),
        (lambda: one_step(mlp_loss, {"params": mlp()[0]}, trainable="parms"), "Did you mean"),
        (
            lambda: one_step(
                lambda m, b: (mlp_loss(m["params"], b), [{"batch_stats": m["batch_stats"]}]),
                {"params": mlp()[0], "batch_stats": normal(16)},
            ),
            r"'batch_stats' inside aux\[0\]",
        ),
        (
            lambda: one_step(
                lambda m, b: mlp_loss(m["params"] + m["head"], b),
                {"params": mlp()[0], "head": mlp()[0]},
            ),
            r"pass trainable=\['params', 'head'\]",
        ),
        (
            lambda: one_step(
                lambda m, b: (mlp_loss(m["params"], b), {"mean": b["x"]}),
                {"params": mlp()[0], "mean": normal(16)},
            ),
            r"mean has the shape \(4, 16\), but in the model it has \(16,\)",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ap.AutoparError, match=message):
        call()
