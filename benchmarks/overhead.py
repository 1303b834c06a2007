"""Times what autopar adds in Python: each step's dispatch, planning, and the first step."""

import argparse
import collections
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

import autopar as ap
from benchmarks.language_models import small_llama
from benchmarks.pipeline import EXECUTORS
from benchmarks.report import console, describe_machine, show
from benchmarks.timing import Timing, time_interleaved
from benchmarks.workload import Workload, train_step

STAGES, MICRO_BATCHES = 4, 8
PACKED = "jax.jit(step.packed)"


def pipelined(fn: Callable[..., Any], executor: str, donated: Sequence[int] = (0, 1)) -> Any:
    strategy = {"pipeline": {"accumulate_steps": MICRO_BATCHES, "executor": executor}}
    return ap.parallelize(fn, ap.make_mesh(pp=STAGES), strategy=strategy, donate_argnums=donated)


def afresh(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The same step as a function that JAX has not traced."""
    return lambda params, opt_state, batch: fn(params, opt_state, batch)


def dispatch(executor: str, depth: int) -> tuple[object, ...]:
    model, is_packed = small_llama(64, depth, 64), executor == PACKED
    step = pipelined(model.step, "single_program" if is_packed else executor)
    args = model.arguments(MICRO_BATCHES, 4)
    *state, batch = step.pack(*args) if is_packed else step.place(*args)
    run = jax.jit(step.packed, donate_argnums=(0, 1)) if is_packed else step
    samples = []
    for _ in range(30):
        start = time.thread_time()  # This leaves out the time spent waiting for the devices.
        *state, _ = run(*state, batch)
        samples.append((time.thread_time() - start) * 1e3)
        jax.block_until_ready(state)
    timing, jobs = (
        Timing(tuple(samples[2:])),
        sum(map(len, step.plan(*args).schedule.ranks)),
    )
    return executor, len(jax.tree.leaves(args[:2])), *timing.cells(), timing.median / jobs


def planning(depth: int, rounds: int) -> tuple[object, ...]:
    model = small_llama(64, depth, 256)
    types = model.types(MICRO_BATCHES, 16)
    trace, plan = time_interleaved(
        [
            lambda: jax.make_jaxpr(afresh(model.step))(*types),
            lambda: pipelined(afresh(model.step), "jobs").plan(*types),
        ],
        rounds,
    )
    return depth, f"{trace.best:.0f}", *plan.cells(), plan.best / depth, plan.over(trace)


def first_step(
    fn: Callable[..., Any], args: Sequence[Any], rounds: int
) -> list[tuple[object, ...]]:
    """A warm run finds its executables in JAX's cache on the disk."""
    donated = tuple(range(len(args) - 1))
    wrappers = {"jax.jit": functools.partial(jax.jit, donate_argnums=donated)}
    wrappers |= {x: functools.partial(pipelined, executor=x, donated=donated) for x in EXECUTORS}
    parts: dict[tuple[str, bool], list[list[float]]] = collections.defaultdict(list)

    def run(name: str, is_warm: bool) -> None:
        jax.clear_caches()
        jax.config.update("jax_compilation_cache_dir", folder if is_warm else None)
        compilation_cache.reset_cache()
        times = [time.perf_counter()]

        @functools.wraps(fn)
        def step(*args: Any) -> Any:
            result = fn(*args)
            times.append(time.perf_counter())
            return result

        wrapped = wrappers[name](step)
        planned = wrapped.trace(*args) if name == "jax.jit" else wrapped.lower(*args)
        times.append(time.perf_counter())
        compiled = (planned.lower() if name == "jax.jit" else planned).compile()
        times.append(time.perf_counter())
        jax.block_until_ready(compiled(*args))
        parts[name, is_warm].append([*np.diff([*times, time.perf_counter()])])

    cases = [(name, False) for name in wrappers] + [("jax.jit", True), ("jobs", True)]
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with tempfile.TemporaryDirectory() as folder:
        for name, _ in cases[len(wrappers) :]:
            run(name, True)
        parts.clear()
        timings = time_interleaved(
            [functools.partial(run, *x) for x in cases], rounds, warms_up=False
        )
    return [
        (f"{name}{', warm' * is_warm}", *np.median(parts[name, is_warm], 0), t.over(timings[0]))
        for (name, is_warm), t in zip(cases, timings, strict=True)
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parts = ["dispatch", "planning", "first-step"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3, help="of planning and of the first step")
    parser.add_argument("--layers", type=int, default=24, help="of the first step's models")
    args = parser.parse_args(argv)
    ap.simulate_devices(STAGES)
    console.print(f"Llama with AdamW, {STAGES} stages, {MICRO_BATCHES} micro-batches")
    console.print(f"{describe_machine()}\n")
    if "dispatch" in args.parts:
        headings = "executor", "leaves", *Timing.HEADINGS, "median per job"
        show(
            "Calling thread's ms per step",
            headings,
            [dispatch(name, 11) for name in (*EXECUTORS, PACKED)],
        )
    if "planning" in args.parts:
        headings = "layers", "trace alone", *Timing.HEADINGS, "per layer", "/ trace"
        show("Tracing and planning, ms", headings, [planning(n, args.rounds) for n in (8, 24, 80)])
    if "first-step" in args.parts:
        llama, blocks = small_llama(128, args.layers, 256), Workload(args.layers, 64, 16)
        for name, fn, arguments in (
            ("Llama", llama.step, llama.arguments(MICRO_BATCHES, 32)),
            ("narrow blocks in plain JAX", train_step, (blocks.params(), blocks.batch())),
        ):
            depth = f"{args.layers} layers"
            headings = depth, "trace", "plan", "lower and compile", "run", "/ jax.jit, cold"
            rows = first_step(fn, arguments, args.rounds)
            show(f"Seconds to the end of the first step: {name}", headings, rows)


if __name__ == "__main__":
    main()
