"""Splits backward jobs in two: what earlier segments wait for, and the weights' gradients."""

import collections
from collections.abc import Collection, Sequence

from autopar.ir import names
from autopar.ir.dataflow import ancestors, dependents
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.scans import Pair, ScanParts, stacked
from autopar.ir.site import JobKind, Site


def split_backward(program: Program, segments: Collection[int]) -> Program:
    """Moves ops to their segment's job for the weights. No op is done twice."""
    awaited, late = _awaited(program), set[Op]()
    for ops in _backward_jobs(program, segments):
        early = ancestors(ops, lambda op: _is_urgent(op, awaited))
        made = {value: op for op in ops for value in op.outputs}
        for op in ops:
            sources = {made[value] for value in op.inputs if value in made}
            if sources and sources <= early and _saves_memory(op):
                early.add(op)
        late.update(op for op in ops if op not in early)
    ops = [
        op.replace(site=op.site.in_job(JobKind.WEIGHTS)) if op in late else op for op in program.ops
    ]
    return program.replace(ops=tuple(ops))


def split_backward_scans(program: Program, segments: Collection[int]) -> Program:
    """Makes two scans of each that would hold both halves of backward."""
    awaited, parts = _awaited(program), dict[Op, Sequence[Op]]()
    for ops in _backward_jobs(program, segments):
        parts |= _split_scans(ops, {value for op in ops for value in op.outputs} & awaited)
    return program.replace(ops=tuple(new for op in program.ops for new in parts.get(op, [op])))


def _backward_jobs(program: Program, segments: Collection[int]) -> list[list[Op]]:
    jobs: dict[Site, list[Op]] = collections.defaultdict(list)
    for op in program.ops:
        if op.site.is_backward and op.site.segment in segments:
            jobs[op.site].append(op)
    return list(jobs.values())


def _awaited(program: Program) -> set[Value]:
    """The values that are sent, or that another job of their loop reads."""
    return {
        value
        for op in program.ops
        if op.site.in_loop
        for value in op.inputs
        if op.name == names.TRANSFER or program.producers.get(value, op).site != op.site
    }


def _is_urgent(op: Op, awaited: set[Value]) -> bool:
    is_forward = op.role is Role.FORWARD and names.is_heavy(op)  # In a fused job.
    return is_forward or op.name == names.TRANSFER or not awaited.isdisjoint(op.outputs)


def _saves_memory(op: Op) -> bool:
    """Done at once, the gradient of a bias or a norm keeps no activation waiting."""
    shrinks = sum(v.size for v in op.outputs) < sum(v.size for v in op.inputs if v.ndim)
    return op.name in names.MERGES or (shrinks and not names.is_heavy(op))


def _split_scans(ops: Sequence[Op], needed: set[Value]) -> dict[Op, Sequence[Op]]:
    """The halves of each scan that has both kinds of result. Adds to `needed` all that it needs."""
    parts: dict[Op, Sequence[Op]] = {}
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            parts[op] = _split_scan(op, needed) if op.name == "scan" else [op]
            needed.update(parts[op][0].inputs)
    return parts


def _split_scan(op: Op, needed: set[Value]) -> list[Op]:
    scan = ScanParts.of(op)
    results = [*scan.finals, *scan.ys]
    ops, early = _early_part(scan, {inner for outer, inner in results if outer in needed})
    # Only what follows from a matmul is worth putting off.
    matmuls = [o for o in ops if names.is_heavy(o) and early.isdisjoint(o.outputs)]
    late, size = {value for o in matmuls for value in o.outputs}, -1
    while len(late) > size:
        size, late = len(late), dependents(Program((), tuple(ops), ()), late)
        late.update(
            i.inner for i, o in zip(scan.inits, scan.finals, strict=True) if o.inner in late
        )
    if all(inner not in late for _, inner in results):
        return [op]

    # Views and casts of the operands are made again, since stacking them would copy the weights.
    free = {inner for _, inner in (*scan.consts, *scan.xs)}
    for o in ops:
        if o.name in names.CHEAP and all(v in free or isinstance(v, Constant) for v in o.inputs):
            free.update(o.outputs)
    second_ops = [o for o in ops if o.outputs[0] in late or o.outputs[0] in free]
    carries = list(zip(scan.inits, scan.finals, strict=True))
    read = [v for o in second_ops for v in o.inputs]
    read += [final.inner for init, final in carries if init.inner in late]
    stash = [
        stacked(value, op)
        for value in dict.fromkeys(read)
        if value not in late and value not in free and not isinstance(value, Constant)
    ]

    def half(is_late: bool, ops: Sequence[Op], xs: list[Pair], ys: list[Pair]) -> Op:
        own = [(init, final) for init, final in carries if (init.inner in late) == is_late]
        ys = [*(pair for pair in scan.ys if (pair.inner in late) == is_late), *ys]
        inits, finals = [init for init, _ in own], [final for _, final in own]
        return ScanParts(scan.consts, inits, [*scan.xs, *xs], ops, finals, ys).build(op)

    return [half(False, ops, [], stash), half(True, second_ops, stash, [])]


def _early_part(scan: ScanParts, wanted: set[Value]) -> tuple[list[Op], set[Value]]:
    """The body with its own scans split, and the values that `wanted` needs in any trip."""
    while True:
        needed = set(wanted)
        parts = _split_scans(scan.ops, needed)
        carried = {
            o.inner for i, o in zip(scan.inits, scan.finals, strict=True) if i.inner in needed
        }
        if carried <= wanted:
            ops = [new for op in scan.ops for new in parts.get(op, [op])]
            return ops, needed
        wanted = wanted | carried
