"""Flattens arguments and results to arrays, and rebuilds them.

A step can mutate Flax NNX objects, and those can share variables. So they are flattened together
as one NNX graph, and keep their identity.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autopar.stored_array import StoredArray

Path = tuple[str, ...]
_TAG = "autopar"


def _nnx() -> Any:
    """The NNX module, if the user imported it. If not, no argument can be an NNX object."""
    return sys.modules.get("flax.nnx")


def tracking_objects() -> contextlib.AbstractContextManager[Any]:
    """A context in which `Structure.build` can update, in place, the objects `flatten` tracked."""
    return nnx.update_context(_TAG) if (nnx := _nnx()) else contextlib.nullcontext()


class Flattening(NamedTuple):
    """How a step's arguments and results are read.

    Attributes:
        filters: Whether leaves that are not arrays are static, as under `eqx.filter_jit`.
        mutates: Whether NNX objects are updated in place, as under `nnx.jit`, or are plain pytrees,
            as under `jax.jit`. `None` is the first, where the user did not say.
    """

    filters: bool = False
    mutates: bool | None = None


_AS_NNX_JIT = Flattening()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf that belongs to the tree's structure. Its type tells `1` from `True`."""

    kind: type
    value: Any


def _with_statics(tree: Any, objects: Collection[int]) -> Any:
    """`tree` with its other leaves than arrays and `objects` made part of its structure."""
    arrays = (jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.generic, StoredArray)

    def hidden(leaf: Any) -> Any:
        return (
            leaf if isinstance(leaf, arrays) or id(leaf) in objects else _Static(type(leaf), leaf)
        )

    return jax.tree.map(hidden, tree, is_leaf=lambda node: id(node) in objects)


def _without_statics(tree: Any, objects: Collection[int]) -> Any:
    def is_leaf(node: Any) -> bool:
        return isinstance(node, _Static) or id(node) in objects

    return jax.tree.map(lambda x: x.value if isinstance(x, _Static) else x, tree, is_leaf=is_leaf)


@dataclasses.dataclass(frozen=True)
class Structure:
    """Everything about a pytree but its arrays. Those of its NNX objects come last.

    Attributes:
        tree: The pytree, with each NNX object as one leaf.
        objects: Which of those leaves are NNX objects.
        graph: The NNX graph of the objects, which records what they share.
        state: The pytree of their arrays.
        is_filtered: Whether `tree` holds the leaves that are not arrays.
    """

    tree: Any
    objects: tuple[int, ...] = ()
    graph: Any = None
    state: Any = None
    is_filtered: bool = False

    @property
    def plain_count(self) -> int:
        """The number of arrays outside NNX objects."""
        return self.tree.num_leaves - len(self.objects)

    def build(self, leaves: Sequence[Any], inner: bool | None = None) -> tuple[Any, Sequence[Any]]:
        """The pytree, and its NNX objects, which by default are new ones.

        Within `tracking_objects`, `inner=True` makes the objects for a traced function, and
        `inner=False` writes that function's changes into the caller's own.
        """
        objects: Sequence[Any] = ()
        if self.graph is not None:
            with _nnx().merge_context(None if inner is None else _TAG, inner) as context:
                objects = context.merge(self.graph, self.states(leaves))
        return self.around(leaves, objects), objects

    def states(self, leaves: Sequence[Any]) -> Any:
        """The NNX state of all the objects, keyed by their positions."""
        return self.state.unflatten(leaves[self.plain_count :])

    def outline(self, leaves: Sequence[Any]) -> Any:
        """The pytree over any `leaves`, such as shardings, with each NNX object as its state."""
        states = self.states(leaves) if self.objects else {}
        return self.around(leaves, [states.get(i) for i in range(len(self.objects))])

    def around(self, leaves: Sequence[Any], objects: Sequence[Any]) -> Any:
        """The pytree rebuilt from the plain arrays in `leaves` and the existing NNX `objects`."""
        flat = list(leaves[: self.plain_count])
        for position, node in zip(self.objects, objects, strict=False):
            flat.insert(position, node)
        tree = self.tree.unflatten(flat)
        return _without_statics(tree, {*map(id, objects)}) if self.is_filtered else tree


def flatten(
    tree: Any, extra: Sequence[Any] = (), tracks: bool = False, how: Flattening = _AS_NNX_JIT
) -> tuple[list[Any], Structure, Sequence[Any]]:
    """The arrays, structure and NNX objects of a pytree.

    The NNX objects in `extra` are included too, as a step may mutate arguments that it does not
    return. With `tracks`, the objects are recorded in the enclosing `tracking_objects` context.
    """
    nnx = _nnx()
    objects = find_objects(tree) if nnx and how.mutates is not False else ()
    ids = {id(node) for node in objects}
    tree = _with_statics(tree, ids) if how.filters else tree
    if not objects and not extra:
        leaves, treedef = jax.tree.flatten(tree)
        return leaves, Structure(treedef, is_filtered=how.filters), ()
    leaves, treedef = jax.tree.flatten(tree, is_leaf=lambda node: id(node) in ids)
    positions = tuple(i for i, leaf in enumerate(leaves) if id(leaf) in ids)
    objects = (*(leaves[i] for i in positions), *extra)
    with nnx.split_context(_TAG if tracks else None) as context:
        graph, state = context.split(objects)
    arrays, state_tree = jax.tree.flatten(state)
    plain = [leaf for leaf in leaves if id(leaf) not in ids]
    return plain + arrays, Structure(treedef, positions, graph, state_tree, how.filters), objects


def find_objects(tree: Any) -> Sequence[Any]:
    """The NNX objects in a pytree. A `State` is plain data, though it holds variables."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: _nnx_kind(node) is not None)
    return [node for node in nodes if _nnx_kind(node) == "object"]


def changed_object(returned: Any, objects: Sequence[Any], leaves: Sequence[Any]) -> int | None:
    """The position in `objects` of one that is `returned`, and holds other arrays than `leaves`."""
    ids, known = {*map(id, find_objects(returned) if objects else ())}, {*map(id, leaves)}
    for i, node in enumerate(objects):
        if id(node) in ids and not known.issuperset(map(id, jax.tree.leaves(_nnx().state(node)))):
            return i
    return None


def modules_in(node: Any) -> list[Any]:
    """The NNX modules in an NNX object, itself included."""
    return [x for _, x in _nnx().iter_graph(node) if isinstance(x, _nnx().Module)]


def _nnx_kind(node: Any) -> str | None:
    return _kind_of_type(node.__class__)


@functools.cache
def _kind_of_type(kind: Any) -> str | None:
    """Cached by type, since each call checks every node and NNX's `isinstance` is slow."""
    nnx = _nnx()
    if issubclass(kind, (nnx.Pytree, nnx.Variable)):
        return "object"
    return "state" if issubclass(kind, nnx.State) else None


def update_objects(objects: Sequence[Any], structure: Structure, leaves: Sequence[Any]) -> None:
    """Writes `leaves` into the NNX objects from which they were flattened."""
    if objects:
        _nnx().update(objects, structure.states(leaves))


class Paths(NamedTuple):
    """The keys that lead to each array of a flattened tuple, and to each of its NNX objects.

    Attributes:
        owners: For each array, the position in the tuple at which its path starts.
        boxes: For each array, the Flax variable that wraps it, or else the array.
    """

    arrays: list[Path]
    objects: list[Path]
    owners: list[int | None]
    boxes: list[Any]


def find_paths(
    tree: tuple[Any, ...],
    names: Sequence[str],
    structure: Structure,
    leaves: Sequence[Any],
    extra: Sequence[Path] = (),
) -> Paths:
    """The paths of the arrays and objects that `flatten` returned for the tuple `tree`.

    `names` has the first key for each element of the tuple, and `extra` the extra objects' paths.
    """
    ids = {id(node) for node in find_objects(tree)} if structure.objects else set()
    tree = _with_statics(tree, ids) if structure.is_filtered else tree
    found: list[tuple[Path, Any, int | None]] = [
        ((name, *path), node, owner)
        for owner, (name, subtree) in enumerate(zip(names, tree, strict=True))
        for path, node in with_paths(subtree, ids)
    ]
    arrays = [entry for entry in found if id(entry[1]) not in ids]
    objects = [(path, owner) for path, node, owner in found if id(node) in ids]
    objects += [(path, None) for path in extra]
    if objects:
        for position, state in sorted(structure.states(leaves).items()):
            root, owner = objects[position]
            arrays += [((*root, *path), node, owner) for path, node in with_paths(state, set())]
    return Paths(
        arrays=[path for path, _, _ in arrays],
        objects=[path for path, _ in objects],
        owners=[owner for _, _, owner in arrays],
        boxes=[box for _, box, _ in arrays],
    )


def with_paths(tree: Any, stop_at: set[int]) -> list[tuple[Path, Any]]:
    """Each leaf's path and node. Objects whose ids are in `stop_at` count as leaves.

    For an array in a Flax variable, the node is the variable and the path omits its `.value`.
    """
    nnx, meta = _nnx(), sys.modules.get("flax.core.meta")
    variable = (*([nnx.Variable] if nnx else []), *([meta.AxisMetadata] if meta else []))
    found, _ = jax.tree.flatten_with_path(
        tree, is_leaf=lambda node: id(node) in stop_at or isinstance(node, variable)
    )
    paths = []
    for keys, node in found:
        is_box = id(node) not in stop_at and isinstance(node, variable)
        inside = [k[1:] for k, _ in jax.tree.flatten_with_path(node)[0]] if is_box else [()]
        for more in inside:
            names = (jax.tree_util.keystr((key,), simple=True) for key in (*keys, *more))
            paths.append((tuple(names), node))
    return paths
