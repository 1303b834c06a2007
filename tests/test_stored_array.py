"""`ap.open_safetensors` on folders as hubs and converters leave them."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import autopar as ap

SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
ONE = np.ones((4, 2), np.float32)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "[model]").mkdir()
    for name, file in SHARDS.items():
        save_file({name: ONE}, folder / file)
    write_index(folder, SHARDS)
    return folder


def write_index(folder, files):
    text = json.dumps({"weight_map": files}, indent=1).replace("\n", "\r\n")
    (folder / "model.safetensors.index.json").write_text(text, "utf-8-sig")


def test_only_what_the_index_names_is_read(folder):
    for other in ("model-00001-of-00003", "model.fp16", "consolidated"):
        save_file({"a": 0 * ONE, "c": ONE}, folder / f"{other}.safetensors")
    for path in (folder, folder / "model.safetensors.index.json"):
        found = ap.open_safetensors(path)
        assert sorted(found) == ["a", "b"] and found["a"][1:3].tolist() == ONE[1:3].tolist()


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_noticed(folder, has_index):
    (folder / SHARDS["b"]).rename(folder / f"._{SHARDS['b']}")
    if not has_index:
        (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match=SHARDS["b"] if has_index else "only 1 of the 2"):
        ap.open_safetensors(folder)


def test_an_index_that_outlived_its_shards_is_passed_over(folder):
    (folder / SHARDS["a"]).rename(folder / "model.safetensors")
    (folder / SHARDS["b"]).unlink()
    assert [*ap.open_safetensors(folder)] == ["a"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SHARDS | {"c": SHARDS["a"]}, "has c in model-00001-of-00002.safetensors, which lacks it"),
        ({"a": "../a.safetensors"}, "points outside its folder"),
        ({"a": 1}, "must be JSON whose"),
        (None, "must be JSON whose"),
    ],
)
def test_a_wrong_index_is_named(folder, files, message):
    write_index(folder, files)
    with pytest.raises(ap.ArgumentError, match=message):
        ap.open_safetensors(folder)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_is_read_and_exported(tmp_path, dtype):
    w = np.arange(8.0).reshape(4, 2).astype(jnp.dtype(dtype))
    save_file({"w": w}, tmp_path / "w.safetensors")
    step = ap.parallelize(lambda w, batch: batch @ w.astype("float32"), ap.make_mesh(fsdp=2))
    stored, expected = ap.open_safetensors(tmp_path)["w"], (ONE.T @ w.astype("float32")).tolist()
    assert stored.dtype == w.dtype and step(*step.place(stored, ONE.T)).tolist() == expected
    ap.export(step, w, ONE.T, path=tmp_path / "export", weights=0, platforms=["cpu"])
    assert ap.load_exported(tmp_path / "export")(ONE.T).tolist() == expected
