"""The remat passes: choose what each stage keeps for its backward jobs, and recompute the rest.

`choose_scan_residuals` does so inside scans. Outside them, `remat_layers` handles matmuls before
layouts are chosen, and `choose_residuals` handles cheap ops afterwards, when shard sizes are known.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autopar.compiler.remat.min_cut import Forward, Rematerializer, minimum_cut
from autopar.compiler.remat.policy import RematPolicy
from autopar.cost.ops import local_bytes
from autopar.ir import primitives
from autopar.ir.dataflow import use_counts
from autopar.ir.edit import Builder, prune, substitute
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.scans import Pair, ScanParts, stacked
from autopar.ir.site import JobKind, Phase, Site
from autopar.options.strategy import Strategy


def remat_layers(program: Program, policy: RematPolicy) -> Program:
    """Recomputes whatever the level allows, matmuls included, where that keeps fewer bytes.

    Layouts are not chosen yet, so values are measured at their global size.
    """
    if not policy.has_matmuls:
        return program
    for phase in loops_with_backward(program):
        forward, needed = forward_and_needed(program, phase)
        graph = policy.recomputable(forward, needed)
        kept = minimum_cut(graph, needed, lambda value: value.nbytes)
        program = recomputed(program, phase, graph, kept, is_fenced=True)
    return program


def choose_residuals(program: Program, policy: RematPolicy) -> Program:
    """Keeps the fewest bytes per device from which cheap ops can give all that backward reads."""
    attrs = program.attrs
    for phase in loops_with_backward(program):
        forward, needed = forward_and_needed(program, phase)
        if needed:
            graph = policy.cheap(forward)
            kept = minimum_cut(graph, needed, lambda value: local_bytes(value, attrs[value]))
            program = recomputed(program, phase, graph, kept, is_fenced=False)
    return program


def loops_with_backward(program: Program) -> list[Phase]:
    """The loops over micro-batches that contain backward jobs, in order."""
    return sorted({op.site.phase for op in program.ops if op.site.has_backward})


def forward_and_needed(program: Program, phase: Phase) -> tuple[list[Op], list[Value]]:
    """Returns a loop's forward ops, and those of their results that its backward ops read."""
    ops = [op for op in program.ops if op.site.phase == phase]
    forward = [op for op in ops if not op.site.has_backward and op.name not in primitives.MERGES]
    made = {value for op in forward for value in op.outputs}
    return forward, [v for op in ops if op.site.has_backward for v in op.inputs if v in made]


def recomputed(
    program: Program, phase: Phase, forward: Forward, kept: set[Value], is_fenced: bool
) -> Program:
    """Rewrites the backward jobs of loop `phase` to recompute the forward values not `kept`.

    Each job makes its own copy of an op, just before the first use, so that the results are not
    held for long. See `Rematerializer` for `is_fenced`.
    """
    remat_for = functools.cache(lambda site: Rematerializer(forward, kept, is_fenced))
    builder = Builder()
    for op in program.ops:
        if op.site.has_backward and op.site.phase == phase:
            op = op.replace(inputs=remat_for(op.site).get(op.inputs, builder, op.site))
        builder.add(op)
    return prune(program.with_ops(builder.ops))


class ScanCut(NamedTuple):
    """The min-cut problem of a scan: what should the forward scan stack for the backward scan?

    Attributes:
        first: The forward scan.
        second: The backward scan.
        saved: The stacked outputs that only `second` reads, as JAX chose them, each with
            the value of the forward body that it stacks.
        forward: The values of the forward body, and the ops that may recompute them.
    """

    first: Op
    second: Op
    saved: dict[Value, Value]
    forward: Forward

    @property
    def needed(self) -> list[Value]:
        """The saved values, except the scan's constants and scanned operands, which are free."""
        return [value for value in self.saved.values() if value in self.forward]

    def fewest_bytes(self) -> set[Value]:
        """The smallest set of the body's values to stack."""
        return minimum_cut(self.forward, self.needed, lambda value: value.nbytes)


def scan_cuts(program: Program, policy: RematPolicy) -> Iterator[ScanCut]:
    """Pairs each top-level backward scan with the forward scan whose residuals it reads.

    Both must be in the same loop and segment, and no scan is in two pairs.
    """
    scans = [op for op in program.ops if op.name == "scan"]
    counts = use_counts(program) if scans else {}
    paired: set[Op] = set()
    for second in (op for op in scans if op.role is Role.BACKWARD):
        stacks = [value for value in second.inputs[second.carries.stop :] if counts[value] == 1]
        for first in filter(None, map(program.producers.get, stacks)):
            is_forward_scan = first.name == "scan" and first.role is Role.FORWARD
            in_same_segment = first.site == second.site.in_job(JobKind.FORWARD)
            if is_forward_scan and in_same_segment and first not in paired:
                paired.add(first)
                scan = ScanParts.of(first)
                saved = {outer: inner for outer, inner in scan.ys if outer in stacks}
                forward: dict[Value, Op | None] = {inner: None for _, inner in scan.inits}
                forward |= policy.recomputable(scan.ops, (), carries=list(forward))
                yield ScanCut(first, second, saved, forward)
                break


def choose_scan_residuals(program: Program, strategy: Strategy) -> Program:
    """Makes each forward scan stack the fewest bytes, and its backward scan recompute the rest.

    Left alone, JAX would stack even the casts of the weights.
    """
    cuts = scan_cuts(program, RematPolicy(strategy.recompute))
    return restacked(program, [(cut, cut.fewest_bytes()) for cut in cuts])


def restacked(program: Program, cuts: Iterable[tuple[ScanCut, set[Value]]]) -> Program:
    """Rewrites each pair of scans in `cuts` to stack the set of body values that comes with it."""
    changed: dict[Op, Op] = {}
    for cut, kept in cuts:
        if kept != set(cut.saved.values()):
            changed |= _rebuild_scans(cut, kept)
    return program.with_ops(changed.get(op, op) for op in program.ops)


def _rebuild_scans(cut: ScanCut, kept: set[Value]) -> dict[Op, Op]:
    """Maps both scans of `cut` to new ones, between which only the `kept` values are stacked.

    The backward body begins by recomputing the old residuals. For that it also takes the constants
    and the scanned operands of the forward scan.
    """
    first, second, saved, made = cut
    forward, backward = ScanParts.of(first), ScanParts.of(second)
    stacks = [stacked(value, first) for value in made if value in kept]
    builder = Builder()
    found = Rematerializer(made, kept, is_fenced=False).get(list(saved.values()), builder, Site())
    new = dict(zip(saved, found, strict=True))
    env = {inner: new[outer] for outer, inner in backward.xs if outer in saved}
    builder.ops += [op.replace(inputs=substitute(op.inputs, env)) for op in backward.ops]
    finals = [Pair(outer, env.get(inner, inner)) for outer, inner in backward.finals]
    ys = [Pair(outer, env.get(inner, inner)) for outer, inner in backward.ys]
    consts, xs = [*backward.consts, *forward.consts], [*backward.xs, *forward.xs, *stacks]
    others = [pair for pair in forward.ys if pair.outer not in saved]
    return {
        first: dataclasses.replace(forward, ys=[*others, *stacks]).build(first),
        second: ScanParts(consts, backward.inits, xs, builder.ops, finals, ys).build(second),
    }
