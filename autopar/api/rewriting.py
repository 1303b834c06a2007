"""Wraps a function of pytrees and NNX objects, so that a rewrite of its jaxpr runs in its place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autopar.api import trees


def rewritten(
    fn: Callable[..., Any], run: Callable[[Any, Sequence[Any]], Sequence[Any]]
) -> Callable[..., Any]:
    """`run` takes the jaxpr and its arrays. Leaves that are no arrays pass around it."""

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        made: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            (args, kwargs), objects = structure.build(_refill(leaves, arrays), inner=True)
            made[:] = trees.flatten((fn(*args, **kwargs),), objects)
            return list(filter(_is_array, made[0]))

        with trees.tracking_objects():
            leaves, structure, _ = trees.flatten((args, kwargs))
            arrays = list(filter(_is_array, leaves))
            jaxpr = jax.make_jaxpr(flat)(*arrays)
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                results = run(jaxpr, arrays)
            return made[1].build(_refill(made[0], results), inner=False)[0][0]

    return wrapped


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _refill(leaves: list[Any], arrays: Any) -> list[Any]:
    fresh = iter(arrays)
    return [next(fresh) if _is_array(leaf) else leaf for leaf in leaves]
