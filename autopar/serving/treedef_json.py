"""The pytree of a result as JSON, for a process that lacks the user's classes."""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from autopar.tracing.trees import Path


def outline(tree: Any, paths: Sequence[Path], arguments: Mapping[str, Any]) -> Any:
    """A leaf is its number. A part with the pytree of one of the `arguments` notes that too."""
    numbers = itertools.count()

    def walk(node: Any, depth: int) -> Any:
        if node.node_data() is None:
            return next(numbers)
        kind, data = node.node_data()
        if kind is type(None):
            return None
        if kind in (list, tuple, dict) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            found = {"kind": kind.__name__, "items": [walk(x, depth + 1) for x in node.children()]}
            if kind is dict:
                found["keys"] = list(map(_as_key, data))
            elif hasattr(kind, "_fields"):
                found["fields"] = kind._fields
        else:
            leaves = list(itertools.islice(numbers, node.num_leaves))
            found = _by_keys([(paths[i][depth:], i) for i in leaves])
        if isinstance(found, dict) and (same := [n for n, x in arguments.items() if x == node]):
            return found | {"like": same[0]}
        return found

    return walk(tree, 1)


def _as_key(key: Any) -> Any:
    """What JSON can hold of a dict's key. A list stands for a tuple."""
    if isinstance(key, tuple | list):
        return tuple(map(_as_key, key))
    return key if type(key) in (int, bool, float) or key is None else str(key)


def _by_keys(leaves: Sequence[tuple[Path, int]]) -> Any:
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    groups = collections.defaultdict(list)
    for path, number in leaves:
        groups[path[0]].append((path[1:], number))
    return {"kind": "dict", "keys": list(groups), "items": list(map(_by_keys, groups.values()))}


def rebuild(node: Any, leaves: Sequence[Any], arguments: Mapping[str, Any]) -> Any:
    """The result. `arguments` has the pytrees of those that came with their leaves in order."""
    if not isinstance(node, dict):
        return None if node is None else leaves[node]
    if node.get("like") in arguments:
        return arguments[node["like"]].unflatten([leaves[i] for i in sorted(_numbers(node))])
    items = [rebuild(item, leaves, arguments) for item in node["items"]]
    if "fields" in node:
        return _named_tuple(node["kind"], tuple(node["fields"]))(*items)
    if "keys" in node:
        return dict(zip(map(_as_key, node["keys"]), items, strict=True))
    return items if node["kind"] == "list" else tuple(items)


def _numbers(node: Any) -> list[int]:
    if isinstance(node, dict):
        return [number for item in node["items"] for number in _numbers(item)]
    return [] if node is None else [node]


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
