"""`ap.save` and `ap.restore`."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_same, mlp, normal, parallel, run_script, training

TX = optax.adam(0.1)
VERSION_1 = Path(__file__).with_name("version_1")


def odd_tree():
    """Each stored version holds this."""
    return {
        "w": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
        "host": [np.arange(3), np.float32(0.1), np.array([True, False])],
        "keys": (jax.random.key(7), jax.random.split(jax.random.key(1, impl="rbg"), 2)),
        "python": {"step": 2**40, "rate": 0.1, "flag": True, "name": "é"},
        "empty": {"array": jnp.zeros((0, 3)), "none": None, "state": optax.EmptyState()},
        "weak": jnp.asarray(1.5),
    }


def blank(tree):
    def zero(x):
        if isinstance(x, jax.Array):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type)
        return np.zeros_like(x) if isinstance(x, np.ndarray) else type(x)()

    return jax.tree.map(zero, tree)


@pytest.mark.parametrize("stored", [None, *(f"version_{n}" for n in (1, "1_unindexed", 2, 3))])
def test_every_kind_of_leaf_comes_back(tmp_path, stored):
    """Version 1 came out unindexed under a path with brackets."""
    ap.save(tmp_path / "c", tree := odd_tree())
    found = ap.restore(VERSION_1.with_name(stored) if stored else tmp_path / "c", blank(tree))
    assert jax.tree.structure(found) == jax.tree.structure(tree)
    assert repr(jax.tree.leaves(found)) == repr(jax.tree.leaves(tree))


def test_without_a_likeness_it_gives_numpy_arrays():
    found = ap.restore(VERSION_1)
    assert type(found["w"]) is np.ndarray and found["w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert found["python"]["name"] == "é" and found["keys"][0].tolist() == [0, 7]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    params, batch = mlp()
    step = parallel(training(TX), 2, {"*.w": P(None, "tp")}, pp=2, dp=2, tp=2)
    state, path = step(params, TX.init(params), batch)[:2], tmp_path_factory.mktemp("run") / "c"
    ap.save(path, state)
    return path, ap.gather(state), batch


@pytest.mark.parametrize(
    "layout",
    [
        {"fsdp": 8},
        {"pp": 4, "micro": 4, "options": {"executor": "single_program"}},
        {"pp": 2, "micro": 2, "mode": "VPP", "options": {"vpp_degree": 2}},
        {"dp": 1},
    ],
    ids=str,
)
def test_it_restores_under_another_layout(trained, layout):
    path, state, batch = trained
    like = parallel(training(TX), **layout).place(*jax.tree.map(np.zeros_like, state), batch)[:2]
    found = ap.restore(path, like)
    assert_same(found, state, 0)
    assert jax.tree.all(jax.tree.map(lambda x, y: x.sharding == y.sharding, found, like))


def test_plain_orbax_reads_it_on_one_device(trained):
    path, (params, _), _ = trained
    source = f"""
        import sys, jax, jax.numpy as jnp, optax, orbax.checkpoint as ocp
        params = [{{"w": jnp.zeros((16, 16)), "b": jnp.zeros(16)}} for _ in range(4)]
        like = params, optax.adam(1).init(params)
        params, _ = ocp.StandardCheckpointer().restore("{path}", like)
        print(jax.device_count(), "autopar" in sys.modules, params[3]["w"][15].tolist())
    """
    assert run_script(source).strip() == f"1 False {params[3]['w'][15].tolist()}"


def test_nnx_objects_and_a_bare_array(tmp_path):
    def make(seed):
        model = nnx.Sequential(
            nnx.Linear(2, 2, rngs=(rngs := nnx.Rngs(seed))), nnx.Dropout(0.5, rngs=rngs)
        )
        return model, nnx.Optimizer(model, TX, wrt=nnx.Param)

    ap.save(tmp_path / "c", make(0))
    found = ap.restore(tmp_path / "c", like := make(1))
    assert_same(nnx.state(found), nnx.state(make(0)), 0)
    assert_same(nnx.state(like), nnx.state(make(1)), 0)
    ap.save(tmp_path / "c", jnp.arange(3))
    assert ap.restore(tmp_path / "c", jnp.zeros(3, int)).tolist() == [0, 1, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["c"]


def test_an_asynchronous_save_holds_the_values_at_its_start(tmp_path):
    tree = {"device": jnp.ones(1 << 22), "host": np.ones(1 << 22)}
    saving = ap.save(tmp_path / "c", tree, wait=False)
    tree["host"][:] = 0
    jax.jit(lambda x: x * 0, donate_argnums=0)(tree["device"]).block_until_ready()
    saving.result()
    assert all(leaf.all() for leaf in ap.restore(tmp_path / "c").values())


def test_a_crash_between_the_two_renames_leaves_the_old_one(tmp_path):
    ap.save(tmp_path / "c", {"n": 1})
    (tmp_path / "c").rename(tmp_path / ".c.previous")
    (tmp_path / ".c.saving/new").mkdir(parents=True)
    assert ap.restore(tmp_path / "c", {"n": 0}) == {"n": 1}
    ap.save(tmp_path / "c", {"n": 2})
    assert ap.restore(tmp_path / "c", {"n": 0}) == {"n": 2} and len([*tmp_path.iterdir()]) == 1


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_each_damaged_file_is_named(tmp_path, damage):
    copy = shutil.copytree(VERSION_1.with_name("version_3"), tmp_path / "c")
    for file in [path for path in copy.rglob("*") if path.is_file()]:
        data = file.read_bytes()
        file.unlink() if damage == "missing" else file.write_bytes(data[: len(data) // 2])
        with pytest.raises(ap.CheckpointError, match=file.name):
            ap.restore(copy, odd_tree())
        file.write_bytes(data)


def test_a_full_disk_is_named_and_harms_nothing(tmp_path):
    source = f"""
        import resource, signal, numpy as np, autopar as ap
        ap.save("{tmp_path}/c", {{"w": np.ones(4)}})
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        try:
            ap.save("{tmp_path}/c", {{"w": np.random.default_rng(0).random(1 << 16)}})
        except ap.CheckpointError as error:
            print(error)
    """
    assert "the disk is full" in run_script(source)
    assert ap.restore(tmp_path / "c")["w"].tolist() == [1] * 4 and len([*tmp_path.iterdir()]) == 1


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (mlp(width=8)[0], r"0.0.b is float32\[16\] there, but float32\[8\] here"),
        (mlp(depth=5)[0], "it lacks 0.4.b"),
        (mlp(depth=3)[0], "it also has 0.3.b"),
        (jax.tree.map(np.float16, mlp()[0]), r"but float16\[16\] here"),
    ],
)
def test_another_models_checkpoint(trained, params, message):
    with pytest.raises(ap.CheckpointError, match=f"another model.*{message}"):
        ap.restore(trained[0], (params, TX.init(params)))


def test_bad_paths_and_trees(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    newer = shutil.copytree(VERSION_1, tmp_path / "newer") / "autopar.json"
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"version": 4}))
    (gone := jnp.ones(2)).delete()
    for call, message in [
        (lambda: ap.save(tmp_path, [normal(2)]), "is no checkpoint, so it is left alone"),
        (lambda: ap.save(tmp_path / "notes.txt/c", [1]), "Could not save.*Not a directory"),
        (lambda: ap.save("s3://bucket/c", [1]), "is a URL"),
        (lambda: ap.save({"w": 1}, "c"), "Expected the path of a folder"),
        (lambda: ap.save(tmp_path / "c", {"f": print}), "f is a builtin_function"),
        (lambda: ap.save(tmp_path / "c", {"w": gone}), "w holds no data"),
        (lambda: ap.save(tmp_path / "c", {"a.b": 1, "a": {"b": 2}}), "2 leaves have the path a.b"),
        (lambda: ap.restore(tmp_path / "c"), "no checkpoint folder at"),
        (lambda: ap.restore(tmp_path), "name one, such as newer"),
        (lambda: ap.restore(newer.parent), "format version 4"),
    ]:
        with pytest.raises(ap.AutoparError, match=message):
            call()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_users_files_outlive_a_new_save(tmp_path):
    ap.save(tmp_path, {"w": np.zeros(2)})
    (tmp_path / "config.json").write_text("mine")
    ap.save(tmp_path, tree := {"w": np.ones(2)})
    assert (tmp_path / "config.json").read_text() == "mine"
    np.testing.assert_array_equal(ap.restore(tmp_path, tree)["w"], 1)


def test_the_users_files_outlive_a_crash_just_after_a_save(tmp_path, monkeypatch):
    def crash(*_):
        raise KeyboardInterrupt

    ap.save(path := tmp_path / "c", {"w": np.zeros(2)})
    (path / "config.json").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("autopar.checkpoints.manifests.Format.users_entries", crash)
        ap.save(path, {"w": np.ones(2)})
    ap.save(path, tree := {"w": np.full(2, 2.0)})
    assert (path / "config.json").read_text() == "mine" and [*tmp_path.iterdir()] == [path]
    np.testing.assert_array_equal(ap.restore(path, tree)["w"], 2)


def test_a_half_deleted_checkpoint_is_not_taken_for_the_users_files(tmp_path):
    ap.save(path := tmp_path / "c", {"w": np.zeros(2)})
    (tmp_path / ".c.previous/ocdbt.process_1").mkdir(parents=True)
    ap.save(path, {"w": np.ones(2)})
    assert [*tmp_path.iterdir()] == [path] and not (path / "ocdbt.process_1").exists()


def test_keys_come_back_in_their_layout(tmp_path):
    rows = jax.NamedSharding(ap.make_mesh(fsdp=2).to_jax(), P("fsdp"))
    ap.save(tmp_path / "c", keys := jax.device_put(jax.random.split(jax.random.key(0)), rows))
    assert_same(found := ap.restore(tmp_path / "c", keys), keys, 0)
    assert found.sharding == rows
