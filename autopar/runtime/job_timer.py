"""Times the jobs of a step without changing when they are dispatched."""

import concurrent.futures
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from autopar.compiler.jobs.execution import JobCall
from autopar.compiler.jobs.programs import Spans

_UNLIMITED = (math.inf, 0)


class JobTimer:
    """A thread for each stage waits for its jobs' flags, so only their ends are seen.

    A job is taken to start once it is dispatched, its devices are free, and its inputs are made.
    Its span then includes the transfers that it waits for.
    """

    def __init__(self) -> None:
        self._threads: dict[int, concurrent.futures.ThreadPoolExecutor] = {}
        self._log: list[tuple[JobCall, float, concurrent.futures.Future[float] | None]] = []

    def run(self, step: JobCall, run: Callable[..., Sequence[Any]], *arrays: Any) -> Sequence[Any]:
        dispatched, results = time.perf_counter(), run(*arrays)
        if (stage := step.job.site.stage) not in self._threads:
            self._threads[stage] = concurrent.futures.ThreadPoolExecutor(1)
        end = None if step.is_transfer else self._threads[stage].submit(_end, results[-1])
        self._log.append((step, dispatched, end))
        return results

    def stop(self) -> Spans:
        for thread in self._threads.values():
            thread.shutdown()
        steps = [step for step, _, _ in self._log]
        observed = [
            Observation(_needs(step), _makes(step), dispatched, end.result() if end else None)
            for step, dispatched, end in self._log
        ]
        return {
            (step.job, step.micro_batch): (start - self._log[0][1], end - self._log[0][1])
            for step, (start, end) in zip(steps, infer_spans(observed), strict=True)
            if not step.is_transfer
        }


class Observation(NamedTuple):
    """A job or a transfer: the buffers and devices that it waits for, and those that it fills.

    The end of a transfer is not observed.
    """

    needs: Sequence[Hashable]
    makes: Sequence[Hashable]
    dispatched: float
    seen_to_end: float | None


def infer_spans(observed: Sequence[Observation]) -> list[tuple[float, float]]:
    """The start and end of each, given in the order of dispatch.

    A busy host can see a job's end late, even after that of a job that waited for it. Such a
    chain of jobs shares its time evenly, up to the end that was seen first.
    """
    # Each limit is the time by which a job has ended, and minus the number that ran in that time.
    limits: list[tuple[float, int]] = []
    needed_by: dict[Hashable, tuple[float, int]] = {}
    for needs, makes, _, seen in reversed(observed):
        by, chain = min((needed_by.pop(x) for x in makes if x in needed_by), default=_UNLIMITED)
        if seen is not None:
            by, chain = (seen, -1) if seen < by else (by, chain - 1)
        limits.append((by, chain))
        for x in needs:
            needed_by[x] = min(needed_by.get(x, _UNLIMITED), (by, chain))

    spans = []
    ready: dict[Hashable, float] = {}
    for (needs, makes, dispatched, seen), (by, chain) in zip(observed, limits[::-1], strict=True):
        start = max([dispatched, *(ready.get(x, 0) for x in needs)])
        end = start if seen is None else start + (by - start) / -chain
        spans.append((start, end))
        ready.update(dict.fromkeys(makes, end))
    return spans


def _devices(step: JobCall) -> Sequence[int]:
    return () if step.is_transfer else step.job.program.ops[0].dist.mesh.process_ids


def _needs(step: JobCall) -> list[Hashable]:
    return [*step.inputs, *_devices(step)]


def _makes(step: JobCall) -> list[Hashable]:
    return [*step.outputs, *_devices(step)]


def _end(flag: jax.Array) -> float:
    flag.block_until_ready()
    return time.perf_counter()
