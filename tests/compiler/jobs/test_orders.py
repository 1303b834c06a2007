"""Every schedule gives the same numbers as a run on one device."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import autopar as ap
from autopar.cost.ops import matmul_flops
from tests.compiler.spmd.test_patterns import MEGATRON, TOKENS, small_llama
from tests.oracle import (
    assert_exact,
    gradient_step,
    mlp,
    mlp_apply,
    parallel,
    sgd_step,
    stages_of,
    total_flops,
    traffic,
    training,
)

# As torch 2.13.0 orders it for 2 ranks and 4 micro-batches.
DUAL_PIPE_V = ap.Schedule.parse(
    [
        "0F0 0F1 0F2 3F0 3B0 3W0 3F1 0F3+3D1 3F2+0D0 3D2 3F3+0D1 3D3 0B2 0W2 0B3 0W3",
        "1F0 2F0 1F1 2F1 1F2 2D0 2F2+1D0 1F3+2D1 2F3+1D1 2D2 1D2 2B3 1B3 2W3 1W3",
    ]
)
DEGREES = {"FThenB": 1, "1F1B": 1, "Eager1F1B": 1, "VPP": 2, "ZBH1": 1, "ZBVPP": 2, "Auto": 1}


def ordered(mode, **options):
    if mode == "DualPipeV":
        return {"mode": DUAL_PIPE_V, "options": options}
    return {"mode": mode, "options": {"vpp_degree": DEGREES[mode], **options}}


@pytest.mark.parametrize(
    "mode",
    [
        mode if mode == "ZBVPP" else pytest.param(mode, marks=pytest.mark.slow)
        for mode in (*DEGREES, "DualPipeV")
    ],
)
@pytest.mark.parametrize(
    "executor", ["jobs", pytest.param("single_program", marks=pytest.mark.slow)]
)
def test_a_transformer_with_fsdp_and_tp(mode, executor):
    fn, params = small_llama(depth=4, tie_embeddings=True)
    shardings = {pattern: spec for pattern, spec in MEGATRON.items() if "head" not in pattern}
    batch = jnp.concatenate([TOKENS, TOKENS[:, ::-1]])
    options = ordered(mode, executor=executor) | {
        "shardings": shardings,
        "pp": 2,
        "fsdp": 2,
        "tp": 2,
    }
    plan = assert_exact(fn, params, batch, micro=4, **options)
    sends = [c for c in plan.collectives if c.kind == "send" and c.times == 4]
    crossings = sum(a != b for a, b in itertools.pairwise(plan.schedule.placement))
    assert [c.bytes for c in sends] == [12 * 32 * 4] * 2 * crossings


@pytest.mark.parametrize("mode", ["Eager1F1B", "VPP", "ZBH1", "ZBVPP", "Auto"])
@pytest.mark.parametrize("micro", [pytest.param(1, marks=pytest.mark.slow), 7])
@pytest.mark.wide(4)
def test_any_micro_batch_count_with_a_weight_used_twice_and_a_skip(mode, micro):
    def loss_fn(params, batch):
        first = mlp_apply(params[:1], batch["x"])
        return jnp.mean((mlp_apply([*params[1:], params[0]], first) * first - batch["y"]) ** 2)

    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, 0.9))
    params, batch = mlp(depth=7, batch=14)
    args = training(tx, loss_fn), params, tx.init(params), batch
    assert_exact(*args, micro=micro, pp=3, **ordered(mode))


def test_dual_pipe_v_runs_as_written():
    plan = assert_exact(sgd_step, *mlp(depth=8), mode=DUAL_PIPE_V, pp=2, dp=2)
    assert plan.schedule == DUAL_PIPE_V and "own schedule" in str(plan)
    assert stages_of(plan, "params.{}.w", 8) == [(0, 1)] * 2 + [(2, 3)] * 4 + [(0, 1)] * 2
    assert traffic(plan)["send", "pp"] == 4 * 4
    with pytest.raises(ap.StrategyError, match=r"has 2 ranks.*pp=4"):
        parallel(sgd_step, mode=DUAL_PIPE_V, pp=4).plan(*mlp(depth=8))


def unrolled(params, x):
    return mlp_apply(params, x)


def rematerialised(params, x):
    return jax.checkpoint(mlp_apply)(params[3:], jax.checkpoint(mlp_apply)(params[:3], x))


def scanned(params, x, wrap=lambda fn: fn):
    body = wrap(lambda x, layer: (mlp_apply([layer], x), None))
    return lax.scan(body, x, jax.tree.map(lambda *xs: jnp.stack(xs), *params))[0]


def scanned_remat(params, x):
    return scanned(params, x, jax.checkpoint)


def recurrent(params, x):
    def over_time(x, layer):
        return lax.scan(lambda h, _: (mlp_apply([layer], h + x), None), x, length=2)[0], None

    return lax.scan(over_time, x, jax.tree.map(lambda *xs: jnp.stack(xs), *params))[0]


@pytest.mark.parametrize("model", [unrolled, rematerialised, scanned, scanned_remat, recurrent])
@pytest.mark.wide(2)
def test_backward_splits_with_no_matmul_done_twice(model):
    fn = gradient_step(lambda p, batch: jnp.mean((model(p, batch["x"]) - batch["y"]) ** 2))
    args = mlp(depth=4)
    plan = assert_exact(fn, *args, micro=4, mode="ZBH1", pp=2)
    assert total_flops(plan) == total_flops(parallel(fn, 4, pp=2).plan(*args))
    assert total_flops(plan) <= total_flops(parallel(fn, 4).plan(*args))
    late = [op for op in plan.program(1).ops if op.site.kind.name == "WEIGHTS"]
    assert sum(map(matmul_flops, late)) == 2 * 2 * 4 * 16 * 16 * (2 if model is recurrent else 1)


def test_auto_fills_the_memory_limit():
    def plan(mode, limit=None):
        strategy = ap.Strategy(
            pipeline={"schedule_mode": mode, "accumulate_steps": 12}, auto={"memory_limit": limit}
        )
        step = ap.parallelize(sgd_step, ap.make_mesh(pp=4), strategy=strategy)
        return step.plan(*mlp(depth=16, batch=12 * 64))

    usual = plan("Auto")
    assert usual.bubble <= plan("ZBH1").bubble < plan("1F1B").bubble
    tight, roomy = (plan("Auto", share * usual.peak_bytes) for share in (0.8, 2))
    assert tight.peak_bytes <= 0.8 * usual.peak_bytes and usual.bubble >= roomy.bubble
    assert tight.bubble > roomy.bubble
    for mode in ("Auto", "1F1B"):
        with pytest.raises(ap.StrategyError, match=r"needs [\d,]+ bytes.*memory_limit is 1,000"):
            plan(mode, 1000)
