"""`Plan`: what a parallelized step will do, known before anything compiles."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding

from autopar.cost.time import Estimate
from autopar.ir.program import Value
from autopar.layout.attrs import across_stages
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh
from autopar.layout.pin import Layout
from autopar.lockstep.program import SingleProgram
from autopar.passes.build import Rewrite
from autopar.pipeline.execution import Execution
from autopar.planner.choice import Choice, sections_of
from autopar.report import figures
from autopar.report.content import plan_content
from autopar.report.figures import Collective, Fallback
from autopar.report.html import as_html
from autopar.report.prediction import predict_memory, predict_time
from autopar.report.rank_program import RankProgram, rank_program
from autopar.report.text import as_text
from autopar.report.units import size_text
from autopar.report.warnings import MoreMicroBatches, find_warnings
from autopar.runtime.arrays import sharding_of
from autopar.runtime.machine import hardware_for
from autopar.schedules.schedule import Schedule
from autopar.strategy import SINGLE_PROGRAM, Strategy


@dataclasses.dataclass(frozen=True)
class RunnerUp:
    """A candidate that the planner did not pick, and the reason."""

    choice: Choice
    estimate: Estimate
    reason: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The layouts, stages, schedule and costs of a step. It comes from `Step.plan`.

    Print it, or in a notebook, end a cell with it.

    Attributes:
        mesh: The mesh that was asked for or chosen.
        strategy: The strategy, likewise.
        rewrites: What the passes of a build strategy matched.
    """

    mesh: ProcessMesh
    strategy: Strategy
    rewrites: Sequence[Rewrite]
    _patterns: Mapping[str, Layout]
    _execution: Execution
    _coupling: str | None
    _single: SingleProgram | None
    _as_arguments: Callable[[Sequence[Any]], Any]
    _as_result: Callable[[Sequence[Any], Sequence[Any]], Any]
    _has_offloads: bool
    _more: MoreMicroBatches
    _losers: list[RunnerUp] = dataclasses.field(default_factory=list)

    @property
    def runners_up(self) -> Sequence[RunnerUp]:
        """After a search, the best of the other candidates, each with why it lost."""
        return tuple(self._losers)

    @property
    def choice(self) -> Choice:
        """The mesh, strategy and shardings, given or found. Save it to skip the search."""
        return Choice(self.mesh, Strategy(**sections_of(self.strategy)), dict(self._patterns))

    @functools.cached_property
    def estimate(self) -> Estimate:
        """The predicted time and memory, with their parts, on the strategy's hardware."""
        time = predict_time(self._execution, bool(self._single), hardware_for(self.strategy))
        return Estimate(time, self._memory)

    @functools.cached_property
    def _memory(self) -> Mapping[str, int]:
        return predict_memory(self._execution, self._single, hardware_for(self.strategy))

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """The arguments, with a `NamedSharding` for each array that is read, and NNX states."""
        return self._as_arguments(self._argument_shardings)

    @property
    def out_shardings(self) -> Any:
        """The same for the result."""
        results = self._shardings(self._execution.results, self._execution.boundary.on_host)
        return self._as_result(results, self._argument_shardings)

    @property
    def layouts(self) -> Mapping[str, TensorDistAttr]:
        """The devices and layout of each array that the step reads, by its dotted path."""
        leaves = zip(self._execution.boundary.leaves, self._execution.arguments, strict=True)
        return {leaf.path: self._attr(parts) for leaf, parts in leaves if parts}

    @property
    def schedule(self) -> Schedule:
        """The jobs of each pipeline rank."""
        return self._execution.schedule

    @functools.cached_property
    def bubble(self) -> float:
        """The idle share of the micro-batch loop, from the jobs' estimated costs."""
        return figures.bubble(self._execution)

    @functools.cached_property
    def collectives(self) -> Sequence[Collective]:
        """Every exchange between devices, each with the user's line."""
        return tuple(figures.collectives(self._execution))

    @property
    def peak_bytes(self) -> int:
        """The predicted peak memory of the fullest device."""
        return sum(self._memory.values())

    @property
    def executor(self) -> str:
        """`"jobs"` or `"single_program"`: the one that runs the step."""
        return SINGLE_PROGRAM if self._single else "jobs"

    @property
    def padding_bytes(self) -> int:
        """The most that the single program adds to a device's arguments, to make stages alike."""
        return self._single.padding_bytes if self._single else 0

    @property
    def fallbacks(self) -> list[Fallback]:
        """The ops that run whole for want of a rule. They cost speed, never correctness."""
        return figures.fallbacks(self._execution.program)

    @property
    def warnings(self) -> list[str]:
        """What is wasteful in this plan, each with what to try."""
        averaged = (
            f"{self._coupling} With exact=False, each micro-batch runs on its own and the results "
            "are averaged, so a summed loss shrinks."
        )
        options = self.strategy.pipeline
        found = find_warnings(self._execution, self.mesh, self.collectives, options, self._more)
        return [averaged] * (not self.exact) + [*self._too_large(), *self._not_offloaded(), *found]

    @property
    def _holds_host_values(self) -> bool:
        """Whether the devices hold values that the step keeps in the host's memory."""
        boundary = self._execution.boundary
        uses_host = boundary.on_host or any(leaf.is_on_host for leaf in boundary.leaves)
        return bool(self._single and (uses_host or self._has_offloads))

    def _not_offloaded(self) -> Iterator[str]:
        if self._holds_host_values:
            yield (
                "The single program holds on the devices what the step keeps in the host's memory, "
                'for as long as it runs. Use executor="jobs".'
            )

    @property
    def _more_micro_batches(self) -> str:
        """The start of a list of ways to save memory, if that is one of them."""
        advice = self._more(2 * self._execution.micro_batches)
        return "more micro-batches, " if advice and not advice.startswith("Use a batch") else ""

    def _too_large(self) -> Iterator[str]:
        """Of hardware only if it is named, since simulated devices stand in for others."""
        if (budget := self.strategy.recompute.budget) and self.peak_bytes > budget:
            yield (
                f"The peak of {size_text(self.peak_bytes)} is over the budget of "
                f"{size_text(budget)}, which recomputation cannot meet. Use "
                f"{self._more_micro_batches}fsdp, or the schedule 1F1B."
            )
        if self.strategy.auto.hardware is not None:
            hardware = hardware_for(self.strategy)
            if self.peak_bytes > (room := hardware.memory_bytes):
                yield (
                    f"The peak of {size_text(self.peak_bytes)} is more than the {size_text(room)} "
                    f"of {hardware.name}. Use {self._more_micro_batches}fsdp, or "
                    "Recompute(level='auto')."
                )

    @property
    def exact(self) -> bool:
        """Whether the step computes what one device does. Only `exact=False` lets it not."""
        return self._coupling is None

    def program(self, rank: int) -> RankProgram:
        """What the device with this id runs."""
        return rank_program(self._execution, self.mesh, rank)

    def _attr(self, parts: Sequence[Value]) -> TensorDistAttr:
        return across_stages([self._execution.program.attrs[value] for value in parts])

    @property
    def _argument_shardings(self) -> list[NamedSharding | None]:
        leaves = enumerate(self._execution.boundary.leaves)
        return self._shardings(self._execution.arguments, {i for i, x in leaves if x.is_on_host})

    def _shardings(
        self, arrays: Sequence[Sequence[Value]], on_host: Collection[int]
    ) -> list[NamedSharding | None]:
        return [
            sharding_of(self._attr(parts), i in on_host) if parts else None
            for i, parts in enumerate(arrays)
        ]

    def __repr__(self) -> str:
        return as_text(plan_content(self, has_whole_leaves=False))

    def _repr_html_(self) -> str:
        return as_html(plan_content(self, has_whole_leaves=True))
