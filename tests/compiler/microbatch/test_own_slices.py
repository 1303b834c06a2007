"""Steps that slice their own batch, and batches whose leaves differ in length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopar as ap
from tests.oracle import (
    assert_exact,
    assert_same,
    gradient_step,
    matmul_flops,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    parallel,
    sgd_step,
    stages_of,
    total_flops,
)

PARAMS, BATCH = mlp(batch=48)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sliced(batch):
    return jax.tree.map(lambda x: x.reshape(3, -1, *x.shape[1:]), batch)


def added(total, params, part):
    return jax.tree.map(jnp.add, total, jax.grad(mlp_loss)(params, part))


def scanned(params, batch):
    zeros = jax.tree.map(jnp.zeros_like, params)
    return lax.scan(lambda total, part: (added(total, params, part), None), zeros, sliced(batch))[0]


def counted(params, batch):
    def body(i, total):
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, 16 * i, 16), batch)
        return added(total, params, part)

    return lax.fori_loop(0, 3, body, jax.tree.map(jnp.zeros_like, params))


def mapped(params, batch):
    def loss_fn(params):
        return (lax.map(lambda x: mlp_apply(params, x), batch["x"], batch_size=16) ** 2).mean()

    return jax.value_and_grad(loss_fn)(params)


def updated_in_a_scan(params, batch):
    order = jax.random.permutation(jax.random.key(0), 48)
    return lax.scan(sgd_step, params, sliced(jax.tree.map(lambda x: x[order], batch)))


def updated_in_python(params, batch):
    for x, y in zip(*sliced(batch).values(), strict=True):
        params, loss = sgd_step(params, {"x": x, "y": y})
    return params, loss


@pytest.mark.parametrize("fn", [scanned, counted, mapped, updated_in_a_scan, updated_in_python])
@pytest.mark.parametrize(
    "layout", [{"dp": 4}, {"fsdp": 4}, {"pp": 2, "dp": 2}, {"pp": 2, "dp": 2, "micro": 2}], ids=str
)
@pytest.mark.wide(6)
def test_own_slices_are_split_and_pipelined(fn, layout):
    plan = assert_exact(fn, PARAMS, BATCH, **layout)
    whole = matmul_flops(jax.make_jaxpr(fn)(PARAMS, BATCH).jaxpr)
    assert total_flops(plan) * layout.get("micro", 1) <= whole
    if "pp" in layout:
        assert stages_of(plan, "params.{}.w", 4)[::3] == [(0, 1), (2, 3)]


def test_with_no_mesh_a_batch_may_arrive_split():
    mesh = ap.make_mesh(data=8).to_jax()
    batch = jax.device_put(BATCH, jax.NamedSharding(mesh, jax.P("data")))
    assert_same(ap.parallelize(scanned)(PARAMS, batch), jax.jit(scanned)(PARAMS, BATCH))


def graph_loss(params, batch):
    nodes = batch["nodes"]
    for layer in params:
        messages = jnp.tanh((nodes[batch["senders"]] + batch["edges"]) @ layer["w"])
        nodes = nodes + jax.ops.segment_sum(messages, batch["receivers"], len(nodes)) @ layer["w"]
    return ((jax.ops.segment_sum(nodes, np.arange(17) % 3, 3) - batch["labels"]) ** 2).mean()


GRAPH = {"nodes": normal(17, 16), "edges": normal(64, 16), "labels": normal(3, 16)}
GRAPH |= dict(
    zip(("senders", "receivers"), np.random.default_rng(0).integers(0, 17, (2, 64)), strict=True)
)


@pytest.mark.parametrize("axes", [{"dp": 4}, {"fsdp": 2}, {"pp": 2, "dp": 2}], ids=str)
def test_a_packed_graphs_leaves_may_differ_in_length(axes):
    fn = gradient_step(graph_loss)
    plan = assert_exact(fn, PARAMS, GRAPH, **axes)
    assert total_flops(plan) <= 1.3 * matmul_flops(jax.make_jaxpr(fn)(PARAMS, GRAPH).jaxpr)
    with pytest.raises(ap.BatchError, match="With micro-batches, all the leaves"):
        parallel(fn, 2, **axes).plan(PARAMS, GRAPH)
