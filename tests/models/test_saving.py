"""Writing Hugging Face's format shard by shard, and over an earlier model."""

import json
import os
import shutil
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopar as ap
from models import hub
from models.llama import load_llama, save_llama
from tests.models.checkpoints import FAMILIES, llama
from tests.oracle import assert_same

WHOLE, HALF, THIRD = 10**6, 15_000, 10_000


@pytest.fixture
def like(tmp_path):
    (tmp_path / "like").mkdir()
    checkpoint = llama()
    checkpoint.config["torch_dtype"] = "float32"
    return checkpoint.write(tmp_path / "like")


@pytest.fixture
def params(like):
    return jax.tree.map(np.asarray, load_llama(like)[1])


def filled(params, number):
    return jax.tree.map(lambda x: np.full_like(x, number), params)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def shard_files(count):
    return [f"model-0000{i + 1}-of-0000{count}.safetensors" for i in range(count)]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_saves_the_tensors_that_it_loaded(name, tmp_path):
    original = FAMILIES[name]()
    _, params = load_llama(original.write(tmp_path))
    save_llama(params, tmp_path / "saved", tmp_path, max_shard_bytes=THIRD)
    assert_same(ap.gather(ap.open_safetensors(tmp_path / "saved")), original.tensors, 0)


def test_files_and_their_sizes(params, like, tmp_path):
    for name in ("chat_template.jinja", "tokenizer.json", "tokenizer.model", "README.md"):
        (like / name).write_text(name)
    halved = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    save_llama(halved, out := tmp_path / "out", like, max_shard_bytes=THIRD // 2)
    others = ["chat_template.jinja", "config.json", hub.INDEX, "tokenizer.json", "tokenizer.model"]
    assert names(out) == sorted([*others, *shard_files(3)])
    assert hub.read_json(out / "config.json")["torch_dtype"] == "bfloat16"
    total = sum(x.nbytes for x in jax.tree.leaves(halved))
    assert hub.read_json(out / hub.INDEX)["metadata"] == {"total_size": total}
    assert_same(load_llama(out, param_dtype=None)[1], halved, 0)


@pytest.mark.parametrize("write", [True, False])
def test_every_process_fetches_alike_and_holds_one_shard(write, params, like, tmp_path):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    alive, order = [], []

    def fetch(leaf):
        # Once transposed, this array needs no copy, so it is the one that the shard holds.
        array = np.ones(leaf.shape, leaf.dtype, order="C" if leaf.shape == (11, 24) else "F")
        alive.append(weakref.ref(array))
        order.append(id(leaf))
        assert sum(x().nbytes for x in alive if x() is not None) <= THIRD + array.nbytes
        return array

    save_llama(shapes, tmp_path / "out", like, fetch=fetch, max_shard_bytes=THIRD, write=write)
    assert order == [id(x) for x in jax.tree.leaves(shapes)]
    assert (tmp_path / "out").exists() == write


def test_parameters_of_another_model_are_refused(params, like, tmp_path):
    for edited, message in [
        (params | {"lora": np.ones(3)}, r"has \(3,\) at lora, but the model in .* has nothing"),
        (params | {"norm": {}}, r"has nothing at norm\.scale"),
        (params | {"norm": {"scale": np.ones(5)}}, r"has \(5,\) at norm\.scale, .* has \(24,\)"),
    ]:
        with pytest.raises(hub.CheckpointError, match=message):
            save_llama(edited, tmp_path / "out", like)
    with pytest.raises(ValueError, match="max_shard_bytes=0"):
        save_llama(params, tmp_path / "out", like, max_shard_bytes=0)
    assert not (tmp_path / "out").exists()


def test_a_failed_save_leaves_the_folder_as_it_was(params, like, tmp_path):
    save_llama(params, out := tmp_path / "out", like)
    with pytest.raises(hub.CheckpointError, match=r"params has \(1,\) at"):
        save_llama(params, out, like, fetch=lambda leaf: np.ones(1))
    assert names(out) == ["config.json", hub.WEIGHTS]
    assert_same(load_llama(out)[1], params, 0)


def test_only_stale_files_go_even_without_hard_links(params, like, tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    (out := tmp_path / "out").mkdir()
    llama().write(out, shards=2)
    for name in ("tokenizer.json", "adapter.safetensors", "notes.txt"):
        (out / name).write_text("{}")
    save_llama(params, out, like)
    assert names(out) == ["adapter.safetensors", "config.json", hub.WEIGHTS, "notes.txt"]


def snapshots(save, folder, monkeypatch):
    """Copies of `folder` as a kill would leave it, before each file is renamed or removed."""
    found = []

    def watched(change):
        def run(*args, **options):
            found.append(shutil.copytree(folder, folder.with_name(f"killed-{len(found)}")))
            return change(*args, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        save()
    return found


def numbers_in(folder):
    """The numbers in the weights, by each of the two readers. transformers reads as the first."""
    readers = hub.Weights(folder, ""), ap.open_safetensors(folder)
    assert [len(tensors) for tensors in readers] == [len(llama().tensors)] * 2
    return [{float(tensor[:].flat[0]) for tensor in tensors.values()} for tensors in readers]


@pytest.mark.parametrize(
    ("before", "after", "files"),
    [
        (WHOLE, WHOLE, [hub.WEIGHTS]),
        (HALF, WHOLE, [hub.WEIGHTS]),
        (WHOLE, HALF, [*shard_files(2), hub.INDEX]),
        (HALF, HALF, [*shard_files(2), hub.INDEX]),
        (THIRD, HALF, [*shard_files(2), hub.INDEX]),
    ],
)
def test_a_kill_leaves_the_earlier_model_or_the_new(
    before, after, files, params, like, tmp_path, monkeypatch
):
    def save(number, folder, size=after):
        save_llama(filled(params, number), folder, like, max_shard_bytes=size)

    save(1, out := tmp_path / "out", before)
    killed = snapshots(lambda: save(2, out), out, monkeypatch)
    for folder in killed:
        assert (folder / "config.json").exists()
        assert all(found in ({1}, {2}) for found in numbers_in(folder))
    assert numbers_in(killed[0]) == [{1}, {1}]
    assert numbers_in(out) == [{2}, {2}]
    save(3, again := killed[len(killed) // 2])
    assert numbers_in(again) == [{3}, {3}]
    assert names(again) == names(out) == ["config.json", *files]


def test_a_kill_never_pairs_weights_with_another_saves_config(params, like, tmp_path, monkeypatch):
    def save(number):
        (like / "config.json").write_text(json.dumps(llama().config | {"rope_theta": number}))
        save_llama(filled(params, number), tmp_path / "out", like, max_shard_bytes=HALF)

    save(1)
    for folder in snapshots(lambda: save(2), tmp_path / "out", monkeypatch):
        if not (folder / "config.json").exists():
            (folder,) = folder.glob(".saving-*")
        assert numbers_in(folder) == [{hub.read_json(folder / "config.json")["rope_theta"]}] * 2
