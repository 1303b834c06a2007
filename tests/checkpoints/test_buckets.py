"""Checkpoints and runs in a bucket. Each script runs in a process that sees only the stand-in."""

import json
import subprocess
import sys
import textwrap

import pytest

import autopar as ap
from tests.checkpoints.bucket import Bucket

START = "import numpy as np, optax, pytest, autopar as ap\n"
RUN = """
def fit(steps, mesh, **options):
    random = np.random.default_rng(0)
    model = {"base": random.standard_normal((256, 256), "f"), "lora": np.zeros(256, "f")}
    data = list(random.standard_normal((9, 4, 256), "f"))
    loss = lambda m, x: ((x @ m["base"] + m["lora"]) ** 2).mean()
    engine = ap.Engine(loss, optax.adam(0.1), ap.make_mesh(**mesh), trainable="lora")
    return engine.fit(engine.init(model, data[0]), data, steps=steps, log_every=None, **options)
saved = {"checkpoint_dir": "gs://runs/run", "save_every": 1, "keep": 2}
"""


@pytest.fixture
def bucket():
    with Bucket() as server:
        yield server
        server.shutdown()
    assert not server.refused


def run(bucket, source, kill_at=None, launcher=()):
    """`kill_at(name)` says whether to kill the process just before it changes that object."""
    source = START + RUN + textwrap.dedent(source)
    command = [sys.executable, *launcher] if launcher else [sys.executable, "-c", source]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=bucket.environment, **options) as process:
        killed = []

        def before_change(name):
            if kill_at and not killed and kill_at(name):
                killed.append(process.kill())
            return bool(killed)

        bucket.before_change = before_change
        try:
            output = process.communicate(timeout=150)[0]
        finally:
            process.kill()
    assert process.returncode == (-9 if kill_at else 0), output
    return output


def copy_out(objects, folder):
    for name, data in objects.items():
        if not name.endswith("/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    return folder


def test_at_every_moment_of_a_save_the_bucket_has_the_old_checkpoint_or_the_new(bucket, tmp_path):
    class Watched(dict):
        def __setitem__(self, *item):
            super().__setitem__(*item)
            moments.append(dict(self))

        def __delitem__(self, name):
            super().__delitem__(name)
            moments.append(dict(self))

    moments, bucket.objects = [], Watched({"mine/notes.txt": b"mine"})
    bucket.generations["mine/notes.txt"] = 99
    source = """
        ap.simulate_devices(4)
        for n, axes in enumerate([{"fsdp": 4}, {"tp": 2}]):
            w = ap.shard_tensor(np.full((4, 4), n, "f"), ap.make_mesh(**axes), [ap.Shard(n)])
            ap.save("gs://runs/a b/c", tree := {"w": w, "n": n, "name": "é"})
            assert (ap.restore("gs://runs/a b/c", tree)["w"] == n).all()
        assert ap.restore("gs://runs/a b/c", {"n": 0}, partial=True) == {"n": 1}
        for call, message in [
            (lambda: ap.save("gs://runs/mine", tree), "is no checkpoint"),
            (lambda: ap.save("gs://absent/c", tree), "Could not save gs://absent/c"),
            (lambda: ap.restore("gs://runs/absent"), "no checkpoint folder"),
            (lambda: ap.restore("gs://runs/a b"), "name one, such as c"),
        ]:
            with pytest.raises(ap.CheckpointError, match=message):
                call()
    """
    run(bucket, source)
    found = []
    for i, objects in enumerate(moments):
        folder = copy_out(objects, tmp_path / str(i)) / "a b/c"
        if (folder / "autopar.json").exists():
            tree = ap.restore(folder)
            assert (tree["w"] == tree["n"]).all()
            found.append(int(tree["n"]))
        else:
            assert not found
            with pytest.raises(ap.CheckpointError):
                ap.restore(folder)
    assert found == sorted(found) and {*found} == {0, 1}
    assert len({name.split("/")[2] for name in bucket.objects if name.startswith("a b/c/")}) == 2


def test_a_run_that_is_killed_during_a_save_resumes(bucket):
    run(bucket, "fit(6, {'dp': 1}, **saved)", kill_at="run/step_00000004/autopar.json".__eq__)
    assert any(name.startswith("run/step_00000004/") for name in bucket.objects)
    source = """
        ap.simulate_devices(4)
        (state, history), (whole, expected) = fit(6, {"fsdp": 4}, **saved), fit(6, {"dp": 1})
        assert history["step"] == [4, 5, 6]
        np.testing.assert_allclose(history["loss"], expected["loss"][3:], 1e-5)
        base = ap.restore("gs://runs/run/step_00000005")["model_state"]["base"]
        assert (base == whole.model_state["base"]).all()
    """
    run(bucket, source)
    names = sorted({name.split("/")[1].split("_")[0] for name in bucket.objects})
    assert names == ["autopar", "frozen", "step", "tensorboard"]
    assert {name[4:17] for name in bucket.objects if "step_" in name} == {
        "step_00000005",
        "step_00000006",
    }
    assert sum(map(len, bucket.objects.values())) < 1.2 * 256 * 256 * 4
    lines = bucket.objects["run/autopar_metrics.jsonl"].splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4, 5, 6]

    newest = (name for name in bucket.objects if name.startswith("run/step_00000006/data"))
    bucket.objects[damaged := max(newest, key=lambda x: len(bucket.objects[x]))] += b"!"
    source = """
        with pytest.warns(UserWarning, match="Resuming from step 5 instead"):
            assert fit(7, {"dp": 1}, **saved)[1]["step"] == [6, 7]
    """
    run(bucket, source)
    assert damaged in bucket.objects and "run/step_00000007/autopar.json" in bucket.objects


@pytest.mark.slow
def test_two_processes_share_a_bucket(bucket, tmp_path):
    source = """
        fit(2, {"fsdp": 2}, **saved)
        history, expected = fit(4, {"fsdp": 2}, **saved)[1], fit(4, {"fsdp": 2})[1]
        assert history["loss"] == expected["loss"][2:]
    """
    (script := tmp_path / "run.py").write_text(START + RUN + textwrap.dedent(source))
    run(bucket, "", launcher=["-m", "autopar.launch", "--nproc", "2", str(script)])
    assert any("ocdbt.process_1" in name for name in bucket.objects)


@pytest.mark.parametrize("path", ["gs://", "gs://runs/a[1]", "gs:/runs/a", "gs://runs/../a"])
def test_a_path_that_would_be_misread_is_refused(path):
    with pytest.raises(ap.CheckpointError, match=r"must name a bucket|lost a slash"):
        ap.restore(path)
