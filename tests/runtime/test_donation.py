import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopar as ap
from autopar.runtime import runner
from tests.oracle import assert_same, mlp, mlp_loss, parallel, sgd_step

PARAMS, BATCH = mlp()


def tied_step(params, batch):
    loss, grads = jax.value_and_grad(lambda p: mlp_loss([*p, p[0]], batch))(params)
    return jax.tree.map(lambda w, g: w - g, params, grads), loss


def deleted(tree):
    return {leaf.is_deleted() for leaf in jax.tree.leaves(tree)}


def pointers(tree):
    return [
        {s.data.unsafe_buffer_pointer() for s in x.addressable_shards}
        for x in jax.tree.leaves(tree)
    ]


@pytest.mark.parametrize("donate", [(), 0])
def test_only_donated_arguments_are_deleted(donate):
    step = parallel(tied_step, 2, donate=donate, pp=2, dp=2)
    params, batch = jax.device_put((PARAMS, BATCH))
    for _ in range(2):  # First from one device, then from where the plan wants them.
        new, _ = step(params, batch)
        assert deleted(params) == {donate == 0} and deleted(batch) == {False}
        params = new


def test_donated_state_that_must_move_is_gone_before_the_first_job(monkeypatch):
    params, seen, perform = jax.device_put(PARAMS), [], runner.perform
    monkeypatch.setattr(runner, "perform", lambda *xs: (seen.append(deleted(params)), perform(*xs)))
    parallel(sgd_step, 2, donate=0, dp=2)(params, BATCH)
    assert seen == [{True}]


def test_weights_are_updated_in_their_own_memory():
    step = parallel(tied_step, 2, donate=0, dp=2, pp=2)
    params, _ = jax.block_until_ready(step(PARAMS, BATCH))
    before = pointers(params[1:])  # The first is tied, so one stage gets it by a transfer.
    assert pointers(step(params, BATCH)[0][1:]) == before


def test_gradients_are_accumulated_in_place():
    memory = parallel(sgd_step, 4).compile(PARAMS, BATCH)["stage0.backward"].memory_analysis()
    assert memory.alias_size_in_bytes == sum(x.nbytes for x in jax.tree.leaves(PARAMS)) + 4


@pytest.mark.parametrize("convert", [jnp.array, np.array])
@pytest.mark.parametrize("axis", ["dp", "pp"])
def test_donating_a_placed_copy_spares_the_original(convert, axis):
    step, original = parallel(sgd_step, donate=0, **{axis: 2}), jax.tree.map(convert, PARAMS)
    jax.block_until_ready(step(*step.place(original, BATCH)))
    assert_same(original, PARAMS, rtol=0)


def test_an_array_passed_twice_survives():
    def fn(a, b, kept):
        return a + 1, b + kept

    step = parallel(fn, donate=(0, 1), tp=2)
    x, _, _ = step.place(*[np.ones(4, np.float32)] * 3)
    assert_same(step(x, x, x), (np.full(4, 2, np.float32),) * 2)
    assert not x.is_deleted()


def test_gather_gives_numpy_arrays_that_plain_jit_accepts():
    params, _ = parallel(sgd_step, 2, pp=2, dp=2)(PARAMS, BATCH)
    whole = ap.gather({"params": params, "key": jax.random.key(0), "name": "run"})
    assert {type(x) for x in jax.tree.leaves(whole["params"])} == {np.ndarray}
    assert whole["key"] == jax.random.key(0) and whole["name"] == "run"
    assert jax.jit(mlp_loss)(whole["params"], BATCH) < mlp_loss(PARAMS, BATCH)
