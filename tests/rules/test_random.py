import jax
import jax.numpy as jnp
import pytest

from tests.oracle import assert_exact, normal


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_a_key_for_each_example(impl):
    def draw(key):
        return jax.random.normal(jax.random.split(jax.random.fold_in(key, 1))[1], (4,))

    keys = jax.random.split(jax.random.key(0, impl=impl), 8)
    assert_exact(lambda w, batch: jax.vmap(draw)(batch) @ w, normal(4, 4), keys, micro=2, dp=2)


def test_a_setting_made_inside_the_step():
    def fn(key, batch):
        with jax.threefry_partitionable(False):
            return batch + jax.random.normal(jax.random.split(key)[1], batch.shape)

    assert_exact(fn, jax.random.key(0), normal(8, 4), micro=2, dp=2)


@pytest.mark.parametrize("x64", [False, True])
def test_each_device_draws_only_its_slice_of_the_same_bits(x64):
    def fn(key, batch):
        return jnp.where(batch > 9, 0, jax.random.uniform(key, batch.shape))

    with jax.enable_x64(x64):
        plan = assert_exact(fn, jax.random.key(0), normal(8, 6), rtol=0, dp=4, cp=2)
        hashes = [e for e in plan.program(0).jaxpr.eqns if e.primitive.name == "threefry2x32"]
    assert [eqn.outvars[0].aval.shape for eqn in hashes] == [(2, 3)] and not plan.collectives
