"""Each family under autopar: gradients, fused attention, and loading into a plan's layout."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from models.llama import load_llama, open_llama
from tests.models.checkpoints import FAMILIES, LONG_TOKENS, SEGMENTS, gemma3
from tests.oracle import assert_same, bytes_on, gradient_step, parallel

ROWS = [0, 1, 2, 1]
BATCH = {"tokens": LONG_TOKENS[ROWS], "segments": SEGMENTS[ROWS]}
BATCH["segments"][3] = 0  # A row of nothing but padding.
COLUMN, ROW = P(None, "tp"), P("tp", None)
SHARDINGS = {"*.[qkv]_proj.kernel": COLUMN, "*.gate_proj.kernel": COLUMN}
SHARDINGS |= {"*.up_proj.kernel": COLUMN, "*.o_proj.kernel": ROW, "*.down_proj.kernel": ROW}
NAMES = [pytest.param(x, marks=[pytest.mark.slow] * (x != "gemma3")) for x in FAMILIES]


def loss_of(model):
    def loss_fn(params, batch):
        tokens, segments = batch["tokens"], batch["segments"]
        logits = model.apply({"params": params}, tokens, segments=segments)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return (losses * (segments[:, 1:] != 0)).mean()

    return loss_fn


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_one_device_with_plain_and_fused_attention(name, tmp_path):
    model, params = load_llama(FAMILIES[name]().write(tmp_path))
    fn = gradient_step(loss_of(model))
    expected = jax.jit(fn)(params, BATCH)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))

    step = parallel(fn, 2, SHARDINGS, pp=2, dp=2, tp=2)
    assert_same(step(params, BATCH), expected)
    assert step.plan(params, BATCH).fallbacks == []

    strategy = ap.Strategy(build=ap.BuildStrategy(fuse_dot_product_attention=True))
    step = ap.parallelize(fn, ap.make_mesh(dp=2), strategy=strategy)
    assert_same(step(params, BATCH), expected)
    rewrites = step.plan(params, BATCH).rewrites
    assert sum(x.flag == "fuse_dot_product_attention" for x in rewrites) == 2


@pytest.mark.parametrize(("axis", "share"), [("fsdp", 0.55), ("pp", 0.6)])
def test_weights_load_straight_into_the_layout(axis, share, tmp_path):
    model, folder, make_params = open_llama(gemma3().write(tmp_path, shards=2))
    engine = ap.Engine(loss_of(model), optax.sgd(0.1), ap.make_mesh(**{axis: 2}))
    params = engine.init(make_params, BATCH, source=ap.open_safetensors(folder)).params
    assert_same(ap.gather(params), load_llama(folder)[1], 0)
    total = sum(x.nbytes for x in jax.tree.leaves(params))
    assert all(0 < bytes_on(device, params) < share * total for device in (0, 1))
