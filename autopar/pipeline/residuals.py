"""Chooses what each stage keeps from forward to backward, and recomputes the rest."""

import collections
import dataclasses

from autopar.cost.ops import local_bytes
from autopar.ir import names
from autopar.ir.dataflow import use_counts
from autopar.ir.edit import Builder, prune, substitute
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.scans import Pair, ScanParts, stacked
from autopar.ir.site import JobKind, Site
from autopar.pipeline.minimum_cut import Recomputer, minimum_cut


def fuse_jobs(program: Program, segment: int) -> Program:
    """Moves the forward ops of a segment into its backward job, where nothing need be kept."""
    backward = {op.site for op in program.ops if op.site.is_backward and op.site.segment == segment}
    fused = {site.in_job(JobKind.FORWARD): site for site in backward}
    ops = [op.replace(site=fused[op.site]) if op.site in fused else op for op in program.ops]
    return program.with_ops(ops)


def choose_residuals(program: Program) -> Program:
    """Keeps the fewest bytes from which cheap ops can give all that the backward jobs read."""
    forward = {
        value: op
        for op in program.ops
        if op.site.in_loop and not op.site.is_backward and op.name not in names.MERGES
        for value in op.outputs
    }
    needed = [v for op in program.ops if op.site.is_backward for v in op.inputs if v in forward]
    if not needed:
        return program
    kept = minimum_cut(forward, needed, lambda value: local_bytes(value, program.attrs[value]))
    recomputers = collections.defaultdict(lambda: Recomputer(forward, kept))  # type: ignore[var-annotated]
    builder = Builder()
    for op in program.ops:
        if op.site.is_backward:  # Just before the first use, so that results are not held for long.
            op = op.replace(inputs=recomputers[op.site].get(op.inputs, builder, op.site))
        builder.add(op)
    return prune(program.with_ops(builder.ops))


def choose_scan_residuals(program: Program) -> Program:
    """The same inside each scan of a loop, where JAX would stack even the casts of weights."""
    counts, changed = use_counts(program), dict[Op, Op]()
    for op in program.ops:
        if op.name == "scan" and op.site.in_loop and op.role is Role.BACKWARD:
            stacks = [value for value in op.inputs[op.carries.stop :] if counts[value] == 1]
            for first in filter(None, map(program.producers.get, stacks)):
                is_pair = first.name == "scan" and first.role is Role.FORWARD
                if is_pair and first.site == op.site and first not in changed:
                    changed |= _restacked(first, op, set(stacks))
                    break
    return program.with_ops(changed.get(op, op) for op in program.ops)


def _restacked(first: Op, second: Op, private: set[Value]) -> dict[Op, Op]:
    """A forward scan and its backward scan, with fewer of the `private` stacks between them."""
    forward, backward = ScanParts.of(first), ScanParts.of(second)
    saved = {outer: inner for outer, inner in forward.ys if outer in private}
    made: dict[Value, Op | None] = {inner: None for _, inner in forward.inits}
    made |= {value: op for op in forward.ops for value in op.outputs}
    needed = [value for value in saved.values() if value in made]
    kept = minimum_cut(made, needed, lambda value: value.nbytes) if needed else set()
    if kept == set(saved.values()):
        return {}
    stacks, builder = [stacked(value, first) for value in made if value in kept], Builder()
    found = Recomputer(made, kept).get(list(saved.values()), builder, Site())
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
