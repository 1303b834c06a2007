import jax.numpy as jnp
import numpy as np
import pytest

import autopar as ap
from autopar.resharding import search
from autopar.resharding.search import find_moves
from tests.resharding.pieces import assert_holds, random_attr, run, scatter

MESHES = [
    ap.make_mesh(x=4),
    ap.make_mesh(x=2, y=3),
    ap.make_mesh(x=4, y=2),
    ap.make_mesh(x=2, y=2, z=2),
]


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.wide(6)
def test_random_layouts_on_one_mesh_agree_with_numpy(seed):
    assert_random_reshard(np.random.default_rng(seed), *[MESHES[seed % len(MESHES)]] * 2)


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.wide(8)
def test_random_layouts_across_meshes_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    shapes = [(1,), (2,), (3,), (4,), (2, 2), (2, 2), (2, 3), (2, 2, 2)]
    shapes = [shapes[i] for i in rng.integers(len(shapes), size=2)]
    assert_random_reshard(
        rng, *(ap.ProcessMesh(rng.permutation(8)[: np.prod(s)].reshape(s)) for s in shapes)
    )


def assert_random_reshard(rng, *meshes):
    shape = tuple(
        int(n) for n in rng.choice([5, 12, 24, 24, 1, 0], rng.integers(4), p=[0.19] * 5 + [0.05])
    )
    dtype = rng.choice([np.float32, np.int32, np.bool_, jnp.bfloat16])
    kinds = ["sum", "max", "min"] + ["avg"] * (dtype == np.float32)
    src, dst = (random_attr(rng, mesh, shape, kinds) for mesh in meshes)
    whole = np.asarray(rng.integers(-2, 3, shape)).astype(dtype)
    assert_holds(run(scatter(whole, src, rng), src, dst, shape), dst, whole)


@pytest.mark.parametrize("kind", ["max", "min"])
def test_max_and_min_keep_a_nan(kind):
    terms = np.array([[1, -0.0, -np.inf], [np.nan, -2, 3], [3, -1, 2], [2, -3, np.inf]], np.float32)
    src, dst = (ap.TensorDistAttr(MESHES[0], [None], partial) for partial in ({"x": kind}, ()))
    np.testing.assert_array_equal(run(terms, src, dst, (3,))[0], getattr(np, kind)(terms, 0))


@pytest.mark.parametrize(
    ("src", "dst", "moves"),
    [
        ([["x", None]], [[None, "x"]], ["s_to_s"]),
        ([[None, None], ["x"]], [["x", None]], ["p_to_s"]),
        ([[None, None], ["x", "y"]], [[None, None]], ["p_to_r"]),
        ([[None, None], ["x"]], [["y", None]], ["r_to_s", "p_to_r"]),
        ([[("x", "y"), None]], [[None, None]], ["s_to_r"]),
        ([[("x", "y"), None]], [[("y", "x"), None]], ["permute"]),
    ],
)
def test_the_search_sends_the_least(src, dst, moves):
    src, dst = (ap.TensorDistAttr(MESHES[2], *args) for args in (src, dst))
    assert [move.func.name for move in find_moves(src, dst, (8, 8))] == moves


def test_crossing_moves_have_their_names():
    mesh = ap.make_mesh(x=2, y=2)
    whole, first, second = (ap.TensorDistAttr(m, ["y"]) for m in (mesh, mesh[0], mesh[1]))
    partial = ap.TensorDistAttr(mesh[0], [None], ["y"])
    assert ap.choose_reshard_func(first, second).name == "same_status"
    assert ap.choose_reshard_func(whole, second).name == "global_to_sub_mesh"
    assert ap.choose_reshard_func(second, whole).name == "sub_to_global"
    assert ap.choose_reshard_func(first, first).name == "identity"
    replicated = ap.TensorDistAttr(mesh[1], [None])
    assert ap.choose_reshard_func(partial, replicated).name == "p_to_s + same_status + s_to_r"


def test_when_nothing_fits_the_error_shows_both_attrs():
    src, dst = ap.TensorDistAttr(MESHES[0], ["x"]), ap.TensorDistAttr(MESHES[1], ["y", None])
    with pytest.raises(ap.LayoutError, match=r"from TensorDistAttr\(\[x\] on .* to .*\[y, -\] on"):
        ap.choose_reshard_func(src, dst)


def test_the_search_across_meshes_of_four_axes_is_bounded(monkeypatch):
    expanded, neighbours = [], search._neighbours
    monkeypatch.setattr(search, "_neighbours", lambda *a: expanded.append(a) or neighbours(*a))
    here, there = (ap.ProcessMesh(np.arange(16).reshape(2, 2, 2, 2) + k) for k in (0, 16))
    src = ap.TensorDistAttr(here, ["d1", None, "d0", "d3"], ["d2"])
    found = ap.choose_reshard_func(src, ap.TensorDistAttr(there, [None, "d3", "d2", None]))
    assert len(expanded) <= 400 and found.sent == 5 * np.prod(found.shape)
