"""A step at one set of argument types: planned, and when first needed, compiled."""

import collections
import functools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from autopar.compiler.driver import Lowered, lower_step
from autopar.errors import StrategyError, warn
from autopar.ir.fingerprint import fingerprint
from autopar.ir.printing import type_text
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import is_distributed, require_devices
from autopar.options.strategy import memory_limit
from autopar.report.plan import Plan
from autopar.report.warnings import find_waste
from autopar.runtime.arrays import Placer, moved
from autopar.runtime.debugging import require_numbers
from autopar.runtime.executable import ExecutableBuilder
from autopar.runtime.processes import require_agreement
from autopar.runtime.runner import Runner
from autopar.runtime.shards import unshared, with_weak_type
from autopar.runtime.single_program import SingleProgramExecutor
from autopar.schedules.modes import AUTO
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
        with self.execution.settings():
            if self.single:
                return SingleProgramExecutor(self.single)
            return Runner(ExecutableBuilder(self.execution, {}).with_jobs(), {})

    def warn_once(self) -> None:
        """At the first call, says what is wasteful or surprising, at the user's line."""
        if not self._has_warned:
            self._has_warned = True
            for text in find_waste(self.execution, self.request.mesh):
                warn(text)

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

    def run(self, given: Sequence[Any]) -> tuple[list[jax.Array], list[Any]]:
        """The outputs, and the arguments with those that the result hands back placed."""
        executor, leaves = self.executor, list(given)
        # An array that is passed twice, or closed over too, must outlive the donation.
        uses = collections.Counter(map(id, (*given, *self.closure)))
        shared = {i for i in self._donated if uses[id(given[i])] > 1}
        for i in shared:
            leaves[i] = unshared(leaves[i])
        spent = {i for i in self._donated if i not in shared and isinstance(given[i], jax.Array)}
        for i in (*self._handed_back, *self._donated):
            leaves[i] = self.inputs[i].place(leaves[i])
            if i in spent and leaves[i] is not given[i]:  # Or the state would be held twice.
                given[i].delete()
        arguments = self.split(leaves)
        with self.execution.settings():
            outputs = self._joined(executor(arguments))
        for i in spent:
            if not given[i].is_deleted():
                given[i].delete()
        require_numbers(outputs, self.result.paths)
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
        return parts + self.closure_parts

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
        """Copies, since the user may donate the originals elsewhere."""
        placers = self.inputs[self._count :]
        return [p.split(unshared(array)) for p, array in zip(placers, self.closure, strict=True)]


def check_memory(plan: Plan) -> None:
    if (limit := memory_limit(plan.strategy)) and plan.peak_bytes > limit:
        other = "" if plan.strategy.pipeline.schedule_mode == AUTO else 'schedule_mode="Auto", '
        raise StrategyError(
            f"The plan needs {plan.peak_bytes:,} bytes on a device, but memory_limit is "
            f"{limit:,.0f}. Try {other}Strategy.recompute, {plan._more_micro_batches}or "
            "more devices along pp, fsdp or tp. With no mesh, the planner tries these itself."
        )
