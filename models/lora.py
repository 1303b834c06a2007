"""LoRA for the `nn.Dense` layers of any Linen model: `x @ W` gains `SCALE * x @ A @ B`."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

SCALE = 2.0
"""What others call alpha over the rank."""
Tree = dict[str, Any]


class LayerError(ValueError):
    """An adapter was asked for a layer that the model lacks."""


def init_lora(key: jax.Array, params: Tree, rank: int, layers: Collection[str]) -> Tree:
    """Float32 adapters for the layers with these names. They start as no change."""
    kernels = {
        p[:-1]: x for p, x in traverse_util.flatten_dict(params).items() if p[-1] == "kernel"
    }
    names = {path[-1] for path in kernels}
    if unknown := sorted(set(layers) - names):
        raise LayerError(
            f"The model has no layer {unknown[0]!r}. It has {', '.join(sorted(names))}."
        )
    adapters = {}
    for i, path in enumerate(sorted(path for path in kernels if path[-1] in layers)):
        inputs, outputs = kernels[path].shape
        a = jax.random.normal(jax.random.fold_in(key, i), (inputs, rank)) * (3 * inputs) ** -0.5
        adapters[path] = {"a": a, "b": jnp.zeros((rank, outputs))}
    return traverse_util.unflatten_dict(adapters)


def adapted(adapters: Tree) -> contextlib.AbstractContextManager[Any]:
    """A context in which the model's layers use their adapters."""
    found = traverse_util.flatten_dict(adapters)

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result = call(*args, **kwargs)
        if context.method_name != "__call__" or (*context.module.path, "a") not in found:
            return result
        a, b = (found[*context.module.path, name].astype(result.dtype) for name in "ab")
        return result + SCALE * (args[0] @ a) @ b

    return nn.intercept_methods(intercept)


@dataclasses.dataclass(frozen=True)
class Merged:
    """A weight with its adapter, if it has one, to be added on the host when it is fetched.

    The sum is float32, since 16 bits would round much of a small change away.
    """

    weight: Any
    a: Any = None
    b: Any = None
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def fetch(self, to_host: Callable[[Any], np.ndarray] = np.asarray) -> np.ndarray:
        weight = to_host(self.weight).astype(np.float32)
        return weight if self.a is None else weight + SCALE * to_host(self.a) @ to_host(self.b)


def merged(params: Tree, adapters: Tree) -> Any:
    """The parameters as `Merged` leaves, so that a large model is merged one weight at a time."""
    found = traverse_util.flatten_dict(adapters)

    def leaf(path: tuple[Any, ...], weight: Any) -> Merged:
        factors = (found.get((*path[:-1], name)) for name in "ab" if path[-1] == "kernel")
        return Merged(weight, *factors)

    return traverse_util.path_aware_map(leaf, params)
