"""The collectives of tensor, sequence, context and expert parallelism, on unedited models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import autopar as ap
from models.llama import Llama, LlamaConfig
from models.moe import MoE, MoEConfig
from models.resnet import ResNet, ResNetConfig
from models.vit import ViT, ViTConfig
from tests.api.test_models import gpt2, llama, next_token_loss, random_weights
from tests.oracle import (
    assert_exact,
    gradient_step,
    local_shapes,
    normal,
    parallel,
    traffic,
    training,
)

TOKENS = np.random.default_rng(0).integers(0, 96, (4, 13))
MEGATRON = llama()[2]


def language_model(model):
    params = random_weights(jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"])
    loss_fn = functools.partial(next_token_loss, lambda p, x: model.apply({"params": p}, x))
    return gradient_step(loss_fn), params


def small_llama(**changes):
    sizes = {"vocab_size": 96, "width": 32, "depth": 2, "heads": 4, "kv_heads": 2, "hidden": 48}
    return language_model(Llama(LlamaConfig(**sizes | changes)))


def test_sequence_parallel_turns_all_reduces_into_scatters_and_gathers():
    shardings = MEGATRON | {"batch": P(None, "tp")}
    plan = assert_exact(*small_llama(), TOKENS, shardings=shardings, tp=2)
    half = 4 * 6 * 32 * 4
    moves = [c.kind for c in plan.collectives if c.bytes == half]
    assert sorted(moves) == ["all_gather"] * 8 + ["reduce_scatter"] * 8
    assert not any(c.bytes == 2 * half for c in plan.collectives)


def test_a_fused_qkv_weight_costs_exchanges_that_the_plan_shows():
    apply, shapes, shardings = gpt2()
    step = parallel(gradient_step(functools.partial(next_token_loss, apply)), 1, shardings, tp=2)
    counts = traffic(step.plan(shapes, TOKENS))
    assert counts.pop(("all_reduce", "tp")) == 8 and counts.total() <= 2 * 4


@pytest.mark.parametrize("micro", [1, 4])
def test_a_fused_weight_moves_once_in_place_of_larger_activations(micro):
    def loss_fn(params, batch):
        a, b, c = jnp.split(batch @ params["fused"] + params["bias"], 3, -1)
        return jnp.tanh((a * b + c) @ params["out"]).mean()

    params = {"fused": normal(8, 24) / 3, "bias": normal(24), "out": normal(8, 8) / 3}
    shardings = {"*.fused": P(None, "tp"), "*.out": P("tp")}
    step = training(tx := optax.sgd(0.1, 0.9), loss_fn)
    args = params, tx.init(params), normal(256, 8)
    plan = assert_exact(step, *args, micro=micro, shardings=shardings, dp=2, tp=2)
    moves = [c for c in plan.collectives if c.kind != "all_reduce"]
    assert {c.times for c in moves} == {1} and sum(c.bytes for c in moves) <= 2 * 9 * 24 * 4


@pytest.mark.parametrize("tied", [False, True])
def test_a_vocabulary_of_50257_is_never_gathered(tied):
    shardings = {"*.embed.*": P("tp")} | ({} if tied else {"*.lm_head.*": P(None, "tp")})
    fn, params = small_llama(vocab_size=50257, depth=1, tie_embeddings=tied)
    plan = assert_exact(fn, params, TOKENS * 523, shardings=shardings, tp=4)
    assert plan.layouts["params.embed.embedding"].spec == P(None, "tp")
    wide = {shape for shape in local_shapes(plan.program(0).jaxpr) if shape[:2] == (4, 12)}
    assert max(shape[-1] for shape in wide) == 12565 and not traffic(plan)["all_gather", "tp"]


def test_heads_that_do_not_divide_stay_whole_and_the_plan_says_so():
    fn, params = small_llama(width=24, heads=3, kv_heads=3)
    plan = assert_exact(
        fn, params, TOKENS, shardings=MEGATRON | {"*.lm_head.*": P(None, "tp")}, tp=2
    )
    (warning,) = plan.warnings
    assert "4 of 19 matmuls stay whole along tp, at models/llama.py:" in warning


@pytest.mark.parametrize("axes", [{"cp": 4}, {"pp": 2, "dp": 2, "cp": 2}], ids=str)
@pytest.mark.wide(2)
def test_no_device_holds_the_whole_score_matrix(axes):
    plan = assert_exact(*small_llama(), TOKENS, micro=axes.get("pp", 1), **axes)
    for rank in (0, plan.mesh.size - 1):
        assert not any(shape.count(12) > 1 for shape in local_shapes(plan.program(rank).jaxpr))
    if "pp" not in axes:  # In each block, k and v are gathered, and their gradients scattered.
        counts = traffic(plan)
        assert (counts["all_gather", "cp"], counts["reduce_scatter", "cp"]) == (2 * 2 + 1, 2 * 2)


@pytest.mark.parametrize("axes", [{"ep": 4}, {"dp": 2, "ep": 2}], ids=str)
@pytest.mark.wide(2)
def test_tokens_move_to_their_experts(axes):
    model = MoE(MoEConfig(vocab_size=96, width=16, depth=2, heads=2, hidden=24, experts=4))
    params = random_weights(jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"])

    def loss_fn(params, batch):
        logits, balance = model.apply({"params": params}, batch)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch).mean() + balance

    shardings = {"*.experts.up": P("ep"), "*.experts.down": P("ep")}
    plan = assert_exact(gradient_step(loss_fn), params, TOKENS, shardings=shardings, **axes)
    counts = traffic(plan)
    assert counts["all_to_all", "ep"] == 2 * 4
    assert {kind for kind, *_ in counts} == {"all_reduce", "all_to_all"}
    assert not {(4, 16, 24), (4, 24, 16)} & local_shapes(plan.program(0).jaxpr)


def test_batch_statistics_span_the_devices():
    model, images = (
        ResNet(ResNetConfig(stage_sizes=(1, 1), width=4, classes=5)),
        normal(8, 16, 16, 3),
    )
    variables = random_weights(jax.eval_shape(model.init, jax.random.key(0), images))

    def fn(variables, batch):
        def loss_fn(params):
            given = variables | {"params": params}
            logits, stats = model.apply(given, batch, train=True, mutable=["batch_stats"])
            labels = np.arange(8) % 5
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

        return jax.value_and_grad(loss_fn, has_aux=True)(variables["params"])

    plan = assert_exact(fn, variables, images, dp=4)
    assert set(traffic(plan)) == {("all_reduce", "dp")} and not plan.warnings


def test_a_vision_transformer():
    config = ViTConfig(image_size=8, patch_size=4, width=16, depth=2, heads=2, classes=5)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: ViT(config, rngs=nnx.Rngs(0))))
    fn = gradient_step(lambda p, batch: jax.nn.logsumexp(nnx.merge(graph, p)(batch), 1).mean())
    shardings = {"*.query.kernel": P(None, "tp"), "*.up.kernel": P(None, "tp")}
    step = parallel(fn, 2, shardings, pp=2, fsdp=2, tp=2)
    args = random_weights(shapes), normal(8, 8, 8, 3)
    ap.check(step, *args)
    assert traffic(step.plan(*args))["all_reduce", "tp"] == 2 * 8
