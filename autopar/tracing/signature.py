"""Names the arguments of a call, and says which are static, donated, or hold the batch."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from autopar.errors import ArgumentError, unknown_name
from autopar.tracing.trees import Flattening

Numbers = int | Sequence[int] | None
Names = str | Iterable[str] | None


class Argument(NamedTuple):
    """One argument of a call, without its value."""

    name: str
    is_keyword: bool
    is_static: bool
    is_donated: bool
    holds_examples: bool


class Signature:
    """A function's parameters, and which of them are static, donated or the batch.

    `options` has the (argnums, argnames) of "static", "donate" and "batch". As under `jax.jit`,
    each applies whether the argument is passed by position or by keyword. The batch defaults to
    the parameter named `batch`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        flattening: Flattening | None = None,
        **options: tuple[Numbers, Names],
    ) -> None:
        self.flattening = flattening or Flattening()
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except ValueError:  # Some built-in callables have no signature.
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self._kinds = {parameter.name: parameter.kind for parameter in parameters}
        self._positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        required = {p.name for p in parameters if p.default is p.empty}
        self.needs_arguments = not required.isdisjoint(self._positional)
        self._rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
        if options["batch"] == (None, None):
            options["batch"] = None, {"batch"} & {*self._kinds}
        self._options = {option: self._resolve(option, *given) for option, given in options.items()}
        for other in ("donate", "batch"):
            if both := self._options["static"] & self._options[other]:
                raise ArgumentError(
                    f"The argument {both.pop()} is static, so it cannot be in {other}_argnums too."
                )

    @property
    def has_batch(self) -> bool:
        return bool(self._options["batch"])

    def most_positional(self, already_given: int) -> int | None:
        """How many more positional arguments a call can have, if there is a limit."""
        return None if self._rest else len(self._positional) - already_given

    def describe(self, positional: int, keywords: Iterable[str]) -> tuple[Argument, ...]:
        """The arguments of a call with `positional` positional arguments and these keywords."""
        given = [(self._name_at(i), False) for i in range(positional)]
        given += [(name, True) for name in keywords]
        options = [self._options[option] for option in ("static", "donate", "batch")]
        return tuple(Argument(name, key, *(name in o for o in options)) for name, key in given)

    def position(self, name: str) -> int | None:
        """An argument's position, or `None` if it is keyword-only."""
        if name in self._positional:
            return self._positional.index(name)
        rest, _, extra = name.partition(".")
        return len(self._positional) + int(extra) if rest == self._rest and extra else None

    def _name_at(self, position: int) -> str:
        """The name of a positional argument. Those in `*rest` are "rest.0", "rest.1" and so on."""
        extra = position - len(self._positional)
        return self._positional[position] if extra < 0 else f"{self._rest or 'args'}.{extra}"

    def _resolve(self, option: str, numbers: Numbers, names: Names) -> set[str]:
        """The names of the arguments that an option's argnums and argnames select."""
        found = {names} if isinstance(names, str) else set(names or ())
        for name in found - {*self._kinds}:
            if inspect.Parameter.VAR_KEYWORD not in self._kinds.values():
                problem = unknown_name("argument", name, self._kinds)
                raise ArgumentError(f"{option}_argnames: {problem}")
        count = len(self._positional)
        rest = [f"*{self._rest}"] if self._rest else []
        listed = ", ".join(self._positional + rest)
        lowest, end = (0, math.inf) if self._rest else (-count, count)
        for number in [numbers] if isinstance(numbers, int) else numbers or ():
            if not isinstance(number, int) or not lowest <= number < end:
                raise ArgumentError(
                    f"{option}_argnums has {number!r}, but the function's positional arguments are "
                    f"({listed}). Count from 0, or use {option}_argnames."
                )
            found.add(self._name_at(number + count if number < 0 else number))
        return found
