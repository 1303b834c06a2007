"""Chooses the schedule of a step, and holds it to the memory limit."""

import dataclasses
from collections.abc import Sequence

from autopar.compiler.jobs.execution import Execution, unroll
from autopar.compiler.jobs.memory import peak_bytes
from autopar.compiler.jobs.programs import activation_bytes, durations, make_jobs
from autopar.errors import StrategyError
from autopar.ir.boundary import Boundary
from autopar.ir.program import Program
from autopar.ir.stages import Stages
from autopar.layout.mesh import PIPELINE_AXIS, ProcessMesh
from autopar.options.strategy import Pipeline, Strategy, hardware_for, memory_limit
from autopar.schedules.greedy import JobCosts
from autopar.schedules.modes import AUTO, fastest, make_schedule
from autopar.schedules.schedule import Schedule, forward_only, peak_live, unit_duration


def first_schedule(options: Pipeline, mesh: ProcessMesh, count: int) -> Schedule:
    """The schedule that the user asked for, before the model is cut."""
    given = options.schedule_mode
    if not isinstance(given, Schedule):
        return make_schedule(given, mesh.axis_size(PIPELINE_AXIS), count, options.vpp_degree)
    is_count_given = options.enable is not False and (count > 1 or options.micro_batch_size)
    if is_count_given and count != given.micro_batches:
        raise StrategyError(
            f"The schedule has {given.micro_batches} micro-batches, but micro_batch_size makes "
            f"{count}. Give just one of them."
        )
    return Schedule(tuple(tuple(j for j in jobs if j.micro_batch < count) for jobs in given.ranks))


def fit_to_stages(
    schedule: Schedule, options: Pipeline, program: Program, placement: Sequence[int]
) -> Schedule:
    """Stages that were placed by hand, or by where the weights lie, may need another schedule."""
    count, has_backward = schedule.micro_batches, any(op.site.has_backward for op in program.ops)
    if schedule.placement != tuple(placement):
        if not has_backward:
            sizes, limits = [1] * len(placement), [count * len(placement)] * (max(placement) + 1)
            schedule = fastest(placement, count, JobCosts(unit_duration, sizes, limits))
        elif isinstance(options.schedule_mode, Schedule):
            raise StrategyError(
                f"The schedule puts its segments on the ranks {list(schedule.placement)}, but the "
                f"model's own moves make the stages {list(placement)}. Give each a rank."
            )
        else:
            schedule = make_schedule(options.schedule_mode, len(placement), count)
    return schedule if has_backward else forward_only(schedule)


def order_jobs(
    program: Program, stages: Stages, boundary: Boundary, schedule: Schedule, strategy: Strategy
) -> Execution:
    """Orders the jobs. The mode `Auto` does so again, now that their costs are known."""
    jobs = make_jobs(program, len(schedule.ranks), hardware_for(strategy))
    if strategy.pipeline.schedule_mode != AUTO or not any(job.site.has_backward for job in jobs):
        return unroll(program, stages, boundary, jobs, schedule)
    count, limit = schedule.micro_batches, memory_limit(strategy)
    placement, ranks = stages.placement, max(stages.placement) + 1
    sizes = activation_bytes(program, len(placement))
    least = [sum(n for n, r in zip(sizes, placement, strict=True) if r == i) for i in range(ranks)]
    # With no limit, a rank holds as many micro-batches as the first one does under 1F1B.
    costs = JobCosts(durations(jobs), sizes, [n * (count if limit else ranks) for n in least])
    while True:
        execution = unroll(program, stages, boundary, jobs, fastest(placement, count, costs))
        if not limit:
            return execution
        excess = [max(0, peak - limit) for peak in peak_bytes(execution, hardware_for(strategy))]
        held = peak_live(execution.schedule, sizes.__getitem__)
        limits = [
            max(floor, now - over) if over else old
            for floor, now, over, old in zip(least, held, excess, costs.limits, strict=True)
        ]
        if limits == costs.limits:
            return execution
        costs = dataclasses.replace(costs, limits=limits)
