"""Predicts the time and memory of a finished plan."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.programs import JOB_KINDS, JobProgram, Spans, by_round
from autopar.cost.fusion import stored_values
from autopar.cost.ops import inner_work, local_bytes, matmul_flops, trip_count
from autopar.cost.time import (
    exposed,
    link_along,
    link_among,
    matmul_seconds,
    memory_seconds,
    time_parts,
)
from autopar.ir import primitives
from autopar.ir.program import Op, Program
from autopar.layout.mesh import BATCH_AXES
from autopar.options.hardware import Hardware
from autopar.resharding.functions import changed_axes
from autopar.resharding.search import Move
from autopar.schedules.schedule import Schedule, Timeline, simulate


class _Seconds(NamedTuple):
    compute: float = 0.0
    traffic: float = 0.0
    weight_traffic: float = 0.0


def predict_time(execution: Execution, is_single: bool, hardware: Hardware) -> dict[str, float]:
    """Plays the loops out in the schedule simulator. Between them, rounds run in turn."""
    devices = len({device for stage in execution.stages for device in stage.process_ids})
    busy, length = np.zeros(2), 0.0
    for _, jobs in by_round(execution.jobs):
        costs = {job: _job_seconds(job, hardware) for job in jobs}
        times = execution.micro_batches if jobs[0].site.in_loop else 1
        for job, cost in costs.items():
            busy += times * cost * execution.meshes[job.site.stage].size / devices
        if not jobs[0].site.in_loop:
            length += max(cost.sum() for cost in costs.values())
            continue
        length += _loop_timeline(execution.schedule, costs).length
    calls = 1 if is_single else len(execution.instructions)
    parts = time_parts(hardware, devices, len(execution.stages), busy[0], busy[1], length, calls)
    return {part: float(seconds) for part, seconds in parts.items()}


def predict_spans(execution: Execution, hardware: Hardware) -> Spans:
    """When each job would run, if each device were its own and dispatch took no time."""
    spans: Spans = {}
    for _, jobs in by_round(execution.jobs):
        costs = {job: _job_seconds(job, hardware) for job in jobs}
        before = max((end for _, end in spans.values()), default=0.0)
        if not jobs[0].site.in_loop:
            spans |= {(job, 0): (before, before + cost.sum()) for job, cost in costs.items()}
            continue
        found = {(job.site.segment, job.site.scheduled_kind): job for job in jobs}
        for turn, (start, _) in _loop_timeline(execution.schedule, costs).spans.items():
            for job in filter(None, (found.get((turn.segment, k)) for k in JOB_KINDS[turn.kind])):
                spans[job, turn.micro_batch] = before + start, before + start + costs[job].sum()
                start += costs[job].sum()
    return {key: span for key, span in spans.items() if key[0].program.ops}


def _loop_timeline(schedule: Schedule, costs: Mapping[JobProgram, np.ndarray]) -> Timeline:
    each = {
        (job.site.segment, job.site.scheduled_kind): float(cost.sum())
        for job, cost in costs.items()
    }
    return simulate(
        schedule, lambda job: sum(each.get((job.segment, kind), 0) for kind in JOB_KINDS[job.kind])
    )


def _job_seconds(job: JobProgram, hardware: Hardware) -> np.ndarray:
    """A job's compute, and the traffic that this does not hide."""
    sends = [_traffic(op, hardware) for op in job.transfers if op.name == primitives.TRANSFER]
    compute, traffic, weights = np.sum([_Seconds(), *_ops(job.program, hardware), *sends], axis=0)
    return np.array([compute, traffic + exposed(hardware, weights, compute)])


def _ops(program: Program, hardware: Hardware, reread: int | None = None) -> Iterator[_Seconds]:
    """A stored value is written and read once. A job's input is read once.

    A loop reads its constants again on each trip: they are the first `reread` inputs of its body.
    The one read of its carries and stacks is counted where they are made.
    """
    stored, attrs = stored_values(program), program.attrs
    read = sum(local_bytes(value, attrs[value]) for value in program.inputs[:reread])
    yield _Seconds(memory_seconds(hardware, read))
    for op in program.ops:
        if op.regions:
            constants = op.params.get("num_consts", 0)
            sums = (np.sum([*_ops(r, hardware, constants)], axis=0) for r in op.regions)
            yield _Seconds(*trip_count(op) * max(sums, key=sum))
        elif op.name == primitives.RESHARD:
            yield _traffic(op, hardware)
        elif op.outputs[0] in stored:
            moved = 2 * sum(local_bytes(value, attrs[value]) for value in op.outputs)
            moved += inner_work(op).moved
            flops = (
                matmul_seconds(hardware, op, matmul_flops(op)) if primitives.has_matmul(op) else 0
            )
            yield _Seconds(hardware.op_seconds + flops + memory_seconds(hardware, moved))


def _traffic(op: Op, hardware: Hardware) -> _Seconds:
    move, (value,) = Move.of(op), op.inputs
    if not (sent := move.sent(value.shape) * value.dtype.itemsize):
        return _Seconds()
    if op.name == primitives.TRANSFER:
        hosts = {a.mesh.process_ids[0] // hardware.devices_per_host for a in (move.src, move.dst)}
        return _Seconds(traffic=link_among(hardware, 2, 2 // len(hosts)).seconds(sent))
    axes = changed_axes(move.src, move.dst)
    link = link_along(hardware, move.src.mesh, axes)
    if not {*axes} <= {*BATCH_AXES}:
        return _Seconds(traffic=link.seconds(sent))
    is_merged = move.func.kind == "all_reduce"  # XLA joins those of the gradients.
    return _Seconds(weight_traffic=link.seconds(sent, not is_merged))
