"""Symbolic sizes, and a guard against branches that they would take wrongly."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from types import FrameType
from typing import Any

import jax

from autopar.errors import ExportError
from autopar.ir.origin import is_users, shorten


class BranchError(Exception):
    """The user's code asked whether a symbolic size equals another, which it may or may not."""

    def __init__(self, source: str, comparison: str) -> None:
        super().__init__(f"it tests {comparison}, which depends on the call.")
        self.source = source


def symbols_for(names: Sequence[str], constraints: Iterable[str]) -> dict[str, Any]:
    for name in names:
        try:
            jax.export.symbolic_shape(name)
        except ValueError:
            raise ExportError(
                f"JAX reserves the name {name}. Give the dimension another."
            ) from None
    symbols = jax.export.symbolic_shape(", ".join(names), constraints=tuple(constraints))
    return dict(zip(names, symbols, strict=True))


@contextlib.contextmanager
def refusing_branches() -> Iterator[None]:
    """JAX answers `size == 1` with False for a symbol, so a trace would lose the other branch.

    It has no hook for that, so Python's profiler watches for the calls.
    """
    (probe,), found, callers = jax.export.symbolic_shape("n"), list[BranchError](), set[str]()
    code, before = type(probe).__eq__.__code__, sys.getprofile()

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code is not code or event != "call" or not (caller := frame.f_back):
            return
        while caller.f_back and caller.f_code.co_name in ("__ne__", "__eq__"):
            caller = caller.f_back
        a, b = (frame.f_locals[name] for name in code.co_varnames[:2])
        callers.add(file := caller.f_code.co_filename)
        if is_users(file) and _is_open(a, b):
            found.append(BranchError(f"{shorten(file)}:{caller.f_lineno}", f"{a} == {b}"))

    sys.setprofile(watch)
    try:
        if probe == 1 or __file__ not in callers:
            raise ExportError(
                "Branches on a symbolic size cannot be detected here, as sys.setprofile does not "
                "report JAX's comparisons. Export without dynamic, once for each size."
            )
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        getattr(before, "enable", lambda: None)()  # cProfile's is no function.
    if found:
        raise found[0]


def _is_open(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in some calls only."""
    if not (isinstance(b, Integral) or jax.export.is_symbolic_dim(b)) or a == b:
        return False
    for difference in a - b, b - a:
        with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
            if difference > 0:
                return False
    return True
