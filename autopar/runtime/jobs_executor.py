"""The `jobs` executor: dispatches each job to its stage's devices, and waits for none."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autopar.pipeline.buffers import Buffer
from autopar.pipeline.execution import Execution, Instruction
from autopar.runtime.arrays import sharding_of
from autopar.runtime.compile import compile_jobs
from autopar.runtime.transfers import Transfers

# With many multi-device calls queued, the CPU runtime of JAX 0.10 deadlocks. The limit holds for
# the process, since all steps share the runtime's threads.
_CPU_JOBS_IN_FLIGHT = 16
_in_flight: collections.deque[jax.Array] = collections.deque()


class _Slotted(NamedTuple):
    """An instruction, with numbered slots for its buffers."""

    run: Callable[..., Sequence[jax.Array]]
    inputs: list[int]
    outputs: list[int]
    frees: list[int]


class JobsExecutor:
    """Runs an `Execution`. All tracing and layout work happens here, in the constructor."""

    def __init__(self, execution: Execution) -> None:
        self._compiled = compile_jobs(execution.jobs)
        self._transfers = {job: Transfers(job.transfers) for job in execution.jobs}
        self._attrs = execution.program.attrs
        self._slot: dict[Buffer, int] = collections.defaultdict(itertools.count().__next__)
        self._arguments = [self._slots(map(Buffer, values)) for values in execution.arguments]
        self._results = [self._slots(map(Buffer, values)) for values in execution.results]
        self._calls = [self._call(instruction) for instruction in execution.instructions]
        self._start: list[Any] = [None] * len(self._slot)
        for (value, micro_batch), slot in self._slot.items():
            if value in execution.counters:
                number = np.asarray(micro_batch, value.dtype)
                self._start[slot] = jax.device_put(number, sharding_of(self._attrs[value]))

    @property
    def executables(self) -> dict[str, jax.stages.Compiled]:
        found = {job.name: compiled for job, compiled in self._compiled.items()}
        routes = [compiled for sends in self._transfers.values() for compiled in sends.executables]
        return found | {f"transfer{i}": compiled for i, compiled in enumerate(routes)}

    def __call__(self, arguments: list[Sequence[jax.Array]]) -> list[list[jax.Array]]:
        """Maps each argument's parts to each result's. Empties `arguments`, to let them go."""
        slots = self._start.copy()
        for held_in in reversed(self._arguments):
            for slot, part in zip(held_in, arguments.pop(), strict=True):
                slots[slot] = part
        for run, inputs, outputs, frees in self._calls:
            for slot, array in zip(outputs, run(*[slots[i] for i in inputs]), strict=False):
                slots[slot] = array
            for slot in frees:
                slots[slot] = None
        return [[slots[i] for i in held_in] for held_in in self._results]

    def _slots(self, buffers: Any) -> list[int]:
        return [self._slot[buffer] for buffer in buffers]

    def _call(self, instruction: Instruction) -> _Slotted:
        run: Callable[..., Sequence[jax.Array]]
        if instruction.is_transfer:
            run = self._transfers[instruction.job]
        elif jax.default_backend() == "cpu":
            run = _throttled(self._compiled[instruction.job])
        else:
            run = self._compiled[instruction.job]
        buffers = instruction.inputs, instruction.outputs, instruction.frees
        return _Slotted(run, *map(self._slots, buffers))


def _throttled(compiled: jax.stages.Compiled) -> Callable[..., Sequence[jax.Array]]:
    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        while len(_in_flight) >= _CPU_JOBS_IN_FLIGHT:
            _in_flight.popleft().block_until_ready()
        results = compiled(*arrays)
        _in_flight.append(results[-1])
        return results

    return run
