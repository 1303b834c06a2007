"""Tells whether a call has the static values for which a function was exported, in any process."""

import dataclasses
import dis
import enum
import functools
import hashlib
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from autopar.api import trees

_ADDRESS, _DEEPEST_TEXT, _DEEPEST = re.compile(r" at 0x\w+"), 3, 8
_STOCK = "builtins", "flax.nnx"


def static_text(value: Any, depth: int = 0) -> str:
    """Its `repr`. Where that has only an address to go by, what the value holds stands in."""
    text = repr(value)
    if not _ADDRESS.search(text) or depth == _DEEPEST_TEXT:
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


def static_digest(value: Any) -> str:
    """A digest of all that a static value holds. Its text can leave much out."""
    return _digest(_described(value, 0))


def static_fields(argument: Any) -> dict[str, str]:
    """For each of the user's classes in a pytree, a digest of all its static fields."""
    found = _by_class(argument, lambda data: iter([_described(data, 0)]))
    # What `nnx.split` makes static lies in its `GraphDef`.
    nodes = _nodes(argument)[0]
    graphs = [data for kind, data in nodes if kind.__name__ == "GraphDef"]
    attributes = [pair for graph in graphs for pair in graph.attributes]
    statics = [_fields({key: x.value}, 0) for key, x in attributes if hasattr(x, "value")]
    return found | ({"GraphDef": _digest([*filter(None, statics)])} if graphs else {})


def plain_fields(argument: Any) -> dict[str, str]:
    """The same of their numbers, flags and strings alone, which is all that some exports have."""
    return _by_class(argument, _plain)


def _nodes(argument: Any) -> tuple[list[tuple[type, Any]], list[Any]]:
    """The type and static data of each node of a pytree, and its NNX modules."""
    with trees.tracking_objects():
        _, structure, objects = trees.flatten(argument)
    nodes = [structure.tree]
    for node in nodes:
        nodes += node.children()
    modules = [own for x in objects for own in trees.modules_in(x)]
    return [node.node_data() or (dict, None) for node in nodes], modules


def _by_class(argument: Any, describe: Callable[[Any], Iterator[Any]]) -> dict[str, str]:
    (nodes, modules), found = _nodes(argument), dict[str, list[Any]]()
    for kind, data in nodes:
        if not issubclass(kind, Mapping | tuple | list) and not kind.__module__.startswith(_STOCK):
            found.setdefault(kind.__name__, []).extend(describe(data))
    for module in modules:
        fields = {name: x for name, x in vars(module).items() if not name.startswith("_")}
        found.setdefault(type(module).__name__, []).extend(describe(fields))
    return {name: _digest(own) for name, own in found.items()}


def _digest(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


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


def _described(value: Any, depth: int) -> Any:
    """Plain data that is the same for equal values in any process, on any release of Python."""
    inner = functools.partial(_described, depth=depth + 1)
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name
    if isinstance(value, bool | int | float | complex | str | bytes | None):
        return value
    if isinstance(value, np.dtype | type) and (dtype := _dtype_name(value)):
        return dtype
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, _digest(value.tolist())
    # Arrays and NNX's variables are inputs, and each module has a digest of its own.
    is_input = isinstance(value, jax.Array | jax.ShapeDtypeStruct) or _is_of_nnx(value)
    if is_input or depth == _DEEPEST:
        return None
    if isinstance(value, Mapping):
        return _fields(value, depth)
    if isinstance(value, list | tuple):
        return [*map(inner, value)]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return inner([value.__code__, value.__defaults__, value.__kwdefaults__, cells])
    if isinstance(value, types.CodeType):
        operators = [x.argrepr for x in dis.get_instructions(value) if x.opname == "BINARY_OP"]
        return value.co_name, value.co_names, operators, inner(value.co_consts)
    if isinstance(name := getattr(value, "__name__", None), str):  # A function, class or module.
        return inner(value.__wrapped__) if hasattr(value, "__wrapped__") else name
    if dataclasses.is_dataclass(value):
        fields = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
        return type(value).__name__, _fields(fields, depth)
    if _ADDRESS.search(text := repr(value)):
        slots = {x: getattr(value, x, None) for x in getattr(value, "__slots__", ())}
        return type(value).__name__, _fields(getattr(value, "__dict__", slots), depth)
    return text


def _fields(fields: Mapping[Any, Any], depth: int) -> list[Any]:
    """Initializers and NNX's bookkeeping are left out, since they change no result."""
    kept = (key for key in fields if not re.search(r"^_\w+__|_init$|initializer$", str(key)))
    return [(str(key), _described(fields[key], depth + 1)) for key in sorted(kept, key=str)]


def _dtype_name(value: Any) -> str | None:
    is_dtype = isinstance(value, np.dtype) or issubclass(value, np.generic)
    is_dtype |= isinstance(getattr(value, "dtype", None), np.dtype)
    return np.dtype(value).name if is_dtype else None


def _is_of_nnx(value: Any) -> bool:
    return any(kind.__module__.startswith("flax.nnx") for kind in type(value).__mro__)
