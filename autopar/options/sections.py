"""What the sections of a strategy share: their constructor, and checks of their fields."""

import dataclasses
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

from autopar.errors import ArgumentError, StrategyError, unknown_name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Section:
    """Gives a dataclass a constructor that suggests the nearest field for an unknown one.

    It notes the fields that were given, since the planner may choose only the others. `_given` is
    None in a user's own call. `dataclasses.replace` passes it on, along with every field.
    """

    _given: dataclasses.InitVar[frozenset[str] | None] = None

    def __new__(cls, *args: Any, _given: frozenset[str] | None = None, **kwargs: Any) -> Self:
        fields = {field.name: field.default for field in dataclasses.fields(cls)}
        for name in kwargs:
            if name not in fields:
                unknown = unknown_name(f"{cls.__name__} field", name, fields)
                raise StrategyError(cls._meant_by(name) or unknown)
        section = super().__new__(cls)
        changed = (name for name, value in kwargs.items() if value != fields[name])
        section._set("_given", frozenset(kwargs) if _given is None else _given.union(changed))
        return section

    def __init_subclass__(cls) -> None:
        """Hides `_given` from each `__post_init__`, to which dataclasses would pass it."""
        if own := vars(cls).get("__post_init__"):
            setattr(cls, "__post_init__", lambda self, _=None, *rest: own(self, *rest))  # noqa: B010

    @classmethod
    def _meant_by(cls, name: str) -> str | None:
        """The error for a field that this section lacks, if the nearest name would mislead."""
        return None

    def _set(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    @classmethod
    def _coerce(cls, given: Any) -> Self:
        if given is None:
            return cls()
        if isinstance(given, cls):
            return given
        if isinstance(given, Mapping):
            return cls(**given)
        fields = ", ".join(field.name for field in dataclasses.fields(cls))
        raise ArgumentError(
            f"Expected ap.{cls.__name__}(...) or a dict, but got {given!r}. It has: {fields}."
        )


def given_fields(section: Any) -> frozenset[str]:
    """The fields that the user set, if only to their defaults."""
    return section._given


def as_names(
    field: str, given: Any, what: str = 'struct names, as in ["Block_4"]'
) -> tuple[str, ...]:
    found = [given] if isinstance(given, str) else given
    if not isinstance(found, list | tuple) or not all(isinstance(n, str) and n for n in found):
        raise StrategyError(f"{field} must be {what}, not {given!r}.")
    return tuple(found)


def require_pattern(field: str, pattern: Any) -> None:
    try:
        re.compile(pattern + "")
    except (re.error, TypeError) as error:
        raise StrategyError(f"{field}={pattern!r} is not a regular expression: {error}.") from None


def require_between(field: str, value: Any, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low < float(value) < high:
        raise StrategyError(f"{field} must lie between {low:g} and {high:g}, but is {value!r}.")


def require_bool(field: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise StrategyError(f"{field} must be True or False, but is {value!r}.")


def require_switch(enable: Any) -> None:
    if not isinstance(enable, bool | None):
        raise StrategyError(f"enable must be True, False or None, but is {enable!r}.")
