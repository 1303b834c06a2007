import jax
import jax.numpy as jnp
import optax
import pytest

import autopar as ap
from tests.oracle import (
    assert_exact,
    gradient_step,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    parallel,
    sgd_step,
    traffic,
)


def stages_of(plan, pattern, count):
    return [plan.layouts[pattern.format(i)].mesh.process_ids for i in range(count)]


@pytest.mark.parametrize(("micro", "mode"), [(1, "1F1B"), (2, "1F1B"), (8, "1F1B"), (4, "FThenB")])
def test_any_layer_and_micro_batch_count(micro, mode):
    plan = assert_exact(sgd_step, *mlp(depth=7), micro=micro, mode=mode, pp=3)
    layers = stages_of(plan, "params.{}.w", 7)
    assert layers == sorted(layers) == stages_of(plan, "params.{}.b", 7)
    assert sorted(map(layers.count, set(layers))) == [2, 2, 3]
    assert traffic(plan) == {("send", "pp"): 4 * micro}


def test_a_large_head_gets_a_stage_to_itself():
    def loss(params, batch):
        return (mlp_apply(params["body"], batch["x"]) @ params["head"]).mean()

    body, batch = mlp()
    plan = parallel(gradient_step(loss), 2, pp=2).plan(
        {"body": body, "head": normal(16, 128)}, batch
    )
    assert stages_of(plan, "params.body.{}.w", 4) == [(0,)] * 4


def test_tied_gradients_and_the_global_norm_cross_once_per_step():
    tx = optax.chain(optax.clip_by_global_norm(0.01), optax.adam(1e-2))

    def train(params, opt_state, batch):
        grads = jax.grad(lambda p: mlp_loss([*p, {"w": p[0]["w"].T, "b": 0}], batch))(params)
        updates, opt_state = tx.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    params, batch = mlp(depth=11)
    step = parallel(train, 4, pp=3)
    ap.check(step, params, tx.init(params), batch)
    plan = step.plan(params, tx.init(params), batch)
    assert plan.layouts["params.0.w"].mesh.process_ids == (0, 2)
    once = sorted(c.bytes for c in plan.collectives if c.times == 1)
    assert once == [4] * 3 * 2 + [16 * 16 * 4] * 2
    assert sum(c.times == 4 for c in plan.collectives) == 4


def test_a_weight_used_many_times_has_one_accumulator():
    params, batch = mlp(depth=1)
    plan = assert_exact(gradient_step(lambda p, b: mlp_loss(p * 5, b)), params, batch, micro=4)
    assert sum(op.name == "accumulate" for op in plan.program(0).ops) == 3


def test_a_skip_goes_straight_to_its_stage_and_a_mask_is_made_on_each():
    def loss(params, batch):
        mask, first = batch["y"] > 0, mlp_apply(params[:1], batch["x"])
        x = first
        for layer in params[1:]:
            x = mlp_apply([layer], x) * mask
        return jnp.sum(x * first)

    plan = assert_exact(gradient_step(loss), *mlp(depth=6), micro=4, pp=3)
    assert traffic(plan) == {("send", "pp"): 4 * 2 * 3}


def test_only_matmul_results_are_kept_for_backward():
    def loss(params, batch):
        x = batch["x"]
        for layer in params:
            x = jax.nn.gelu(jax.nn.softmax(x @ layer["w"].T + layer["b"]))
        return x.sum()

    forward = parallel(gradient_step(loss), 2, pp=2).compile(*mlp())["stage0.forward"]
    # Two residuals, the activation that is sent on, and the flag that the job is done.
    assert sorted(x.shape for x in forward.out_info) == [(), (8, 16), (8, 16), (8, 16)]


def test_memory_is_flat_under_1f1b_and_grows_under_fthenb():
    def beyond_arguments(mode, micro):
        plan = parallel(sgd_step, micro, mode=mode, pp=2).plan(*mlp(depth=8, batch=64 * micro))
        return plan.peak_bytes - 64 * micro * 16 * 4

    assert beyond_arguments("1F1B", 4) == beyond_arguments("1F1B", 16)
    assert beyond_arguments("FThenB", 16) > 2 * beyond_arguments("FThenB", 4)


ADAM = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2))


@pytest.mark.parametrize("micro", [1, 4])
@pytest.mark.parametrize(
    "tx", [ADAM, optax.MultiSteps(ADAM, 2), optax.apply_if_finite(ADAM, 3)], ids=["adam", "2", "if"]
)
def test_optimizer_state_lives_with_its_weight(tx, micro):
    def loss_fn(params, batch):
        x = batch["x"]
        for layer in params:
            x = jax.nn.relu(x @ layer["w"] + layer["b"])
        return x.mean()

    def train(params, opt_state, batch):
        updates, opt_state = tx.update(jax.grad(loss_fn)(params, batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    params, batch = mlp(batch=256)
    plan = assert_exact(train, params, tx.init(params), batch, micro=micro, pp=4)
    for path, attr in plan.layouts.items():
        if path.endswith((".w", ".b")):
            assert attr.mesh.process_ids == (int(path.split(".")[-2]),), path
