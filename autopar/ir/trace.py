"""Turns a function into a `Program`, inlining every call that it makes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import AbstractMesh, NamedSharding, use_abstract_mesh

from autopar.errors import UnsupportedError
from autopar.ir import compat, control_flow, effects, primitives, refs
from autopar.ir.annotation import annotate_p
from autopar.ir.effects import Effect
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
# Constants with more elements become inputs. Otherwise every job that reads one would embed its own
# copy.
_LARGEST_EMBEDDED = 1 << 14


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
    """The sharding in the type of each input and output, and every axis that a type names."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    axes: set[str]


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
    reader = _Reader(ScopeNamer(), captured={})
    jaxpr = _jaxpr_of(fn, inputs, mesh, types)
    operands = [
        reader.holding(x) if refs.is_ref(aval) else x
        for x, aval in zip(inputs, jaxpr.in_avals, strict=True)
    ]
    program = reader.read(jaxpr, operands, Origin())
    if not reader.contents.keys().isdisjoint(program.outputs):
        raise UnsupportedError("The function returns a ref. Return its contents, as ref[...].")
    captured = list((reader.captured or {}).values())
    every = (*inputs, *(value for value, _ in captured))
    finals = {i: reader.contents[ref] for i, x in enumerate(every) if (ref := reader.refs.get(x))}
    written = {i: final for i, final in finals.items() if final is not every[i]}
    # Bypass offloads of results: the last pass adds them back once the layouts are known.
    offloads = {op.outputs[0]: op.inputs[0] for op in program.ops if op.name == primitives.OFFLOAD}
    outputs = (*program.outputs, *written.values(), *reader.effect_values)
    program = program.replace(inputs=every, outputs=tuple(offloads.get(v, v) for v in outputs))
    hosted = frozenset(j for j, aval in enumerate(jaxpr.out_avals) if is_on_host(aval))
    shardings = _typed_shardings(jaxpr, reader.typed_axes)
    is_plain = not (reader.refs or reader.effects or shardings)
    verbatim = program.replace(ops=tuple(reader.verbatim)) if is_plain else program
    arrays = tuple(array for _, array in captured)
    return Traced(program, verbatim, arrays, hosted, (*written,), (*reader.effects,), shardings)


def _typed_shardings(jaxpr: Any, axes: set[str]) -> TypedShardings | None:
    def explicit(aval: Any) -> Any:
        sharding = getattr(aval, "sharding", None)
        return sharding if sharding and sharding.mesh.explicit_axes else None

    inputs, outputs = ([*map(explicit, avals)] for avals in (jaxpr.in_avals, jaxpr.out_avals))
    found = [sharding for sharding in (*inputs, *outputs) if sharding]
    named = axes.union(*(Constraint.of_spec(x.spec, len(x.spec)).axes for x in found))
    return TypedShardings(inputs, outputs, named) if found else None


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
    with compat.no_ambient_mesh():
        jax.make_jaxpr(lambda: found.append(_read(fn, inputs)), axis_env=axes)()
    return found[0]


def _jaxpr_of(
    fn: Callable[..., Any],
    inputs: Sequence[Value],
    mesh: AbstractMesh | None = None,
    types: Sequence[Any] | None = None,
) -> Any:
    types = types or [value.struct() for value in inputs]
    with compat.no_ambient_mesh(), use_abstract_mesh(mesh) if mesh else contextlib.nullcontext():
        return jax.make_jaxpr(fn)(*types)


def is_on_host(aval: Any) -> bool:
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


class _Reader:
    """Reads a jaxpr into a flat list of ops, inlining its calls.

    `captured` collects the closed-over arrays that become inputs. With `None`, all are constants.
    `refs` has the ref of each value that one started with, and `typed_axes` the axes that explicit
    shardings name. See `control_flow.Scope` for the rest.
    """

    def __init__(self, namer: ScopeNamer, captured: dict[int, tuple[Value, Any]] | None = None):
        self.namer = namer
        self.ops: list[Op] = []
        self.verbatim: list[Op] = []
        self.captured = captured
        self.refs: dict[Value, Value] = {}
        self.contents: dict[Value, Value] = {}
        self.effects: list[Effect] = []
        self.effect_values: list[Value] = []
        self.typed_axes: set[str] = set()

    def holding(self, value: Value) -> Value:
        """A new ref, which is a value that no op reads or makes."""
        self.refs[value] = ref = value.like()
        self.contents[ref] = value
        return ref

    def within(self) -> "_Reader":
        """The reader for a body."""
        inner = _Reader(self.namer)
        inner.typed_axes, inner.refs = self.typed_axes, self.refs
        return inner

    def inline(self, body: Any, inputs: Sequence[Value], op: Op) -> list[Value]:
        """Reads a part of one of `op`'s bodies, given as a jaxpr or as a function of `inputs`."""
        if callable(body):
            with own_settings(has_64_bits(op.inputs) or has_64_bits(self.effect_values)):
                body = _jaxpr_of(body, inputs)
        return self._inline(body, inputs, dataclasses.replace(op.origin, checkpoint=None))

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
        if isinstance(array, jax.Ref) and self.captured is not None:
            value = self.captured.setdefault(id(array), (value, array))[0]
            return self.refs.get(value) or self.holding(value)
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
        if name == "reshard":
            return self._typed(eqn, inputs, origin)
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
        if (results := self._stateful(eqn, inputs, origin)) is not None:
            return results
        read_control_flow = control_flow.READERS.get(name)
        if compat.has_side_effects(eqn) and not read_control_flow:
            raise UnsupportedError(
                f"{origin.source}: {name} cannot run under ap.parallelize, where every device "
                "would repeat it. Return the values from the step, and use them outside it."
            )
        outputs = tuple(value_of(var.aval) for var in eqn.outvars)
        op = Op(name, inputs, outputs, params, eqn.primitive, origin=origin)
        if eqn.primitive is annotate_p or name == "sharding_constraint":
            op = _read_annotation(op)
        elif name == primitives.CUSTOM_CALL:
            op = op.replace(params={"box": params["box"]})
        elif leaked := [key for key in ("sharding", "out_sharding") if params.get(key)]:
            # Clear the shardings in the params, which refer to the mesh used for tracing.
            op = op.replace(params={**params, **dict.fromkeys(leaked)})
        self.ops.append(read_control_flow(op, self) if read_control_flow else op)
        return self._typed(eqn, outputs, origin) if params.get("out_sharding") else outputs

    def _typed(self, eqn: JaxprEqn, results: Sequence[Value], origin: Origin) -> Sequence[Value]:
        """Notes the layout that a `reshard` or an `out_sharding` asks for, as a param "typed".

        The first pass makes an annotation of it. Those of the backward pass follow by propagation,
        and one between the matmuls of attention would keep it from its kernel.
        """
        aval: Any = eqn.outvars[0].aval
        asked = Constraint.of_spec(aval.sharding.spec, results[0].ndim)
        self.typed_axes |= asked.axes
        is_batched = eqn.primitive.name == "dot_general" and eqn.params["dimension_numbers"][1][0]
        if not asked.axes or origin.role is Role.BACKWARD or is_batched or len(results) > 1:
            return results
        outputs = (results[0].like(),)
        self.ops.append(
            Op(primitives.IDENTITY, (*results,), outputs, {"typed": asked}, origin=origin)
        )
        return outputs

    def _stateful(
        self, eqn: JaxprEqn, inputs: tuple[Value, ...], origin: Origin
    ) -> Sequence[Value] | None:
        """Reads an equation that has to do with a ref or an effect. `None` for any other."""
        name, params = eqn.primitive.name, eqn.params
        if name == "new_ref":
            return [self.holding(inputs[0])]
        if name == "empty_ref":
            like = value_of(eqn.outvars[0].aval)
            zeros = self._fresh(lambda: [jnp.zeros(like.shape, like.dtype)], (), origin)
            return [self.holding(zeros[0])]
        if name in refs.ACCESSES:
            operands = (self.contents[inputs[0]], *inputs[1:])
            access = refs.access(name, params["tree"], origin.source)
            self.contents[inputs[0]], *results = self._fresh(access, operands, origin)
            return results
        if name in ("freeze", "free_ref"):
            return [self.contents[inputs[0]]] * len(eqn.outvars)
        if name == "accum_grad_in_ref":
            return inputs
        if effects.is_host_call(eqn):
            self.effects.append(effects.HostCall(eqn.primitive, params, len(inputs)))
            self.effect_values += inputs
            return []
        if name == "cond" and (call := effects.failing_call(eqn)):
            return self._checked(eqn, call, inputs, origin)
        return None

    def _checked(
        self, cond: JaxprEqn, call: Any, inputs: Sequence[Value], origin: Origin
    ) -> Sequence[Value]:
        """Reads an `eqx.error_if`. Its values pass at once, and wait for no other example."""
        (taken, *operands), (passing, failing), (atom,) = (
            inputs,
            cond.params["branches"],
            call.invars,
        )
        if isinstance(atom, Literal):
            number: Value = constant_of(atom.aval, np.int32(atom.val))
        else:
            number = operands[compat.open_jaxpr(failing)[0].invars.index(atom)]
        check = effects.FailedCheck(call.params["callback"], origin.source)
        self.effects.append(effects.InBranch([[], [check]]))
        self.effect_values += [taken, number]
        return self._inline(passing, operands, origin)

    def _fresh(
        self, fn: Callable[..., Any], inputs: Sequence[Value], origin: Origin
    ) -> list[Value]:
        """Appends the ops of a function of our own."""
        with own_settings(has_64_bits(inputs)):
            return self._inline(_jaxpr_of(fn, inputs), inputs, origin)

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


def _read_annotation(op: Op) -> Op:
    """Converts a sharding constraint to `ANNOTATE`, or to `IDENTITY` if it has no named axes."""
    if op.primitive is annotate_p:
        return op.replace(name=primitives.ANNOTATE, primitive=None)
    sharding = op.params["sharding"]
    if not isinstance(sharding, NamedSharding):
        return op.replace(name=primitives.IDENTITY, params={}, primitive=None)
    constraint = Constraint.of_spec(sharding.spec, op.inputs[0].ndim)
    return op.replace(name=primitives.ANNOTATE, params={"constraint": constraint}, primitive=None)
