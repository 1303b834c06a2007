"""A jaxpr as a `Program` that can run again and still be differentiated.

Jitted calls are inlined. Custom derivatives, control flow and fused ops stay whole.
"""

import copy
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params

from autopar.ir import compat, primitives
from autopar.ir.edit import prune
from autopar.ir.evaluate import bind_primitive
from autopar.ir.origin import Origin
from autopar.ir.program import Op, Program, Value
from autopar.ir.reader import read_jaxpr, value_of
from autopar.ir.replace import has_effects
from autopar.ops.operands import FLOATS

FUSED = "autopar_"
"""Starts the name of each jitted call that a pass made, so that no later pass looks inside."""


def read(jaxpr: Any, opens_fused: bool = False) -> Program:
    ops: list[Op] = []

    def inline(jaxpr: Any, inputs: Sequence[Value], caller: Origin) -> list[Value]:
        copies: dict[int, Any] = {}

        def equation(eqn: Any, operands: tuple[Value, ...]) -> Sequence[Value]:
            origin, name = _origin(eqn, caller, copies), _name(eqn)
            if name == "jit" or (opens_fused and name.startswith(FUSED)):
                return inline(eqn.params["jaxpr"], operands, origin)
            results = tuple(value_of(var.aval) for var in eqn.outvars)
            ops.append(Op(name, operands, results, eqn.params, eqn.primitive, (), origin))
            return results

        return read_jaxpr(jaxpr, inputs, equation)

    inputs = tuple(value_of(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars)
    outputs = inline(jaxpr, inputs, Origin(scopes=source_info_util.new_name_stack()))
    return prune(Program(inputs, tuple(ops), tuple(outputs)), keep=has_effects)


def _origin(eqn: Any, caller: Origin, copies: dict[int, Any]) -> Origin:
    """Each call of a jitted function gets scopes of its own, by which layers are told apart."""
    role, name, entries = caller.role, caller.struct_name, []
    for entry, is_transform in compat.name_stack(eqn):
        entries.append(copies.setdefault(id(entry), copy.copy(entry)))
        if is_transform:
            role = role.within(entry.name)
        else:
            name += f"{entry.name}/"
    scopes = dataclasses.replace(caller.scopes, stack=(*caller.scopes.stack, *entries))
    tracebacks = eqn.source_info.traceback, *caller.tracebacks
    return Origin(role, name, tracebacks, equation=eqn, scopes=scopes)


def _name(eqn: Any) -> str:
    name = compat.primitive_name(eqn)
    if name == "jit" and eqn.params["name"].startswith(FUSED):
        return eqn.params["name"]
    if name == "custom_jvp_call" and len(eqn.invars) == len(eqn.outvars) == 1:
        _, rule, file = compat.custom_jvp_parts(eqn.params)
        is_stock = os.path.dirname(jax.__file__) + os.sep in file
        if is_stock and rule == "_softmax_jvp":  # Only newer releases of JAX have one.
            return "softmax"
        return "relu" if _is_relu(eqn) else name
    return name


def _is_relu(eqn: Any) -> bool:
    """Whether it is `jax.nn.relu`, derivative and all: a user's `relu` may have another one."""
    aval, called = eqn.invars[0].aval, compat.open_jaxpr(compat.custom_jvp_parts(eqn.params)[0])[0]
    if called.debug_info.func_name != "relu" or aval.dtype.name not in FLOATS.values():
        return False

    def own(x: Any) -> Any:
        return bind_primitive(eqn, [x])[0]

    def text(fn: Any) -> str:
        return str(jax.make_jaxpr(lambda x, dx: jax.jvp(fn, [x], [dx]))(aval, aval))

    return text(own) == text(jax.nn.relu)


def gradient_in(jaxpr: Any) -> str | None:
    """The user's line of an op of a backward pass, if there is one."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        transforms = (entry.name for entry, is_transform in compat.name_stack(eqn) if is_transform)
        if "transpose" in transforms:
            return Origin(tracebacks=(eqn.source_info.traceback,)).source
        # A solve holds its transpose, in case, and no pass looks inside a custom call.
        if eqn.primitive.name in ("custom_linear_solve", primitives.CUSTOM_CALL):
            continue
        for inner in jaxprs_in_params(eqn.params):
            if found := gradient_in(inner):
                return found
    return None
