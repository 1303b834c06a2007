"""Pipeline stages that the user places by hand, in place of automatic cuts.

`ap.reshard(x, mesh.select(pp=1), ...)`, or `shard_tensor` with a sub-mesh, moves `x` to that
sub-mesh, and the ops that follow from `x` run there. Each such stage runs one segment.
"""

from collections.abc import Mapping

from autopar.errors import LayoutError, StrategyError, unknown_name
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Phase
from autopar.layout.constraint import Constraint
from autopar.layout.mesh import (
    ProcessMesh,
    as_stage_mesh,
    given_roles,
    stage_axis,
    stage_meshes,
    with_roles,
)
from autopar.options.strategy import Pipeline

Targets = Mapping[Op, ProcessMesh]


def find_targets(program: Program, mesh: ProcessMesh) -> Targets:
    """The mesh to which each sharding annotation outside the backward pass moves its value.

    An annotation inside a `scan`, `while` or `cond` counts for that whole op. The result is empty
    unless some annotation names a sub-mesh, so it also tells whether stages are placed by hand.
    """
    targets: dict[Op, ProcessMesh] = {}
    for outer in program.ops:
        for op in (outer, *outer.inner_ops()):
            target = _target(op, mesh) if op.name == primitives.ANNOTATE else None
            if not target or op.role is Role.BACKWARD:
                continue
            if targets.setdefault(outer, target) != target:
                raise LayoutError(
                    f"{op.source}: this moves a value to {target!r} inside a {outer.name} that "
                    f"runs on {targets[outer]!r}. Move it between two {outer.name}s instead."
                )
    return targets if set(targets.values()) - {mesh} else {}


def _target(op: Op, mesh: ProcessMesh) -> ProcessMesh | None:
    """Validates a sharding annotation, and returns the mesh of the stage that it names.

    That is None if it has no mesh, or one that spans several stages: it then only sets a layout.
    """
    constraint: Constraint = op.params["constraint"]
    if constraint.mesh is None and (unknown := sorted(constraint.axes - set(mesh.dim_names))):
        raise LayoutError(f"{op.source}: {unknown_name('mesh axis', unknown[0], mesh.dim_names)}")
    named = constraint.mesh or mesh
    if foreign := sorted(set(named.process_ids) - set(mesh.process_ids)):
        raise LayoutError(
            f"{op.source}: {constraint.mesh!r} has device {foreign[0]}, which the step's mesh "
            f"{mesh!r} lacks. Give parallelize a mesh that holds all the devices."
        )
    stages = stage_axis(with_roles(named, given_roles(mesh)))
    if stages in constraint.axes and named.axis_size(stages) > 1:
        raise LayoutError(
            f"{op.source}: pp holds stages, so it cannot split a tensor. To choose a stage, move "
            "the value to that stage's sub-mesh, such as mesh.select(pp=1)."
        )
    return constraint.mesh and as_stage_mesh(constraint.mesh, mesh)


def refuse_other_cuts(targets: Targets, options: Pipeline) -> None:
    """Raises `StrategyError` if `options` also asks for cuts, which stages by hand rule out."""
    if options.cuts or options.vpp_seg_method or options.vpp_degree > 1:
        raise StrategyError(
            f"{next(iter(targets)).source}: this places stages by hand, so cuts, vpp_seg_method "
            "and vpp_degree cannot. Leave them out, or name no sub-mesh."
        )


def place_by_hand(
    program: Program, boundary: Boundary, mesh: ProcessMesh, targets: Targets
) -> tuple[tuple[ProcessMesh, ...], dict[Op, int]]:
    """The mesh of each stage, and the stage of each op that follows from the user's moves.

    An annotation runs on its target. Any other loop op outside the backward pass runs on the latest
    stage that one of its operands has reached.
    """
    meshes = _in_model_order(program, boundary, mesh, targets)
    reached: dict[Value, int] = {}
    stage_of: dict[Op, int] = {}
    for op in program.ops:
        stage = max((reached[value] for value in op.inputs if value in reached), default=None)
        if op in targets:
            earliest = (stage or 0) if op.site.in_loop else 0
            if targets[op] not in meshes[earliest:]:  # Returning to an earlier mesh adds a stage.
                meshes.append(targets[op])
            stage = meshes.index(targets[op], earliest)
        if stage is None or op.role is Role.BACKWARD:
            continue
        if op.site.in_loop or op in targets:
            stage_of[op] = stage
        if op in stage_of or op.site.phase == Phase():
            reached.update(dict.fromkeys(op.outputs, stage))
    return tuple(meshes), stage_of


def _in_model_order(
    program: Program, boundary: Boundary, mesh: ProcessMesh, targets: Targets
) -> list[ProcessMesh]:
    """The stages' meshes, in the order in which the model's matmuls first depend on them.

    The order of the annotations would not do: a user may well move the labels to the last stage
    before moving the inputs to the first.
    """
    order: dict[ProcessMesh, None] = {}
    upstream: dict[Value, dict[ProcessMesh, None]] = {}
    for op in program.ops:
        passed = {found: None for value in op.inputs for found in upstream.get(value, ())}
        if op in targets:
            passed[targets[op]] = None
        upstream.update(dict.fromkeys(op.outputs, passed))
        if op.site.in_loop and primitives.has_matmul(op):
            order |= passed
            if not order:
                order[_first_mesh(program, boundary, mesh, op)] = None
    return list(order | dict.fromkeys(targets.values()))


def _first_mesh(program: Program, boundary: Boundary, mesh: ProcessMesh, op: Op) -> ProcessMesh:
    """The stage of a first matmul, `op`, that no annotation precedes.

    It is the sub-mesh that holds one of its operands, such as its weight, or else the first stage.
    """
    leaves = zip(program.inputs, boundary.leaves, strict=True)
    given = {value: leaf.constraint.mesh for value, leaf in leaves if leaf.constraint}
    for value in op.inputs:
        while (producer := program.producers.get(value)) and len(producer.inputs) == 1:
            (value,) = producer.inputs
        if (sub_mesh := given.get(value)) and set(sub_mesh.process_ids) < set(mesh.process_ids):
            return as_stage_mesh(sub_mesh, mesh) or stage_meshes(mesh)[0]
    return stage_meshes(mesh)[0]
