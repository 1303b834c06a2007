import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopar as ap
from autopar.ir import trace as ir_trace
from autopar.ir.canonicalize import canonicalize
from autopar.ir.evaluate import evaluate
from autopar.ir.program import Value
from autopar.ir.trace import trace
from autopar.ir.verify import verify
from tests.oracle import assert_same, normal


def traced(fn, *args):
    inputs = [Value(arg.shape, arg.dtype) for arg in args]
    return trace(lambda *xs: jax.tree.leaves(fn(*xs)), inputs).program


def test_calls_are_inlined_with_roles_names_and_the_users_line():
    line = inspect.currentframe().f_lineno + 4

    def loss(x):
        with jax.named_scope("block"):
            return jax.nn.log_softmax(x).sum()

    program = traced(lambda x: jnp.sin(jax.grad(loss)(x)), normal(4))
    assert not {"jit", "custom_jvp_call"} & {op.name for op in program.ops}
    roles = {op.name: op.role for op in program.ops}
    assert (roles["exp"], roles["neg"], roles["sin"]) == ("forward", "backward", "other")
    exp = next(op for op in program.ops if op.name == "exp")
    assert exp.struct_name == "/block/" and exp.source.endswith(f"test_trace.py:{line}")


def collatz(n):
    def step(state):
        return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


X, INDEX, KEY = normal(6, 5), np.array([4, 0, 2, 2, 1, 3], np.int32), jax.random.key(5)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x: lax.scan(lambda c, r: (c + r, c * x[0]), x[1], x, reverse=True), [X]),
        (jax.vmap(collatz), [INDEX]),
        (lambda x, i: lax.switch(i[2], [jnp.sin, jnp.cos, jnp.exp], x), [X, INDEX]),
        (jnp.diagonal, [X]),
        (lambda k: [jax.random.bits(k, (3, 7), t) for t in ("uint8", "uint16", "uint32")], [KEY]),
        (jax.vmap(lambda k: jax.random.normal(k, (2, 3))), [jax.random.split(KEY, 4)]),
        (lambda k: jax.random.uniform(k, (9,)), [jax.random.key(1, impl="rbg")]),
        (jax.value_and_grad(lambda x, i: x[jnp.arange(6), i] @ x[np.arange(6), -i]), [X, INDEX]),
        (lambda x, i: (x[jnp.arange(6)[::-1], i], x[jnp.arange(5), i[:5]]), [X, INDEX]),
        (lambda x, i: x.T.at[i[:, None] + i[:2], jnp.arange(6)[:, None]].max(1.0), [X, INDEX]),
    ],
)
def test_a_simplified_program_gives_the_same_bits(fn, args):
    program = verify(canonicalize(traced(fn, *args)))
    found = jax.jit(lambda *xs: evaluate(program, xs))(*args)
    assert_same(found, jax.tree.leaves(jax.jit(fn)(*args)), rtol=0)


def test_a_checkpoint_keeps_its_barrier():
    program = traced(jax.grad(jax.checkpoint(lambda x: jnp.sin(x @ x.T).sum())), X)
    assert "optimization_barrier" in str(jax.make_jaxpr(lambda x: evaluate(program, [x]))(X))


def test_a_jax_that_marks_no_gradients_is_refused(monkeypatch):
    monkeypatch.setattr("autopar.ir.compat.name_stack", lambda eqn: ())
    ir_trace._require_roles.cache_clear()
    with pytest.raises(ap.UnsupportedError, match="does not mark a gradient's ops"):
        traced(jnp.sin, np.float32(1))
