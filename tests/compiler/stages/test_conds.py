"""A `cond` outside the loops is split by weight among the stages. Costly ops stay conditional."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from tests.oracle import assert_same, normal, parallel

X = normal(8, 8)


def whitened(g):
    values, vectors = jnp.linalg.eigh(g @ g.swapaxes(-1, -2) + jnp.eye(8))
    return (vectors / values[..., None, :]) @ vectors.swapaxes(-1, -2) @ g


def iterated(g):
    return lax.while_loop(lambda x: abs(x).sum() > 0.1, lambda x: x @ g / 4, g)


def clipped_and_whitened(grads):
    scale = 1 / optax.tree.norm(grads)
    return jax.tree.map(lambda g: whitened(g * scale), grads)


def nested(grads):
    is_finite = jnp.isfinite(optax.tree.norm(grads))
    return lax.cond(is_finite, lambda: jax.tree.map(whitened, grads), lambda: grads)


PRECONDITIONERS = {
    "eigh": lambda grads: jax.tree.map(whitened, grads),
    "while": lambda grads: jax.tree.map(iterated, grads),
    "after a global norm": clipped_and_whitened,
    "nested": nested,
}


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("name", PRECONDITIONERS)
@pytest.mark.wide(6)
def test_a_preconditioner_runs_only_on_its_steps_and_stages(name, is_scanned, executor):
    def loss(ws, h):
        if is_scanned:
            return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, ws)[0].mean()
        for w in ws:
            h = jnp.tanh(h @ w)
        return h.mean()

    def fn(ws, count, batch):
        grads = jax.grad(loss)(ws, batch)
        updates = lax.cond(count % 3 == 0, PRECONDITIONERS[name], lambda grads: grads, grads)
        return jax.tree.map(jnp.subtract, ws, updates)

    ws = normal(4, 8, 8) / 3 if is_scanned else list(normal(4, 8, 8) / 3)
    step = parallel(fn, micro=2, options={"executor": executor}, pp=2, dp=2)
    for count in np.int32([0, 1]):
        assert_same(step(ws, count, X), jax.jit(fn)(ws, count, X))
    plan = step.plan(ws, count, X)
    assert max(c.bytes for c in plan.collectives if "pp" in c.axes) < 8 * 8 * 4
    for rank in (0, 2):
        ops = [op for op in plan.program(rank).ops if not op.site.in_loop]
        assert not {"dot_general", "eigh", "while"} & {op.name for op in ops}
        costly = [x for op in ops for x in op.inner_ops() if x.name in ("eigh", "while")]
        assert len(costly) == (1 if is_scanned else 2)
