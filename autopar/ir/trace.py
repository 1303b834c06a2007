"""Turns a function into a `Program`, inlining every call that it makes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, NamedSharding, use_abstract_mesh

from autopar.errors import UnsupportedError
from autopar.ir import compat, control_flow, primitives
from autopar.ir.annotation import annotate_p
from autopar.ir.origin import Origin, Role
from autopar.ir.program import Constant, Op, Program, Value, is_key
from autopar.ir.reader import constant_of, read_jaxpr, value_of
from autopar.ir.settings import has_64_bits, own_settings
from autopar.ir.struct_names import RECOMPUTATION, ScopeNamer
from autopar.layout.constraint import Constraint

# The call primitives to inline, and the param that holds each one's jaxpr. The step is already
# differentiated, so custom derivative rules can be dropped.
_CALLS = {
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "composite": "jaxpr",
    "custom_partitioning": "call",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
_IDENTITIES = {"device_put", "name", "stop_gradient"}
_CONSTRAINTS = {"reshard": "dst_sharding", "sharding_constraint": "sharding"}
_REFUSED = {"pure_callback"}
# Constants with more elements become inputs. Otherwise every job that reads one would embed its own
# copy.
_LARGEST_EMBEDDED = 1 << 14


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced function.

    Attributes:
        program: The function's ops. Its last inputs are the `captured` arrays.
        verbatim: The same computation as JAX's own unmodified equations, to check results against.
        captured: The large arrays and the PRNG keys that the function closed over.
        on_host: The outputs that `jax.jit` would leave in host memory.
    """

    program: Program
    verbatim: Program
    captured: tuple[Any, ...]
    on_host: frozenset[int] = frozenset()


def trace(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[Value],
    mesh: AbstractMesh | None = None,
    on_host: Collection[int] = (),
) -> Traced:
    """Traces `fn`, which takes and returns flat lists of arrays, at the types of `inputs`.

    `mesh` defines the axis names that its sharding constraints may use. `on_host` has the positions
    of the inputs that are in host memory.
    """
    _require_roles()
    reader = _Reader(ScopeNamer(), captured={})
    jaxpr = _jaxpr_of(fn, inputs, mesh, on_host)
    program = reader.read(jaxpr, inputs, Origin())
    # Bypass offloads of results: the last pass adds them back once the layouts are known.
    offloads = {op.outputs[0]: op.inputs[0] for op in program.ops if op.name == primitives.OFFLOAD}
    program = program.replace(outputs=tuple(offloads.get(v, v) for v in program.outputs))
    hosted = frozenset(j for j, aval in enumerate(jaxpr.out_avals) if is_on_host(aval))
    captured = list((reader.captured or {}).values())
    program = program.replace(inputs=(*inputs, *(value for value, _ in captured)))
    verbatim = program.replace(ops=tuple(reader.verbatim))
    return Traced(program, verbatim, tuple(array for _, array in captured), hosted)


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
    return _Reader(ScopeNamer()).read(_jaxpr_of(fn, inputs), inputs, Origin())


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
    # Read inside the `axis_env`: reading a `while` retraces it, which needs the axes too.
    with compat.no_ambient_mesh():
        jax.make_jaxpr(lambda: found.append(_read(fn, inputs)), axis_env=axes)()
    return found[0]


def _jaxpr_of(
    fn: Callable[..., Any],
    inputs: Sequence[Value],
    mesh: AbstractMesh | None = None,
    on_host: Collection[int] = (),
) -> Any:
    types: list[Any] = [value.struct() for value in inputs]
    for i in on_host:
        types[i] = jax.typeof(types[i]).update(memory_space=jax.memory.Space.Host)
    with compat.no_ambient_mesh(), use_abstract_mesh(mesh) if mesh else contextlib.nullcontext():
        return jax.make_jaxpr(fn)(*types)


def is_on_host(aval: Any) -> bool:
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


class _Reader:
    """Reads a jaxpr into a flat list of ops, inlining its calls.

    `captured` collects the closed-over arrays that become inputs. With `None`, all are constants.
    """

    def __init__(self, namer: ScopeNamer, captured: dict[int, tuple[Value, Any]] | None = None):
        self.namer = namer
        self.ops: list[Op] = []
        self.verbatim: list[Op] = []
        self.captured = captured

    def read(self, jaxpr: Any, inputs: Sequence[Value], caller: Origin) -> Program:
        outputs = self._inline(jaxpr, inputs, caller)
        return Program(tuple(inputs), tuple(self.ops), tuple(outputs))

    def _inline(self, jaxpr: Any, inputs: Sequence[Value], caller: Origin) -> list[Value]:
        def equation(eqn: JaxprEqn, operands: tuple[Value, ...]) -> Sequence[Value]:
            origin, name, start = self._origin(eqn, caller), eqn.primitive.name, len(self.verbatim)
            results = tuple(self._equation(eqn, operands, origin))
            # In `verbatim`, the equation replaces the ops that it was inlined to. A `jit` outside
            # differentiation stays inlined, or one around the whole step would hide the gradients.
            if name not in _IDENTITIES and (name != "jit" or origin.role is not Role.OTHER):
                op = Op(name, operands, results, eqn.params, eqn.primitive, origin=origin)
                self.verbatim[start:] = [op]
            return results

        return read_jaxpr(jaxpr, inputs, equation, self._closed_over)

    def _closed_over(self, array: Any) -> Value:
        """The value for a closed-over array: an input if it is large or a key, else a constant."""
        if isinstance(array, jax.core.Tracer):
            raise UnsupportedError(
                "The function closes over a value that jax.jit, jax.grad or jax.vmap is tracing. "
                "Put ap.parallelize outermost, with those transformations inside it."
            )
        value = value_of(jax.typeof(array))
        if self.captured is not None and (is_key(value.dtype) or value.size > _LARGEST_EMBEDDED):
            return self.captured.setdefault(id(array), (value, array))[0]
        # Copy the constant to NumPy, so that it is not committed to any device.
        needs_copy = isinstance(array, jax.Array) and not is_key(value.dtype)
        return constant_of(value, np.asarray(array) if needs_copy else array)

    def _equation(
        self, eqn: JaxprEqn, inputs: tuple[Value, ...], origin: Origin
    ) -> Sequence[Value]:
        """Appends the ops for one equation, and returns its results."""
        name, params = eqn.primitive.name, eqn.params
        if name == "device_put":
            moves = zip(inputs, eqn.invars, eqn.outvars, strict=True)
            return [
                self._offload(value, origin) if is_on_host(y.aval) > is_on_host(x.aval) else value
                for value, x, y in moves
            ]
        if name in _IDENTITIES:
            return inputs
        if name == "remat2" and params["differentiated"] and np.any(params["prevent_cse"]):
            origin = dataclasses.replace(origin, checkpoint=origin.checkpoint or object())
        if name == "jit":
            origin = dataclasses.replace(origin, call=object())
        if name in _CALLS:
            return self._inline(params[_CALLS[name]], inputs, origin)
        if name == "custom_linear_solve":  # Its operands are four sets of constants, then b.
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            operands = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
            return self._inline(params["jaxprs"].solve, operands, origin)
        if expansion := compat.expansion(eqn):
            return self._inline(_jaxpr_of(expansion, inputs), inputs, origin)
        read_control_flow = control_flow.READERS.get(name)
        if name in _REFUSED or (compat.has_side_effects(eqn) and not read_control_flow):
            raise UnsupportedError(
                f"{origin.source}: {name} cannot run under ap.parallelize, where every device "
                "would repeat it. Return the values from the step, and use them outside it."
            )
        outputs = tuple(value_of(var.aval) for var in eqn.outvars)
        op = Op(name, inputs, outputs, params, eqn.primitive, origin=origin)
        if eqn.primitive is annotate_p or name in _CONSTRAINTS:
            op = _read_annotation(op)
        elif name == primitives.CUSTOM_CALL:
            op = op.replace(params={"box": params["box"]})
        elif leaked := [key for key in ("sharding", "out_sharding") if params.get(key)]:
            # Clear the shardings in the params, which refer to the mesh used for tracing.
            op = op.replace(params={**params, **dict.fromkeys(leaked)})
        self.ops.append(read_control_flow(op, self._region) if read_control_flow else op)
        return outputs

    def _offload(self, value: Value, origin: Origin) -> Value:
        """Records a move to the host. Moves back are dropped: the last pass adds the fetches."""
        if isinstance(value, Constant):
            return value
        op = Op(primitives.OFFLOAD, (value,), (value.like(),), origin=origin)
        self.ops.append(op)
        self.verbatim.append(op)
        return op.outputs[0]

    def _origin(self, eqn: JaxprEqn, caller: Origin) -> Origin:
        """Extends the caller's origin with the equation's name stack and traceback."""
        role, struct_name, is_recomputed = caller.role, caller.struct_name, caller.is_recomputed
        for entry, is_transform in compat.name_stack(eqn):
            if is_transform:
                role = role.within(entry.name)
            else:
                is_backward = role is Role.BACKWARD
                is_recomputed = is_recomputed or (is_backward and entry.name == RECOMPUTATION)
                struct_name = self.namer.enter(struct_name, entry, caller.call, is_backward)
        tracebacks = (eqn.source_info.traceback, *caller.tracebacks)
        return Origin(
            role, struct_name, tracebacks, caller.checkpoint, eqn.ctx, caller.call, is_recomputed
        )

    def _region(self, body: Any, op: Op) -> Program:
        """Reads one body of `op`, given as a jaxpr or as a function of the op's operands."""
        with own_settings(has_64_bits(op.inputs)):
            jaxpr = _jaxpr_of(body, op.inputs) if callable(body) else body
        inputs = [value_of(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]
        caller = dataclasses.replace(op.origin, checkpoint=None)
        return _Reader(self.namer).read(jaxpr, inputs, caller)


def _read_annotation(op: Op) -> Op:
    """Converts a sharding constraint to `ANNOTATE`, or to `IDENTITY` if it has no named axes."""
    if op.primitive is annotate_p:
        return op.replace(name=primitives.ANNOTATE, primitive=None)
    sharding = op.params[_CONSTRAINTS[op.name]]
    if not isinstance(sharding, NamedSharding):
        return op.replace(name=primitives.IDENTITY, params={}, primitive=None)
    constraint = Constraint.of_spec(sharding.spec, op.inputs[0].ndim)
    return op.replace(name=primitives.ANNOTATE, params={"constraint": constraint}, primitive=None)
