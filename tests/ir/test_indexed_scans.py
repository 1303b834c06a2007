"""Layers that a loop looks up as `weights[i]`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.oracle import assert_exact, normal

PARAMS, X = {"w": normal(4, 16, 16) / 4, "b": normal(4, 16)}, normal(8, 16)


def layer(params, x, i):
    return jnp.tanh(x @ params["w"][i] + params["b"][i])


def dropping(params, x, i):
    keys = jax.random.split(jax.random.key(0), 4)
    return layer(params, x, i) * jax.random.bernoulli(keys[i], 0.9, x.shape)


def training(forward):
    def step(params, batch):
        loss, grads = jax.value_and_grad(lambda p: (forward(p, batch) ** 2).mean())(params)
        return jax.tree.map(jnp.subtract, params, grads), loss

    return step


def scanned(fn, indices, **options):
    return lambda p, x: lax.scan(lambda x, i: (fn(p, x, i), None), x, indices(), **options)[0]


LOOPS = {
    "fori_loop": lambda p, x: lax.fori_loop(0, 4, lambda i, x: layer(p, x, i), x),
    "scan": scanned(layer, lambda: jnp.arange(4)),
    "checkpoint": scanned(jax.checkpoint(layer), lambda: jnp.arange(4)),
    "used twice": scanned(lambda p, x, i: layer(p, x, i) @ p["w"][i].T, lambda: jnp.arange(4)),
    "with dropout": scanned(dropping, lambda: jnp.arange(4)),
    "from one": lambda p, x: lax.fori_loop(1, 5, lambda i, x: layer(p, x, i - 1) / i, x),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.wide(2)
def test_each_stage_gets_its_own_layers(name):
    plan = assert_exact(training(LOOPS[name]), PARAMS, X, micro=2, pp=2, dp=2)
    assert plan.layouts["params.w"].dims_mapping[0] == ("pp",)
    assert max(c.bytes for c in plan.collectives if c.kind == "send") < PARAMS["w"][0].nbytes


@pytest.mark.parametrize(
    "forward",
    [
        scanned(layer, lambda: jnp.array([2, 0, 3, 1])),
        scanned(layer, lambda: jnp.arange(4), reverse=True),
        scanned(lambda p, x, i: layer(p, layer(p, x, i), i - 1), lambda: jnp.arange(4)),
    ],
    ids=["shuffled", "reversed", "with the one before"],
)
def test_other_orders_stay_exact(forward):
    assert_exact(training(forward), PARAMS, X, micro=2, dp=2)
