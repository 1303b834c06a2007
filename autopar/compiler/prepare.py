"""The first pass: names the traced ops, and runs the user's own passes on them."""

import dataclasses
from collections.abc import Callable

from autopar.compiler.microbatch.mapped_scans import share_trips
from autopar.compiler.microbatch.split import keep_losses
from autopar.errors import ProgramError
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.canonicalize import expand_vmap_collectives
from autopar.ir.edit import require_same_types
from autopar.ir.indexed_scans import scan_over_lookups
from autopar.ir.program import Op, Program, Value
from autopar.ir.reuse import reused
from autopar.ir.struct_names import name_by_weights
from autopar.ir.verify import Form, verify
from autopar.layout.mesh import BATCH_AXES, PIPELINE_AXIS, ProcessMesh, role_axes
from autopar.rewrites.low_rank import factor_gradients
from autopar.tracing.request import Request
from autopar.tracing.step import TracedStep


def prepare(request: Request, step: TracedStep) -> Program:
    """The traced program with struct names, after the user's passes, and with its loss kept."""
    program = step.traced.program
    if step.traced.shardings:
        program = _with_annotations(program, request.mesh)
    program = _named(program, *step.boundary.weight_paths(program).items())
    for users_pass in request.passes:
        program = _run_users_pass(users_pass, program)
    return _with_losses(program)


@reused
def _named(program: Program, *paths: tuple[Value, str]) -> Program:
    return name_by_weights(program, dict(paths))


@reused
def _with_losses(program: Program) -> Program:
    return scan_over_lookups(keep_losses(program))


@reused
def _factored(program: Program, *batch: Value) -> Program:
    return factor_gradients(program, batch)


def regrouped(
    program: Program, boundary: Boundary, parts: int, has_stages: bool = False
) -> Program:
    """Rewrites what `vmap` and `lax.map` leave, so that the batch can be split into `parts`.

    Low-rank factors get their gradients first, so that no full-rank one is summed over the parts.
    """
    program = expand_vmap_collectives(_factored(program, *boundary.batch(program)))
    return share_trips(program, boundary.batch(program), parts, has_stages)


def _with_annotations(program: Program, mesh: ProcessMesh) -> Program:
    """Makes annotations of what explicit shardings ask of the axes that the planner leaves alone.

    They are open, since a type says nothing of the axes that the script's mesh has gained.
    """
    decided = role_axes(mesh, PIPELINE_AXIS, *BATCH_AXES)
    axes = [axis for axis in mesh.dim_names if axis not in decided and mesh.axis_size(axis) > 1]

    def annotated(op: Op) -> Op:
        if op.regions:
            return op.replace(regions=tuple(_with_annotations(r, mesh) for r in op.regions))
        if op.name != primitives.IDENTITY or "typed" not in op.params:
            return op
        constraint = dataclasses.replace(op.params["typed"].only(axes), is_open=True)
        if not constraint.axes:
            return op.replace(params={})
        return op.replace(name=primitives.ANNOTATE, params={"constraint": constraint})

    return program.with_ops(map(annotated, program.ops))


def _run_users_pass(users_pass: Callable[[Program], Program], program: Program) -> Program:
    """Runs one, and raises unless it gives a valid program with the same input and output types."""
    name = f"The pass {getattr(users_pass, '__name__', users_pass)}"
    result = users_pass(program)
    if not isinstance(result, Program):
        raise ProgramError(f"{name} must return a Program, but returned {result!r}.")
    require_same_types(result.inputs, program.inputs, f"{name}: its inputs")
    require_same_types(result.outputs, program.outputs, f"{name}: its outputs")
    try:
        return verify(result.replace(keep_alive=program.keep_alive), Form.TRACED)
    except ProgramError as error:
        raise ProgramError(f"{name} broke the program. {error}") from None
