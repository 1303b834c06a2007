"""The places where a forward pass can be cut, and the automatic choice among them.

`ForwardPass` lists a loop's forward ops in order, with the work before each position and the bytes
that cross it. `balanced_cuts` picks the positions that give the segments about equal work and send
few bytes between them.
"""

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

# The cost of doubling the bytes that cross a cut, added to the sum of the segments' squared shares
# of the work. It moves a cut by up to a fifth of a segment to a place where fewer bytes cross.
_DOUBLING_PENALTY = 0.1
# Splitting a scan's layers evenly lets its stacked weights stay where they are stored. That is
# worth making the slowest stage this many times slower.
_EVEN_STACK_ALLOWANCE = 1.25
# The cost of each unit that runs away from its preferred stages. It outweighs all the rest.
_MISPLACED_PENALTY = 1e6


class Unit(NamedTuple):
    """The smallest thing that a cut cannot divide: an op, or one `trip` of a scan over layers."""

    op: Op
    trip: int | None = None


class ForwardPass:
    """A loop's forward pass as a list of units. A cut is the index of the first unit after it.

    Args:
        program: The whole program.
        ops: The forward ops that are tied to a stage (see `cuts.tied_ops`).
        weights: The weights, and what is made from them outside the loops, such as their casts.

    Attributes:
        matmuls: The indices of the units that are or contain a matmul. Each segment needs one.
    """

    def __init__(self, program: Program, ops: Sequence[Op], weights: Collection[Value]) -> None:
        self._program, self.ops, self.weights = program, ops, weights
        self.units = [unit for op in ops for unit in self._units(op)]
        self.matmuls = [i for i, unit in enumerate(self.units) if primitives.has_matmul(unit.op)]

    def _units(self, op: Op) -> list[Unit]:
        """One unit per trip if `op` is a scan over layers, and otherwise one for the whole op.

        A scan over layers takes most of its weights' bytes as stacked `xs`. A scan over time, such
        as an RNN's, takes them as constants: all its trips share them, so it stays whole.
        """

        def size(values: Sequence[Value]) -> int:
            return sum(value.nbytes for value in values if value in self.weights)

        is_scan = op.name == "scan" and op.params["length"] > 1 and primitives.has_matmul(op)
        if is_scan and size(op.inputs[op.carries.stop :]) > size(op.inputs[: op.carries.start]):
            return [Unit(op, trip) for trip in range(op.params["length"])]
        return [Unit(op)]

    @functools.cached_property
    def widths(self) -> np.ndarray:
        """For each unit, the bytes that a cut just before it would send.

        A cut between two trips of a scan sends at least the scan's carry.
        """
        crossing = dict(zip(self.ops, crossing_bytes(self.ops).tolist(), strict=False))
        widths = []
        for op, trip in self.units:
            carry_bytes = sum(op.inputs[i].nbytes for i in op.carries) if trip else 1
            widths.append(max(crossing[op], carry_bytes))
        return np.array(widths)

    @functools.cached_property
    def work_before(self) -> np.ndarray:
        """The cumulative fraction of the work before each unit, with one more entry for the end.

        Work includes the backward pass, which costs twice the forward one, so an op counts three
        times. In a frozen part of the model, such as a teacher, it counts once. A matmul is frozen
        if backward reads none of its operands; but one without weights, as in attention, is never
        frozen right after a trained one. Other ops count like the matmul before them.
        """
        backward = (op for op in self._program.ops if op.site.in_loop and op.role is Role.BACKWARD)
        backward_reads = {self._source(value) for op in backward for value in op.inputs}
        each, factor = {}, 1
        for op in self.ops:
            if primitives.has_matmul(op):
                may_be_frozen = factor == 1 or any(value in self.weights for value in op.inputs)
                sources = map(self._source, op.inputs)
                is_frozen = may_be_frozen and backward_reads.isdisjoint(sources)
                factor = 1 if is_frozen else 3
            each[op] = factor * work(op)
        works = [each[op] / (1 if trip is None else op.params["length"]) for op, trip in self.units]
        return np.cumsum([0.0, *works]) / max(sum(works), 1)

    def _source(self, value: Value) -> Value:
        """The weight behind a cast or view, such as `w` for `w.T`. Other values stay themselves."""
        while value in self.weights and (op := self._program.producers.get(value)):
            if len(op.inputs) != 1:
                break
            (value,) = op.inputs
        return value


def balanced_cuts(
    forward: ForwardPass, placement: Sequence[int], stages_of: Mapping[Op, Collection[int]]
) -> list[int]:
    """The cuts that give the segments about equal work, and send few bytes between them.

    `placement` has the stage of each segment. `stages_of` has preferred stages for some ops, such
    as those that already hold their weights, and comes before balance. A pass with fewer matmuls
    than segments fills only the first segments, and so gets fewer cuts.
    """
    placement = placement[: len(forward.matmuls)]
    if len(placement) <= 1:
        return []
    misplaced = {
        stage: np.cumsum([0, *(stage not in stages_of.get(op, [stage]) for op, _ in forward.units)])
        for stage in set(placement)
    }
    options = [
        _candidates(forward, (misplaced[before] - misplaced[after])[:-1], len(placement))
        for before, after in itertools.pairwise(placement)
    ]
    cuts = _cheapest_cuts(options, forward.work_before * len(placement))
    if stages_of or len(set(placement)) < len(placement):
        return cuts
    return _prefer_even_layers(forward, cuts)


def _candidates(
    forward: ForwardPass, misplaced: np.ndarray, segments: int
) -> tuple[np.ndarray, np.ndarray]:
    """The candidate positions for one cut, the best between each two matmuls, and their penalties.

    `misplaced[i]` is, up to a constant, the number of units that a cut at `i` puts outside their
    preferred stages. The penalty grows with that and with the bytes that cross the cut.
    """
    # Fewest misplaced units first, then fewest bytes. Ties go to the last position, which keeps a
    # bias with its matmul.
    score = misplaced * (forward.widths.max() + 1) + forward.widths
    points = narrow_points(score, forward.matmuls)
    shares, widths = forward.work_before[points] * segments, forward.widths[points]
    # A width is compared only with those within half a segment, since activations can grow or
    # shrink all along a model, as in a CNN.
    near = np.abs(shares[None, :] - shares[:, None]) <= 0.5
    narrowest = np.where(near, widths[None, :], np.inf).min(axis=1)
    penalty = _DOUBLING_PENALTY * np.log2(widths / narrowest)
    return points, penalty + _MISPLACED_PENALTY * misplaced[points]


def _cheapest_cuts(
    options: Sequence[tuple[np.ndarray, np.ndarray]], work_before: np.ndarray
) -> list[int]:
    """Picks one candidate for each cut, in increasing order, by dynamic programming.

    It minimizes the sum of the segments' squared shares of the work, plus the cuts' penalties.
    `options` has each cut's `(positions, penalties)`. `done` is the cumulative work, scaled so that
    an even share is 1.
    """
    points, penalty = options[0]
    best, previous = work_before[points] ** 2 + penalty, []
    for (earlier, _), (points, penalty) in itertools.pairwise(options):
        shares = work_before[points][None, :] - work_before[earlier][:, None]
        totals = best[:, None] + np.where(np.triu(np.ones_like(shares, bool), 1), shares**2, np.inf)
        previous.append(totals.argmin(axis=0))
        best = totals.min(axis=0) + penalty
    chosen = [int(np.argmin(best + (work_before[-1] - work_before[points]) ** 2))]
    for choices in reversed(previous):
        chosen.append(int(choices[chosen[-1]]))
    return [int(points[i]) for (points, _), i in zip(options, reversed(chosen), strict=True)]


def _prefer_even_layers(forward: ForwardPass, cuts: list[int]) -> list[int]:
    """Cuts that split one scan's layers evenly, if they are nearly as good, and otherwise `cuts`.

    With equal numbers of layers, each stage runs just the shard of the stacked weights that it
    stores, so no weights move.
    """

    def slowest(cuts: list[int]) -> float:
        return np.diff(forward.work_before[[0, *cuts, -1]]).max()

    for start, (op, trip) in enumerate(forward.units):
        if trip == 0 and op.params["length"] % (len(cuts) + 1) == 0:
            each = op.params["length"] // (len(cuts) + 1)
            even = [start + each * (i + 1) for i in range(len(cuts))]
            if slowest(even) <= _EVEN_STACK_ALLOWANCE * slowest(cuts):
                return even
    return cuts
