"""The fused ops.

`paddle_cases.jsonl` has results recorded with paddlepaddle 3.3.1: from its CPU kernels for the
float norms, and composed from its plain ops for the rest.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.ops import fused_bias_act, fused_layer_norm, fused_rms_norm
from tests.oracle import assert_exact, assert_same, gradient_step, normal, traffic

CASES = list(
    map(json.loads, Path(__file__).with_name("paddle_cases.jsonl").read_text().splitlines())
)


def array(dtype, shape, data):
    return np.array(data, dtype).reshape(shape)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['op']} {case['id']}")
def test_against_paddle(case):
    inputs = {name: array(*given) for name, given in case["inputs"].items()}
    run = jax.jit(lambda inputs: getattr(ap.ops, case["op"])(**inputs, **case["attrs"]))
    if case["id"] in (29, 43):
        with pytest.raises(ap.OperandError, match="sum with a residual, and there is none"):
            run(inputs)
        return
    found = dict(zip(("out", "residual_out"), jax.tree.leaves(run(inputs)), strict=False))
    for name, expected in case["outputs"].items():
        assert found[name].dtype == expected[0]
        np.testing.assert_allclose(found[name], array(*expected), atol=1e-5, rtol=0)


def block(x, residual, w):
    y, h = fused_layer_norm(
        x, w, w, residual_alpha=0.5, begin_norm_axis=-1, bias=w, residual=residual
    )
    y, h = fused_rms_norm(y, w, begin_norm_axis=-1, residual=h)
    return fused_bias_act(y, w, act_method="swiglu"), fused_bias_act(h, w, None, w, w)


def plain_block(x, residual, w):
    h = x + 0.5 * residual + w
    h += (h - h.mean(-1, keepdims=True)) / jnp.sqrt(h.var(-1, keepdims=True) + 1e-5) * w + w
    gate, value = jnp.split(h / jnp.sqrt((h**2).mean(-1, keepdims=True) + 1e-5) * w + w, 2, -1)
    return jax.nn.silu(gate) * value, (jax.nn.gelu(h + w, approximate=False) + w) * w


@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 1, 3, 8)])
@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)]
)
@pytest.mark.wide(2)
def test_values_and_gradients(shape, dtype, rtol):
    def with_gradients(fn, *args):
        out, pull_back = jax.vjp(fn, *args)
        return out, pull_back(out)

    args = [jnp.asarray(normal(*s, seed=i), dtype) for i, s in enumerate((shape, shape, (8,)))]
    expected = jax.jit(with_gradients, static_argnums=0)(
        plain_block, *(x.astype("float32") for x in args)
    )
    found = jax.jit(with_gradients, static_argnums=0)(block, *args)
    assert_same(found, jax.tree.map(lambda x: x.astype(dtype), expected), rtol)


def test_symbolic_sizes():
    rows, columns = (
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), "float32")
        for scope in [jax.export.SymbolicScope()]
        for s in ("b, t, 2 * n", "2 * n")
    )
    args = normal(2, 3, 6), normal(2, 3, 6, seed=1), normal(6)
    assert_same(
        jax.export.export(jax.jit(block))(rows, rows, columns).call(*args), plain_block(*args)
    )


def test_they_split_like_their_parts():
    def loss_fn(p, batch):
        x, _ = fused_rms_norm(batch, p["scale"], begin_norm_axis=-1, residual=batch)
        return (fused_bias_act(x @ p["up"], p["bias"]) @ p["down"]).var()

    params = {"scale": normal(8), "up": normal(8, 16), "bias": normal(16), "down": normal(16, 8)}
    shardings = {"*.up": P(None, "tp"), "*.down": P("tp")}
    plan = assert_exact(
        gradient_step(loss_fn), params, normal(4, 8), shardings=shardings, dp=2, tp=2
    )
    assert not plan.fallbacks and {kind for kind, *_ in traffic(plan)} == {"all_reduce"}


X = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fused_bias_act(X[:0]), r"shape \(0, 4\). It needs at least one row"),
        (lambda: fused_rms_norm(X[:, :0]), "at least one row and one column"),
        (lambda: fused_bias_act(X[:, :3], act_method="geglu"), "halves the last axis"),
        (lambda: fused_bias_act(X, act_method="swish"), "Unknown act_method 'swish'"),
        (lambda: fused_bias_act(X.astype("int8")), "x is int8"),
        (lambda: fused_layer_norm(X.astype("int32"), X[0]), "x is int32"),
        (lambda: fused_bias_act(X.astype("int32")), "needs dequant_scales"),
        (lambda: fused_bias_act(X, dequant_scales=X[0]), "are for int32"),
        (lambda: fused_bias_act(X, shift=X[0]), "come together"),
        (lambda: fused_bias_act(X, X[0, :3]), r"bias has shape \(3,\), but needs \(4,\)"),
        (lambda: fused_bias_act(X, quant_scale=0.5), "must be a range of int8"),
        (lambda: fused_rms_norm(X, quant_round_type=2), "quant_round_type is 2"),
        (lambda: fused_rms_norm(X[0]), "begin_norm_axis is 1"),
        (lambda: fused_rms_norm(X, residual=X[:1]), r"residual has shape \(1, 4\)"),
    ],
)
def test_bad_operands(call, message):
    with pytest.raises(ap.OperandError, match=message):
        call()
