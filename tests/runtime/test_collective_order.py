"""The race itself is rare, so these read the order off the compiled program."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.runtime.compile import jit_on_shards
from benchmarks.hlo import unordered_collectives
from tests.fuzz.run import is_good, verdicts
from tests.oracle import assert_same, gradient_step, normal, parallel

RING = [(i, (i + 1) % 4) for i in range(4)]


def mixed(x):
    return jnp.tanh(lax.psum(x, "dp"))


def scan(x, length=3, **options):
    return lax.scan(lambda c, _: (mixed(c), c), x, length=length, **options)[1].sum(0)


def psum_in_predicate(x):
    return lax.while_loop(lambda c: lax.psum(jnp.abs(c).sum(), "dp") < 99, lambda c: 2 * c, x)


def branch(x):
    return lax.cond(lax.pmax(x.max(), "dp") > 0, mixed, jnp.cos, x)


CONTROL_FLOW = {
    "scan": scan,
    "scan with a remainder": lambda x: scan(x, length=5, unroll=2, reverse=True),
    "while": lambda x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, mixed(c[1])), (0, x)
    )[1],
    "while's predicate": psum_in_predicate,
    "cond": branch,
    "in a call": jax.jit(scan),
    "nested": lambda x: lax.scan(lambda c, _: (scan(c) + branch(-c), None), x, length=2)[0],
}


def passed_key(x):
    key = jax.random.fold_in(jax.random.key(0), lax.axis_index("dp"))
    return jax.random.uniform(lax.ppermute(key, "dp", RING), x.shape)


NEIGHBOURS = {
    "another loop": scan,
    "a constant": lambda x: lax.ppermute(jnp.zeros(x.shape), "dp", RING) + x,
    "booleans": lambda x: lax.ppermute(x > 0, "dp", RING),
    "complex numbers": lambda x: lax.psum(x * 1j, "dp").imag,
    "a key": passed_key,
    "NaN and inf": lambda x: lax.ppermute(x / 0 * jnp.arange(3), "dp", RING),
}


def on_shards(run):
    rows = NamedSharding(ap.make_mesh(dp=4).to_jax(), P("dp"))
    return jit_on_shards(run, [rows] * 2, [rows] * 2)


def without_order(run):
    with mock.patch("autopar.runtime.compile.with_ordered_collectives", lambda run: run):
        return on_shards(run)


@pytest.mark.parametrize(
    ("loop", "other"),
    [(name, "another loop") for name in CONTROL_FLOW]
    + [("scan", name) for name in [*NEIGHBOURS][1:]],
)
def test_no_collective_can_run_beside_control_flow_that_has_some(loop, other):
    def run(x, y):
        return CONTROL_FLOW[loop](x), NEIGHBOURS[other](y)

    args = normal(8, 3), normal(8, 3, seed=1)
    ordered = on_shards(run).lower(*args).compile()
    assert unordered_collectives(without_order(run).lower(*args).compile().as_text())
    assert not unordered_collectives(ordered.as_text())
    apart = [without_order(lambda x, y, i=i: (run(x, y)[i], x))(*args)[0] for i in range(2)]
    for found, expected in zip(ordered(*args), apart, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_program_without_collectives_in_control_flow_is_unchanged():
    def run(x, y):
        return mixed(lax.scan(lambda c, _: (c * c, None), x, length=3)[0]), mixed(y)

    args = normal(8, 3), normal(8, 3)
    assert on_shards(run).lower(*args).as_text() == without_order(run).lower(*args).as_text()


def two_towers(params, batch):
    def tower(x, weights):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0]

    return jnp.mean(tower(batch, params["left"]) * tower(batch, params["right"]))


TOWERS = {"left": normal(3, 8, 8) / 3, "right": normal(3, 8, 8, seed=1) / 3}


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
def test_two_scanned_towers_take_turns(executor):
    fn, args = gradient_step(two_towers), (TOWERS, normal(8, 8))
    strategy = {"pipeline": {"accumulate_steps": 2, "executor": executor}}
    shardings = {"params.*": P(None, "tp")}
    step = ap.parallelize(fn, ap.make_mesh(dp=2, tp=2), strategy=strategy, shardings=shardings)
    assert_same(step(*args), jax.jit(fn)(*args))
    assert not [x for c in step.compile(*args).values() for x in unordered_collectives(c.as_text())]


def linear_chain(params, batch):
    def tower(x, weights):
        return lax.scan(lambda h, w: (h @ w, None), x, weights)[0]

    return tower(tower(batch, params["left"]), params["right"])


def energy(fn):
    return lambda x: jnp.sum(fn(x) ** 2)


TRANSFORMS = {
    "jvp": lambda fn, x: jax.jvp(fn, [x], [x[::-1]]),
    "value_and_grad": lambda fn, x: jax.value_and_grad(energy(fn))(x),
    "linear_transpose": lambda fn, x: jax.linear_transpose(fn, x)(normal(8, 8, seed=1)),
    "vmap": lambda fn, x: jax.vmap(fn, 1)(jnp.stack([x, x[::-1]], 1)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_packed_step_with_tokens_can_be_transformed(transform):
    """The weights are gathered along `dp`, so they too wait for tokens."""
    step = parallel(linear_chain, micro=2, shardings={"params.*": P(None, "dp", "tp")}, dp=2, tp=2)
    params, batch = step.pack(TOWERS, normal(8, 8))
    found = TRANSFORMS[transform](lambda x: step.packed(params, x), batch)
    assert_same(found, TRANSFORMS[transform](lambda x: linear_chain(TOWERS, x), normal(8, 8)))


def test_a_packed_step_can_be_mapped_over_nothing():
    step = parallel(linear_chain, shardings={"params.*": P(None, "tp")}, tp=2)
    params, _ = step.pack(TOWERS, normal(8, 8))
    assert jax.vmap(lambda x: step.packed(params, x))(jnp.zeros((0, 8, 8))).shape == (0, 8, 8)


def test_a_batched_predicate_gives_a_batch_of_tokens():
    def run(x, y):
        return mixed(branch(x)), y

    args = normal(2, 8, 3) - np.float32([0, 9])[:, None, None], normal(2, 8, 3)
    assert_same(jax.vmap(on_shards(run))(*args), jax.vmap(without_order(run))(*args))


def exported_hlo(folder, platform):
    """An export's one program, lowered for `platform`, and compiled for two simulated devices."""
    (file,) = folder.rglob("*.stablehlo")
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    shardings = exported.in_shardings_jax(ap.make_mesh(tp=2).to_jax())
    traced = jax.jit(exported.call, in_shardings=shardings).trace(*exported.in_avals)
    return traced.lower(lowering_platforms=(platform,)).compile().as_text()


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_an_export_has_the_order_on_cpus_alone(tmp_path, platform):
    args = TOWERS, normal(8, 8)
    step = parallel(two_towers, shardings={"params.*": P(None, "tp")}, tp=2)
    ap.export(step, *args, path=tmp_path / "towers")
    assert_same(ap.load_exported(tmp_path / "towers")(*args), jax.jit(two_towers)(*args))
    assert bool(unordered_collectives(exported_hlo(tmp_path, platform))) == (platform == "cuda")


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_an_export_made_on_a_gpu_has_the_order(tmp_path, monkeypatch, micro_batches):
    gpu_jax = mock.Mock(wraps=jax, devices=lambda: [mock.Mock(platform="gpu")])
    monkeypatch.setattr("autopar.runtime.compile.jax", gpu_jax)
    strategy = {"pipeline": {"accumulate_steps": micro_batches}}
    shardings = {"params.*": P(None, "tp")}
    step = ap.parallelize(two_towers, ap.make_mesh(tp=2), strategy=strategy, shardings=shardings)
    ap.export(step, TOWERS, normal(8, 8), path=tmp_path / "towers")
    assert not unordered_collectives(exported_hlo(tmp_path, "cpu"))


def test_the_random_program_that_crashed():
    assert is_good(verdicts([5521])[5521])
