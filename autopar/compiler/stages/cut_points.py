"""`ForwardPass`: the forward ops of a loop as a row, with a place for each layer of a scan."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.cost.seconds import work
from autopar.ir import primitives
from autopar.ir.dataflow import crossing_bytes, narrow_points
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value

# What doubling the bytes that cross a cut costs, against the squared shares of the segments. It
# moves a cut by up to a fifth of a segment to find a narrower place.
_DOUBLING_PENALTY = 0.1
# Even cuts let a stack of layers stay where it is stored, which is worth a stage this much slower.
_EVEN_STACK_ALLOWANCE = 1.25
_MISPLACED_PENALTY = 1e6


class Unit(NamedTuple):
    """An op, or one `trip` of a scan over layers."""

    op: Op
    trip: int | None = None


class ForwardPass:
    """The units of a forward pass. A cut is the position of the first unit after it.

    Args:
        program: The whole program.
        ops: The forward ops that are tied to a stage.
        weights: The weights, and what is made from them outside the loops.
    """

    def __init__(self, program: Program, ops: Sequence[Op], weights: Collection[Value]) -> None:
        self._program, self.ops, self.weights = program, ops, weights
        self.units = [unit for op in ops for unit in self._units(op)]
        self.matmuls = [i for i, unit in enumerate(self.units) if primitives.has_matmul(unit.op)]

    def _units(self, op: Op) -> list[Unit]:
        """A scan over layers has its weights stacked, and one over time has them as constants."""

        def size(values: Sequence[Value]) -> int:
            return sum(value.nbytes for value in values if value in self.weights)

        is_scan = op.name == "scan" and op.params["length"] > 1 and primitives.has_matmul(op)
        if is_scan and size(op.inputs[op.carries.stop :]) > size(op.inputs[: op.carries.start]):
            return [Unit(op, trip) for trip in range(op.params["length"])]
        return [Unit(op)]

    @functools.cached_property
    def widths(self) -> np.ndarray:
        """For a cut before each unit, the bytes that cross."""
        crossing = dict(zip(self.ops, crossing_bytes(self.ops).tolist(), strict=False))
        widths = []
        for op, trip in self.units:
            carry_bytes = sum(op.inputs[i].nbytes for i in op.carries) if trip else 1
            widths.append(max(crossing[op], carry_bytes))
        return np.array(widths)

    @functools.cached_property
    def done(self) -> np.ndarray:
        """The share of the work that lies before each unit, and before the end."""
        backward = (op for op in self._program.ops if op.site.in_loop and op.role is Role.BACKWARD)
        read_again = {self._source(value) for op in backward for value in op.inputs}
        each, factor = {}, 1
        for op in self.ops:
            if primitives.has_matmul(op):
                may_be_frozen = factor == 1 or any(value in self.weights for value in op.inputs)
                is_frozen = may_be_frozen and read_again.isdisjoint(map(self._source, op.inputs))
                factor = 1 if is_frozen else 3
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


def balanced_cuts(
    line: ForwardPass, placement: Sequence[int], stages_of: Mapping[Op, Collection[int]]
) -> list[int]:
    """Cuts for even work and little traffic. Some ops should stay on one of their `stages_of`."""
    placement = placement[: len(line.matmuls)]
    if len(placement) <= 1:
        return []
    misplaced = {
        stage: np.cumsum([0, *(stage not in stages_of.get(op, [stage]) for op, _ in line.units)])
        for stage in set(placement)
    }
    options = [
        _candidates(line, (misplaced[before] - misplaced[after])[:-1], len(placement))
        for before, after in itertools.pairwise(placement)
    ]
    cuts = _cheapest(options, line.done * len(placement))
    if stages_of or len(set(placement)) < len(placement):
        return cuts
    return _evened(line, cuts)


def _candidates(
    line: ForwardPass, misplaced: np.ndarray, segments: int
) -> tuple[np.ndarray, np.ndarray]:
    """The best point between each two matmuls, and its penalty."""
    # The last of equals keeps a bias with its matmul.
    rank = misplaced * (line.widths.max() + 1) + line.widths
    points = narrow_points(rank, line.matmuls)
    shares, widths = line.done[points] * segments, line.widths[points]
    # Widths are compared within half a segment, since they can change all along a model.
    near = np.abs(shares[None, :] - shares[:, None]) <= 0.5
    narrowest = np.where(near, widths[None, :], np.inf).min(axis=1)
    penalty = _DOUBLING_PENALTY * np.log2(widths / narrowest)
    return points, penalty + _MISPLACED_PENALTY * misplaced[points]


def _cheapest(options: Sequence[tuple[np.ndarray, np.ndarray]], done: np.ndarray) -> list[int]:
    """One of each cut's options, by dynamic programming. An even segment has a share of 1."""
    points, penalty = options[0]
    best, previous = done[points] ** 2 + penalty, []
    for (earlier, _), (points, penalty) in itertools.pairwise(options):
        shares = done[points][None, :] - done[earlier][:, None]
        totals = best[:, None] + np.where(np.triu(np.ones_like(shares, bool), 1), shares**2, np.inf)
        previous.append(totals.argmin(axis=0))
        best = totals.min(axis=0) + penalty
    chosen = [int(np.argmin(best + (done[-1] - done[points]) ** 2))]
    for choices in reversed(previous):
        chosen.append(int(choices[chosen[-1]]))
    return [int(points[i]) for (points, _), i in zip(options, reversed(chosen), strict=True)]


def _evened(line: ForwardPass, cuts: list[int]) -> list[int]:
    """The cuts that share one scan's layers out evenly instead, if those are nearly as good."""

    def slowest(cuts: list[int]) -> float:
        return np.diff(line.done[[0, *cuts, -1]]).max()

    for start, (op, trip) in enumerate(line.units):
        if trip == 0 and op.params["length"] % (len(cuts) + 1) == 0:
            each = op.params["length"] // (len(cuts) + 1)
            even = [start + each * (i + 1) for i in range(len(cuts))]
            if slowest(even) <= _EVEN_STACK_ALLOWANCE * slowest(cuts):
                return even
    return cuts
