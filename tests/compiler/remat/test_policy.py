"""Tests the levels and options of `Strategy.recompute`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from benchmarks import compiled
from tests.api.test_zoo import SHARDINGS, UNCOUPLED, problem
from tests.oracle import assert_same, gradient_step, normal, total_flops


def block(layer, x):
    scores = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", x @ layer["q"], x))
    x = x + scores @ x / 4
    return x + jax.nn.gelu(x @ layer["up"]) @ layer["down"]


def unrolled(params, batch):
    for layer in params:
        batch = block(layer, batch)
    return jnp.mean(batch**2)


def scanned(params, batch):
    return jnp.mean(lax.scan(lambda x, layer: (block(layer, x), None), batch, params)[0] ** 2)


SHAPES = {"q": (16, 16), "up": (16, 64), "down": (64, 16)}
LAYERS = [{k: normal(*shape, seed=i) / 12 for k, shape in SHAPES.items()} for i in range(8)]
STACK, BATCH = jax.tree.map(lambda *xs: np.stack(xs), *LAYERS), normal(8, 128, 16) / 2


def recomputing(fn, recompute, axes, shardings=None, **pipeline):
    strategy = ap.Strategy(recompute=recompute, pipeline=pipeline)
    return ap.parallelize(fn, ap.make_mesh(**axes), strategy=strategy, shardings=shardings)


@pytest.mark.parametrize(
    ("loss_fn", "params", "axes", "micro"),
    [
        (unrolled, LAYERS, {"dp": 1}, 1),
        (unrolled, LAYERS, {"pp": 2}, 2),
        (scanned, STACK, {"dp": 2}, 1),
    ],
)
@pytest.mark.wide(4)
def test_each_level_trades_flops_for_compiled_memory(loss_fn, params, axes, micro):
    fn, flops, peaks = gradient_step(loss_fn), [], []
    expected = jax.jit(fn)(params, BATCH)
    for level in ("cheap", "attention", "layers"):
        step = recomputing(fn, {"level": level}, axes, accumulate_steps=micro)
        assert_same(step(params, BATCH), expected)
        flops.append(total_flops(step.plan(params, BATCH)))
        peaks.append(compiled.peak_bytes(step, params, BATCH))
    assert all(flops[0] < more < 1.4 * flops[0] for more in flops[1:])
    assert peaks[1] < 0.8 * peaks[0] and peaks[2] < 0.55 * peaks[0]


def plan(recompute, **options):
    step = recomputing(gradient_step(unrolled), recompute, {"pp": 2}, accumulate_steps=2, **options)
    return step.plan(LAYERS, BATCH)


def test_none_keeps_more_and_off_is_the_usual():
    usual = plan(None).estimate.memory["activations"]
    assert plan({"level": "none"}).estimate.memory["activations"] > usual
    assert plan({"enable": False}).estimate.memory["activations"] == usual


def test_by_name_and_by_number():
    def repeated(**fields):
        ops = (op for rank in (0, 1) for op in plan(fields).program(rank).ops)
        again = (op for op in ops if op.name == "dot_general" and op.origin.is_recomputed)
        return sorted({op.struct_name for op in again})

    assert repeated(checkpoints="PARAMS_[16]") == ["/params_1/", "/params_6/"]
    assert repeated(checkpoints=[r"params_\d"], no_recompute_segments=range(1, 8)) == ["/params_0/"]
    with pytest.raises(ap.StrategyError, match=r"'Block', which names no op.*/params_0/"):
        plan({"checkpoints": "Block"})
    with pytest.raises(ap.StrategyError, match="has 8, but the model has 8 such layers"):
        plan({"checkpoints": r"params_\d", "no_recompute_segments": [8]})
    with pytest.raises(ap.StrategyError, match=r"test_policy.py:\d+: this is in a scan"):
        recomputing(gradient_step(scanned), {"no_recompute_segments": [0]}, {"dp": 2}).plan(
            STACK, BATCH
        )


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({"level": "layer"}, "Did you mean 'layers'"),
        ({"checkpoints": ["a("]}, "not a regular expression"),
        ({"no_recompute_segments": ["Block"]}, "must list layers' numbers"),
        ({"level": "cheap", "checkpoints": "Block"}, "holds for all layers"),
    ],
)
def test_bad_fields(fields, match):
    with pytest.raises(ap.StrategyError, match=match):
        ap.Recompute(**fields)


@pytest.mark.parametrize(
    ("mode", "executor"),
    [("ZBH1", "jobs"), pytest.param("VPP", "single_program", marks=pytest.mark.slow)],
)
def test_with_every_axis(mode, executor):
    fn, axes = gradient_step(unrolled), {"pp": 2, "fsdp": 2, "tp": 2}
    pipeline = {"schedule_mode": mode, "vpp_degree": 1 + (mode == "VPP"), "executor": executor}
    shardings = {"*.up": P(None, "tp"), "*.down": P("tp")}
    step = recomputing(fn, {}, axes, shardings, accumulate_steps=2, **pipeline)
    assert_same(step(LAYERS[:4], BATCH), jax.jit(fn)(LAYERS[:4], BATCH))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "dropout" else pytest.mark.slow)
        for name in UNCOUPLED
        if name != "bf16_compute"
    ],
)
def test_the_zoo(name):
    fn, args, expected = problem(name)
    step = recomputing(fn, {}, {"pp": 2, "tp": 2}, SHARDINGS[name], accumulate_steps=2)
    assert_same(step(*args), expected)
