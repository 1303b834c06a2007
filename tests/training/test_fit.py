"""`Engine.fit`: data, resuming, stopping and reports."""

import gc
import itertools
import re
import signal
import sys
import threading
import time
import types

import grain
import jax
import numpy as np
import optax
import pytest

import autopar as ap
from tests.oracle import assert_same, mlp, mlp_loss, normal

LOGS = "autopar_metrics.jsonl", "tensorboard"
ROWS = [{"x": normal(16, seed=i), "y": normal(16, seed=99 + i)} for i in range(20)]
DATA = [jax.tree.map(lambda *xs: np.stack(xs), *ROWS[i : i + 4]) for i in range(0, 20, 4)]


def noisy_loss(params, batch, key):
    return mlp_loss(params, batch | {"x": batch["x"] + jax.random.normal(key, batch["x"].shape)})


@pytest.fixture(scope="module")
def engine():
    strategy = {"pipeline": {"accumulate_steps": 2}}
    return ap.Engine(noisy_loss, optax.adam(0.01), ap.make_mesh(pp=2), strategy)


@pytest.fixture(scope="module")
def fit(engine):
    start = ap.gather(engine.init(mlp(2)[0], DATA[0]))
    return lambda data=DATA, **options: engine.fit(start, data, **options)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name not in LOGS)


def grain_dataset():
    return (
        grain.MapDataset.source(ROWS)
        .shuffle(1)
        .repeat()
        .batch(4)
        .to_iter_dataset(grain.ReadOptions(0, 0))
    )


def grain_loader():
    sampler = grain.samplers.IndexSampler(20, grain.sharding.NoSharding(), True, 1, seed=1)
    return grain.DataLoader(
        data_source=ROWS, sampler=sampler, operations=[grain.transforms.Batch(4)]
    )


def refilled():
    buffer = jax.tree.map(np.copy, DATA[0])
    for batch in itertools.cycle(DATA):
        jax.tree.map(np.copyto, buffer, batch)
        yield buffer


@pytest.mark.parametrize("data", [lambda: DATA, refilled, grain_dataset, grain_loader])
@pytest.mark.wide(4)
def test_a_resumed_run_equals_an_unbroken_one(fit, data, tmp_path, capsys):
    (expected, whole), losses = fit(DATA if data is refilled else data(), steps=12), []
    for steps in (3, 5, 7, 12, 12):
        state, history = fit(data(), steps=steps, checkpoint_dir=tmp_path, save_every=4, keep=2)
        losses += history["loss"]
    assert losses == whole["loss"] and state.step == 12
    assert_same((state.params, state.opt_state), (expected.params, expected.opt_state), 0)
    assert names(tmp_path) == ["step_00000008", "step_00000012"]
    assert "Resuming after step 7" in capsys.readouterr().out


def test_an_iterator_with_a_state_is_not_read_again(fit, tmp_path):
    seen = []
    data = grain.MapDataset.source(DATA * 2).map(lambda batch: seen.append(1) or batch)
    for steps in (6, 8):
        fit(data.to_iter_dataset(grain.ReadOptions(0, 0)), steps=steps, checkpoint_dir=tmp_path)
    assert len(seen) == 8


def test_epochs_and_steps(fit):
    iterator = iter(DATA)
    runs = (
        fit(),
        fit(epochs=2),
        fit(epochs=2, steps=7),
        fit(iterator, steps=2),
        fit(iterator, steps=9),
    )
    assert [state.step for state, _ in runs] == [5, 10, 7, 2, 3]


def test_other_data_is_noticed(fit, tmp_path):
    fit(steps=3, checkpoint_dir=tmp_path)
    with pytest.raises(ap.BatchError, match="after batch 3 of its epoch, but the data has only 2"):
        fit(DATA[:2], steps=4, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="Batch 3 is not what it was"):
        fit(DATA[::-1][1:], steps=4, checkpoint_dir=tmp_path)


def test_callbacks_can_evaluate_and_stop(fit, engine, capsys):
    seen = []

    def validate(state, metrics):
        seen.append((float(metrics["loss"]), engine.evaluate(state, DATA)["loss"]))
        return state.step == 3

    state, history = fit(callbacks=[validate, lambda *_: "text"], log_every=2)
    assert [loss for loss, _ in seen] == history["loss"] and len({*seen}) == state.step == 3
    pattern = r"step 1/5: loss \S+\n(step [23]/5: loss \S+, \S+ examples/s, MFU \d+%\n){2}"
    assert re.fullmatch(pattern, capsys.readouterr().out)
    fit(log_every=None)
    assert not capsys.readouterr().out


def test_a_terminal_gets_a_bar(fit, capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    fit()
    assert re.search(r"━.*5/5.*loss .* examples/s", capsys.readouterr().out)


def test_a_notebook_gets_one_output_that_is_updated(fit, monkeypatch):
    shown = []
    handle = types.SimpleNamespace(update=shown.append)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(
        sys.modules, "IPython.display", types.SimpleNamespace(display=lambda *_, **__: handle)
    )
    fit()
    monkeypatch.undo()
    assert "5/5" in shown[-1]._repr_mimebundle_([], [])["text/html"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(fit, tmp_path, number):
    def interrupt(state, metrics):
        if state.step == 2:
            signal.raise_signal(number)

    handler = signal.getsignal(number)
    if number == signal.SIGINT:
        state, history = fit(callbacks=[interrupt], checkpoint_dir=tmp_path)
        assert state.step == 2 and history.interrupted
    else:
        with pytest.raises(SystemExit, match="143"):
            fit(callbacks=[interrupt], checkpoint_dir=tmp_path)
    assert names(tmp_path) == ["step_00000002"] and signal.getsignal(number) is handler
    assert_same(fit(checkpoint_dir=tmp_path)[0].params, fit()[0].params, 0)


def test_a_loss_that_is_not_finite_is_reported_and_not_saved(fit, tmp_path):
    data = [*DATA[:2], DATA[2] | {"y": DATA[2]["y"] * np.nan}, *DATA[3:]]
    with pytest.raises(ap.NonFiniteError, match="loss is nan at step 3") as caught:
        fit(data, checkpoint_dir=tmp_path, save_every=1)
    assert caught.value.step == 3 and names(tmp_path) == ["step_00000001", "step_00000002"]
    with pytest.warns(RuntimeWarning, match=r"[sS]tep \d"):
        assert fit(data, stop_on_nonfinite=False)[0].step == 5


def test_nan_weights_behind_a_finite_loss_displace_no_checkpoint(tmp_path):
    engine = ap.Engine(
        lambda w, batch: jax.numpy.linalg.norm(w * batch), optax.sgd(0.1), ap.make_mesh(dp=2)
    )
    data = [np.ones(2, "f"), np.zeros(2, "f")]
    with pytest.raises(ap.NonFiniteError, match="Step 2 left NaN in the weights"):
        engine.fit(engine.init(normal(2)), data, checkpoint_dir=tmp_path, save_every=1, keep=1)
    assert names(tmp_path) == ["step_00000001"]


def test_a_finished_run_and_a_state_past_its_checkpoint_are_pointed_out(fit, engine, tmp_path):
    fit(checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="No step ran"):
        state, _ = fit(checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="at step 6, past the newest checkpoint's 5"):
        engine.fit(engine.step(state, DATA[0])[0], DATA, checkpoint_dir=tmp_path)


def test_a_signal_is_heard_while_the_loader_stalls(fit, tmp_path):
    stepped, released = threading.Event(), threading.Event()

    def data():
        yield DATA[0]
        stepped.wait(60)
        time.sleep(0.05)
        signal.raise_signal(signal.SIGINT)
        released.wait(60)
        yield DATA[1]

    state, history = fit(data(), checkpoint_dir=tmp_path, callbacks=[lambda *_: stepped.set()])
    released.set()
    assert history.interrupted and state.step == 1 and names(tmp_path) == ["step_00000001"]


def test_an_error_in_the_data_keeps_the_state(fit):
    def data():
        yield from DATA[:2]
        raise OSError("unreadable")

    with pytest.raises(OSError, match="unreadable") as caught:
        fit(data())
    assert_same(caught.value.state.params, fit(steps=2)[0].params, 0)


def test_a_damaged_or_foreign_checkpoint_harms_nothing(fit, tmp_path):
    fit(steps=2, checkpoint_dir=tmp_path, save_every=1)
    other = ap.Engine(mlp_loss, optax.sgd(0.1), ap.make_mesh(dp=1))
    state = other.init(mlp(2)[0])
    with pytest.raises(ap.CheckpointError, match="another model or optimizer"):
        other.fit(state, DATA, checkpoint_dir=tmp_path)
    assert_same(state.params, mlp(2)[0], 0)
    (tmp_path / "step_00000002/_METADATA").write_text("")
    with pytest.warns(UserWarning, match=r"from step 1 instead.*_METADATA has 0 bytes"):
        assert fit(checkpoint_dir=tmp_path, keep=1)[1]["step"] == [2, 3, 4, 5]
    assert names(tmp_path) == ["step_00000002.damaged", "step_00000005"]
    (tmp_path / "step_00000005/autopar.json").unlink()
    with pytest.raises(ap.CheckpointError, match="No earlier checkpoint can take its place"):
        fit(checkpoint_dir=tmp_path)
    assert names(tmp_path) == ["step_00000002.damaged", "step_00000005"]


def test_no_array_outlives_its_step(fit):
    counts = {}

    def count(state, metrics):
        if state.step in (50, 400):
            gc.collect()
            counts[state.step] = len(jax.live_arrays())

    fit(steps=400, callbacks=[count])
    assert counts[400] <= counts[50] + 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": DATA[0]}, r"pass \[batch\]"),
        ({"data": []}, "There are no batches"),
        ({"data": iter(DATA), "epochs": 2}, "an iterator runs once"),
        ({"steps": 0}, "steps must be a positive integer"),
        ({"keep": 2}, "need checkpoint_dir"),
        ({"callbacks": print}, "list of functions"),
        ({"checkpoint_dir": __file__}, "Cannot keep checkpoints in"),
    ],
)
def test_bad_options(fit, options, message):
    with pytest.raises(ap.AutoparError, match=message):
        fit(**options)
