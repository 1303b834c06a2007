"""The trips of a scan over examples are shared among replicas and micro-batches."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.oracle import (
    assert_exact,
    gradient_step,
    matmul_flops,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    stages_of,
    total_flops,
)

PARAMS, BATCH = mlp()
BATCH = BATCH | {"keys": jax.random.split(jax.random.key(0), 16)}


def one_by_one(params, batch):
    def loss_fn(params):
        def each(example):
            x = example["x"] * jax.random.bernoulli(example["keys"], 0.8, (16,))
            return mlp_loss(params, example | {"x": x})

        losses = lax.map(each, batch)
        return losses.mean(), losses

    return jax.value_and_grad(loss_fn, has_aux=True)(params)


def clipped_gradients(params, batch):
    def add(totals, example):
        grads = jax.grad(mlp_loss)(params, example)
        norm = sum((g**2).sum() for g in jax.tree.leaves(grads)) ** 0.5
        return (jax.tree.map(lambda t, g: t + g / norm, totals[0], grads), totals[1] + 1), norm

    return lax.scan(add, (jax.tree.map(jnp.zeros_like, params), 0), batch, reverse=True)


def with_a_scan_over_layers(params, batch):
    stack = jax.tree.map(lambda *xs: jnp.stack(xs), *params)

    def loss_fn(stack):
        layers = lambda x: lax.scan(lambda x, w: (mlp_apply([w], x), x.max()), x, stack)  # noqa: E731
        out, largest = lax.map(layers, batch["x"])
        return (out**2).mean(), largest

    return jax.grad(loss_fn, has_aux=True)(stack)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("fn", [one_by_one, clipped_gradients, with_a_scan_over_layers])
@pytest.mark.parametrize(
    "layout", [{"dp": 4}, {"fsdp": 4}, {"pp": 2, "dp": 2}, {"pp": 2, "dp": 2, "micro": 4}], ids=str
)
@pytest.mark.wide(6)
def test_a_map_over_single_examples_is_split_and_pipelined(fn, layout):
    plan = assert_exact(fn, PARAMS, BATCH, **layout)
    whole = matmul_flops(jax.make_jaxpr(fn)(PARAMS, BATCH).jaxpr)
    assert total_flops(plan) * layout.get("micro", 1) <= whole
    if "pp" in layout and fn is not with_a_scan_over_layers:
        assert stages_of(plan, "params.{}.w", 4)[::3] == [(0, 1), (2, 3)]


CARRIES = {
    "decays": lambda a, b, y: (a / 2 + y, b + y),
    "is read": lambda a, b, y: (a + y, b + a),
    "is swapped": lambda a, b, y: (b + y, a + 2 * y),
    "joins another": lambda a, b, y: (a + b + y, y),
    "doubles": lambda a, b, y: (a + a + y, b),
    "is subtracted": lambda a, b, y: (y - a, b - y),
    "stays": lambda a, b, y: (a + y + 1, b),
}


@pytest.mark.parametrize("name", CARRIES)
def test_only_sums_may_pass_from_trip_to_trip(name):
    def fn(params, batch):
        body = lambda carry, x: (CARRIES[name](*carry, mlp_apply(params, x)), None)  # noqa: E731
        return lax.scan(body, (normal(16), normal(16, seed=1)), batch["x"])[0]

    assert_exact(fn, PARAMS, BATCH, dp=2)


def test_a_generator_that_differs_under_vmap_is_left_alone():
    def loss_fn(params, batch):
        noisy = lambda x, key: mlp_apply(params, x + jax.random.normal(key, x.shape))  # noqa: E731
        return lax.map(lambda pair: noisy(*pair), batch).sum()

    keys = jax.random.split(jax.random.key(0, impl="rbg"), 16)
    with pytest.warns(match="repeat the work|stay whole"):
        assert_exact(gradient_step(loss_fn), PARAMS, (BATCH["x"], keys), dp=2)
