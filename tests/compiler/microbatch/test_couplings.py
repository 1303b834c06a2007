"""Steps whose examples interact are exact in micro-batches, at the least cost, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import autopar as ap
from autopar.cost.ops import matmul_flops as flops
from tests.compiler.microbatch import coupled_losses as losses
from tests.compiler.microbatch.coupled_losses import BATCH, LOSSES, PARAMS, standardized
from tests.oracle import (
    assert_exact,
    assert_same,
    gradient_step,
    matmul_flops,
    mlp_apply,
    normal,
    parallel,
    stages_of,
    training,
)
from tests.rewrites.attentions import by_hand

ROOMY = {"auto": {"memory_limit": 1e9}}


def planned(fn, *args, mesh=None, pipeline=(), **sections):
    """Checks `fn` against one device in 4 micro-batches, and returns the plan."""
    strategy = {"pipeline": {"accumulate_steps": 4, **dict(pipeline)}, **sections}
    step = ap.parallelize(fn, ap.make_mesh(**mesh or {"pp": 2, "dp": 2}), strategy=strategy)
    assert_same(step(*args), jax.jit(fn)(*args))
    return step.plan(*args)


def extra_passes(plan, loss_fn, *args):
    """The matmul work of all devices beyond one device's, in forward passes."""
    ops = plan._execution.program.ops
    ours = sum(flops(op) * op.dist.mesh.size * (4 if op.site.in_loop else 1) for op in ops)
    forward, both = (
        matmul_flops(jax.make_jaxpr(fn)(*args).jaxpr) for fn in (loss_fn, jax.grad(loss_fn))
    )
    return (ours - both) / forward


def stacked_bytes(plan):
    return sum(op.outputs[0].nbytes for op in plan._execution.program.ops if op.name == "collect")


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.wide(8)
def test_exact_for_at_most_one_more_forward_pass(name):
    plan = planned(gradient_step(LOSSES[name]), PARAMS, BATCH)
    assert (
        plan.exact
        and "Examples interact. tests/" in str(plan)
        and "whole batch," not in "".join(plan.warnings)
    )
    # Where both stages hold an embedding, both compute the small coupled matmuls.
    assert extra_passes(plan, LOSSES[name], PARAMS, BATCH) <= 1.1
    assert (
        stacked_bytes(plan)
        <= (4 if name in ("simclr", "contrast_in_each_layer") else 2) * BATCH["x"].nbytes
    )


@pytest.mark.parametrize("name", ["clip", "simcse", "scanned_balance", "one_batch_norm"])
@pytest.mark.wide(6)
def test_activations_that_fit_are_kept_and_nothing_runs_twice(name):
    fn = gradient_step(LOSSES[name])
    plan = planned(fn, PARAMS, BATCH, **ROOMY)
    assert extra_passes(plan, LOSSES[name], PARAMS, BATCH) <= 0 and "all are kept" in str(plan)
    tight = (
        planned(fn, PARAMS, BATCH, auto={"memory_limit": plan.peak_bytes - 1})
        if name == "simcse"
        else None
    )
    assert tight is None or "extra forward pass" in str(tight)


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
@pytest.mark.parametrize("mode", ["FThenB", "Eager1F1B", "VPP", "ZBH1", "ZBVPP", "Auto"])
@pytest.mark.wide(6)
def test_every_schedule_and_executor(mode, executor):
    pipeline = {"schedule_mode": mode, "executor": executor, "vpp_degree": 1 + ("VPP" in mode)}
    sections = ROOMY if (len(mode) + len(executor)) % 2 else {}
    planned(gradient_step(losses.clip), PARAMS, BATCH, pipeline=pipeline, **sections)


@pytest.mark.parametrize("name", ["dice", "hardest", "simclr", "one_batch_norm", "sinkhorn"])
def test_the_loops_share_their_cuts_so_each_weight_has_one_stage(name):
    plan = parallel(gradient_step(LOSSES[name]), 4, pp=2, dp=2).plan(PARAMS, BATCH)
    assert {*stages_of(plan, "params.tower.{}.w", 6)} == {(0, 1), (2, 3)}


def test_a_tower_that_is_called_twice_gets_a_warning():
    plan = parallel(gradient_step(losses.simcse), 4, pp=2).plan(PARAMS, BATCH)
    assert "call it once on their concatenation" in str(plan)


def with_layer(layer):
    def loss_fn(params, batch):
        x = layer(params, mlp_apply(params["tower"][:2], batch["x"]))
        return (
            3 * jnp.sqrt((mlp_apply(params["tower"][2:], x) ** 2).mean())
            + (params["head"] ** 2).sum()
        )

    return loss_fn


def attention(params, x):
    heads = x.reshape(-1, 4, 2, 2)
    return by_hand()(heads, heads, heads).reshape(x.shape)


def scanned(params, x):
    def layer(x, w):
        return lax.cond(w[0, 0] > 0, jax.nn.relu, jnp.sin, x @ w), None

    return lax.scan(jax.checkpoint(layer), x, jnp.stack([x["w"] for x in params["tower"]]))[0]


clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1e-3, 1e-3),))
shifted = jax.custom_vjp(lambda x: x)
shifted.defvjp(lambda x: (x, None), lambda _, g: (g + 1e-3,))


@pytest.mark.parametrize(
    ("layer", "is_linear"),
    [
        (lambda params, x: x, True),
        (attention, True),
        (scanned, True),
        (lambda params, x: clipped(x), False),
        (lambda params, x: shifted(x), False),
        (lambda params, x: lax.scan(lambda x, _: (shifted(x), None), x, length=2)[0], False),
    ],
)
@pytest.mark.wide(4)
def test_a_scalar_scales_the_gradients_only_if_backward_is_linear(layer, is_linear):
    build = {"fuse_dot_product_attention": True}
    plan = planned(gradient_step(with_layer(layer)), PARAMS, BATCH, build=build)
    assert ("scaled afterwards" in str(plan)) == is_linear != ("extra forward pass" in str(plan))


def test_cotangents_in_float16_keep_their_factor():
    fn = gradient_step(with_layer(lambda params, x: x.astype("float16").astype("float32")))
    assert "extra forward pass" in str(parallel(fn, 4).plan(PARAMS, BATCH))


def test_a_frozen_tower_runs_once():
    plan = planned(gradient_step(losses.frozen_keys), PARAMS, BATCH)
    assert extra_passes(plan, losses.frozen_keys, PARAMS, BATCH) <= 0 and "no extra" in str(plan)


@pytest.mark.parametrize("name", ["clip", "one_batch_norm", "projector"])
def test_evaluation_repeats_nothing(name):
    assert "extra forward" not in str(planned(LOSSES[name], PARAMS, BATCH))


def test_two_coupled_passes_and_an_optimizer():
    def sharpness_aware(params, batch):
        nudged = jax.tree.map(lambda w, g: w + g / 9, params, jax.grad(losses.rmse)(params, batch))
        return training(tx, losses.clip)(nudged, tx.init(params), batch)

    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9))
    text = str(planned(sharpness_aware, PARAMS, BATCH, mesh={"pp": 2, "fsdp": 2}))
    assert "scaled afterwards" in text and "extra forward pass" in text


def test_a_gradient_cache_written_by_hand():
    def fn(params, batch):
        embeddings = losses.two_towers(params, batch)
        loss, slopes = jax.value_and_grad(lambda z: losses.symmetric(z[0] @ z[1].T))(embeddings)
        return loss, jax.vjp(lambda params: losses.two_towers(params, batch), params)[1](slopes)

    planned(fn, PARAMS, BATCH)


def test_dropout_is_the_same_in_both_passes_and_its_counter_advances_once():
    def create():
        rngs = nnx.Rngs(0)
        block = lambda: (nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))  # noqa: E731
        return nnx.Sequential(*block(), *block(), *block())

    def fn(model, batch):
        return nnx.value_and_grad(lambda m: losses.symmetric((z := m(batch)) @ jnp.sin(z).T / 9))(
            model
        )

    ours, theirs, step = create(), create(), parallel(fn, 4, pp=2, dp=2)
    for _ in range(2):
        found, expected = step(ours, BATCH["x"]), nnx.jit(fn)(theirs, BATCH["x"])
        assert_same((found, nnx.state(ours)), (expected, nnx.state(theirs)))


def test_memory_falls_with_the_micro_batches():
    params = {"tower": [{"w": normal(64, 64), "b": normal(64)}] * 8}
    batch = jax.ShapeDtypeStruct((64, 256, 64), np.float32)

    def loss_fn(params, batch):
        z = losses.embed(params, batch).mean(1)
        return losses.symmetric(z @ z.T)

    one, many = (parallel(gradient_step(loss_fn), n).plan(params, batch) for n in (1, 16))
    assert many.peak_bytes < one.peak_bytes / 4


def in_every_layer(params, batch):
    x = batch["x"]
    for layer in params["tower"]:
        x = standardized(mlp_apply([layer], x))
    return (x * batch["y"]).sum()


def in_a_scan(params, batch):
    def body(x, _):
        return standardized(mlp_apply(params["tower"][:1], x)), None

    return (lax.scan(body, batch["x"], length=3)[0] * batch["y"]).sum()


@pytest.mark.parametrize(("loss", "where"), [(in_every_layer, "again"), (in_a_scan, "each trip")])
def test_a_chain_of_couplings_is_refused_by_line(loss, where):
    line = standardized.__code__.co_firstlineno + 1
    with pytest.raises(ap.CouplingError, match=f"losses.py:{line}.*{where}.*chain.*exact=False"):
        parallel(gradient_step(loss), 2).plan(PARAMS, BATCH)
    assert_exact(loss, PARAMS, BATCH, dp=2)


def test_a_checkpoint_around_the_coupling_changes_nothing():
    plan = planned(gradient_step(jax.checkpoint(losses.rmse)), PARAMS, BATCH)
    assert "scaled afterwards" in str(plan) and not stacked_bytes(plan)


@pytest.mark.parametrize("shift", [-84, 60])
def test_scaling_keeps_its_digits_where_the_sum_is_tiny_or_huge(shift):
    def loss_fn(params, batch):
        return jnp.log(jnp.exp(losses.embed(params, batch["x"]) + shift).sum())

    assert "scaled afterwards" in str(planned(gradient_step(loss_fn), PARAMS, BATCH))


@pytest.mark.parametrize("chunks", [4, 8])
def test_a_chunked_loss_that_counts_its_tokens_in_the_loop(chunks):
    def loss_fn(params, batch):
        def add(sums, part):
            each = jax.nn.logsumexp(part[0] @ params["head"], -1)
            return (sums[0] - (each * part[1]).sum(), sums[1] + part[1].sum()), None

        rows = losses.embed(params, batch["x"]), batch["y"][:, 0] > 0
        parts = [x.reshape(chunks, -1, *x.shape[1:]) for x in rows]
        return jnp.divide(*lax.scan(add, (0.0, 0), parts)[0])

    plan = planned(gradient_step(loss_fn), PARAMS, BATCH)
    assert extra_passes(plan, loss_fn, PARAMS, BATCH) <= 0 and not stacked_bytes(plan)
