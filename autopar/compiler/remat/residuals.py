"""Chooses what each stage keeps from forward to backward, and recomputes the rest."""

import collections
import dataclasses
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
    """Has backward repeat the matmuls that the level allows. Layouts are yet to be chosen."""
    for phase in with_backward(program) if policy.has_matmuls else ():
        forward, needed = forward_and_needed(program, phase)
        cut = policy.all(forward, needed)
        program = recomputed(program, phase, cut, minimum_cut(cut, needed, _nbytes), is_fenced=True)
    return program


def choose_residuals(program: Program, policy: RematPolicy) -> Program:
    """Keeps the fewest bytes from which cheap ops can give all that the backward jobs read."""
    attrs = program.attrs
    for phase in with_backward(program):
        forward, needed = forward_and_needed(program, phase)
        if needed:
            cut = policy.cheap(forward)
            kept = minimum_cut(cut, needed, lambda value: local_bytes(value, attrs[value]))
            program = recomputed(program, phase, cut, kept, is_fenced=False)
    return program


def _nbytes(value: Value) -> int:
    return value.nbytes


def with_backward(program: Program) -> list[Phase]:
    return sorted({op.site.phase for op in program.ops if op.site.has_backward})


def forward_and_needed(program: Program, phase: Phase) -> tuple[list[Op], list[Value]]:
    """A loop's forward ops, and those of their results that its backward ops read."""
    ops = [op for op in program.ops if op.site.phase == phase]
    forward = [op for op in ops if not op.site.has_backward and op.name not in primitives.MERGES]
    made = {value for op in forward for value in op.outputs}
    return forward, [v for op in ops if op.site.has_backward for v in op.inputs if v in made]


def recomputed(
    program: Program, phase: Phase, forward: Forward, kept: set[Value], is_fenced: bool
) -> Program:
    """Repeats each op just before its first use, so that its results are not held for long."""
    recomputers: dict[Site, Rematerializer] = collections.defaultdict(
        lambda: Rematerializer(forward, kept, is_fenced)
    )
    builder = Builder()
    for op in program.ops:
        if op.site.has_backward and op.site.phase == phase:
            op = op.replace(inputs=recomputers[op.site].get(op.inputs, builder, op.site))
        builder.add(op)
    return prune(program.with_ops(builder.ops))


class ScanCut(NamedTuple):
    """What a forward scan should stack for its backward scan.

    Attributes:
        saved: What it stacks for that alone as JAX wrote it, and the body's value for each stack.
    """

    first: Op
    second: Op
    saved: dict[Value, Value]
    forward: Forward

    @property
    def needed(self) -> list[Value]:
        return [value for value in self.saved.values() if value in self.forward]

    def fewest_bytes(self) -> set[Value]:
        return minimum_cut(self.forward, self.needed, _nbytes)


def scan_cuts(program: Program, policy: RematPolicy) -> Iterator[ScanCut]:
    scans = [op for op in program.ops if op.name == "scan"]
    counts, paired = use_counts(program) if scans else {}, set[Op]()
    for second in (op for op in scans if op.role is Role.BACKWARD):
        stacks = [value for value in second.inputs[second.carries.stop :] if counts[value] == 1]
        for first in filter(None, map(program.producers.get, stacks)):
            is_pair = first.name == "scan" and first.role is Role.FORWARD
            if (
                is_pair
                and first.site == second.site.in_job(JobKind.FORWARD)
                and first not in paired
            ):
                paired.add(first)
                scan = ScanParts.of(first)
                saved = {outer: inner for outer, inner in scan.ys if outer in stacks}
                forward: dict[Value, Op | None] = {inner: None for _, inner in scan.inits}
                forward |= policy.all(scan.ops, (), carries=list(forward))
                yield ScanCut(first, second, saved, forward)
                break


def choose_scan_residuals(program: Program, strategy: Strategy) -> Program:
    """The same inside each scan, where JAX would stack even the casts of weights."""
    cuts = scan_cuts(program, RematPolicy(strategy.recompute))
    return restacked(program, [(cut, cut.fewest_bytes()) for cut in cuts])


def restacked(program: Program, cuts: Iterable[tuple[ScanCut, set[Value]]]) -> Program:
    """Each cut comes with the values to stack."""
    changed: dict[Op, Op] = {}
    for cut, kept in cuts:
        changed |= _restacked(cut, kept) if kept != set(cut.saved.values()) else {}
    return program.with_ops(changed.get(op, op) for op in program.ops)


def _restacked(cut: ScanCut, kept: set[Value]) -> dict[Op, Op]:
    first, second, saved, made = cut
    forward, backward = ScanParts.of(first), ScanParts.of(second)
    stacks, builder = [stacked(value, first) for value in made if value in kept], Builder()
    found = Rematerializer(made, kept).get(list(saved.values()), builder, Site())
    new = dict(zip(saved, found, strict=True))
    env = {inner: new[outer] for outer, inner in backward.xs if outer in saved}
    builder.ops += [op.replace(inputs=substitute(op.inputs, env)) for op in backward.ops]
    finals, ys = (
        [Pair(outer, env.get(inner, inner)) for outer, inner in pairs]
        for pairs in (backward.finals, backward.ys)
    )
    consts, xs = [*backward.consts, *forward.consts], [*backward.xs, *forward.xs, *stacks]
    others = [pair for pair in forward.ys if pair.outer not in saved]
    return {
        first: dataclasses.replace(forward, ys=[*others, *stacks]).build(first),
        second: ScanParts(consts, backward.inits, xs, builder.ops, finals, ys).build(second),
    }
