"""Identical layers are lowered once, and layers that only look alike are not taken for equal."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopar as ap
from autopar.compiler.spmd import lower
from autopar.ir.evaluate import evaluate
from tests.oracle import assert_exact, assert_same, gradient_step, mlp, parallel, scaling

TABLES = np.linspace(0.5, 1.5, 32, dtype=np.float32).reshape(2, 16)


def block(x, layer):
    """A layer that is long enough to be outlined."""
    h = x - x.mean(-1, keepdims=True)
    h *= jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-3)
    return x + jax.nn.gelu(h @ layer["w"] + layer["b"])


def step_of(layer_fn):
    """`layer_fn` takes the activations so far, the layer's weights and its number."""

    def loss(params, batch):
        xs = [batch["x"]]
        for i, layer in enumerate(params):
            xs.append(layer_fn(xs, layer, i))
        return jnp.mean((xs[-1] - batch["y"]) ** 2)

    return gradient_step(loss)


def plain(xs, layer, i):
    return block(xs[-1], layer)


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
def test_a_deeper_model_lowers_no_more_matmuls(executor, monkeypatch):
    lowered, apply = [], lower.apply_to_shards

    def counting(op, args):
        lowered[-1] += op.name == "dot_general"
        return apply(op, args)

    monkeypatch.setattr(lower, "apply_to_shards", counting)
    for depth in (12, 24):
        lowered.append(0)
        options = {"executor": executor}
        assert_exact(step_of(plain), *mlp(depth), micro=2, options=options, pp=2, dp=2)
    assert 0 < lowered[1] == lowered[0] < 3 * 12


def twice(fn, x):
    return jax.lax.fori_loop(0, 2, lambda _, x: fn(x), x)


def noise(seed):
    """The key is a constant in the body of a loop that calls this."""
    key = jax.random.key(seed)
    return jax.jit(lambda x: x + jax.random.normal(key, x.shape))


def in_loops(usual, other):
    return lambda x, xs: twice(usual, x), lambda x, xs: twice(other, x)


# What most layers do, and what layer 3 does instead.
NEAR_COPIES = {
    "scalar": (lambda x, xs: x * 0.5, lambda x, xs: x * 0.75),
    "sign of zero": (
        lambda x, xs: x + jnp.arctan2(0.0, x - 9),
        lambda x, xs: x + jnp.arctan2(-0.0, x - 9),
    ),
    "table": (lambda x, xs: x * TABLES[0], lambda x, xs: x * TABLES[1]),
    "param": (lambda x, xs: jnp.tanh(x) ** 3, lambda x, xs: jnp.tanh(x) ** 5),
    "operand order": (lambda x, xs: x - jnp.sin(x), lambda x, xs: jnp.sin(x) - x),
    "skip": (lambda x, xs: x - xs[-1] / 2, lambda x, xs: x - xs[-2] / 2),
    "body": in_loops(jnp.sin, jnp.cos),
    "primitive": in_loops(scaling(0.5), scaling(0.75)),
    "key": in_loops(noise(0), noise(1)),
    "layout": (
        lambda x, xs: jax.lax.with_sharding_constraint(x, jax.P("dp", None)),
        lambda x, xs: jax.lax.with_sharding_constraint(x, jax.P(None, "dp")),
    ),
}


@pytest.mark.parametrize("difference", NEAR_COPIES)
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_layer_that_differs_keeps_its_own_ops(difference, is_checkpointed):
    def layer_fn(xs, layer, i):
        def run(xs, layer):
            return NEAR_COPIES[difference][i == 3](block(xs[-1], layer), xs)

        return (jax.checkpoint(run) if is_checkpointed else run)(xs[-2:], layer)

    with jax.set_mesh(jax.make_mesh((1,), ("dp",), (jax.sharding.AxisType.Auto,))):
        expected = jax.jit(step_of(layer_fn))(*mlp(7))
    assert_same(parallel(step_of(layer_fn), dp=2)(*mlp(7)), expected)


def test_a_layer_whose_weight_is_split_along_another_axis_keeps_its_own_collectives():
    def fn(scales, x, gather=lambda x: x):
        for scale in scales:
            x = jax.nn.gelu(jax.nn.gelu(x) * gather(scale))
        return x

    def gathering(scales, x):
        return fn(scales, x, lambda scale: ap.reshard(scale, mesh, jax.P()))

    mesh, args = ap.make_mesh(a=2, b=2), ([*np.tile(TABLES[0], (7, 1))], 4 * TABLES)
    shardings = {f"scales.{i}": jax.P("b" if i == 3 else "a") for i in range(7)}
    assert_same(ap.parallelize(gathering, mesh, shardings=shardings)(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize(
    "layer_fn", [plain, lambda xs, layer, i: jax.checkpoint(block)(xs[-1], layer)]
)
def test_xla_compiles_the_same_program_as_without_calls(layer_fn, monkeypatch):
    """FSDP's fences wait for the matmuls of earlier layers, and so reach across the calls."""
    args, found = mlp(8, width=128), []
    for evaluator in (lower.evaluate_outlined, evaluate):
        monkeypatch.setattr(lower, "evaluate_outlined", evaluator)
        strategy = {"auto": {"memory_limit": 1e9}}
        step = ap.parallelize(step_of(layer_fn), ap.make_mesh(fsdp=2), strategy=strategy)
        assert any(op.name == "fence" for op in step.plan(*args).program(0).ops)
        (compiled,) = step.lower(*args).compile()._executables.values()
        ops = collections.Counter(re.findall(r"= (\w+\[.*?\])\S* ([a-z-]+)\(", compiled.as_text()))
        found.append((ops, compiled.memory_analysis().temp_size_in_bytes))
    assert found[0] == found[1]
