"""What users write in a model to place its tensors and to name its parts."""

import contextlib
from typing import Any

import jax

from autopar.errors import ArgumentError, AutoparError, LayoutError
from autopar.ir.annotation import annotate_p
from autopar.ir.origin import users_line
from autopar.layout.attrs import padded_dims
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh, as_mesh, require_devices
from autopar.layout.pin import Layout, Pin, read_sharding
from autopar.runtime.arrays import sharding_of
from autopar.runtime.shards import put, unshared


def shard_tensor(x: Any, mesh: ProcessMesh | jax.sharding.Mesh, placements: Layout) -> Any:
    """`x`, with the same value, laid out on `mesh` by one placement per axis or a `PartitionSpec`.

    Inside a parallelized function this pins a layout, and a sub-mesh also chooses a stage. Under
    plain `jax.jit` it does nothing. On an array it moves the data; a `jax.Array` holds whole
    values, so there its sizes must divide, and `Partial` is held as `Replicate`.

    >>> import numpy as np
    >>> from autopar import Shard, make_mesh
    >>> shard_tensor(np.ones((4, 6)), make_mesh(x=2), [Shard(1)]).addressable_shards[0].data.shape
    (4, 3)
    """
    try:
        shape = _shape_of(x)
        attr = read_sharding(_checked(placements), as_mesh(mesh), len(shape))
        # Under a trace even a constant gives a tracer, and the array's own devices must not count.
        marked = annotate_p.bind(x, pin=Pin.of(attr))
        return marked if isinstance(marked, jax.core.Tracer) else _moved(x, attr, shape)
    except AutoparError as error:
        raise type(error)(f"{users_line()}: {error}") from None


def reshard(x: Any, mesh: ProcessMesh | jax.sharding.Mesh, placements: Layout) -> Any:
    """`x` in another layout, or on another mesh. It does what `shard_tensor` does."""
    return shard_tensor(x, mesh, placements)


def _shape_of(x: Any) -> tuple[int, ...]:
    try:
        return jax.typeof(x).shape
    except TypeError:
        raise ArgumentError(
            f"Expected one array, but got a {type(x).__name__}. For a pytree, use jax.tree.map."
        ) from None


def _checked(placements: Any) -> Layout:
    if not isinstance(placements, jax.sharding.PartitionSpec | list | tuple):
        raise ArgumentError(
            f"Expected a list with a placement for each mesh axis, but got {placements!r}."
        )
    return placements


def _moved(x: Any, attr: TensorDistAttr, shape: tuple[int, ...]) -> jax.Array:
    for dim in padded_dims(attr, shape):
        raise LayoutError(
            f"Dimension {dim} of an array of shape {shape} cannot be split over "
            f"{attr.mesh.axis_size(*attr.dims_mapping[dim])} devices. Split another dimension, or "
            "do this inside the parallelized function, which pads."
        )
    require_devices(attr.mesh)
    return put(unshared(x), sharding_of(TensorDistAttr(attr.mesh, attr.dims_mapping)))


def name_struct(prefix: str) -> Any:
    """Names the ops traced within it, as a context manager or a decorator.

    Names nest, as in `/GPT/Block/`, and repeats under one parent become `Block_1`, `Block_2`.
    """
    if not isinstance(prefix, str) or not prefix.strip() or "/" in prefix:
        raise LayoutError(
            f"name_struct needs a name that is not empty and has no /, not {prefix!r}."
        )
    return _Scope(prefix)


class _Scope(contextlib.ContextDecorator):
    """Can be entered again and again, and within itself, unlike a `jax.named_scope`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._open: list[Any] = []

    def _recreate_cm(self) -> "_Scope":
        return _Scope(self._prefix)

    def __enter__(self) -> None:
        self._open.append(jax.named_scope(self._prefix))
        self._open[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)
