"""Cuts each loop into segments, and gives its ops their sites.

Ops keep their trace order, so any cut is correct: whatever crosses it is sent.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.compiler.stages.backward import CheckpointedOps, cut_backward
from autopar.compiler.stages.cut_points import ForwardPass, balanced_cuts
from autopar.compiler.stages.layer_scans import split_scans
from autopar.compiler.stages.named_cuts import cuts_before, cuts_between_layers
from autopar.errors import StrategyError
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.dataflow import dependents
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import JobKind, Phase, Site
from autopar.layout.mesh import ProcessMesh
from autopar.options.strategy import Pipeline


class Segments(NamedTuple):
    """A program whose forward ops are cut.

    Attributes:
        placement: The stage of each segment.
        segment_of: The segment of the forward ops, and of those that follow a scan's pieces.
    """

    program: Program
    placement: tuple[int, ...]
    segment_of: Mapping[Op, int]


def cut_forward(
    program: Program,
    boundary: Boundary,
    meshes: Sequence[ProcessMesh],
    placement: Sequence[int],
    options: Pipeline,
) -> Segments:
    """Cuts by the user's names; else, without gradients, by where the weights lie; else by cost."""
    lines, longest = forward_lines(program, boundary)
    is_named = bool(options.cuts or options.vpp_seg_method)
    stages_of = {} if is_named else _where_weights_lie(program, boundary, meshes)
    if stages_of:
        sole = (stages_of.get(op, ()) for op in longest.ops)
        met = [stage for stage, _ in itertools.groupby(min(s) for s in sole if len(s) == 1)]
        if len(met) > len(placement) and len(set(met)) == len(meshes):
            placement = met
    if not is_named:
        _check_fillable(program, longest, len(meshes), len(placement))

    trips: dict[Op, list[int]] = collections.defaultdict(list)
    for line in sorted(lines or [longest], key=lambda line: line is not longest):
        if line is longest and options.cuts:
            cuts = cuts_before(line, options.cuts, len(placement))
        elif line is longest and options.vpp_seg_method and line.units:
            cuts = cuts_between_layers(line, options.vpp_seg_method, len(placement))
        else:
            # Other passes through the model keep to the named one's cuts where they can.
            same = _stages_by_weight(longest, trips, placement, line) if is_named else stages_of
            cuts = balanced_cuts(line, placement, same)
        segments = np.searchsorted(cuts, np.arange(len(line.units)), side="right")
        for unit, segment in zip(line.units, segments.tolist(), strict=True):
            trips[unit.op].append(segment)
    program, segment_of = split_scans(program, longest.weights, trips, placement)
    return Segments(program, tuple(placement), segment_of)


def forward_lines(program: Program, boundary: Boundary) -> tuple[list[ForwardPass], ForwardPass]:
    """The line of each loop, and the longest."""
    weights = boundary.kinds(program).prepared_weights
    loops = tied_ops(program, boundary, ())
    lines = [ForwardPass(program, forward_and_backward(ops)[0], weights) for ops in loops.values()]
    empty = ForwardPass(program, [], ())
    return lines, max(lines, key=lambda line: len(line.matmuls), default=empty)


def place_loops(cut: Segments, boundary: Boundary) -> tuple[Program, dict[Op, Site]]:
    """The site of each loop op that is tied to a stage.

    The others need no weight and no matmul, as masks do: each stage computes those for itself.
    """
    program, placement, segment_of = cut
    loops = tied_ops(program, boundary, segment_of)
    again = CheckpointedOps(program, loops.values() if len(placement) > 1 else ())
    sites: dict[Op, Site] = {}
    for phase, ops in loops.items():
        forward, backward = forward_and_backward(ops)
        first: dict[Op, int] = {}
        for op in forward:  # Those that were added after the cut follow their operands.
            reached = [first.get(program.producers.get(value, op), 0) for value in op.inputs]
            first[op] = segment_of.get(op, max(reached, default=0))
        cut_ops = [op for op in backward if op not in again.ops and op not in segment_of]
        second = cut_backward(program, boundary, first, cut_ops, again)
        for kind, found in (JobKind.FORWARD, first), (JobKind.BACKWARD, second):
            sites.update((op, Site(phase, placement[s], kind, s)) for op, s in found.items())
        for op in ops:  # Merges, and what else only finishes off a result, stay with that.
            if op not in sites and op not in again.ops:
                producers = (program.producers.get(value) for value in op.inputs)
                if known := [sites[producer] for producer in producers if producer in sites]:
                    sites[op] = max(known)
    return again.copy_to_users(sites)


def tied_ops(program: Program, boundary: Boundary, placed: Iterable[Op]) -> dict[Phase, list[Op]]:
    """For each loop's phase, the ops that follow from a weight, a matmul or a `placed` op."""
    roots = [*placed, *filter(primitives.has_matmul, program.ops)]
    results = [value for op in roots for value in op.outputs]
    tied = dependents(program, [*boundary.kinds(program).weights, *results])
    loops = collections.defaultdict(list)
    for op in program.ops:
        if op.site.in_loop and op.outputs[0] in tied:
            loops[op.site.phase].append(op)
    return loops


def forward_and_backward(ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
    """A loop's ops that need nothing from its backward pass, and the others."""
    forward, backward, late = [], [], set[Value]()
    for op in ops:
        if op.name in primitives.MERGES:
            continue
        if op.role is Role.BACKWARD or not late.isdisjoint(op.inputs):
            backward.append(op)
            late.update(op.outputs)
        else:
            forward.append(op)
    return forward, backward


def _where_weights_lie(
    program: Program, boundary: Boundary, meshes: Sequence[ProcessMesh]
) -> dict[Op, set[int]]:
    """The stages that have each op's weights already, if a pipeline has placed them."""
    if program.has_gradient:
        return {}
    held: dict[Value, set[int]] = {}
    for value, leaf in zip(program.inputs, boundary.leaves, strict=True):
        given = leaf.constraint.mesh if leaf.constraint else None
        ids = set(given.process_ids if given else ())
        stages = {stage for stage, mesh in enumerate(meshes) if ids >= set(mesh.process_ids)}
        if 0 < len(stages) < len(meshes) and not leaf.holds_examples:
            held[value] = stages
    if len(set().union(*held.values())) < len(meshes):
        return {}
    found = {}
    for op in program.ops:
        if known := [held[value] for value in op.inputs if value in held]:
            found[op] = set.intersection(*known)
            if not op.site.in_loop:
                held.update(dict.fromkeys(op.outputs, found[op]))
    return found


def _stages_by_weight(
    named: ForwardPass, trips: Mapping[Op, list[int]], placement: Sequence[int], line: ForwardPass
) -> dict[Op, set[int]]:
    held: dict[Value, set[int]] = collections.defaultdict(set)
    for op in named.ops:
        for value in filter(named.weights.__contains__, op.inputs):
            held[value].update(placement[segment] for segment in trips.get(op, ()))
    return {op: held[value] for op in line.ops for value in op.inputs if held.get(value)}


def _uncounted_hint(program: Program, line: ForwardPass) -> str:
    matmuls = list(filter(primitives.has_matmul, program.ops))
    for op in reversed(matmuls):
        if op.role is Role.FORWARD and not op.site.in_loop:
            return f" The {op.name} at {op.source} runs on the whole batch, and does not count."
    for op, trip in line.units:
        if op.regions and trip is None and primitives.has_matmul(op):
            return f" The {op.name} at {op.source} counts as one."
    counted = set(line.ops)
    for op in matmuls:
        if op not in counted and op.role is Role.OTHER and program.has_gradient:
            return f" The {op.name} at {op.source} follows a gradient, and does not count."
    return ""


def _check_fillable(program: Program, line: ForwardPass, stages: int, segments: int) -> None:
    most = max(len(line.matmuls), 1)
    if segments <= most:
        return
    hint = _uncounted_hint(program, line)
    asked = f"pp={stages} and {segments} segments" if segments > stages else f"pp={stages}"
    remedy = f"Use pp={most}, and give the other devices to dp or tp"
    raise StrategyError(
        f"The mesh has {asked}, but the model can fill only {most}: each needs a matmul or "
        f"convolution of the forward pass, which has {len(line.matmuls)}.{hint} "
        f"{remedy if stages > most else 'Use a smaller vpp_degree'}. To compute on arrays that "
        "are spread over stages, ap.gather them first."
    )
