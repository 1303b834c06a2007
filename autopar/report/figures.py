"""What an execution will cost: traffic, memory and idle time, from shapes alone."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from autopar.cost.ops import local_bytes, repeats, temporary_bytes
from autopar.ir import names
from autopar.ir.program import Op, Program, Value
from autopar.layout.mesh import PIPELINE_AXIS, ProcessMesh
from autopar.pipeline.buffers import Buffer
from autopar.pipeline.execution import Execution
from autopar.pipeline.job_costs import durations
from autopar.resharding.functions import changed_axes
from autopar.resharding.search import Move
from autopar.rules.registry import rule_for
from autopar.schedules.simulator import simulate


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange between devices.

    Attributes:
        kind: `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, or `send` between stages.
        axes: The mesh axes that it runs along.
        bytes: What one device sends each time.
        times: How often it runs per step. The trips of a `while` loop count as one.
        source: The user's line that needs it.
        stage: The stage that runs it, or that sends. One past the last is the whole mesh.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    times: int
    source: str
    stage: int


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An op that runs whole on every device of its stage, for want of a rule."""

    name: str
    source: str


def collectives(execution: Execution) -> list[Collective]:
    def within(op: Op, times: int, stage: int) -> Iterator[Collective]:
        for region in op.regions:
            for inner in region.ops:
                yield from within(inner, times * repeats(op), stage)
        if op.name not in names.RESHARDS:
            return
        move, (value,) = Move.of(op), op.inputs
        if sent := round(move.sent(value.shape) * value.dtype.itemsize):
            crosses = op.name == names.TRANSFER
            axes = (PIPELINE_AXIS,) if crosses else changed_axes(move.src, move.dst)
            yield Collective(
                "send" if crosses else move.func.kind, axes, sent, times, op.source, stage
            )

    return [
        found
        for op in execution.program.ops
        for found in within(op, execution.micro_batches if op.site.in_loop else 1, op.site.stage)
    ]


def fallbacks(program: Program) -> list[Fallback]:
    unknown = (op for op in program.walk() if op.primitive and not op.regions and not rule_for(op))
    return list(dict.fromkeys(Fallback(op.name, op.source) for op in unknown))


def stage_work(execution: Execution) -> list[float]:
    """Each stage's work in the loops."""
    duration = durations(execution.program)
    return [sum(map(duration, jobs)) for jobs in execution.schedule.ranks]


def bubble(execution: Execution) -> float:
    return simulate(execution.schedule, durations(execution.program)).bubble


def bytes_by_stage(execution: Execution, value: Value) -> np.ndarray:
    """What a value takes on the first device of each stage."""
    attr = execution.program.attrs[value]
    return local_bytes(value, attr) * _stages_within(attr.mesh, execution.stages)


@functools.lru_cache(maxsize=256)
def _stages_within(mesh: ProcessMesh, stages: tuple[ProcessMesh, ...]) -> np.ndarray:
    return np.array([stage.process_ids[0] in mesh.process_ids for stage in stages], np.int64)


def peak_bytes(execution: Execution) -> list[int]:
    """The most that a device of each stage holds: arguments, buffers, and a job's temporaries."""
    program, held = execution.program, np.zeros(len(execution.stages), np.int64)
    shared = {op.outputs[0] for op in program.ops if op.name == names.RESTACK}
    size = functools.cache(lambda v: bytes_by_stage(execution, v) * (v not in shared))
    live: set[Buffer] = set()

    def allocate(buffers: tuple[Buffer, ...]) -> None:
        for buffer in set(buffers) - live:
            live.add(buffer)
            held[:] += size(buffer.value)

    def free(buffers: tuple[Buffer, ...]) -> None:
        for buffer in live.intersection(buffers):
            live.remove(buffer)
            held[:] -= size(buffer.value)

    allocate(tuple(Buffer(value) for values in execution.arguments for value in values))
    peaks = held.copy()
    scratch = {
        job: temporary_bytes(job.program)
        * _stages_within(execution.meshes[job.site.stage], execution.stages)
        for job in execution.jobs
    }
    for step in execution.instructions:
        donated, extra = (0, 0) if step.is_transfer else (step.job.donated, scratch[step.job])
        free(step.inputs[:donated])
        allocate(step.outputs)
        peaks = np.maximum(peaks, held + extra)
        free(step.frees)
    return peaks.tolist()
