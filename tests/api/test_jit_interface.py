"""What `jax.jit`, `nnx.jit` and `eqx.filter_jit` take, `parallelize` takes too."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_same, mlp, normal, parallel, sgd_step

PARAMS, BATCH = mlp(width=64, batch=32)
PIPELINE = {"pipeline": {"accumulate_steps": 2}}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def own(*spec):
    return NamedSharding(ap.make_mesh(data=2, model=2).to_jax(), P(*spec))


def test_with_no_mesh_that_of_the_shardings_is_used():
    weights = [{"w": own(None, "model"), "b": None}] * 4
    options = {"in_shardings": (weights, own("data")), "out_shardings": (own("data"), None)}
    step, jitted = ap.parallelize(sgd_step, **options), jax.jit(sgd_step, **options)
    (params, loss), plan = step(PARAMS, BATCH), step.plan(PARAMS, BATCH)
    assert_same((params, loss), jitted(PARAMS, BATCH))
    assert str(plan.mesh) == "(data=2, model=2)"
    assert plan.layouts["params.2.w"].dims_mapping == ((), ("model",))
    assert plan.layouts["batch.x"].dims_mapping == (("data",), ())
    assert {x.sharding for x in jax.tree.leaves(params)} == {own("data")}
    assert plan.out_shardings[0][0]["w"] == own("data")
    assert_same(step(params, BATCH), jax.jit(sgd_step)(ap.gather(params), BATCH))


@pytest.mark.parametrize(
    "target",
    [
        lambda: own(),
        lambda: own(("model", "data")),
        lambda: jax.sharding.make_single_device_sharding(jax.devices()[7]),
    ],
)
def test_out_shardings_hold_for_a_pipeline(target):
    mesh = ap.make_mesh(pp=2, fsdp=2)
    step = ap.parallelize(sgd_step, mesh, out_shardings=(target(), None), donate_argnums=0)
    ours = theirs = PARAMS
    for _ in range(2):
        ours, theirs = step(ours, BATCH)[0], jax.jit(sgd_step)(theirs, BATCH)[0]
    assert_same(ours, theirs)
    assert {x.sharding for x in jax.tree.leaves(ours)} == {target()}


def test_shardings_may_be_specs_or_stand_in_for_boxes():
    layer = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.ones, ("tp", None)))
    params, mesh = layer.init(jax.random.key(0), BATCH["x"]), ap.make_mesh(tp=2)
    specs = {"params": {"kernel": P(None, "tp"), "bias": P()}}
    step = ap.parallelize(layer.apply, mesh, in_shardings=(specs, None), out_shardings=P("tp"))
    found = step(params, BATCH["x"])
    assert_same(found, layer.apply(params, BATCH["x"]))
    assert found.sharding.spec == P("tp")
    assert step.plan(params, BATCH["x"]).layouts["variables.params.kernel"].dims_mapping[1] == (
        "tp",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_shardings": (None,)}, "an entry for each positional argument .*: params, batch"),
        ({"in_shardings": ([{"v": P()}], None)}, "a sharding for params.0.v, which holds no array"),
        ({"in_shardings": (P(None, "dp"), None)}, r"params.0.b, of shape \(64,\)"),
        ({"out_shardings": P("dp")}, r"result.1, of shape \(\)"),
        ({"out_shardings": "dp"}, "may hold shardings, PartitionSpecs and None"),
        ({"compiler_options": "-O2"}, "must be a dict"),
        ({"device": 0}, "has no device. Give a mesh"),
        ({"inline": True}, "has no inline"),
        ({"axis_name": "batch"}, "no axis to map"),
        ({"in_sharding": None}, "Did you mean 'in_shardings'"),
        ({"results": "host"}, "results.*mesh, stages"),
    ],
)
def test_bad_options_say_what_to_do(options, message):
    with pytest.raises(ap.AutoparError, match=message):
        ap.parallelize(sgd_step, ap.make_mesh(dp=2), **options)(PARAMS, BATCH)


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
def test_compiler_options_reach_each_program(executor, tmp_path):
    strategy, dump = {"pipeline": {"executor": executor}}, {"xla_dump_to": str(tmp_path)}
    step = ap.parallelize(sgd_step, ap.make_mesh(pp=2), strategy=strategy, compiler_options=dump)
    names = step.compile(PARAMS, BATCH)
    assert len([*tmp_path.glob("*before_optimizations.txt")]) == len(names)
    with pytest.raises(Exception, match="no_such_option"):
        step.lower(PARAMS, BATCH).compile({"no_such_option": True})
    assert_same(step(PARAMS, BATCH), jax.jit(sgd_step)(PARAMS, BATCH))


@pytest.mark.parametrize("keeps", [False, True])
def test_keep_unused(keeps):
    step = ap.parallelize(lambda unused, batch: batch * 2, ap.make_mesh(dp=2), keep_unused=keeps)
    assert_same(step(np.ones(3), BATCH["x"]), BATCH["x"] * 2)
    assert ("unused" in step.plan(np.ones(3), BATCH["x"]).layouts) == keeps


@pytest.mark.parametrize("axes", [{"dp": 4}, {"pp": 2, "dp": 2}], ids=str)
def test_ahead_of_time(axes):
    def fn(params, scale, batch):
        return sgd_step(params, jax.tree.map(lambda x: scale * x, batch))

    options = {"static_argnums": 1, "donate_argnums": 0}
    step = ap.parallelize(
        fn, ap.make_mesh(**axes), strategy=PIPELINE if "pp" in axes else None, **options
    )
    ours, theirs = (f.lower(PARAMS, 2, BATCH).compile() for f in (step, jax.jit(fn, **options)))
    assert_same(ours(PARAMS, BATCH), theirs(PARAMS, BATCH))
    assert 0.2 < ours.cost_analysis()["flops"] / theirs.cost_analysis()["flops"] < 0.4
    memory, whole = ours.memory_analysis(), theirs.memory_analysis()
    assert memory.alias_size_in_bytes == whole.alias_size_in_bytes / axes.get("pp", 1)
    assert memory.argument_size_in_bytes > memory.alias_size_in_bytes and memory.temp_size_in_bytes
    assert "all-reduce" in ours.as_text()
    with pytest.raises(ap.ArgumentError, match="from those that the step was lowered for"):
        ours(PARAMS, jax.tree.map(lambda x: x[:8], BATCH))


def test_eval_shape_and_clear_cache():
    traces = []
    step = parallel(lambda params, batch: (traces.append(1), sgd_step(params, batch))[1], dp=2)
    shapes = step.eval_shape(PARAMS, BATCH)
    assert shapes == jax.eval_shape(sgd_step, PARAMS, BATCH)
    step(PARAMS, BATCH)
    step(PARAMS, BATCH), step.clear_cache(), step(PARAMS, BATCH)
    assert len(traces) == 3


def test_a_step_for_pmap_is_told_what_to_delete():
    def fn(w, batch):
        return jax.lax.pmean(jax.grad(lambda w: (batch @ w).mean())(w), "devices")

    with pytest.raises(ap.UnsupportedError, match=r"interface.py:\d+: .*axis devices of.*Delete"):
        parallel(fn, dp=2)(normal(4, 4), normal(8, 4))


@pytest.mark.parametrize("axes", [{"fsdp": 2}, {"pp": 2, "dp": 2}], ids=str)
def test_filter_makes_all_but_arrays_static(axes):
    model, tx, traces = eqx.nn.MLP(64, 64, 64, 3, key=jax.random.key(0)), optax.adam(0.1), []

    def fn(model, opt_state, tx, power, batch):
        traces.append(power)
        loss_fn = eqx.filter_value_and_grad(lambda m: (jax.vmap(m)(batch) ** power).mean())
        loss, grads = loss_fn(model)
        return model, grads, tx.update(grads, opt_state)[1], loss, "done", {power}

    args = model, tx.init(eqx.filter(model, eqx.is_array)), tx
    step = ap.parallelize(fn, ap.make_mesh(**axes), strategy=PIPELINE, filter=True)
    found, wanted = step(*args, 2, BATCH["x"]), eqx.filter_jit(fn)(*args, 2, BATCH["x"])
    assert_same(*(eqx.filter(x, eqx.is_array) for x in (found, wanted)))
    assert found[0].activation is model.activation and found[-2:] == ("done", {2})
    step(found[0], *args[1:], 2, BATCH["x"]), step(*args, 2.0, BATCH["x"])
    assert [*map(repr, traces)] == ["2", "2", "2.0"]
    assert max(ap.check(step, *args, 2, BATCH["x"]).values()) < 1e-5
    assert step.place(*args, 2, BATCH["x"])[0].activation is model.activation


def nnx_step(model, optimizer, batch):
    loss, grads = jax.value_and_grad(lambda model: (model(batch) ** 2).mean())(model)
    optimizer.update(model, grads)
    return model, optimizer, loss


def nnx_state():
    model = nnx.Sequential(*(nnx.Linear(64, 64, rngs=nnx.Rngs(i)) for i in range(2)))
    return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)


@pytest.mark.parametrize("axes", [{"dp": 2}, {"pp": 2}], ids=str)
def test_without_mutation_nnx_arguments_stay_as_under_jit(axes):
    step = ap.parallelize(nnx_step, ap.make_mesh(**axes), mutate=False)
    first = ours = theirs = nnx_state()
    for _ in range(2):
        ours, theirs = step(*ours, BATCH["x"])[:2], jax.jit(nnx_step)(*theirs, BATCH["x"])[:2]
    assert_same(ours, theirs)
    assert_same(*map(jax.tree.leaves, (first, nnx_state())), rtol=0)


def test_returning_a_changed_object_warns_unless_mutate_is_given():
    mesh, (model, optimizer) = ap.make_mesh(dp=2), nnx_state()
    with pytest.warns(UserWarning, match="returns model, and also changes it.*mutate=False"):
        assert ap.parallelize(nnx_step, mesh)(model, optimizer, BATCH["x"])[0] is model
    ap.parallelize(nnx_step, mesh, mutate=True)(model, optimizer, BATCH["x"])
    ap.parallelize(lambda *args: nnx_step(*args)[2], mesh, batch_argnums=2)(
        model, optimizer, BATCH["x"]
    )
    ap.parallelize(lambda model, batch: (model, model(batch)), mesh)(model, BATCH["x"])
    assert optimizer.step[...] == 3
