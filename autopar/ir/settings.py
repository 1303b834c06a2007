"""JAX's settings: those that key its caches, and those under which autopar's own code runs."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend import linear_util

from autopar.ir.program import Program, Value


def _nothing() -> None:
    """The function whose cache `current` asks."""


_debug_info = jax.api_util.debug_info("settings", _nothing, (), {})
_wrapped = linear_util.wrap_init(_nothing, debug_info=_debug_info)
_token = linear_util.cache(lambda _: object())


def current() -> Any:
    """It is the same object whenever `jax.jit` would reuse a trace: JAX's own cache gives it."""
    return _token(_wrapped)


def has_64_bits(values: Iterable[Value]) -> bool:
    dtypes = {value.dtype for value in values}
    return any(str(dtype) in ("complex128", "float64", "int64", "uint64") for dtype in dtypes)


def is_wide(program: Program) -> bool:
    """Whether it has values of 64 bits, as a step does that turns those on for some of its ops."""
    return has_64_bits(value for op in program.walk() for value in (*op.inputs, *op.outputs))


@contextlib.contextmanager
def own_settings(keeps_64_bits: bool = False) -> Iterator[None]:
    """Suspends the checks that the user means for their own code, and perhaps turns on 64 bits."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.enable_x64(keeps_64_bits or jax.enable_x64.value),
    ):
        yield
