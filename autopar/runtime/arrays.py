"""The user's arrays: laying them out on their stages, and making them whole again."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from autopar.ir.program import Value
from autopar.layout.dist_attr import TensorDistAttr, across_stages
from autopar.layout.mesh import ProcessMesh

jax_mesh = functools.cache(ProcessMesh.to_jax)


@dataclasses.dataclass(frozen=True)
class Placer:
    """Converts between one of the user's arrays and its part on each stage that holds it."""

    value: Value
    whole: NamedSharding
    parts: tuple[NamedSharding, ...]

    @staticmethod
    def of(value: Value, attrs: Sequence[TensorDistAttr]) -> "Placer":
        whole, *parts = (_sharding(attr) for attr in (across_stages(attrs), *attrs))
        return Placer(value, whole, tuple(parts))

    def is_placed(self, leaf: Any) -> bool:
        if not isinstance(leaf, jax.Array):
            return False
        given = leaf.sharding
        return given is self.whole or given.is_equivalent_to(self.whole, self.value.ndim)

    def place(self, leaf: Any) -> jax.Array:
        """`leaf` in its layout. If it had to move, donating the result spares the original."""
        return leaf if self.is_placed(leaf) else jax.device_put(unshared(leaf), self.whole)

    def split(self, leaf: Any) -> Sequence[jax.Array]:
        """Each stage's part, which may share memory with `leaf`."""
        if not self.is_placed(leaf):
            return jax.device_put([leaf] * len(self.parts), list(self.parts))
        if len(self.parts) == 1:
            return [leaf]
        shards = {shard.device: shard.data for shard in leaf.addressable_shards}
        return [
            self._assemble(part, [shards[d] for d in part.mesh.devices.flat]) for part in self.parts
        ]

    def join(self, parts: Sequence[jax.Array]) -> jax.Array:
        """One array over all the stages that hold a part, without a copy."""
        if len(parts) == 1:
            return parts[0]
        if self.value.weak_type:  # Assembling would drop the weak type, and so cause a new trace.
            return jax.device_put(parts[0], self.whole)
        return self._assemble(self.whole, [s.data for p in parts for s in p.addressable_shards])

    def _assemble(self, sharding: NamedSharding, shards: Sequence[jax.Array]) -> jax.Array:
        return jax.make_array_from_single_device_arrays(self.value.shape, sharding, shards)


@functools.cache
def _sharding(attr: TensorDistAttr) -> NamedSharding:
    return NamedSharding(jax_mesh(attr.mesh), attr.spec)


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
        if not isinstance(leaf, jax.Array):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = jnp.asarray(np.array(jax.random.key_data(leaf)))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return np.array(leaf)  # A view would pin the device's buffer, and block its donation.

    return jax.tree.map(whole, tree)
