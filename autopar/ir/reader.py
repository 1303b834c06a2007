"""Walks a jaxpr's equations. `ir/inliner.py` and `rewrites/read.py` both build programs with it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from autopar.ir import compat
from autopar.ir.program import Constant, Value


def read_jaxpr(
    jaxpr: Any,
    inputs: Sequence[Value],
    equation: Callable[[JaxprEqn, tuple[Value, ...]], Sequence[Value]],
    closed_over: Callable[[Any], Value] | None = None,
) -> list[Value]:
    """Calls `equation(eqn, operands)` on each equation, and returns the jaxpr's output values.

    `equation` records an op or inlines a call, and returns the results. Arrays that the jaxpr
    closes over become constants, or whatever `closed_over` returns for them.
    """
    jaxpr, consts = compat.open_jaxpr(jaxpr)
    env = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, array in zip(jaxpr.constvars, consts, strict=True):
        env[var] = closed_over(array) if closed_over else constant_of(var.aval, array)

    def read(atom: Any) -> Value:
        if isinstance(atom, Literal):
            return constant_of(atom.aval, compat.literal_data(atom))
        return env[atom]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, equation(eqn, tuple(map(read, eqn.invars))), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def value_of(aval: Any) -> Value:
    """A new `Value` of type `aval`. Tokens and references with no dtype get NumPy's void."""
    dtype = getattr(aval, "dtype", np.dtype("V"))
    return Value(getattr(aval, "shape", ()), dtype, getattr(aval, "weak_type", False))


def constant_of(aval: Any, data: Any) -> Constant:
    return Constant(aval.shape, aval.dtype, aval.weak_type, data)
