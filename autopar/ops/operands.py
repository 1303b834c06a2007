"""The dtypes that the ops take, and the checks of their operands."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autopar.errors import OperandError

FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
DTYPES = (*FLOATS.values(), "float64", *INTEGERS)


def operand(name: str, given: Any, dtypes: Collection[str] = tuple(FLOATS.values())) -> jax.Array:
    array = jnp.asarray(given)
    if array.dtype.name not in dtypes:
        raise OperandError(f"{name} is {array.dtype}. Cast it to one of {', '.join(dtypes)}.")
    return array


def require_elements(name: str, x: jax.Array) -> None:
    """Rejects a scalar or an empty array. A symbolic size is at least 1."""
    if not x.ndim or any(isinstance(size, int) and size == 0 for size in x.shape):
        raise OperandError(f"{name} has shape {x.shape}. It needs at least one row and one column.")


def per_column(name: str, given: Any, shape: Sequence[int]) -> jax.Array | None:
    """A vector with an entry for each column, in float32 and in the columns' own shape."""
    if given is None:
        return None
    array = operand(name, given)
    if array.shape not in (tuple(shape), (math.prod(shape),)):
        raise OperandError(f"{name} has shape {array.shape}, but needs ({math.prod(shape)},).")
    return array.astype(jnp.float32).reshape(shape)
