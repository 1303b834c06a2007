"""What `fit` reports: evaluations, the best checkpoint, speeds, and its log files."""

import json
import struct
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboardX.proto.event_pb2 import Event

import autopar as ap
from autopar.training import facts
from tests.oracle import mlp, mlp_loss, normal

ONES = np.ones((2, 1), "f")


def towards(w, batch):
    """Under the engine's SGD on `ONES`, `w` is 0.1 times the step."""
    loss = jnp.abs(batch * w - 9 * (batch == 1) - 0.62 * (batch == 2)).mean()
    return loss, {"tokens": jnp.int32(6), "w": w.sum()}


@pytest.fixture(scope="module")
def fit():
    engine = ap.Engine(towards, optax.sgd(0.1), ap.make_mesh(dp=2))

    def fit(steps, folder=None, **options):
        options = {"steps": steps, "checkpoint_dir": folder, "log_every": None} | options
        return engine.fit(engine.init(np.zeros(1, "f"), ONES), [ONES], **options)[1]

    return fit


def lines(folder):
    return [
        json.loads(line) for line in (folder / "autopar_metrics.jsonl").read_text().splitlines()
    ]


def curve(folder, tag):
    found = []
    for file in sorted((folder / "tensorboard").iterdir()):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found += [(event.step, x.simple_value) for x in event.summary.value if x.tag == tag]
    return found


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob("step_*"))


def test_the_best_checkpoint_outlasts_a_resume(fit, tmp_path):
    options = {"eval_batches": [2 * ONES], "eval_every": 3, "keep_best": True, "keep": 1}
    history = fit(5, tmp_path, save_every=2, **options)
    losses = {r["step"]: r["eval/loss"] for r in history.records if "eval/loss" in r}
    assert losses == pytest.approx({0: 0.62, 3: 0.02, 5: 0.38}, abs=1e-6)
    assert steps_in(tmp_path) == [3, 5] and [*history] == ["step", "loss", "tokens", "w"]
    assert fit(8, tmp_path, **options).best == str(tmp_path / "step_00000003")
    assert steps_in(tmp_path) == [3, 8]


def test_a_last_step_that_was_saved_already_can_be_the_best(fit, tmp_path):
    history = fit(2, tmp_path, save_every=2, eval_batches=[ONES], keep_best=lambda m: -m["w"])
    assert history.best == str(tmp_path / "step_00000002")


def test_scores_of_another_metric_are_not_compared(fit, tmp_path):
    options = {"eval_batches": [ONES], "eval_every": 1, "keep": 1}
    fit(2, tmp_path, keep_best="w", **options)
    assert fit(4, tmp_path, keep_best=True, **options).best == str(tmp_path / "step_00000004")
    assert steps_in(tmp_path) == [1, 4]


def test_a_crash_while_a_step_is_saved_again_loses_nothing(fit, tmp_path):
    fit(2, tmp_path)
    (tmp_path / "step_00000002").rename(tmp_path / ".step_00000002.previous")
    assert fit(3, tmp_path)["step"] == [3]


def test_a_callback_sees_the_evaluation(fit):
    def is_good(state, metrics):
        return metrics.get("eval/loss", 1) < 0.3

    assert fit(9, eval_batches=[2 * ONES], eval_every=2, callbacks=[is_good])["step"] == [1, 2]


def test_a_resumed_run_logs_no_step_twice(fit, tmp_path):
    def crash(state, metrics):
        if state.step == 7:
            raise RuntimeError("crash")

    options = {"save_every": 4, "eval_batches": [ONES], "eval_every": 3}
    with pytest.raises(RuntimeError, match="crash"):
        fit(9, tmp_path, callbacks=[crash], **options)
    assert lines(tmp_path)[5]["step"] == 5
    file = tmp_path / "autopar_metrics.jsonl"
    file.write_bytes(
        b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n") + b'{"step": 8, "l'
    )
    fit(9, tmp_path, **options)
    found = lines(tmp_path)
    assert [line["step"] for line in found] == [*range(10)]
    assert [line["loss"] for line in found[1:]] == fit(9)["loss"]
    assert curve(tmp_path, "loss") == [(line["step"], line["loss"]) for line in found[1:]]
    assert [step for step, _ in curve(tmp_path, "eval/loss")] == [0, 3, 6, 9]


def test_speeds_leave_out_compiling_and_evaluating(fit, monkeypatch):
    class Slow(list):
        def __iter__(self):
            nonlocal skipped
            skipped += 1000
            return super().__iter__()

    skipped, clock, logged = 0, time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + skipped)
    history = fit(4, eval_batches=Slow([ONES]), eval_every=1, loggers=[logged.append])
    assert [record["step"] for record in logged] == [0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert "seconds" not in history.records[1]
    for record in history.records[2:]:
        assert 0 < record["seconds"] < 1000 and record["peak_bytes"] > 1e7
        assert record["examples_per_second"] == pytest.approx(2 / record["seconds"])
        assert record["tokens_per_second"] == pytest.approx(6 / record["seconds"])


@pytest.mark.parametrize("strategy", [{}, {"amp": {"dtype": "float16", "init_loss_scaling": 8}}])
def test_the_gradients_norm_and_mfu_on_a_pipeline(strategy):
    params, batch = mlp(2)
    hardware = {"auto": {"hardware": "h100", "enable": False}, "pipeline": {"accumulate_steps": 2}}
    engine = ap.Engine(mlp_loss, optax.sgd(0.0), ap.make_mesh(pp=2, fsdp=2), hardware | strategy)
    records = engine.fit(engine.init(params, batch), [batch], steps=7, log_every=None)[1].records
    norm = float(optax.tree.norm(jax.grad(mlp_loss)(params, batch)))
    assert records[0]["grad_norm"] == pytest.approx(norm, 2e-3 if strategy else 1e-5)
    # Forward, and backward to both operands, but for the first layer's input.
    weights = [x for x in jax.tree.leaves(params) if x.ndim == 2]
    flops = 2 * 16 * (3 * sum(w.size for w in weights) - weights[0].size)
    peak = 4 * ap.Hardware.named("h100").flops
    assert records[-1]["mfu"] == pytest.approx(flops / records[-1]["seconds"] / peak, 1e-6, 0)


@pytest.mark.parametrize("wrap", [lambda layer: layer, jax.checkpoint])
def test_model_flops_count_the_causal_half_and_no_recomputation(wrap):
    length, width = 4096, 16

    @wrap
    def attend(w, x):
        q, k, v = x @ w[0], x @ w[1], x @ w[2]
        scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.mT, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    engine = ap.Engine(
        lambda w, x: jnp.sin(attend(w, x)).mean(), optax.sgd(0.1), ap.make_mesh(dp=1)
    )
    state = engine.init([normal(width, width)] * 3)
    flops = facts.model_flops(engine._runner.planned(state, normal(1, length, width)))
    assert flops == pytest.approx(6 * length * length * width, rel=0.15)


def test_a_log_that_cannot_be_written_stops_nothing(fit, tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    with pytest.warns(UserWarning, match="metrics cannot be written"):
        assert len(fit(2, tmp_path).records) == 2
    assert steps_in(tmp_path) == [2]


def test_a_loss_that_is_not_finite_stays_json(tmp_path):
    engine = ap.Engine(lambda w, x: (w * x).sum(), optax.sgd(0.1), ap.make_mesh(dp=1))
    with pytest.raises(ap.NonFiniteError):
        engine.fit(engine.init(np.ones(1, "f")), [np.nan * ONES], checkpoint_dir=tmp_path)
    assert lines(tmp_path)[0]["loss"] is None and np.isnan(curve(tmp_path, "loss")[0][1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_every": 2}, "need eval_batches"),
        ({"eval_batches": iter([ONES])}, "an iterator runs once"),
        ({"eval_batches": [ONES], "eval_every": 0}, "eval_every"),
        ({"eval_batches": [ONES], "keep_best": "los"}, "keep_best: .*loss"),
        ({"eval_batches": [ONES], "keep_best": 2}, "keep_best must be"),
        ({"loggers": print}, "loggers must be a list"),
    ],
)
def test_bad_options_are_refused_before_any_step(fit, tmp_path, options, message):
    with pytest.raises(ap.ArgumentError, match=message):
        fit(1, tmp_path, callbacks=[lambda *_: pytest.fail("a step ran")], **options)
