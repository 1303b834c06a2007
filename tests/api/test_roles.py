"""Meshes whose axes have the user's own names, and the warning about waste."""

import warnings

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_same, gradient_step, matmul_flops, mlp, mlp_loss, total_flops

STEP, (PARAMS, BATCH) = gradient_step(mlp_loss), mlp(width=64, batch=32)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def own_mesh(**sizes):
    return Mesh(
        np.reshape(jax.devices()[: np.prod([*sizes.values()])], [*sizes.values()]), [*sizes]
    )


def assert_split(step, *args):
    """Returns the plan, whose devices together do the work once."""
    assert_same(step(*args), jax.jit(STEP)(PARAMS, BATCH))
    plan = step.plan(*args)
    assert total_flops(plan) <= matmul_flops(jax.make_jaxpr(STEP)(PARAMS, BATCH).jaxpr)
    return plan


@pytest.mark.parametrize(
    "roles",
    [
        {"a": "dp", "b": "tp", "c": "pp"},
        {"a": "dp", "b": "dp", "c": "fsdp"},
        {"a": "fsdp", "b": "fsdp", "c": "pp"},
        {"a": "tp", "b": "tp", "c": "dp"},
    ],
    ids=str,
)
@pytest.mark.parametrize("executor", ["jobs", "single_program"])
@pytest.mark.wide(2)
def test_roles_make_own_axes_work(roles, executor):
    strategy = {"pipeline": {"accumulate_steps": 2, "executor": executor}}
    step = ap.parallelize(STEP, own_mesh(a=2, b=2, c=2), roles=roles, strategy=strategy)
    args = mlp(width=512, batch=32) if roles["a"] == "tp" or roles["b"] == "tp" else (PARAMS, BATCH)
    assert_same(step(*args), jax.jit(STEP)(*args))
    assert total_flops(step.plan(*args)) <= 1.2 * matmul_flops(jax.make_jaxpr(STEP)(*args).jaxpr)


def test_a_role_can_override_a_name():
    plan = assert_split(ap.parallelize(STEP, own_mesh(tp=4), roles={"tp": "dp"}), PARAMS, BATCH)
    assert plan.layouts["params.0.w"].is_replicated and "tp=4 as dp" in str(plan)


@pytest.mark.parametrize("is_ambient", [False, True])
def test_with_no_mesh_the_roles_are_of_the_scripts_own(is_ambient, tmp_path):
    mesh, roles = own_mesh(data=2, stage=2), {"data": "dp", "stage": "pp"}
    step = ap.parallelize(STEP, roles=roles)
    params = PARAMS if is_ambient else jax.device_put(PARAMS, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh if is_ambient else None):
        plan = step.plan(params, BATCH)
    assert str(assert_split(step, params, BATCH).mesh) == "(data=2 as dp, stage=2 as pp)"
    assert step.plan(PARAMS, jax.tree.map(lambda x: x[:8], BATCH)).mesh == plan.mesh
    plan.choice.save(tmp_path / "choice.json")
    for options in {}, {"mesh": mesh}, {"roles": roles}:
        again = ap.parallelize(STEP, choice=tmp_path / "choice.json", **options)
        assert again.plan(PARAMS, BATCH).mesh == plan.mesh


@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("has_mesh", [True, False])
@pytest.mark.parametrize("weights", [P(), P("data")], ids=str)
def test_a_batch_that_arrives_split_stays_split(weights, has_mesh, micro):
    mesh = own_mesh(data=8)
    params = jax.device_put(PARAMS, NamedSharding(mesh, weights))
    batch = jax.device_put(BATCH, NamedSharding(mesh, P("data")))
    strategy = {"pipeline": {"accumulate_steps": micro}}
    step = ap.parallelize(STEP, mesh if has_mesh else None, strategy=strategy)
    plan = assert_split(step, params, batch)
    assert plan.layouts["batch.x"].dims_mapping[0] == ("data",)
    assert weights or {c.kind for c in plan.collectives} == {"all_reduce"}


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"data": "ddp"}, "Unknown role 'ddp'. Did you mean 'dp'"),
        ({"dta": "dp"}, "Unknown mesh axis 'dta'. Did you mean 'data'"),
        ({"data": "pp", "model": "pp"}, "Only one axis can hold the stages"),
        (["dp"], "roles must be a dict"),
    ],
)
def test_bad_roles(roles, message):
    with pytest.raises(ap.AutoparError, match=message):
        ap.parallelize(STEP, own_mesh(data=2, model=2), roles=roles)


def test_roles_need_a_mesh_from_somewhere():
    with pytest.raises(ap.MeshError, match="no argument lies on a mesh that has them"):
        ap.parallelize(STEP, roles={"data": "dp"})(PARAMS, BATCH)


def test_waste_is_heard_once_at_the_callers_line():
    step = ap.parallelize(STEP, own_mesh(data=4))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        step(PARAMS, BATCH), step(PARAMS, BATCH)
    (warning,) = heard
    assert warning.filename == __file__
    assert "data splits nothing" in (text := str(warning.message))
    assert "oracle.py:" in text and 'roles={"data": "dp"}' in text


def test_so_is_work_that_is_mostly_repeated():
    step = ap.parallelize(STEP, own_mesh(model=2), shardings={"params.3.w": P(None, "model")})
    with pytest.warns(UserWarning, match=r"3 of 4 matmuls stay whole along model, at .*oracle.py"):
        step(PARAMS, BATCH)
