"""The `jobs` executor: dispatches each job to its stage's devices, and waits for none."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autopar.compiler.jobs.execution import Execution, JobCall
from autopar.compiler.jobs.liveness import Buffer
from autopar.runtime.arrays import sharding_of
from autopar.runtime.compile import buffer_type, compile_jobs
from autopar.runtime.dispatch import throttled
from autopar.runtime.job_timer import JobTimer
from autopar.runtime.shards import assemble, put
from autopar.runtime.transfers import Transfers


class _Slotted(NamedTuple):
    """An instruction, with numbered slots for its buffers."""

    instruction: JobCall
    label: str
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
        self._calls = [
            self._call(step)
            for step in execution.instructions
            if step.is_transfer or step.job in self._compiled
        ]
        self._result_types = [
            [buffer_type(value, self._attrs[value]) for value in parts]
            for parts in execution.results
        ]
        self._counters = execution.counters

    @functools.cached_property
    def _start(self) -> list[Any]:
        """The slots before a step: empty, but for the numbers of the micro-batches."""
        return [
            put(np.asarray(micro_batch, value.dtype), sharding_of(self._attrs[value]))
            if value in self._counters
            else None
            for value, micro_batch in self._slot
        ]

    @property
    def executables(self) -> dict[str, jax.stages.Compiled]:
        found = {job.name: compiled for job, (_, compiled) in self._compiled.items()}
        routes = [compiled for sends in self._transfers.values() for compiled in sends.executables]
        return found | {f"transfer{i}": compiled for i, compiled in enumerate(routes)}

    def __call__(
        self, arguments: list[Sequence[jax.Array]], timer: JobTimer | None = None
    ) -> list[list[jax.Array]]:
        """Maps each argument's parts to each result's. Empties `arguments`, to let them go."""
        slots = self._start.copy()
        for held_in in reversed(self._arguments):
            for slot, part in zip(held_in, arguments.pop(), strict=True):
                slots[slot] = part
        for instruction, label, run, inputs, outputs, frees in self._calls:
            run = functools.partial(timer.run, instruction, run) if timer else run
            with jax.profiler.TraceAnnotation(label):
                for slot, array in zip(outputs, run(*[slots[i] for i in inputs]), strict=False):
                    slots[slot] = array
            for slot in frees:
                slots[slot] = None
        # On the stages of other processes, a result is an array with no shards here.
        return [
            [assemble(t, []) if slots[i] is None else slots[i] for i, t in zip(*pair, strict=True)]
            for pair in zip(self._results, self._result_types, strict=True)
        ]

    def _slots(self, buffers: Any) -> list[int]:
        return [self._slot[buffer] for buffer in buffers]

    def _call(self, instruction: JobCall) -> _Slotted:
        run: Callable[..., Sequence[jax.Array]]
        if instruction.is_transfer:
            run = self._transfers[instruction.job]
        else:
            run = throttled(self._compiled[instruction.job])
        buffers = instruction.inputs, instruction.outputs, instruction.frees
        label = instruction.job.label(instruction.micro_batch) + " send" * instruction.is_transfer
        return _Slotted(instruction, label, run, *map(self._slots, buffers))
