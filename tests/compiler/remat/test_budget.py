"""`Recompute(level="auto")` recomputes the least work with which each stage fits."""

import dataclasses
import functools

import jax
import pytest

import autopar as ap
from autopar.compiler import driver
from autopar.cost.ops import matmul_flops
from benchmarks.plain_llama import PlainLlama
from tests.oracle import assert_same, gradient_step, mlp, mlp_loss

MODEL = PlainLlama(4, 32, 128, 2, 2, 64, "float32")
MESHES = {
    "one job": ({"dp": 2}, {}),
    "micro-batches": ({"fsdp": 2}, {"accumulate_steps": 2}),
    "stages": ({"pp": 2}, {"accumulate_steps": 4}),
    "a single program": ({"pp": 2}, {"accumulate_steps": 4, "executor": "single_program"}),
}


def parallel(model, where, **sections):
    axes, pipeline = MESHES[where]
    strategy = {"pipeline": pipeline, **sections}
    return ap.parallelize(model.gradient, ap.make_mesh(**axes), strategy=strategy)


def flops(plan, stage=None):
    ops = plan._execution.program.ops
    return sum(matmul_flops(op) for op in ops if stage in (None, op.site.stage))


@functools.cache
def ends(model, where):
    args = model.types(8, 64)[::2]
    return [parallel(model, where, recompute={"level": x}).plan(*args) for x in ("cheap", "layers")]


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("where", MESHES)
@pytest.mark.wide(8)
def test_less_memory_costs_more_work_and_keeps_the_numbers(where, is_scanned):
    model = dataclasses.replace(MODEL, is_scanned=is_scanned)
    (cheap, lean), args, work = ends(model, where), model.arguments(8, 64), []
    for share in (0, 0.4, 0.85):
        limit = cheap.peak_bytes - share * (cheap.peak_bytes - lean.peak_bytes)
        step = parallel(model, where, recompute={"level": "auto"}, auto={"memory_limit": limit})
        assert step.plan(*args).peak_bytes <= limit
        work.append(flops(step.plan(*args)))
    assert flops(cheap) == work[0] <= work[1] < work[2] < flops(lean)
    assert_same(step(*args), jax.jit(model.gradient)(*args))


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.wide(2)
def test_only_the_stage_that_is_too_full_repeats(is_scanned):
    model = dataclasses.replace(MODEL, is_scanned=is_scanned)
    cheap, _ = ends(model, "stages")
    recompute = {"level": "auto", "budget": 0.8 * cheap.peak_bytes}
    plan = parallel(model, "stages", recompute=recompute).plan(*model.types(8, 64)[::2])
    assert plan.peak_bytes <= recompute["budget"]
    assert flops(plan, 0) > flops(cheap, 0) and flops(plan, 1) == flops(cheap, 1)


def test_without_a_limit_it_keeps_within_the_hardware():
    args, (cheap, _) = MODEL.types(8, 64)[::2], ends(MODEL, "stages")
    hardware = dataclasses.replace(ap.Hardware.named("h100"), memory_bytes=0.7 * cheap.peak_bytes)
    tight, roomy = (
        parallel(MODEL, "stages", recompute={"level": "auto"}, auto={"hardware": x}).plan(*args)
        for x in (hardware, "h100")
    )
    assert tight.peak_bytes <= hardware.memory_bytes < roomy.peak_bytes
    assert flops(roomy) == flops(cheap)


def test_a_limit_that_nothing_meets_is_refused_and_a_budget_is_warned_of():
    step = parallel(MODEL, "stages", recompute={"level": "auto"}, auto={"memory_limit": 1000})
    with pytest.raises(ap.StrategyError, match="memory_limit is 1,000"):
        step.plan(*MODEL.types(8, 64)[::2])
    step = parallel(MODEL, "stages", recompute={"level": "auto", "budget": 1000})
    assert "is over the budget" in step.plan(*MODEL.types(8, 64)[::2]).warnings[0]


@pytest.mark.parametrize(
    "model",
    [PlainLlama(8, 1024, 4096, 8, 8, 1024), PlainLlama(4, 4096, 14336, 32, 8, 1024)],
    ids=["narrow", "wide"],
)
@pytest.mark.wide(2)
def test_without_micro_batches_a_scan_plans_like_its_layers_unrolled(model):
    auto = {"auto": {"hardware": "h100"}}
    unrolled, scanned = (
        parallel(x, "one job", **auto).plan(*x.types(8, 2048)[::2]).estimate.seconds
        for x in (model, dataclasses.replace(model, is_scanned=True))
    )
    assert scanned <= 1.1 * unrolled


def test_the_planner_uses_it_and_its_choice_gives_the_same_plan(tmp_path):
    args, (cheap, lean) = MODEL.types(8, 64)[::2], ends(MODEL, "one job")
    auto = {"fill_in": True, "memory_limit": (cheap.peak_bytes + lean.peak_bytes) / 2}
    strategy = {"auto": auto, "pipeline": {"accumulate_steps": 1}}
    plan = ap.parallelize(MODEL.gradient, ap.make_mesh(dp=2), strategy=strategy).plan(*args)
    assert plan.strategy.recompute.level == "auto" and flops(cheap) < flops(plan) < flops(lean)
    plan.choice.save(tmp_path / "choice.json")
    choice = ap.Choice.load(tmp_path / "choice.json")
    again = ap.parallelize(MODEL.gradient, choice.mesh, strategy=choice.strategy).plan(*args)
    assert (again.peak_bytes, flops(again)) == (plan.peak_bytes, flops(plan))


@pytest.mark.parametrize("fields", [{"budget": 1e9}, {"level": "auto", "budget": "8 GB"}])
def test_a_bad_budget_is_refused(fields):
    with pytest.raises(ap.StrategyError, match="budget"):
        ap.Recompute(**fields)


@pytest.mark.parametrize("share", [0.85, 2])
def test_a_step_that_is_slow_to_lower_fits_as_well_and_its_choice_gives_the_same_plan(
    monkeypatch, share
):
    monkeypatch.setattr(driver, "_MANY_OPS", 0)
    fn, args = gradient_step(mlp_loss), mlp(depth=16, width=32, batch=1024)
    limit = share * ap.parallelize(fn, ap.make_mesh(dp=1)).plan(*args).peak_bytes
    strategy = {"auto": {"devices": 1, "memory_limit": limit}, "pipeline": {"enable": False}}
    step = ap.parallelize(fn, strategy=strategy | {"recompute": {"level": "auto"}})
    assert_same(step(*args), jax.jit(fn)(*args))
    plan = step.plan(*args)
    assert plan.peak_bytes <= limit and "offloaded" not in str(plan.choice)
    assert ap.parallelize(fn, choice=plan.choice).plan(*args).peak_bytes == plan.peak_bytes
