"""`ForwardLine`: the forward ops of a loop as a row, with a place for each layer of a scan."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autopar.cost.ops import work
from autopar.ir import names
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.pipeline.mirror import crossing_bytes


class Unit(NamedTuple):
    """An op, or one `trip` of a scan over layers."""

    op: Op
    trip: int | None = None


class ForwardLine:
    """The units of a forward pass. A cut is the position of the first unit after it.

    Args:
        program: The whole program.
        ops: The forward ops that are tied to a stage.
        weights: The weights, and what is made from them outside the loops.
    """

    def __init__(self, program: Program, ops: Sequence[Op], weights: Collection[Value]) -> None:
        self._program, self.ops, self.weights = program, ops, weights
        self.units = [unit for op in ops for unit in self._units(op)]
        self.heavy = [i for i, unit in enumerate(self.units) if _is_heavy(unit)]

    def _units(self, op: Op) -> Iterator[Unit]:
        """A scan over layers has its weights stacked, and one over time has them as constants."""

        def size(values: Sequence[Value]) -> int:
            return sum(value.nbytes for value in values if value in self.weights)

        is_scan = op.name == "scan" and op.params["length"] > 1 and names.is_heavy(op)
        if is_scan and size(op.inputs[op.carries.stop :]) > size(op.inputs[: op.carries.start]):
            return (Unit(op, trip) for trip in range(op.params["length"]))
        return iter([Unit(op)])

    @functools.cached_property
    def widths(self) -> np.ndarray:
        """For a cut before each unit, the bytes that cross."""
        crossing = dict(zip(self.ops, crossing_bytes(self.ops).tolist(), strict=False))
        return np.array(
            [
                max(crossing[op], sum(op.inputs[i].nbytes for i in op.carries) if trip else 1)
                for op, trip in self.units
            ]
        )

    @functools.cached_property
    def done(self) -> np.ndarray:
        """The share of the work that lies before each unit, and before the end."""
        backward = (op for op in self._program.ops if op.site.in_loop and op.role is Role.BACKWARD)
        read_again = {self._source(value) for op in backward for value in op.inputs}
        each, factor = {}, 1
        for op in self.ops:
            if names.is_heavy(op):  # A frozen teacher has no backward pass, of twice the work.
                is_frozen = any(value in self.weights for value in op.inputs) or factor == 1
                factor = (
                    1 if is_frozen and read_again.isdisjoint(map(self._source, op.inputs)) else 3
                )
            each[op] = factor * work(op)
        works = [each[op] / (1 if trip is None else op.params["length"]) for op, trip in self.units]
        return np.cumsum([0.0, *works]) / max(sum(works), 1)

    def _source(self, value: Value) -> Value:
        """The weight of which a value is a cast or a view, or else the value."""
        while value in self.weights and (op := self._program.producers.get(value)):
            if len(op.inputs) != 1:
                break
            (value,) = op.inputs
        return value


def _is_heavy(unit: Unit) -> bool:
    return unit.trip is not None or names.is_heavy(unit.op)


def narrow_points(widths: np.ndarray, heavy: Sequence[int]) -> np.ndarray:
    """The narrowest point between each two matmuls. Of equals, the last."""
    return np.array([b - np.argmin(widths[b:a:-1]) for a, b in itertools.pairwise(heavy)], int)
