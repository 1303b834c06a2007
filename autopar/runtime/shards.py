"""Arrays shard by shard, which works alike in one process and in several."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from autopar.ir import compat
from autopar.ir.program import PINNED, is_key
from autopar.layout.mesh import ProcessMesh
from autopar.layout.topology import is_distributed
from autopar.runtime.dispatch import wait_for_jobs
from autopar.stored_array import StoredArray

Box = tuple[tuple[int, int], ...]
"""A block of an array: its start and end along each dimension."""


@functools.cache
def is_local(mesh: ProcessMesh) -> bool:
    """Whether this process has a device in `mesh`."""
    return any(jax.devices()[i].process_index == jax.process_index() for i in mesh.process_ids)


def assemble(like: Any, arrays: Sequence[jax.Array | None]) -> jax.Array:
    """An array with the type and sharding of `like`, from the shards of `arrays`, uncopied."""
    return from_shards(like, shards_of(arrays))


def shards_of(arrays: Sequence[jax.Array | None]) -> dict[Any, jax.Array]:
    return {s.device: s.data for x in arrays if x is not None for s in x.addressable_shards}


def from_shards(like: Any, shards: Mapping[Any, jax.Array]) -> jax.Array:
    """JAX's function spends most of its time on the array's type, so that is made only once."""
    ordered = [shards[device] for device in _local_devices(like.sharding)]
    known = _known_types(like.shape, like.dtype, like.sharding)
    if known:
        constructor, aval = known
        array = constructor(aval, like.sharding, ordered, committed=True)
    else:
        array = jax.make_array_from_single_device_arrays(
            like.shape, like.sharding, ordered, dtype=like.dtype
        )
        if not is_key(like.dtype):
            known += type(array), jax.typeof(array)
    return with_weak_type(array) if getattr(like, "weak_type", False) else array


@functools.lru_cache(maxsize=4096)
def _known_types(shape: Any, dtype: Any, sharding: NamedSharding) -> list[Any]:
    """A place for the class and the aval of such an array."""
    return []


def with_weak_type(array: jax.Array) -> jax.Array:
    """The same memory, with the type that a Python scalar has."""
    if (aval := jax.typeof(array)).weak_type:
        return array
    shards = [shard.data for shard in array.addressable_shards]
    constructor: Any = type(array)  # JAX's functions would copy, on all of the array's devices.
    return constructor(aval.update(weak_type=True), array.sharding, shards, committed=True)


@functools.lru_cache(maxsize=1024)
def _local_devices(sharding: NamedSharding) -> list[Any]:
    return [
        device for device in sharding.mesh.devices.flat if device in sharding.addressable_devices
    ]


def put(leaf: Any, sharding: NamedSharding) -> jax.Array:
    """`leaf` in another sharding. With several processes, all must call this together."""
    if _is_pinned_on_cpu(leaf) and leaf.sharding != sharding:
        has_same_shards = boxes_of(leaf.sharding, leaf.shape) == boxes_of(sharding, leaf.shape)
        leaf = unshared(leaf) if has_same_shards else to_host(leaf)
    if not isinstance(leaf, StoredArray) and not is_distributed():
        return jax.device_put(leaf, sharding)
    if not isinstance(leaf, StoredArray | jax.Array | np.ndarray):
        leaf = np.asarray(leaf)
    dtype = leaf.dtype if is_key(leaf.dtype) else jax.dtypes.canonicalize_dtype(leaf.dtype)
    wanted = boxes_of(sharding, leaf.shape)
    if isinstance(leaf, jax.Array) and not is_private(leaf):
        leaf = leaf if _is_at_hand(leaf, wanted) else to_host(leaf)
    kind, devices = sharding.memory_kind, _local_devices(sharding)
    local = [
        jax.device_put(
            unshared(_read(leaf, wanted[d])), make_single_device_sharding(d, memory_kind=kind)
        )
        for d in devices
    ]
    return assemble(jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding), local)


def unshared(leaf: Any) -> Any:
    """A copy of `leaf` where it lies.

    `device_put` to another sharding reuses the buffers that are already on the right device, even
    under `may_alias=False`.
    """
    if not isinstance(leaf, jax.Array):
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
    is_pinned = _is_pinned_on_cpu(leaf)
    if is_pinned and len(leaf.sharding.device_set) == 1 and leaf.is_fully_addressable:
        copy = jax.device_put(np.array(leaf), leaf.sharding)
        return with_weak_type(copy) if leaf.weak_type else copy
    if leaf.is_fully_addressable and not is_pinned:
        return jax.device_put(leaf, leaf.sharding, may_alias=False)
    return assemble(leaf, [unshared(shard.data) for shard in leaf.addressable_shards])


def _is_pinned_on_cpu(leaf: Any) -> bool:
    """JAX 0.12 can neither slice nor copy a program's pinned result on a CPU, but NumPy can."""
    is_pinned = isinstance(leaf, jax.Array) and leaf.sharding.memory_kind == PINNED
    return is_pinned and jax.default_backend() == "cpu" and not is_key(leaf.dtype)


def to_host(leaf: jax.Array) -> Any:
    """The whole array, tied to no device. With several processes, all must call this together."""
    if is_key(leaf.dtype):
        data = jnp.asarray(to_host(per_shard(jax.random.key_data, leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    if is_private(leaf):
        return np.array(leaf)  # A view would pin the device's buffer, and block its donation.
    whole = np.zeros(leaf.shape, leaf.dtype)
    held = _by_process(boxes_of(leaf.sharding, leaf.shape))
    sizes = [sum(math.prod(b - a for a, b in box) for box in boxes) for boxes in held]
    is_at_hand = all(size == leaf.size for size in sizes)
    # On GPUs replicas can differ by rounding, so the bytes of two must never be merged.
    for shard in leaf.addressable_shards:
        if is_at_hand or shard.replica_id == 0:
            whole[shard.index] = np.asarray(shard.data)
    if is_at_hand:
        return whole
    merged = _across_processes(whole.reshape(-1).view(np.uint8), _largest)
    return merged.view(leaf.dtype).reshape(leaf.shape)


def from_all_processes(data: np.ndarray) -> np.ndarray:
    """Each process's `data`, stacked."""
    return _across_processes(data, _stacked)


def _largest(x: jax.Array) -> jax.Array:
    return x.max(0)


def _stacked(x: jax.Array) -> jax.Array:
    return x


def _across_processes(data: np.ndarray, combine: Any) -> np.ndarray:
    firsts = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(firsts), ("process",))
    rows = NamedSharding(mesh, PartitionSpec("process"))
    like = jax.ShapeDtypeStruct((len(firsts), *data.shape), data.dtype, sharding=rows)
    wait_for_jobs()
    with compat.no_ambient_mesh():
        stacked = assemble(like, [jax.device_put(data[None], jax.local_devices()[0])])
        combined = jax.jit(combine, out_shardings=NamedSharding(mesh, PartitionSpec()))(stacked)
    return np.array(combined.addressable_shards[0].data)


def is_private(leaf: jax.Array) -> bool:
    """Whether this process made the array for itself. All processes know one that is on a mesh."""
    return not is_distributed() or not isinstance(leaf.sharding, NamedSharding)


def per_shard(fn: Callable[[jax.Array], jax.Array], leaf: jax.Array) -> jax.Array:
    """An elementwise `fn` of an array, of which this process may hold a part or nothing."""
    if is_private(leaf):
        return fn(leaf)
    like = jax.eval_shape(fn, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    local = [fn(shard.data) for shard in leaf.addressable_shards]
    return assemble(jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=leaf.sharding), local)


def boxes_of(sharding: Any, shape: tuple[int, ...]) -> dict[Any, Box]:
    """The start and end along each dimension of each device's shard."""
    return {
        device: tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))
        for device, index in sharding.devices_indices_map(shape).items()
    }


def _by_process(boxes: dict[Any, Box]) -> list[set[Box]]:
    processes = range(jax.process_count())
    return [{box for d, box in boxes.items() if d.process_index == i} for i in processes]


def _contains(outer: Box, inner: Box) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


def within(inner: Box, outer: Box) -> Box:
    """`inner`, counted from the start of `outer`."""
    return tuple((a - start, b - start) for (a, b), (start, _) in zip(inner, outer, strict=True))


def _is_at_hand(leaf: jax.Array, wanted: dict[Any, Box]) -> bool:
    """Whether every process has all the shards that its devices want."""
    held = _by_process(boxes_of(leaf.sharding, leaf.shape))
    return all(any(_contains(h, box) for h in held[d.process_index]) for d, box in wanted.items())


def _read(leaf: Any, box: Box) -> Any:
    if isinstance(leaf, jax.Array) and not is_private(leaf):
        held = boxes_of(leaf.sharding, leaf.shape)
        shard = next(s for s in leaf.addressable_shards if _contains(held[s.device], box))
        leaf, box = shard.data, within(box, held[shard.device])
    if isinstance(leaf, jax.Array) and leaf.shape == tuple(b - a for a, b in box):
        return leaf
    return leaf[tuple(slice(*span) for span in box)]


def with_zeros(like: Any, shards: Mapping[Any, jax.Array]) -> jax.Array:
    """An array of the type of `like`, whose shards are `shards`, and zeros on the other devices."""
    zeros = jnp.zeros if is_key(like.dtype) else np.zeros
    shape = like.sharding.shard_shape(like.shape)
    missing = like.sharding.addressable_devices - {*shards}
    # The copy is JAX's own memory. It could not update that of NumPy in place.
    added = {d: unshared(jax.device_put(zeros(shape, like.dtype), d)) for d in missing}
    return from_shards(like, {**shards, **added})
