"""What an execution will cost: traffic, memory and idle time, from shapes alone."""

import collections
import dataclasses
from collections.abc import Iterator

from autopar.cost.ops import local_bytes, repeats, temporary_bytes, work
from autopar.ir import names
from autopar.ir.program import Op, Program
from autopar.ir.site import JobKind
from autopar.layout.mesh import PIPELINE_AXIS, ProcessMesh
from autopar.pipeline.buffers import Buffer
from autopar.pipeline.execution import Execution
from autopar.pipeline.schedule import JOB_KINDS
from autopar.pipeline.simulator import simulate
from autopar.resharding.functions import changed_axes
from autopar.resharding.search import Move
from autopar.rules.registry import rule_for


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange between devices.

    Attributes:
        kind: `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, or `send` between stages.
        axes: The mesh axes that it runs along.
        bytes: What one device sends each time.
        times: How often it runs per step. The trips of a `while` loop count as one.
        source: The user's line that needs it.
        stage: The stage that runs it, or that sends.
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


def job_work(execution: Execution) -> collections.Counter[tuple[int, JobKind]]:
    """The work per micro-batch of each kind of job on each stage."""
    totals: collections.Counter[tuple[int, JobKind]] = collections.Counter()
    for op in execution.program.ops:
        if op.site.in_loop:
            totals[op.site.stage, op.site.kind] += work(op)
    return totals


def bubble(execution: Execution) -> float:
    totals = job_work(execution)
    return simulate(execution.schedule, lambda job: totals[job.stage, JOB_KINDS[job.kind]]).bubble


def peak_bytes(execution: Execution) -> collections.Counter[ProcessMesh]:
    """The most that a device of each stage holds: arguments, buffers, and a job's temporaries."""
    attrs = execution.program.attrs
    held: collections.Counter[ProcessMesh] = collections.Counter()
    live: set[Buffer] = set()

    def size(buffer: Buffer) -> int:
        return local_bytes(buffer.value, attrs[buffer.value])

    def allocate(buffers: tuple[Buffer, ...]) -> None:
        for buffer in set(buffers) - live:
            live.add(buffer)
            held[attrs[buffer.value].mesh] += size(buffer)

    def free(buffers: tuple[Buffer, ...]) -> None:
        for buffer in live.intersection(buffers):
            live.remove(buffer)
            held[attrs[buffer.value].mesh] -= size(buffer)

    allocate(tuple(Buffer(value) for values in execution.arguments for value in values))
    peaks = held.copy()
    scratch = {job: temporary_bytes(job.program) for job in execution.jobs}
    for step in execution.instructions:
        donated, extra = (0, 0) if step.is_transfer else (step.job.donated, scratch[step.job])
        free(step.inputs[:donated])
        allocate(step.outputs)
        for mesh in {attrs[value].mesh for value, _ in step.outputs}:
            peaks[mesh] = max(peaks[mesh], held[mesh] + extra)
        free(step.frees)
    return peaks
