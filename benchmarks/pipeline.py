"""Times one pipelined training step under autopar, a hand-written GPipe and one device.

Every contender is first checked against plain `jax.jit` on the whole batch. Each peer is tried in
several variants, and its fastest is the one reported.
"""

import argparse
import os
from collections.abc import Sequence

import jax
from rich import box
from rich.console import Console
from rich.table import Table

import autopar as ap
from benchmarks import gpipe, one_device
from benchmarks.contender import Contender, check_first_step
from benchmarks.timing import Timing, time_interleaved
from benchmarks.workload import Workload, train_step

Result = tuple[Contender, Timing]


def autopar_contender(workload: Workload, stages: int) -> Contender:
    step = ap.parallelize(
        train_step,
        ap.make_mesh(pp=stages),
        strategy=ap.Strategy(pipeline=ap.Pipeline(accumulate_steps=workload.micro_batches)),
        donate_argnums=0,
    )
    return Contender("autopar", "defaults", step, *step.place(workload.params(), workload.batch()))


def measure(workload: Workload, stages: int, rounds: int) -> list[Result]:
    contenders = [
        autopar_contender(workload, stages),
        *one_device.contenders(workload),
        *gpipe.contenders(workload, stages),
    ]
    start = workload.params()
    want, want_loss = jax.device_get(jax.jit(train_step)(start, workload.batch()))
    for contender in contenders:
        check_first_step(contender, start, want, float(want_loss))
    timings = time_interleaved([contender.run for contender in contenders], rounds)
    return list(zip(contenders, timings, strict=True))


def fastest_variants(results: Sequence[Result]) -> dict[str, Result]:
    by_name: dict[str, list[Result]] = {}
    for result in results:
        by_name.setdefault(result[0].name, []).append(result)
    return {name: min(group, key=lambda r: r[1].best) for name, group in by_name.items()}


def make_table(stages: int, results: Sequence[Result], all_variants: bool) -> Table:
    fastest = fastest_variants(results)
    baselines = [fastest[name][1].best for name in (one_device.NAME, gpipe.NAME)]
    table = Table(title=f"{stages} stages, ms per step", title_justify="left", box=box.SIMPLE_HEAD)
    table.add_column("contender")
    for heading in ("best", "median", "spread", "/ one device", "/ GPipe"):
        table.add_column(heading, justify="right", no_wrap=True)
    for contender, timing in results if all_variants else fastest.values():
        table.add_row(
            str(contender),
            f"{timing.best:.0f}",
            f"{timing.median:.0f}",
            f"{timing.spread:.0%}",
            *(f"{timing.best / baseline:.2f}" for baseline in baselines),
        )
    return table


def describe_machine() -> str:
    # A container may be held to fewer cores than the host has.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"JAX {jax.__version__}, {jax.devices()[0].device_kind} devices, {cores} CPU cores"


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    add = parser.add_argument
    add("--stages", type=int, nargs="+", default=[2, 4], help="stage counts to time (default: 2 4)")
    add("--rounds", type=int, default=9, help="timed steps of each contender (default: 9)")
    add("--blocks", type=int, default=Workload.blocks, help="transformer blocks (default: 4)")
    add("--scale", type=int, default=1, help="multiplies the width and the tokens (default: 1)")
    add("--all-variants", action="store_true", help="show the peers' slower variants too")
    args = parser.parse_args(argv)
    for name in ("rounds", "blocks", "scale"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    for stages in args.stages:
        if stages < 2 or args.blocks % stages:
            parser.error(f"--stages {stages} must be at least 2 and divide --blocks {args.blocks}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    ap.simulate_devices(max(args.stages))
    workload = Workload(args.blocks, Workload.width * args.scale, Workload.tokens * args.scale)
    console = Console(highlight=False)
    console.print(f"{workload}\n{describe_machine()}, {args.rounds} interleaved rounds\n")
    for stages in args.stages:
        with console.status(f"Compiling, checking and timing {stages} stages"):
            results = measure(workload, stages, args.rounds)
        console.print(make_table(stages, results, args.all_variants))
    console.print("Every contender gave the loss and weights of jax.jit on the whole batch.")
    console.print("Ratios are of best times; lower is faster. Spread: range over median.")


if __name__ == "__main__":
    main()
