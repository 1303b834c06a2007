"""Fills in what the user left open, and plans the call."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax

from autopar.compiler.attention import simplified
from autopar.compiler.prepare import prepare
from autopar.compiler.remat.budget import HEADROOM
from autopar.compiler.remat.policy import RematPolicy
from autopar.compiler.stages.manual import find_targets
from autopar.errors import CouplingError, LayoutError, MeshError, StrategyError
from autopar.ir import compat
from autopar.layout.mesh import (
    BATCH_AXES,
    EXPERT_AXIS,
    PIPELINE_AXIS,
    ROLES,
    TENSOR_AXIS,
    ProcessMesh,
    join_stages,
    make_mesh,
)
from autopar.options.sections import given_fields
from autopar.options.strategy import Recompute, Strategy, hardware_for, level_of, memory_limit
from autopar.planner import weights
from autopar.planner.analysis import Analysis, argument_axes
from autopar.planner.explain import nothing_fits, nothing_possible, runners_up
from autopar.planner.ranking import Candidate, Ranking
from autopar.planner.space import Given, Space
from autopar.report.plan import Plan
from autopar.step.compiled import CompiledStep, check_memory
from autopar.tracing.request import Request
from autopar.tracing.shardings import named_axes
from autopar.tracing.step import TracedStep, Tracer
from autopar.waiting import note, waiting, without_collections

# Plans are made in full, which takes time by the op, until there are enough that fit.
_OPS_FOR_FINALISTS, _MOST_FINALISTS, _MOST_MISSES = 20_000, 4, 12
# Where plans are quick to make, those whose estimates are a little too large get a try.
_OPTIMISM = 0.7


def plan_call(request: Request, trace: Tracer, finalists: int = 0) -> list[CompiledStep]:
    """Traces and plans a call. After the chosen plan come others that fit, the fastest first."""
    auto = request.strategy.auto
    is_search = request.is_open or (auto.fill_in and auto.enable is not False)
    with without_collections(), waiting("planning"):
        return (_search if is_search else _plan_on_mesh)(request, trace, finalists)


def _plan_on_mesh(request: Request, trace: Tracer, finalists: int) -> list[CompiledStep]:
    """Takes the leaner layouts only if the others do not fit."""
    step, found = trace(request), list[CompiledStep]()
    limit = memory_limit(request.strategy)
    for variant in _with_layouts(request, step):
        own = step if variant is request else trace(variant)
        found.append(CompiledStep(variant, own))
        if not finalists and (not limit or found[-1].plan.peak_bytes <= limit):
            return found[-1:]
    check_memory(_leanest(found))
    return [planned for planned in found if not limit or planned.plan.peak_bytes <= limit]


def _with_layouts(request: Request, step: TracedStep) -> Iterator[Request]:
    """The request with layouts for a `tp` or `ep` axis of which the user has said nothing."""
    mesh, strategy = request.mesh, request.strategy
    free = {axis for axis in (TENSOR_AXIS, EXPERT_AXIS) if mesh.axis_size(axis) > 1}
    free -= named_axes(request.shardings, mesh) | argument_axes(step.boundary)
    if not free or strategy.auto.enable is False or find_targets(step.traced.program, mesh):
        yield request
        return
    note("finding the weights' layouts")
    analysis = _analyze(request, step)
    free -= analysis.constrained_axes
    ep, tp = mesh.axis_size(EXPERT_AXIS), mesh.axis_size(TENSOR_AXIS)
    replicas, hardware = mesh.axis_size(*BATCH_AXES, EXPERT_AXIS), hardware_for(strategy)
    experts = weights.expert_layouts(analysis, ep) if EXPERT_AXIS in free else {}
    has_tp = TENSOR_AXIS in free
    tensors = weights.tensor_layouts(analysis, tp, replicas, hardware) if has_tp else [{}]
    for constraints in tensors:
        found = weights.as_shardings(analysis, weights.joined(experts, constraints))
        yield dataclasses.replace(request, shardings=weights.after(request.shardings, found))


def _analyze(request: Request, step: TracedStep) -> Analysis:
    return Analysis(simplified(prepare(request, step), request.strategy), step.boundary)


def _search(request: Request, trace: Tracer, finalists: int) -> list[CompiledStep]:
    strategy, hardware = request.strategy, hardware_for(request.strategy)
    step = _trace_for_search(request, trace)
    note("estimating the candidates")
    analysis = _analyze(request, step)
    RematPolicy(strategy.recompute).check(analysis.program)
    axes = named_axes(request.shardings, request.mesh)
    limit = memory_limit(strategy) or hardware.memory_bytes
    target = limit * (1 - HEADROOM)
    affordable = max(_OPS_FOR_FINALISTS // max(len(analysis.graph.nodes), 1), 1)
    optimism = _OPTIMISM if affordable >= _MOST_FINALISTS else 1.0
    meshes = _implied_meshes(analysis, strategy.auto.devices) if request.is_open else [request.mesh]
    for mesh in meshes:
        devices = mesh.size if mesh else strategy.auto.devices or jax.device_count()
        given = Given(strategy, request.shardings, axes, mesh, devices)
        space = Space(analysis, given, hardware)
        if ranking := Ranking(space, target, optimism):
            break
    else:
        raise StrategyError(nothing_possible(analysis, given))
    finals = _Finalists(request, trace, space, ranking)
    finals.run(finalists or min(affordable, _MOST_FINALISTS), min(2 * affordable, _MOST_MISSES))
    if not finals.made:
        # A refusal on a mesh with several stages says best what is wrong with the user's cuts.
        staged = (e for c, e in finals.refused if c.choice.mesh.axis_size(PIPELINE_AXIS) > 1)
        raise next(staged, finals.refused[0][1])
    if not (fitting := finals.fitting()):
        raise StrategyError(nothing_fits(_leanest(finals.made), limit, target, hardware, analysis))
    plans = [planned.plan for planned in (*fitting, *finals.made)]
    others = ranking.others(3)
    fitting[0].plan = Plan(fitting[0].lowered, runners_up(plans, others, finals.refused, target))
    return fitting


def _leanest(steps: Sequence[CompiledStep]) -> Plan:
    return min((planned.plan for planned in steps), key=lambda plan: plan.peak_bytes)


def _trace_for_search(request: Request, trace: Tracer) -> TracedStep:
    """JAX tells of each axis that a sharding constraint names, and the stand-in mesh lacks."""
    request = dataclasses.replace(request, strategy=Strategy())
    while True:
        try:
            return trace(request)
        except LayoutError as error:
            sizes = dict(zip(request.mesh.dim_names, request.mesh.shape, strict=True))
            missing = compat.missing_axis(error)
            if not request.is_open or not missing or missing in sizes:
                raise
            request = dataclasses.replace(request, mesh=make_mesh(**sizes, **{missing: 1}))


@dataclasses.dataclass
class _Finalists:
    """Plans candidates in full. `recompute` gives the level that keeps within a budget."""

    _request: Request
    _trace: Tracer
    _space: Space
    _ranking: Ranking
    made: list[CompiledStep] = dataclasses.field(default_factory=list)
    refused: list[tuple[Candidate, Exception]] = dataclasses.field(default_factory=list)

    def run(self, wanted: int, misses: int) -> None:
        """If none should fit, the leanest get their turn, since estimates can be too high."""
        leanest = 0
        while len(fitting := self.fitting()) < wanted:
            if len(self.made) - len(fitting) >= misses + (0 if fitting else _MOST_MISSES):
                return
            candidate = self._ranking.fastest()
            if not candidate and not fitting and leanest < misses // 2:
                candidate, leanest = self._ranking.leanest(), leanest + 1
            if not candidate:
                return
            self._plan(candidate)

    def fitting(self) -> list[CompiledStep]:
        """The fastest first."""
        found = [step for step in self.made if step.plan.peak_bytes <= self._ranking.target]
        return sorted(found, key=lambda planned: planned.plan.estimate.seconds)

    def _plan(self, candidate: Candidate) -> None:
        choice, target = candidate.choice, self._ranking.target

        def at_level(recompute: Recompute) -> Request:
            strategy = dataclasses.replace(choice.strategy, recompute=recompute)
            return self._request.with_choice(dataclasses.replace(choice, strategy=strategy))

        given, own = self._request.strategy.pipeline, self._request.strategy.recompute
        is_auto = level_of(own) == "auto"
        request = at_level(Strategy().recompute if is_auto else own)
        step = self._trace(request)
        if not given_fields(given) & {"accumulate_steps", "micro_batch_size"}:
            step = dataclasses.replace(step, retrace=None)  # Only the user may ask for an average.
        try:
            tries = [CompiledStep(request, step)]
            if is_auto or (candidate.can_remat and tries[0].plan.peak_bytes > target):
                request = at_level(self._space.recompute(target))
                tries.append(CompiledStep(request, step, tries[0].lowered))
        except (StrategyError, CouplingError) as error:
            self.refused.append((candidate, error))
            self._ranking.refuse(candidate, isinstance(error, CouplingError))
            return
        self.made.append(tries[-1])
        self._ranking.observe(candidate, [planned.lowered.memory for planned in tries])


def _implied_meshes(analysis: Analysis, devices: int | None) -> list[ProcessMesh | None]:
    """The mesh that annotations name; or that on which the weights lie, and failing that, any."""
    if named := {asked.mesh: op for op, asked in analysis.annotations.items() if asked.mesh}:
        if len(named) > 1:
            raise MeshError(
                f"{list(named.values())[1].source}: the step's annotations name several meshes, so "
                "parallelize needs a mesh that holds them all."
            )
        return list(named)
    constraints = [leaf.constraint for leaf in analysis.boundary.leaves if leaf.constraint]
    whole = _enclosing_mesh(list(dict.fromkeys(c.mesh for c in constraints if c.mesh)))
    if whole is None or whole.size != (devices or jax.device_count()):
        return [None]
    is_in_use = {*whole.dim_names} <= {*ROLES} | analysis.constrained_axes
    return [whole, None] if is_in_use else [None]


def _enclosing_mesh(meshes: Sequence[ProcessMesh]) -> ProcessMesh | None:
    devices = {device for mesh in meshes for device in mesh.process_ids}
    stages = [mesh for mesh in meshes if mesh.axis_size(PIPELINE_AXIS) == 1]
    stages.sort(key=lambda mesh: mesh.process_ids)
    whole = next((mesh for mesh in meshes if mesh.size == len(devices)), None)
    return whole or (join_stages(stages) if stages else None)
