"""The walk over a jaxpr that both readers share: before differentiation, and after it."""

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
    """The values of the outputs. `equation` adds an op for each equation, or inlines it.

    Arrays that the jaxpr closes over are constants, unless `closed_over` makes their values.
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
    """A token or a reference has no dtype of its own."""
    dtype = getattr(aval, "dtype", np.dtype("V"))
    return Value(getattr(aval, "shape", ()), dtype, getattr(aval, "weak_type", False))


def constant_of(aval: Any, data: Any) -> Constant:
    return Constant(aval.shape, aval.dtype, aval.weak_type, data)
