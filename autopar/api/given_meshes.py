"""The mesh that a step or its arguments imply, when `parallelize` was given none."""

from collections.abc import Sequence

import jax

from autopar.errors import MeshError
from autopar.ir import names
from autopar.layout.mesh import (
    PIPELINE_AXIS,
    ROLES,
    ProcessMesh,
    join_stages,
)
from autopar.planner.survey import Survey


def users_meshes(survey: Survey, devices: int | None) -> list[ProcessMesh | None]:
    """The mesh that annotations name; or that on which the weights lie, and failing that, any."""
    pins = [(op, op.params["pin"]) for op in survey.program.walk() if op.name == names.ANNOTATE]
    if named := {pin.mesh: op for op, pin in pins if pin.mesh}:
        if len(named) > 1:
            raise MeshError(
                f"{list(named.values())[1].source}: the step's annotations name several meshes, so "
                "parallelize needs a mesh that holds them all."
            )
        return list(named)
    lying = {leaf.pin.mesh: None for leaf in survey.boundary.leaves if leaf.pin and leaf.pin.mesh}
    whole = _joined(list(lying))
    if whole is None or whole.size != (devices or jax.device_count()):
        return [None]
    is_in_use = {*whole.dim_names} <= {*ROLES} | survey.pinned_axes
    return [whole, None] if is_in_use else [None]


def _joined(meshes: Sequence[ProcessMesh]) -> ProcessMesh | None:
    devices = {device for mesh in meshes for device in mesh.process_ids}
    stages = sorted(
        (m for m in meshes if m.axis_size(PIPELINE_AXIS) == 1), key=lambda m: m.process_ids
    )
    whole = next((mesh for mesh in meshes if mesh.size == len(devices)), None)
    return whole or (join_stages(stages) if stages else None)
