"""Optimizers that want more than gradients, and state that gradients overwrite."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import autopar as ap
from tests.oracle import assert_same, normal

X, OVERWRITTEN = normal(16, 8), "_overwrite_with_gradient"
PLATEAU = optax.chain(optax.sgd(3.0), optax.contrib.reduce_on_plateau(patience=1, rtol=0.5))


def loss_fn(w, batch):
    return jnp.mean((batch @ w - batch) ** 2)


@pytest.mark.parametrize(
    ("tx", "axes", "strategy", "oracle"),
    [
        (PLATEAU, {"fsdp": 2}, {"pipeline": {"accumulate_steps": 2}}, PLATEAU),
        (PLATEAU, {"dp": 2}, {"gradient_merge": {"k_steps": 2}}, optax.MultiSteps(PLATEAU, 2)),
        (optax.MultiSteps(PLATEAU, 2), {"dp": 2}, {}, None),
        (optax.polyak_sgd(), {"dp": 2}, {}, None),
        (optax.lbfgs(), {"dp": 2}, {}, None),
    ],
    ids=["plateau", "merged", "MultiSteps", "polyak", "lbfgs"],
)
@pytest.mark.wide(4)
def test_an_optimizer_gets_the_loss(tx, axes, strategy, oracle):
    oracle, start = oracle or tx, np.zeros((8, 8), np.float32)

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(loss_fn)(w, X)
        extras = {"value": value, "grad": grad, "value_fn": lambda w: loss_fn(w, X)}
        updates, state = oracle.update(grad, state, w, **extras)
        return optax.apply_updates(w, updates), state

    expected = start, oracle.init(start)
    for _ in range(6):
        expected = step(*expected)
    engine = ap.Engine(loss_fn, tx, ap.make_mesh(**axes), strategy)
    assert_same(engine.fit(engine.init(start, X), [X] * 6)[0].params, expected[0])


@pytest.mark.parametrize("trainable", [None, "params", ["params", OVERWRITTEN]], ids=str)
@pytest.mark.wide(2)
def test_fp8_scales_are_overwritten_by_their_gradients(trainable):
    layers = [nn.Dense(8, dot_general_cls=nn.Fp8DirectDotGeneralOp) for _ in range(2)]
    model, tx = nn.Sequential(layers), optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1))
    variables = model.init(jax.random.key(0), X)

    def loss(variables, batch):
        return jnp.mean(model.apply(variables, batch) ** 2)

    step = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(loss)(s.params, X)))
    expected = step(step(step(TrainState.create(apply_fn=None, params=variables, tx=tx))))
    engine = ap.Engine(loss, tx, ap.make_mesh(dp=2), trainable=trainable)
    assert_same(engine.fit(engine.init(variables, X), [X] * 3)[0].model, expected.params)
