"""A step's prints, callbacks and runtime checks, which the host fires once the step has run.

Passes need pure ops. So the values that an effect needs become further results of the step, and
the loops and branches around it are kept as a tree. Each node takes `size` of those values.
"""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from jax.extend.core import JaxprEqn, Primitive

from autopar.errors import warn
from autopar.ir import compat

MOST_TRIPS = 1024
"""How many trips of a `while` loop have room for their effects' values."""


class Effect(Protocol):
    @property
    def size(self) -> int: ...

    def leaves(self) -> Iterator["Effect"]: ...

    def fire(self, values: Sequence[Any], checks_only: bool) -> None: ...


def fire(effects: Sequence[Effect], values: Sequence[Any], checks_only: bool = False) -> None:
    """Fires the effects in order, or with `checks_only`, those that can raise."""
    for effect in effects:
        effect.fire(values[: effect.size], checks_only)
        values = values[effect.size :]


def size_of(effects: Sequence[Effect]) -> int:
    return sum(effect.size for effect in effects)


def has_checks(effects: Sequence[Effect]) -> bool:
    return any(isinstance(leaf, FailedCheck) for effect in effects for leaf in effect.leaves())


@dataclasses.dataclass(frozen=True, eq=False)
class HostCall:
    """A print, or a callback without results."""

    primitive: Primitive
    params: Mapping[str, Any]
    size: int

    def leaves(self) -> Iterator[Effect]:
        yield self

    def fire(self, values: Sequence[Any], checks_only: bool) -> None:
        if not checks_only:
            self.primitive.impl(*values, **self.params)


@dataclasses.dataclass(frozen=True, eq=False)
class FailedCheck:
    """What `eqx.error_if` does if its predicate holds. It takes the number of the message."""

    callback: Any
    source: str
    size: int = 1

    def leaves(self) -> Iterator[Effect]:
        yield self

    def fire(self, values: Sequence[Any], checks_only: bool) -> None:
        try:
            self.callback(*values)
        except RuntimeError as error:
            message = str(error).partition("\n\n\n")[0]  # What follows is advice on its own jit.
            raise sys.modules["equinox"].EquinoxRuntimeError(f"{self.source}: {message}") from None


@dataclasses.dataclass(frozen=True, eq=False)
class InLoop:
    """The effects of a loop's body. It takes the number of trips, and then their stacked values."""

    body: Sequence[Effect]
    source: str
    is_reversed: bool = False

    @property
    def size(self) -> int:
        return 1 + size_of(self.body)

    def leaves(self) -> Iterator[Effect]:
        return (leaf for effect in self.body for leaf in effect.leaves())

    def fire(self, values: Sequence[Any], checks_only: bool) -> None:
        count, *stacks = values
        trips = range(min(int(count), *map(len, stacks), sys.maxsize))
        for trip in reversed(trips) if self.is_reversed else trips:
            fire(self.body, [stack[trip] for stack in stacks], checks_only)
        if len(trips) < count:
            warn(
                f"{self.source}: the loop made {count} trips, but only the first {len(trips)} have "
                "fired their prints and checks. Use a scan, or a fori_loop with fixed bounds."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class InBranch:
    """The effects of each branch. It takes the branch index, and then the values of them all."""

    branches: Sequence[Sequence[Effect]]

    @property
    def size(self) -> int:
        return 1 + sum(map(size_of, self.branches))

    def leaves(self) -> Iterator[Effect]:
        return (leaf for branch in self.branches for effect in branch for leaf in effect.leaves())

    def fire(self, values: Sequence[Any], checks_only: bool) -> None:
        taken = int(values[0])
        start = 1 + sum(map(size_of, self.branches[:taken]))
        fire(self.branches[taken], values[start:], checks_only)


def is_host_call(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name in ("debug_callback", "debug_print", "io_callback") and not eqn.outvars
    )


def failing_call(cond: JaxprEqn) -> JaxprEqn | None:
    """If the `cond` is that of an `eqx.error_if`, the callback that raises, in its last branch."""
    for eqn in compat.open_jaxpr(cond.params["branches"][-1])[0].eqns:
        fn = getattr(eqn.params.get("callback"), "callback_func", None)
        if getattr(fn, "__module__", "") == "equinox._errors" and fn.__name__ == "raises":  # type: ignore[union-attr]
            return eqn
    return None
