"""What an execution will cost: traffic, memory and idle time, from shapes alone."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from autopar.cost.memory import MEMORY_PARTS, temporary_bytes
from autopar.cost.ops import local_bytes, repeats
from autopar.hardware import Hardware
from autopar.ir import names
from autopar.ir.program import Op, Program, Value
from autopar.layout.mesh import PIPELINE_AXIS, ProcessMesh
from autopar.pipeline.buffers import Buffer
from autopar.pipeline.execution import Execution
from autopar.pipeline.job_costs import durations
from autopar.pipeline.jobs import JobProgram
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


def temporaries_on(hardware: Hardware) -> Callable[[JobProgram], int]:
    return lambda job: temporary_bytes(job.program, on_cpu=hardware.at_once is not None)


def peak_bytes(execution: Execution, hardware: Hardware) -> list[int]:
    """The most that a device of each stage holds."""
    return peak_parts(execution, temporaries_on(hardware)).sum(0).tolist()


def peak_parts(execution: Execution, temporaries: Callable[[JobProgram], int]) -> np.ndarray:
    """The bytes of each of the `MEMORY_PARTS` on a device of each stage, at that stage's peak."""
    return functools.reduce(
        lambda peaks, held: np.where(held.sum(0) > peaks.sum(0), held, peaks),
        held_parts(execution, temporaries),
    )


def held_parts(
    execution: Execution, temporaries: Callable[[JobProgram], int]
) -> Iterator[np.ndarray]:
    """The same at the start, during each instruction, and at the end."""
    program, stages = execution.program, execution.stages
    shared = {op.outputs[0] for op in program.ops if op.name == names.RESTACK}
    ends = {*program.inputs, *program.outputs}

    @functools.cache
    def size(value: Value) -> tuple[tuple[int, ProcessMesh], int]:
        op, attr = program.producers.get(value), program.attrs[value]
        is_activation = op and op.site.in_loop and op.name not in names.MERGES
        name = "arguments" if value in ends else "activations" if is_activation else "gradients"
        part = MEMORY_PARTS.index(name)
        return (part, attr.mesh), 0 if value in shared else local_bytes(value, attr)

    held, live = np.zeros((len(MEMORY_PARTS), len(stages)), np.int64), set[Buffer]()

    def count(buffers: Iterable[Buffer], sign: int) -> None:
        sums: dict[tuple[int, ProcessMesh], int] = collections.defaultdict(int)
        for key, nbytes in (size(buffer.value) for buffer in buffers):
            sums[key] += nbytes
        for (part, mesh), nbytes in sums.items():
            held[part] += sign * nbytes * _stages_within(mesh, stages)

    def allocate(buffers: Iterable[Buffer]) -> None:
        count(new := set(buffers) - live, 1)
        live.update(new)

    def free(buffers: Iterable[Buffer]) -> None:
        count(old := live.intersection(buffers), -1)
        live.difference_update(old)

    allocate(Buffer(value) for values in execution.arguments for value in values)
    yield held.copy()
    scratch = {
        job: temporaries(job) * _stages_within(execution.meshes[job.site.stage], stages)
        for job in execution.jobs
        if job.program.ops
    }
    for step in execution.instructions:
        donated, held[-1] = (0, 0) if step.is_transfer else (step.job.donated, scratch[step.job])
        free(step.inputs[:donated])
        allocate(step.outputs)
        yield held.copy()
        free(step.frees)
    yield held
