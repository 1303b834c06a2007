"""Finds where to cut a forward pass, from dataflow and cost alone."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from autopar.ir.program import Op
from autopar.pipeline.forward_line import ForwardLine, narrow_points

# What doubling the bytes that cross a cut costs, against the squared shares of the segments. It
# moves a cut by up to a fifth of a segment to find a narrower place.
_DOUBLING_PENALTY = 0.1
# Even cuts let a stack of layers stay where it is stored, which is worth a stage this much slower.
_EVEN_STACK_ALLOWANCE = 1.25
_MISPLACED_PENALTY = 1e6


def balanced_cuts(
    line: ForwardLine, placement: Sequence[int], stages_of: Mapping[Op, Collection[int]]
) -> list[int]:
    """Cuts for even work and little traffic. Some ops should stay on one of their `stages_of`."""
    placement = placement[: len(line.heavy)]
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
    line: ForwardLine, misplaced: np.ndarray, segments: int
) -> tuple[np.ndarray, np.ndarray]:
    """The best point between each two matmuls, and its penalty."""
    # The last of equals keeps a bias with its matmul.
    rank = misplaced * (line.widths.max() + 1) + line.widths
    points = narrow_points(rank, line.heavy)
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


def _evened(line: ForwardLine, cuts: list[int]) -> list[int]:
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
