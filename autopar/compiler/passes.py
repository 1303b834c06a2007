"""The order of the passes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from autopar.compiler.attention import choose_kernels, simplified
from autopar.compiler.host_memory import keep_on_host, without_offloads
from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.programs import fuse_jobs
from autopar.compiler.jobs.scheduling import first_schedule, fit_to_stages, order_jobs
from autopar.compiler.jobs.split_backward import split_backward, split_backward_scans
from autopar.compiler.microbatch.accumulators import add_running_results, tidy_accumulators
from autopar.compiler.microbatch.inexact import average_micro_batches
from autopar.compiler.microbatch.split import keep_losses, loop_once, split_micro_batches
from autopar.compiler.remat.policy import RematPolicy
from autopar.compiler.remat.prices import remat_to_shares
from autopar.compiler.remat.residuals import choose_residuals, choose_scan_residuals, remat_layers
from autopar.compiler.spmd.buckets import coalesce
from autopar.compiler.spmd.fsdp import regathers
from autopar.compiler.spmd.insert_reshards import LayoutOptions, distribute
from autopar.compiler.stages.assign import assign_stages
from autopar.compiler.stages.manual import find_targets
from autopar.compiler.tiling.select import tile_large_values
from autopar.cost.oversized import tile_sizes
from autopar.errors import ProgramError
from autopar.ir.boundary import Boundary
from autopar.ir.dataflow import dependents
from autopar.ir.edit import prune, require_same_types
from autopar.ir.program import Program
from autopar.ir.settings import is_wide, own_settings
from autopar.ir.stages import Stages
from autopar.ir.struct_names import name_by_weights
from autopar.ir.verify import verify
from autopar.layout.mesh import FSDP_AXIS, is_distributed
from autopar.options.strategy import hardware_for, memory_limit
from autopar.schedules.modes import AUTO
from autopar.schedules.schedule import Schedule, can_fuse_last, split_segments
from autopar.tracing.request import Request
from autopar.tracing.step import TracedStep
from autopar.waiting import note

T = TypeVar("T")


class Staged(NamedTuple):
    """A step that is split into micro-batches and stages, and has no layouts yet."""

    program: Program
    stages: Stages
    boundary: Boundary
    schedule: Schedule


def _with_own_settings(half: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(half)
    def wrapped(request: Request, step: TracedStep, *rest: Any) -> T:
        with own_settings(is_wide(step.traced.program)):
            return half(request, step, *rest)

    return wrapped


@_with_own_settings
def staged(
    request: Request, step: TracedStep, policy: RematPolicy, whole: TracedStep | None = None
) -> Staged:
    """The first half of the passes, which is the same for all shares of the level `"auto"`.

    If the trace of the `whole` batch comes too, `step` is that of a micro-batch, to be averaged.
    """
    boundary, count, mesh = step.boundary, step.micro_batches, request.mesh
    if request.is_single_program or is_distributed():
        boundary = boundary.shared(step.traced.program, request.is_single_program)
    options = request.strategy.pipeline
    schedule = first_schedule(options, mesh, count)

    note(f"micro-batches and stages for {mesh}")
    program = prepare(request, step)
    policy.check(program)
    if request.is_single_program:
        program = without_offloads(program)
    if whole:
        programs = prune(program), prune(prepare(request, whole))
        program = average_micro_batches(*programs, boundary, count, step.replicas)
    program = verify(simplified(program, request.strategy, count * mesh.size))
    has_stages = len(schedule.placement) > 1 or find_targets(program, mesh)
    if count > 1 and not whole:
        program = verify(
            split_micro_batches(program, boundary.batch(program), count, step.replicas)
        )
    elif count == 1 and (has_stages or policy.has_matmuls):
        program = verify(loop_once(program, boundary.data(program)))
    # A stage's share can only be met once there are stages.
    early = RematPolicy(request.strategy.recompute) if policy.shares else policy
    program = verify(choose_scan_residuals(program, early))
    program, stages = assign_stages(program, boundary, mesh, schedule.placement, options)
    schedule = fit_to_stages(schedule, options, program, stages.placement)
    return Staged(verify(program), stages, boundary, schedule)


@_with_own_settings
def finished(request: Request, step: TracedStep, half: Staged, policy: RematPolicy) -> Execution:
    """The second half, which gives the jobs that run the step."""
    (program, stages, boundary, schedule), mesh = half, request.mesh
    options = request.strategy.pipeline
    program = (remat_to_shares if any(policy.shares) else remat_layers)(program, policy)
    program = tidy_accumulators(program, mesh.axis_size(FSDP_AXIS) > 1)
    if options.schedule_mode == AUTO or can_fuse_last(schedule):
        program = fuse_jobs(program, len(stages.placement) - 1)
    halved = split_segments(schedule)
    program = verify(split_backward_scans(program, halved))
    note(f"layouts for {mesh}")
    layout_options = _layout_options(request, step, stages)
    program = verify(distribute(program, stages, layout_options))
    program = verify(_tiled(choose_kernels(program, request.strategy), request, step, stages))
    note(f"jobs for {mesh}")
    program = choose_residuals(split_backward(program, halved), policy)
    if request.strategy.build.enable and request.strategy.build.fuse_all_optimizer_ops:
        program = verify(coalesce(program))
    program = verify(add_running_results(program))
    if not request.is_single_program:
        program = verify(keep_on_host(program, *_on_host(stages, boundary)))
    return order_jobs(program, stages, boundary, schedule, request.strategy)


def _on_host(stages: Stages, boundary: Boundary) -> tuple[set[int], set[int]]:
    """The program's inputs and outputs that are in the host's memory."""
    ports = zip(stages.arguments, boundary.leaves, strict=True)
    inputs = {i for port, leaf in ports if leaf.is_on_host for i in port.inputs}
    return inputs, {
        i for j in boundary.on_host if j < len(stages.results) for i in stages.results[j].outputs
    }


def _tiled(program: Program, request: Request, step: TracedStep, stages: Stages) -> Program:
    sizes = tile_sizes(request.strategy.build, hardware_for(request.strategy))
    if sizes is None:
        return program
    data = set(step.boundary.data(step.traced.program))
    ports = zip(step.traced.program.inputs, stages.arguments, strict=True)
    batch = [program.inputs[i] for value, port in ports if value in data for i in port.inputs]
    return tile_large_values(program, dependents(program, batch), sizes)


def _layout_options(request: Request, step: TracedStep, stages: Stages) -> LayoutOptions:
    sharding, state = request.strategy.sharding, step.boundary.weights(step.traced.program)
    return LayoutOptions(
        fsdp_stage=0 if sharding.enable is False else sharding.stage,
        regathers=regathers(sum(value.nbytes for value in state), memory_limit(request.strategy)),
        in_branch=request.is_single_program and stages.meshes != (request.mesh,),
    )


def prepare(request: Request, step: TracedStep) -> Program:
    """The traced program with its names, after the user's passes."""
    program = step.traced.program
    program = name_by_weights(program, step.boundary.weight_paths(program))
    for users_pass in request.passes:
        program = _run_users_pass(users_pass, program)
    return keep_losses(program)


def _run_users_pass(users_pass: Callable[[Program], Program], program: Program) -> Program:
    name = f"The pass {getattr(users_pass, '__name__', users_pass)}"
    result = users_pass(program)
    if not isinstance(result, Program):
        raise ProgramError(f"{name} must return a Program, but returned {result!r}.")
    require_same_types(result.inputs, program.inputs, f"{name}: its inputs")
    require_same_types(result.outputs, program.outputs, f"{name}: its outputs")
    try:
        return verify(result.replace(keep_alive=program.keep_alive))
    except ProgramError as error:
        raise ProgramError(f"{name} broke the program. {error}") from None
