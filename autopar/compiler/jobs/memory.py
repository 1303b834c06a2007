"""Predicts the memory that a device of each stage holds while the jobs run."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.liveness import Buffer
from autopar.compiler.jobs.programs import JobProgram
from autopar.cost.memory import MEMORY_PARTS, temporary_bytes
from autopar.cost.ops import local_bytes
from autopar.ir import primitives
from autopar.ir.program import Value
from autopar.layout.mesh import ProcessMesh
from autopar.options.hardware import Hardware, is_cpu


def bytes_by_stage(execution: Execution, value: Value) -> np.ndarray:
    """The bytes that `value` takes on the first device of each stage: 0 where it is absent."""
    attr = execution.program.attrs[value]
    return local_bytes(value, attr) * _stages_within(attr.mesh, execution.stages)


@functools.lru_cache(maxsize=256)
def _stages_within(mesh: ProcessMesh, stages: tuple[ProcessMesh, ...]) -> np.ndarray:
    """For each stage, 1 if its first device is in `mesh`, and else 0."""
    return np.array([stage.process_ids[0] in mesh.process_ids for stage in stages], np.int64)


def temporaries_on(hardware: Hardware) -> Callable[[JobProgram], int]:
    """Returns a function that estimates a job's temporary bytes on `hardware`."""
    return lambda job: temporary_bytes(job.program, on_cpu=is_cpu(hardware))


def peak_bytes(execution: Execution, hardware: Hardware) -> list[int]:
    """The most bytes that a device of each stage holds at any time in the step."""
    return peak_parts(execution, temporaries_on(hardware)).sum(0).tolist()


def peak_parts(execution: Execution, temporaries: Callable[[JobProgram], int]) -> np.ndarray:
    """Breaks down each stage's peak bytes, as an array of shape [MEMORY_PARTS, stages]."""
    return functools.reduce(
        lambda peaks, held: np.where(held.sum(0) > peaks.sum(0), held, peaks),
        held_parts(execution, temporaries),
    )


def held_parts(
    execution: Execution, temporaries: Callable[[JobProgram], int]
) -> Iterator[np.ndarray]:
    """Replays the instructions, and yields the bytes in use as arrays [MEMORY_PARTS, stages].

    There is one array for the start of the step, one for each instruction while it runs, and one
    for the end. The step's inputs and outputs count as "arguments", per-micro-batch values as
    "activations", and all other buffers as "gradients".
    """
    program, stages = execution.program, execution.stages
    shared = {op.outputs[0] for op in program.ops if op.name == primitives.RESTACK}
    step_io = {*program.inputs, *program.outputs}

    @functools.cache
    def size(value: Value) -> tuple[tuple[int, ProcessMesh], int]:
        """Returns ((memory part, mesh), bytes per device). A restacked value takes no bytes."""
        op, attr = program.producers.get(value), program.attrs[value]
        is_activation = op and op.site.in_loop and op.name not in primitives.MERGES
        if value in step_io:
            part = MEMORY_PARTS.index("arguments")
        else:
            part = MEMORY_PARTS.index("activations" if is_activation else "gradients")
        return (part, attr.mesh), 0 if value in shared else local_bytes(value, attr)

    held, live = np.zeros((len(MEMORY_PARTS), len(stages)), np.int64), set[Buffer]()

    def count(buffers: Iterable[Buffer], sign: int) -> None:
        """Adds the buffers' bytes to `held`, or subtracts them if `sign` is -1."""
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
    for call in execution.instructions:
        # The last part is the temporaries. A donated input is freed before the outputs are
        # allocated, because they share memory.
        held[-1] = 0 if call.is_transfer else scratch[call.job]
        if not call.is_transfer:
            free(call.inputs[: call.job.donated])
        allocate(call.outputs)
        yield held.copy()
        free(call.frees)
    yield held
