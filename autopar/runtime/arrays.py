"""The user's arrays: laying them out on their stages, and making them whole again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, make_single_device_sharding

from autopar.ir.program import PINNED
from autopar.layout.attrs import across_stages
from autopar.layout.dist_attr import TensorDistAttr, spec_of
from autopar.layout.mesh import as_jax_mesh
from autopar.layout.topology import is_distributed
from autopar.runtime.shards import assemble, put, to_host, unshared
from autopar.stored_array import StoredArray


class Placer:
    """Converts between one of the user's arrays and its part on each stage that holds it.

    An array that the step does not read has no parts, and stays where it is.
    """

    def __init__(self, attrs: Sequence[TensorDistAttr], is_on_host: bool = False) -> None:
        self._parts = [sharding_of(attr, is_on_host) for attr in attrs]
        self.whole = sharding_of(across_stages(attrs), is_on_host) if attrs else None
        self._own = next((i for i, part in enumerate(self._parts) if part is self.whole), None)

    def is_ready(self, leaf: Any) -> bool:
        """A quick test for the usual case: an array of one stage, just as the last call left it."""
        return len(self._parts) == 1 and getattr(leaf, "sharding", None) is self._parts[0]

    def would_move(self, leaf: Any) -> bool:
        return self.whole is not None and not self._is_placed(leaf)

    def can_exchange(self, leaf: Any) -> bool:
        """Whether `leaf` must move, and is split among devices that can send it directly."""
        is_split = (
            isinstance(leaf, jax.Array) and self.would_move(leaf) and not leaf.is_fully_replicated
        )
        return is_split and not is_distributed()

    def place(self, leaf: Any) -> Any:
        """`leaf` in its layout. If it had to move, donating the result spares the original."""
        if self.whole is None or self._is_placed(leaf):
            return leaf
        return put(unshared(leaf), self.whole)

    def split(self, leaf: Any) -> Sequence[jax.Array]:
        """Each stage's part, which may share memory with `leaf`."""
        if self.is_ready(leaf):
            return (leaf,)
        if not self._is_placed(leaf):
            return [put(leaf, part) for part in self._parts]
        if self._own is not None:
            return [
                leaf if i == self._own else put(unshared(leaf), part)
                for i, part in enumerate(self._parts)
            ]
        return [with_sharding(leaf, part) for part in self._parts]

    def join(self, parts: Sequence[jax.Array]) -> jax.Array:
        """One array over all the stages that hold a part, without a copy."""
        if self._own is not None:
            return parts[self._own]
        return with_sharding(parts[0], self.whole, parts[1:])

    def _is_placed(self, leaf: Any) -> bool:
        given = getattr(leaf, "sharding", None)
        if self.whole is None or not isinstance(given, NamedSharding):
            return False
        return given is self.whole or given.is_equivalent_to(self.whole, leaf.ndim)


def with_sharding(array: jax.Array, sharding: Any, others: Sequence[jax.Array] = ()) -> jax.Array:
    """`array` under a sharding whose shards it, or the `others`, have on the right devices."""
    like = jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=sharding, weak_type=jax.typeof(array).weak_type
    )
    return assemble(like, [array, *others])


def moved(array: jax.Array, is_on_host: bool) -> jax.Array:
    """`array` in the memory of the hosts, or of the same devices."""
    sharding: Any = array.sharding.with_memory_kind(PINNED if is_on_host else "device")
    return put(array, sharding)


def stand_in(like: jax.ShapeDtypeStruct, is_on_host: bool) -> jax.ShapeDtypeStruct:
    """`like` as an argument to plan for, which gives its memory kind and no layout."""
    if not is_on_host:
        return like
    host = make_single_device_sharding(jax.local_devices()[0], memory_kind=PINNED)
    return like.update(sharding=host)


def sharding_of(attr: TensorDistAttr, is_on_host: bool = False) -> NamedSharding:
    """How shards lie in a `jax.Array`: side by side, and partial terms on a new first dimension.

    The mesh is abstract if the machine lacks the devices.
    """
    return _sharding_of(attr, PINNED if is_on_host else None)


@functools.cache
def _sharding_of(attr: TensorDistAttr, memory_kind: str | None) -> NamedSharding:
    mesh = as_jax_mesh(attr.mesh)
    terms = [tuple(attr.partial)] if attr.partial else []
    return NamedSharding(mesh, spec_of([*terms, *attr.dims_mapping]), memory_kind=memory_kind)


def gather(tree: Any) -> Any:
    """`tree` with each array whole, as a NumPy array, whichever stages it lies on.

    PRNG keys have no NumPy form, so they come back as key arrays that are tied to no device.
    With several processes, all must call this together, and each gets the whole tree.
    """

    def whole(leaf: Any) -> Any:
        if isinstance(leaf, StoredArray):
            return leaf[(slice(None),) * len(leaf.shape)]
        return to_host(leaf) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(whole, tree)
