import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.layout.attrs import storable

MESH = ap.make_mesh(x=2, y=4)


def test_three_spellings_of_one_layout():
    attr = ap.TensorDistAttr(MESH, [None, ("x", "y")])
    assert attr == ap.TensorDistAttr.from_spec(MESH, P(None, ("x", "y")), 2)
    assert attr == ap.TensorDistAttr.from_placements(MESH, [ap.Shard(1), ap.Shard(-1)], 2)
    assert (attr.spec, attr.placements) == (P(None, ("x", "y")), [ap.Shard(1), ap.Shard(1)])
    assert attr == ap.TensorDistAttr(MESH, [-1, (0, 1)]) and attr.dims_mapping == ((), ("x", "y"))
    assert attr.local_shape((3, 17)) == (3, 3)


def test_a_spelling_that_would_lose_something_is_refused():
    with pytest.raises(ap.LayoutError, match=r"Placements cannot express \[y\*x\]"):
        _ = ap.TensorDistAttr(MESH, [("y", "x")]).placements
    with pytest.raises(ap.LayoutError, match=r"cannot express \[-\] max\(y\)"):
        _ = ap.TensorDistAttr(MESH, [None], {"y": "max"}).spec
    with pytest.raises(ap.LayoutError, match="depend on their order"):
        ap.TensorDistAttr(MESH, [], {"x": "max", "y": "sum"})


@pytest.mark.parametrize(("shape", "spec"), [((5, 8), P(None, "y")), ((5, 7), P(None, None))])
def test_an_array_that_does_not_divide_is_stored_another_way(shape, spec):
    assert storable(ap.TensorDistAttr(MESH, ["y", None]), shape).spec == spec
