"""The state of a training run, and how a model is taken apart into it."""

import dataclasses
import sys
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import ArgumentError, unknown_name
from autopar.tracing import trees

_PARAMS = "params"
OVERWRITTEN = "_overwrite_with_gradient"
# What Flax's own layers keep beside their weights, and do not train.
_UNTRAINED_COLLECTIONS = ("batch_stats", "cache", "constants", "perturbations", OVERWRITTEN)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tree:
    """The skeleton of a pytree of weights. It holds the leaves that are not arrays (Equinox)."""

    tree: Any
    static: tuple[tuple[int, Any], ...]

    def join(self, params: Any, rest: Any) -> Any:
        parts = (self.tree.flatten_up_to(part) for part in (params, rest) if part is not None)
        leaves = [next((x for x in xs if x is not None), None) for xs in zip(*parts, strict=True)]
        for i, leaf in self.static:
            leaves[i] = leaf
        return self.tree.unflatten(leaves)

    def after(self, model: Any, params: Any, rest: Any, aux: Any) -> tuple[Any, Any, Any]:
        """The model's two parts once the loss function has run, and what is left of `aux`."""
        return params, rest, aux


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Collections:
    """The skeleton of Linen's variables. With `is_guess`, the user did not say which to train."""

    is_one: bool
    is_guess: bool

    def join(self, params: Any, rest: Any) -> Any:
        return {**({_PARAMS: params} if self.is_one else params), **rest}

    def after(self, model: Any, params: Any, rest: Any, aux: Any) -> tuple[Any, Any, Any]:
        given = aux if isinstance(aux, Mapping) else {}
        new = {name: _replacing(name, rest[name], given[name]) for name in rest if name in given}
        left = {name: x for name, x in given.items() if name not in rest}
        return params, {**rest, **new}, left if given else aux

    def require_accounted(self, rest: Any, aux: Any) -> None:
        """Refuses updates nested too deep in `aux`, and floats that would silently stay frozen."""
        for path, _ in jax.tree.leaves_with_path(aux):
            first, *keys = (jax.tree_util.keystr((key,), simple=True) for key in path or [""])
            if first not in rest and (name := next((key for key in keys if key in rest), None)):
                raise ArgumentError(
                    f"aux has {name!r} inside aux{jax.tree_util.keystr(path[:1])}, where it would "
                    "not update the model. Return one dict: loss, {**metrics, **updates}."
                )
        if not self.is_guess:
            return
        for name, tree in rest.items():
            is_known = name in _UNTRAINED_COLLECTIONS or (isinstance(aux, Mapping) and name in aux)
            if not is_known and any(map(_is_float, jax.tree.leaves(tree))):
                raise ArgumentError(
                    f"The model has {name!r} beside 'params', and the loss function returns no new "
                    f"value for it. To train it, pass trainable=['params', {name!r}]; to leave it "
                    "frozen, trainable='params'."
                )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NnxSkeleton:
    """The skeleton of an NNX module, or of a pytree that holds some."""

    graph: Any

    def join(self, params: Any, rest: Any) -> Any:
        return sys.modules["flax.nnx"].merge(self.graph, params, rest, copy=True)

    def after(self, model: Any, params: Any, rest: Any, aux: Any) -> tuple[Any, Any, Any]:
        """Variables that the call added are dropped."""
        nnx = sys.modules["flax.nnx"]
        now = dict(nnx.to_flat_state(nnx.state(model)))
        params, rest = (nnx.map_state(lambda path, _: now[path], part) for part in (params, rest))
        return params, rest, aux


Skeleton = Tree | Collections | NnxSkeleton


def take_apart(model: Any, trainable: Any) -> tuple[Any, Any, Skeleton]:
    """The weights to train, the other arrays, and the skeleton that joins them."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and trees.find_objects(model):
        graph, params, rest = nnx.split(model, nnx.Param if trainable is None else trainable, ...)
        parts: tuple[Any, Any, Skeleton] = params, rest, NnxSkeleton(graph)
    elif trainable is None:
        is_linen = isinstance(model, Mapping) and _PARAMS in model
        parts = _by_collection(model, [_PARAMS], is_guess=True) if is_linen else _by_leaf(model)
    else:
        names = trainable if isinstance(trainable, list | tuple) else [trainable]
        are_keys = isinstance(model, Mapping) and all(name in [*model] for name in names)
        parts = _by_collection(model, names) if are_keys else _by_pattern(model, names)
    if not jax.tree.leaves(parts[0]):
        raise ArgumentError(f"The model, a {type(model).__name__}, has no weights to train.")
    return parts


def _by_collection(
    model: Mapping[str, Any], names: Sequence[str], is_guess: bool = False
) -> tuple[Any, Any, Skeleton]:
    is_one = list(names) == [_PARAMS]
    params = model[_PARAMS] if is_one else {name: model[name] for name in names}
    rest = {name: tree for name, tree in model.items() if name not in names}
    return params, rest, Collections(is_one, is_guess)


def _by_pattern(model: Any, patterns: Sequence[Any]) -> tuple[Any, Any, Skeleton]:
    """Trains the float arrays that a pattern names, or that lie under a path that it names."""
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError(
            "Unless the model is an NNX module, trainable takes keys of its dict, or patterns over "
            f"its paths, such as '*.lora_*'. It got {patterns!r:.80}."
        )
    paths = [".".join(path) for path, _ in trees.with_paths(model, set())]
    chosen = set[int]()
    for pattern in patterns:
        texts = pattern, f"{pattern}.*"
        named = {i for i, path in enumerate(paths) if any(fnmatchcase(path, x) for x in texts)}
        if not named:
            keys = dict.fromkeys(path.partition(".")[0] for path in paths)
            raise ArgumentError(
                f"trainable: {unknown_name('key', pattern, keys)} As a pattern, it matches none of "
                f"the paths, such as {', '.join(paths[:2])}."
            )
        chosen |= named
    if isinstance(model, Mapping) and (others := {*model}.intersection(_UNTRAINED_COLLECTIONS)):
        raise ArgumentError(
            f"With patterns in trainable, the collection {min(others)!r} could not be updated. Put "
            "the weights to train in a collection of their own, and give trainable its name."
        )
    return _by_leaf(model, chosen)


def _by_leaf(model: Any, chosen: Collection[int] | None = None) -> tuple[Any, Any, Skeleton]:
    """Trains the float arrays among the leaves at the `chosen` positions, or among all."""
    tree: Any
    leaves, tree = jax.tree.flatten(model)
    # In a module a Python number is a setting, such as a rate of dropout.
    leaves = [jnp.asarray(x) if type(x) is float and not callable(model) else x for x in leaves]
    static = tuple((i, leaf) for i, leaf in enumerate(leaves) if not hasattr(leaf, "dtype"))
    params = [
        x if _is_float(x) and (chosen is None or i in chosen) else None
        for i, x in enumerate(leaves)
    ]
    pairs = zip(leaves, params, strict=True)
    others = [x if hasattr(x, "dtype") and param is None else None for x, param in pairs]
    rest = tree.unflatten(others) if any(x is not None for x in others) else None
    return tree.unflatten(params), rest, Tree(tree, static)


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, np.inexact)


def _replacing(name: str, old: Any, new: Any) -> Any:
    before, after = (
        {jax.tree_util.keystr(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(tree)}
        for tree in (old, new)
    )
    for path in sorted({*before, *after}):
        if before.get(path) != after.get(path):
            raise ArgumentError(
                f"The loss function returns a new {name!r} in which {name}{path} has the shape "
                f"{after.get(path)}, but in the model it has {before.get(path)}."
            )
    return jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """All that a run needs to go on. It comes from `Engine.init`, and is a pytree.

    Attributes:
        params: The weights that are trained.
        model_state: The model's other arrays, such as batch statistics and NNX's random streams.
        opt_state: The optimizer's, with any merged gradients and loss scale.
        step: How many batches it has been trained on, as a Python integer.
        key: The key from which each step's is derived.
    """

    params: Any
    model_state: Any
    opt_state: Any
    step: int
    key: jax.Array
    _skeleton: Skeleton = dataclasses.field(metadata={"static": True})

    @property
    def model(self) -> Any:
        """The model as the loss function takes it, over the same arrays."""
        return self._skeleton.join(self.params, self.model_state)

    def __repr__(self) -> str:
        size = sum(leaf.size for leaf in jax.tree.leaves(self.params))
        return f"TrainState(step={self.step}, {size:,} weights)"
