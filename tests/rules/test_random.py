import jax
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
