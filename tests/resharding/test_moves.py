import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.resharding.lowering import lower_move
from autopar.resharding.search import find_moves
from tests.resharding.pieces import assert_holds, random_attr, scatter

MESHES = [
    ap.make_mesh(x=4),
    ap.make_mesh(x=2, y=3),
    ap.make_mesh(x=4, y=2),
    ap.make_mesh(x=2, y=2, z=2),
]


def run(pieces, src, dst, shape):
    def move(x):
        x = x.reshape(x.shape[len(src.mesh.shape) :])
        for step in find_moves(src, dst, shape):
            x = lower_move(step, x, shape)
        return x.reshape((1,) * len(src.mesh.shape) + x.shape)

    spec, mesh = P(*src.mesh.dim_names), src.mesh.to_jax()
    return jax.jit(jax.shard_map(move, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(
        pieces
    )


@pytest.mark.parametrize("seed", range(120))
def test_random_layouts_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    mesh = MESHES[seed % len(MESHES)]
    shape = tuple(int(n) for n in rng.choice([5, 12, 24, 24, 1], rng.integers(4)))
    dtype = rng.choice([np.float32, np.int32, np.bool_, jnp.bfloat16])
    kinds = ["sum", "max", "min"] + ["avg"] * (dtype == np.float32)
    src, dst = (random_attr(rng, mesh, shape, kinds) for _ in range(2))
    whole = np.asarray(rng.integers(-2, 3, shape)).astype(dtype)
    assert_holds(np.asarray(run(scatter(whole, src, rng), src, dst, shape)), dst, whole)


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
    ],
)
def test_the_search_sends_the_least(src, dst, moves):
    src, dst = (ap.TensorDistAttr(MESHES[2], *args) for args in (src, dst))
    assert [move.func.name for move in find_moves(src, dst, (8, 8))] == moves
