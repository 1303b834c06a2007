"""A resumed run sees the batches of an unbroken one, and its folder is kept safe."""

import os
import random
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autopar as ap
from tests.oracle import run_script

BATCH = np.zeros((2, 2), np.float32)


def loss_fn(w, batch):
    return ((batch @ w - 1) ** 2).mean(), {"id": batch[0, 0]}


@pytest.fixture(scope="module")
def engine():
    return ap.Engine(loss_fn, optax.sgd(0.01), ap.make_mesh(dp=1))


@pytest.fixture(scope="module")
def ids(engine):
    def fit(data, steps, folder=None, **options):
        state = engine.init(np.zeros(2, np.float32), BATCH)
        options |= {"steps": steps, "checkpoint_dir": folder, "log_every": None}
        return engine.fit(state, data, **options)[1].get("id", [])

    return fit


class Reshuffling:
    """It draws when a pass starts, for each batch, and when a pass ends."""

    def __init__(self):
        self.random, self.reads = random.Random(0), 0

    def __iter__(self):
        for i in self.random.sample(range(4), 4):
            self.reads += 1
            yield BATCH + i + self.random.random()
        self.random.random()


class WithPlace:
    """Its state is one dict that it goes on changing, with what JSON would alter."""

    def __init__(self):
        self.state, self.reads = {"at": (0, 0), 7: np.arange(2), "key": jax.random.key(0)}, 0

    def __iter__(self):
        assert type(self.state["at"]) is tuple and self.state[7].shape == (2,)
        while (at := self.state["at"])[1] < 4:
            self.state["at"], self.reads = (at[0], at[1] + 1), self.reads + 1
            yield BATCH + np.random.default_rng(at[0]).permutation(4)[at[1]]
        self.state["at"] = at[0] + 1, 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class WithEpochOnly:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (BATCH + i for i in np.random.default_rng(self.epoch).permutation(4))

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class WithUnstorableState(Reshuffling):
    def state_dict(self):
        return {"random": self.random}

    def load_state_dict(self, state):
        raise AssertionError


class WithGenerator(Reshuffling):
    """Its state changes with each batch, and yet is no place."""

    def state_dict(self):
        return self.random.getstate()

    def load_state_dict(self, state):
        self.random.setstate(state)


class WithTotal:
    """After a pass's last batch, it stands at the start of the next. It has no state at first."""

    def __iter__(self):
        self.total = getattr(self, "total", 0)
        for _ in range(self.total % 4, 4):
            self.total += 1
            yield BATCH + self.total

    def state_dict(self):
        return self.total

    def load_state_dict(self, state):
        self.total = state


class EndingItsPass(WithTotal):
    """Set to the end of a pass, it gives what is left of that: nothing."""

    total, is_set = 0, False

    def __iter__(self):
        is_over, self.is_set = self.is_set and self.total and not self.total % 4, False
        return iter(()) if is_over else super().__iter__()

    def load_state_dict(self, state):
        self.total, self.is_set = state, True


class Counting:
    def __init__(self):
        self.state = {"i": [0]}

    def __iter__(self):
        return self

    def __next__(self):
        self.state["i"][0] += 1
        return BATCH + self.state["i"][0]

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "loader",
    [
        Reshuffling,
        WithPlace,
        WithEpochOnly,
        WithUnstorableState,
        WithGenerator,
        WithTotal,
        EndingItsPass,
        Counting,
    ],
)
def test_each_stop_resumes_with_the_batches_of_an_unbroken_run(ids, loader, tmp_path):
    found = []
    for stop in (1, 2, 4, 5, 7, 8, 9):
        callbacks = [lambda state, _, stop=stop: state.step == stop]
        found += ids(loader(), 14, tmp_path / "[a]", callbacks=callbacks)
    assert found + ids(loader(), 14, tmp_path / "[a]") == ids(loader(), 14)


@pytest.mark.parametrize("loader", [WithPlace, WithGenerator, WithTotal, EndingItsPass])
def test_a_stop_at_the_end_of_a_pass_adds_no_epoch(ids, loader, tmp_path):
    found = ids(loader(), 4, tmp_path) + ids(loader(), None, tmp_path, epochs=3)
    assert found == ids(loader(), 12)


def test_a_loader_that_knows_its_place_reads_just_one_batch_again(ids, tmp_path):
    ids(WithPlace(), 10, tmp_path)
    ids(loader := WithPlace(), 13, tmp_path)
    assert loader.reads == 1 + 3


def test_other_batches_of_jax_arrays_are_noticed(ids, tmp_path):
    data = [jnp.asarray(BATCH + i) for i in range(4)]
    ids(data, 2, tmp_path)
    with pytest.warns(UserWarning, match="Batch 2 is not what it was"):
        ids(data[::-1], 3, tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("version", ["version_1", "version_2"])
@pytest.mark.parametrize("loader", [Counting, Reshuffling])
def test_stored_run_folders_resume(ids, version, loader, tmp_path):
    """Each has step 6 of `ids`."""
    stored = Path(__file__).with_name(version) / loader.__name__.lower()
    assert ids(loader(), 9, shutil.copytree(stored, tmp_path / "run")) == ids(loader(), 9)[6:]


def test_a_second_run_in_one_folder_is_refused_at_once(ids, tmp_path):
    source = f"""
        import numpy as np, optax, autopar as ap
        engine = ap.Engine(lambda w, batch: 1 / 0, optax.sgd(1.0), ap.make_mesh(dp=1))
        try:
            engine.fit(engine.init(np.ones(2)), [np.ones(2)], checkpoint_dir="{tmp_path}")
        except ap.CheckpointError as error:
            print(error)
    """

    def second_runs(state, metrics):
        with pytest.raises(ap.CheckpointError, match="Another run is keeping"):
            ids([BATCH], 5, tmp_path)
        assert "Another run is keeping" in run_script(source)

    ids([BATCH], 1, tmp_path, callbacks=[second_runs])
    assert len(ids([BATCH], 2, tmp_path)) == 1 and not (tmp_path / ".lock").exists()


def test_a_read_only_folder_is_refused_before_the_first_step(ids, tmp_path, monkeypatch):
    def refusing(path, flags, *args, **kwargs):
        if flags & os.O_CREAT and str(path).startswith(str(tmp_path)):
            raise OSError(30, "Read-only file system")
        return original(path, flags, *args, **kwargs)

    ids([BATCH], 2, tmp_path)
    original = os.open
    monkeypatch.setattr(os, "open", refusing)  # Modes do not bind root.
    assert ids([BATCH], 2, tmp_path) == []
    with pytest.raises(ap.CheckpointError, match="Read-only file system") as caught:
        ids([BATCH], 9, tmp_path)
    assert caught.value.state.step == 2


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob("step_*"))


def test_infinite_weights_are_not_saved_unless_the_run_began_with_them(tmp_path):
    engine = ap.Engine(
        lambda w, batch: jnp.sqrt(batch * w[0]).sum(), optax.sgd(1.0), ap.make_mesh(dp=1)
    )
    state, data = engine.init(np.array([1, -np.inf], "f")), [np.full(1, 4, "f")]
    with pytest.raises(ap.NonFiniteError, match="Step 2 left infinity in the weights"):
        engine.fit(state, data, steps=9, checkpoint_dir=tmp_path, save_every=1, keep=1)
    assert steps_in(tmp_path) == [1]


def test_an_infinite_optimizer_state_does_not_displace_the_last_finite_one(tmp_path):
    engine = ap.Engine(lambda w, batch: (batch * w).sum(), optax.adam(0.1), ap.make_mesh(dp=1))
    data = [np.full(1, x, "f") for x in (1, 1, 1e30, 1, 1)]
    engine.fit(engine.init(np.ones(1, "f")), data, checkpoint_dir=tmp_path, save_every=1, keep=1)
    assert steps_in(tmp_path) == [2, 5]


def test_an_incomplete_group_of_merged_gradients_is_pointed_out_and_kept():
    strategy, batch = {"gradient_merge": {"k_steps": 4}}, np.ones((2, 1), "f")
    engine = ap.Engine(lambda w, b: (b @ w).mean(), optax.sgd(1.0), ap.make_mesh(dp=2), strategy)
    with pytest.warns(UserWarning, match=r"last 3 batch\(es\) have not changed the weights"):
        state, _ = engine.fit(engine.init(np.zeros(1, "f"), batch), [batch] * 7)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert engine.fit(state, [5 * batch])[0].params.tolist() == [-1 - 2]
