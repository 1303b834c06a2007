"""The folder: what it promises, and what is said when it is wrong."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import autopar as ap
from autopar.serving import artifact
from tests.oracle import ROOT, assert_same, mlp, mlp_apply, parallel, run_script
from tests.runtime.test_launch import finish, launch, script
from tests.serving.test_generate import NEW, PROMPTS, Bag, language_model, spread, without_cache

VERSION_1 = Path(__file__).with_name("version_1")


def forward(params, batch):
    return mlp_apply(params, batch["x"])


def write_version_1():
    """What made the fixture, under JAX 0.10.2."""
    options = {"weights": "params", "dynamic": {"batch": "b"}, "buckets": [4], "pad": "b"}
    step = parallel(forward, 2, {"*.w": jax.P(None, "tp")}, pp=2, tp=2)
    ap.export(step, *mlp(2, 4, 4), path=VERSION_1 / "function", **options)
    ap.export(ap.Generator(bag(), max_length=16), path=VERSION_1 / "generator")


def bag():
    values = np.sin(np.arange(80, dtype=np.float32) ** 2)
    return Bag(values[:40].reshape(5, 8), values[40:].reshape(8, 5))


def test_version_1_from_the_oldest_jax_still_runs():
    assert json.loads((VERSION_1 / "function/manifest.json").read_text())["jax"] == "0.10.2"
    params, batch = mlp(2, 4, 4)[0], mlp(2, 4, 3)[1]
    assert_same(ap.load_exported(VERSION_1 / "function")(batch), jax.jit(forward)(params, batch))
    prompts, live = [[1, 2, 3], [4]], ap.Generator(bag(), max_length=16)
    found = ap.generate(ap.load_exported(VERSION_1 / "generator"), prompts, 5)
    assert found == ap.generate(live, prompts, 5)


def test_an_artifact_that_is_too_old_says_how_to_export_again(monkeypatch):
    monkeypatch.setattr(jax.export, "minimum_supported_calling_convention_version", 99)
    with pytest.raises(ap.ExportError, match=r"JAX 0\.10\.2 wrote.*call ap\.export again"):
        ap.load_exported(VERSION_1 / "function")(mlp(2, 4, 3)[1])
    weights = ap.gather(ap.open_safetensors(VERSION_1 / "function"))
    assert_same(weights["params.1.w"], mlp(2, 4, 4)[0][1]["w"], 0)


def test_a_fresh_process_generates_without_the_models_code(tmp_path):
    ap.export(spread(), path=tmp_path)
    source = f"""
        import sys, autopar as ap
        ap.simulate_devices(8)
        print(ap.generate(ap.load_exported({str(tmp_path)!r}), {PROMPTS}, {NEW}))
        assert not {{"flax", "models", "tests"}} & {{*sys.modules}}
    """
    assert json.loads(run_script(source)) == without_cache(language_model("llama")[2])


@pytest.mark.slow
def test_two_processes_generate_from_one_artifact(tmp_path):
    ap.export(spread(), path=tmp_path / "artifact")
    source = f"""
        print(ap.generate(ap.load_exported({str(tmp_path / "artifact")!r}), {PROMPTS}, {NEW}))
    """
    out, errors, status = finish(launch(script(tmp_path, source), options=["--devices", "4"]))
    assert status == 0 and out.count(str(without_cache(language_model("llama")[2]))) == 2, errors


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(VERSION_1 / "function", tmp_path / "artifact"))


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "name", ["manifest.json", "script0.json", "script0.0.stablehlo", "weights0.safetensors"]
)
def test_a_damaged_file_is_named(name, folder):
    data = (folder / name).read_bytes()
    for damaged in data[:-20] + bytes([data[-20] ^ 1]) + data[-19:], data[: len(data) // 2], b"":
        (folder / name).write_bytes(damaged)
        with pytest.raises(ap.ExportError, match=f"damaged: its (file )?{name}"):
            ap.load_exported(folder)
    (folder / name).unlink()
    with pytest.raises(ap.ExportError, match=name):
        ap.load_exported(folder)


def test_a_newer_version_asks_for_an_upgrade(folder):
    edit_manifest(folder, version=2, files=None)
    with pytest.raises(ap.ExportError, match=r"format version 2.*Upgrade autopar"):
        ap.load_exported(folder)


def test_a_manifest_cannot_point_outside_its_folder(folder, tmp_path):
    (folder / "weights0.safetensors").rename(outside := tmp_path / "outside")
    (folder / "weights0.safetensors").symlink_to(outside)
    for name in "weights0.safetensors", "../outside", str(outside):
        edit_manifest(folder, files={name: {}})
        with pytest.raises(ap.ExportError, match="points outside its folder"):
            ap.load_exported(folder)


def test_a_failed_export_keeps_the_earlier_one(folder, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(artifact.Writer, "_write_tensors", full)
    with pytest.raises(ap.ExportError, match="No space left"):
        ap.export(forward, *mlp(), path=folder, weights="params")
    assert list(folder.parent.iterdir()) == [folder] and ap.load_exported(folder).mesh.size == 4


def test_the_users_files_outlive_a_new_export(folder):
    for name in ".git", "notes.txt":
        (folder / name).write_text("mine")
    ap.export(forward, *mlp(), path=folder)
    assert [(folder / name).read_text() for name in (".git", "notes.txt")] == ["mine"] * 2
    assert not (folder / "weights0.safetensors").exists()
    with pytest.raises(ap.ExportError, match="is no artifact, so it is left alone"):
        ap.export(forward, *mlp(), path=folder.parent)


def test_an_artifact_holds_no_path_of_the_machine_that_wrote_it(tmp_path):
    ap.export(parallel(forward, 2, pp=2), *mlp(), path=tmp_path)
    assert not any(str(ROOT).encode() in file.read_bytes() for file in tmp_path.iterdir())
