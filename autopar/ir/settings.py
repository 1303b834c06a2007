"""JAX's configuration flags: detecting that they changed, and overriding them for our own code."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend import linear_util

from autopar.ir.program import Program, Value


def _nothing() -> None:
    """A dummy function, which exists only as a key in JAX's cache."""


_debug_info = jax.api_util.debug_info("settings", _nothing, (), {})
_wrapped = linear_util.wrap_init(_nothing, debug_info=_debug_info)
_token = linear_util.cache(lambda _: object())


def current() -> Any:
    """A token for the current JAX settings: the same object whenever `jit` would reuse a trace.

    It comes from JAX's own cache, so it covers exactly the settings that JAX keys traces on.
    """
    return _token(_wrapped)


def has_64_bits(values: Iterable[Value]) -> bool:
    dtypes = {value.dtype for value in values}
    return any(str(dtype) in ("complex128", "float64", "int64", "uint64") for dtype in dtypes)


def is_wide(program: Program) -> bool:
    """Whether the program has 64-bit values, as when a step enables x64 for some of its ops."""
    return has_64_bits(value for op in program.walk() for value in (*op.inputs, *op.outputs))


@contextlib.contextmanager
def own_settings(keeps_64_bits: bool = False) -> Iterator[None]:
    """Suspends the user's strict promotion and NaN checks, which are meant for their own code.

    `keeps_64_bits` also enables x64, so that 64-bit values are not truncated.
    """
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.enable_x64(keeps_64_bits or jax.enable_x64.value),
    ):
        yield
