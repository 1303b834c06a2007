"""Tests whether a value of the backward pass is attention's plain derivative.

The trace no longer shows `stop_gradient` or custom derivatives, only the ops that they left. So
those ops run here on small random arrays in float64, against finite differences of the forward
ops. Masks and constants are drawn at random too. The ops are smooth but for the forward pass's own
kinks, so two functions that agree on such a draw are the same function.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from autopar.ir.program import Op, Value
from autopar.rewrites.attention.masks import Labelled, Labels
from autopar.rewrites.attention.match import Found
from autopar.rewrites.formula import is_float
from autopar.rewrites.uses import Uses, is_cast, keeps_order

_SIZE, _STEP, _TOLERANCE = 3, 1e-6, 1e-6
_SMOOTH: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "div": np.divide,
    "exp": np.exp,
    "mul": np.multiply,
    "neg": np.negative,
    "one_minus_square": lambda x: 1 - x * x,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="wrap"),
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}
# Ops whose derivative jumps where their operands are equal.
_KINKS: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "max": np.maximum,
    "min": np.minimum,
}
# The derivatives of the kinks are made of these.
_TESTS: dict[str, Any] = {"and": np.logical_and, "eq": np.equal, "gt": np.greater, "lt": np.less}


class _UnknownError(Exception):
    """The probe cannot run one of the ops."""


def is_light(op: Op) -> bool:
    """Whether the op is of a kind that attention or its derivative has between the matmuls."""
    others = ("convert_element_type", "integer_pow", "reduce_max", "reduce_sum")
    return any(op.name in names for names in (_SMOOTH, _KINKS, _TESTS, others)) or _is_view(op)


def _is_view(op: Op) -> bool:
    is_rounding = op.name == "reduce_precision" and is_cast(op)
    return op.name in ("broadcast_in_dim", "transpose") or keeps_order(op) or is_rounding


class Probe:
    """Runs the ops around one attention with every long dimension shrunk.

    Attributes:
        matmuls: The matmuls, but for that of the scores, whose results it drew at random.
    """

    def __init__(
        self, graph: Uses, found: Found, equals: Mapping[Value, Value], inside: Collection[Value]
    ) -> None:
        """`inside` has the values that are computed from the scores."""
        self._graph, self._found, self._equals, self._inside = graph, found, equals, inside
        self._random = np.random.default_rng(0)
        self._leaves = [self._first(value) for value, _ in found.masks.leaves]
        self._forward = {self._first(op.outputs[0]): op for op in found.ops}
        self._dtypes = {v.dtype for op in found.ops for v in (*op.inputs, *op.outputs)}
        self._kinks = [op for op in found.ops if op.name in _KINKS]
        scores = self._first(found.scores[0])
        self._drawn = {scores: 4 * self._random.normal(size=_small(scores))}
        self._values = dict(self._drawn)
        self._from_matmuls: set[Value] = set()
        self.matmuls: list[Op] = []
        self._weights = self.value(found.weights)
        self._hidden = self._behind(v for v in self._drawn if v is not scores)

    def value(self, labelled: Labelled) -> np.ndarray | None:
        """Its entries, in the order of the scores' dimensions."""
        try:
            return self._aligned(self._run(labelled[0], self._values), labelled[1])
        except _UnknownError:
            return None

    def is_weights(self, labelled: Labelled) -> bool:
        found, wanted = self.value(labelled), self._weights
        if found is None or wanted is None or found.shape != wanted.shape:
            return False
        return np.allclose(found, wanted, rtol=_TOLERANCE, atol=0)

    def is_gradient(self, labelled: Labelled, of: Labelled, cotangent: Labelled) -> bool:
        """Whether it is the gradient `of` the scores or a mask, if the weights' is `cotangent`."""
        source, found, given = self._first(of[0]), self.value(labelled), self.value(cotangent)
        if found is None or given is None or self._weights is None or source not in self._drawn:
            return False
        if source in self._hidden or self._leaves.count(source) > 1 or not self._bends():
            return False
        direction = self._random.normal(size=_small(source))

        def moved(step: float) -> np.ndarray:
            values = {**self._drawn, source: self._drawn[source] + step * direction}
            return self._aligned(self._run(self._found.weights[0], values), self._found.weights[1])

        terms = given * (moved(_STEP) - moved(-_STEP)) / (2 * _STEP)
        error = terms.sum() - (found * self._aligned(direction, of[1])).sum()
        return bool(abs(error) < _TOLERANCE * abs(terms).sum())

    def _bends(self) -> bool:
        """Whether the draw reached both sides of each kink, but the one in the softmax's shift."""
        return all(
            (self._run(v, self._values) == self._run(op.outputs[0], self._values)).any()
            for op in self._kinks
            if op.outputs[0].size == self._found.scores[0].size
            for v in op.inputs
        )

    def _behind(self, drawn: Iterable[Value]) -> set[Value]:
        """The masks on which the `drawn` values depend. Finite differences miss those paths."""
        waiting, seen = list(drawn), set[Value]()
        while waiting:
            value = waiting.pop()
            op = self._graph.producers.get(value)
            if op and value not in self._leaves and is_float(value):
                sources = set(map(self._first, op.inputs)) - seen
                seen |= sources
                waiting += sources
        return seen.intersection(self._leaves)

    def _first(self, value: Value) -> Value:
        return self._equals.get(value, value)

    def _aligned(self, x: np.ndarray, labels: Labels) -> np.ndarray:
        own, order = [k for k in labels if k], self._found.order
        x = x.squeeze().transpose([own.index(k) for k in order if k in own])
        return x.reshape([_SIZE if k in own else 1 for k in order])

    def _run(self, value: Value, values: dict[Value, np.ndarray]) -> np.ndarray:
        first = self._first(value)
        if first not in values:
            with np.errstate(all="ignore"):
                found = self._compute(value, functools.partial(self._run, values=values))
            values[first] = np.broadcast_to(found, _small(value))
        return values[first]

    def _compute(self, value: Value, run: Callable[[Value], np.ndarray]) -> Any:
        op, first = self._graph.producers.get(value), self._first(value)
        if (number := self._graph.scalar(value)) is not None and first not in self._leaves:
            return np.float64(_tamed(number))
        if op is None or (first in self._leaves and number is None) or self._is_opaque(op):
            return self._draw(first, op, number)
        args = [run(v) for v in op.inputs]
        if any(self._first(v) in self._from_matmuls for v in op.inputs):
            self._from_matmuls.add(first)
        if not self._is_allowed(op):
            raise _UnknownError
        return _apply(op, args)

    def _is_opaque(self, op: Op) -> bool:
        """Whether its result counts as a variable of its own."""
        if op.outputs[0] in self._inside or _is_view(op):
            return False
        is_smooth = op.name in (*_SMOOTH, "convert_element_type", "integer_pow")
        return not is_smooth or not is_float(op.outputs[0])

    def _is_allowed(self, op: Op) -> bool:
        (result,), first = op.outputs, self._first(op.outputs[0])
        if first in self._forward:
            return True
        is_from_matmul = first in self._from_matmuls
        if op.name in _TESTS:
            return not is_from_matmul and (op.name in ("and", "eq") or self._is_at_kink(op))
        if op.name == "convert_element_type" and (is_from_matmul or result in self._inside):
            return result.dtype in self._dtypes and (is_cast(op) or op.inputs[0].dtype == bool)
        return op.name not in (*_KINKS, "reduce_max")

    def _is_at_kink(self, test: Op) -> bool:
        """Whether it compares the operands of a kink. Any other threshold might not be reached."""

        def is_among(value: Value, kink: Op) -> bool:
            own = self._run(value, self._values)
            return any((own == self._run(v, self._values)).all() for v in kink.inputs)

        return any(all(is_among(value, kink) for value in test.inputs) for kink in self._kinks)

    def _draw(self, value: Value, op: Op | None, number: float | None) -> np.ndarray:
        shape = _small(value)
        if number is not None:
            found = np.full(shape, _tamed(number))
        elif value.dtype == bool:  # A switch that was off would hide what it guards.
            found = (self._random.permutation(math.prod(shape)) % 3 != 1).reshape(shape)
        elif not is_float(value):
            found = self._random.integers(1, 4, shape).astype(float)
        else:
            found = self._random.uniform(0.5, 1.5, shape)
        if op and op.name == "dot_general" and value not in self._leaves:
            self.matmuls.append(op)
            self._from_matmuls.add(value)
        return self._drawn.setdefault(value, found)


def _apply(op: Op, args: list[np.ndarray]) -> Any:
    x, params = args[0], op.params
    if function := _SMOOTH.get(op.name) or _KINKS.get(op.name) or _TESTS.get(op.name):
        return function(*args)
    if op.name in ("reduce_max", "reduce_sum"):
        return (np.max if op.name == "reduce_max" else np.sum)(x, tuple(params["axes"]))
    if op.name == "integer_pow":
        return x ** params["y"]
    if op.name == "transpose":
        return x.transpose(params["permutation"])
    if op.name == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        x = x.transpose(np.argsort(kept))
        return np.expand_dims(x, [d for d in range(op.outputs[0].ndim) if d not in kept])
    return x.reshape(_small(op.outputs[0])).astype(float if is_float(op.outputs[0]) else x.dtype)


def _tamed(number: float) -> float:
    """A stand-in near 1, so that no constant hides a term. The order is kept, and so are 0 to 2."""
    size = abs(number)
    if 0 < size < 1:
        return math.copysign((1 + size) / 2, number)
    return math.copysign(3 - 1 / math.log2(size), number) if size > 2 else number


def _small(value: Value) -> tuple[int, ...]:
    return tuple(1 if size == 1 else _SIZE for size in value.shape)
