"""Where an op came from: its role in the step, its place in the model, and the user's line."""

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import os
import sys
import sysconfig
import traceback
from typing import Any

import jax
from jax.extend import source_info_util

_LIBRARIES = ("autopar", "chex", "einops", "equinox", "flax", "jax", "jaxlib", "jaxtyping", "optax")
_UNKNOWN = "an unknown line"


class Role(enum.StrEnum):
    """The part of a training step that an op belongs to."""

    FORWARD = "forward"
    BACKWARD = "backward"
    OTHER = "other"
    """Outside differentiation: the optimizer, metrics, or a function without gradients."""

    def within(self, transform: str) -> "Role":
        """The role inside one of JAX's transformations. The outermost derivative decides."""
        roles = {"jvp": Role.FORWARD, "transpose": Role.BACKWARD}
        return roles.get(transform, self) if self is Role.OTHER else self


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """What an op, its copies and the ops made for it remember of the user's code.

    Attributes:
        tracebacks: The op's own, then those of the calls that it was inlined from.
        checkpoint: A token shared by the ops that recompute one `jax.checkpoint` call.
        context: The JAX settings under which the op was traced.
        call: A token shared by the ops of one call of a jitted function.
        is_recomputed: Whether `jax.checkpoint` has the backward pass repeat this forward op.
        equation: Before differentiation, the op's own equation, from which it is bound again.
        scopes: Likewise, its name stack, with those of the calls that it was inlined from.
    """

    role: Role = Role.OTHER
    struct_name: str = "/"
    tracebacks: tuple[Any, ...] = ()
    checkpoint: object | None = None
    context: Any = None
    call: object | None = None
    is_recomputed: bool = False
    equation: Any = None
    scopes: Any = None

    @property
    def threefry_partitionable(self) -> bool:
        """The one setting that changes an op's numbers without showing in its params."""
        with self.context.manager if self.context else contextlib.nullcontext():
            return jax.threefry_partitionable.value

    @functools.cached_property
    def source(self) -> str:
        """The innermost line outside JAX and its libraries, as `file:line`."""
        for stack in filter(None, self.tracebacks):
            for code, offset in zip(*stack.raw_frames(), strict=True):
                if is_users(code.co_filename):
                    return f"{shorten(code.co_filename)}:{stack.code_addr2line(code, offset)}"
        return _UNKNOWN


def shorten(file: str) -> str:
    """A notebook's cell has a temporary file, and is named as IPython's tracebacks name it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    format_name = getattr(getattr(shell, "compile", None), "format_code_name", None)
    if format_name and (cell := format_name(file)):
        return cell[1]
    return file.removeprefix(os.getcwd() + os.sep).rpartition(f"-packages{os.sep}")[2]


@functools.cache
def is_users(file: str) -> bool:
    if file.startswith((*_library_folders(), "<frozen")):
        return False
    # Some installations keep third-party packages, users' models among them, inside this folder.
    return not file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file


@functools.cache
def _library_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    return tuple(path + os.sep for spec in specs for path in spec.submodule_search_locations or ())


def users_line() -> str:
    """The user's line that is running now."""
    return Origin(tracebacks=(source_info_util.current().traceback,)).source


def line_of(error: BaseException) -> str:
    """The innermost of the user's lines that `error` passed through."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    found = (f"{shorten(f.filename)}:{f.lineno}" for f in frames if is_users(f.filename))
    return next(found, _UNKNOWN)
