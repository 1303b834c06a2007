"""Makes simulated devices run a program's collectives one after another.

XLA:CPU starts independent ops without waiting. A collective outside control flow blocks until it is
done, but a loop or a branch with collectives inside does not. Devices pair their collectives only
by the group and the channel, and JAX gives all of them one channel. So a collective inside a loop
can be paired with one outside it, which crashes the process or gives wrong numbers.

The order is a data dependency, since XLA:CPU drops optimization barriers. A boolean *token*, which
is always true, is computed from each collective's result. The next collective's operands pass
through a `select` on it. The price is that XLA no longer merges these collectives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from autopar.ir import compat
from autopar.ir.evaluate import bind_primitive
from autopar.ir.inliner import CALLS
from autopar.runtime.tokens import after, token_after

_TokenAndValues = tuple[Any, Sequence[Any]]


def with_ordered_collectives(run: Callable[..., Any]) -> Callable[..., Any]:
    """Orders the collectives of `run`, a function of shards, if a loop or a branch holds any."""
    inlined = jax.jit(run, inline=True)  # Caches the trace, so that `run` is traced once.

    @functools.wraps(run)
    def ordered(*shards: Any) -> Any:
        jaxpr = inlined.trace(*shards).jaxpr
        if not _communicates_in_control_flow(jaxpr):
            return inlined(*shards)
        return tuple(_run(jaxpr, np.True_, shards)[1])

    return ordered


def _inner_eqns(eqn: JaxprEqn) -> list[JaxprEqn]:
    return [inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns]


def _communicates(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a collective or holds one. `axis_index` has an axis, but no operand."""
    return bool(eqn.invars and compat.named_axes(eqn)) or any(map(_communicates, _inner_eqns(eqn)))


def _communicates_in_control_flow(jaxpr: Any) -> bool:
    """Whether a loop or a branch holds a collective. A call counts as its own equations."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        if eqn.primitive.name in CALLS:
            if _communicates_in_control_flow(eqn.params[CALLS[eqn.primitive.name]]):
                return True
        elif any(map(_communicates, _inner_eqns(eqn))):
            return True
    return False


def _run(jaxpr: Any, token: Any, args: Sequence[Any]) -> _TokenAndValues:
    """Evaluates `jaxpr`, and threads `token` through the equations that communicate."""
    jaxpr, consts = compat.open_jaxpr(jaxpr)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        operands, info = [read(atom) for atom in eqn.invars], eqn.source_info
        scopes = source_info_util.current_name_stack() + info.name_stack
        with source_info_util.user_context(info.traceback, name_stack=scopes), eqn.ctx.manager:
            if _communicates(eqn):
                token, results = _RULES.get(eqn.primitive.name, _collective)(eqn, token, operands)
            else:
                results = bind_primitive(eqn, operands)
        env.update(zip(eqn.outvars, results, strict=True))
    return token, [read(atom) for atom in jaxpr.outvars]


def _collective(eqn: JaxprEqn, token: Any, args: Sequence[Any]) -> _TokenAndValues:
    """Orders a collective. Any other equation without a rule is ordered as a whole."""
    results = bind_primitive(eqn, [after(token, x) for x in args])
    for result in results:
        if 0 not in result.shape:  # An empty array has no entry to depend on.
            token = token_after(result)
    return token, results


def _call(eqn: JaxprEqn, token: Any, args: Sequence[Any]) -> _TokenAndValues:
    return _run(eqn.params[CALLS[eqn.primitive.name]], token, args)


def _scan(eqn: JaxprEqn, token: Any, args: Sequence[Any]) -> _TokenAndValues:
    start, count = compat.scan_arity(eqn.params)
    consts, init, stacked = args[:start], args[start : start + count], args[start + count :]

    def body(state: _TokenAndValues, xs: Sequence[Any]) -> tuple[_TokenAndValues, Sequence[Any]]:
        token, carry = state
        token, results = _run(eqn.params["jaxpr"], token, [*consts, *carry, *xs])
        return (token, results[:count]), results[count:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    (token, final), ys = lax.scan(body, (token, init), stacked, **options)
    return token, [*final, *ys]


def _while(eqn: JaxprEqn, token: Any, args: Sequence[Any]) -> _TokenAndValues:
    """The predicate cannot return a token, so it runs before the loop and at the body's end."""
    params = eqn.params
    start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def with_predicate(token: Any, carry: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
        token, (goes_on,) = _run(params["cond_jaxpr"], token, [*args[:start], *carry])
        return goes_on, token, list(carry)

    def body(state: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
        _, token, carry = state
        return with_predicate(*_run(params["body_jaxpr"], token, [*args[start:end], *carry]))

    init = with_predicate(token, args[end:])
    _, token, final = lax.while_loop(lambda state: state[0], body, init)
    return token, final


def _cond(eqn: JaxprEqn, token: Any, args: Sequence[Any]) -> _TokenAndValues:
    """Binds the primitive itself, since `lax.switch` would drop its other params."""
    index, *operands = args
    branches = tuple(
        jax.make_jaxpr(functools.partial(_run, branch))(token, operands)
        for branch in eqn.params["branches"]
    )
    params = eqn.params | {"branches": branches}
    token, *results = eqn.primitive.bind(index, token, *operands, **params)
    return token, results


_RULES = {"scan": _scan, "while": _while, "cond": _cond, **dict.fromkeys(CALLS, _call)}
