"""`fuse_all_optimizer_ops`."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_same, mlp, mlp_loss, training

FUSED = {"fuse_all_optimizer_ops": True}
OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9, nesterov=True),
    "clipped adamw": optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.1, 0, 9), eps=1e-3)
    ),
    "lamb": optax.lamb(0.1, eps=1e-3),
    "two rates": optax.partition(
        {"w": optax.sgd(0.1), "b": optax.sgd(0.3)}, [{"w": "w", "b": "b"}] * 4
    ),
}


def assert_two_steps_match(step, plain, tx):
    params, batch = mlp()
    found, expected = ((params, tx.init(params)) for _ in range(2))
    for _ in range(2):
        found, expected = step(*found[:2], batch), jax.jit(plain)(*expected[:2], batch)
    assert_same(found, expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.wide(2)
def test_flat_updates_under_jit(name):
    tx, (params, batch) = OPTIMIZERS[name], mlp()
    built = ap.apply_build_strategy(training(tx), FUSED)
    report = built.report(params, tx.init(params), batch)
    leaves = 4 if name == "two rates" else 8
    assert report and {found.what for found in report} == {f"the updates of {leaves} small leaves"}
    assert ap.apply_build_strategy(built, FUSED).report(params, tx.init(params), batch) == report
    assert_two_steps_match(jax.jit(built), training(tx), tx)


@pytest.mark.parametrize(
    ("axes", "strategy"),
    [
        ({"dp": 4}, {}),
        ({"dp": 2, "fsdp": 2, "tp": 2}, {}),
        ({"fsdp": 4}, {"sharding": {"stage": 1}, "pipeline": {"accumulate_steps": 2}}),
        ({"pp": 2, "fsdp": 2}, {"pipeline": {"accumulate_steps": 2}}),
        ({"pp": 2, "dp": 2}, {"pipeline": {"accumulate_steps": 2, "executor": "single_program"}}),
    ],
    ids=str,
)
@pytest.mark.wide(4)
def test_under_parallelize_no_layout_changes_and_no_more_is_sent(axes, strategy):
    tx, (params, batch) = OPTIMIZERS["clipped adamw"], mlp()
    plain, fused = (
        ap.parallelize(fn, ap.make_mesh(**axes), strategy=strategy, donate_argnums=1)
        for fn in (training(tx), ap.apply_build_strategy(training(tx), FUSED))
    )
    before, after = (step.plan(params, tx.init(params), batch) for step in (plain, fused))
    assert after.layouts == before.layouts and len(after.collectives) < len(before.collectives)
    assert sum(c.bytes * c.times for c in after.collectives) <= sum(
        c.bytes * c.times for c in before.collectives
    )
    assert {re.sub(r"\d+", "n", found.what) for found in after.rewrites} == {
        "n gradients in one collective",
        "the updates of n small leaves",
    }
    assert_two_steps_match(fused, training(tx), tx)


@pytest.mark.parametrize("axis", ["dp", "fsdp"])
def test_300_small_gradients_need_few_reductions(axis):
    tx, (params, batch) = optax.sgd(0.1), mlp(depth=150, width=8)
    step = ap.parallelize(training(tx), ap.make_mesh(**{axis: 4}), strategy={"build": FUSED})
    assert (
        len(
            [c for c in step.plan(params, tx.init(params), batch).collectives if "reduce" in c.kind]
        )
        <= 4
    )


def test_large_leaves_and_other_dtypes_stay_apart():
    def step(params, batch):
        grads = jax.grad(lambda ps: sum((batch @ p).astype("float32").var() for p in ps))(params)
        return [p - 0.1 * g for p, g in zip(params, grads, strict=True)]

    shapes = [
        jax.ShapeDtypeStruct((8, n), dtype)
        for n, dtype in [(2**18, "float32"), (2**18, "float32"), (4, "float32"), (4, "bfloat16")]
    ]
    assert not ap.apply_build_strategy(step, FUSED).report(shapes, jnp.ones((4, 8), "bfloat16"))
    parallel = ap.parallelize(step, ap.make_mesh(dp=2), strategy={"build": FUSED})
    assert not parallel.plan(shapes, jnp.ones((4, 8), "bfloat16")).rewrites


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_sums_of_a_users_own_shard_map(check_vma):
    def gradients(params, batch):
        grads = jax.grad(mlp_loss)(params, batch)
        return grads if check_vma else jax.lax.psum(grads, "dp")

    mesh = ap.make_mesh(dp=4).to_jax()
    plain = jax.shard_map(
        gradients, mesh=mesh, in_specs=(P(), P("dp")), out_specs=P(), check_vma=check_vma
    )
    built = ap.apply_build_strategy(plain, FUSED)
    assert jax.jit(built).lower(*mlp()).as_text().count("all_reduce") == 1
    assert_same(jax.jit(built)(*mlp()), jax.jit(plain)(*mlp()))
