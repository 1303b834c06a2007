import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_exact, assert_same, mlp, mlp_apply, normal, parallel, sgd_step

PARAMS, BATCH = mlp()


def test_decorator_with_names_keywords_and_static_arguments():
    traces = []

    def fn(params, inputs, *, scale=1.0, power=1):
        traces.append(power)
        return {"out": mlp_apply(params, inputs) ** power * scale, "none": None, "one": 1}

    step = ap.parallelize(
        mesh=ap.make_mesh(pp=2, dp=2),
        strategy={"pipeline": {"accumulate_steps": 2}},
        batch_argnames="inputs",
        static_argnames="power",
    )(fn)
    results = [
        step(PARAMS, inputs=BATCH["x"], scale=s, power=p) for s, p in [(2.0, 2), (3.0, 2), (3.0, 3)]
    ]
    assert traces == [2, 3] and step.__name__ == "fn"
    assert_same(results[2], jax.jit(functools.partial(fn, power=3))(PARAMS, BATCH["x"], scale=3.0))


def test_methods_and_variadic_arguments():
    class Trainer:
        @ap.parallelize(mesh=ap.make_mesh(dp=2), static_argnums=0, batch_argnums=2)
        def total(self, *arrays):
            return (arrays[1] @ arrays[0]).sum(0)

    assert Trainer().total.place(PARAMS[0]["w"], BATCH["x"])[1].sharding.spec == P("dp", None)
    assert_same(Trainer().total(PARAMS[0]["w"], BATCH["x"]), (BATCH["x"] @ PARAMS[0]["w"]).sum(0))


def test_plans_are_cached_by_shape_and_compiled_once_per_job_type():
    step = parallel(sgd_step, 2, pp=2)
    shapes = jax.eval_shape(lambda: (PARAMS, BATCH))
    assert step.plan(*shapes) is step.plan(PARAMS, BATCH) is not step.plan(*mlp(batch=8))
    few, many = step.compile(*shapes), parallel(sgd_step, 8, pp=2).compile(*shapes)
    assert few.keys() == many.keys() >= {"stage0.forward", "stage0.backward", "stage1.backward"}
    assert all(isinstance(compiled, jax.stages.Compiled) for compiled in few.values())
    with jax.no_tracing():
        step(*step.place(PARAMS, BATCH))


def test_feeding_results_back_moves_nothing():
    step = parallel(sgd_step, 2, {"*.w": P(None, "tp")}, pp=2, dp=2, tp=2)
    params, _ = step(PARAMS, BATCH)
    placed, _ = step.place(params, BATCH)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, params, placed)))
    plan = step.plan(PARAMS, BATCH)
    assert (
        jax.tree.map(lambda x: x.sharding, params) == plan.in_shardings[0] == plan.out_shardings[0]
    )


def test_a_jax_mesh_in_any_device_order_under_an_ambient_mesh():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 4), ("dp", "pp"))
    ambient = jax.make_mesh((8,), ("data",))
    batch = jax.device_put(BATCH, NamedSharding(ambient, P("data")))
    with jax.set_mesh(ambient):
        params, loss = ap.parallelize(sgd_step, mesh)(PARAMS, batch)
    assert_same((params, loss), jax.jit(sgd_step)(PARAMS, BATCH))
    assert {device.id for device in params[0]["w"].devices()} == {7, 3}


def test_placements_and_first_match():
    shardings = {"params.0.w": [ap.Shard(0)], "*.w": [ap.Shard(-1)], "params.3.*": P(None, "tp")}
    layouts = assert_exact(sgd_step, PARAMS, BATCH, shardings=shardings, tp=2).layouts
    assert [layouts[f"params.{i}.w"].spec for i in (0, 1)] == [P("tp", None), P(None, "tp")]


def test_closed_over_arrays_go_to_their_stage():
    frozen = [jnp.asarray(normal(160, 160, seed=i) / 12) for i in range(2)]
    key = jax.random.key(3)

    def fn(batch):
        return jnp.tanh(batch @ frozen[0]) @ frozen[1] + jax.random.normal(key, batch.shape)

    plan = assert_exact(fn, normal(4, 160), micro=2, pp=2)
    assert [plan.layouts[f"<closed over>.{i}"].mesh.process_ids for i in (0, 1)] == [(0,), (1,)]


def test_arguments_returned_twice_or_unused_and_constant_results():
    def fn(params, unused, key, batch):
        return (
            params,
            params[0]["w"],
            key,
            jnp.arange(3),
            mlp_apply(params, batch),
            jnp.zeros((0, 2)),
        )

    assert_exact(fn, PARAMS, normal(5), jax.random.key(0), BATCH["x"], micro=2, pp=2, dp=2)


def test_a_pipeline_needs_no_batch_if_nothing_splits_it():
    plan = assert_exact(lambda weights, x: sgd_step(weights, x), PARAMS, BATCH, pp=4)
    assert [plan.layouts[f"weights.{i}.w"].mesh.process_ids for i in range(4)] == [
        (0,),
        (1,),
        (2,),
        (3,),
    ]


@pytest.mark.parametrize(
    ("pipeline", "count"),
    [
        ({"micro_batch_size": 2}, 4),
        ({"micro_batch_size": 4, "accumulate_steps": 2}, 2),
        ({"accumulate_steps": 4, "enable": False}, 1),
    ],
)
def test_ways_to_say_the_micro_batches(pipeline, count):
    step = ap.parallelize(sgd_step, ap.make_mesh(pp=2, dp=2), strategy={"pipeline": pipeline})
    assert len(step.plan(PARAMS, BATCH).schedule.ranks[0]) == 2 * count


def test_a_step_does_not_keep_its_first_arguments_alive():
    step, params = parallel(sgd_step, dp=2), jax.tree.map(jnp.array, PARAMS)
    reference = weakref.ref(params[0]["w"])
    step(params, BATCH)
    del params
    gc.collect()
    assert reference() is None


def test_an_argument_that_is_not_read_stays_where_it_is():
    step = parallel(lambda params, moments, batch: mlp_apply(params, batch), 2, pp=2)
    moments = jax.device_put(PARAMS, jax.devices()[5])
    assert step.place(PARAMS, moments, BATCH["x"])[1][0]["w"] is moments[0]["w"]
    assert step.plan(PARAMS, moments, BATCH["x"]).in_shardings[1][0] == {"w": None, "b": None}


def test_a_step_still_compiles_under_disable_jit():
    with jax.disable_jit():
        assert_exact(sgd_step, PARAMS, BATCH, dp=2)


def test_arguments_of_every_kind_laid_out_in_any_way():
    def fn(params, nothing, scale, batch, *, shift):
        return sgd_step(params, batch | {"x": batch["x"] * scale + shift})

    odd = jax.make_mesh((2, 4), ("a", "tp"))
    layouts = [NamedSharding(odd, P(("tp", "a"))), jax.devices()[7], NamedSharding(odd, P("tp"))]
    params = [*map(jax.device_put, PARAMS, layouts), PARAMS[3]]
    batch = jax.device_put(BATCH, NamedSharding(odd, P(None, "a")))
    found = parallel(fn, 2, pp=2, fsdp=2, tp=2)(params, None, 2, batch, shift=np.float32(0.5))
    assert_same(found, jax.jit(fn)(PARAMS, None, 2, BATCH, shift=0.5))
