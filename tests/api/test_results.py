"""The script's next line, under plain `jax.jit`, takes the results of a pipelined step."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.runtime.exchange import exchange
from tests.oracle import assert_same, bytes_on, mlp, mlp_loss, normal, parallel, sgd_step, training

PARAMS, BATCH = mlp()
TX = optax.sgd(0.1, 0.9)
MESHES = [{"pp": 4}, {"pp": 2, "fsdp": 2}, {"dp": 2, "pp": 2, "tp": 2}]


def assert_usable(params, expected):
    assert_same(jax.jit(mlp_loss)(params, BATCH), mlp_loss(expected, BATCH))
    assert_same(optax.tree.norm(params), optax.tree.norm(expected))
    assert_same(mlp_loss(params, BATCH), mlp_loss(expected, BATCH))


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
@pytest.mark.parametrize("axes", MESHES, ids=str)
@pytest.mark.wide(6)
def test_results_can_lie_on_the_whole_mesh_still_split(axes, executor):
    strategy = {"pipeline": {"accumulate_steps": 2, "executor": executor}}
    options = {"strategy": strategy, "results": "mesh", "donate_argnums": (0, 1)}
    step = ap.parallelize(training(TX), ap.make_mesh(**axes), **options)
    ours = theirs = PARAMS, TX.init(PARAMS)
    for _ in range(3):
        *theirs, expected = jax.jit(training(TX))(*theirs, BATCH)
        *ours, loss = step(*ours, BATCH)
        assert_usable(ours[0], theirs[0])
    assert_same((ours, loss), (theirs, expected))
    assert bytes_on(0, ours) <= bytes_on(0, theirs) / axes["pp"]
    plan = step.plan(*ours, BATCH)
    assert plan.out_shardings[0][3]["w"] == ours[0][3]["w"].sharding
    assert "exchange" in str(plan) and plan.choice.results == "mesh"
    evaluate = parallel(mlp_loss, **axes)
    assert_same(evaluate(ours[0], BATCH), mlp_loss(theirs[0], BATCH))


@pytest.mark.parametrize("axes", MESHES, ids=str)
@pytest.mark.wide(2)
def test_on_mesh_copies_a_tree_once(axes):
    step, (expected, _) = parallel(sgd_step, donate=0, **axes), sgd_step(PARAMS, BATCH)
    params, _ = step(PARAMS, BATCH)
    moved = ap.on_mesh({"params": params, "name": "run"})
    step(params, BATCH)
    assert_usable(moved["params"], expected)
    assert bytes_on(0, moved["params"]) <= bytes_on(0, expected) / axes["pp"]
    part = ap.on_mesh(step(PARAMS, BATCH)[0][0], ap.make_mesh(**axes))
    assert part["w"].sharding == moved["params"][0]["w"].sharding


def test_on_mesh_copies_what_need_not_move_too():
    step = parallel(sgd_step, donate=0, dp=2)
    params, _ = step(PARAMS, BATCH)
    best = ap.on_mesh(params)
    step(params, BATCH)
    assert_same(best, sgd_step(PARAMS, BATCH)[0])


def test_a_result_that_is_returned_twice_or_printed_survives_the_exchange():
    def fn(params, batch):
        new = sgd_step(params, batch)[0]
        jax.debug.callback(heard.append, new[0]["w"])
        return new, new

    heard, step = [], ap.parallelize(fn, ap.make_mesh(pp=2), results="mesh")
    found, (expected, _) = step(PARAMS, BATCH), sgd_step(PARAMS, BATCH)
    jax.effects_barrier()
    assert_same([*found, *heard], [expected, expected, expected[0]["w"]])


def test_nnx_objects_and_their_frozen_variables():
    def fn(model, batch):
        model.layers[0].kernel[...] -= (
            nnx.grad(lambda m: m(batch).sum())(model).layers[0].kernel[...]
        )

    ours, theirs = (
        nnx.Sequential(*(nnx.Linear(16, 16, rngs=nnx.Rngs(i)) for i in range(2))) for _ in "ab"
    )
    parallel(fn, pp=2)(ours, BATCH["x"]), nnx.jit(fn)(theirs, BATCH["x"])
    assert_same(ap.on_mesh(ours)(BATCH["x"]), theirs(BATCH["x"]))
    step = ap.parallelize(fn, ap.make_mesh(pp=2), results="mesh")
    for _ in range(2):
        step(ours, BATCH["x"]), nnx.jit(fn)(theirs, BATCH["x"])
        assert_same(ours(BATCH["x"]), theirs(BATCH["x"]))


def test_stages_that_the_planner_picks_unasked_are_priced_and_break_nothing(tmp_path):
    slow = dataclasses.replace(
        ap.Hardware.named("h100"), inside_latency=1.0, flops=1, float32_flops=1
    )
    strategy = {"auto": {"devices": 3, "hardware": slow}, "pipeline": {"accumulate_steps": 16}}
    step = ap.parallelize(sgd_step, strategy=strategy)
    plan = step.plan(PARAMS, BATCH)
    assert plan.mesh.axis_size("pp") > 1
    assert_usable(step(PARAMS, BATCH)[0], sgd_step(PARAMS, BATCH)[0])
    plan.choice.save(tmp_path / "choice.json")
    again, staged = (
        ap.parallelize(
            sgd_step,
            strategy={"auto": {"hardware": slow}},
            choice=tmp_path / "choice.json",
            results=results,
        )
        for results in (None, "stages")
    )
    assert again.plan(PARAMS, BATCH).estimate == plan.estimate
    assert staged.plan(PARAMS, BATCH).estimate.seconds < plan.estimate.seconds


def test_any_sharding_can_be_exchanged_for_any_other():
    meshes = ap.make_mesh(a=2, b=3), ap.ProcessMesh([[7, 2], [5, 4]], ["a", "b"])
    specs = P(), P("a"), P("b", "a"), P(None, ("b", "a"))
    shardings = [NamedSharding(mesh.to_jax(), spec) for mesh in meshes for spec in specs]
    keys = jax.random.split(jax.random.key(0), (12, 12))
    for whole in normal(12, 12), keys, np.zeros((12, 0), "int8"), jnp.full((12, 12), 2.0):
        sources, targets = zip(*itertools.product(shardings, shardings), strict=True)
        arrays = [jax.device_put(whole, source) for source in sources]
        for found, target in zip(exchange(arrays, targets), targets, strict=True):
            assert (
                found.sharding.is_equivalent_to(target, 2)
                and jax.typeof(found).weak_type == jax.typeof(whole).weak_type
            )
            assert_same(found, whole, rtol=0)
