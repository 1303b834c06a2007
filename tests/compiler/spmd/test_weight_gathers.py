"""What FSDP sends: weights in their narrowest form and only once, and each gradient once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autopar as ap
from tests.oracle import assert_same, mlp, mlp_loss, normal, sgd_step, traffic

WEIGHTS, SIZE = normal(3, 64, 64) / 8, 3 * 64 * 64
FORMS = {
    "cast down": (WEIGHTS, lambda w: w.T.astype("bfloat16"), 2),
    "cast up": (WEIGHTS.astype(jnp.bfloat16), lambda w: w.astype("float32"), 2),
    "dequantized": (
        ((WEIGHTS * 100).astype(np.int8), np.full((3, 1, 64), 0.01, np.float32)),
        lambda w: w[0] * w[1],
        1,
    ),
}


def problem(form, is_scanned):
    stack, read, _ = FORMS[form]

    def layer(x, w):
        return jnp.tanh(lax.dot(x, read(w), preferred_element_type="float32"))

    def step(weights, scale, batch):
        def loss_fn(scale):
            if is_scanned:
                return lax.scan(lambda x, w: (layer(x, w), None), batch * scale, weights)[0].mean()
            return functools.reduce(layer, weights, batch * scale).mean()

        return jax.value_and_grad(loss_fn)(scale)

    layers = [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(3)]
    return step, (stack if is_scanned else layers, np.float32(0.5), normal(32, 64))


def gathered(plan):
    """The bytes of whole weights that a step gathers."""
    return sum(c.bytes * c.times for c in plan.collectives if c.kind == "all_gather") * 4 / 3


def checked(fn, args, count, axes=None, **auto):
    strategy = {"pipeline": {"accumulate_steps": count}, "auto": auto}
    step = ap.parallelize(fn, ap.make_mesh(**axes or {"fsdp": 4}), strategy=strategy)
    assert_same(step(*args), jax.jit(fn)(*args))
    return step.plan(*args)


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("form", FORMS)
def test_a_weight_is_gathered_in_its_narrowest_form(form, is_scanned):
    passes = gathered(checked(*problem(form, is_scanned), 1)) / (SIZE * FORMS[form][2])
    assert passes == pytest.approx(1 + is_scanned, rel=0.1)


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.wide(2)
def test_with_room_it_is_gathered_once_for_all_micro_batches(form, is_scanned):
    fn, args = problem(form, is_scanned)
    lean, roomy = checked(fn, args, 4), checked(fn, args, 4, memory_limit=1e9)
    assert gathered(roomy) == pytest.approx(SIZE * FORMS[form][2], rel=0.1)
    assert gathered(lean) > 3.5 * gathered(roomy)


def test_with_some_room_some_weights_are():
    fn, args = jax.value_and_grad(mlp_loss), mlp(depth=16, width=64)

    def step(params, batch):
        return fn(params, batch)

    roomy = checked(step, args, 4, memory_limit=1e9)
    tight = checked(step, args, 4, memory_limit=roomy.peak_bytes)
    assert tight.peak_bytes <= 0.9 * roomy.peak_bytes
    assert gathered(roomy) < gathered(tight) < 6 * gathered(roomy)


def test_gathered_once_on_a_pipeline_of_scanned_layers():
    fn, args = problem("cast down", True)
    plan = checked(fn, args, 4, {"pp": 3, "fsdp": 2}, memory_limit=1e9)
    assert traffic(plan)["all_gather", "fsdp"] == 3


def test_at_stage_1_a_global_norm_needs_no_all_reduce_of_the_gradients():
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9))

    def step(params, state, batch):
        updates, state = tx.update(jax.grad(mlp_loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    params, batch = mlp()
    strategy = {"pipeline": {"accumulate_steps": 2}, "sharding": {"stage": 1}}
    parallel, args = (
        ap.parallelize(step, ap.make_mesh(fsdp=4), strategy=strategy),
        (params, tx.init(params), batch),
    )
    assert_same(parallel(*args), jax.jit(step)(*args))
    assert max(c.bytes for c in parallel.plan(*args).collectives if c.kind == "all_reduce") < 16


def test_float32_gradients_are_scattered_one_by_one():
    params = [{"w": jax.ShapeDtypeStruct((4096, 4096), "float32"), "b": np.zeros(4096, "f")}] * 32
    batch = dict.fromkeys("xy", np.zeros((16, 4096), "f"))
    strategy = {"auto": {"hardware": "h100"}}
    plan = ap.parallelize(sgd_step, ap.make_mesh(fsdp=8), strategy=strategy).plan(params, batch)
    assert plan.estimate.memory["temporaries"] < 8 * 4096 * 4096 * 4
