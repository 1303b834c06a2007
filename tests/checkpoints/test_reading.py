"""Reading a part of a checkpoint, and checkpoints that Orbax wrote by itself."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import autopar as ap
from tests.oracle import assert_same, normal


def state(seed):
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(seed))
    params = {"w": jnp.asarray(normal(4, 4, seed=seed), "bfloat16"), "b": normal(2, seed=seed)}
    return {
        "params": params,
        "model": nnx.state(model),
        "opt_state": optax.adam(0.1).init(jax.tree.map(jnp.asarray, params)),
        "key": jax.random.key(seed),
        "step": seed,
    }


def by_rows(x):
    return jax.device_put(x, jax.NamedSharding(ap.make_mesh(tp=2).to_jax(), jax.P("tp")))


def save_standard(folder, tree):
    with ocp.StandardCheckpointer() as writer:
        writer.save(folder, tree)
    return folder


def save_managed(folder, tree):
    with ocp.CheckpointManager(folder) as manager:
        items = {"state": ocp.args.StandardSave(tree), "notes": ocp.args.JsonSave({"a": 1})}
        manager.save(7, args=ocp.args.Composite(**items))
    return folder / "7"


def save_ours(folder, tree):
    ap.save(folder, tree)
    return folder


@pytest.mark.parametrize("save", [save_ours, save_standard, save_managed])
def test_whole_or_in_part_into_any_layout(tmp_path, save):
    folder = save(tmp_path / "c", tree := state(1))
    assert_same(ap.restore(folder, state(2)), tree, 0)
    assert_same(ap.restore(folder)["params"], tree["params"], 0)

    everywhere = jax.NamedSharding(ap.make_mesh(tp=2).to_jax(), jax.P())
    like = {
        "params": {"w": by_rows(state(2)["params"]["w"])},
        "key": jax.device_put(jax.random.key(2), everywhere),
    }
    found = ap.restore(folder, like, partial=True)
    assert_same(found, {"params": {"w": tree["params"]["w"]}, "key": tree["key"]}, 0)
    assert jax.tree.all(jax.tree.map(lambda x, y: x.sharding == y.sharding, found, like))
    model = ap.restore(folder, {"model": nnx.Linear(4, 4, rngs=nnx.Rngs(2))}, partial=True)["model"]
    assert_same(model.kernel[...], tree["model"]["kernel"][...], 0)

    with pytest.raises(ap.CheckpointError, match=r"it also has .* partial=True"):
        ap.restore(folder, like)
    with pytest.raises(ap.CheckpointError, match=r"it lacks params\.v"):
        ap.restore(folder, {"params": {"v": 1.0}}, partial=True)
    with pytest.raises(ap.CheckpointError, match=r"bfloat16\[4,4\] there, but float32\[4,4\]"):
        ap.restore(folder, {"params": {"w": normal(4, 4)}}, partial=True)


def test_a_part_needs_a_likeness(tmp_path):
    with pytest.raises(ap.ArgumentError, match="partial=True needs like"):
        ap.restore(tmp_path, partial=True)


def test_orbax_folders_that_are_no_single_whole_tree(tmp_path):
    tree = {"w": np.ones(2)}
    with ocp.CheckpointManager(tmp_path / "m") as manager:
        items = dict.fromkeys("ab", ocp.args.StandardSave(tree))
        manager.save(1, args=ocp.args.Composite(**items))
    with pytest.raises(ap.CheckpointError, match="name one, such as 1"):
        ap.restore(tmp_path / "m")
    with pytest.raises(ap.CheckpointError, match="has the trees a, b"):
        ap.restore(tmp_path / "m/1")
    assert_same(ap.restore(tmp_path / "m/1/b"), tree, 0)

    draft = shutil.copytree(tmp_path / "m/1", tmp_path / "1.orbax-checkpoint-tmp")
    (draft / "commit_success.txt").unlink(missing_ok=True)
    with pytest.raises(ap.CheckpointError, match="Orbax did not finish"):
        ap.restore(draft / "a")
    with pytest.raises(ap.CheckpointError, match="is no checkpoint, so it is left alone"):
        ap.save(tmp_path / "m/1", tree)
