"""Micro-batches give the numbers of the whole batch, or an error that names the line."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from tests.oracle import (
    assert_exact,
    gradient_step,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    parallel,
    sgd_step,
    total_flops,
)

PARAMS, BATCH = mlp(depth=2)
BATCH = BATCH | {"mask": np.arange(16) % 8 > 3, "keys": jax.random.split(jax.random.key(0), 16)}
KEY = jax.random.key(1)


def errors(params, batch):
    return ((mlp_apply(params, batch["x"]) - batch["y"]) ** 2).sum(-1)


def mixup(params, batch):
    order = jax.random.permutation(KEY, 16)
    return mlp_loss(params, {name: 0.7 * batch[name] + 0.3 * batch[name][order] for name in "xy"})


def noisy(noise):
    return lambda params, batch: mlp_loss(params, batch | {"x": batch["x"] + noise(batch)})


def gradient_penalty(params, batch):
    slope = jax.grad(lambda x: mlp_apply(params, x).sum())(batch["x"])
    return mlp_loss(params, batch) + (slope**2).mean()


def time_major(params, batch):
    tokens = jnp.stack([batch["x"], batch["y"], -batch["x"]]).reshape(-1, 16)
    return (mlp_apply(params, tokens) * jnp.arange(48)[:, None]).mean()


LOSSES = {
    "masked mean": lambda p, b: (errors(p, b) * b["mask"]).sum() / b["mask"].sum(),
    "sum": lambda p, b: errors(p, b).sum(),
    "weight penalty": lambda p, b: mlp_loss(p, b) + sum((x**2).sum() for x in jax.tree.leaves(p)),
    "weights by position": lambda p, b: errors(p, b) @ jnp.linspace(0, 1, 16),
    "one key": noisy(lambda b: jax.random.normal(KEY, (16, 16))),
    "one draw for all": noisy(lambda b: jax.random.normal(KEY, (16,))),
    "a key each": noisy(lambda b: jax.vmap(lambda k: jax.random.normal(k, (16,)))(b["keys"])),
    "standardised input": noisy(lambda b: -b["x"].mean(0)),
    "shuffled": lambda p, b: mlp_loss(p, {"x": b["x"][::-1], "y": b["y"][::-1]}),
    "mixup": mixup,
    "gradient penalty": gradient_penalty,
    "time major": time_major,
}


def runs_whole(plan):
    """The warnings, except those about idle stages, which any model this small has."""
    return [text for text in plan.warnings if "bubble" not in text and "unbalanced" not in text]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.wide(3)
def test_losses_and_gradients_are_the_whole_batchs(name):
    plan = assert_exact(gradient_step(LOSSES[name]), PARAMS, BATCH, micro=4, pp=2, dp=2)
    assert "Warning" not in str(plan)


def test_fetches_are_merged():
    def fn(params, batch):
        out = mlp_apply(params, batch["x"])
        right = out.argmax(-1) == batch["y"].argmax(-1)
        per_example = out, out.T, out.T.reshape(-1), right, batch["keys"]
        reduced = right.sum(), right.any(), right.all(), out.max(0), out.min(), (out + 2).prod(0)
        return per_example, reduced, out.std(), jnp.median(out), out[3], out.cumsum(0)

    plan = assert_exact(fn, PARAMS, BATCH, micro=4, pp=2, dp=2)
    assert str(plan.schedule) == "0F0 0F1 0F2 0F3\n1F0 1F1 1F2 1F3"


def test_each_replica_takes_its_micro_batches_from_its_own_rows():
    step = parallel(lambda params, batch: mlp_apply(params, batch), 4, dp=2)
    assert not step.plan(PARAMS, BATCH["x"]).collectives


def test_two_gradient_passes_are_two_loops():
    def sharpness_aware(params, batch):
        nudged = jax.tree.map(lambda w, g: w + 0.5 * g, params, jax.grad(mlp_loss)(params, batch))
        return jax.value_and_grad(mlp_loss)(nudged, batch)

    assert_exact(sharpness_aware, PARAMS, BATCH, micro=4, pp=2, dp=2)


def gan(shares_fakes):
    def fn(params, batch):
        generator, critic = params[:2], params[2:]
        fake, pull_back = jax.vjp(lambda g: mlp_apply(g, batch["x"]), generator)

        def critic_loss(critic):
            return (mlp_apply(critic, fake) - mlp_apply(critic, batch["y"])).mean()

        critic = jax.tree.map(lambda w, g: w - 5 * g, critic, jax.grad(critic_loss)(critic))
        if shares_fakes:
            return critic, pull_back(jax.grad(lambda x: mlp_apply(critic, x).mean())(fake))
        return critic, jax.grad(lambda g: mlp_apply([*g, *critic], batch["x"]).mean())(generator)

    return fn


def adversarial(params, batch):
    slope = jax.grad(lambda x: mlp_loss(params, batch | {"x": x}))(batch["x"])
    return jax.grad(mlp_loss)(params, batch | {"x": batch["x"] + 10 * slope})


def evaluated_after_the_update(params, batch):
    params, loss = sgd_step(params, batch)
    return params, loss, mlp_apply(params, batch["x"])


def clipped_per_example(params, batch):
    grads = jax.vmap(jax.grad(mlp_loss), (None, 0))(params, batch)
    scale = 1 / (1 + jax.vmap(optax.tree.norm)(grads))
    return jax.tree.map(lambda g: jnp.tensordot(scale, g, 1), grads)


def with_a_retrieval_metric(params, batch):
    def loss_fn(params):
        out = mlp_apply(params, batch["x"])
        return jnp.square(out).mean(), out

    grads, out = jax.grad(loss_fn, has_aux=True)(params)
    return grads, (out @ out.T).argsort(1)[:, -2], out.std()


STEPS = {"gan": gan(False), "gan that shares its fakes": gan(True)}
STEPS |= {
    fn.__name__: fn
    for fn in (
        adversarial,
        evaluated_after_the_update,
        clipped_per_example,
        with_a_retrieval_metric,
    )
}


@pytest.mark.parametrize("micro", [1, 4])
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.wide(3)
def test_steps_that_do_more_than_take_one_gradient(name, micro):
    options = {"exact": False}  # The step splits exactly, so this must have no effect.
    plan = assert_exact(STEPS[name], *mlp(), micro=micro, options=options, pp=2, dp=2)
    assert plan.exact and not runs_whole(plan)


def test_low_precision_sums_are_accumulated_in_float32():
    def fn(w, batch):
        return batch.T @ (batch @ w)

    w, batch = jnp.ones((1, 1), jnp.bfloat16), np.ones((32, 1), jnp.bfloat16)
    batch[0] = 16  # From 256 on, adding 1 in bfloat16 changes nothing.
    assert float(parallel(fn, 32)(w, batch)[0, 0]) == 288


def test_a_model_that_cannot_use_micro_batches_gets_a_warning():
    def fn(w, batch):
        return lax.scan(lambda h, x: (h / 2 + x @ w, h), jnp.zeros(4), batch)

    assert "scan runs on the whole batch" in str(
        assert_exact(fn, normal(16, 4), BATCH["x"], micro=2)
    )


@pytest.mark.parametrize("micro", [1, 2])
def test_noise_from_a_key_is_split_like_the_batch(micro):
    def loss_fn(params, batch):
        fake = mlp_apply(params[:2], jax.random.normal(KEY, (16, 16)))
        return mlp_apply(params[2:], fake).mean() - mlp_apply(params[2:], batch["x"]).mean()

    fn, args = gradient_step(loss_fn), mlp()
    plan = assert_exact(fn, *args, micro=micro, pp=2, dp=2)
    assert not runs_whole(plan) and micro * total_flops(plan) == total_flops(
        parallel(fn).plan(*args)
    )


def test_the_max_of_floats_that_have_no_infinity():
    def fn(params, batch):
        return (mlp_apply(params, batch["x"]) - 2).astype(jnp.float8_e4m3fn).max(0).astype(float)

    assert_exact(fn, PARAMS, BATCH, micro=2, dp=2)


def test_ops_that_newer_jax_keeps_high_level():
    def fn(params, batch):
        return jnp.searchsorted(jnp.linspace(-1, 1, 5), mlp_apply(params, batch["x"]))

    assert_exact(fn, PARAMS, BATCH, micro=2, dp=2)
