"""Pipeline stages that the user places by hand, by moving values to sub-meshes."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_exact, assert_same, gradient_step, mlp, mlp_apply, parallel, traffic

PARAMS, BATCH = mlp()
MESH = ap.make_mesh(pp=2, dp=2, tp=2)
TX = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(optax.linear_schedule(1, 0, 9), 0.9))


both_executors = pytest.mark.parametrize("executor", ["jobs", "single_program"])


def train(loss_fn, micro, executor="jobs", **axes):
    """Checks three training steps against one device. Returns the plan."""

    def fn(params, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = TX.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    step = parallel(fn, micro, donate=(0, 1), options={"executor": executor}, **axes)
    ours = theirs = (PARAMS, ap.gather(TX.init(PARAMS)))
    for _ in range(3):
        ours, theirs = step(*ours[:2], BATCH), jax.jit(fn)(*theirs[:2], BATCH)
        assert_same(ours, theirs)
    return step.plan(*ours[:2], BATCH)


def devices_of_layers(plan):
    return [plan.layouts[f"params.{i}.w"].mesh.process_ids for i in range(len(PARAMS))]


@pytest.mark.parametrize("micro", [1, 4])
def test_one_move_makes_the_cut(micro):
    def loss_fn(params, batch):
        y = ap.shard_tensor(batch["y"], MESH[1], P("dp"))
        x = ap.reshard(mlp_apply(params[:3], batch["x"]), MESH[1], P("dp"))
        return jnp.mean((mlp_apply(params[3:], x) - y) ** 2)

    plan = train(loss_fn, micro, pp=2, dp=2, tp=2)
    assert devices_of_layers(plan) == [(0, 1, 2, 3)] * 3 + [(4, 5, 6, 7)]
    assert traffic(plan)["send", "pp"] == 2 * micro + 2


def test_placing_the_weights_alone_in_reverse_device_order():
    def loss_fn(params, batch):
        meshes = [MESH[1], MESH[0], MESH[0], MESH[0]]
        pairs = zip(params, meshes, strict=True)
        params = [p | {"w": ap.shard_tensor(p["w"], mesh, P(None, "tp"))} for p, mesh in pairs]
        return jnp.mean((mlp_apply(params, batch["x"]) - batch["y"]) ** 2)

    plan = train(loss_fn, 2, pp=2, dp=2, tp=2)
    assert devices_of_layers(plan) == [(4, 5, 6, 7)] + [(0, 1, 2, 3)] * 3
    assert plan.layouts["params.0.w"].spec == P(None, "tp")


@pytest.mark.parametrize("micro", [1, 2])
@both_executors
@pytest.mark.wide(2)
def test_stages_with_different_meshes_and_a_tied_weight(micro, executor):
    first, second = (
        ap.ProcessMesh([0, 1], ["dp"]),
        ap.ProcessMesh([[2, 3, 4], [5, 6, 7]], ["a", "b"]),
    )

    def loss_fn(params, batch):
        x = mlp_apply(params[:2], ap.shard_tensor(batch["x"], first, [ap.Shard(0)]))
        x = mlp_apply([*params[2:], params[0]], ap.reshard(x, second, [ap.Shard(0), ap.Shard(1)]))
        return jnp.mean((x - batch["y"]) ** 2)

    plan = train(loss_fn, micro, executor, all=8)
    assert devices_of_layers(plan) == [(0, 1)] * 2 + [(2, 3, 4, 5, 6, 7)] * 2
    assert len(plan.schedule.ranks) == 2


@both_executors
@pytest.mark.wide(2)
def test_going_back_to_a_mesh_and_overlapping_meshes(executor):
    meshes = [ap.ProcessMesh(ids, ["x"]) for ids in ([0, 1], [0, 1, 2, 3], [0, 1], [1, 0])]

    def loss_fn(params, batch):
        x = batch["x"]
        for layer, mesh in zip(params, meshes, strict=True):
            x = mlp_apply([layer, params[0]], ap.reshard(x, mesh, [ap.Shard(0)]))
        return jnp.mean((x - batch["y"]) ** 2)

    tied, *others = devices_of_layers(train(loss_fn, 2, executor, x=4))
    assert tied == (0, 1, 2, 3) and others == [mesh.process_ids for mesh in meshes[1:]]


@both_executors
def test_the_first_stage_is_where_its_weights_were_put(executor):
    first, second = ap.ProcessMesh([6, 7], ["x"]), ap.ProcessMesh([2], ["x"])
    params = [jax.tree.map(lambda w: ap.shard_tensor(w, first, P("x")), PARAMS[0]), PARAMS[1]]

    def fn(params, batch):
        return mlp_apply(params[1:], ap.reshard(mlp_apply(params[:1], batch), second, P()))

    step = parallel(fn, options={"executor": executor}, all=8)
    assert_same(step(params, BATCH["x"]), mlp_apply(PARAMS[:2], BATCH["x"]))
    plan = step.plan(params, BATCH["x"])
    assert plan.in_shardings[0][0]["b"] == params[0]["b"].sharding
    assert plan.warnings[:1] == [
        "Devices [0, 1, 3, 4, 5] have no work. Move a value to a sub-mesh that holds them."
    ]


def test_a_move_under_remat_and_a_scan_on_each_stage():
    def stage(layers, x, mesh):
        def body(x, layer):
            return mlp_apply([layer], ap.reshard(x, mesh, P("dp"))), None

        return lax.scan(body, x, jax.tree.map(lambda *xs: jnp.stack(xs), *layers))[0]

    def loss_fn(params, batch):
        x = jax.checkpoint(stage, static_argnums=2)(params[:2], batch["x"], MESH[0])
        return jnp.mean((stage(params[2:], x, MESH[1]) - batch["y"]) ** 2)

    plan = train(loss_fn, 2, pp=2, dp=2, tp=2)
    assert devices_of_layers(plan) == [(0, 1, 2, 3)] * 2 + [(4, 5, 6, 7)] * 2


def test_two_meshes_in_one_scan_are_refused():
    def loss_fn(params, batch):
        def body(x, _):
            return ap.reshard(mlp_apply(params, ap.reshard(x, MESH[0], P())), MESH[1], P()), None

        return lax.scan(body, batch["x"], length=2)[0].sum()

    with pytest.raises(ap.LayoutError, match=r"test_manual.py:\d+: .*inside a scan"):
        parallel(gradient_step(loss_fn), pp=2, dp=2, tp=2).plan(PARAMS, BATCH)


def test_a_last_stage_whose_forward_pass_is_never_needed():
    def loss_fn(params, batch):
        last = jax.checkpoint(lambda layer, x: ap.reshard(x, MESH[1], P("dp")) @ layer["w"])
        return last(params[3], mlp_apply(params[:3], batch["x"])).sum()

    def fn(params, batch):
        return jax.grad(loss_fn)(params, batch)

    plan = assert_exact(fn, PARAMS, BATCH, micro=2, mode="ZBH1", pp=2, dp=2, tp=2)
    assert devices_of_layers(plan) == [(0, 1, 2, 3)] * 3 + [(4, 5, 6, 7)]
