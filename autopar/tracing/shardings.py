"""Finds the sharding constraint that the user gave each argument.

There are two sources. The `shardings` option maps patterns over leaf paths to layouts
(`match_shardings`). An argument may also bring its own, as Flax partitioning metadata or as the
sharding of a `jax.Array` (`given_constraint`).
"""

import dataclasses
import difflib
import fnmatch
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import ArgumentError, LayoutError, MeshError
from autopar.ir.program import Value
from autopar.layout.constraint import Constraint, Layout, read_sharding
from autopar.layout.mesh import ROLES, ProcessMesh, as_jax_mesh, make_mesh, role_of, stage_axis
from autopar.layout.placements import Shard


def check_shardings(shardings: Mapping[str, Layout], mesh: ProcessMesh) -> None:
    """Raises if `shardings` is malformed, or has a layout that no leaf could have on the mesh."""
    if not isinstance(shardings, Mapping) or not all(isinstance(key, str) for key in shardings):
        raise ArgumentError(
            'shardings must map path patterns to layouts, as in {"*.up.kernel": P(None, "tp")}, '
            f"but is {shardings!r}."
        )
    for pattern, sharding in shardings.items():
        if not isinstance(sharding, PartitionSpec | list | tuple):
            raise ArgumentError(
                f"shardings[{pattern!r}] must be a PartitionSpec or a list of placements, but is "
                f"{sharding!r}."
            )
        try:
            attr = read_sharding(sharding, mesh, _least_ndim(sharding))
            if attr.partial:
                raise LayoutError("An argument holds whole values, so it cannot be Partial.")
            if any(stage_axis(mesh) in axes for axes in attr.dims_mapping):
                raise LayoutError("pp holds stages, which get their weights without being told.")
        except LayoutError as error:
            raise LayoutError(f"shardings[{pattern!r}]: {error}") from None


def named_axes(shardings: Mapping[str, Layout], mesh: ProcessMesh) -> frozenset[str]:
    """The mesh axes of more than one device along which `shardings` shards something."""
    attrs = (read_sharding(layout, mesh, _least_ndim(layout)) for layout in shardings.values())
    return frozenset(axis for attr in attrs for axes in attr.dims_mapping for axis in axes)


def stand_in_mesh(shardings: Any) -> ProcessMesh:
    """A mesh on which to read `shardings` and trace the step, before the planner chooses one."""
    named: dict[str, int] = {}
    given = shardings if isinstance(shardings, Mapping) else {}  # `check_shardings` rejects it.
    for pattern, layout in given.items():
        if isinstance(layout, PartitionSpec):
            named |= dict.fromkeys(sorted(Constraint.of_spec(layout, len(layout)).axes, key=str), 2)
        elif isinstance(layout, list | tuple):
            raise MeshError(
                f"shardings[{pattern!r}] has a placement for each axis of a mesh, but there is no "
                "mesh. Give one, or use a PartitionSpec."
            )
    return make_mesh(**dict.fromkeys(ROLES, 1) | named)


def _least_ndim(sharding: Layout) -> int:
    """The fewest dimensions that an array needs to have this layout."""
    if isinstance(sharding, PartitionSpec):
        return len(sharding)
    return max((max(p.dim + 1, -p.dim) for p in sharding if isinstance(p, Shard)), default=0)


def match_shardings(
    arrays: Sequence[tuple[str, Value]], shardings: Mapping[str, Layout], mesh: ProcessMesh
) -> list[Constraint | None]:
    """Each array's constraint from the first pattern that matches it, or else `None`.

    A pattern skips arrays with too few dimensions, such as biases, and raises if that leaves none.
    """
    constraints: list[Constraint | None] = [None] * len(arrays)
    for pattern, sharding in shardings.items():
        named = [i for i, (path, _) in enumerate(arrays) if fnmatch.fnmatchcase(path, pattern)]
        fitting = [i for i in named if arrays[i][1].ndim >= _least_ndim(sharding)]
        if named and not fitting:
            path, value = arrays[named[0]]
            raise LayoutError(
                f"shardings[{pattern!r}] is for {_least_ndim(sharding)} dimensions, but the "
                f"leaves that it names have fewer: {path} has shape {value.shape}. Shorten it."
            )
        if not named:
            raise LayoutError(
                f"The pattern {pattern!r} in shardings matches no leaf. The nearest paths are "
                f"{', '.join(nearest_paths(pattern, [path for path, _ in arrays]))}. A path starts "
                "with the argument's name, and * matches any text, dots included."
            )
        for i in fitting:
            if not constraints[i]:
                constraints[i] = Constraint.of(read_sharding(sharding, mesh, arrays[i][1].ndim))
    return constraints


def nearest_paths(pattern: str, paths: Sequence[str]) -> list[str]:
    """The three paths most like a pattern, to suggest in an error."""
    text = pattern.replace("*", "")

    def similarity(path: str) -> float:
        compared = path[-len(text) :] if pattern.startswith("*") else path
        return difflib.SequenceMatcher(None, text, compared).ratio()

    return sorted(paths, key=similarity, reverse=True)[:3]


def given_constraint(sharding: Any, box: Any, ndim: int) -> Constraint | None:
    """The constraint that an argument brings along: its Flax metadata, or else its `sharding`.

    `box` is the Flax variable around the leaf, if any.
    """
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    mesh = _mesh_of(sharding)
    spec = _flax_spec(box) or (sharding.spec if sharding else ())
    if len(spec) > ndim:  # Optimizer statistics of lower rank inherit their weight's metadata.
        spec = ()
    constraint = Constraint.of_spec(spec, ndim)
    if not constraint.axes and not mesh:
        return None
    return dataclasses.replace(constraint, mesh=mesh, is_open=not constraint.axes)


def _mesh_of(sharding: NamedSharding | None) -> ProcessMesh | None:
    """The sharding's mesh, unless that is abstract or has devices outside the default backend."""
    if sharding is None or not isinstance(sharding.mesh, jax.sharding.Mesh):
        return None
    return ProcessMesh.from_jax(sharding.mesh) if sharding.device_set <= {*jax.devices()} else None


def _flax_spec(box: Any) -> Any:
    """The `PartitionSpec` in an NNX variable's or a Linen box's metadata, if any."""
    nnx, linen = (sys.modules.get(name) for name in ("flax.nnx", "flax.linen"))
    if nnx and isinstance(box, nnx.Variable):
        specs = jax.tree.leaves(nnx.get_partition_spec(box))
        return specs[0] if len(specs) == 1 else None
    if linen and isinstance(box, linen.LogicallyPartitioned):
        return linen.logical_to_mesh_axes(box.names, box.rules)
    return box.get_partition_spec() if linen and isinstance(box, linen.Partitioned) else None


def own_mesh(leaves: Sequence[Any], axes: Iterable[str]) -> ProcessMesh:
    """The largest mesh with these axes on which one of the `leaves` lies, or the ambient one."""
    shardings = (getattr(leaf, "sharding", None) for leaf in leaves)
    meshes = {s.mesh for s in shardings if isinstance(s, NamedSharding)}
    found = [m for m in (jax.sharding.get_mesh(), *meshes) if {*axes} <= {*m.axis_names}]
    if not found:
        raise MeshError(
            f"roles names the axes {', '.join(axes)}, but no argument lies on a mesh that has "
            "them, and none is set. Give that mesh to parallelize."
        )
    return ProcessMesh.from_jax(max(found, key=lambda mesh: mesh.size))


def arriving_split(sharding: Any, ndim: int, mesh: ProcessMesh) -> Constraint | None:
    """How a leaf of the batch arrives split along axes that have no role, as it then stays."""
    if (given := given_constraint(sharding, None, ndim)) is None:
        return None
    kept = given.only([axis for axis in given.axes if not role_of(mesh, axis)])
    return dataclasses.replace(kept, is_open=True) if kept.axes else None


def as_sharding(given: Any, mesh: ProcessMesh, path: str, shape: tuple[int, ...]) -> Any:
    """A leaf's entry in `in_shardings` or `out_shardings`, checked against its shape.

    A `PartitionSpec` is of the ambient mesh, or else of the step's.
    """
    try:
        if isinstance(given, PartitionSpec):
            ambient = jax.sharding.get_mesh()
            given = NamedSharding(as_jax_mesh(mesh) if ambient.empty else ambient, given)
        if isinstance(given, NamedSharding):
            given.check_compatible_aval(shape)
            given.shard_shape(shape)
    except ValueError as error:
        raise LayoutError(f"{path}, of shape {shape}: {error}") from None
    return given
