"""GPT-2 and Llama, unedited, against one device."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from models.gpt2 import GPT2, GPT2Config
from models.llama import Llama, LlamaConfig
from tests.oracle import (
    assert_same,
    gradient_step,
    matmul_flops,
    normal,
    parallel,
    traffic,
)

COLUMN, ROW = P(None, "tp"), P("tp", None)
TOKENS = np.random.default_rng(0).integers(0, 96, (8, 13))


def next_token_loss(apply, params, batch):
    logits = apply(params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def random_weights(shapes):
    """No bias is zero, so that one added once per shard would show."""
    leaves, tree = jax.tree.flatten(shapes)
    drawn = [normal(*x.shape, seed=i) * 0.15 + (x.ndim == 1) * 0.5 for i, x in enumerate(leaves)]
    return tree.unflatten(drawn)


def gpt2():
    config = GPT2Config(vocab_size=96, max_length=16, width=32, depth=2, heads=4)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: GPT2(config, rngs=nnx.Rngs(0))))
    shardings = {
        "*.qkv.kernel": COLUMN,
        "*.attn.proj.kernel": ROW,
        "*.up.kernel": COLUMN,
        "*.down.kernel": ROW,
    }
    return (lambda params, tokens: nnx.merge(graph, params)(tokens)), shapes, shardings


def llama():
    model = Llama(LlamaConfig(vocab_size=96, width=32, depth=2, heads=4, kv_heads=2, hidden=48))
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"]
    shardings = {"*.[qkv]_proj.kernel": COLUMN, "*.o_proj.kernel": ROW, "*.down_proj.kernel": ROW}
    shardings |= {"*.gate_proj.kernel": COLUMN, "*.up_proj.kernel": COLUMN}
    return (lambda params, tokens: model.apply({"params": params}, tokens)), shapes, shardings


@functools.cache
def problem(build):
    apply, shapes, shardings = build()
    fn, params = gradient_step(functools.partial(next_token_loss, apply)), random_weights(shapes)
    return fn, params, shardings, jax.jit(fn)(params, TOKENS)


@pytest.mark.parametrize("build", [gpt2, llama])
@pytest.mark.parametrize(
    ("axes", "micro"),
    [({"dp": 4}, 1), ({"tp": 2}, 1), ({"pp": 2}, 4), ({"pp": 2, "dp": 2, "tp": 2}, 2)],
    ids=["dp", "tp", "pp", "all"],
)
@pytest.mark.wide(6)
def test_loss_and_gradients_match_with_the_work_split(build, axes, micro):
    fn, params, shardings, expected = problem(build)
    step = parallel(fn, micro, shardings if "tp" in axes else None, **axes)
    assert_same(step(params, TOKENS), expected)

    plan = step.plan(params, TOKENS)
    assert plan.fallbacks == []
    whole = matmul_flops(jax.make_jaxpr(fn)(params, TOKENS))
    per_stage = plan.mesh.size // axes.get("pp", 1)
    ranks = range(0, plan.mesh.size, per_stage)
    done = sum(matmul_flops(plan.program(rank).jaxpr) for rank in ranks) * micro * axes.get("dp", 1)
    head = 3 * 2 * TOKENS[:, 1:].size * 32 * 96  # No pattern names the vocabulary.
    assert done == (whole - head) / axes.get("tp", 1) + head


@pytest.mark.parametrize("build", [gpt2, llama])
def test_column_and_row_weights_and_their_gradients_are_split(build):
    fn, params, shardings, _ = problem(build)
    step = parallel(fn, 1, shardings, tp=2)
    placed, _ = step.place(params, TOKENS)
    _, grads = step(placed, TOKENS)
    kernels = 0
    for (path, weight), grad in zip(
        jax.tree.leaves_with_path(placed), jax.tree.leaves(grads), strict=True
    ):
        if "kernel" in str(path) and "lm_head" not in str(path):
            kernels += 1
            assert weight.addressable_shards[0].data.size == weight.size // 2
            assert grad.sharding == weight.sharding
    assert kernels == 2 * {gpt2: 4, llama: 7}[build]


def test_llama_needs_two_all_reduces_per_block_each_way():
    fn, params, shardings, _ = problem(llama)
    assert traffic(parallel(fn, 1, shardings, tp=2).plan(params, TOKENS)) == {
        ("all_reduce", "tp"): 8
    }


@pytest.mark.parametrize("build", [gpt2, llama])
def test_one_activation_and_one_cotangent_cross_the_cut(build):
    fn, params, _, _ = problem(build)
    plan = parallel(fn, 4, pp=2).plan(params, TOKENS)
    crossing = [(c.stage, c.bytes) for c in plan.collectives if c.times == 4]
    assert crossing == [(0, 2 * 12 * 32 * 4), (1, 2 * 12 * 32 * 4)]
