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
from autopar.ir.edit import dependents
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Site, Value

# What doubling the bytes that cross a cut costs, against the squared shares of the stages. It
# moves a cut by up to a fifth of a stage to find a narrower place.
_DOUBLING_PENALTY = 0.1


def cut_loops(program: Program, weights: Sequence[Value], stages: int) -> dict[Op, Site]:
    """The site of each loop op that is tied to a stage.

    The others need no weight and no matmul, as masks do: each stage computes those for itself.
    """
    matmul_results = [v for op in program.ops if names.is_heavy(op) for v in op.outputs]
    tied = dependents(program, [*weights, *matmul_results])
    loops = collections.defaultdict(list)
    for op in program.ops:
        if op.site.in_loop and op.outputs[0] in tied:
            loops[op.site.phase].append(op)
    passes = {phase: _two_passes(ops) for phase, ops in loops.items()}
    _check_fillable([forward for forward, _ in passes.values()], stages)

    sites: dict[Op, Site] = {}
    for phase, (forward, backward) in passes.items():
        stage_of = _cut_forward(forward, stages)
        sites.update((op, Site(phase, stage)) for op, stage in stage_of.items())
        places = _places(program, weights, stage_of)
        mirrored = _cut_backward(backward, places, max(stage_of.values(), default=0) + 1)
        sites.update((op, Site(phase, stage, True)) for op, stage in mirrored.items())
        for op in loops[phase]:
            if op.name in names.MERGES:
                sites[op] = sites[program.producers[op.inputs[0]]]
    return sites


def _two_passes(ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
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
        f"{''.join(hints[:1])} Use pp={max(len(heavy), 1)} or fewer, and give the other devices "
        "to dp or tp."
    )


def _crossing_bytes(ops: Sequence[Op]) -> np.ndarray:
    """For a cut before each op, and after the last: the bytes made before it and used after."""
    change = np.zeros(len(ops) + 2, np.int64)
    last_use = {value: i for i, op in enumerate(ops) for value in op.inputs}
    for i, op in enumerate(ops):
        for value in op.outputs:
            if value in last_use:
                change[i + 1] += value.nbytes
                change[last_use[value] + 1] -= value.nbytes
    return np.cumsum(change)[:-1]


def _cut_forward(ops: Sequence[Op], stages: int) -> dict[Op, int]:
    heavy = [i for i, op in enumerate(ops) if names.is_heavy(op)]
    stages = min(stages, len(heavy))
    if stages <= 1:
        return dict.fromkeys(ops, 0)
    crossing = _crossing_bytes(ops)
    # The narrowest place between each two matmuls. The last such keeps a bias with its matmul.
    places = [b - int(np.argmin(crossing[b:a:-1])) for a, b in itertools.pairwise(heavy)]
    done = np.cumsum([0.0, *map(work, ops)])
    shares = done[places] * stages / max(done[-1], 1)
    chosen = _balance(shares, np.maximum(crossing[places], 1), stages)
    stage_of = np.searchsorted([places[i] for i in chosen], np.arange(len(ops)), side="right")
    return dict(zip(ops, stage_of.tolist(), strict=True))


def _balance(shares: np.ndarray, widths: np.ndarray, stages: int) -> list[int]:
    """Which places to cut at, by dynamic programming. An even stage has a share of 1."""
    gaps = shares[None, :] - shares[:, None]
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


def _places(
    program: Program, weights: Sequence[Value], forward: Mapping[Op, int]
) -> dict[Value, set[int]]:
    """The stages that have each activation, each weight, and each value made from weights."""
    places = stages_reading(program, forward)
    found = {weight: places[weight] for weight in weights if weight in places}
    for op in program.ops:
        if op in forward:
            found.update((v, {forward[op], *places.get(v, ())}) for v in op.outputs)
        elif op.site.phase == 0 and (known := [found[v] for v in op.inputs if v in found]):
            found.update(dict.fromkeys(op.outputs, set().union(*known)))
    return found


def stages_reading(program: Program, stage_of: Mapping[Op, int]) -> dict[Value, set[int]]:
    """The stages whose ops read each value, directly or through ops before the first loop."""
    readers: dict[Value, set[int]] = {}
    for op in reversed(program.ops):
        if op in stage_of:
            stages = {stage_of[op]}
        elif op.site.phase == 0:
            stages = set().union(*(readers.get(value, ()) for value in op.outputs))
        else:
            continue
        for value in op.inputs if stages else ():
            readers.setdefault(value, set()).update(stages)
    return readers


def _cut_backward(
    ops: Sequence[Op], places: Mapping[Value, set[int]], stages: int
) -> dict[Op, int]:
    """Cuts in mirror order, where the fewest bytes cross, residuals and weights included."""
    crossing = _crossing_bytes(ops)
    last_use = {v: i for i, op in enumerate(ops) for v in op.inputs if v in places}
    first_use = {v: i for i, op in reversed(list(enumerate(ops))) for v in op.inputs if v in places}
    cuts = [0]
    for stage in range(stages - 1, 0, -1):  # Ops before this cut run on `stage` or a later one.
        change = np.zeros(len(ops) + 1, np.int64)
        for value in last_use:
            if min(places[value]) >= stage:
                change[0] += value.nbytes
                change[last_use[value] + 1] -= value.nbytes
            elif max(places[value]) < stage:
                change[first_use[value] + 1] += value.nbytes
        cuts.append(cuts[-1] + int(np.argmin((crossing + np.cumsum(change))[cuts[-1] :])))
    stage_of = stages - np.searchsorted(cuts, np.arange(len(ops)), side="right")
    return dict(zip(ops, stage_of.tolist(), strict=True))
