"""Places the ops that `jax.checkpoint` repeats, so that a cut may run through a checkpoint."""

import collections
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.dataflow import crossing_bytes, dependents
from autopar.ir.edit import clone
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Phase, Site
from autopar.ir.value_numbering import find_duplicates

_SegmentSets = Mapping[Value, set[int]]


class CheckpointedOps:
    """The recomputed ops among those of the given loops. Each segment repeats only its own.

    Attributes:
        ops: Those that only the rest of their loop's backward pass reads.
        twins: The forward value that a recomputed one is equal to.
    """

    def __init__(self, program: Program, loops: Iterable[Sequence[Op]]) -> None:
        self.program = program
        self.ops: set[Op] = set()
        tied = {op for ops in loops for op in ops if op.name not in primitives.MERGES}
        leaving = set(program.outputs)
        for op in reversed(program.ops):
            if op in tied and op.origin.is_recomputed and leaving.isdisjoint(op.outputs):
                self.ops.add(op)
            elif op not in tied or op.origin.is_recomputed:
                leaving.update(op.inputs)
        self.duplicates = find_duplicates(program) if self.ops else {}

    def copy_to_users(self, sites: Mapping[Op, Site]) -> tuple[Program, dict[Op, Site]]:
        """Recomputes in each user's job, starting from what the forward pass sent it."""
        if not self.ops:
            return self.program, dict(sites)
        producers = self.program.producers

        def source(value: Value, site: Site) -> Value:
            has_duplicate = value in self.duplicates and producers[value] in self.ops
            made = sites.get(producers[self.duplicates[value]]) if has_duplicate else None
            if made is None or made.phase != site.phase or made.has_backward:
                return value
            return value if made.segment == site.segment else self.duplicates[value]

        runs: dict[Op, set[Site]] = collections.defaultdict(set)
        for op in reversed(self.program.ops):
            for site in [sites[op]] if op in sites else runs.get(op, ()):
                for value in op.inputs:
                    if producers.get(source(value, site)) in self.ops:
                        runs[producers[value]].add(site)

        ops: list[Op] = []
        placed: dict[Op, Site] = {}
        copies: dict[tuple[Value, Site], Value] = {}

        def operands(op: Op, site: Site) -> tuple[Value, ...]:
            return tuple(copies.get((v, site)) or source(v, site) for v in op.inputs)

        for op in self.program.ops:
            if op in sites:
                ops.append(op.replace(inputs=operands(op, sites[op])))
                placed[ops[-1]] = sites[op]
            elif op in self.ops:
                for site in sorted(runs.get(op, ())):
                    ops.append(clone(op, operands(op, site)))
                    placed[ops[-1]] = site
                    for value, copy in zip(op.outputs, ops[-1].outputs, strict=True):
                        copies[value, site] = copy
            else:
                ops.append(op)
        return self.program.replace(ops=tuple(ops)), placed


def cut_backward(
    program: Program,
    boundary: Boundary,
    forward: Mapping[Op, int],
    ops: Sequence[Op],
    again: CheckpointedOps,
) -> dict[Op, int]:
    """The segment of each of the backward `ops`, given those of the forward ones."""
    segments = max(forward.values(), default=0) + 1
    if segments == 1:
        return dict.fromkeys(ops, 0)
    holders = _holders(program, boundary.kinds(program).weights, forward, again)
    return _mirror(ops, holders, _owners(program, boundary, holders), segments)


def _holders(
    program: Program, weights: Sequence[Value], forward: Mapping[Op, int], again: CheckpointedOps
) -> _SegmentSets:
    """The segments that have each activation, each weight, and each value made from weights."""
    readers, of_weights = stages_reading(program, forward), dependents(program, weights)
    found = {weight: readers[weight] for weight in weights if weight in readers}
    for op in program.ops:
        known = [found[value] for value in op.inputs if value in found]
        for value in op.outputs:
            if op in forward:
                found[value] = {forward[op], *readers.get(value, ())}
            elif again.duplicates.get(value) in found:
                found[value] = found[again.duplicates[value]]
            elif op in again.ops and known:
                found[value] = set.intersection(*known) or {max(map(min, known))}
            elif not op.site.in_loop and value in readers and value in of_weights:
                found[value] = readers[value]
            elif op.site.phase == Phase() and known:
                found[value] = set().union(*known)
    return found


def stages_reading(program: Program, stage_of: Mapping[Op, int]) -> dict[Value, set[int]]:
    """The stages whose ops read each value, directly or through ops before the first loop."""
    readers: dict[Value, set[int]] = {}
    for op in reversed(program.ops):
        if op in stage_of:
            stages = set(op.params["sources"]) if op.name == primitives.RESTACK else {stage_of[op]}
        elif op.site.phase == Phase():
            stages = set().union(*(readers.get(value, ()) for value in op.outputs))
        else:
            continue
        if stages:
            for value in op.inputs:
                readers.setdefault(value, set()).update(stages)
    return readers


def _owners(program: Program, boundary: Boundary, holders: _SegmentSets) -> _SegmentSets:
    """The segments of each weight, for the values made from it and for those that update it."""
    owners = {
        new: set(holders[program.inputs[old]])
        for new, old in zip(program.outputs, boundary.aliases, strict=True)
        if old is not None and program.inputs[old] in holders
    }
    for op in reversed(program.ops):
        if not op.site.in_loop or op.name in primitives.MERGES:
            segments = set().union(*(owners.get(value, ()) for value in op.outputs))
            for value in op.inputs:
                if segments and value.size > 1:
                    owners.setdefault(value, set()).update(segments)
    in_loop = {value for op in program.ops if op.site.in_loop for value in op.outputs}
    return owners | {value: segments for value, segments in holders.items() if value not in in_loop}


def _mirror(
    ops: Sequence[Op], holders: _SegmentSets, owners: _SegmentSets, segments: int
) -> dict[Op, int]:
    """Cuts in mirror order: weights and gradients stay home, and then the fewest bytes cross."""
    crossing = crossing_bytes(ops)
    touches = collections.defaultdict(list)
    for i, op in enumerate(ops):
        for value in (*op.inputs, *op.outputs):
            if value in holders or value in owners:
                touches[value].append(i)
    prohibitive = int(crossing.max()) + sum(value.nbytes for value in touches)
    cuts = [0]
    # Ops before each new cut run on `segment` or a later one.
    for segment in range(segments - 1, 0, -1):
        change = np.zeros(len(ops) + 1, np.int64)
        for value, (first, *others) in touches.items():
            home = owners.get(value) or holders[value]
            cost = prohibitive if value in owners else value.nbytes
            if min(home) >= segment:
                change[0] += cost
                change[max(others, default=first) + 1] -= cost
            elif max(home) < segment:
                change[first + 1] += cost
        costs = crossing + np.cumsum(change)
        cuts.append(cuts[-1] + int(np.argmin(costs[cuts[-1] :])))
    segment_of = segments - np.searchsorted(cuts, np.arange(len(ops)), side="right")
    return dict(zip(ops, segment_of.tolist(), strict=True))
