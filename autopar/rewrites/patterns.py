"""A small matcher. A pattern gives every way in which it fits the ops that compute a value.

It looks through casts and broadcasts, so a pass that replaces the matched ops by different ones
must check the shapes.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.ir.program import Op, Value
from autopar.rewrites import read
from autopar.rewrites.uses import Uses, is_cast, is_usual_float, keeps_order

_COMMUTATIVE = frozenset({"add", "max", "mul"})


class Match(NamedTuple):
    """What the names in a pattern stand for, and the ops that it covers."""

    bound: Mapping[str, Any] = {}
    ops: tuple[Op, ...] = ()

    def binding(self, name: str, value: Any) -> "Match":
        return self._replace(bound={**self.bound, name: value})

    def covering(self, *ops: Op) -> "Match":
        return self._replace(ops=self.ops + ops)

    def named(self, name: str) -> list[Op]:
        return [op for op in self.ops if op.name == name]


Pattern = Callable[[Uses, Value, Match], Iterator[Match]]


def matches(graph: Uses, pattern: Pattern) -> Iterator[tuple[Op, Match]]:
    """Each match and the op at which it ends, from the last op back, so longer ones come first."""
    for op in reversed(graph.ops):
        if len(op.outputs) == 1 and is_usual_float(op.outputs[0]) and not _seen_through(graph, op):
            yield from ((op, match) for match in pattern(graph, op.outputs[0], Match()))


def _seen_through(graph: Uses, op: Op) -> Value | None:
    if is_cast(op) or op.name == "broadcast_in_dim" or keeps_order(op):
        return op.inputs[0]
    if op.name == "select_n" and (which := graph.scalar(op.inputs[0])) is not None:
        return op.inputs[1 + int(which)]
    return None


def uncast(graph: Uses, value: Value) -> Value:
    while (op := graph.producers.get(value)) and is_cast(op):
        value = op.inputs[0]
    return value


def node(name: str, *operands: Pattern, **params: Any) -> Pattern:
    """An op with these operands, in either order if it is commutative, and these params."""

    def fit(graph: Uses, value: Value, match: Match) -> Iterator[Match]:
        while (op := graph.producers.get(value)) and (inner := _seen_through(graph, op)):
            value, match = inner, match.covering(op)
        if not op or op.name != name or len(op.inputs) != len(operands):
            return
        if all(op.params.get(key) == wanted for key, wanted in params.items()):
            orders = [op.inputs, op.inputs[::-1]] if name in _COMMUTATIVE else [op.inputs]
            for inputs in orders:
                yield from _all(graph, list(zip(operands, inputs, strict=True)), match.covering(op))

    return fit


def _all(graph: Uses, pairs: list[tuple[Pattern, Value]], match: Match) -> Iterator[Match]:
    if not pairs:
        yield match
        return
    for found in pairs[0][0](graph, pairs[0][1], match):
        yield from _all(graph, pairs[1:], found)


def leaf(name: str) -> Pattern:
    """Any value. A name that is used twice must match the same value, ignoring casts."""

    def fit(graph: Uses, value: Value, match: Match) -> Iterator[Match]:
        if name not in match.bound:
            yield match.binding(name, value)
        elif uncast(graph, match.bound[name]) is uncast(graph, value):
            yield match

    return fit


def number(wanted: str | float) -> Pattern:
    """A known number. A float must match within the dtype's rounding; a string names any number."""

    def fit(graph: Uses, value: Value, match: Match) -> Iterator[Match]:
        if (found := graph.scalar(value)) is None or not is_usual_float(value):
            return
        if isinstance(wanted, str):
            if match.bound.get(wanted, found) == found:
                yield match.binding(wanted, found)
        elif math.isclose(found, wanted, rel_tol=float(jnp.finfo(value.dtype).eps)):
            yield match

    return fit


def either(*patterns: Pattern) -> Pattern:
    return lambda graph, value, match: (m for p in patterns for m in p(graph, value, match))


def labelled(name: str, label: Any, pattern: Pattern) -> Pattern:
    """Binds `name` to `label`, which tells the caller which of several patterns matched."""
    return lambda graph, value, match: pattern(graph, value, match.binding(name, label))


def then(pattern: Pattern, name: str, further: Pattern) -> Pattern:
    """`pattern`, whose leaf of this name also fits `further`."""

    def fit(graph: Uses, value: Value, match: Match) -> Iterator[Match]:
        for found in pattern(graph, value, match):
            source = uncast(graph, found.bound[name])
            uses = (v for op in found.ops for v in op.inputs if uncast(graph, v) is source)
            casts = [op for v in uses for op in _casts(graph, v)]
            yield from further(graph, found.bound[name], found.covering(*casts))

    return fit


def _casts(graph: Uses, value: Value) -> Iterator[Op]:
    while (op := graph.producers.get(value)) and is_cast(op):
        yield op
        value = op.inputs[0]


def apart(pattern: Pattern, accepts: Callable[[Match], Any] = bool) -> Pattern:
    """`pattern` with names of its own, so that it can come twice. `accepts` sees just its match."""

    def fit(graph: Uses, value: Value, match: Match) -> Iterator[Match]:
        for found in filter(accepts, pattern(graph, value, Match())):
            yield match.covering(*found.ops)

    return fit


def traced(fn: Callable[[Any], Any], operand: Pattern) -> Pattern:
    """The pattern of the ops with which this release of JAX computes an elementwise function."""
    graph = Uses(read.read(jax.make_jaxpr(fn)(np.zeros(2, np.float32))))

    def of(value: Value) -> Pattern:
        if (known := graph.scalar(value)) is not None:
            return number(known)
        if (op := graph.producers.get(value)) is None:
            return operand
        if inner := _seen_through(graph, op):
            return of(inner)
        params = {"y": op.params["y"]} if "y" in op.params else {}  # The power of `integer_pow`.
        return node(op.name, *map(of, op.inputs), **params)

    return of(graph.program.outputs[0])
