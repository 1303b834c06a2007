"""A step at one set of argument types: traced, planned, and when first needed, compiled."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from autopar.api.call import Call, FlatFunction, Result
from autopar.api.leaves import (
    Sharding,
    count_micro_batches,
    match_shardings,
    pair_outputs,
    split_examples,
)
from autopar.api.passes import run_passes
from autopar.ir.program import Program, Value
from autopar.ir.trace import trace
from autopar.layout.mesh import ProcessMesh
from autopar.pipeline.boundary import Boundary, Leaf
from autopar.report.plan import Plan
from autopar.runtime.arrays import Placer, unshared
from autopar.runtime.jobs_executor import JobsExecutor
from autopar.strategy import Strategy


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user gave `parallelize`."""

    fn: Callable[..., Any]
    mesh: ProcessMesh
    strategy: Strategy
    shardings: Mapping[str, Sharding]


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A step on one device. `captured` holds the program's inputs past the arguments."""

    program: Program
    captured: tuple[Any, ...]
    boundary: Boundary
    result: Result
    micro_batches: int


def trace_step(request: Request, call: Call) -> TracedStep:
    """Checks the arguments, then traces the function."""
    mesh, values, owners, (paths, _) = request.mesh, call.values(), call.owners(), call.paths()
    arrays = [(".".join(path), value) for path, value in zip(paths, values, strict=True)]
    batch = [array for array, owner in zip(arrays, owners, strict=True) if owner.holds_examples]
    count = count_micro_batches(batch, mesh, request.strategy.pipeline)
    pins = match_shardings(arrays, request.shardings, mesh)

    flat = FlatFunction(request.fn, call)
    traced = trace(flat, values)
    unchanged = set(flat.result.unchanged)
    leaves = [
        Leaf(
            path,
            owner.holds_examples,
            donated=owner.is_donated and i not in unchanged,
            pin=split_examples(pin, value, mesh) if owner.holds_examples else pin,
        )
        for i, ((path, value), owner, pin) in enumerate(zip(arrays, owners, pins, strict=True))
    ]
    state = {
        i: (paths[i], values[i])
        for i, leaf in enumerate(leaves)
        if not leaf.holds_examples and i not in unchanged
    }
    replaces = pair_outputs(
        state, list(zip(flat.result.paths, traced.program.outputs, strict=True))
    )
    leaves += [Leaf(f"<closed over>.{i}") for i in range(len(traced.captured))]
    boundary = Boundary(tuple(leaves), replaces)
    return TracedStep(traced.program, traced.captured, boundary, flat.result, count)


class PlannedStep:
    """Runs a traced step on the mesh, from flat arrays to flat arrays."""

    def __init__(self, request: Request, traced: TracedStep, call: Call) -> None:
        self.traced, self.mesh = traced, request.mesh
        self.execution = run_passes(
            traced.program,
            traced.boundary,
            self.mesh,
            request.strategy.pipeline,
            traced.micro_batches,
        )
        self._count, structure = len(call.leaves), call.structure
        self._donated = [i for i, leaf in enumerate(traced.boundary.leaves) if leaf.donated]
        self._handed_back = [i for i in traced.result.unchanged if i is not None]
        self.plan = Plan(
            request.mesh,
            request.strategy,
            self.execution,
            traced.boundary,
            lambda inputs: structure.outline(inputs[: self._count]),
            lambda outputs, inputs: traced.result.structure.outline(
                traced.result.leaves(outputs, inputs)
            )[0],
        )

    @functools.cached_property
    def executor(self) -> JobsExecutor:
        self.mesh.to_jax()  # If devices are missing, name the user's mesh and not a stage's.
        return JobsExecutor(self.execution)

    @functools.cached_property
    def _inputs(self) -> list[Placer]:
        self.mesh.to_jax()
        return [self._placer(parts) for parts in self.execution.arguments]

    @functools.cached_property
    def _outputs(self) -> list[Placer]:
        return [self._placer(parts) for parts in self.execution.results]

    @functools.cached_property
    def _captured(self) -> list[Sequence[jax.Array]]:
        placers = self._inputs[self._count :]
        return [p.split(array) for p, array in zip(placers, self.traced.captured, strict=True)]

    def _placer(self, parts: Sequence[Value]) -> Placer:
        return Placer.of(parts[0], [self.execution.attrs[value] for value in parts])

    def place(self, leaves: Sequence[Any]) -> list[jax.Array]:
        return [placer.place(leaf) for placer, leaf in zip(self._inputs, leaves, strict=False)]

    def run(self, given: Sequence[Any]) -> tuple[list[jax.Array], list[Any]]:
        """The outputs, and the arguments with those that the result hands back placed."""
        executor, leaves = self.executor, list(given)
        # An array that is passed twice must outlive the donation of either.
        uses = collections.Counter(map(id, given))
        shared = {i for i in self._donated if uses[id(given[i])] > 1}
        for i in shared:
            leaves[i] = unshared(leaves[i])
        for i in (*self._donated, *self._handed_back):
            leaves[i] = self._inputs[i].place(leaves[i])
        parts = [placer.split(leaf) for placer, leaf in zip(self._inputs, leaves, strict=False)]
        parts += self._captured
        results = executor(parts)
        for i in self._donated:
            if i not in shared and isinstance(given[i], jax.Array) and not given[i].is_deleted():
                given[i].delete()
        return [p.join(parts) for p, parts in zip(self._outputs, results, strict=True)], leaves
