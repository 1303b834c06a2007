import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import Partial, Replicate, Shard
from tests.oracle import assert_exact, assert_same, gradient_step, normal, parallel, traffic
from tests.resharding.pieces import random_attr

MESH = ap.make_mesh(dp=2, tp=2)
X, UP, DOWN = normal(8, 4, 6), normal(6, 12) / 3, normal(12, 6) / 3


def test_on_arrays():
    x = ap.shard_tensor(X, MESH, [Shard(0), Shard(2)])
    assert x.addressable_shards[0].data.shape == (4, 4, 3)
    y = ap.reshard(x, ap.ProcessMesh([7, 5], ["z"]), P(None, "z"))
    assert [(s.device.id, s.data.shape) for s in y.addressable_shards] == [
        (7, (8, 2, 6)),
        (5, (8, 2, 6)),
    ]
    assert_same(ap.reshard(y, MESH, [Partial(), Shard(1)]), X, rtol=0)


def test_under_plain_jit_they_do_nothing():
    def fn(x):
        return ap.reshard(
            x * ap.shard_tensor(X, MESH, P("dp")), ap.make_mesh(z=64), [Shard(0)]
        ).sum()

    gradient = jax.jit(jax.grad(fn))(X)
    assert_same(gradient, X, rtol=0)
    assert len(gradient.devices()) == 1


def block(params, x):
    up = ap.shard_tensor(params["up"], MESH, [Replicate(), Shard(1)])
    return jnp.tanh(x @ up) @ params["down"]


TRANSFORMS = {
    "grad": block,
    "remat": jax.checkpoint(block),
    "vmap": jax.vmap(block, (None, 0)),
    "scan": lambda p, x: lax.scan(lambda x, _: (block(p, x), None), x, length=1)[0],
    "jit": jax.jit(block),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_weight_annotation_under_a_transformation(name):
    fn = gradient_step(lambda params, batch: (TRANSFORMS[name](params, batch) ** 2).mean())
    plan = assert_exact(fn, {"up": UP, "down": DOWN}, X, micro=2, dp=2, tp=2)
    assert [str(plan.layouts[f"params.{w}"]) for w in ("up", "down")] == ["[-, tp]", "[tp, -]"]
    reductions = 4 if name == "scan" else 2  # A scan also finds the cotangent of its first carry.
    assert traffic(plan) == {("all_reduce", "tp"): reductions, ("all_reduce", "dp"): 3}


def test_under_vmap_the_mapped_dimension_stays_split():
    def example(x):
        return jnp.sin(ap.shard_tensor(x, MESH, [Replicate(), Shard(0)]))

    plan = assert_exact(lambda batch: jax.vmap(example)(batch), X, dp=2, tp=2)
    assert plan.out_shardings.spec == P("dp", "tp", None) and not plan.collectives


def test_sequence_parallel_by_annotation():
    def fn(params, batch):
        x = ap.reshard(batch, MESH, [Shard(0), Shard(1)])
        y = block(params, ap.reshard(jax.nn.standardize(x), MESH, [Shard(0), Replicate()]))
        return x + y

    plan = assert_exact(fn, {"up": UP, "down": DOWN}, X, dp=2, tp=2)
    assert traffic(plan) == {("all_gather", "tp"): 1, ("reduce_scatter", "tp"): 1}


def test_five_over_four_is_padded_inside_a_program():
    mesh = ap.make_mesh(tp=4)

    def fn(x):
        x = ap.shard_tensor(x, mesh, [Shard(0)])
        return jnp.exp(x).sum(0), x.max(), x.T @ x, x * 2

    plan = assert_exact(fn, -np.abs(normal(5, 3)), tp=4)
    assert "f32[2,3] = exp" in str(plan.program(0).jaxpr)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.wide(6)
def test_random_reshards_inside_a_program(seed):
    rng = np.random.default_rng(seed)
    shape = [(4, 6), (5, 8), (0, 4), (8,), ()][seed % 5]
    data = jnp.asarray(rng.integers(0, 5, shape))
    keys = jax.random.split(jax.random.key(seed), shape)
    x = [data * 1.0, data.astype(jnp.bfloat16), data > 2, keys][seed % 4]
    shapes = [[(2,), (4,), (2, 2), (2, 3), (8,)][i] for i in rng.integers(5, size=3)]
    meshes = [ap.ProcessMesh(rng.permutation(8)[: np.prod(s)].reshape(s)) for s in shapes]
    attrs = [random_attr(rng, m, shape, ["sum", "max"] * (seed % 4 != 3), False) for m in meshes]

    def fn(x):
        for attr in attrs:
            x = ap.reshard(x, attr.mesh, attr.placements if attr.partial else attr.spec)
        return x

    attrs = [
        ap.TensorDistAttr(a.mesh, [*map(sorted, a.dims_mapping)], a.partial) if a.partial else a
        for a in attrs
    ]
    result = parallel(fn, all=8)(x)
    assert_same(result, x, rtol=0)
    assert {device.id for device in result.devices()} == set(meshes[-1].process_ids)


@pytest.mark.parametrize("spelling", ["named", "bare", "ambient"])
@pytest.mark.wide(2)
def test_sharding_constraints(spelling):
    spec = P(P.UNCONSTRAINED, None, "tp")
    sharding = NamedSharding(MESH.to_jax(), spec) if spelling == "named" else spec

    def loss_fn(params, batch, constrain=lambda h: lax.with_sharding_constraint(h, sharding)):
        h = constrain(batch @ params["up"])
        return (
            jnp.linalg.solve(params["up"][:, :6], jnp.ones(6)) * (jnp.tanh(h) @ params["down"])
        ).mean()

    params, step = (
        {"up": UP + np.eye(6, 12), "down": DOWN},
        parallel(gradient_step(loss_fn), 2, dp=2, tp=2),
    )
    expected = jax.jit(gradient_step(lambda p, b: loss_fn(p, b, lambda h: h)))(params, X)
    with jax.set_mesh(MESH.to_jax() if spelling == "ambient" else None):
        assert_same(step(params, X), expected)
        assert step.plan(params, X).layouts["params.down"].spec == P("tp", None)
        ap.check(step, params, X)


def test_arrays_that_were_placed_beforehand_keep_their_layout():
    up = ap.shard_tensor(UP, MESH, [Replicate(), Shard(1)])
    plan = assert_exact(lambda up, down, batch: batch @ up @ down, up, DOWN, X, dp=2, tp=2)
    assert plan.in_shardings[0] == up.sharding and plan.layouts["down"].spec == P("tp", None)


@pytest.mark.parametrize("logical", [False, True])
def test_linen_metadata(logical):
    init = nn.initializers.lecun_normal()
    if logical:
        init = nn.with_logical_partitioning(init, ("in", "mlp"), rules=[("mlp", "tp")])
    else:
        init = nn.with_partitioning(init, ("absent", "tp"))
    model = nn.Sequential([nn.Dense(12, kernel_init=init), nn.tanh, nn.Dense(6)])
    fn = gradient_step(lambda params, batch: (model.apply(params, batch) ** 2).mean())
    layouts = assert_exact(fn, model.init(jax.random.key(0), X), X, dp=2, tp=2).layouts
    kernels = [str(layouts[f"params.params.layers_{i}.kernel"]) for i in (0, 2)]
    assert kernels == ["[-, tp]", "[tp, -]"]


def test_nnx_metadata_and_patterns_that_override_it():
    def fn(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda model: (model(batch) ** 2).mean())(model))

    with nnx.use_eager_sharding(False):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "tp"))
        model = nnx.Linear(6, 12, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
        for shardings, spec in (None, P(None, "tp")), ({"*.kernel": P("tp")}, P("tp", None)):
            step = parallel(fn, shardings=shardings, tp=2)
            assert step.plan(model, optimizer, X).layouts["model.kernel"].spec == spec
            ap.check(step, model, optimizer, X)


@pytest.mark.parametrize(
    ("mesh", "placements", "cause"),
    [
        (MESH, P("tp", "tp"), "'tp' is used twice"),
        (MESH, P("mp"), "Unknown mesh axis 'mp'"),
        (MESH, [Shard(0)], r"\(dp=2, tp=2\) needs 2 placements, one per axis, but got 1"),
        (MESH, [Shard(3), Replicate()], "does not fit a tensor of 3 dimensions"),
        (MESH, ["dp", "tp"], "Expected Shard"),
        (ap.ProcessMesh([4, 9], ["z"]), P(), "has device 9, which the step's mesh"),
        (ap.make_mesh(pp=2), [Shard(0)], "pp holds stages"),
    ],
)
def test_an_impossible_request_names_the_line_and_the_cause(mesh, placements, cause):
    def fn(x):
        return ap.shard_tensor(x, mesh, placements)

    with pytest.raises(ap.LayoutError, match=f"py:{fn.__code__.co_firstlineno + 1}: .*{cause}"):
        parallel(fn, dp=1, tp=8).plan(X)


def test_an_array_must_divide():
    with pytest.raises(
        ap.LayoutError, match=r"test_annotations.py:\d+: Dimension 0 .*\(5,\).* 4 dev"
    ):
        ap.shard_tensor(np.ones(5), ap.make_mesh(x=4), [Shard(0)])


@pytest.mark.parametrize("spec", [P("nowhere"), P("dp", "dp")], ids=str)
def test_an_impossible_constraint_names_its_line(spec):
    step = parallel(lambda batch: jax.lax.with_sharding_constraint(batch, spec), dp=2)
    with pytest.raises(ap.LayoutError, match=rf"test_annotations.py:\d+: .*{spec[0]}"):
        step.plan(normal(4, 4))
