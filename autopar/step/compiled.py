"""A step at one set of argument types: planned, and when first needed, compiled."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from autopar.compiler.host_memory import has_offloads
from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.memory import peak_parts, temporaries_on
from autopar.compiler.passes import Staged, finished, staged
from autopar.compiler.remat.budget import budget_of, fitted
from autopar.compiler.remat.policy import RematPolicy
from autopar.compiler.single_program.program import SingleProgram
from autopar.errors import CouplingError, StrategyError
from autopar.ir.edit import prune
from autopar.ir.fingerprint import fingerprint
from autopar.ir.printing import type_text
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import is_distributed, require_devices
from autopar.options.strategy import hardware_for, level_of, memory_limit
from autopar.report.plan import Plan
from autopar.rewrites.build import ATTENTION, Rewrite, reporting
from autopar.runtime.arrays import Placer, moved
from autopar.runtime.debugging import require_numbers
from autopar.runtime.jobs_executor import JobsExecutor
from autopar.runtime.processes import require_agreement
from autopar.runtime.shards import unshared, with_weak_type
from autopar.runtime.single_program import SingleProgramExecutor
from autopar.schedules.modes import AUTO
from autopar.step.advice import more_micro_batches
from autopar.tracing.request import Request
from autopar.tracing.step import TracedStep
from autopar.tracing.trees import Structure


class _Attempt(NamedTuple):
    """The trace that runs, and its jobs. An average has the `whole` batch's trace, and a reason."""

    step: TracedStep
    whole: TracedStep | None
    coupling: str | None
    execution: Execution
    rewrites: Sequence[Rewrite]
    single: SingleProgram | None


class CompiledStep:
    """Runs a traced step on the mesh, from flat arrays to flat arrays."""

    def __init__(
        self,
        request: Request,
        step: TracedStep,
        arguments: Structure,
        cheap: "CompiledStep | None" = None,
    ) -> None:
        """`cheap` spares the level `"auto"` its first try: the same plan at the usual level."""
        self._attempt: _Attempt = cheap._attempt if cheap else _exact_or_averaged(request, step)
        if level_of(request.strategy.recompute) == "auto":
            self._attempt = _within_budget(request, self._attempt)
        step, whole, coupling, self.execution, rewrites, self.single = self._attempt
        self.result, self.request, self.closure = step.result, request, step.traced.captured
        leaves, ops = step.boundary.leaves, self.execution.program.ops
        self._is_evaluation = len(self.execution.stages) > 1
        self._is_evaluation &= not any(op.site.has_backward for op in ops)
        self._weights = [i for i, leaf in enumerate(leaves) if not leaf.holds_examples]
        self._count = count = len(leaves) - len(self.closure)
        self._donated = [i for i, leaf in enumerate(leaves) if leaf.donated]
        self._handed_back = [i for i in self.result.unchanged if i is not None]
        result, self._is_agreed = self.result, False
        self._inputs, self._outputs = step.traced.program.inputs, step.traced.program.outputs
        self._on_host = [i for i, leaf in enumerate(leaves) if leaf.is_on_host]
        self.plan = Plan(
            request.mesh,
            request.strategy,
            (*(r for r in result.rewrites if r.flag != ATTENTION), *rewrites),
            request.shardings,
            self.execution,
            coupling,
            self.single,
            lambda inputs: arguments.outline(inputs[:count]),
            lambda outputs, inputs: result.structure.outline(result.leaves(outputs, inputs))[0],
            has_offloads(prune(step.traced.program)) if self.single else False,
            functools.cache(functools.partial(more_micro_batches, request, whole or step)),
        )

    @functools.cached_property
    def executor(self) -> JobsExecutor | SingleProgramExecutor:
        self._check_devices()
        with self.execution.settings():
            return (
                SingleProgramExecutor(self.single) if self.single else JobsExecutor(self.execution)
            )

    def warn_of_host_memory(self, subject: str) -> None:
        """For a single program whose plan, with its warning, the user does not see."""
        if self.plan._holds_host_values:
            warnings.warn(
                f"{subject} is a single program, which holds on the devices what the function "
                "keeps in the host's memory. Only a plain call of the step saves that memory.",
                stacklevel=2,
            )

    def _check_devices(self) -> None:
        require_devices(self.request.mesh)
        if is_distributed() and not self._is_agreed:
            execution, request = self.execution, self.request
            leaves = zip(execution.boundary.leaves, self._inputs, strict=True)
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
        found = {i: getattr(leaves[i], "sharding", None) for i in self._weights if i < self._count}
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
        for i in (*self._donated, *self._handed_back):
            leaves[i] = self.inputs[i].place(leaves[i])
        arguments = self.split(leaves)
        with self.execution.settings():
            outputs = self._joined(executor(arguments))
        for i in self._donated:
            if i not in shared and isinstance(given[i], jax.Array) and not given[i].is_deleted():
                given[i].delete()
        require_numbers(outputs, self.result.paths)
        return outputs, leaves

    def _joined(self, results: list[list[jax.Array]]) -> list[jax.Array]:
        if self.single:
            for j in self.execution.boundary.on_host:
                results[j][:] = [moved(part, is_on_host=True) for part in results[j]]
        outputs = [p.join(parts) for p, parts in zip(self.outputs, results, strict=True)]
        for j, value in enumerate(self._outputs[: len(outputs)]):
            if value.weak_type:
                outputs[j] = with_weak_type(outputs[j])
        return outputs

    def split(self, leaves: Sequence[Any]) -> list[Sequence[jax.Array]]:
        """The parts of each argument, then of each array that the step closes over."""
        parts = [placer.split(leaf) for placer, leaf in zip(self.inputs, leaves, strict=False)]
        for i in self._on_host if self.single else ():
            parts[i] = [moved(part, is_on_host=False) for part in parts[i]]
        return parts + self.closure_parts

    @functools.cached_property
    def inputs(self) -> list[Placer]:
        return [
            Placer(attrs, leaf.is_on_host)
            for attrs, leaf in zip(self.layouts, self.execution.boundary.leaves, strict=True)
        ]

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


def _exact_or_averaged(request: Request, step: TracedStep) -> _Attempt:
    policy, whole, reason = RematPolicy(request.strategy.recompute), None, None
    try:
        half = staged(request, step, policy)
    except CouplingError as error:
        if request.strategy.pipeline.exact or step.retrace is None:
            raise
        reason = error.reason
    if reason is not None and step.retrace:
        whole, step = step, step.retrace()
        half = staged(request, step, policy, whole)
    # The way to trace again holds the call's arrays, which the plan must not keep alive.
    step, whole = (
        dataclasses.replace(step, retrace=None),
        whole and dataclasses.replace(whole, retrace=None),
    )
    return _Attempt(step, whole, reason, *_jobs(request, step, half, policy))


def _jobs(
    request: Request, step: TracedStep, half: Staged, policy: RematPolicy
) -> tuple[Execution, Sequence[Rewrite], SingleProgram | None]:
    with reporting() as rewrites:
        execution = finished(request, step, half, policy)
    single = SingleProgram(execution, request.mesh) if request.is_single_program else None
    return execution, rewrites, single


def _within_budget(request: Request, first: _Attempt) -> _Attempt:
    temporaries = functools.cache(temporaries_on(hardware_for(request.strategy)))

    def peaks(attempt: _Attempt) -> list[tuple[int, int]]:
        stages = peak_parts(attempt.execution, temporaries).T.tolist()
        if attempt.single:  # Every stage holds the same buffers there.
            stages = [attempt.single.peak_parts(temporaries)] * len(stages)
        return [(sum(parts), sum(parts[-2:])) for parts in stages]

    @functools.cache
    def half() -> Staged:
        return staged(
            request, first.step, RematPolicy(request.strategy.recompute, [1]), first.whole
        )

    def again(shares: Sequence[float]) -> _Attempt:
        policy = RematPolicy(request.strategy.recompute, shares)
        return _Attempt(*first[:3], *_jobs(request, first.step, half(), policy))

    return fitted(first, again, peaks, budget_of(request.strategy))


def check_memory(plan: Plan) -> None:
    if (limit := memory_limit(plan.strategy)) and plan.peak_bytes > limit:
        other = "" if plan.strategy.pipeline.schedule_mode == AUTO else 'schedule_mode="Auto", '
        raise StrategyError(
            f"The plan needs {plan.peak_bytes:,} bytes on a device, but memory_limit is "
            f"{limit:,.0f}. Try {other}Strategy.recompute, {plan._more_micro_batches}or "
            "more devices along pp, fsdp or tp. With no mesh, the planner tries these itself."
        )
