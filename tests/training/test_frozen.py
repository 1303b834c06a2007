"""A run stores its frozen weights once, and every checkpoint still restores whole."""

import os
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import autopar as ap
from tests.oracle import assert_same, mlp, mlp_loss, normal, total_flops

WIDTH = 512
DATA = [normal(4, WIDTH, seed=i) for i in range(9)]
BASE_BYTES = 2 * WIDTH * WIDTH * 4


def model(width=WIDTH):
    base = [normal(width, width, seed=i) / width for i in range(2)]
    return {"base": base, "lora": [np.zeros(width, "f")] * 2}


def loss_fn(model, x):
    for w, shift in zip(model["base"], model["lora"], strict=True):
        x = jax.nn.tanh(x @ w + shift)
    return ((x - 1) ** 2).mean()


def fitter(optimizer=None, width=WIDTH, **axes):
    trainable, mesh = None if optimizer else "lora", ap.make_mesh(**axes or {"dp": 1})
    engine = ap.Engine(loss_fn, optimizer or optax.adam(0.1), mesh, trainable=trainable)
    data = [batch[:, :width] for batch in DATA]

    def fit(steps, folder=None, **options):
        saving = {"checkpoint_dir": folder, "save_every": 1} if folder else {}
        state = engine.init(model(width), data[0])
        return engine.fit(state, data, steps=steps, log_every=None, **saving, **options)[0]

    fit.engine = engine
    return fit


@pytest.fixture(scope="module")
def fit():
    return fitter()


def disk_bytes(folder):
    return sum(
        {x.stat().st_ino: x.stat().st_size for x in folder.rglob("*") if x.is_file()}.values()
    )


def test_once_across_a_resume_on_another_mesh(tmp_path, fit):
    fitter(pp=2, dp=2)(2, run := tmp_path / "run")
    state = fitter(fsdp=4)(4, run)
    assert_same(state.params, fit(4).params)
    assert disk_bytes(run) < 1.1 * BASE_BYTES
    copy = shutil.copytree(run / "step_00000004", tmp_path / "alone")
    shutil.rmtree(run)
    assert_same(ap.restore(copy, state), state, 0)
    assert_same(ap.restore(copy)["model_state"]["base"], model()["base"], 0)


def test_without_hard_links_the_checkpoints_point_to_one_copy(tmp_path, fit, monkeypatch):
    def refuse(*_):
        raise OSError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    fit(2, tmp_path)
    state = fit(5, tmp_path)
    (frozen,) = tmp_path.glob("frozen_*")
    assert disk_bytes(tmp_path) < 1.1 * BASE_BYTES
    assert_same(ap.restore(tmp_path / "step_00000005", state), state, 0)
    file = max((x for x in frozen.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(ap.CheckpointError, match=f"{file.name} does not match its checksum"):
        ap.restore(tmp_path / "step_00000005")


def test_weights_that_optax_freezes_cost_no_gradient_and_are_stored_once(tmp_path, fit):
    is_frozen = {"base": True, "lora": False}
    masked = fitter(optax.selective_transform(optax.adam(0.1), freeze_mask=is_frozen))
    state = masked(3, tmp_path)
    assert disk_bytes(tmp_path) < 1.1 * BASE_BYTES
    assert_same(ap.restore(tmp_path / "step_00000003", state), state, 0)
    plans = (x.engine.plan(model(), DATA[0]) for x in (masked, fit))
    assert len({*map(total_flops, plans)}) == 1


def test_a_base_that_a_callback_replaces_is_stored_again(tmp_path, fit):
    def merge(state, metrics):
        if state.step == 2:
            state.model_state["base"][1] = 2 * state.model_state["base"][1]

    fit(3, tmp_path, callbacks=[merge])
    for step, factor in (1, 1), (2, 2), (3, 2):
        found = ap.restore(tmp_path / f"step_{step:08d}")["model_state"]["base"][1]
        assert_same(found, factor * model()["base"][1], 0)


def test_a_checkpoint_that_is_moved_away_meanwhile_is_not_missed(tmp_path, fit):
    def move(state, metrics):
        if state.step == 2:
            ap.restore(first := tmp_path / "step_00000001")  # This waits for the save.
            first.rename(tmp_path / "mine")

    state = fit(3, tmp_path, callbacks=[move])
    assert_same(ap.restore(tmp_path / "step_00000003", state), state, 0)
    assert ap.restore(tmp_path / "mine", state).step == 1


@pytest.mark.parametrize("stored", ["linked", "pointing"])
def test_stored_runs_resume(tmp_path, stored):
    """Each has step 2. A run in a bucket points to its frozen part, and was copied from there."""
    fit, run = fitter(width=8), Path(__file__).with_name("version_3") / stored
    state = fit(4, shutil.copytree(run, tmp_path / "run"), keep=9)
    assert not (tmp_path / "run/step_00000001").exists()
    assert_same(state, fit(4))


def test_a_batch_leaf_among_the_metrics_is_no_frozen_weight(tmp_path):
    def loss(model, batch):
        return loss_fn(model, batch["x"]), {"accuracy": 1.0, "targets": batch["labels"]}

    engine = ap.Engine(loss, optax.sgd(0.1), ap.make_mesh(dp=1), trainable="lora")
    data = [{"labels": np.arange(4), "x": DATA[0]}]
    state, _ = engine.fit(engine.init(model()), data, checkpoint_dir=tmp_path, log_every=None)
    assert_same(ap.restore(tmp_path / "step_00000001", state), state, 0)


@pytest.mark.parametrize("is_linen", [False, True])
@pytest.mark.wide(2)
def test_patterns_name_the_weights_to_train(is_linen, tmp_path):
    def loss(tree, batch):
        return mlp_loss(tree["params"] if is_linen else tree, batch)

    (params, batch), mesh = mlp(), jax.make_mesh((2,), ("data",))
    engine = ap.Engine(loss, optax.sgd(0.1), mesh, trainable="*.b", roles={"data": "fsdp"})
    for steps in 1, 2:
        state = engine.init({"params": params} if is_linen else params, batch)
        state, _ = engine.fit(state, [batch] * 2, steps=steps, checkpoint_dir=tmp_path)
    for _ in range(2):
        pairs = zip(params, jax.grad(mlp_loss)(params, batch), strict=True)
        params = [layer | {"b": layer["b"] - 0.1 * grads["b"]} for layer, grads in pairs]
    assert_same(state.model["params"] if is_linen else state.model, params)
    assert [x.sharding.spec for x in jax.tree.leaves(state.params)] == [jax.P("data")] * 4
    expected = float(mlp_loss(params, batch))
    assert engine.evaluate(state, [batch])["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("trainable", "more", "message"),
    [
        ("*.c", {}, r"none of the paths, such as params\.0\.b"),
        ({"params": True}, {}, "takes keys of its dict, or patterns"),
        ("*.b", {"batch_stats": np.ones(2)}, "'batch_stats' could not be updated"),
    ],
)
def test_patterns_that_cannot_serve_are_refused(trainable, more, message):
    engine = ap.Engine(mlp_loss, optax.sgd(0.1), ap.make_mesh(dp=1), trainable=trainable)
    with pytest.raises(ap.ArgumentError, match=message):
        engine.init({"params": mlp()[0], **more})
