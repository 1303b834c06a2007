"""What an execution will cost: traffic, memory and idle time, from shapes alone."""

import collections
import dataclasses
from collections.abc import Iterator

from autopar.cost.ops import local_bytes, repeats, temporary_bytes, work
from autopar.ir import names
from autopar.ir.program import Op, Program
from autopar.layout.mesh import PIPELINE_AXIS, ProcessMesh
from autopar.pipeline.execution import Buffer, Execution
from autopar.pipeline.jobs import is_transfer
from autopar.pipeline.schedule import BACKWARD, Job
from autopar.pipeline.simulator import simulate
from autopar.resharding.functions import changed_axes
from autopar.rules.rule import rule_for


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
        if op.name != names.RESHARD:
            return
        func, (src,), (dst,), (value,) = (
            op.params["func"],
            op.dist.operands,
            op.dist.results,
            op.inputs,
        )
        if sent := round(func.cost(src, dst, value.shape) * value.dtype.itemsize):
            kind, axes = (
                ("send", (PIPELINE_AXIS,))
                if is_transfer(op)
                else (func.kind, changed_axes(src, dst))
            )
            yield Collective(kind, axes, sent, times, op.source, stage)

    return [
        found
        for op in execution.program.ops
        for found in within(op, execution.micro_batches if op.site.in_loop else 1, op.site.stage)
    ]


def fallbacks(program: Program) -> list[Fallback]:
    unknown = (op for op in program.walk() if op.primitive and not op.regions and not rule_for(op))
    return list(dict.fromkeys(Fallback(op.name, op.source) for op in unknown))


def job_work(execution: Execution) -> collections.Counter[tuple[int, bool]]:
    """The work per micro-batch of each stage's forward job (False) and backward job (True)."""
    totals: collections.Counter[tuple[int, bool]] = collections.Counter()
    for op in execution.program.ops:
        if op.site.in_loop:
            totals[op.site.stage, op.site.backward] += work(op)
    return totals


def bubble(execution: Execution) -> float:
    totals = job_work(execution)

    def duration(job: Job) -> float:
        return totals[job.stage, job.kind == BACKWARD]

    return simulate(execution.schedule, duration).bubble


def peak_bytes(execution: Execution) -> collections.Counter[ProcessMesh]:
    """The most that a device of each stage holds: arguments, buffers, and a job's temporaries."""
    attrs = execution.attrs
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
    scratch = {task: temporary_bytes(task.program) for task in execution.tasks}
    for step in execution.instructions:
        free(step.inputs[: step.task.donated] if step.task else ())
        allocate(step.outputs)
        for mesh in {attrs[value].mesh for value, _ in step.outputs}:
            peaks[mesh] = max(peaks[mesh], held[mesh] + (scratch[step.task] if step.task else 0))
        free(step.frees)
    return peaks
