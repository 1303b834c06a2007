import jax
import jax.numpy as jnp
import optax
import pytest

import autopar as ap
from tests.oracle import (
    assert_exact,
    assert_replicas_agree,
    assert_same,
    gradient_step,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    parallel,
    sgd_step,
    stages_of,
    traffic,
    training,
)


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


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
@pytest.mark.parametrize(
    "tx",
    [optax.adamw(0.1), optax.apply_if_finite(optax.lion(0.1), 3), optax.flatten(optax.adamw(0.1))],
    ids=["adamw", "if", "flat"],
)
@pytest.mark.wide(6)
def test_one_stage_updates_a_tied_weight_so_that_its_copies_stay_equal(tx, executor):
    def train(params, opt_state, batch):
        grads = jax.grad(lambda p: mlp_loss([*p, p[1], p[0]], batch))(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params, batch = mlp(depth=7)
    state = params, tx.init(params)
    step = parallel(train, 4, donate=(0, 1), options={"executor": executor}, pp=3)
    ap.check(step, *state, batch)
    for _ in range(5):
        state = step(*state, batch)
    for leaf in jax.tree.leaves(state):
        assert_replicas_agree(leaf)
    layouts = step.plan(*state, batch).layouts
    shared = [path for path, layout in layouts.items() if len(layout.mesh.process_ids) > 1]
    assert [path for path in shared if path.endswith(".w")] == ["params.0.w", "params.1.w"]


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
@pytest.mark.wide(2)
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


def test_thirty_layers_on_four_stages():
    layers = stages_of(parallel(sgd_step, 2, pp=4).plan(*mlp(depth=30)), "params.{}.w", 30)
    assert layers == sorted(layers) and sorted(map(layers.count, set(layers))) == [7, 7, 8, 8]


def test_a_bias_that_all_layers_share_and_weights_that_are_closed_over():
    frozen = normal(256, 256) / 16

    def loss(params, batch):
        x = batch["x"]
        for layer in params["layers"]:
            x = mlp_apply([layer], x + params["bias"]) @ frozen
        return x.mean()

    tx, (layers, batch) = optax.clip_by_global_norm(0.01), mlp(depth=3, width=256)
    params = {"layers": layers, "bias": normal(256)}
    assert_exact(training(tx, loss), params, tx.init(params), batch, micro=2, pp=3)


@pytest.mark.parametrize("micro", [1, 2])
def test_a_cut_through_a_checkpoint_when_the_loss_is_dropped(micro):
    def fn(params, batch):
        return jax.grad(jax.checkpoint(mlp_loss))(params, batch)

    plan = assert_exact(fn, *mlp(depth=6), micro=micro, pp=3)
    assert stages_of(plan, "params.{}.w", 6) == [(i // 2,) for i in range(6)]
    assert traffic(plan) == {("send", "pp"): 4 * micro}


@pytest.mark.parametrize(
    "options",
    [{"options": {"cuts": ["params_1"]}}, {"mode": "VPP", "options": {"vpp_degree": 2}}],
    ids=["cuts", "vpp"],
)
def test_evaluation_leaves_the_weights_where_training_put_them(options):
    params, batch = mlp(depth=8)
    evaluate = parallel(mlp_loss, 2, pp=2, fsdp=2)
    evaluate(params, batch)
    params, _ = parallel(sgd_step, 2, pp=2, fsdp=2, **options)(params, batch)
    assert_same(evaluate(params, batch), jax.jit(mlp_loss)(ap.gather(params), batch))
    plan = evaluate.plan(params, batch)
    assert plan.in_shardings[0] == jax.tree.map(lambda leaf: leaf.sharding, params)
    assert {c.bytes for c in plan.collectives if c.kind == "send"} == {4 * 16 * 4}


def test_a_frozen_teacher_counts_for_its_forward_pass_only():
    def loss(params, batch):
        target = jax.lax.stop_gradient(mlp_apply(params[:6], batch["x"]))
        return jnp.mean((mlp_apply(params[6:], batch["x"]) - target) ** 2)

    plan = parallel(gradient_step(loss), 2, pp=2).plan(*mlp(depth=12, width=256))
    assert stages_of(plan, "params.{}.w", 12).count((1,)) in (4, 5)


def test_the_copies_of_a_weight_that_four_stages_share_stay_equal():
    def loss(params, batch):
        x, rows = batch["x"], jnp.arange(16) % 3
        biases = [params["table"][rows + i].sum(0) for i in range(2)]
        for i, layer in enumerate(params["layers"]):
            x = mlp_apply([layer], x + biases[i // 2] / 16)
        return x.sum()

    layers, batch = mlp()
    assert_exact(
        gradient_step(loss), {"layers": layers, "table": normal(4, 16)}, batch, micro=2, pp=4
    )


@pytest.mark.parametrize(
    "axes", [{"fsdp": 1}, {"pp": 2, "fsdp": 1, "dp": 1}, {"pp": 1, "fsdp": 2}], ids=str
)
def test_axes_of_one_device_rescale_no_gradient(axes):
    assert_exact(gradient_step(mlp_loss), *mlp(), micro=4, **axes)


def test_a_weight_that_only_a_penalty_and_a_norm_read_lives_on_one_stage():
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0))

    def step(params, batch):
        grads = jax.grad(lambda p: mlp_loss(p["layers"], batch) + (p["unused"] ** 2).sum())(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params))[0])

    layers, batch = mlp()
    plan = assert_exact(step, {"layers": layers, "unused": normal(4, 7)}, batch, micro=2, pp=2)
    assert plan.layouts["params.unused"].mesh.size == 1


def test_a_function_that_goes_on_after_a_gradient_can_be_cut_there():
    def fn(params, batch):
        force = jax.grad(lambda x: jnp.tanh(x @ params[0]["w"]).sum())(batch["x"])
        return mlp_apply(params[1:], force)

    plan = assert_exact(fn, *mlp(), micro=2, pp=4)
    assert plan.layouts["params.3.w"].mesh.process_ids == (3,)
