"""What reading and writing a `jax.Ref` computes, as pure functions of its contents."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autopar.errors import UnsupportedError

ACCESSES = ("get", "swap", "addupdate")


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def access(name: str, tree: Any, source: str) -> Callable[..., list[Any]]:
    """One of the `ACCESSES`, from the contents and its other operands.

    It returns the new contents, and then the equation's results.
    """

    def run(contents: Any, *operands: Any) -> list[Any]:
        count = int(name != "get")
        indexers = jax.tree.unflatten(tree, operands[count:])
        if not all(hasattr(indexer, "indices") for indexer in indexers):
            raise UnsupportedError(f"{source}: this reshapes or casts a ref. Read it, and do that.")
        indices, views = [*map(_as_index, indexers)], [contents]
        for index in indices:
            views.append(views[-1][index] if index else views[-1])
        old = views.pop()
        if name == "get":
            return [contents, old]
        new, adds = operands[0], name == "addupdate"
        for view, index in zip(reversed(views), reversed(indices), strict=True):
            if index:  # As in JAX, a lone index is clamped, and an array of them may repeat.
                mode = None if any(getattr(x, "ndim", 0) for x in index) else "clip"
                new = (view.at[index].add if adds else view.at[index].set)(new, mode=mode)
                adds = False
        new = contents + new if adds else new
        new = new if jax.typeof(new) == jax.typeof(contents) else jnp.asarray(new, contents.dtype)
        return [new, old] if name == "swap" else [new]

    return run


def _as_index(indexer: Any) -> Sequence[Any]:
    """An index as for an array, which is empty if it takes the whole of it."""

    def entry(index: Any) -> Any:
        if not isinstance(getattr(index, "start", None), int):
            return index
        return slice(index.start, index.start + index.size * index.stride, index.stride)

    entries = tuple(map(entry, indexer.indices))
    pairs = zip(entries, indexer.shape, strict=True)
    is_whole = all(isinstance(x, slice) and x == slice(0, size, 1) for x, size in pairs)
    return () if is_whole else entries
