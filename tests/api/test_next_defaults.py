"""Flags that are to become JAX's and Flax's defaults, where the installed versions have them."""

import jax
import pytest

from tests.oracle import run_script

SCRIPT = """
    import flax, jax, jax.numpy as jnp, optax, autopar as ap
    from flax import nnx
    from tests.oracle import assert_same, normal, parallel
    from tests.rewrites.attentions import by_hand

    ap.simulate_devices(4)
    {setting}
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1, 1),))

    @jax.checkpoint
    def layer(x, w):
        return x + by_hand()(clipped(jax.nn.relu(x @ w)), x, x)

    def fn(model, optimizer, batch):
        def loss_fn(model):
            x = batch
            for linear in model:
                x = layer(x, linear.kernel[...]) + linear.bias[...]
            return (x**2).mean()

        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        return loss

    def create():
        model = nnx.List([nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(2)])
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    build = dict(fuse_dot_product_attention=True)
    strategy = dict(pipeline=dict(accumulate_steps=2), build=build)
    step = ap.parallelize(fn, ap.make_mesh(pp=2, dp=2), strategy=strategy)
    ours, theirs, x = create(), create(), normal(4, 6, 2, 8)
    assert_same(step(*ours, x), nnx.jit(fn)(*theirs, x))
    assert_same(nnx.state(ours[0]), nnx.state(theirs[0]))
    ops = step.plan(*ours, x)._execution.program.walk()
    print(sum("box" in op.params for op in ops))
"""
FLAGS = [f"jax_{name}3" for name in ("remat", "custom_vjp", "custom_jvp")]
SETTINGS = [f"jax.config.update('{flag}', True)" for flag in FLAGS if flag in jax.config.values]


@pytest.mark.parametrize("setting", [*SETTINGS, "flax.config.update('nnx_graph_mode', False)"])
@pytest.mark.wide(4)
def test_a_step_is_exact_and_each_attention_is_two_kernels(setting):
    assert run_script(SCRIPT.format(setting=setting)).strip() == "4"


REWRITTEN = """
    import jax, jax.numpy as jnp, numpy as np, autopar as ap

    jax.config.update("{flag}", True)
    layer = jax.checkpoint(lambda w, x: jax.nn.relu(x @ w + 1 / 3 * w[0]))
    w = np.full((4, 4), 1 / 3, np.float32)
    mixed = ap.amp(layer)(w, w)
    fn = lambda w, batch: jax.nn.relu(batch @ w + w[0])
    strategy = dict(build=dict(fuse_gemm_epilogue=True))
    plan = ap.parallelize(jax.checkpoint(fn), ap.make_mesh(dp=1), strategy=strategy).plan(w, w)
    print(np.abs(mixed - layer(w, w)).max() > 1e-4, ["relu" in x.what for x in plan.rewrites])
"""


@pytest.mark.parametrize("flag", [flag for flag in FLAGS if flag in jax.config.values])
@pytest.mark.wide(2)
def test_mixed_precision_and_fusions_reach_into_checkpoints(flag):
    assert run_script(REWRITTEN.format(flag=flag)).strip() == "True [True]"
