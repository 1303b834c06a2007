"""A save that reports success can be read, and damage is noticed."""

import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import PyTreeCheckpointHandler

import autopar as ap
from autopar.checkpoints import orbax_io
from tests.checkpoints.test_store import VERSION_1, odd_tree
from tests.oracle import assert_same, normal
from tests.runtime.test_launch import finish, launch

NAMES = {
    "brackets": "widths=[64,64]",
    "wildcards": "a**b?{x,y}",
    "a URL's marks": "lr%3D0.1#x|y&z=file:",
    "spaces and quotes": ' it\'s "é"\\ 日本\n',
    "not UTF-8": os.fsdecode(b"caf\xe9"),
    "the longest": "x" * 255,
    "Orbax's own": "a.orbax-checkpoint-tmp-1.__lock",
}


@pytest.mark.parametrize("name", NAMES)
def test_any_name_works_for_checkpoints_and_exports(tmp_path, name):
    folder = tmp_path / NAMES[name] / NAMES[name]
    for seed in (0, 1):
        ap.save(folder, tree := {"w": jnp.asarray(normal(3, seed=seed)), "name": "a"})
    assert_same(ap.restore(folder, tree)["w"], tree["w"], 0)
    assert_same(ap.restore(folder.rename(tmp_path / "plain"))["w"], tree["w"], 0)
    for _ in range(2):
        ap.export(jnp.dot, tree["w"], tree["w"], path=folder, weights=0, platforms=["cpu"])
    assert_same(ap.load_exported(folder)(tree["w"]), tree["w"] @ tree["w"])
    assert [*folder.parent.iterdir()] == [folder]


def test_the_temporary_folder_may_have_any_name_too(tmp_path, monkeypatch):
    (tmp_path / "job[3]").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "job[3]"))
    ap.save(tmp_path / "c", {"n": 1})
    assert ap.restore(tmp_path / "c", {"n": 0}) == {"n": 1}


def test_a_changed_version_is_damage(tmp_path):
    file = shutil.copytree(VERSION_1.with_name("version_2"), tmp_path / "c") / "autopar.json"
    file.write_text(file.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(ap.CheckpointError, match="is damaged"):
        ap.restore(tmp_path / "c")


def test_a_flipped_bit_in_any_file_is_noticed(tmp_path):
    copy = shutil.copytree(VERSION_1.with_name("version_2"), tmp_path / "c")
    random = np.random.default_rng(0)
    for file in [path for path in copy.rglob("*") if path.is_file()]:
        data = file.read_bytes()
        for _ in range(40 if file.name == "autopar.json" else 1):
            flipped = bytearray(data)
            flipped[random.integers(len(data))] ^= 1 << random.integers(8)
            file.write_bytes(flipped)
            with pytest.raises(ap.CheckpointError, match=file.name):
                ap.restore(copy, odd_tree())
        file.write_bytes(data)


def test_a_save_that_does_not_open_replaces_nothing(tmp_path, monkeypatch):
    ap.save(tmp_path / "c", {"w": np.ones(2)})
    monkeypatch.setattr(PyTreeCheckpointHandler, "finalize", lambda *_: None)
    with pytest.raises(ap.CheckpointError, match="Could not save"):
        ap.save(tmp_path / "c", {"w": np.zeros(2)})
    assert ap.restore(tmp_path / "c")["w"].tolist() == [1, 1] and len([*tmp_path.iterdir()]) == 1


def test_a_save_that_lacks_a_shard_replaces_nothing(tmp_path, monkeypatch):
    class Halved(orbax_io._OnStage):
        @property
        def addressable_shards(self):
            return self._array.addressable_shards[:1]

    async def serialize(self, values, infos, args=None):
        return await original(self, [*map(Halved, values)], infos, args)

    tree = {"w": ap.shard_tensor(normal(4, 4), ap.make_mesh(fsdp=2), [ap.Shard(0)])}
    ap.save(tmp_path / "c", tree)
    original = orbax_io._StageArrays.serialize
    monkeypatch.setattr(orbax_io._StageArrays, "serialize", serialize)
    with pytest.raises(ap.CheckpointError, match="without a part of w"):
        ap.save(tmp_path / "c", tree)
    assert_same(ap.restore(tmp_path / "c", tree), tree, 0)


def test_keys_with_slashes_keep_their_own_arrays_or_are_refused(tmp_path):
    keys = ["a", "a/b", "a//b", "./a", "/a", "a/0", "a/.zarray", "b/", "mlp/~/linear_0", "", ".."]
    ap.save(tmp_path / "c", tree := {key: np.full(2, i) for i, key in enumerate(keys)})
    assert_same(ap.restore(tmp_path / "c", tree), tree, 0)
    for pair in (["a", "a/"], ["a/", "a//"], ["", "/"]):
        with pytest.raises(ap.ArgumentError, match="would share one array"):
            ap.save(tmp_path / "c", dict.fromkeys(pair, 1))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "uint2", "float4_e2m1fn", "float8_e4m3"])
def test_narrow_dtypes_come_back(tmp_path, dtype):
    host = (np.arange(8) % 4).astype(jnp.dtype(dtype))
    rows = jax.NamedSharding(ap.make_mesh(fsdp=2).to_jax(), jax.P("fsdp"))
    ap.save(tmp_path / "c", tree := [host, jnp.asarray(host), jax.device_put(host, rows)])
    assert ap.restore(tmp_path / "c", tree)[2].sharding == rows
    for leaf in (*ap.restore(tmp_path / "c", tree), *ap.restore(tmp_path / "c")):
        assert leaf.dtype == host.dtype and np.asarray(leaf).tolist() == host.tolist()


def test_processes_fail_together_and_then_go_on(tmp_path):
    out, err, status = finish(launch("tests/runtime/scripts/failing_saves.py", tmp_path), 120)
    assert status == 0, err
    for process in (0, 1):
        lines = [line for line in out.splitlines() if line.startswith(f"[{process}] case")]
        expected = [
            "does not see the files of process 0",
            "does not see the files of process 0",
            "disk is full",
            "no rename",
            "does not match its checksum",
        ]
        assert len(lines) == len(expected), out
        assert all(words in line for words, line in zip(expected, lines, strict=True)), out
