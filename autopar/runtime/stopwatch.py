"""Times the jobs of a step without changing when they are dispatched."""

import concurrent.futures
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autopar.pipeline.execution import Instruction
from autopar.pipeline.jobs import JobProgram

Spans = dict[tuple[JobProgram, int], tuple[float, float]]
"""For a job and its micro-batch, the seconds at which it starts and ends."""


class Stopwatch:
    """A thread for each stage waits for its jobs' flags, so only their ends are seen.

    A job is taken to start once it is dispatched, its devices are free, and its inputs are made.
    Its span then includes the transfers that it waits for.
    """

    def __init__(self) -> None:
        self._threads: dict[int, concurrent.futures.ThreadPoolExecutor] = {}
        self._log: list[tuple[Instruction, float, concurrent.futures.Future[float] | None]] = []

    def run(
        self, step: Instruction, run: Callable[..., Sequence[Any]], *arrays: Any
    ) -> Sequence[Any]:
        dispatched, results = time.perf_counter(), run(*arrays)
        if (stage := step.job.site.stage) not in self._threads:
            self._threads[stage] = concurrent.futures.ThreadPoolExecutor(1)
        end = None if step.is_transfer else self._threads[stage].submit(_end, results[-1])
        self._log.append((step, dispatched, end))
        return results

    def stop(self) -> Spans:
        for thread in self._threads.values():
            thread.shutdown()
        spans: Spans = {}
        ready: dict[object, float] = {}  # For each buffer, and each device's id.
        for step, dispatched, ended in self._log:
            devices = step.job.program.ops[0].dist.mesh.process_ids if ended else ()
            start = end = max([dispatched, *(ready.get(x, 0) for x in (*step.inputs, *devices))])
            if ended:
                end = max(ended.result(), start)
                spans[step.job, step.micro_batch] = start - self._log[0][1], end - self._log[0][1]
            ready.update(dict.fromkeys((*step.outputs, *devices), end))
        return spans


def _end(flag: jax.Array) -> float:
    flag.block_until_ready()
    return time.perf_counter()
