"""Forward collectives along `tp`, cut into chunks with their matmuls."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from benchmarks.plain_llama import LLAMA_8B
from tests.oracle import assert_same, gradient_step, normal, traffic

MEGATRON = {"*.up": P(None, "tp"), "*.gate": P(None, "tp"), "*.down": P("tp")}
SEQUENCE = MEGATRON | {"batch": P(None, "tp")}
SHAPES = {"up": (8, 16), "gate": (8, 16), "down": (16, 8)}
PARAMS = [{k: normal(*s, seed=i + len(k)) / 4 for k, s in SHAPES.items()} for i in range(2)]


def layer(x, w):
    normed = x * lax.rsqrt((x**2).mean(-1, keepdims=True))
    return x + (jnp.tanh(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]


def loss_fn(params, x):
    return (layer(layer(x, params[0]), params[1]) * jnp.arange(x.shape[1])[:, None]).mean()


def plans(fn, args, shardings, strategy=None, **axes):
    """Checks the step with chunks, and gives its plan and that without."""
    steps = [
        ap.parallelize(
            fn,
            ap.make_mesh(**axes),
            strategy={"build": {"collective_matmul": flag}, **(strategy or {})},
            shardings=shardings,
        )
        for flag in (True, False)
    ]
    assert_same(steps[0](*args), jax.jit(fn)(*args))
    found = [step.plan(*args) for step in steps]
    assert len({sum(c.bytes * c.times for c in plan.collectives) for plan in found}) == 1
    return found


@pytest.mark.parametrize(
    ("shardings", "kinds"),
    [(MEGATRON, ["all_reduce"]), (SEQUENCE, ["all_gather", "reduce_scatter"])],
)
@pytest.mark.parametrize(
    ("axes", "strategy"),
    [
        ({"tp": 2}, {}),
        ({"fsdp": 2, "tp": 4}, {"recompute": {"level": "layers"}}),
        ({"pp": 2, "tp": 2}, {"pipeline": {"accumulate_steps": 2, "schedule_mode": "ZBH1"}}),
        ({"pp": 2, "tp": 2}, {"pipeline": {"accumulate_steps": 2, "executor": "single_program"}}),
    ],
    ids=["alone", "recomputed", "ZBH1", "single program"],
)
@pytest.mark.wide(2)
def test_chunks_send_the_same_bytes_and_give_the_same_numbers(shardings, kinds, axes, strategy):
    cut, whole = plans(
        gradient_step(loss_fn), (PARAMS, normal(2, 32, 8)), shardings, strategy, **axes
    )
    assert all(traffic(cut)[kind, "tp"] >= traffic(whole)[kind, "tp"] + 3 for kind in kinds)


def test_in_a_scan_with_the_sequence_split_over_two_axes():
    stack = jax.tree.map(lambda *xs: jnp.stack(xs), *PARAMS)
    shardings = {k: P(None, *spec) for k, spec in MEGATRON.items()} | {
        "batch": P(None, ("cp", "tp"))
    }

    def scanned(w, x):
        return (
            lax.scan(lambda x, w: (layer(x, w), None), x, w)[0] * jnp.arange(32)[:, None]
        ).mean()

    cut, whole = plans(gradient_step(scanned), (stack, normal(2, 32, 8)), shardings, cp=2, tp=2)
    assert traffic(cut)["all_gather", "tp"] > traffic(whole)["all_gather", "tp"]


def test_a_matmul_of_a_gathered_value_with_its_own_product():
    def fn(w, batch):
        return jnp.einsum("btd,bsf->bdf", batch @ w["up"], batch) + (batch @ batch.mT).sum()

    plans(fn, (PARAMS[0], normal(2, 32, 8)), {"*.up": P(None, "tp"), "batch": P(None, "tp")}, tp=2)


@pytest.mark.parametrize(("tokens", "is_cut"), [(8192, True), (256, False)])
def test_by_default_only_where_it_pays(tokens, is_cut):
    model = dataclasses.replace(LLAMA_8B, depth=1)

    def plan(**build):
        strategy = {"auto": {"hardware": "h100"}, "build": build}
        return ap.parallelize(model.step, ap.make_mesh(tp=4), strategy=strategy).plan(
            *model.types(1, tokens)
        )

    default, off = plan(), plan(collective_matmul=False)
    assert (traffic(default) != traffic(off)) == is_cut
    assert (default.estimate.time["communication"] < off.estimate.time["communication"]) == is_cut


def test_a_sequence_stays_split_after_a_table_that_is_split_by_rows():
    def embedded(params, batch):
        return loss_fn(params["layers"], params["table"][batch])

    args = {"table": normal(16, 8), "layers": PARAMS}, jnp.arange(64).reshape(2, 32) % 16
    _, plan = plans(gradient_step(embedded), args, SEQUENCE | {"*.table": P("tp")}, tp=2)
    assert max(c.bytes for c in plan.collectives if c.kind == "all_reduce") < 64
