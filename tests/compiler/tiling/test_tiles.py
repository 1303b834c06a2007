"""Tiles: forced on at small sizes for their numbers, and left to themselves for their memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from benchmarks.plain_llama import PlainLlama
from tests.compiler.tiling import losses
from tests.compiler.tiling.losses import LOSSES
from tests.oracle import (
    assert_same,
    gradient_step,
    local_shapes,
    matmul_flops,
    normal,
    total_flops,
    traffic,
)

LARGE = {"examples": 2, "length": 4096, "width": 16, "vocabulary": 2048}  # 64 MiB of logits.
SPLIT_HEADS = {"params.head": P(None, "tp"), "params.other": P(None, "tp")}


def tiled(fn, tile=True, pipeline=None, shardings=None, **axes):
    strategy = {"build": {"tile": tile}, "pipeline": pipeline or {"accumulate_steps": 1}}
    return ap.parallelize(
        fn, ap.make_mesh(**axes or {"dp": 1}), strategy=strategy, shardings=shardings
    )


def temporaries(executables):
    return max(executable.memory_analysis().temp_size_in_bytes for executable in executables)


@functools.cache
def large_arguments():
    return losses.arguments(**LARGE)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.wide(8)
def test_large_values_are_tiled_unasked_in_a_quarter_of_the_memory(name):
    fn, args = gradient_step(LOSSES[name]), large_arguments()
    if name == "pairwise_distances":
        args = losses.arguments(2, 3000, 4, 8)
    step, plain = ap.parallelize(fn, ap.make_mesh(dp=1)), jax.jit(fn).lower(*args).compile()
    assert_same(step(*args), plain(*args), 1e-4)
    assert temporaries(step.compile(*args).values()) <= temporaries([plain]) / 4
    rewrite = step.plan(*args).rewrites[0]
    assert rewrite.flag == "tile" and "losses.py" in rewrite.source
    assert rewrite.bytes_saved > 50e6


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.wide(6)
def test_they_combine_with_a_mesh_and_cost_no_more_traffic(name):
    fn, args = gradient_step(LOSSES[name]), losses.arguments(length=13, vocabulary=42)
    step, plain = (tiled(fn, on, shardings=SPLIT_HEADS, dp=2, tp=2) for on in (True, False))
    assert_same(step(*args), jax.jit(fn)(*args))
    plans = step.plan(*args), plain.plan(*args)
    assert plans[0].rewrites and not plans[1].rewrites
    assert set(traffic(plans[0])) == set(traffic(plans[1]))


@pytest.mark.parametrize(
    ("axes", "pipeline"),
    [
        ({"fsdp": 4}, {"accumulate_steps": 2}),
        ({"dp": 2, "cp": 2}, None),
        ({"pp": 2}, {"accumulate_steps": 4, "schedule_mode": "FThenB"}),
        ({"pp": 2, "dp": 2}, {"accumulate_steps": 2, "schedule_mode": "ZBH1"}),
        ({"pp": 2}, {"accumulate_steps": 2, "executor": "single_program"}),
    ],
    ids=str,
)
@pytest.mark.wide(2)
def test_they_combine_with_micro_batches_and_stages(axes, pipeline):
    fn, args = gradient_step(losses.capped_with_z_loss), losses.arguments(examples=8)
    step = tiled(fn, pipeline=pipeline, **axes)
    assert_same(step(*args), jax.jit(fn)(*args))
    assert any(",40] in" in rewrite.what for rewrite in step.plan(*args).rewrites)


def test_a_vocabulary_that_does_not_divide_keeps_its_padding_out():
    mesh, args = ap.make_mesh(tp=3), losses.arguments(vocabulary=41)

    def loss_fn(p, batch):
        z = ap.shard_tensor(losses.logits(p, batch), mesh, [ap.Shard(2)])
        return losses.xent(z, batch["y"]).mean()

    step = tiled(gradient_step(loss_fn), tp=3)
    assert_same(step(*args), jax.jit(gradient_step(losses.plain))(*args))
    assert any(",14] in" in rewrite.what for rewrite in step.plan(*args).rewrites)


@pytest.mark.parametrize("name", ["plain", "shifted", "distilled", "with_accuracy"])
def test_one_loop_makes_the_value_and_the_gradients(name):
    fn, args = gradient_step(LOSSES[name]), large_arguments()
    plan = ap.parallelize(fn, ap.make_mesh(dp=1)).plan(*args)
    assert total_flops(plan) <= matmul_flops(jax.make_jaxpr(fn)(*args).jaxpr)
    assert max(map(np.prod, local_shapes(plan.program(0).jaxpr))) <= 2 * 4096 * 2048 / 16


def test_a_tiled_value_that_the_step_returns_is_computed_once():
    """A second copy would also round differently from the one that the other stages receive."""

    def loss_fn(p, batch):
        shares = jax.nn.softmax(losses.logits(p, batch))
        return (shares**2).sum(), shares

    fn, args = jax.grad(loss_fn, has_aux=True), losses.arguments()
    step = tiled(fn, pp=2)
    assert_same(step(*args), jax.jit(fn)(*args))
    plan = step.plan(*args)
    assert plan.rewrites
    assert total_flops(plan) == matmul_flops(jax.make_jaxpr(fn)(*args).jaxpr)


@pytest.mark.parametrize("level", ["attention", "layers", "auto"])
@pytest.mark.parametrize("name", ["plain", "capped_with_z_loss", "sigmoid_attention"])
@pytest.mark.wide(2)
def test_recomputation_does_not_bring_a_large_value_back(name, level):
    def narrow(p, batch):
        return LOSSES[name](jax.tree.map(lambda x: x.astype("bfloat16"), p), batch)

    def largest(**recompute):
        step = ap.parallelize(gradient_step(narrow), ap.make_mesh(dp=1), strategy=recompute)
        return max(map(np.prod, local_shapes(step.plan(*large_arguments()).program(0).jaxpr)))

    budget = {"budget": 2} if level == "auto" else {}
    assert largest(recompute={"level": level, **budget}) <= largest()


def test_bfloat16_terms_are_summed_in_float32():
    def total(x, w):
        return (x @ w).sum((0, 1))

    x, w = jnp.ones((2, 8192, 1), "bfloat16"), jnp.ones((1, 65536), "bfloat16")
    step = tiled(total)
    assert "in 2048 tiles" in step.plan(x, w).rewrites[0].what  # bfloat16 stops at 256 terms.
    np.testing.assert_array_equal(step(x, w), 16384)


@pytest.mark.parametrize("width", [1024, 4096])
def test_on_a_gpu_a_tile_has_enough_tokens_and_its_matmul_gives_the_float32_term(width):
    model = PlainLlama(0, width, 1, 1, 1, 128256)
    strategy = {"auto": {"hardware": "h100"}}
    step = ap.parallelize(model.gradient, ap.make_mesh(dp=1), strategy=strategy)
    plan = step.plan(*model.types(4, 8192)[::2])
    assert "in 16 tiles" in plan.rewrites[0].what
    assert f"f32[{width},128256] = dot_general" in str(plan.program(0).jaxpr)


def test_logits_that_are_returned_are_joined():
    def loss_fn(p, batch):
        z = losses.logits(p, batch)
        return losses.xent(z, batch["y"]).mean(), z

    fn, args = gradient_step(loss_fn, has_aux=True), losses.arguments(length=13)
    step = tiled(fn)
    assert_same(step(*args), jax.jit(fn)(*args))
    assert step.plan(*args).rewrites


@pytest.mark.parametrize("build", [{"tile": False}, {"enable": False}], ids=str)
def test_the_options_turn_them_off(build):
    step = ap.parallelize(
        gradient_step(losses.plain), ap.make_mesh(dp=1), strategy={"build": build}
    )
    assert not step.plan(*large_arguments()).rewrites


def test_small_values_and_ordinary_layers_are_left_alone():
    def mlp(p, batch):
        return ((jax.nn.gelu(batch @ p["up"]) @ p["down"]) ** 2).mean()

    shape = functools.partial(jax.ShapeDtypeStruct, dtype="float32")
    wide = {"up": shape((1024, 4096)), "down": shape((4096, 1024))}, shape((16384, 1024))
    small = losses.arguments(2, 256, 16, 2048)
    for fn, args in (mlp, wide), (losses.plain, small):
        assert not ap.parallelize(gradient_step(fn), ap.make_mesh(dp=1)).plan(*args).rewrites


def test_second_derivatives_stay_exact():
    def penalty(p, batch):
        grads = jax.grad(losses.capped_with_z_loss)(p, batch)
        return (grads["mix"] * normal(4, 4)).sum() + (grads["head"] ** 2).sum()

    fn, args = gradient_step(penalty), losses.arguments()
    assert_same(tiled(fn)(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_a_table_can_be_tiled_along_the_rows_that_are_looked_up(mode):
    def loss_fn(p, batch):
        table = jnp.tanh(p["u"][:, None] * p["v"]).cumsum(1)  # Only its rows can be tiled.
        picked = jnp.take(table, batch, axis=0, mode=mode, fill_value=2)
        return (picked**2).sum()

    args = {"u": normal(13), "v": normal(9)}, np.array([0, 12, 5, 5, 40], np.int32)
    step = tiled(gradient_step(loss_fn))
    assert_same(step(*args), jax.jit(gradient_step(loss_fn))(*args))
    assert "f32[13,9]" in step.plan(*args).rewrites[0].what


@pytest.mark.one_device
@pytest.mark.parametrize("name", ["plain", "shifted", "distilled", "with_accuracy"])
def test_they_can_be_forced_on_one_device(name):
    fn, args = gradient_step(LOSSES[name]), losses.arguments(2, 64, 8, 256)
    step = tiled(fn)
    assert_same(step(*args), jax.jit(fn)(*args))
    assert step.plan(*args).rewrites


def test_a_scatter_of_one_index_leaves_the_other_tiles_alone():
    def fn(x, rows, at):
        spread = jax.vmap(lambda x, row, at: jnp.zeros_like(x).at[at].add(row))(x, rows, at)
        return (x + spread).sum(1)

    step = ap.parallelize(fn, ap.make_mesh(dp=1), strategy={"build": {"tile": True}})
    for at in range(6):
        args = normal(1, 6, 2), normal(1, 2), np.int32([at])
        assert_same(step(*args), jax.jit(fn)(*args))
    assert "in 3 tiles" in step.plan(*args).rewrites[0].what
