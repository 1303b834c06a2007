"""A step at one set of argument types: planned, and when first needed, compiled."""

import collections
import copy
import dataclasses
import functools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from autopar.compiler.driver import Lowered, lower_step
from autopar.errors import ArgumentError, StrategyError, warn
from autopar.ir import effects
from autopar.ir.fingerprint import fingerprint
from autopar.ir.printing import type_text
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import require_devices
from autopar.layout.topology import is_distributed
from autopar.options.strategy import memory_limit
from autopar.report.plan import Plan
from autopar.report.warnings import find_waste
from autopar.runtime.arrays import Placer, moved
from autopar.runtime.cluster import check_cluster
from autopar.runtime.debugging import require_numbers
from autopar.runtime.effects import Effects, write_refs
from autopar.runtime.exchange import as_terms, exchange, summed, without_terms
from autopar.runtime.executable import ExecutableBuilder
from autopar.runtime.processes import require_agreement
from autopar.runtime.runner import Runner
from autopar.runtime.shards import unshared, with_weak_type
from autopar.runtime.single_program import SingleProgramExecutor
from autopar.schedules.modes import AUTO
from autopar.tracing.call import Call, contents_of
from autopar.tracing.request import Request
from autopar.tracing.step import TracedStep


class CompiledStep:
    """Runs a traced step on the mesh, from flat arrays to flat arrays."""

    def __init__(self, request: Request, step: TracedStep, first_try: Lowered | None = None):
        self.lowered = lowered = lower_step(request, step, first_try)
        self.request, self.execution, self.single = request, lowered.execution, lowered.single
        self.result, self.closure = lowered.step.result, lowered.step.traced.captured
        self.plan = Plan(lowered)
        leaves, ops = lowered.step.boundary.leaves, self.execution.program.ops
        is_pipeline = len(self.execution.stages) > 1
        self._is_evaluation = is_pipeline and not any(op.site.has_backward for op in ops)
        self._count = len(leaves) - len(self.closure)
        self._weights = [i for i in range(self._count) if not leaves[i].holds_examples]
        self._donated = [i for i, leaf in enumerate(leaves) if leaf.donated]
        self._handed_back = [i for i in self.result.unchanged if i is not None]
        self._to_fetch = [i for i, leaf in enumerate(leaves) if leaf.is_on_host and self.single]
        self._traced, self._is_agreed = lowered.step.traced.program, False
        self._has_warned = False

    @functools.cached_property
    def executor(self) -> Runner | SingleProgramExecutor:
        self._check_devices()
        options = self.request.jit.compiler_options
        with self.execution.settings():
            if self.single:
                return SingleProgramExecutor(self.single, options)
            return Runner(ExecutableBuilder(self.execution, {}).with_jobs(), {}, options)

    def with_options(self, compiler_options: Mapping[str, Any]) -> "CompiledStep":
        """The same plan, to be compiled with these options too."""
        other, jit = copy.copy(self), self.request.jit
        jit = dataclasses.replace(
            jit, compiler_options={**(jit.compiler_options or {}), **compiler_options}
        )
        other.request = dataclasses.replace(self.request, jit=jit)
        vars(other).pop("executor", None)
        return other

    def warn_once(self) -> None:
        """At the first call, says what is wasteful or surprising, at the user's line."""
        if not self._has_warned:
            self._has_warned = True
            for text in find_waste(self.execution, self.request.mesh):
                warn(text)
            if self.result.changed:
                warn(
                    f"The step returns {self.result.changed}, and also changes it in place, as "
                    "nnx.jit does. Under jax.jit the object passed in would stay as it was: for "
                    "that, give mutate=False. Give mutate=True to silence this."
                )

    def warn_of_host_memory(self, subject: str) -> None:
        """For a single program whose plan, with its warning, the user does not see."""
        if self.lowered.holds_host_values:
            warnings.warn(
                f"{subject} is a single program, which holds on the devices what the function "
                "keeps in the host's memory. Only a plain call of the step saves that memory.",
                stacklevel=2,
            )

    def _check_devices(self) -> None:
        require_devices(self.request.mesh)
        if not self._is_agreed:
            check_cluster()
        if is_distributed() and not self._is_agreed:
            execution, request = self.execution, self.request
            leaves = zip(execution.boundary.leaves, self._traced.inputs, strict=True)
            types = ", ".join(f"{leaf.path}: {type_text(value)}" for leaf, value in leaves)
            require_agreement(
                {
                    "mesh": repr(request.mesh),
                    "strategy": repr(request.strategy),
                    "list of arguments": types,
                    "program": f"{fingerprint(execution.program, True)} {execution.meshes}",
                }
            )
            self._is_agreed = True

    @property
    def layouts(self) -> list[list[TensorDistAttr]]:
        """The layout of each argument on each stage that holds it."""
        attrs = self.execution.program.attrs
        return [[attrs[value] for value in parts] for parts in self.execution.arguments]

    def other_placement(self, leaves: Sequence[Any]) -> Hashable:
        """Where the weights lie, if a plan that follows them would move less than this one."""
        if not self._is_evaluation:
            return None
        found = {i: getattr(leaves[i], "sharding", None) for i in self._weights}
        placed = {i: given for i, given in found.items() if isinstance(given, NamedSharding)}
        moves = any(self.inputs[i].would_move(leaves[i]) for i in placed)
        return tuple(placed.items()) if moves else None

    def place(self, leaves: Sequence[Any]) -> list[Any]:
        self._check_devices()
        return [placer.place(leaf) for placer, leaf in zip(self.inputs, leaves, strict=False)]

    def __call__(self, call: Call) -> list[Any]:
        """Runs the step with its effects, and gives the arrays of its result."""
        traced, given = self.lowered.step.traced, call.leaves
        if not {*map(id, call.refs.values())}.isdisjoint(map(id, self.closure)):
            raise ArgumentError("A ref is passed to a step that also closes over it. Do just one.")
        outputs, placed = self.run(given)
        end = len(outputs) - effects.size_of(traced.effects)
        every = [*call.with_refs(given), *self.closure] if traced.written else ()
        write_refs([every[i] for i in traced.written], outputs[end - len(traced.written) : end])
        leaves = self.result.leaves(outputs, call.with_refs(placed) if call.refs else placed)
        if self.plan._destinations:
            self._deliver(leaves, given)
        if traced.effects:
            self._effects(outputs[end:])
        return leaves

    def _deliver(self, leaves: list[Any], given: Sequence[Any]) -> None:
        """Moves the result's arrays to their destinations."""
        wanted, unchanged = self.plan._destinations, self.result.unchanged
        targets = [without_terms(destination.target) for destination in wanted]
        arrays = [leaves[destination.position] for destination in wanted]
        uses = collections.Counter(value for parts in self.execution.results for value in parts)
        spent = set[int]()
        for n, destination in enumerate(wanted):
            old = unchanged[destination.position]
            if old is not None and getattr(given[old], "sharding", None) == targets[n]:
                arrays[n] = given[old]
            elif old is None and destination.comes_back and uses[destination.value] == 1:
                spent.add(n)
        for destination, array in zip(wanted, exchange(arrays, targets, spent), strict=True):
            leaves[destination.position] = as_terms(array, destination.target)

    @functools.cached_property
    def _effects(self) -> Effects:
        return Effects(self.lowered.step.traced.effects)

    def run(self, given: Sequence[Any]) -> tuple[list[jax.Array], list[Any]]:
        """The outputs, and the arguments with those that the result hands back placed."""
        executor, leaves = self.executor, list(given)
        if self.lowered.step.traced.shardings:
            leaves = [*map(summed, leaves)]
        # An array that is passed twice, or closed over too, must outlive the donation.
        uses = collections.Counter(map(id, (*given, *self.closure)))
        shared = {i for i in self._donated if uses[id(given[i])] > 1}
        for i in shared:
            leaves[i] = unshared(leaves[i])
        spent = {i for i in self._donated if i not in shared and isinstance(given[i], jax.Array)}
        # State that lies across devices already, as after `results="mesh"`, moves between them.
        inputs = self.inputs
        ready = [placer.is_ready(leaf) for placer, leaf in zip(inputs, leaves, strict=False)]
        moving = [i for i in self._weights if not ready[i] and inputs[i].can_exchange(leaves[i])]
        arrays, targets = [leaves[i] for i in moving], [self.inputs[i].whole for i in moving]
        used_up = {n for n, i in enumerate(moving) if i in spent}
        for i, array in zip(moving, exchange(arrays, targets, used_up), strict=True):
            leaves[i] = array
        for i in (*self._handed_back, *self._donated):
            leaves[i] = leaves[i] if ready[i] else inputs[i].place(leaves[i])
            if i in spent and leaves[i] is not given[i] and not given[i].is_deleted():
                given[i].delete()  # Or the state would be held twice.
        arguments = self.split(leaves)
        with self.execution.settings():
            outputs = self._joined(executor(arguments))
        for i in spent:
            if not given[i].is_deleted():
                given[i].delete()
        shown = len(outputs) - effects.size_of(self.lowered.step.traced.effects)
        require_numbers(outputs[:shown], self.result.paths)
        return outputs, leaves

    def _joined(self, results: list[list[jax.Array]]) -> list[jax.Array]:
        if self.single:
            for j in self.execution.boundary.on_host:
                results[j][:] = [moved(part, is_on_host=True) for part in results[j]]
        outputs = [p.join(parts) for p, parts in zip(self.outputs, results, strict=True)]
        for j, value in enumerate(self._traced.results):
            if value.weak_type:
                outputs[j] = with_weak_type(outputs[j])
        return outputs

    def split(self, leaves: Sequence[Any]) -> list[Sequence[jax.Array]]:
        """The parts of each argument, then of each array that the step closes over."""
        parts = [placer.split(leaf) for placer, leaf in zip(self.inputs, leaves, strict=False)]
        for i in self._to_fetch:
            parts[i] = [moved(part, is_on_host=False) for part in parts[i]]
        captured = zip(self.inputs[self._count :], self.closure, self.closure_parts, strict=True)
        return parts + [
            p.split(contents_of(x)) if isinstance(x, jax.Ref) else own for p, x, own in captured
        ]

    @functools.cached_property
    def inputs(self) -> list[Placer]:
        pairs = zip(self.layouts, self.execution.boundary.leaves, strict=True)
        return [Placer(attrs, leaf.is_on_host) for attrs, leaf in pairs]

    @functools.cached_property
    def outputs(self) -> list[Placer]:
        attrs, on_host = self.execution.program.attrs, self.execution.boundary.on_host
        return [
            Placer([attrs[value] for value in parts], j in on_host)
            for j, parts in enumerate(self.execution.results)
        ]

    @functools.cached_property
    def closure_parts(self) -> list[Sequence[jax.Array]]:
        """Copies, since the user may donate the originals elsewhere. A ref is read at each call."""
        placers = self.inputs[self._count :]
        pairs = zip(placers, self.closure, strict=True)
        return [() if isinstance(x, jax.Ref) else p.split(unshared(x)) for p, x in pairs]


def check_memory(plan: Plan) -> None:
    if (limit := memory_limit(plan.strategy)) and plan.peak_bytes > limit:
        other = "" if plan.strategy.pipeline.schedule_mode == AUTO else 'schedule_mode="Auto", '
        raise StrategyError(
            f"The plan needs {plan.peak_bytes:,} bytes on a device, but memory_limit is "
            f"{limit:,.0f}. Try {other}Strategy.recompute, Strategy.offload, "
            f"{plan._more_micro_batches}or more devices along pp, fsdp or tp. With no mesh, the "
            "planner tries these itself."
        )
