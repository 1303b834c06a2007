"""Cuts a loop's backward pass into segments, to match the cuts of its forward pass.

`cut_backward` places the ordinary backward ops, so that each runs in the segment that has its
weights and saved activations. `CheckpointedOps` places the ops that `jax.checkpoint` recomputes.
Each segment recomputes only its own, so a cut may run through the middle of a checkpoint.
"""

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
    """The ops that `jax.checkpoint` recomputes in the given loops.

    They are left out when the backward pass is cut, and then copied to the jobs that read them.

    Attributes:
        ops: The recomputed ops whose results only their loop's backward pass reads. One whose
            result escapes, to an accumulator or out of the step, is placed like any backward op.
        duplicates: For a recomputed value, the forward value that it equals.
    """

    def __init__(self, program: Program, loops: Iterable[Sequence[Op]]) -> None:
        self.program = program
        self.ops: set[Op] = set()
        in_loops = {op for ops in loops for op in ops if op.name not in primitives.MERGES}
        escaping = set(program.outputs)
        for op in reversed(program.ops):
            if op in in_loops and op.origin.is_recomputed and escaping.isdisjoint(op.outputs):
                self.ops.add(op)
            elif op not in in_loops or op.origin.is_recomputed:
                escaping.update(op.inputs)
        self.duplicates = find_duplicates(program) if self.ops else {}

    def copy_to_users(self, sites: Mapping[Op, Site]) -> tuple[Program, dict[Op, Site]]:
        """Copies each recomputed op into every job that needs its result.

        Recomputation stops at the segment's edge: a value that another segment's forward job
        computed is read from there. `sites` has the other loop ops that are tied to a stage.
        Returns the new program, and the sites of those ops and of the copies.
        """
        if not self.ops:
            return self.program, dict(sites)
        producers = self.program.producers

        def source(value: Value, site: Site) -> Value:
            """What a job at `site` reads for `value`: itself, or another segment's original."""
            has_duplicate = value in self.duplicates and producers[value] in self.ops
            saved_at = sites.get(producers[self.duplicates[value]]) if has_duplicate else None
            if saved_at is None or saved_at.phase != site.phase or saved_at.has_backward:
                return value
            return value if saved_at.segment == site.segment else self.duplicates[value]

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
    remat: CheckpointedOps,
) -> dict[Op, int]:
    """The segment of each of the backward `ops`. `forward` has the segment of each forward op.

    The ops are cut into consecutive runs, from the last segment to the first. Each cut keeps every
    gradient on its weight's segment if it can, and then sends the fewest bytes.
    """
    segments = max(forward.values(), default=0) + 1
    if segments == 1:
        return dict.fromkeys(ops, 0)
    holders = _holders(program, boundary.kinds(program).weights, forward, remat)
    return _cut_in_reverse(ops, holders, _owners(program, boundary, holders), segments)


def _holders(
    program: Program, weights: Sequence[Value], forward: Mapping[Op, int], remat: CheckpointedOps
) -> _SegmentSets:
    """The segments that already have each value, so that backward can read it there for free.

    An activation is held where forward computes or reads it, and a recomputed one where its
    original is. A weight, or a value made from weights such as a cast, is held where forward reads
    it.
    """
    readers, from_weights = stages_reading(program, forward), dependents(program, weights)
    found = {weight: readers[weight] for weight in weights if weight in readers}
    for op in program.ops:
        known = [found[value] for value in op.inputs if value in found]
        for value in op.outputs:
            if op in forward:
                found[value] = {forward[op], *readers.get(value, ())}
            elif remat.duplicates.get(value) in found:
                found[value] = found[remat.duplicates[value]]
            elif op in remat.ops and known:  # Recomputed, with no original: where its operands are.
                found[value] = set.intersection(*known) or {max(map(min, known))}
            elif not op.site.in_loop and value in readers and value in from_weights:  # A cast.
                found[value] = readers[value]
            elif op.site.phase == Phase() and known:  # Made before the loops for backward alone.
                found[value] = set().union(*known)
    return found


def stages_reading(program: Program, stage_of: Mapping[Op, int]) -> dict[Value, set[int]]:
    """For each value, the stages of the ops in `stage_of` that read it.

    A read through ops before the first loop counts too: a stage that reads `w.astype(bf16)` also
    reads `w`. If `stage_of` holds segments, so does the result.
    """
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
    """The segments to which each weight belongs, and with it its gradient and its update.

    Ownership propagates backwards from each updated weight, through the optimizer and the
    accumulators, to the gradient in the loop. It skips scalars, such as a global norm, which all
    weights share. Values made from a weight outside the loops belong to their `holders`.
    """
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


def _cut_in_reverse(
    ops: Sequence[Op], holders: _SegmentSets, owners: _SegmentSets, segments: int
) -> dict[Op, int]:
    """Cuts the backward `ops` into consecutive runs, for the last segment down to the first.

    The cuts are chosen one at a time, each at its cheapest position. A position costs the bytes
    that cross it, plus the bytes of each saved activation that would be read on the wrong side of
    it, away from its `holders`. Parting a weight or gradient from its `owners` costs more than all
    of these together. Returns each op's segment.
    """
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
        # The cumulative sum of `change` is the cost of misplaced values at each position.
        change = np.zeros(len(ops) + 1, np.int64)
        for value, (first, *others) in touches.items():
            preferred = owners.get(value) or holders[value]
            cost = prohibitive if value in owners else value.nbytes
            if min(preferred) >= segment:
                change[0] += cost
                change[max(others, default=first) + 1] -= cost
            elif max(preferred) < segment:
                change[first + 1] += cost
        costs = crossing + np.cumsum(change)
        cuts.append(cuts[-1] + int(np.argmin(costs[cuts[-1] :])))
    segment_of = segments - np.searchsorted(cuts, np.arange(len(ops)), side="right")
    return dict(zip(ops, segment_of.tolist(), strict=True))
