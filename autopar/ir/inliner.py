"""`Inliner`: turns each equation of a jaxpr into ops, inlining calls, with refs and effects."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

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
CALLS = {
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "composite": "jaxpr",
    "custom_partitioning": "call",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
}
_IDENTITIES = {"device_put", "name", "stop_gradient"}
# Constants with more elements become inputs. Otherwise every job that reads one would embed its own
# copy.
_LARGEST_EMBEDDED = 1 << 14


def jaxpr_of(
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


class Inliner:
    """Reads a jaxpr into a flat list of ops, inlining its calls.

    `captured` collects the closed-over arrays that become inputs. With `None`, all are constants.
    `seen_refs` has the refs at any depth. See `control_flow.Reading` for the rest.
    """

    def __init__(self, namer: ScopeNamer, captured: dict[int, tuple[Value, Any]] | None = None):
        self.namer = namer
        self.ops: list[Op] = []
        self.verbatim: list[Op] = []
        self.captured = captured
        self.outer_refs: dict[Value, Value] = {}
        self.seen_refs: list[Value] = []
        self.contents: dict[Value, Value] = {}
        self.effects: list[Effect] = []
        self.effect_values: list[Value] = []

    def holding(self, value: Value) -> Value:
        """A new ref, which is a value that no op reads or makes."""
        self.contents[ref := value.like()] = value
        self.seen_refs.append(ref)
        return ref

    def outer_ref(self, contents: Value) -> Value:
        """The ref from outside the function whose first contents are this input."""
        if contents not in self.outer_refs:
            self.outer_refs[contents] = self.holding(contents)
        return self.outer_refs[contents]

    def within(self) -> "Inliner":
        """The reader for a body."""
        inner = Inliner(self.namer)
        inner.seen_refs = self.seen_refs
        return inner

    def inline(self, body: Any, inputs: Sequence[Value], op: Op) -> list[Value]:
        """Reads a part of one of `op`'s bodies, given as a jaxpr or as a function of `inputs`."""
        if callable(body):
            with own_settings(has_64_bits(op.inputs) or has_64_bits(self.effect_values)):
                body = jaxpr_of(body, inputs)
        return self._inline(body, inputs, dataclasses.replace(op.origin, checkpoint=None))

    def read(self, jaxpr: Any, inputs: Sequence[Value], caller: Origin) -> Program:
        outputs = self._inline(jaxpr, inputs, caller)
        return Program(tuple(inputs), tuple(self.ops), tuple(outputs))

    def _inline(self, jaxpr: Any, inputs: Sequence[Value], caller: Origin) -> list[Value]:
        barriers, passed = compat.checkpoint_barriers(jaxpr, RECOMPUTATION), list[object]()

        def equation(eqn: JaxprEqn, operands: tuple[Value, ...]) -> Sequence[Value]:
            if id(eqn) in barriers:  # `evaluate` puts one before the ops of `Origin.checkpoint`.
                passed.append(object())
                return operands
            origin, name, start = self._origin(eqn, caller), eqn.primitive.name, len(self.verbatim)
            if passed and origin.is_recomputed:
                origin = dataclasses.replace(origin, checkpoint=origin.checkpoint or passed[-1])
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
            return self.outer_ref(self.captured.setdefault(id(array), (value, array))[0])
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
        if compat.primitive_name(eqn) == "remat2":
            return self._inline(compat.checkpoint_params(params)["jaxpr"], inputs, origin)
        if name == "jit":
            origin = dataclasses.replace(origin, call=object())
        if name in CALLS:
            return self._inline(params[CALLS[name]], inputs, origin)
        if name == "custom_linear_solve":  # Its operands are four sets of constants, then b.
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            operands = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
            return self._inline(params["jaxprs"].solve, operands, origin)
        if expansion := compat.expansion(eqn):
            return self._inline(jaxpr_of(expansion, inputs), inputs, origin)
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
        taken, *operands = inputs
        (passing, failing), (atom,) = cond.params["branches"], call.invars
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
            return self._inline(jaxpr_of(fn, inputs), inputs, origin)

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
