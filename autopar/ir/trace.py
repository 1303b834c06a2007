"""Turns a function into a `Program`, inlining every call that it makes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh

from autopar.errors import UnsupportedError
from autopar.ir import compat, primitives, refs
from autopar.ir.effects import Effect
from autopar.ir.inliner import Inliner, is_on_host, jaxpr_of
from autopar.ir.origin import Origin, Role
from autopar.ir.program import Program, Value
from autopar.ir.settings import has_64_bits, own_settings
from autopar.ir.struct_names import ScopeNamer


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced function.

    Attributes:
        program: The function's ops. Its last inputs are the `captured` arrays. After the function's
            own outputs come the contents of the `written` refs, and the values of the `effects`.
        verbatim: The same computation as JAX's own unmodified equations, to check results against.
            It is `program` where those have effects, or types that tie them to a mesh.
        captured: The large arrays, the PRNG keys and the refs that the function closed over.
        on_host: The outputs that `jax.jit` would leave in host memory.
        written: The positions of the inputs that are refs which the function writes.
        effects: Its prints, callbacks and runtime checks.
        shardings: Under explicit sharding, what the types say.
    """

    program: Program
    verbatim: Program
    captured: tuple[Any, ...]
    on_host: frozenset[int] = frozenset()
    written: tuple[int, ...] = ()
    effects: tuple[Effect, ...] = ()
    shardings: "TypedShardings | None" = None


class TypedShardings(NamedTuple):
    """The sharding in the type of each input and output, or `None` if it has no explicit axes."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]


def trace(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[Value],
    mesh: AbstractMesh | None = None,
    types: Sequence[Any] | None = None,
) -> Traced:
    """Traces `fn`, which takes and returns flat lists of arrays, at the types of `inputs`.

    `mesh` defines the axis names that its sharding constraints may use. `types` has JAX's type of
    each input, if those say more: a memory space, a sharding, or that it is a ref.
    """
    _require_roles()
    reader = Inliner(ScopeNamer(), captured={})
    jaxpr = jaxpr_of(fn, inputs, mesh, types)
    operands = [
        reader.outer_ref(x) if refs.is_ref(aval) else x
        for x, aval in zip(inputs, jaxpr.in_avals, strict=True)
    ]
    program = reader.read(jaxpr, operands, Origin())
    if not reader.contents.keys().isdisjoint(program.outputs):
        raise UnsupportedError("The function returns a ref. Return its contents, as ref[...].")
    captured = list((reader.captured or {}).values())
    every = (*inputs, *(value for value, _ in captured))
    finals = {x: reader.contents[ref] for x, ref in reader.outer_refs.items()}
    written = {i: finals[x] for i, x in enumerate(every) if finals.get(x, x) is not x}
    # Bypass offloads of results: the last pass adds them back once the layouts are known.
    offloads = {op.outputs[0]: op.inputs[0] for op in program.ops if op.name == primitives.OFFLOAD}
    outputs = (*program.outputs, *written.values(), *reader.effect_values)
    program = program.replace(inputs=every, outputs=tuple(offloads.get(v, v) for v in outputs))
    hosted = frozenset(j for j, aval in enumerate(jaxpr.out_avals) if is_on_host(aval))
    shardings = _typed_shardings(jaxpr)
    is_plain = not (reader.seen_refs or reader.effects or shardings)
    verbatim = program.replace(ops=tuple(reader.verbatim)) if is_plain else program
    arrays = tuple(array for _, array in captured)
    return Traced(program, verbatim, arrays, hosted, (*written,), (*reader.effects,), shardings)


def _typed_shardings(jaxpr: Any) -> TypedShardings | None:
    def explicit(aval: Any) -> Any:
        sharding = getattr(aval, "sharding", None)
        return sharding if sharding and sharding.mesh.explicit_axes else None

    inputs, outputs = ([*map(explicit, avals)] for avals in (jaxpr.in_avals, jaxpr.out_avals))
    return TypedShardings(inputs, outputs) if any(inputs) or any(outputs) else None


@functools.cache
def _require_roles() -> None:
    """Checks that JAX's name stacks still mark forward and backward ops.

    Roles are read from them. If that broke, a training step would be silently planned as inference.
    """
    with own_settings():
        inputs = [Value((), np.dtype(np.float32))]
        program = _read(jax.value_and_grad(jax.lax.sin), inputs)
    if not {Role.FORWARD, Role.BACKWARD} <= {op.role for op in program.ops}:
        raise UnsupportedError(
            f"JAX {jax.__version__} does not mark a gradient's ops as autopar expects, so it "
            "cannot tell the backward pass from the forward one. Use a release that it supports."
        )


def _read(fn: Callable[..., Any], inputs: Sequence[Value]) -> Program:
    return Inliner(ScopeNamer()).read(jaxpr_of(fn, inputs), inputs, Origin())


def trace_snippet(
    fn: Callable[..., Sequence[Any]], inputs: Sequence[Value], origin: Origin
) -> Program:
    """Traces a pass's helper function into ops that read `inputs` and have the given origin."""
    with jax.enable_x64(jax.enable_x64.value or has_64_bits(inputs)):
        program = _read(fn, inputs)
    return program.replace(ops=tuple(op.replace(origin=origin) for op in program.ops))


def trace_on_axes(
    fn: Callable[..., Sequence[Any]], inputs: Sequence[Value], axes: Sequence[tuple[str, int]]
) -> Program:
    """Traces per-device code, whose collectives may use the `(name, size)` pairs in `axes`."""
    found = []
    with compat.no_ambient_mesh():
        jax.make_jaxpr(lambda: found.append(_read(fn, inputs)), axis_env=axes)()
    return found[0]
