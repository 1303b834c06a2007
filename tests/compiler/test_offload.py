"""`Strategy.offload`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autopar as ap
from autopar.ir import primitives
from benchmarks.plain_llama import LLAMA_8B
from tests.oracle import assert_same, normal, training

TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, eps=0.1))
BOTH = {"optimizer": True, "activations": True}


def loss_fn(params, batch):
    def layer(h, w):
        return h + jnp.tanh(h @ w) @ w.T

    if isinstance(params, list):
        return (functools.reduce(layer, params, batch) ** 2).mean()
    return (lax.scan(lambda h, w: (layer(h, w), None), batch, params)[0] ** 2).mean()


def train_step(params, state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, batch)
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def arguments(is_scanned=False):
    params = (np.asarray if is_scanned else list)(normal(8, 8, 32) / 16)
    return params, TX.init(params), normal(16, 4, 8)


def parallel(axes, offload, **pipeline):
    strategy = {"offload": offload, "pipeline": pipeline}
    return ap.parallelize(
        train_step, ap.make_mesh(**axes), strategy=strategy, donate_argnums=(0, 1)
    )


def kinds(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree) if x.ndim}


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize(
    ("axes", "pipeline"),
    [
        pytest.param({"dp": 1}, {}, marks=pytest.mark.one_device),
        ({"fsdp": 2, "tp": 2}, {"accumulate_steps": 2}),
        ({"pp": 2, "fsdp": 2}, {"accumulate_steps": 4, "schedule_mode": "ZBH1"}),
    ],
    ids=["one device", "fsdp and tp", "pipeline"],
)
@pytest.mark.wide(2)
def test_offloaded_steps_give_one_devices_numbers(axes, pipeline, is_scanned):
    step, (*expected, batch) = parallel(axes, BOTH, **pipeline), arguments(is_scanned)
    found = arguments(is_scanned)[:2]
    for _ in range(2):
        found, expected = step(*found[:2], batch), jax.jit(train_step)(*expected[:2], batch)
    assert_same(found, expected)
    assert (kinds(found[0]), kinds(found[1])) == ({"device"}, {"pinned_host"})
    ops = step.plan(*arguments(is_scanned))._execution.program.ops
    assert any(
        x.name == primitives.OFFLOAD for op in ops if op.site.in_loop for x in (op, *op.inner_ops())
    )


def large(offload, is_scanned=False, depth=8, mesh=None, **auto):
    model = dataclasses.replace(LLAMA_8B, depth=depth, vocabulary=4096, is_scanned=is_scanned)
    strategy = {"offload": offload, "auto": {"hardware": "h100", **auto}}
    step = ap.parallelize(model.step, mesh, strategy=strategy, donate_argnums=(0, 1))
    return step.plan(*model.types(1, 16384))


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.wide(2)
def test_the_plan_holds_less_and_takes_longer(is_scanned):
    plain, state, both = (
        large(offload, is_scanned, mesh=ap.make_mesh(dp=1))
        for offload in (None, {"optimizer": True}, BOTH)
    )
    moments = 2 / 3 * plain.estimate.memory["arguments"]
    assert plain.peak_bytes - state.peak_bytes >= 0.8 * moments
    assert state.estimate.seconds - plain.estimate.seconds >= 2 * moments / 64e9
    assert both.peak_bytes <= state.peak_bytes


def test_the_planner_offloads_only_when_nothing_else_fits(tmp_path):
    roomy = large(None, True, devices=1)
    tight = large(None, True, devices=1, memory_limit=36e9)
    assert "offloaded" not in str(roomy.choice) and "optimizer offloaded" in str(tight.choice)
    tight.choice.save(tmp_path / "choice.json")
    assert ap.Choice.load(tmp_path / "choice.json") == tight.choice
    with pytest.raises(ap.StrategyError, match="No plan fits"):
        large({"enable": False}, True, devices=1, memory_limit=36e9)


def test_an_engine_saves_and_resumes_an_offloaded_state(tmp_path):
    params, _, batch = arguments()

    def fit(offload, steps, **options):
        engine = ap.Engine(loss_fn, TX, ap.make_mesh(fsdp=2), strategy={"offload": offload})
        return engine.fit(engine.init(params, batch), [batch] * steps, **options)[0]

    fit(BOTH, 2, checkpoint_dir=tmp_path)
    resumed = fit(BOTH, 4, checkpoint_dir=tmp_path)
    assert kinds(resumed.opt_state) == {"pinned_host"}
    assert_same(ap.gather(resumed.params), ap.gather(fit(None, 4).params))


def test_bad_options():
    with pytest.raises(ap.StrategyError, match="optimizer must be True or False"):
        ap.Offload(optimizer="yes")
    with pytest.raises(ap.StrategyError, match='needs the executor "jobs"'):
        parallel({"pp": 2}, BOTH, executor="single_program")


def test_the_state_is_born_on_the_host_and_needs_one_plan():
    step, (params, state, batch) = parallel({"fsdp": 2}, {"optimizer": True}), arguments()
    born = step.init(lambda: (params, TX.init(params), batch))
    assert (kinds(born[0]), kinds(born[1])) == ({"device"}, {"pinned_host"})
    step.clear_cache()
    plan = step.plan(params, state, batch)
    params, state, _ = step(params, state, batch)
    assert step.plan(params, state, batch) is plan
    assert kinds(ap.on_mesh(state)) == {"device"}


def test_out_shardings_leave_it_there():
    whole = jax.NamedSharding(ap.make_mesh(dp=2).to_jax(), jax.P())
    step = ap.parallelize(train_step, strategy={"offload": BOTH}, out_shardings=whole)
    found = step(*arguments())
    assert kinds(found[1]) == {"pinned_host"}
    assert_same(found, jax.jit(train_step)(*arguments()))


@pytest.mark.parametrize("wrap", [optax.MultiSteps, optax.apply_if_finite])
def test_an_update_under_a_cond_goes_weight_by_weight(wrap):
    tx, (params, _, batch) = wrap(TX, 2), arguments()
    train = training(tx, loss_fn)
    step = ap.parallelize(train, ap.make_mesh(fsdp=2), strategy={"offload": {"optimizer": True}})
    found = expected = params, tx.init(params)
    for data in batch, batch + (np.nan if wrap is optax.apply_if_finite else 1), batch:
        found, expected = step(*found, data)[:2], jax.jit(train)(*expected, data)[:2]
    assert_same(found, expected)
    ops = step.plan(*found, batch)._execution.program.ops
    assert not any(op.name == "cond" for op in ops)


ADAM = optax.adamw(0.01)


@pytest.mark.parametrize("tx", [ADAM, TX, optax.MultiSteps(ADAM, 2)], ids=["adam", "clip", "merge"])
def test_a_weights_state_is_fetched_together_and_as_soon_as_its_gradient_is_known(tx):
    params, _, batch = arguments()
    strategy = {"offload": {"optimizer": True}}
    step = ap.parallelize(training(tx, loss_fn), ap.make_mesh(fsdp=2), strategy=strategy)
    state = tx.init(params)
    names = [op.name for op in step.plan(params, state, batch)._execution.program.ops]
    held = np.cumsum([(x == primitives.FETCH) - (x == primitives.OFFLOAD) for x in names])
    each = sum(x.ndim > 0 for x in jax.tree.leaves(state)) // len(params)
    assert held.max() <= each
    during_backward = "dot_general" in names[names.index(primitives.FETCH) :]
    assert during_backward == (tx is not TX)  # A global norm waits for all the gradients.


def test_noise_is_drawn_for_one_weight_at_a_time():
    tx, (params, _, batch) = optax.chain(optax.add_noise(1.0, 0.5, 0), ADAM), arguments()
    strategy = {"offload": {"optimizer": True}}
    step = ap.parallelize(training(tx, loss_fn), ap.make_mesh(dp=1), strategy=strategy)
    ops = step.plan(params, tx.init(params), batch)._execution.program.ops
    held = np.cumsum([2 * (op.name == "erf_inv") - (op.name == primitives.OFFLOAD) for op in ops])
    assert held.max() == 2


def test_a_section_that_offloads_nothing_gets_a_warning():
    with pytest.warns(UserWarning, match="offloads nothing"):
        parallel({"dp": 2}, ap.Offload())
