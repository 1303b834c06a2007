"""Training steps on one accelerator, beside what the cost model predicts of them."""

import argparse
import concurrent.futures
import dataclasses
import math
from typing import Any, NamedTuple

import jax

import autopar as ap
from benchmarks.plain_llama import LLAMA_8B, OPTIMIZER, PlainLlama
from benchmarks.report import console, describe_machine, show
from benchmarks.timing import time_interleaved

_QUEUED = 2
_NARROW = PlainLlama(16, 2048, 8192, 32, 8, 128256, is_scanned=True)


class Run(NamedTuple):
    model: PlainLlama
    examples: int
    length: int
    strategy: Any = None


RUNS = {
    "8B's width, 2 layers": Run(dataclasses.replace(LLAMA_8B, depth=2), 2, 4096),
    "8B's width, 6 scanned, 4 micro-batches": Run(
        dataclasses.replace(LLAMA_8B, depth=6, is_scanned=True),
        4,
        8192,
        {"pipeline": {"accumulate_steps": 4}},
    ),
    "1.5B, scanned": Run(_NARROW, 4, 2048),
    "1.5B, scanned, recomputing": Run(_NARROW, 1, 32768, {"recompute": {"level": "layers"}}),
    "1.5B, scanned, state offloaded": Run(_NARROW, 4, 2048, {"offload": {"optimizer": True}}),
    "1.5B, scanned, activations offloaded": Run(
        _NARROW, 4, 2048, {"offload": {"activations": True}}
    ),
    "float32, width 768": Run(PlainLlama(12, 768, 2048, 12, 12, 32768, "float32", True), 8, 1024),
    "width 512, short": Run(PlainLlama(4, 512, 2048, 8, 8, 32768), 32, 256),
}


def _row(name: str, run: Run, rounds: int = 5) -> list[Any]:
    def arguments() -> tuple[Any, Any, Any]:
        params, batch = run.model.arguments(run.examples, run.length)
        return params, OPTIMIZER.init(params), batch

    mesh = ap.make_mesh(dp=1)
    step = ap.parallelize(run.model.step, mesh, strategy=run.strategy, donate_argnums=(0, 1))
    *state, batch = step.init(arguments)
    plan = step.plan(*state, batch)

    def call() -> None:
        for _ in range(_QUEUED):
            state[:] = step(*state, batch)[:2]
        jax.block_until_ready(state)

    timing = time_interleaved([call], rounds)[0].scaled(1 / _QUEUED)
    predicted = plan.estimate.seconds * 1e3
    times = timing.median, f"{timing.spread:.0%}", predicted, predicted / timing.median
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", math.nan)
    return [name, f"{run.examples} x {run.length:,}", *times, peak / 1e9, plan.peak_bytes / 1e9]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__)
    parser.parse_args()
    # Each has a process, since the allocator's peak cannot be reset.
    with concurrent.futures.ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        console.print(pool.submit(describe_machine).result(), "\n")
        rows = list(pool.map(_row, RUNS, RUNS.values()))
    headings = "step", "tokens", "ms", "spread", "predicted", "ratio", "peak GB", "predicted"
    show("Steps with AdamW", headings, rows)


if __name__ == "__main__":
    main()
