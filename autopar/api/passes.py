"""The order of the passes."""

from autopar.ir.origin import Role
from autopar.ir.program import Program
from autopar.ir.simplify import simplify
from autopar.ir.verify import verify
from autopar.layout.mesh import BATCH_AXES, ProcessMesh, stage_meshes
from autopar.pipeline.accumulators import add_running_results, tidy_accumulators
from autopar.pipeline.boundary import Boundary
from autopar.pipeline.execution import Execution, unroll
from autopar.pipeline.residuals import choose_residuals, fuse_jobs
from autopar.pipeline.schedule import forward_only, fusable_stages, make_schedule
from autopar.pipeline.staging import assign_stages
from autopar.pipeline.time_split import loop_once, split_in_time
from autopar.spmd.insert import distribute
from autopar.strategy import Pipeline


def run_passes(
    program: Program, boundary: Boundary, mesh: ProcessMesh, pipeline: Pipeline, count: int
) -> Execution:
    """Turns a traced step into the jobs that run it in `count` micro-batches."""
    meshes = stage_meshes(mesh)
    schedule = make_schedule(pipeline.schedule_mode, len(meshes), count)

    program = verify(simplify(program))
    if count > 1:
        replicas = mesh.axis_size(*BATCH_AXES)
        program = verify(split_in_time(program, boundary.batch(program), count, replicas))
    elif len(meshes) > 1:
        program = verify(loop_once(program, boundary.data(program)))
    program, ports = assign_stages(program, boundary, len(meshes))
    program = verify(tidy_accumulators(verify(program)))
    program = verify(fuse_jobs(program, fusable_stages(schedule)))
    program = verify(distribute(program, ports.all, meshes))
    program = verify(choose_residuals(program))
    program = verify(add_running_results(program))

    if not any(op.role is Role.BACKWARD for op in program.ops):
        schedule = forward_only(schedule)
    return unroll(program, ports, boundary, meshes, schedule)
