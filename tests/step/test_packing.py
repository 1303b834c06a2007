"""`pack`, `packed` and `unpack`."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax

import autopar as ap
from tests.compiler.single_program.test_single_program import TX, single, unlike_stages
from tests.oracle import assert_same, gradient_step, mlp, mlp_apply, normal, parallel, sgd_step


def addresses(tree):
    shards = (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards)
    return {shard.data.unsafe_buffer_pointer() for shard in shards}


def test_packing_and_unpacking_copy_nothing():
    fn, params, batch = unlike_stages()
    step = single(fn, 2, pp=4, dp=2)
    placed = step.place(params, TX.init(params), batch)
    packed = step.pack(*placed)
    assert {len(leaf.sharding.device_set) for leaf in jax.tree.leaves(packed)} == {8}
    assert addresses(step.unpack(packed)) == addresses(placed) <= addresses(packed)
    assert_same(step.unpack(packed), placed)
    assert_same(step.unpack(step.packed(*packed)), step(*placed))


def test_donated_weights_stay_in_their_memory():
    params, batch = mlp(depth=5)
    step = single(sgd_step, 2, donate=0, pp=2)
    params, _ = step(params, batch)
    before = addresses(params)
    assert addresses(step(params, batch)[0]) == before


def test_many_steps_under_jit_and_scan():
    fn, params, batch = unlike_stages()
    batches = jax.tree.map(lambda x: np.stack([x, -x, 2 * x]), batch)

    def train(step_fn, state, batches):
        def body(state, batch):
            *state, loss = step_fn(*state, batch=batch)
            return state, loss

        return lax.scan(body, list(state), batches)

    step = parallel(fn, 3, donate=(0, 1), pp=2, dp=2)
    *state, _ = step.pack(params, TX.init(params), batch=batch)
    found = jax.jit(train, static_argnums=0)(step.packed, state, batches)
    assert_same(step.unpack(found), train(fn, (params, TX.init(params)), batches))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(platform):
    fn, params, batch = unlike_stages()
    step = single(fn, 3, pp=2, dp=2)
    traced = jax.jit(step.packed).trace(*step.pack(params, TX.init(params), batch))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert all(op in text for op in ("stablehlo.while", "stablehlo.case", "collective_permute"))


def test_weights_that_are_closed_over():
    frozen, (params, batch) = normal(256, 256) / 16, mlp(2, 256)
    fn = gradient_step(lambda params, batch: (mlp_apply(params, batch["x"]) @ frozen).mean())
    step = single(fn, 2, pp=2)
    found = jax.jit(step.packed)(*step.pack(params, batch))
    assert_same(step.unpack(found), jax.jit(fn)(params, batch))


def test_misuse():
    step, (params, batch) = single(sgd_step, 2, pp=2), mlp()
    with pytest.raises(ap.ArgumentError, match=r"params.0.b is not packed"):
        step.packed(params, batch)
    packed, _ = step.pack(params, batch)
    with pytest.raises(ap.ArgumentError, match="Unpack a whole argument"):
        step.unpack(packed[3])
    with pytest.raises(ap.ArgumentError, match=r"cannot run under jax.jit"):
        jax.jit(step.unpack)(packed)
    with pytest.raises(ap.ArgumentError, match=r"nnx.split"):
        single(lambda model, batch: model(batch), dp=2).pack(
            nnx.Linear(2, 2, rngs=nnx.Rngs(0)), normal(2, 2)
        )
