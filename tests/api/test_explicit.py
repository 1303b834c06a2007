"""Explicit sharding, in which an array's type says how it is split."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, auto_axes, reshard
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_same, bytes_on, matmul_flops, normal, total_flops

ROLES = {"data": "dp", "model": "tp", "stage": "pp"}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mesh_of(**sizes):
    return jax.make_mesh((*sizes.values(),), (*sizes,), (AxisType.Explicit,) * len(sizes))


def layer(x, w):
    hidden = jax.nn.gelu(jnp.dot(x, w["up"], out_sharding=P("data", None, "model")))
    return x + jnp.dot(hidden, w["down"], out_sharding=jax.typeof(x).sharding)


def unreduced(x, w):
    terms = jnp.dot(jnp.tanh(x @ w["up"]), w["down"], out_sharding=P("data", unreduced={"model"}))
    return x + reshard(terms, P("data"))


def automatic(x, w):
    return auto_axes(lambda x, w: x + jnp.tanh(x @ w["up"]) @ w["down"], out_sharding=P("data"))(
        x, w
    )


def looped(x, w):
    def body(carry):
        return carry[0] + 1, reshard(carry[1] / 2 + jnp.ones(4, out_sharding=P()).sum(), P("data"))

    x = x + lax.while_loop(lambda c: c[0] < 2, body, (0, lax.stop_gradient(x)))[1] / 10
    return lax.cond(w["up"].sum() < jnp.inf, jax.checkpoint(layer), lambda x, _: x, x, w)


def stepping(layer, is_scanned=False):
    def loss_fn(params, batch):
        x = params["table"].at[batch].get(out_sharding=P("data"))
        if is_scanned:
            stack = jax.tree.map(lambda *xs: jnp.stack(xs), *params["layers"])
            x, _ = lax.scan(lambda x, w: (layer(x, w), None), x, stack)
        for w in () if is_scanned else params["layers"]:
            x = layer(x, w)
        logits = jnp.dot(x, params["table"].T, out_sharding=P("data"))
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch, 32)).mean()

    def step(params, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), loss

    return step


def arguments():
    def weights(i):
        up, down = normal(16, 256, seed=i) / 4, normal(256, 16, seed=i) / 16
        return {
            "up": jax.device_put(up, P(None, "model")),
            "down": jax.device_put(down, P("model")),
        }

    params = {"table": jax.device_put(normal(32, 16) / 4, P()), "layers": [*map(weights, range(4))]}
    return params, jax.device_put(np.arange(32, dtype="int32").reshape(8, 4), P("data"))


@pytest.mark.parametrize("fn", [layer, unreduced, automatic, looped])
@pytest.mark.parametrize("has_mesh", [False, True])
@pytest.mark.wide(6)
def test_results_have_jits_values_and_types(fn, has_mesh):
    with jax.set_mesh(mesh := mesh_of(data=4, model=2)):
        step, jitted = (
            ap.parallelize(stepping(fn), mesh if has_mesh else None),
            jax.jit(stepping(fn)),
        )
        ours, batch = theirs, _ = arguments()
        for _ in range(2):
            (ours, loss), (theirs, expected) = step(ours, batch), jitted(theirs, batch)
        assert_same((ours, loss), (theirs, expected))
        assert jax.tree.map(jax.typeof, (ours, loss)) == jax.tree.map(
            jax.typeof, (theirs, expected)
        )
        assert total_flops(step.plan(ours, batch)) <= 1.1 * matmul_flops(
            jitted.trace(ours, batch).jaxpr.jaxpr
        )
        assert max(ap.check(step, ours, batch).values()) < 1e-5


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("results", ["stages", "mesh"])
@pytest.mark.wide(6)
def test_the_model_pipelines_when_its_mesh_gains_a_stage_axis(results, is_scanned):
    fn, strategy = stepping(layer, is_scanned), {"pipeline": {"accumulate_steps": 2}}
    with jax.set_mesh(mesh := mesh_of(stage=2, data=2, model=2)):
        step = ap.parallelize(fn, mesh, roles=ROLES, strategy=strategy, results=results)
        ours, batch = theirs, _ = arguments()
        for rows in batch, batch, reshard(np.asarray(batch)[:4], P("data")):
            (ours, loss), (theirs, expected) = step(ours, rows), jax.jit(fn)(theirs, rows)
            assert_same(2 * loss, 2 * expected)
        assert_same(ours, theirs)
        plan = step.plan(ours, batch)
        assert any(c.kind == "send" for c in plan.collectives) and not plan.fallbacks
        if results == "mesh":
            assert_same(jax.jit(fn)(ours, batch), jax.jit(fn)(theirs, batch))
        elif not is_scanned:
            assert bytes_on(0, ours) < 0.6 * bytes_on(0, theirs)


def test_small_state_such_as_a_metric_is_on_the_whole_mesh():
    def fn(params, metrics, batch):
        params, loss = stepping(layer)(params, batch)
        return params, {"total": metrics["total"] + loss}

    with jax.set_mesh(mesh := mesh_of(stage=2, data=2, model=2)):
        (params, batch), metrics = arguments(), {"total": jnp.zeros(())}
        found = ap.parallelize(fn, mesh, roles=ROLES)(params, metrics, batch)[1]
        assert_same(found["total"] / 2, jax.jit(fn)(params, metrics, batch)[1]["total"] / 2)


@pytest.mark.parametrize("roles", [{"data": "dp", "more": "fsdp"}, {"data": "fsdp", "more": "dp"}])
def test_fsdp_splits_what_the_types_leave_whole(roles):
    with jax.set_mesh(mesh := mesh_of(data=2, model=2, more=2)):
        step = ap.parallelize(stepping(layer), mesh, roles=roles)
        ours, batch = theirs, _ = arguments()
        for _ in range(2):
            ours, theirs = step(ours, batch)[0], jax.jit(stepping(layer))(theirs, batch)[0]
        assert_same(ours, theirs)
        assert bytes_on(0, ours) == bytes_on(0, theirs) / 2


def test_in_shardings_give_the_types_of_numpy_arguments():
    with jax.set_mesh(mesh := mesh_of(data=4)):
        args, options = (normal(4, 4), normal(8, 4)), {"in_shardings": (P(), P("data"))}
        found = ap.parallelize(lambda w, batch: batch @ w, mesh, **options)(*args)
        assert jax.typeof(found) == jax.typeof(jax.jit(lambda w, x: x @ w, **options)(*args))


def test_unreduced_arguments_and_results():
    def fn(total, w, batch):
        terms = jnp.einsum("bi,bj->ij", batch, batch @ w, out_sharding=P(unreduced={"data"}))
        return total + terms

    with jax.set_mesh(mesh := mesh_of(data=4)):
        w, x = jax.device_put(normal(4, 4), P()), jax.device_put(normal(8, 4), P("data"))
        ours = theirs = jnp.einsum("bi,bj->ij", x, x, out_sharding=P(unreduced={"data"}))
        for _ in range(2):
            ours, theirs = ap.parallelize(fn, mesh)(ours, w, x), jax.jit(fn)(theirs, w, x)
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert_same(reshard(ours, P()), reshard(theirs, P()))


def test_flax_variables_with_logical_axes():
    def create():
        def linear(seed, *axes):
            init = nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)
            return nnx.Linear(64, 64, use_bias=False, kernel_init=init, rngs=nnx.Rngs(seed))

        model = nnx.List([linear(0, None, "hidden"), linear(1, "hidden", None)])
        return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    def fn(model, optimizer, batch):
        def loss_fn(model):
            return (model[1](jnp.tanh(model[0](batch)), out_sharding=P("data")) ** 2).mean()

        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        return loss

    with jax.set_mesh(mesh_of(data=4, model=2)), nnx.logical_axis_rules([("hidden", "model")]):
        ours, theirs, x = create(), create(), jax.device_put(normal(8, 64), P("data"))
        step = ap.parallelize(fn)
        for _ in range(2):
            assert_same(step(*ours, x), nnx.jit(fn)(*theirs, x))
        assert_same(nnx.state(ours), nnx.state(theirs))
        assert_same(ours[0][0](x), theirs[0][0](x))
        assert step.plan(*ours, x).layouts["model.0.kernel"].dims_mapping == ((), ("model",))


def test_a_function_that_leaves_its_types_ambiguous_still_runs():
    with jax.set_mesh(mesh := mesh_of(tp=2)):
        w = jax.device_put(normal(4, 4), P("tp"))
        found = ap.parallelize(lambda w: w.T @ w, mesh)(w)
    assert_same(found, normal(4, 4).T @ normal(4, 4))
