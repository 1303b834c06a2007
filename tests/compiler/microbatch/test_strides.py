"""Steps that look coupled and are not: joined pairs, chunked losses and `vmap`'s collectives."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.oracle import (
    assert_exact,
    gradient_step,
    matmul_flops,
    mlp,
    mlp_apply,
    normal,
    total_flops,
)

PARAMS = mlp()[0], normal(16, 24)
BATCH = {"x": normal(16, 4, 16), "y": normal(16, 4, 16, seed=1)}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_split_once(loss_fn, **layout):
    fn = gradient_step(loss_fn)
    plan = assert_exact(fn, PARAMS, BATCH, **layout)
    whole = matmul_flops(jax.make_jaxpr(fn)(PARAMS, BATCH).jaxpr)
    assert total_flops(plan) * layout.get("micro", 1) <= whole
    assert "interact" not in str(plan) and "whole batch" not in str(plan)


def interleaved(batch):
    return jnp.stack([batch["x"], batch["y"]], 1).reshape(32, 4, 16)


PAIRS = {
    "joined": (lambda b: jnp.concatenate([b["x"], b["y"]]), lambda s: (s[:16], s[16:])),
    "joined by the loader": (lambda b: b["x"], lambda s: (s[:8], s[8:])),
    "split": (lambda b: b["x"], lambda s: jnp.split(s, 2)),
    "reshaped": (lambda b: b["x"], lambda s: s.reshape(2, -1)),
    "interleaved": (interleaved, lambda s: (s[::2], s[1::2])),
    "interleaved by the loader": (lambda b: b["x"], lambda s: (s[::2], s[1::2])),
}


@pytest.mark.parametrize("layout", [{"pp": 2, "dp": 2, "micro": 4}, {"micro": 2}], ids=str)
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.wide(4)
def test_preference_pairs(name, layout):
    join, part = PAIRS[name]

    def loss_fn(params, batch):
        chosen, rejected = part(mlp_apply(params[0], join(batch)).sum((1, 2)))
        return -jax.nn.log_sigmoid(chosen - rejected).mean()

    assert_split_once(loss_fn, **layout)


def mapped(fn, rows, count):
    return lax.map(fn, rows.reshape(count, -1, *rows.shape[1:])).sum()


def scanned(fn, rows, count):
    add = jax.checkpoint(lambda total, part: (total + fn(part), None))
    return lax.scan(add, 0.0, rows.reshape(count, -1, *rows.shape[1:]))[0]


def counted(fn, rows, count):
    size = len(rows) // count

    def add(i, total):
        return total + fn(lax.dynamic_slice_in_dim(rows, i * size, size))

    return lax.fori_loop(0, count, add, 0.0)


def in_python(fn, rows, count):
    size = len(rows) // count
    return sum(fn(rows[i : i + size]) for i in range(0, len(rows), size))


@pytest.mark.parametrize("layout", [{"pp": 2, "dp": 2, "micro": 4}, {"fsdp": 4}], ids=str)
@pytest.mark.parametrize(
    ("loop", "count", "is_flat"),
    [
        *((loop, count, True) for loop in (mapped, scanned, counted) for count in (2, 4, 16)),
        *((loop, 2, False) for loop in (mapped, scanned, counted, in_python)),
        (mapped, 8, False),
        (in_python, 4, True),
    ],
)
@pytest.mark.wide(8)
def test_a_loss_over_chunks_of_tokens_or_examples(loop, count, is_flat, layout):
    def loss_fn(params, batch):
        hidden = mlp_apply(params[0], batch["x"])
        rows = hidden.reshape(-1, 16) if is_flat else hidden
        return loop(lambda part: jax.nn.logsumexp(part @ params[1], -1).sum(), rows, count)

    assert_split_once(loss_fn, **layout)


def test_collectives_over_a_vmap_axis():
    def fn(params, batch):
        def each(params, x):
            loss = (mlp_apply(params, x) ** 2).sum()
            plain = lax.stop_gradient(loss)
            return lax.pmean(loss, "i"), (lax.pmax(plain, "i"), lax.pmin(plain, "i"))

        every = jax.vmap(each, (None, 0), None, axis_name="i")
        return jax.value_and_grad(every, has_aux=True)(params, batch["x"])

    plan = assert_exact(fn, PARAMS[0], BATCH, pp=2, dp=2, micro=4)
    assert not plan.fallbacks and "interact" not in str(plan)
