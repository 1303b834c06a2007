"""The order of the passes."""

from collections.abc import Callable

from autopar.api.tracing import Request, TracedStep
from autopar.errors import ProgramError
from autopar.ir.edit import require_same_types
from autopar.ir.origin import Role
from autopar.ir.program import Program
from autopar.ir.simplify import simplify
from autopar.ir.struct_names import name_by_weights
from autopar.ir.verify import verify
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.pipeline.accumulators import add_running_results, tidy_accumulators
from autopar.pipeline.by_hand import find_targets
from autopar.pipeline.execution import Execution, unroll
from autopar.pipeline.residuals import choose_residuals, fuse_jobs
from autopar.pipeline.schedule import forward_only, fusable_stages, make_schedule
from autopar.pipeline.staging import assign_stages
from autopar.pipeline.time_split import loop_once, split_in_time
from autopar.spmd.insert import distribute


def run_passes(request: Request, step: TracedStep) -> Execution:
    """Turns a traced step into the jobs that run it."""
    program, boundary, count, mesh = (
        step.traced.program,
        step.boundary,
        step.micro_batches,
        request.mesh,
    )
    sharding = request.strategy.sharding
    fsdp_stage = 0 if sharding.enable is False else sharding.stage

    program = name_by_weights(program, boundary.weight_paths(program))
    for users_pass in request.passes:
        program = _run_users_pass(users_pass, program)
    program = verify(simplify(program))
    if count > 1:
        program = verify(split_in_time(program, boundary.batch(program), count, step.replicas))
    elif mesh.axis_size(PIPELINE_AXIS) > 1 or find_targets(program, mesh):
        program = verify(loop_once(program, boundary.data(program)))
    program, stages = assign_stages(program, boundary, mesh)
    schedule = make_schedule(request.strategy.pipeline.schedule_mode, len(stages.meshes), count)
    program = verify(tidy_accumulators(verify(program)))
    program = verify(fuse_jobs(program, fusable_stages(schedule)))
    program = verify(distribute(program, stages.ports, stages.meshes, fsdp_stage))
    program = verify(choose_residuals(program))
    program = verify(add_running_results(program))

    if not any(op.role is Role.BACKWARD for op in program.ops):
        schedule = forward_only(schedule)
    return unroll(program, stages, boundary, schedule)


def _run_users_pass(users_pass: Callable[[Program], Program], program: Program) -> Program:
    name = f"The pass {getattr(users_pass, '__name__', users_pass)}"
    result = users_pass(program)
    if not isinstance(result, Program):
        raise ProgramError(f"{name} must return a Program, but returned {result!r}.")
    require_same_types(result.inputs, program.inputs, f"{name}: its inputs")
    require_same_types(result.outputs, program.outputs, f"{name}: its outputs")
    try:
        return verify(result)
    except ProgramError as error:
        raise ProgramError(f"{name} broke the program. {error}") from None
