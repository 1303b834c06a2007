"""A tree's leaves as Orbax can store them, and back."""

import collections
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from autopar.errors import ArgumentError, CheckpointError
from autopar.ir import compat
from autopar.ir.program import is_key
from autopar.layout.topology import is_distributed
from autopar.runtime.shards import assemble, is_private, per_shard, put, to_host
from autopar.tracing import trees

_MOST_SHOWN = 3
_PARTIAL = " To read only some leaves, give ap.restore partial=True."
# TensorStore lacks these dtypes, so their values are stored in wider ones.
_WIDER = {"uint2": "uint8", "uint4": "uint8", "float8_e4m3": "float16"}


class Leaves:
    """The leaves of a tree that is saved, or of one to restore. NNX objects count as their state.

    Attributes:
        types: Each leaf's type, by its path.
    """

    def __init__(self, tree: Any) -> None:
        self.values, self._structure, _ = trees.flatten(tree)
        numbered = self._structure.outline(range(len(self.values)))
        # Orbax wants a container at the top.
        numbered = {"value": numbered} if isinstance(numbered, int) else numbered
        self._stored: Any
        found, self._stored = jax.tree.flatten_with_path(numbered)
        self._order = [i for _, i in found]
        paths = {i: dotted(keys) for keys, i in found}
        self.types = {paths[i]: _checked_type(paths[i], x) for i, x in enumerate(self.values)}
        for path, count in collections.Counter(paths.values()).items():
            if count > 1:
                raise ArgumentError(f"{count} leaves have the path {path}. Rename a key of one.")

    def as_stored(self, values: Sequence[Any]) -> Any:
        """The tree that Orbax sees, with these values as its leaves."""
        return self._stored.unflatten([values[i] for i in self._order])

    def rebuild(self, found: Mapping[str, Any]) -> Any:
        """The user's tree, from what Orbax read for each path."""
        pairs = zip(self.types, self.values, strict=True)
        values = [_restored(None if is_empty(x) else found[path], x) for path, x in pairs]
        return self._structure.build(values)[0]

    def require_data(self) -> None:
        for path, leaf in zip(self.types, self.values, strict=True):
            is_deleted = isinstance(leaf, jax.Array) and leaf.is_deleted()
            if is_deleted or isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
                raise ArgumentError(
                    f"{path} holds no data: it was donated to a step, or is only a shape. Save "
                    "what the last step returned."
                )

    def require_own_places(self) -> None:
        """Orbax stores each array under its path, and takes `a/` for `a`."""
        for path in self.types:
            if path.endswith("/") and path[:-1] in self.types:
                raise ArgumentError(
                    f"The leaves {path[:-1]!r} and {path!r} would share one array in a checkpoint. "
                    "Rename a key of one."
                )

    def require_types(
        self, stored: Mapping[str, str], folder: Path, partial: bool, keys_as_data: bool = False
    ) -> None:
        """With `keys_as_data`, `stored` has the type of a key's data, as Orbax's metadata does."""
        own = dict(self.types)
        for path, leaf in zip(self.types, self.values, strict=True):
            if keys_as_data and hasattr(leaf, "dtype") and is_key(leaf.dtype):
                own[path] = type_text(jax.eval_shape(jax.random.key_data, leaf))
        changed = [path for path in own if path in stored and stored[path] != own[path]]
        faults = [f"{path} is {stored[path]} there, but {own[path]} here" for path in changed]
        faults += [f"it lacks {path}" for path in own if path not in stored]
        has_only_more = not faults
        faults += [f"it also has {path}" for path in stored if path not in own and not partial]
        if faults:
            more = f"; and {len(faults) - _MOST_SHOWN} more" if len(faults) > _MOST_SHOWN else ""
            raise CheckpointError(
                f"The checkpoint {folder} is of another model or optimizer: "
                f"{'; '.join(faults[:_MOST_SHOWN])}{more}. Build the tree that was saved, or read "
                f"it as it is with ap.restore(path).{_PARTIAL if has_only_more else ''}"
            )


def dotted(keys: Sequence[Any]) -> str:
    """A leaf's key path as text, such as `params.layers.0.bias`."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")


def host_data(array: Any) -> np.ndarray:
    """An array's contents in NumPy. PRNG keys, which NumPy cannot hold, give their raw data."""
    return np.asarray(jax.random.key_data(array) if is_key(array.dtype) else array)


def _checked_type(path: str, leaf: Any) -> str:
    if isinstance(leaf, str):
        return "str"
    if isinstance(leaf, bool | int | float | complex):
        leaf = np.asarray(leaf)
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    if not is_array or (not is_key(leaf.dtype) and leaf.dtype.kind in "OSUMm"):
        raise ArgumentError(
            f"{path} is a {type(leaf).__name__}, and a checkpoint holds only arrays of numbers, "
            "numbers and strings. Leave it out, as eqx.filter does for Equinox."
        )
    return type_text(leaf)


def type_text(leaf: Any) -> str:
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def is_empty(leaf: Any) -> bool:
    """Whether a leaf has no elements. Orbax refuses those, so only the manifest records them."""
    return 0 in getattr(leaf, "shape", ())


def to_store(leaf: Any) -> Any:
    """A leaf as Orbax takes it. Keys become their data. Host arrays are copied, to write later."""
    if is_empty(leaf):
        return None
    if isinstance(leaf, str):
        return leaf
    wider = _WIDER.get(str(getattr(leaf, "dtype", None)))
    if not isinstance(leaf, jax.Array):
        return np.array(leaf, wider)
    if wider or is_key(leaf.dtype):
        leaf = per_shard((lambda x: x.astype(wider)) if wider else jax.random.key_data, leaf)
    return to_host(leaf) if is_distributed() and is_private(leaf) else leaf


def sharding_to_read(like: Any) -> NamedSharding | None:
    """The layout in which each device reads its own shard. Other leaves go through the host."""
    sharding = getattr(like, "sharding", None)
    is_real = isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, AbstractMesh)
    return sharding if is_real else None


def as_saved(found: Any, types: Mapping[str, str]) -> Any:
    """What Orbax read to the host, with the dtypes that were widened narrow again."""

    def narrow(keys: Any, leaf: Any) -> Any:
        dtype = types.get(dotted(keys), "").split("[")[0]
        return leaf.astype(jnp.dtype(dtype)) if dtype in _WIDER else leaf

    return jax.tree.map_with_path(narrow, found)


def _restored(found: Any, like: Any) -> Any:
    if str(getattr(like, "dtype", None)) in _WIDER and not is_empty(like):
        if isinstance(found, jax.Array):
            found = per_shard(lambda x: x.astype(like.dtype), found)
        else:
            found = found.astype(like.dtype)
    if isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return _on_devices(found, like)
    if isinstance(like, np.ndarray):
        return np.zeros_like(like) if is_empty(like) else np.asarray(found)
    return found if isinstance(like, str) else type(like)(np.asarray(found).item())


def _on_devices(found: Any, like: Any) -> jax.Array:
    sharding = sharding_to_read(like)
    wrap = functools.partial(jax.random.wrap_key_data, dtype=like.dtype)
    if is_empty(like):
        found = jnp.zeros(like.shape, like.dtype)
        return put(found, sharding) if sharding else found
    if is_key(found.dtype):  # Orbax wraps the keys that it saved itself.
        return found
    if is_key(like.dtype) and sharding:
        return assemble(like, [wrap(shard.data) for shard in found.addressable_shards])
    if is_key(like.dtype):
        found = wrap(found)
    elif like.weak_type and not (sharding and is_distributed()):
        found = compat.weakly_typed(jnp.asarray(found))
    if sharding:
        return found
    # An array that was tied to no device must stay so, or `jax.jit` would refuse to move it.
    is_tied = getattr(like, "committed", True) and not isinstance(like.sharding, NamedSharding)
    return jax.device_put(found, like.sharding if is_tied else None)
