"""Times several functions against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Timing:
    HEADINGS = ("best", "median", "spread")

    milliseconds: tuple[float, ...]
    busy_cores: float = 0.0

    def cells(self) -> tuple[str, str, str]:
        return f"{self.best:.1f}", f"{self.median:.1f}", f"{self.spread:.0%}"

    @property
    def best(self) -> float:
        return min(self.milliseconds)

    @property
    def median(self) -> float:
        return statistics.median(self.milliseconds)

    @property
    def spread(self) -> float:
        """Slowest minus fastest, as a share of the median."""
        return (max(self.milliseconds) - self.best) / self.median

    def over(self, other: "Timing") -> str:
        """The median of the rounds' own ratios, which drift disturbs least, and their quartiles."""
        low, middle, high = np.percentile(
            np.divide(self.milliseconds, other.milliseconds), [25, 50, 75]
        )
        return f"{middle:.2f} ({low:.2f} to {high:.2f})"

    def scaled(self, factor: float) -> "Timing":
        return Timing(tuple(factor * time for time in self.milliseconds))


def time_interleaved(
    functions: Sequence[Callable[[], object]], rounds: int, warms_up: bool = True
) -> list[Timing]:
    """Calls each function once a round, so that a slow spell hits them all alike.

    The functions must block until their work is done. An untimed round can come first.
    """
    for function in functions if warms_up else ():
        function()
    samples: list[list[float]] = [[] for _ in functions]
    on_cores = [0.0] * len(functions)
    for round_index in range(rounds):
        for position in range(len(functions)):
            # Each round starts one further on, so that none is always first.
            index = (round_index + position) % len(functions)
            start, used = time.perf_counter(), time.process_time()
            functions[index]()
            samples[index].append((time.perf_counter() - start) * 1e3)
            on_cores[index] += (time.process_time() - used) * 1e3
    return [Timing(tuple(t), busy / sum(t)) for t, busy in zip(samples, on_cores, strict=True)]
