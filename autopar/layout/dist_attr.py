"""Dist attrs: how a tensor, and the tensors of an op, lie on a mesh."""

import dataclasses
import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from autopar.errors import LayoutError, unknown_name
from autopar.layout.mesh import ProcessMesh, as_mesh
from autopar.layout.placements import (
    SUM,
    Entry,
    Partial,
    Placement,
    Replicate,
    Shape,
    Shard,
    Span,
    Split,
    are_contiguous,
)

Axis = str | int
DimAxes = Axis | Sequence[Axis] | None


@dataclasses.dataclass(frozen=True, init=False)
class TensorDistAttr:
    """The layout of a tensor on a mesh.

    Args:
        mesh: The devices that hold the tensor.
        dims_mapping: For each tensor dimension, the mesh axes that split it, major first. An
            axis is a name, or as in Paddle a position, with -1 for none.
        partial: The axes along which a sum is pending, or a dict from axis to reduce type.

    >>> from autopar import make_mesh
    >>> print(TensorDistAttr(make_mesh(dp=2, tp=2), ["tp", None], partial=["dp"]))
    [tp, -] sum(dp)
    """

    mesh: ProcessMesh
    ndim: int
    _entries: tuple[Entry, ...]
    """What each axis of the mesh does. An axis of size 1 does nothing."""

    def __init__(
        self,
        mesh: ProcessMesh,
        dims_mapping: Sequence[DimAxes],
        partial: Mapping[Any, str] | Iterable[Axis] = (),
    ) -> None:
        mesh = as_mesh(mesh)
        uses: list[tuple[str, Entry]] = []
        for dim, axes in enumerate(dims_mapping):
            names = tuple(axes) if isinstance(axes, tuple | list) else (axes,)
            names = tuple(_axis_name(mesh, axis) for axis in names if axis not in (None, -1))
            uses += [(name, Split(dim, mesh.axis_size(*names[:i]))) for i, name in enumerate(names)]
        if isinstance(partial, Mapping):
            uses += [(_axis_name(mesh, axis), Partial(kind)) for axis, kind in partial.items()]
        else:
            summed = [partial] if isinstance(partial, str) else partial
            uses += [(_axis_name(mesh, axis), SUM) for axis in summed]
        _check_uses(mesh, uses)
        self._fill(mesh, len(dims_mapping), dict(uses))

    def _fill(self, mesh: ProcessMesh, ndim: int, entries: Mapping[str, Entry]) -> None:
        axes = zip(mesh.dim_names, mesh.shape, strict=True)
        per_axis = tuple(entries.get(axis) if size > 1 else None for axis, size in axes)
        vars(self).update(mesh=mesh, ndim=ndim, _entries=per_axis)

    @classmethod
    def from_placements(
        cls, mesh: ProcessMesh, placements: Sequence[Placement], ndim: int
    ) -> "TensorDistAttr":
        """The attr with one placement per mesh axis. Earlier axes are major."""
        mesh = as_mesh(mesh)
        if len(placements) != len(mesh.shape):
            raise LayoutError(
                f"The mesh {mesh} needs {len(mesh.shape)} placements, one per axis, but got "
                f"{len(placements)}: {list(placements)}."
            )
        dims: list[list[str]] = [[] for _ in range(ndim)]
        partial = {}
        for axis, placement in zip(mesh.dim_names, placements, strict=True):
            match placement:
                case Shard(dim) if -ndim <= dim < ndim:
                    dims[dim].append(axis)
                case Shard():
                    raise LayoutError(f"{placement} does not fit a tensor of {ndim} dimensions.")
                case Partial(kind):
                    partial[axis] = kind
                case Replicate():
                    pass
                case _:
                    raise LayoutError(
                        f"Expected Shard(dim), Replicate() or Partial(), but got {placement!r}."
                    )
        return cls(mesh, dims, partial)

    @classmethod
    def from_spec(cls, mesh: ProcessMesh, spec: PartitionSpec, ndim: int) -> "TensorDistAttr":
        """The attr of a `PartitionSpec`."""
        if len(spec) > ndim:
            raise LayoutError(f"{spec} does not fit a tensor of {ndim} dimensions.")
        if any(axes is PartitionSpec.UNCONSTRAINED for axes in spec):
            raise LayoutError(f"{spec} is not a whole layout. Use None in place of UNCONSTRAINED.")
        return cls(mesh, [*spec, *[None] * (ndim - len(spec))])

    @functools.cached_property
    def dims_mapping(self) -> tuple[tuple[str, ...], ...]:
        """For each tensor dimension, the axes that split it, major first."""
        splits = sorted((e, axis) for axis, e in self._by_axis.items() if isinstance(e, Split))
        return tuple(tuple(a for e, a in splits if e.dim == d) for d in range(self.ndim))

    @functools.cached_property
    def partial(self) -> Mapping[str, str]:
        """The reduce type that is pending along each partial axis."""
        kinds = {a: e.reduce_type for a, e in self._by_axis.items() if isinstance(e, Partial)}
        return types.MappingProxyType(kinds)

    @property
    def placements(self) -> list[Placement]:
        """One placement per mesh axis."""
        found = [Shard(e.dim) if isinstance(e, Split) else e or Replicate() for e in self._entries]
        if self.from_placements(self.mesh, found, self.ndim) != self:
            raise LayoutError(
                f"Placements cannot express {self}: they split a dimension in the mesh's order."
            )
        return found

    @property
    def spec(self) -> PartitionSpec:
        """The `PartitionSpec` of this layout."""
        if self.partial or not all(are_contiguous(self._spans(d)) for d in range(self.ndim)):
            raise LayoutError(f"A PartitionSpec cannot express {self}.")
        return spec_of(self.dims_mapping)

    @property
    def is_replicated(self) -> bool:
        """Whether every device of the mesh holds the whole tensor."""
        return not any(self._entries)

    def local_shape(self, shape: Shape) -> Shape:
        """The shape of each device's shard, padded where a size does not divide."""
        return tuple(-(-size // count) for size, count in zip(shape, self._counts, strict=True))

    @functools.cached_property
    def _by_axis(self) -> dict[str, Entry]:
        return dict(zip(self.mesh.dim_names, self._entries, strict=True))

    @functools.cached_property
    def _counts(self) -> Shape:
        return tuple(self.mesh.axis_size(*axes) for axes in self.dims_mapping)

    def _spans(self, dim: int) -> list[Span]:
        return sorted(
            (entry.outer, size)
            for entry, size in zip(self._entries, self.mesh.shape, strict=True)
            if isinstance(entry, Split) and entry.dim == dim
        )

    def _dim_text(self, dim: int) -> str:
        parts, covered = [], 1
        for axis, (outer, size) in zip(self.dims_mapping[dim], self._spans(dim), strict=True):
            parts += [axis] if outer == covered else [str(outer // covered), axis]
            covered = outer * size
        return "*".join(parts) or "-"

    def __str__(self) -> str:
        dims = ", ".join(self._dim_text(dim) for dim in range(self.ndim))
        return f"[{dims}]" + "".join(f" {kind}({axis})" for axis, kind in self.partial.items())

    def __repr__(self) -> str:
        return f"TensorDistAttr({self} on {self.mesh!r})"


@dataclasses.dataclass(frozen=True)
class OpDistAttr:
    """The devices that run an op, and the layouts in which it takes and gives tensors."""

    mesh: ProcessMesh
    operands: tuple[TensorDistAttr, ...]
    results: tuple[TensorDistAttr, ...]


def _axis_name(mesh: ProcessMesh, axis: Any) -> Any:
    is_position = isinstance(axis, int) and 0 <= axis < len(mesh.shape)
    return mesh.dim_names[axis] if is_position else axis


def _check_uses(mesh: ProcessMesh, uses: list[tuple[str, Entry]]) -> None:
    axes = [axis for axis, _ in uses]
    for axis in axes:
        if axis not in mesh.dim_names:
            raise LayoutError(unknown_name("mesh axis", str(axis), mesh.dim_names))
        if axes.count(axis) > 1:
            raise LayoutError(f"The axis {axis!r} is used twice; it can split one dimension only.")
    kinds = {entry.reduce_type for _, entry in uses if isinstance(entry, Partial)}
    if len(kinds) > 1 and kinds != {"sum", "avg"}:
        raise LayoutError(f"The pending reductions {sorted(kinds)} depend on their order; use one.")


def spec_of(dims_mapping: Iterable[tuple[str, ...]]) -> PartitionSpec:
    """Converts a dims mapping to a `PartitionSpec`."""
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in dims_mapping))
