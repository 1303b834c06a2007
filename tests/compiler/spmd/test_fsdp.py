import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests import zoo
from tests.oracle import (
    assert_exact,
    assert_same,
    bytes_on,
    gradient_step,
    local_shapes,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    parallel,
    traffic,
    training,
)

PARAMS, BATCH = mlp()
WHOLE = sum(leaf.nbytes for leaf in jax.tree.leaves(PARAMS))


@pytest.mark.parametrize(
    ("sharding", "shares", "gathers", "scatters"),
    [
        ({"enable": False}, (1, 1, 1), 0, 0),
        ({"stage": 1}, (4, 1, 1), 8, 8),
        ({"stage": 2}, (4, 4, 1), 8, 2 * 8),
        ({"stage": 3}, (4, 4, 4), 2 * 8, 2 * 8),
        (None, (4, 4, 4), 2 * 8, 2 * 8),
    ],
)
@pytest.mark.wide(2)
def test_what_each_stage_splits(sharding, shares, gathers, scatters):
    tx = optax.sgd(0.1, momentum=0.9)
    strategy = ap.Strategy(pipeline={"accumulate_steps": 2}, sharding=sharding)
    step = ap.parallelize(training(tx), ap.make_mesh(fsdp=4), strategy=strategy)
    args = PARAMS, tx.init(PARAMS), BATCH
    params, opt_state, _ = found = step(*args)
    assert_same(found, jax.jit(training(tx))(*args))
    accumulators = step.compile(*args)["stage0.backward"].memory_analysis().alias_size_in_bytes - 4
    held = bytes_on(0, opt_state), accumulators, bytes_on(0, params)
    assert held == tuple(WHOLE // share for share in shares)
    counts = traffic(step.plan(*args))
    assert (counts["all_gather", "fsdp"], counts["reduce_scatter", "fsdp"]) == (gathers, scatters)


def test_weights_are_gathered_again_for_backward_only_where_memory_counts():
    fn, args, found = gradient_step(mlp_loss), mlp(depth=12, width=128), []
    for strategy in ({}, {"auto": {"memory_limit": 1e9}}):
        step = ap.parallelize(fn, ap.make_mesh(fsdp=4), strategy=strategy)
        assert_same(step(*args), jax.jit(fn)(*args))
        (compiled,) = step.compile(*args).values()
        gathers = traffic(step.plan(*args))["all_gather", "fsdp"]
        assert compiled.as_text().count(" all-gather(") == gathers
        found.append((gathers, compiled.memory_analysis().temp_size_in_bytes))
    (once, roomy), (twice, lean) = found
    assert (once, twice) == (24, 24 + 11) and lean < 0.7 * roomy


def test_stacked_layers_are_gathered_one_at_a_time():
    def loss_fn(stack, batch):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), batch, stack)[0].sum()

    plan = assert_exact(gradient_step(loss_fn), normal(16, 8, 8) / 3, normal(4, 8), fsdp=4)
    assert (16, 8, 8) not in local_shapes(plan.program(0).jaxpr)


def test_a_transformers_state_is_a_quarter_on_each_device():
    case, tx = zoo.linen_llama(), optax.adamw(1e-3)
    state = case.params, tx.init(case.params)
    placed = parallel(training(tx, case.loss_fn), fsdp=4).place(*state, case.batch)[:2]
    assert bytes_on(0, placed) <= 0.251 * bytes_on(0, state)


OPTIMIZERS = {
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8),
    "muon": optax.contrib.muon(1e-2),
    "lamb": optax.lamb(1e-2),
    "masked": optax.masked(optax.adamw(1e-2), lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    "multi_steps": optax.MultiSteps(optax.adam(1e-2), 2),
    "if_finite": optax.apply_if_finite(optax.adam(1e-2), 3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("first", ["pp", pytest.param("dp", marks=pytest.mark.slow)])
@pytest.mark.wide(3)
def test_any_optimizer_with_the_other_axes(name, first):
    tx, axes = OPTIMIZERS[name], {first: 2, "fsdp": 2, "tp": 2}
    step = parallel(training(tx), 2, {"params.*.w": P(None, "tp")}, (0, 1), **axes)
    ours = theirs = PARAMS, ap.gather(tx.init(PARAMS))
    for _ in range(2):
        ours, theirs = step(*ours[:2], BATCH), jax.jit(training(tx))(*theirs[:2], BATCH)
        assert_same(ours, theirs)
    matrices = [leaf for leaf in jax.tree.leaves(ours) if leaf.ndim == 2]
    assert {leaf.addressable_shards[0].data.shape for leaf in matrices} == {(8, 8)}


def test_a_checkpoint_still_saves_memory():
    def temporaries(wrap):
        block = wrap(lambda layer, x: mlp_apply([layer] * 4, x))

        def loss_fn(stack, batch):
            return lax.scan(lambda x, layer: (block(layer, x), None), batch["x"], stack)[0].sum()

        params, batch = mlp(depth=8, batch=4096)
        stack = jax.tree.map(lambda *xs: jnp.stack(xs), *params)
        (compiled,) = parallel(gradient_step(loss_fn), fsdp=4).compile(stack, batch).values()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(jax.checkpoint) < 0.4 * temporaries(lambda fn: fn)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4", "int32"])
def test_quantized_weights_are_split(dtype):
    def fn(qs, w, batch):
        def loss(w):
            h = batch @ w
            for q in qs:
                h = jnp.tanh(h @ (q.astype("float32") * 0.01))
            return h.mean()

        return jax.grad(loss)(w)

    qs = [(abs(normal(32, 32, seed=i)) * 2).astype("int8").astype(jnp.dtype(dtype)) for i in (0, 1)]
    plan = assert_exact(fn, qs, normal(4, 32), normal(8, 4), fsdp=4)
    assert all(plan.layouts[f"qs.{i}"].local_shape((32, 32)) == (8, 32) for i in (0, 1))


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("axes", [{"fsdp": 4}, {"fsdp": 2, "dp": 2}, {"fsdp": 2, "tp": 2}], ids=str)
def test_mixed_precision_sums_gradients_in_float32(axes, micro, is_scanned):
    def layer(h, p):
        return jnp.tanh(h @ p["w"] @ p["w"].T + p["b"]) @ p["v"].reshape(16, 16), None

    def loss(params, h):
        if is_scanned:
            return jax.lax.scan(layer, h, params)[0].mean()
        return layer(h, jax.tree.map(lambda x: x[0], params))[0].mean()

    params = {"w": normal(2, 16, 16), "b": normal(2, 16), "v": normal(2, 4, 4, 16)}
    shardings = {"params.w": jax.P(None, None, "tp")} if "tp" in axes else None
    step = parallel(gradient_step(ap.amp(loss, level="o2")), micro, shardings, **axes)
    ops = [
        x for op in step.plan(params, normal(8, 16)).program(0).ops for x in (op, *op.inner_ops())
    ]
    sums = [
        op.outputs[0]
        for op in ops
        if op.name == "reshard"
        and {*op.dist.operands[0].partial} - {*op.dist.results[0].partial} - {"tp"}
    ]
    assert {str(value.dtype) for value in sums if value.size > 1} == {"float32"}


def test_a_widened_gradient_is_scattered_before_its_job_ends():
    tx, strategy = optax.adam(0.1), {"recompute": {"level": "layers"}}
    step = ap.parallelize(training(tx, ap.amp(mlp_loss)), ap.make_mesh(fsdp=8), strategy=strategy)
    ops = step.plan(PARAMS, tx.init(PARAMS), BATCH).program(0).ops
    scatters = [op for op in ops if op.name == "reshard" and op.params["func"].name == "p_to_s"]
    assert len(scatters) == 2 * len(PARAMS) and all(op.site.in_loop for op in scatters)
