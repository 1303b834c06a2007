"""Takes the state of a loader or an iterator as JSON, and gives it back."""

import base64
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import CheckpointError

_PROTOCOLS = {"get_state": "set_state", "state_dict": "load_state_dict"}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def _methods(source: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    for getter, setter in _PROTOCOLS.items():
        if hasattr(source, getter) and hasattr(source, setter):
            return getattr(source, getter), getattr(source, setter)
    return None


def state_of(source: Any, is_iterator: bool = False) -> Any:
    """A copy of its state, or None if it has none that can be stored and given back."""
    if not (methods := _methods(source)):
        return None
    # An iterator with `get_state` may be a stream, which cannot be read up to its place instead.
    is_needed = is_iterator and hasattr(source, "get_state")
    try:
        return {"typed": _encoded(methods[0](), is_needed)}
    except _UnstorableError as error:
        if not is_needed:
            return None
        raise CheckpointError(
            f"The state of the {type(source).__name__} holds a {error}, and a checkpoint takes "
            "only numbers, strings, bytes and arrays, in lists, tuples, sets and dicts."
        ) from None
    except Exception:  # Some have no state until they are read, or none at all.
        if is_needed:
            raise
        return None


def restore(source: Any, state: Any) -> bool:
    """Loads `state` into the source. `False` if there is none, or the source cannot take one."""
    if not state or not (methods := _methods(source)):
        return False
    # Version 1 has the state as plain `json`, or as `bytes`.
    methods[1](state["json"] if "json" in state else _decoded(state.get("typed", state)))
    return True


class _UnstorableError(Exception):
    """Its message is the name of the type."""


def _encoded(x: Any, drops_names: bool = False) -> Any:
    """Plain JSON would turn tuples into lists and keys into strings, so containers are tagged."""
    inner = functools.partial(_encoded, drops_names=drops_names)
    if hasattr(x, "_fields") and not drops_names:
        raise _UnstorableError(type(x).__name__)
    if isinstance(x, bytes):
        return {"bytes": base64.b64encode(x).decode()}
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return {"key": [_encoded(jax.random.key_data(x)), str(jax.random.key_impl(x))]}
    if hasattr(x, "__array__") and not (array := np.asarray(x)).dtype.hasobject:
        module = "jax" if isinstance(x, jax.Array) else type(x).__module__.split(".")[0]
        kind = "scalar" if isinstance(x, np.generic) else module
        return {"array": [kind, str(array.dtype), array.shape, _encoded(array.tobytes())]}
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if isinstance(x, Mapping):
        return {"dict": [[inner(key), inner(value)] for key, value in x.items()]}
    for name, sequence in _SEQUENCES.items():
        if isinstance(x, sequence):
            return {name: [*map(inner, x)]}
    raise _UnstorableError(type(x).__name__)


def _decoded(x: Any) -> Any:
    if not isinstance(x, dict):
        return x
    ((tag, content),) = x.items()
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "dict":
        return {_decoded(key): _decoded(value) for key, value in content}
    if tag == "key":
        return jax.random.wrap_key_data(_decoded(content[0]), impl=content[1])
    if tag != "array":
        return _SEQUENCES[tag](map(_decoded, content))
    kind, dtype, shape, data = content
    array = np.frombuffer(_decoded(data), np.dtype(dtype)).reshape(shape).copy()
    if kind == "torch":  # PyTorch's loaders keep their generators' states in tensors.
        return importlib.import_module("torch").from_numpy(array)
    if kind == "jax":
        return jnp.asarray(array)
    return array[()] if kind == "scalar" else array
