"""Splits backward jobs in two: the input gradients, and the weight gradients.

Earlier segments wait only for the input gradients. Zero-bubble schedules therefore run those first,
and fill idle time with the weight gradients.
"""

import collections
import dataclasses
from collections.abc import Collection, Sequence

from autopar.ir import primitives
from autopar.ir.dataflow import ancestors
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.scans import ScanParts
from autopar.ir.site import JobKind, Site
from autopar.schedules.schedule import Schedule, split_segments


def split_backward(program: Program, schedule: Schedule) -> Program:
    """Moves the ops that no other job waits for into their segment's `WEIGHTS` job.

    This applies only to the segments that the schedule splits. An op stays in the first job if that
    saves memory. No op is duplicated.
    """
    if not (segments := split_segments(schedule)):
        return program
    awaited, late = _awaited(program), set[Op]()
    for ops in _backward_jobs(program, segments):
        early = ancestors(ops, lambda op: _is_urgent(op, awaited))
        made = {value: op for op in ops for value in op.outputs}
        for op in ops:
            sources = {made[value] for value in op.inputs if value in made}
            if sources and sources <= early and _saves_memory(op):
                early.add(op)
        late.update(op for op in ops if op not in early)
    moved = {op: op.replace(site=op.site.in_job(JobKind.WEIGHTS)) for op in late}
    return program.with_ops(moved.get(op, op) for op in program.ops)


def split_backward_scans(program: Program, schedule: Schedule) -> Program:
    """Splits each backward scan that computes both input and weight gradients into two scans.

    `split_backward` moves whole ops, so it could not separate the two within one scan.
    """
    if not (segments := split_segments(schedule)):
        return program
    awaited, parts = _awaited(program), dict[Op, Sequence[Op]]()
    for ops in _backward_jobs(program, segments):
        parts |= _split_scans(ops, {value for op in ops for value in op.outputs} & awaited)
    return program.with_ops(new for op in program.ops for new in parts.get(op, [op]))


def _backward_jobs(program: Program, segments: Collection[int]) -> list[list[Op]]:
    """The ops of each backward job of these segments, one list per job."""
    jobs: dict[Site, list[Op]] = collections.defaultdict(list)
    for op in program.ops:
        if op.site.has_backward and op.site.segment in segments:
            jobs[op.site].append(op)
    return list(jobs.values())


def _awaited(program: Program) -> set[Value]:
    """The values that a loop sends to another stage, or reads outside the job that made them."""
    return {
        value
        for op in program.ops
        if op.site.in_loop
        for value in op.inputs
        if op.name == primitives.TRANSFER or program.producers.get(value, op).site != op.site
    }


def _is_urgent(op: Op, awaited: set[Value]) -> bool:
    """Whether `op` must be in the first job: it is a transfer or a forward matmul, or awaited."""
    is_forward = op.role is Role.FORWARD and primitives.has_matmul(op)  # Only in a fused job.
    return is_forward or op.name == primitives.TRANSFER or not awaited.isdisjoint(op.outputs)


def _saves_memory(op: Op) -> bool:
    """Whether `op` is a merge, or shrinks its operands without a matmul.

    The gradient of a bias or a norm's scale is such an op. It is cheap to compute at once, and
    putting it off would keep a whole activation alive.
    """
    shrinks = sum(v.size for v in op.outputs) < sum(v.size for v in op.inputs if v.ndim)
    return op.name in primitives.MERGES or (shrinks and not primitives.has_matmul(op))


def _split_scans(ops: Sequence[Op], needed: set[Value]) -> dict[Op, Sequence[Op]]:
    """Splits the scans among `ops` so that the first half of each gives the `needed` values.

    Returns the ops that replace each op that `needed` depends on. As it walks backwards, it adds
    the operands of those ops (of a split scan, the first half's) to `needed`, in place.
    """
    parts: dict[Op, Sequence[Op]] = {}
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            parts[op] = _split_scan(op, needed) if op.name == "scan" else [op]
            needed.update(parts[op][0].inputs)
    return parts


def _split_scan(op: Op, needed: set[Value]) -> list[Op]:
    """Splits a scan so that the matmuls that `needed` does not depend on run in a second scan."""
    scan = ScanParts.of(op)
    results = [*scan.finals, *scan.ys]
    ops, early = _early_part(scan, {inner for outer, inner in results if outer in needed})
    # Only matmuls, and the ops that depend on them, are worth putting off.
    matmuls = [o for o in ops if primitives.has_matmul(o) and early.isdisjoint(o.outputs)]
    scan = dataclasses.replace(scan, ops=ops)
    return scan.split(op, scan.dependents(v for o in matmuls for v in o.outputs))


def _early_part(scan: ScanParts, wanted: set[Value]) -> tuple[list[Op], set[Value]]:
    """Returns the scan's body with inner scans split, and the values that `wanted` depends on.

    If a needed value reads a carry, the previous iteration's value for that carry is needed too, so
    this iterates to a fixed point.
    """
    while True:
        needed = set(wanted)
        parts = _split_scans(scan.ops, needed)
        carries = zip(scan.inits, scan.finals, strict=True)
        carried = {final.inner for init, final in carries if init.inner in needed}
        if carried <= wanted:
            return [new for op in scan.ops for new in parts.get(op, [op])], needed
        wanted = wanted | carried
