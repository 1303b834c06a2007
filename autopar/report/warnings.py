"""What a user should know about a plan that is right, but wasteful."""

from collections.abc import Iterator

from autopar.ir import names
from autopar.ir.dataflow import dependents
from autopar.ir.origin import Role
from autopar.layout.mesh import ProcessMesh
from autopar.pipeline.boundary import Boundary
from autopar.pipeline.execution import Execution
from autopar.report import figures


def find_warnings(execution: Execution, boundary: Boundary, mesh: ProcessMesh) -> Iterator[str]:
    program = execution.program
    layouts = {attr for op in program.walk() for attr in op.dist.results}
    used = {axis for attr in layouts for axes in attr.dims_mapping for axis in axes}
    used.update(axis for attr in layouts for axis in attr.partial)
    busy = {device for stage in execution.meshes for device in stage.process_ids}
    if idle := sorted(set(mesh.process_ids) - busy):
        yield f"Devices {idle} have no work. Move a value to a sub-mesh that holds them."
    for axis in dict.fromkeys(name for stage in execution.meshes for name in stage.dim_names):
        if axis not in used and any(stage.axis_size(axis) > 1 for stage in execution.meshes):
            yield f"{axis} splits nothing, so its devices repeat the work. Name it in `shardings`."
    for fallback in figures.fallbacks(program) if used else ():
        yield f"{fallback.source}: {fallback.name} has no rule, so it runs whole."
    if execution.micro_batches > 1:
        leaves = zip(execution.arguments, boundary.leaves, strict=True)
        batch = dependents(program, [v for vs, leaf in leaves if leaf.holds_examples for v in vs])
        for op in program.ops:
            in_model = op.role is Role.FORWARD or op.site.phase == 0
            if in_model and not op.site.in_loop and op.outputs[0] in batch and names.is_heavy(op):
                yield f"{op.source}: {op.name} runs on the whole batch, so it saves no memory."
                break
