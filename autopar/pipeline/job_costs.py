"""What the jobs of a laid-out program cost, in the terms of a schedule."""

import collections

from autopar.cost.ops import local_bytes, work
from autopar.ir import names
from autopar.ir.program import Program
from autopar.ir.site import JobKind
from autopar.schedules.schedule import BACKWARD, FORWARD, INPUT_GRAD, WEIGHT_GRAD
from autopar.schedules.simulator import Duration

JOB_KINDS = {
    FORWARD: (JobKind.FORWARD,),
    INPUT_GRAD: (JobKind.BACKWARD,),
    WEIGHT_GRAD: (JobKind.WEIGHTS,),
    BACKWARD: (JobKind.BACKWARD, JobKind.WEIGHTS),
}
"""The programs that each kind of job runs, where they exist."""


def durations(program: Program) -> Duration:
    """The work of each job on one device. None is 0, so that jobs have an order in time."""
    totals: collections.Counter[tuple[int, JobKind]] = collections.Counter()
    for op in program.ops:
        if op.site.in_loop:
            totals[op.site.segment, op.site.kind] += work(op)
    return lambda job: 1 + sum(totals[job.segment, kind] for kind in JOB_KINDS[job.kind])


def activation_bytes(program: Program, segments: int) -> list[int]:
    """What each segment keeps of one micro-batch between its jobs, on one device."""
    kept = {
        (op.site.segment, value)
        for op in program.ops
        if op.site.is_backward
        for value in op.inputs
        if (made := program.producers.get(value)) and made.name != names.MICRO_BATCH
        if made.site.phase == op.site.phase and made.site.kind < op.site.kind
    }
    sizes = [1] * segments
    for segment, value in kept:
        sizes[segment] += local_bytes(value, program.attrs[value])
    return sizes
