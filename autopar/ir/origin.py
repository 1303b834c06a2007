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

_LIBRARIES = (
    *("autopar", "chex", "einops", "equinox", "flax", "jax", "jaxlib", "jaxtyping", "optax"),
    *("torch", "torchax"),  # They stand between a PyTorch model and JAX. Neither is imported.
)
_UNKNOWN = "an unknown line"


class Role(enum.StrEnum):
    """The part of a training step that an op belongs to."""

    FORWARD = "forward"
    BACKWARD = "backward"
    OTHER = "other"
    """Outside differentiation: the optimizer, metrics, or a function without gradients."""

    def within(self, transform: str) -> "Role":
        """The role of an op inside the JAX transformation named `transform`.

        The outermost derivative decides, so a `grad` nested in the loss is still forward.
        """
        roles = {"jvp": Role.FORWARD, "transpose": Role.BACKWARD}
        return roles.get(transform, self) if self is Role.OTHER else self


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """Where an op came from in the user's code. Its copies and replacements inherit this.

    Attributes:
        role: Forward, backward or neither.
        struct_name: The op's path in the model, such as `/GPT/Block_3/`.
        tracebacks: The op's own traceback, then those of the calls that it was inlined from.
        checkpoint: A token shared by the ops that recompute one `jax.checkpoint` call.
        context: The JAX settings under which the op was traced.
        call: A token shared by the ops of one call of a jitted function.
        is_recomputed: Whether it is a forward op's copy that `jax.checkpoint` or the pass `remat`
            made. Such a copy has the role BACKWARD.
        equation: The op's jaxpr equation, kept before differentiation so that it can be replayed.
        scopes: Also before differentiation: its name stack, including that of inlined calls.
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
        """The value of this JAX flag when the op was traced.

        It is the only setting that changes an op's results without appearing in its params.
        """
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
    """Shortens a path for messages. A notebook cell gets the name that IPython shows for it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    format_name = getattr(getattr(shell, "compile", None), "format_code_name", None)
    if format_name and (cell := format_name(file)):
        return cell[1]
    return file.removeprefix(os.getcwd() + os.sep).rpartition(f"-packages{os.sep}")[2]


@functools.cache
def is_users(file: str) -> bool:
    """Whether `file` is the user's code, rather than Python's or that of one of `_LIBRARIES`."""
    if file.startswith((*_library_folders(), "<frozen")):
        return False
    # Some installations keep site-packages, which may hold the user's model, inside stdlib.
    return not file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file


@functools.cache
def _library_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    return tuple(path + os.sep for spec in specs for path in spec.submodule_search_locations or ())


def users_line() -> str:
    """The line of the user's code that is running now, as `file:line`."""
    return Origin(tracebacks=(source_info_util.current().traceback,)).source


def line_of(error: BaseException) -> str:
    """The innermost line of the user's code in the traceback of `error`."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    found = (f"{shorten(f.filename)}:{f.lineno}" for f in frames if is_users(f.filename))
    return next(found, _UNKNOWN)
