"""`Plan`: what a parallelized step will do, known before anything compiles."""

import collections
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding

from autopar.compiler.advice import more_micro_batches
from autopar.compiler.driver import Lowered
from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.memory import bytes_by_stage
from autopar.compiler.microbatch.choose import Coupling
from autopar.compiler.predict import predict_spans, predict_time
from autopar.compiler.single_program.program import SingleProgram
from autopar.cost.time import Estimate, slices_along
from autopar.ir.printing import type_text
from autopar.ir.program import Value
from autopar.ir.site import Phase
from autopar.layout.attrs import across_stages
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import FSDP_AXIS, TENSOR_AXIS, ProcessMesh, role_axes
from autopar.options.choice import ON_MESH, Choice, sections_of
from autopar.options.hardware import Hardware, is_cpu, slice_size
from autopar.options.strategy import SINGLE_PROGRAM, Strategy, hardware_for
from autopar.report import figures
from autopar.report.figures import Collective, Fallback, ResultExchange
from autopar.report.html import as_html
from autopar.report.layers import stage_layers
from autopar.report.rank_program import RankProgram, rank_program
from autopar.report.text import Content, Table, as_text
from autopar.report.units import ranges_text, seconds_text, size_text
from autopar.report.warnings import MoreMicroBatches, find_warnings
from autopar.rewrites.build import Rewrite
from autopar.runtime.arrays import sharding_of
from autopar.runtime.destinations import Destination, destinations
from autopar.schedules.schedule import Schedule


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
        runners_up: After a search, the best of the other candidates, each with why it lost.
    """

    _lowered: Lowered
    runners_up: Sequence[RunnerUp] = ()

    @property
    def mesh(self) -> ProcessMesh:
        """The mesh that was asked for or chosen."""
        return self._lowered.request.mesh

    @property
    def strategy(self) -> Strategy:
        """The strategy that was asked for or chosen."""
        return self._lowered.request.strategy

    @property
    def rewrites(self) -> Sequence[Rewrite]:
        """What the passes of a build strategy matched."""
        return self._lowered.rewrites

    @property
    def _execution(self) -> Execution:
        return self._lowered.execution

    @property
    def choice(self) -> Choice:
        """The mesh, strategy and shardings, given or found. Save it to skip the search."""
        request, strategy = self._lowered.request, Strategy(**sections_of(self.strategy))
        is_exchanged = request.results == ON_MESH and len(self._execution.stages) > 1
        return Choice(
            self.mesh, strategy, dict(request.shardings), ON_MESH if is_exchanged else None
        )

    @functools.cached_property
    def _destinations(self) -> list[Destination]:
        return list(destinations(self._lowered))

    @functools.cached_property
    def _exchange(self) -> ResultExchange:
        return ResultExchange([x for x in self._destinations if x.moves], self.mesh)

    @functools.cached_property
    def estimate(self) -> Estimate:
        """The predicted time and memory, with their parts, on the strategy's hardware."""
        time = predict_time(
            self._execution, bool(self._lowered.single), hardware_for(self.strategy)
        )
        time["communication"] += self._exchange.seconds(hardware_for(self.strategy))
        return Estimate(time, self._memory)

    @property
    def _memory(self) -> dict[str, int]:
        return self._exchange.with_growth(self._lowered.memory)

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """The arguments, with a `NamedSharding` for each array that is read, and NNX states."""
        step = self._lowered.step
        count = len(step.boundary.leaves) - len(step.traced.captured)
        return step.arguments.outline(self._argument_shardings[:count])

    @property
    def out_shardings(self) -> Any:
        """The same for the result."""
        results = self._shardings(self._execution.results, self._execution.boundary.on_host)
        result = self._lowered.step.result
        leaves = result.leaves(results, self._argument_shardings)
        for destination in self._destinations:
            leaves[destination.position] = destination.target
        return result.structure.outline(leaves)[0]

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
        return (*figures.collectives(self._execution), *self._exchange.collectives())

    @property
    def peak_bytes(self) -> int:
        """The predicted peak memory of the fullest device."""
        return sum(self._memory.values())

    @property
    def executor(self) -> str:
        """`"jobs"` or `"single_program"`: the one that runs the step."""
        return SINGLE_PROGRAM if self._lowered.single else "jobs"

    @property
    def padding_bytes(self) -> int:
        """The most that the single program adds to a device's arguments, to make stages alike."""
        return self._lowered.single.padding_bytes if self._lowered.single else 0

    @property
    def fallbacks(self) -> list[Fallback]:
        """The ops that run whole for want of a rule. They cost speed, never correctness."""
        return figures.fallbacks(self._execution.program)

    @property
    def warnings(self) -> list[str]:
        """What is wasteful in this plan, each with what to try."""
        averaged = (
            f"{self._lowered.coupling} With exact=False, each micro-batch runs on its own and the "
            "results are averaged, so a summed loss shrinks."
        )
        options = self.strategy.pipeline
        found = find_warnings(self._execution, self.mesh, self.collectives, options, self._more)
        return [averaged] * (not self.exact) + [
            *self._too_large(),
            *self._slow_links(),
            *self._not_offloaded(),
            *found,
        ]

    def _not_offloaded(self) -> Iterator[str]:
        if self._lowered.holds_host_values:
            yield (
                "The single program holds on the devices what the step keeps in the host's memory, "
                'for as long as it runs. Use executor="jobs".'
            )

    @property
    def _more_micro_batches(self) -> str:
        """The start of a list of ways to save memory, if that is one of them."""
        advice = self._more(2 * self._execution.micro_batches)
        return "more micro-batches, " if advice and not advice.needs_larger_batch else ""

    @functools.cached_property
    def _more(self) -> MoreMicroBatches:
        request, step = self._lowered.request, self._lowered.whole_batch or self._lowered.step
        return functools.cache(functools.partial(more_micro_batches, request, step))

    def _slow_links(self) -> Iterator[str]:
        """`tp` should stay on the fast links, and so should `fsdp` among TPUs."""
        hardware = hardware_for(self.strategy)
        roles = () if is_cpu(hardware) else (TENSOR_AXIS, *[FSDP_AXIS] * bool(hardware.torus))
        for axis in role_axes(self.mesh, *roles):
            if slices_along(hardware, self.mesh, (axis,)) > 1:
                yield (
                    f"{axis} crosses the slow links between groups of {slice_size(hardware)} "
                    "devices. Make it smaller, name it last in the mesh, and let pp or dp cross."
                )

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
        return self._lowered.coupling is None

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


def plan_content(plan: Plan, has_whole_leaves: bool) -> Content:
    execution, hardware = plan._execution, hardware_for(plan.strategy)
    count, is_pipeline = execution.micro_batches, len(execution.stages) > 1
    title = f"Plan for the mesh {plan.mesh}: {count} micro-batch{'es' * (count > 1)}"
    if is_pipeline:
        mode = plan.strategy.pipeline.schedule_mode
        title += f", {mode if isinstance(mode, str) else 'own schedule'}, {plan.bubble:.0%} bubble"
    tables = (
        _stages(plan),
        _layouts(execution, has_whole_leaves),
        _traffic(plan),
        _rewrites(plan),
        _runners_up(plan),
    )
    schedule = [list(map(str, jobs)) for jobs in execution.schedule.ranks if is_pipeline]
    summary = list(_summary(plan, hardware))
    return Content(title, plan.warnings, summary, [x for x in tables if x.rows], schedule)


def _summary(plan: Plan, hardware: Hardware) -> Iterator[str]:
    estimate = plan.estimate
    time = ", ".join(f"{part} {seconds_text(x)}" for part, x in estimate.time.items() if x > 1e-9)
    parts = (f"{part} {size_text(x)}" for part, x in estimate.memory.items() if x)
    memory = ", ".join(parts).replace("arguments", "arguments and results")
    if plan.runners_up:
        yield f"Chosen: {plan.choice}"
    yield f"Predicted time on {hardware.name}: {seconds_text(estimate.seconds)} ({time})"
    yield f"Predicted peak memory: {size_text(estimate.peak_bytes)} ({memory})"
    yield from (_coupled_pass(plan, coupling) for coupling in plan._lowered.couplings)
    if plan._lowered.single:
        yield _single_program(plan._lowered.single)


def _coupled_pass(plan: Plan, coupling: Coupling) -> str:
    """What it takes to keep a pass exact although its examples interact."""
    if coupling.repeated is None:
        how = "The gradients are scaled afterwards, with no extra pass."
    elif not coupling.repeated:
        how = "The model goes on in a further loop, with no extra pass."
    elif plan._lowered.keeps_activations:
        how = "The activations fit, so all are kept, with no extra pass."
    else:
        loop, spans = Phase(coupling.loop, is_loop=True), predict_spans(plan._execution)
        times = [
            time for (job, _), span in spans.items() if job.site.phase == loop for time in span
        ]
        length = coupling.repeated * (max(times) - min(times))
        share = length / max(end for _, end in spans.values())
        how = f"That costs an extra forward pass: a predicted {share:.0%} of the jobs' time."
    return f"Examples interact. {coupling.reason} {how}"


def _single_program(single: SingleProgram) -> str:
    ticks = sum(loop.table.shape[1] for loop in single.loops)
    branches = sum(len(found) for loop in single.loops for _, found in loop.switches)
    return (
        f"As a single program: {ticks} ticks, {branches} branches, and "
        f"{size_text(single.padding_bytes)} of padding among the arguments."
    )


def _stages(plan: Plan) -> Table:
    execution = plan._execution
    stages, work, layers = execution.stages, figures.stage_work(execution), stage_layers(execution)
    peaks = plan._lowered.peaks.sum(0).tolist()
    inputs = [bytes_by_stage(execution, value) for value in execution.program.inputs]
    rows = [
        (
            str(i),
            ranges_text(mesh.process_ids),
            f"{work[i] / sum(work) if sum(work) else 1 / len(stages):.0%}",
            size_text(sum(n[i] for n in inputs)),
            size_text(peaks[i]),
            layers[i],
        )
        for i, mesh in enumerate(stages)
    ]
    header = "stage", "devices", "work", "arguments", "peak memory", "layers"
    return Table("Stages", "", header, rows)


def _layouts(execution: Execution, has_whole_leaves: bool) -> Table:
    """Repeated layers share a row, and so does an optimizer's state with its weights.

    The largest rows come first.
    """
    attrs = execution.program.attrs
    groups = collections.defaultdict[tuple[str, str], list[Value]](list)
    for parts, leaf in zip(execution.arguments, execution.boundary.leaves, strict=True):
        if parts and (has_whole_leaves or not attrs[parts[0]].is_replicated):
            path = re.sub(r"(?<=[._])\d+(?=\.|$)", "*", leaf.path)
            groups[path, type_text(parts[0], attrs[parts[0]])].append(parts[0])
    rows = [
        (path, str(len(groups[path, layout])), layout, ", ".join(trees))
        for (path, layout), trees in sorted(
            _with_mirrors(list(groups)).items(),
            key=lambda item: -sum(value.nbytes for value in groups[item[0]]),
        )
    ]
    width = 4 if any(row[-1] for row in rows) else 3
    first = "arguments" if has_whole_leaves else "split arguments"
    header = first, "count", "type and layout", "likewise"
    return Table("Layouts", "layouts", header[:width], [row[:width] for row in rows])


def _with_mirrors(rows: Sequence[tuple[str, str]]) -> dict[tuple[str, str], list[str]]:
    """For each path and layout under `params` or the first argument, the trees that repeat it."""
    kept: dict[tuple[str, str], list[str]] = {}
    originals: dict[tuple[str, str], list[str]] = {}
    for path, layout in rows:
        keys = path.split(".")
        start = keys.index("params", 0, 2) + 1 if "params" in keys[:2] else 1
        is_state = bool(kept) and keys[:start] != next(iter(kept))[0].split(".")[:start]
        is_state |= "opt_state" in keys
        ends = ((keys[i - 1], (".".join(keys[i:]), layout)) for i in range(2, len(keys)))
        if is_state and (found := next((end for end in ends if end[1] in originals), None)):
            originals[found[1]].append(found[0])
        else:
            kept[path, layout] = originals[".".join(keys[start:]), layout] = []
    return kept


def _traffic(plan: Plan) -> Table:
    times, sent = (collections.Counter[tuple[str, ...]]() for _ in range(2))
    for found in plan.collectives:
        key = found.kind, ",".join(found.axes), found.source
        times[key] += found.times
        sent[key] += found.times * found.bytes
    rows = [(*key[:2], str(times[key]), size_text(n), key[2]) for key, n in sent.most_common()]
    header = "collective", "axes", "per step", "sent per device", "line"
    return Table("Collectives", "collectives", header, rows)


def _rewrites(plan: Plan) -> Table:
    """Repeated layers share a row. Those that save most come first."""
    groups = collections.defaultdict[tuple[str, str], list[int]](list)
    for rewrite in plan.rewrites:
        groups[rewrite.what, rewrite.source].append(rewrite.bytes_saved)
    rows = [
        (what, str(len(saved)), size_text(max(saved)) if any(saved) else "", source)
        for (what, source), saved in sorted(groups.items(), key=lambda item: -sum(item[1]))
    ]
    return Table("Rewrites", "rewrites", ("rewritten", "count", "each saves", "line"), rows)


def _runners_up(plan: Plan) -> Table:
    rows = []
    for other in plan.runners_up:
        choice, estimate = other.choice, other.estimate
        is_relaid = choice.mesh == plan.mesh and choice.shardings != plan.choice.shardings
        costs = seconds_text(estimate.seconds), size_text(estimate.peak_bytes)
        rows.append((f"{choice}{', other layouts' * is_relaid}", *costs, other.reason))
    header = "runner-up", "time", "peak memory", "why it lost"
    return Table("Runners-up", "runners_up", header, rows)
