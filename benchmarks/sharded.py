"""Compares GPT-2 and Llama under dp, fsdp and tp with `jax.jit` at the same shardings."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import autopar as ap
from benchmarks import hlo
from benchmarks.language_models import LanguageModel, gpt2, small_llama
from benchmarks.report import console, describe_machine, mebibytes, show
from benchmarks.timing import time_interleaved

MESHES = [{"dp": 4}, {"fsdp": 4}, {"tp": 4}, {"dp": 2, "tp": 2}, {"fsdp": 2, "tp": 2}]
LENGTH = 128


def parallel(
    model: LanguageModel, axes: dict[str, int], micro_batches: int = 1, buckets: bool = False
) -> Any:
    return ap.parallelize(
        model.step,
        ap.make_mesh(**axes),
        strategy={
            "pipeline": {"accumulate_steps": micro_batches},
            "build": {"fuse_all_optimizer_ops": True} if buckets else None,
        },
        shardings=model.shardings if "tp" in axes else None,
        donate_argnums=(0, 1),
    )


def compare(
    name: str, model: LanguageModel, axes: dict[str, int], examples: int, rounds: int, buckets: bool
) -> list[object]:
    ours, args = parallel(model, axes, buckets=buckets), model.arguments(examples, LENGTH)
    plan = ours.plan(*args)
    theirs = jax.jit(
        model.step,
        in_shardings=plan.in_shardings,
        out_shardings=plan.out_shardings,
        donate_argnums=(0, 1),
    )
    compiled = [*ours.compile(*args).values(), theirs.lower(*args).compile()]
    states = [list(ours.place(*args)), list(ours.place(*args))]

    def run(step: Any, state: list[Any]) -> float:
        *state[:2], loss = jax.block_until_ready(step(*state))
        return float(loss)

    runs = [functools.partial(run, *pair) for pair in zip((ours, compiled[1]), states, strict=True)]
    for _ in range(2):
        np.testing.assert_allclose(runs[0](), runs[1](), rtol=1e-5)
    timings = time_interleaved(runs, rounds)
    sent = [hlo.collective_bytes(found.as_text()).total() for found in compiled]
    held = [found.memory_analysis().temp_size_in_bytes for found in compiled]
    return [
        f"{name} {plan.mesh}",
        *timings[0].cells(),
        timings[0].over(timings[1]),
        mebibytes(sent[0]),
        sent[0] / sent[1],
        mebibytes(held[0]),
        held[0] / held[1],
    ]


def gradient_traffic(model: LanguageModel, micro_batches: int) -> int:
    """Each executable's collectives, as often as it runs."""
    compiled = parallel(model, {"dp": 4}, micro_batches).compile(*model.types(32, LENGTH))
    return sum(
        hlo.collective_bytes(found.as_text()).total()
        * (micro_batches if name.endswith(("forward", "backward")) else 1)
        for name, found in compiled.items()
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="timed steps of each (default: 9)")
    parser.add_argument("--large", action="store_true", help="ten times the FLOPs")
    parser.add_argument("--axis", default="", help="only the meshes that have this axis")
    parser.add_argument("--buckets", action="store_true", help="with fuse_all_optimizer_ops")
    args = parser.parse_args(argv)
    meshes = [axes for axes in MESHES if not args.axis or args.axis in axes]
    ap.simulate_devices(4)
    width, examples = (512, 20) if args.large else (256, 8)
    models = {"GPT-2": gpt2(width, 2, 1024, LENGTH), "Llama": small_llama(width, 2, 1024)}
    console.print(f"2 blocks, width {width}, {examples} sequences of {LENGTH} tokens, AdamW")
    console.print(f"{describe_machine()}, {args.rounds} interleaved rounds\n")
    show(
        "autopar's figures, each followed by its ratio to that of jax.jit",
        ("model", "best ms", "median", "spread", "time", "MiB sent", "sent", "MiB held", "held"),
        [
            compare(n, model, axes, examples, args.rounds, args.buckets)
            for n, model in models.items()
            for axes in meshes
        ],
    )
    sent = [gradient_traffic(models["Llama"], count) for count in (1, 8)]
    console.print(f"Under dp=4, 1 and 8 micro-batches send {sent[0]:,} and {sent[1]:,} bytes.")


if __name__ == "__main__":
    main()
