"""Dist attrs: how a tensor, and the tensors of an op, lie on a mesh."""

import dataclasses
import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from autopar.errors import LayoutError, unknown_name
from autopar.layout.mesh import ProcessMesh, join_stages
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
    divide_evenly,
)

DimAxes = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True, init=False)
class TensorDistAttr:
    """The layout of a tensor on a mesh.

    Args:
        mesh: The devices that hold the tensor.
        dims_mapping: For each tensor dimension, the mesh axes that split it, major first.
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
        partial: Mapping[str, str] | Iterable[str] = (),
    ) -> None:
        uses: list[tuple[str, Entry]] = []
        for dim, axes in enumerate(dims_mapping):
            names = tuple(axes) if isinstance(axes, tuple | list) else (axes,)
            names = tuple(name for name in names if name is not None)
            uses += [(name, Split(dim, mesh.axis_size(*names[:i]))) for i, name in enumerate(names)]
        if isinstance(partial, Mapping):
            uses += [(axis, Partial(kind)) for axis, kind in partial.items()]
        else:
            uses += [(axis, SUM) for axis in ([partial] if isinstance(partial, str) else partial)]
        _check_uses(mesh, uses)
        self._fill(mesh, len(dims_mapping), dict(uses))

    def _fill(self, mesh: ProcessMesh, ndim: int, entries: Mapping[str, Entry]) -> None:
        axes = zip(mesh.dim_names, mesh.shape, strict=True)
        vars(self).update(
            mesh=mesh, ndim=ndim, _entries=tuple(entries.get(a) if n > 1 else None for a, n in axes)
        )

    @classmethod
    def from_placements(
        cls, mesh: ProcessMesh, placements: Sequence[Placement], ndim: int
    ) -> "TensorDistAttr":
        """The attr with one placement per mesh axis. Earlier axes are major."""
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
        return cls(mesh, [*spec, *[None] * (ndim - len(spec))])

    @functools.cached_property
    def dims_mapping(self) -> tuple[tuple[str, ...], ...]:
        """For each tensor dimension, the axes that split it, major first."""
        splits = sorted((e, axis) for axis, e in self._by_axis.items() if isinstance(e, Split))
        return tuple(tuple(a for e, a in splits if e.dim == d) for d in range(self.ndim))

    @functools.cached_property
    def partial(self) -> Mapping[str, str]:
        """The reduce type that is pending along each partial axis."""
        entries = self._by_axis.items()
        return types.MappingProxyType(
            {a: e.reduce_type for a, e in entries if isinstance(e, Partial)}
        )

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
        """The shape of each device's piece, padded where a size does not divide."""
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


# The functions below serve the passes, and stay off the public class.


@functools.lru_cache(maxsize=1 << 14)
def attr_of(mesh: ProcessMesh, ndim: int, entries: tuple[Entry, ...] = ()) -> TensorDistAttr:
    """The attr with one entry per mesh axis, or replicated. Equal attrs are mostly one object."""
    attr: Any = object.__new__(TensorDistAttr)
    attr._fill(mesh, ndim, dict(zip(mesh.dim_names, entries, strict=False)))
    return attr


def entries_of(attr: TensorDistAttr) -> tuple[Entry, ...]:
    """What each axis of the mesh does with the tensor."""
    return attr._entries


def spec_of(dims_mapping: Iterable[tuple[str, ...]]) -> PartitionSpec:
    """A dims mapping as JAX spells it."""
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in dims_mapping))


def entry_of(attr: TensorDistAttr, axis: str) -> Entry:
    """What `axis` does with the tensor."""
    return attr._by_axis.get(axis)


def with_entries(attr: TensorDistAttr, changes: Mapping[str, Entry]) -> TensorDistAttr:
    """`attr` with some axes doing something else."""
    entries = tuple(changes.get(axis, entry) for axis, entry in attr._by_axis.items())
    return attr_of(attr.mesh, attr.ndim, entries)


def on_mesh(attr: TensorDistAttr, mesh: ProcessMesh) -> TensorDistAttr:
    """The same layout on another mesh, matching axes by name."""
    return attr_of(mesh, attr.ndim, tuple(entry_of(attr, axis) for axis in mesh.dim_names))


def spans_of(attr: TensorDistAttr, dim: int) -> list[Span]:
    """The spans of a dimension, in the order of its `dims_mapping`."""
    return attr._spans(dim)


def padded_dims(attr: TensorDistAttr, shape: Shape) -> list[int]:
    """The dimensions whose pieces end in padding. Padding holds arbitrary values."""
    return [dim for dim, count in enumerate(attr._counts) if shape[dim] % count]


def fits(attr: TensorDistAttr, shape: Shape) -> bool:
    """Whether a tensor of `shape` can have this layout. Only consecutive pieces can be padded."""
    spans = [attr._spans(dim) for dim in range(attr.ndim)]
    return all(are_contiguous(c) or divide_evenly(n, c) for n, c in zip(shape, spans, strict=True))


def storable(attr: TensorDistAttr, shape: Shape) -> TensorDistAttr:
    """The nearest layout that a `jax.Array` can have: no partial axes, strides or padding."""
    if attr.is_replicated:
        return attr
    dims: list[tuple[str, ...]] = list(attr.dims_mapping)
    for dim in padded_dims(attr, shape):
        axes, dims[dim] = dims[dim], ()
        for other, size in enumerate(shape):
            if size % attr.mesh.axis_size(*dims[other], *axes) == 0:
                dims[other] += axes
                break
    return TensorDistAttr(attr.mesh, dims)


def across_stages(attrs: Sequence[TensorDistAttr]) -> TensorDistAttr:
    """The layout of an array that several stages hold, each in the same way."""
    if len(attrs) == 1:
        return attrs[0]
    return on_mesh(attrs[0], join_stages([attr.mesh for attr in attrs]))
