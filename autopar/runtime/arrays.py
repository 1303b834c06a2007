"""The user's arrays: laying them out on their stages, and making them whole again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from autopar.ir.program import is_key
from autopar.layout.attrs import across_stages
from autopar.layout.dist_attr import TensorDistAttr, spec_of
from autopar.layout.placements import Shape
from autopar.runtime.stored import StoredArray


class Placer:
    """Converts between one of the user's arrays and its part on each stage that holds it.

    An array that the step does not read has no parts, and stays where it is.
    """

    def __init__(self, attrs: Sequence[TensorDistAttr]) -> None:
        self._parts = [sharding_of(attr) for attr in attrs]
        self._whole = sharding_of(across_stages(attrs)) if attrs else None
        self._own = next((i for i, part in enumerate(self._parts) if part is self._whole), None)

    def would_move(self, leaf: Any) -> bool:
        return self._whole is not None and not self._is_placed(leaf)

    def place(self, leaf: Any) -> Any:
        """`leaf` in its layout. If it had to move, donating the result spares the original."""
        if self._whole is None or self._is_placed(leaf):
            return leaf
        return _put(unshared(leaf), self._whole)

    def split(self, leaf: Any) -> Sequence[jax.Array]:
        """Each stage's part, which may share memory with `leaf`."""
        if not self._is_placed(leaf):
            return [_put(leaf, part) for part in self._parts]
        if self._own is not None:
            return [
                leaf if i == self._own else jax.device_put(unshared(leaf), part)
                for i, part in enumerate(self._parts)
            ]
        return [assemble(leaf.shape, part, [leaf]) for part in self._parts]

    def join(self, parts: Sequence[jax.Array]) -> jax.Array:
        """One array over all the stages that hold a part, without a copy."""
        if self._own is not None:
            return parts[self._own]
        if jax.typeof(parts[0]).weak_type:  # Assembling would drop that, and cause a new trace.
            return jax.device_put(parts[0], self._whole)
        return assemble(parts[0].shape, self._whole, parts)

    def _is_placed(self, leaf: Any) -> bool:
        given = getattr(leaf, "sharding", None)
        if self._whole is None or not isinstance(given, NamedSharding):
            return False
        return given is self._whole or given.is_equivalent_to(self._whole, leaf.ndim)


def _put(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if isinstance(leaf, StoredArray):
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)
    return jax.device_put(leaf, sharding)


def assemble(shape: Shape, sharding: Any, arrays: Sequence[jax.Array]) -> jax.Array:
    """An array from the shards of `arrays` that lie on the devices of `sharding`."""
    shards = {shard.device: shard.data for array in arrays for shard in array.addressable_shards}
    ordered = [shards[device] for device in sharding.mesh.devices.flat]
    return jax.make_array_from_single_device_arrays(shape, sharding, ordered)


@functools.cache
def sharding_of(attr: TensorDistAttr) -> NamedSharding:
    """How pieces lie in a `jax.Array`: side by side, and partial terms on a new first dimension.

    The mesh is abstract if the machine lacks the devices.
    """
    mesh: Any = AbstractMesh(attr.mesh.shape, attr.mesh.dim_names)
    if max(attr.mesh.process_ids) < jax.device_count():
        mesh = attr.mesh.to_jax()
    terms = [tuple(attr.partial)] if attr.partial else []
    return NamedSharding(mesh, spec_of([*terms, *attr.dims_mapping]))


def unshared(leaf: Any) -> Any:
    """A copy of `leaf` where it lies.

    `device_put` to another sharding reuses the buffers that are already on the right device, even
    under `may_alias=False`.
    """
    if isinstance(leaf, jax.Array):
        return jax.device_put(leaf, leaf.sharding, may_alias=False)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def gather(tree: Any) -> Any:
    """`tree` with each array whole, as a NumPy array, whichever stages it lies on.

    PRNG keys have no NumPy form, so they come back as key arrays that are tied to no device.
    """

    def whole(leaf: Any) -> Any:
        if isinstance(leaf, StoredArray):
            return leaf[(slice(None),) * len(leaf.shape)]
        if not isinstance(leaf, jax.Array):
            return leaf
        if is_key(leaf.dtype):
            data = jnp.asarray(np.array(jax.random.key_data(leaf)))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return np.array(leaf)  # A view would pin the device's buffer, and block its donation.

    return jax.tree.map(whole, tree)
