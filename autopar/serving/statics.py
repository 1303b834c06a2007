"""Tells whether a call has the static values for which a function was exported, in any process."""

import dataclasses
import hashlib
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

from autopar.api import trees

_ADDRESS, _DEEPEST = re.compile(r" at 0x\w+"), 3
_STOCK = "builtins", "flax.nnx"


def static_text(value: Any, depth: int = 0) -> str:
    """Its `repr`. Where that has only an address to go by, what the value holds stands in."""
    text = repr(value)
    if not _ADDRESS.search(text) or depth == _DEEPEST:
        return _ADDRESS.sub("", text)
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
        code, cells = value.__code__, value.__closure__ or ()
        held = [
            code.co_firstlineno,
            code.co_names,
            code.co_consts,
            *(x.cell_contents for x in cells),
        ]
    elif isinstance(value, tuple):
        held = list(value)
    elif callable(value) and hasattr(value, "__qualname__"):
        held = []
    else:
        held = sorted(getattr(value, "__dict__", {}).items())
    inner = ", ".join(static_text(part, depth + 1) for part in held)
    return _ADDRESS.sub("", text) + f"({inner})" * bool(held)


def static_fields(argument: Any) -> dict[str, str]:
    """For each of the user's classes in a pytree, a digest of its numbers, flags and strings."""
    with trees.tracking_objects():
        _, structure, objects = trees.flatten(argument)
    found: dict[str, list[Any]] = {}
    nodes = [structure.tree]
    for node in nodes:
        nodes += node.children()
        kind, data = node.node_data() or (dict, None)
        if not issubclass(kind, Mapping | tuple | list) and not kind.__module__.startswith(_STOCK):
            found.setdefault(kind.__name__, []).extend(_plain(data))
    for module in (own for x in objects for own in trees.modules_in(x)):
        fields = {name: x for name, x in vars(module).items() if not name.startswith("_")}
        found.setdefault(type(module).__name__, []).extend(_plain(fields))
    return {
        name: hashlib.sha256(repr(own).encode()).hexdigest()[:16] for name, own in found.items()
    }


def _plain(value: Any) -> Iterator[Any]:
    if isinstance(value, bool | int | float | str | None):
        yield value
    elif isinstance(value, dict):
        yield from _plain([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _plain(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _plain([getattr(value, x.name, None) for x in dataclasses.fields(value)])
