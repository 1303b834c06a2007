"""Turns finished steps into records of their metrics, speed and memory, without holding any up."""

import collections
import functools
import resource
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from autopar.options.hardware import Hardware, is_cpu
from autopar.runtime.calibrate import matmul_rate
from autopar.training.evaluation import number

Record = dict[str, Any]


class Started(NamedTuple):
    """A step that the devices may still be running.

    Attributes:
        scalars: The loss and the scalars of `aux`.
        flops: The model's FLOPs, or `None` if the step was compiled first, and so is not timed.
    """

    step: int
    scalars: Mapping[str, jax.Array]
    grad_norm: Any
    examples: int
    flops: int | None


class Meter:
    """Times each step from the end of the previous one to its own end, as the host sees them."""

    def __init__(self) -> None:
        self.peak_flops = 0.0
        self._unread = collections.deque[Started]()
        self.restart()

    def restart(self) -> None:
        """Leaves the time until now out of the next step's, after a save or an evaluation."""
        self._since = time.perf_counter()

    def add(self, started: Started) -> None:
        self._unread.append(started)

    def finished(self, most_left: int) -> list[tuple[Started, Record]]:
        """The steps that have ended, after waiting until at most `most_left` have not."""
        found, unread = [], self._unread
        if unread and unread[-1].flops is None:  # Or its compiling would count in the next step.
            most_left = 0
        while unread and (len(unread) > most_left or unread[0].grad_norm.is_ready()):
            # Steps that ended since the last poll cannot be timed singly, so each gets the mean.
            group = [unread.popleft()]
            group[0].grad_norm.block_until_ready()
            while unread and unread[0].grad_norm.is_ready():
                group.append(unread.popleft())
            since = self._since
            self.restart()
            is_timed = all(started.flops is not None for started in group)
            seconds = (self._since - since) / len(group) if is_timed else None
            found += [(started, self._record(started, seconds)) for started in group]
        return found

    def _record(self, started: Started, seconds: float | None) -> Record:
        own = {name: number(scalar) for name, scalar in started.scalars.items()}
        measured = {"grad_norm": number(started.grad_norm), "peak_bytes": _peak_bytes()}
        if seconds and started.flops is not None:
            measured |= {"seconds": seconds, "examples_per_second": started.examples / seconds}
            if "tokens" in own:
                measured["tokens_per_second"] = own["tokens"] / seconds
            measured["mfu"] = started.flops / seconds / self.peak_flops
        return {"step": started.step, **own, **{k: x for k, x in measured.items() if k not in own}}


def peak_flops(hardware: Hardware, devices: int) -> float:
    """The devices' 16-bit peak. CPUs have no such figure, so theirs is a large matmul's rate."""
    return _cpu_rate() * jax.process_count() if is_cpu(hardware) else hardware.flops * devices


_cpu_rate = functools.cache(matmul_rate)


def _peak_bytes() -> int:
    """The most that one of this process's devices has held, or on CPUs the process itself."""
    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    if peak := max(stat.get("peak_bytes_in_use", 0) for stat in stats):
        return peak
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
