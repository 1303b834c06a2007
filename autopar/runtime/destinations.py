"""Where a step's results go once its jobs are done, if they do not stay as the jobs leave them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding

from autopar.compiler.driver import Lowered
from autopar.errors import MeshError
from autopar.ir.boundary import is_small
from autopar.ir.program import PINNED, Value
from autopar.layout.attrs import across_stages
from autopar.layout.constraint import Constraint
from autopar.layout.dist_attr import spec_of
from autopar.layout.mesh import (
    ProcessMesh,
    as_jax_mesh,
    as_mesh,
    join_stages,
    stage_axis,
    stage_meshes,
    with_roles,
)
from autopar.options.choice import ON_MESH
from autopar.options.strategy import offloaded
from autopar.runtime.arrays import moved, sharding_of
from autopar.runtime.exchange import exchange, is_laid_out, without_terms
from autopar.runtime.shards import unshared
from autopar.tracing import trees
from autopar.tracing.jit_options import spread
from autopar.tracing.shardings import as_sharding


class Destination(NamedTuple):
    """One array of the result, by its `position` there, and the sharding that it must get.

    `comes_back` says that it is state, which the next call moves to `source` again.
    """

    position: int
    value: Value
    source: NamedSharding
    target: Any
    comes_back: bool

    @property
    def moves(self) -> bool:
        """Whether any data moves. If not, the array only gets another mesh's axis types."""
        source, target, shape = self.source, without_terms(self.target), self.value.shape
        if all(isinstance(getattr(x, "mesh", None), jax.sharding.Mesh) for x in (source, target)):
            return not source.is_equivalent_to(target, len(shape))
        sizes = ((x.num_devices, x.shard_shape(shape)) for x in (source, target))
        return next(sizes) != next(sizes)

    @property
    def nbytes(self) -> int:
        """What a device holds of it afterwards."""
        return math.prod(self.target.shard_shape(self.value.shape)) * self.value.dtype.itemsize


def destinations(lowered: Lowered) -> Iterator[Destination]:
    """`out_shardings` come first, then the types under explicit sharding, then `results="mesh"`."""
    request, step, execution = lowered.request, lowered.step, lowered.execution
    result, boundary, types = step.result, execution.boundary, step.traced.shardings
    if request.jit.out_shardings is None and request.results != ON_MESH and not types:
        return
    asked = spread("out_shardings", [request.jit.out_shardings], ["result"], result.paths)
    arguments = [
        (parts, x.is_on_host, None)
        for parts, x in zip(execution.arguments, boundary.leaves, strict=True)
    ]
    outputs = [(parts, j in boundary.on_host, j) for j, parts in enumerate(execution.results)]
    state = zip(types.inputs if types else (), boundary.leaves, strict=False)
    specs = (x.spec for x, leaf in state if x and not leaf.holds_examples)
    named = {axis for spec in specs for axis in Constraint.of_spec(spec, len(spec)).axes}
    for position, (parts, is_on_host, j) in enumerate(result.leaves(outputs, arguments)):
        if not parts:
            continue
        attrs, value = execution.program.attrs, parts[0]
        source = sharding_of(across_stages([attrs[part] for part in parts]), is_on_host)
        old = result.unchanged[position] if j is None else boundary.aliases[j]
        typed = types and (types.inputs[old or 0] if j is None else types.outputs[j])
        if j is None and old in step.refs:
            continue
        if j is not None and asked[j]:
            target = as_sharding(asked[j], request.mesh, ".".join(result.paths[j]), value.shape)
            if is_on_host and "optimizer" in offloaded(request.strategy):
                target = target.update(memory_kind=PINNED)
        elif types and typed:
            stays = old is not None and request.results != ON_MESH and not is_small(value)
            target = _typed(source, typed, value, request.mesh, stays, named)
        elif request.results == ON_MESH:
            target = _over_stages(source, value.shape, request.mesh)
        else:
            continue
        if target != source:
            yield Destination(position, value, source, target, old is not None)


def _typed(
    source: NamedSharding, typed: Any, value: Value, mesh: ProcessMesh, stays: bool, named: set[str]
) -> NamedSharding:
    """The sharding that a result's type says, as under `jax.jit`.

    State that `stays` is not gathered from the stages, or along axes that no type of the state
    has `named`. The further axes that split it become `Auto`, so that its type keeps its spec.
    """
    own, wanted = (Constraint.of_spec(x.spec, value.ndim) for x in (source, typed))
    extra = own.axes - named
    is_apart = source.num_devices < mesh.size or stage_axis(mesh) in own.axes
    if stays and (is_apart or extra):
        extra |= own.axes - wanted.axes
        kinds = (
            AxisType.Explicit
            if axis in typed.mesh.explicit_axes and axis not in extra
            else AxisType.Auto
            for axis in source.mesh.axis_names
        )
        return source.update(mesh=source.mesh.update(axis_types=tuple(kinds)))
    return typed.update(memory_kind=source.memory_kind)


def _over_stages(source: NamedSharding, shape: Sequence[int], mesh: ProcessMesh) -> NamedSharding:
    """A sharding on all of `mesh` that splits along the stages too, if a dimension divides."""
    whole, axis = as_jax_mesh(mesh), stage_axis(mesh)
    if as_mesh(source.mesh).process_ids == mesh.process_ids:
        return source
    own = Constraint.of_spec(source.spec, len(shape)).only([a for a in mesh.dim_names if a != axis])
    dims = [
        () if n % mesh.axis_size(*axes) else axes
        for n, axes in zip(shape, own.dims_mapping, strict=True)
    ]
    for d, size in enumerate(shape if axis else ()):
        if size and size % mesh.axis_size(*dims[d], axis) == 0:
            dims[d] = (*dims[d], axis)
            break
    return NamedSharding(whole, spec_of(dims), memory_kind=source.memory_kind)


def on_mesh(tree: Any, mesh: ProcessMesh | jax.sharding.Mesh | None = None) -> Any:
    """A copy of `tree` whose arrays all lie on one mesh, still split, so that `jax.jit` takes it.

    Arrays that are offloaded to the host come back to the devices.

    Args:
        tree: Results of a pipelined step, which may hold NNX objects. It stays as it is.
        mesh: By default, the stages on which the arrays lie, together.
    """
    leaves, structure, _ = trees.flatten(tree)
    found: dict[int, Any] = {
        i: moved(x, is_on_host=False) if x.sharding.memory_kind == PINNED else x
        for i, x in enumerate(leaves)
        if isinstance(getattr(x, "sharding", None), NamedSharding)
    }
    if found:
        meshes = {x.sharding.mesh for x in found.values()}
        whole = _joined(meshes) if mesh is None else as_mesh(mesh)
        targets = [_over_stages(x.sharding, x.shape, whole) for x in found.values()]
        sent = dict(zip(found, exchange([*found.values()], targets), strict=True))
        for i, target in zip(found, targets, strict=True):
            leaves[i] = unshared(sent[i]) if is_laid_out(leaves[i], target) else sent[i]
    return structure.build(leaves)[0]


def _joined(meshes: set[Any]) -> ProcessMesh:
    """The mesh of which `meshes` are runs of stages."""
    found = sorted({*map(as_mesh, meshes)}, key=lambda mesh: (-mesh.size, mesh.process_ids))
    devices = {device for mesh in found for device in mesh.process_ids}
    names = found[0].dim_names
    # The stages lie along an axis in which they differ, or in which they have one device.
    for axis in sorted(names, key=lambda a: (a != stage_axis(found[0]), found[-1].axis_size(a))):
        own = [with_roles(mesh, {axis: "pp"}) for mesh in found if mesh.dim_names == names]
        stages = {stage for mesh in own for stage in stage_meshes(mesh)}
        whole = (
            own[0]
            if own[0].size == len(devices)
            else join_stages(sorted(stages, key=lambda m: m.process_ids))
        )
        if whole and whole.size == len(devices):
            return whole
    raise MeshError(
        f"The arrays lie on {found[0]!r} and {found[-1]!r}, which are not stages of one mesh. Give "
        "on_mesh the mesh that holds them."
    )
