import jax
import jax.numpy as jnp
import optax
import pytest

import autopar as ap
from autopar.compiler.spmd import lower
from autopar.ir import control_flow
from tests.oracle import mlp, mlp_apply, parallel, sgd_step

PARAMS, BATCH = mlp()
TX = optax.adam(1e-2)


def adam_step(params, opt_state, batch):
    def loss_fn(params):
        # Softmax ignores a shift, so its true gradient is zero, and Adam magnifies the noise.
        logits = mlp_apply(params["layers"], batch["x"]) + params["shift"]
        return jnp.mean(jax.nn.log_softmax(logits) * batch["y"])

    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, opt_state = TX.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def arguments():
    params = jax.device_put({"layers": PARAMS, "shift": jnp.ones(1)})
    return params, TX.init(params), BATCH


def test_a_right_step_passes_and_nothing_is_donated():
    args = arguments()
    errors = ap.check(parallel(adam_step, 2, donate=(0, 1), pp=2, dp=2), *args)
    assert {"result.2", "result.0.shift", "gradient of params.layers.3.w"} <= errors.keys()
    assert 0 < max(errors.values()) <= 1e-5
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(args[:2]))


def test_a_wrong_gradient_is_named(monkeypatch):
    monkeypatch.setitem(lower.COMBINE, "sum", lambda total, term: total + 1.001 * term)
    with pytest.raises(ap.MismatchError, match=r"gradient of params.layers.\d.\w: 1.00e-03"):
        ap.check(parallel(adam_step, 2, dp=2), *arguments())


def test_replicas_that_differ_are_found(monkeypatch):
    psum = jax.lax.psum
    monkeypatch.setattr(jax.lax, "psum", lambda x, axes: psum(x, axes) + jax.lax.axis_index(axes))
    with pytest.raises(ap.MismatchError, match="result"):
        ap.check(parallel(lambda batch: batch.sum(), dp=2), BATCH["x"])


def test_low_precision_gradients_are_compared_as_one_tree():
    def loss_fn(params, batch):
        params, x = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, batch["x"]))
        return jnp.mean((mlp_apply(params, x) - batch["y"]) ** 2)

    step = parallel(lambda params, batch: jax.grad(loss_fn)(params, batch), 4, dp=2)
    assert len(set(ap.check(step, PARAMS, BATCH, rtol=2e-2).values())) == 1
    with pytest.raises(ap.MismatchError, match="bfloat16"):
        ap.check(step, PARAMS, BATCH)


def test_the_oracle_does_not_share_the_faults_of_tracing(monkeypatch):
    read_scan = control_flow.READERS["scan"]

    def forwards_only(op, read):
        op = read_scan(op, read)
        return op.replace(params={**op.params, "reverse": False})

    def loss_fn(w, batch):
        return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), batch, length=3)[0].sum()

    step = parallel(jax.jit(lambda w, batch: w - jax.grad(loss_fn)(w, batch)), dp=2)
    assert "gradient of w" in ap.check(step, PARAMS[0]["w"], BATCH["x"])
    monkeypatch.setitem(control_flow.READERS, "scan", forwards_only)
    with pytest.raises(ap.MismatchError, match="gradient of w"):
        ap.check(step, PARAMS[0]["w"], BATCH["x"])


def test_a_mismatch_within_one_devices_own_noise_says_so():
    params, batch = mlp(24)
    params = jax.tree.map(lambda w: 4 * w, params)  # Each layer then magnifies errors.
    step = parallel(sgd_step, shardings={"*.w": jax.P("tp")}, tp=2)
    with pytest.raises(ap.MismatchError, match="This may be rounding"):
        ap.check(step, params, batch)
