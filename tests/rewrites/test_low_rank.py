"""LoRA as `W + A @ B`: the base costs no gradient, and only the adapters' are reduced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.oracle import assert_same, normal, parallel, total_flops

WIDTH, RANK, DEPTH, ROWS = 128, 2, 2, 256


def layers(weight, apply=jnp.matmul):
    def loss(lora, base, x):
        for i in range(DEPTH):
            x = jnp.tanh(apply(x, weight(base[i], lora["a"][i], lora["b"][i])))
        return (x**2).mean()

    return loss


def merged(w, a, b):
    return w + a @ b


def by_heads(x, w):
    return jnp.einsum("...i,ihd->...hd", x, w.reshape(WIDTH, 4, -1)).reshape(x.shape)


def scanned(is_merged_first, wrap=lambda layer: layer):
    def loss(lora, base, x):
        def layer(x, weights):
            return jnp.tanh(x @ (weights if is_merged_first else merged(*weights))), None

        stacks = jnp.stack(base), jnp.stack(lora["a"]), jnp.stack(lora["b"])
        xs = stacks[0] + 2 * (stacks[1] @ stacks[2]) if is_merged_first else stacks
        return (jax.lax.scan(wrap(layer), x, xs)[0] ** 2).mean()

    return loss


SPELLINGS = {
    "plain": layers(merged),
    "scaled": layers(lambda w, a, b: w + 16 * (a @ b) / RANK),
    "transposed": layers(lambda w, a, b: w.T + b.T @ a.T, lambda x, w: x @ w.T),
    "by heads": layers(merged, by_heads),
    "used twice": layers(merged, lambda x, w: x @ w + jnp.sin(x) @ w),
    "checkpointed": layers(merged, jax.checkpoint(jnp.matmul)),
    "in a scan": scanned(False),
    "before a scan": scanned(True),
    "before a checkpointed scan": scanned(True, jax.checkpoint),
}


def arguments():
    lora = {
        name: [0.1 * normal(*shape, seed=i + 10 * shape[0]) for i in range(DEPTH)]
        for name, shape in (("a", (WIDTH, RANK)), ("b", (RANK, WIDTH)))
    }
    base = [0.1 * normal(WIDTH, WIDTH, seed=i) for i in range(DEPTH)]
    return lora, base, normal(8, ROWS // 8, WIDTH, seed=5)


def planned(loss, args, rtol=1e-5, argnums=0, **options):
    def step(lora, base, batch):
        return jax.value_and_grad(loss, argnums)(lora, base, batch)

    split = parallel(step, **options)
    assert_same(split(*args), jax.jit(step)(*args), rtol)
    return split.plan(*args)


def sent(plan, *kinds):
    return sum(c.bytes for c in plan.collectives if c.kind in kinds)


def reduced(plan):
    return sent(plan, "all_reduce", "reduce_scatter")


ADAPTERS = DEPTH * 2 * WIDTH * RANK * 4
MATMUL = 2 * ROWS * WIDTH * WIDTH


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.wide(2)
def test_only_the_adapters_get_gradients(spelling):
    plan = planned(SPELLINGS[spelling], arguments(), micro=2, dp=2)
    assert reduced(plan) <= ADAPTERS + 8
    # Forward, and backward to each layer's input. The weights' gradients would add one more.
    uses = DEPTH * (2 if spelling == "used twice" else 1)
    assert total_flops(plan) < 2.2 * uses * MATMUL


@pytest.mark.parametrize("spelling", ["scaled", "before a scan"])
@pytest.mark.parametrize("mesh", [{"fsdp": 4}, {"pp": 2, "fsdp": 2}], ids=str)
@pytest.mark.wide(2)
def test_fsdp_reduces_only_the_adapters(spelling, mesh):
    plan = planned(SPELLINGS[spelling], arguments(), micro=2, **mesh)
    assert reduced(plan) <= 3 * ADAPTERS, plan


@pytest.mark.parametrize("dtype", ["int8", "int4", "bfloat16"])
@pytest.mark.parametrize("is_merged", [False, True])
def test_a_narrow_base_is_split_and_gathered_as_it_is_stored(dtype, is_merged):
    def loss(lora, base, x):
        for (codes, scale), a, b in zip(base, lora["a"], lora["b"], strict=True):
            w = codes.astype(np.float32) * scale
            x = jnp.tanh(x @ (w + a @ b) if is_merged else x @ w + x @ a @ b)
        return (x**2).mean()

    lora, base, x = arguments()
    base = [(jnp.asarray(20 * w).astype(dtype), np.full(WIDTH, 0.05, "f")) for w in base]
    plan = planned(loss, (lora, base, x), fsdp=4)
    assert plan.layouts["base.0.0"].local_shape((WIDTH, WIDTH)) != (WIDTH, WIDTH)
    assert sent(plan, "all_gather") < DEPTH * base[0][0].nbytes + 2 * ADAPTERS, plan
    assert reduced(plan) <= 3 * ADAPTERS, plan


def test_a_gradient_that_is_no_matmul_is_reduced_after_its_factors():
    def loss(lora, base, tokens):
        return jnp.tanh(merged(base[0], lora["a"][0], lora["b"][0])[tokens]).mean()

    lora, base, _ = arguments()
    plan = planned(loss, (lora, base, np.arange(64).reshape(8, 8)), micro=2, dp=2)
    assert reduced(plan) <= ADAPTERS


def test_a_base_that_is_trained_too_keeps_its_one_gradient():
    plan = planned(SPELLINGS["plain"], arguments(), argnums=(0, 1), dp=2)
    assert reduced(plan) <= DEPTH * WIDTH * WIDTH * 4 + 8


def test_a_merge_that_is_cast_to_bfloat16():
    def apply(x, w):
        return (x.astype("bfloat16") @ w.astype("bfloat16")).astype("float32")

    assert reduced(planned(layers(merged, apply), arguments(), 2e-2, dp=2)) <= ADAPTERS + 8


def test_a_mask_is_no_low_rank_factor():
    loss = layers(lambda w, a, b: jnp.einsum("ij,ij->ij", w, a @ b))
    plan = planned(loss, arguments(), dp=2)
    assert plan.peak_bytes < 8 * ROWS * WIDTH * 4 * DEPTH
