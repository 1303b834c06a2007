"""`Constraint`: a layout that the user asked for, by axis names, before its stage is known."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec

from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh
from autopar.layout.placements import Placement

Layout = PartitionSpec | Sequence[Placement]


@dataclasses.dataclass(frozen=True)
class Constraint:
    """The axes that split each dimension, and those that hold partial terms.

    Attributes:
        mesh: The devices that the user named, if any.
        is_open: Whether the axes not named are free to split the tensor too.
    """

    dims_mapping: tuple[tuple[str, ...], ...]
    partial: tuple[tuple[str, str], ...] = ()
    mesh: ProcessMesh | None = None
    is_open: bool = False

    @staticmethod
    def of(attr: TensorDistAttr) -> "Constraint":
        return Constraint(attr.dims_mapping, tuple(attr.partial.items()), attr.mesh)

    @staticmethod
    def of_spec(spec: Any, ndim: int) -> "Constraint":
        spec = getattr(spec, "partitions", spec)  # An unreduced axis splits no dimension.
        is_open = any(axes is PartitionSpec.UNCONSTRAINED for axes in spec)
        named = [() if axes is PartitionSpec.UNCONSTRAINED or not axes else axes for axes in spec]
        dims = [(axes,) if isinstance(axes, str) else tuple(axes) for axes in named]
        return Constraint((*dims, *[()] * (ndim - len(dims))), is_open=is_open)

    @property
    def axes(self) -> set[str]:
        return {axis for axes in self.dims_mapping for axis in axes} | dict(self.partial).keys()

    def only(self, axes: Sequence[str]) -> "Constraint":
        """Returns a copy that shards along `axes` only."""
        dims = tuple(tuple(axis for axis in dim if axis in axes) for dim in self.dims_mapping)
        return dataclasses.replace(self, dims_mapping=dims)

    def on(self, mesh: ProcessMesh) -> TensorDistAttr | None:
        """This layout on a stage's mesh, without the axes that it lacks; `None` if it lacks all."""
        if self.axes and self.axes.isdisjoint(mesh.dim_names):
            return None
        partial = {axis: kind for axis, kind in self.partial if axis in mesh.dim_names}
        return TensorDistAttr(mesh, self.only(mesh.dim_names).dims_mapping, partial)


def read_sharding(sharding: Layout, mesh: ProcessMesh, ndim: int) -> TensorDistAttr:
    """Converts a user's layout, a `PartitionSpec` or a list of placements, to a dist attr."""
    if isinstance(sharding, PartitionSpec):
        return TensorDistAttr.from_spec(mesh, sharding, ndim)
    return TensorDistAttr.from_placements(mesh, sharding, ndim)
