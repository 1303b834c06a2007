"""The two ops with which `collective_order.py` makes one value wait for another.

A *token* is a boolean that is always true. `jax.linear_transpose` treats every value computed from
its arguments as linear, including tokens, so both ops are primitives with rules of their own. Those
drop the token, and so the collectives of a transpose or a backward pass are not ordered.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from autopar.ir.evaluate import true_after
from autopar.ir.program import is_key


def after(token: Any, x: Any) -> Any:
    """Returns `x`, made to depend on `token`."""
    return _after_p.bind(token, x)


def token_after(x: Any) -> Any:
    """A token that depends on `x`."""
    return _token_after_p.bind(x)


def _after_impl(token: Any, x: Any) -> Any:
    """The unused side is built from `token`, since XLA folds a select between equal constants."""
    if is_key(x.dtype):
        data = _after_impl(token, jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return lax.select(token, x, lax.full_like(x, token))


def _token_after_impl(x: Any) -> Any:
    """Off the CPU the token is a constant, so that an export's selects fold."""
    if 0 in x.shape:  # As under `vmap` over no examples.
        return np.True_
    numbers = jnp.real(jax.random.key_data(x) if is_key(x.dtype) else x).astype(np.float32)
    token = true_after(numbers)
    return lax.platform_dependent(cpu=lambda: token, default=lambda: np.True_)


def _partial_eval(trace: Any, token: Any, x: Any) -> Any:
    """Keeps a known `x` known. Otherwise a weight that waits for a token would count as linear."""
    if trace.to_jaxpr_tracer(x).is_known() and not trace.to_jaxpr_tracer(token).is_known():
        return x
    return trace.default_process_primitive(_after_p, [token, x], {})


def _primitive(name: str, impl: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(impl)
    mlir.register_lowering(primitive, mlir.lower_fun(impl, multiple_results=False))
    return primitive


_after_p = _primitive("after", _after_impl)
_after_p.def_abstract_eval(lambda token, x: x)
ad.defjvp(_after_p, None, lambda tangent, token, x: after(token, tangent))
ad.primitive_transposes[_after_p] = lambda cotangent, token, x: [None, cotangent]
partial_eval.custom_partial_eval_rules[_after_p] = _partial_eval
# A loop or a branch whose predicate is batched returns a batch of tokens.
batching.primitive_batchers[_after_p] = lambda xs, dims: (after(jnp.all(xs[0]), xs[1]), dims[1])

_token_after_p = _primitive("token_after", _token_after_impl)
_token_after_p.def_abstract_eval(lambda x: jax.typeof(np.True_))
ad.defjvp(_token_after_p, None)
ad.primitive_transposes[_token_after_p] = lambda cotangent, x: [None]
batching.primitive_batchers[_token_after_p] = lambda xs, dims: (token_after(*xs), None)
