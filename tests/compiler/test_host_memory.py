"""State and residuals that a step keeps in the host's memory stay there."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import autopar as ap
from tests.oracle import assert_same, mlp, mlp_loss, normal, parallel

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
LAYOUTS = [
    {"fsdp": 2},
    {"dp": 2, "micro": 2},
    {"pp": 2, "fsdp": 2, "micro": 2},
    {"pp": 2, "micro": 2, "mode": "ZBH1"},
    {"pp": 2, "micro": 2, "options": {"executor": "single_program"}},
]
POLICIES = {
    "names": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["wide"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
    "matmuls": jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
}


def on_host(tree):
    return jax.tree.map(
        lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")),
        jax.device_put(tree),
    )


def kinds(tree):
    return jax.tree.map(lambda x: x.sharding.memory_kind, tree)


def loss_fn(ws, h, wrap=lambda layer: layer):
    @wrap
    def layer(h, w):
        return h + jnp.tanh(checkpoint_name(h @ w, "wide")) @ w.T, None

    if isinstance(ws, list):
        return functools.reduce(lambda h, w: layer(h, w)[0], ws, h).mean()
    return lax.scan(layer, h, ws)[0].mean()


def weights(is_scanned):
    return (np.asarray if is_scanned else list)(normal(4, 8, 256) / 16)


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.wide(2)
def test_state_stays_on_the_host(layout, is_scanned):
    def fn(ws, momenta, spare, batch):
        grads, momenta = jax.grad(loss_fn)(ws, batch), jax.device_put(momenta, DEVICE)
        momenta = jax.tree.map(lambda m, g: 0.9 * m + g, momenta, grads)
        ws = jax.tree.map(jnp.subtract, ws, momenta)
        return ws, jax.device_put(momenta, HOST), spare, jax.device_put(spare, DEVICE)

    ws, batch = weights(is_scanned), normal(16, 8)
    step = parallel(fn, donate=(0, 1), **layout)
    found, expected = ((ws, on_host(ws), on_host(normal(3))) for _ in range(2))
    for _ in range(2):
        found, expected = step(*found[:3], batch), jax.jit(fn)(*expected[:3], batch)
        assert kinds(found) == kinds(expected)
    assert_same(found, expected)
    plan = step.plan(*found[:3], batch)
    assert kinds(found) == jax.tree.map(lambda x: x.memory_kind, plan.out_shardings)
    assert any("host's memory" in text for text in plan.warnings) == ("options" in layout)
    if "options" not in layout:  # The weights alone are on the devices between steps.
        share = 4 * 8 * 256 * 4 / layout.get("pp", 1) / layout.get("fsdp", 1)
        assert plan.estimate.memory["arguments"] < 1.2 * share


def momentum_step(ws, momenta, batch):
    grads, momenta = jax.grad(loss_fn)(ws, batch), jax.device_put(momenta, DEVICE)
    momenta = jax.tree.map(lambda m, g: 0.9 * m + g, momenta, grads)
    return jax.tree.map(jnp.subtract, ws, momenta), jax.device_put(momenta, HOST)


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("layout", LAYOUTS[::2], ids=str)
@pytest.mark.wide(2)
def test_state_is_created_on_the_host(layout, is_scanned):
    ws, batch = weights(is_scanned), normal(16, 8)

    def make():
        doubled = jax.tree.map(lambda w: 2 * jnp.asarray(w), ws)
        return jax.tree.map(jnp.asarray, ws), jax.device_put(doubled, HOST)

    step = parallel(momentum_step, donate=(0, 1), **layout)
    found, expected = step.init(make, batch), jax.jit(make)()
    assert kinds(found) == kinds(expected)
    assert_same(step(*found, batch), jax.jit(momentum_step)(*expected, batch))
    assert len(step._core.cache) == 1


@pytest.mark.parametrize("has_batch", [False, True])
def test_an_engine_creates_its_optimizer_on_the_host(has_batch):
    (params, batch), adam = mlp(), optax.adam(0.1)
    optimizer = optax.GradientTransformation(
        lambda params: jax.device_put(adam.init(params), HOST),
        lambda grads, state, params: jax.device_put(
            adam.update(grads, jax.device_put(state, DEVICE)), (DEVICE, HOST)
        ),
    )
    engine = ap.Engine(mlp_loss, optimizer, ap.make_mesh(pp=2, fsdp=2))
    state = engine.init(params, batch if has_batch else None)
    assert {*jax.tree.leaves(kinds(state.opt_state))} == {"pinned_host"}
    state, _ = engine.fit(state, [batch])
    assert {*jax.tree.leaves(kinds(state.opt_state))} == {"pinned_host"}


@pytest.mark.parametrize("layout", LAYOUTS[:3:2], ids=str)
def test_packed_state_goes_back_to_the_host(layout):
    ws, batch, step = weights(False), normal(16, 8), parallel(momentum_step, **layout)
    with pytest.warns(UserWarning, match="packed step is a single program"):
        *state, _ = step.pack(ws, on_host(ws), batch)
    run = jax.jit(lambda state: lax.fori_loop(0, 2, lambda _, x: step.packed(*x, batch), state))
    found, expected = step.unpack(run(tuple(state))), (ws, on_host(ws))
    for _ in range(2):
        expected = jax.jit(momentum_step)(*expected, batch)
    assert kinds(found) == kinds(expected)
    assert_same(found, expected)


@pytest.mark.parametrize("layout", [{"dp": 1}, *LAYOUTS[:3:2]], ids=str)
def test_an_export_returns_state_to_the_host(layout, tmp_path):
    args = weights(False), on_host(weights(False)), normal(16, 8)
    with pytest.warns(UserWarning, match="export is a single program"):
        ap.export(parallel(momentum_step, **layout), *args, path=tmp_path / "step")
    found, expected = ap.load_exported(tmp_path / "step")(*args), jax.jit(momentum_step)(*args)
    assert kinds(found) == kinds(expected)
    assert_same(found, expected)


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.wide(8)
def test_an_offloading_policy_is_honoured(policy, layout, is_scanned):
    def fn(ws, batch, policy=POLICIES[policy]):
        return jax.value_and_grad(loss_fn)(
            ws, batch, functools.partial(jax.checkpoint, policy=policy)
        )

    args, step = (weights(is_scanned), normal(256, 8)), parallel(fn, **layout)
    saving = functools.partial(fn, policy=jax.checkpoint_policies.dots_saveable)
    assert_same(step(*args), jax.jit(saving)(*args))
    plan, kept = step.plan(*args), parallel(saving, **layout).plan(*args)
    if "options" in layout:
        assert any("host's memory" in text for text in plan.warnings)
    else:
        assert "<host>" in str(plan.program(0).jaxpr)
        assert plan.peak_bytes < kept.peak_bytes or layout.get("mode") == "ZBH1"
    ap.check(step, *args)


def test_offloading_leaves_attention_fused():
    def loss(w, batch):
        @functools.partial(jax.checkpoint, policy=POLICIES["matmuls"])
        def layer(x):
            q, k, v = (x @ own for own in w)
            return jax.nn.softmax(jnp.einsum("btd,bsd->bts", q, k)) @ v

        return (layer(batch) ** 2).mean()

    args, strategy = (
        (normal(3, 8, 8) / 3, normal(2, 12, 8)),
        {"build": {"fuse_dot_product_attention": True}},
    )
    step = ap.parallelize(jax.grad(loss), ap.make_mesh(dp=2), strategy=strategy)
    assert_same(step(*args), jax.jit(jax.grad(loss))(*args))
    names = [op.name for op in step.plan(*args).program(0).ops]
    assert names.count("with_rule") == 2 and names.count("fetch") == 3


def test_an_engine_keeps_its_optimizer_on_the_host_through_a_checkpoint(tmp_path):
    (params, batch), mesh = mlp(), ap.make_mesh(pp=2, fsdp=2)
    engine = ap.Engine(mlp_loss, optax.adam(0.1), mesh)
    expected = engine.fit(engine.init(params, batch), [batch] * 4)[0]
    for steps in (2, 4):
        state = engine.init(params, batch)
        state = dataclasses.replace(state, opt_state=on_host(state.opt_state))
        state = engine.fit(state, [batch], steps=steps, checkpoint_dir=tmp_path)[0]
        assert {*jax.tree.leaves(kinds(state.opt_state))} == {"pinned_host"}
    assert_same(state.params, expected.params)
