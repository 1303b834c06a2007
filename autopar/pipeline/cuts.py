"""Finds where to cut each loop into stages, from dataflow and cost alone.

Ops keep their trace order, so any cut is correct: whatever crosses it is sent.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from autopar.cost.ops import work
from autopar.errors import StrategyError
from autopar.ir import names
from autopar.ir.dataflow import dependents
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import JobKind, Site
from autopar.pipeline.boundary import Boundary
from autopar.pipeline.mirror import crossing_bytes, cut_backward

# What doubling the bytes that cross a cut costs, against the squared shares of the stages. It
# moves a cut by up to a fifth of a stage to find a narrower place.
_DOUBLING_PENALTY = 0.1


def cut_loops(
    program: Program, boundary: Boundary, stages: int, by_hand: Mapping[Op, int] | None
) -> dict[Op, Site]:
    """The site of each loop op that is tied to a stage.

    The others need no weight and no matmul, as masks do: each stage computes those for itself.
    """
    weights = boundary.weights(program)
    matmul_results = [v for op in program.ops if names.is_heavy(op) for v in op.outputs]
    tied = dependents(
        program, [*weights, *matmul_results, *(v for op in by_hand or () for v in op.outputs)]
    )
    loops = collections.defaultdict(list)
    for op in program.ops:
        if op.site.in_loop and op.outputs[0] in tied:
            loops[op.site.phase].append(op)
    halves = {phase: _forward_and_backward(ops) for phase, ops in loops.items()}
    if by_hand is None:
        _check_fillable([forward for forward, _ in halves.values()], stages)

    sites: dict[Op, Site] = {}
    for phase, (forward, backward) in halves.items():
        stage_of = (
            _cut_forward(forward, stages)
            if by_hand is None
            else {op: by_hand.get(op, 0) for op in forward}
        )
        sites.update((op, Site(phase, stage)) for op, stage in stage_of.items())
        mirrored = cut_backward(program, boundary, stage_of, backward)
        sites.update((op, Site(phase, stage, JobKind.BACKWARD)) for op, stage in mirrored.items())
        for op in loops[phase]:
            if op.name in names.MERGES:
                sites[op] = sites[program.producers[op.inputs[0]]]
    return sites


def _forward_and_backward(ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
    forward, backward, late = [], [], set[Value]()
    for op in ops:
        if op.name in names.MERGES:
            continue
        if op.role is Role.BACKWARD or not late.isdisjoint(op.inputs):
            backward.append(op)
            late.update(op.outputs)
        else:
            forward.append(op)
    return forward, backward


def _check_fillable(loops: Sequence[Sequence[Op]], stages: int) -> None:
    heavy = max(([op for op in ops if names.is_heavy(op)] for ops in loops), key=len, default=[])
    if stages <= max(len(heavy), 1):
        return
    hints = [f" The {op.name} at {op.source} counts as one." for op in heavy if op.regions]
    raise StrategyError(
        f"The mesh has pp={stages}, but the model can fill only {max(len(heavy), 1)}: each stage "
        f"needs a matmul or convolution of the forward pass, which has {len(heavy)}."
        f"{''.join(hints[:1])} Use pp={max(len(heavy), 1)}, and give the other devices to dp or "
        "tp. To compute on arrays that are spread over stages, ap.gather them first."
    )


def _cut_forward(ops: Sequence[Op], stages: int) -> dict[Op, int]:
    heavy = [i for i, op in enumerate(ops) if names.is_heavy(op)]
    stages = min(stages, len(heavy))
    if stages <= 1:
        return dict.fromkeys(ops, 0)
    crossing = crossing_bytes(ops)
    # The narrowest point between each two matmuls. The last such keeps a bias with its matmul.
    points = [b - int(np.argmin(crossing[b:a:-1])) for a, b in itertools.pairwise(heavy)]
    done = np.cumsum([0.0, *map(work, ops)])
    shares = done[points] * stages / max(done[-1], 1)
    chosen = _balance(shares, np.maximum(crossing[points], 1), stages)
    stage_of = np.searchsorted([points[i] for i in chosen], np.arange(len(ops)), side="right")
    return dict(zip(ops, stage_of.tolist(), strict=True))


def _balance(shares: np.ndarray, widths: np.ndarray, stages: int) -> list[int]:
    """Which points to cut at, by dynamic programming. An even stage has a share of 1."""
    gaps = shares[None, :] - shares[:, None]
    # Widths are compared within half a stage, since they can change all along a model.
    narrowest_near = np.where(np.abs(gaps) <= 0.5, widths[None, :], np.inf).min(axis=1)
    penalty = _DOUBLING_PENALTY * np.log2(widths / narrowest_near)
    step = np.where(np.triu(np.ones_like(gaps, bool), 1), gaps**2, np.inf)
    best, previous = shares**2 + penalty, []
    for _ in range(stages - 2):
        totals = best[:, None] + step
        previous.append(totals.argmin(axis=0))
        best = totals.min(axis=0) + penalty
    chosen = [int(np.argmin(best + (stages - shares) ** 2))]
    for choices in reversed(previous):
        chosen.append(int(choices[chosen[-1]]))
    return chosen[::-1]
