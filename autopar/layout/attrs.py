"""Helpers that read and change a `TensorDistAttr` axis by axis, kept off the public class."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh, join_stages
from autopar.layout.placements import Entry, Shape, Span, are_contiguous, divide_evenly


@functools.lru_cache(maxsize=1 << 14)
def attr_of(mesh: ProcessMesh, ndim: int, entries: tuple[Entry, ...] = ()) -> TensorDistAttr:
    """The attr with one entry per mesh axis, or replicated. Equal attrs are mostly one object."""
    attr: Any = object.__new__(TensorDistAttr)
    attr._fill(mesh, ndim, dict(zip(mesh.dim_names, entries, strict=False)))
    return attr


def entries_of(attr: TensorDistAttr) -> tuple[Entry, ...]:
    """What each axis of the mesh does with the tensor."""
    return attr._entries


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
    """The dimensions whose shards end in padding. Padding holds arbitrary values."""
    return [dim for dim, count in enumerate(attr._counts) if shape[dim] % count]


def fits(attr: TensorDistAttr, shape: Shape) -> bool:
    """Whether a tensor of `shape` can have this layout. Only consecutive shards can be padded."""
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
    """The layout of an array that several stages hold.

    It spans their joined mesh if they are slices of one along `pp`. Otherwise it is the layout on a
    stage that has all of the devices, or else on the first stage.
    """
    joined = len(attrs) > 1 and join_stages([attr.mesh for attr in attrs])
    if joined:
        return on_mesh(attrs[0], joined)
    devices = {device for attr in attrs for device in attr.mesh.process_ids}
    return next((attr for attr in attrs if attr.mesh.size == len(devices)), attrs[0])
