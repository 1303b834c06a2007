import jax
import pytest

import autopar as ap


def test_round_trip_through_a_jax_mesh():
    mesh = ap.ProcessMesh([[6, 1], [3, 4]], ["x", "y"])
    assert mesh.to_jax().devices[0, 0] == jax.devices()[6]
    assert ap.ProcessMesh.from_jax(mesh.to_jax()) == mesh


def test_merging():
    mesh, other = ap.ProcessMesh([[3, 2], [1, 0]], ["x", "y"]), ap.ProcessMesh([7, 2], ["x"])
    assert ap.merge_meshes([mesh, mesh]) == mesh
    assert ap.merge_meshes([mesh, other]) == ap.ProcessMesh([0, 1, 2, 3, 7], ["merged"])


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: ap.make_mesh(), "at least one axis"),
        (lambda: ap.make_mesh(dp=-1), "size of dp must be a positive integer"),
        (lambda: ap.ProcessMesh([0, 0], ["x"]), "each device once"),
        (lambda: ap.ProcessMesh([[0, 1], [2]], ["x", "y"]), "rectangle"),
        (lambda: ap.ProcessMesh([0.5], ["x"]), "non-negative integers"),
        (lambda: ap.ProcessMesh([[0], [1]], ["x", "x"]), "2 different names"),
    ],
)
def test_bad_meshes(build, match):
    with pytest.raises(ap.MeshError, match=match):
        build()


def test_sub_meshes_by_index_and_by_name():
    mesh = ap.ProcessMesh([[[7, 6], [5, 4]], [[3, 2], [1, 0]]], ["pp", "dp", "tp"])
    assert (
        mesh[1] == mesh[-1] == mesh.select(pp=1) == ap.ProcessMesh([[3, 2], [1, 0]], ["dp", "tp"])
    )
    assert mesh[:, 1, 1:] == mesh.select(tp=[1], dp=1) == ap.ProcessMesh([[4], [0]], ["pp", "tp"])
    assert mesh["tp"] == ap.ProcessMesh([7, 6], ["tp"]) and mesh["dp", "tp"] == mesh[0]
    assert mesh[0, 1, 0] == ap.ProcessMesh([5], ["tp"]) and list(mesh) == [mesh[0], mesh[1]]
    for key, match in (2, "no index 2 along pp"), ("tq", "axis 'tq'"), ((0,) * 4, "too few"):
        with pytest.raises(ap.MeshError, match=match):
            mesh[key]
