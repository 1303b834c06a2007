"""What is not linear in a sum over the batch waits for the whole sum, inside control flow too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopar as ap
from tests.oracle import assert_exact, normal, parallel

WS, X = normal(4, 8, 8) * 0.4, normal(8, 8)
SIGNS = np.repeat(np.float32([2e4, -2e4]), 4)[:, None]


def rounded(x, dtype):
    return x.astype(dtype).astype(x.dtype)


# Each takes a sum whose terms are large and cancel, and a zero that is known only at run time.
NOT_LINEAR = {
    "a cast": lambda total, zero: rounded(total, "float16"),
    "reduce_precision": lambda total, zero: lax.reduce_precision(total, 8, 2),
    "a quotient": lambda total, zero: total / zero,
    "a quotient by a literal": lambda total, zero: total / 0.0,
    "a product": lambda total, zero: total * (1 / zero),
    "a matmul": lambda total, zero: total[None] @ (1 / zero)[None],
    "a maximum": lambda total, zero: jnp.maximum(total, zero),
}


def in_cond(layer):
    def other(h, w):
        return h @ w, jnp.float32(1)

    return lambda h, w: lax.cond(w[0, 0] > 0, layer, other, h, w)


def stacked(layer):
    return lambda h, ws: lax.scan(layer, h, ws)


def carried(layer):
    def body(carry, w):
        h, metric = layer(carry[0], w)
        return (h, carry[1] + abs(metric)), None

    return lambda h, ws: lax.scan(body, (h, jnp.float32(0)), ws)[0]


SURROUNDINGS = {
    "scan": stacked,
    "carry": carried,
    "cond": lambda layer: lambda h, ws: in_cond(layer)(h, abs(ws[0])),
    "cond in scan": lambda layer: stacked(in_cond(layer)),
    "scan in scan": lambda layer: lambda h, ws: stacked(stacked(layer))(h, ws.reshape(2, 2, 8, 8)),
}


@pytest.mark.parametrize("where", SURROUNDINGS)
@pytest.mark.parametrize("name", NOT_LINEAR)
@pytest.mark.wide(6)
def test_it_sees_the_whole_sum(name, where):
    def fn(ws, zero, batch):
        def layer(h, w):
            h = jnp.tanh(h @ w)
            return h, NOT_LINEAR[name]((jnp.round(3 * h) + SIGNS).sum(), zero)

        return SURROUNDINGS[where](layer)(batch, ws)

    plan = assert_exact(fn, WS, np.float32(0), X, micro=2, dp=2)
    layers = [op for op in plan.program(0).ops if any(x.name == "tanh" for x in op.inner_ops())]
    assert layers and all(op.site.in_loop for op in layers)


@jax.custom_vjp
def with_fp8_gradient(w):
    return w


with_fp8_gradient.defvjp(lambda w: (w, None), lambda _, g: (rounded(g, jnp.float8_e5m2),))


@pytest.mark.parametrize("has_cond", [False, True])
@pytest.mark.parametrize(
    "layout",
    [{"fsdp": 2}, {"pp": 2, "mode": "ZBH1"}, {"pp": 2, "options": {"executor": "single_program"}}],
    ids=str,
)
@pytest.mark.wide(2)
def test_a_scanned_weights_gradient_is_rounded_once_on_its_own_stage(layout, has_cond):
    def layer(h, w):
        return jnp.tanh(h @ with_fp8_gradient(w)), h.mean()

    def fn(ws, batch):
        run = stacked(in_cond(layer) if has_cond else layer)
        return jax.grad(lambda ws: (run(batch, ws)[0] ** 2).sum())(ws)

    plan = assert_exact(fn, WS, X, micro=4, **layout)
    sends = [c.bytes for c in plan.collectives if "pp" in c.axes]
    assert max(sends, default=0) <= X.nbytes / 4


@pytest.mark.parametrize("layout", [{"dp": 2}, {"pp": 2}], ids=str)
def test_running_extremes_keep_no_activations(layout):
    def loss(ws, batch):
        def layer(carry, w):
            h, largest, least = jnp.tanh(carry[0] @ w), *carry[1:]
            return (h, jnp.maximum(largest, h.max()), jnp.minimum(least, h.min(0))), (h > 2).any()

        (h, *extremes), flags = lax.scan(layer, (batch, jnp.float32(-9), jnp.full(8, 9.0)), ws)
        return h.sum(), (extremes, flags)

    plan = assert_exact(
        lambda ws, batch: jax.grad(loss, has_aux=True)(ws, batch), WS, X, micro=2, **layout
    )
    assert not any(op.name == "collect" for op in plan.program(1).ops)


def test_a_while_loop_cannot_wait_and_is_refused_by_its_line():
    def fn(ws, batch):
        def body(carry):
            h = jnp.tanh(carry[1] @ ws[0])
            return carry[0] + 1, h, carry[2] + rounded(h.sum(), "float16")

        return lax.while_loop(lambda carry: carry[0] < 3, body, (0, batch, jnp.float32(0)))

    with pytest.raises(ap.CouplingError, match=r"test_defer.py:\d+: convert_element_type"):
        parallel(fn, micro=2).plan(WS, X)
