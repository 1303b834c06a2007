"""A plain Llama's loss and gradient on one device, beside `jax.jit` and a rewrite by hand."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import optax

import autopar as ap
from benchmarks import rewritten_llama
from benchmarks.plain_llama import PlainLlama
from benchmarks.report import console, describe_machine, mebibytes, show
from benchmarks.timing import Timing, time_interleaved

SMALL = PlainLlama(2, 256, 1024, 4, 4, 32768, "float32")


def ours(model: PlainLlama) -> Any:
    return ap.parallelize(model.gradient, ap.make_mesh(dp=1))


def by_hand(model: PlainLlama, attention: Any = rewritten_llama.flash_attention) -> Any:
    rewrite = dataclasses.replace(model, attention=attention, head=rewritten_llama.chunked_head)
    return jax.jit(rewrite.gradient)


def working_bytes(step: Any, *args: Any) -> int:
    """What XLA needs besides the arguments: its temporaries and the results."""
    is_ours = hasattr(step, "plan")
    (compiled,) = step.compile(*args).values() if is_ours else [step.lower(*args).compile()]
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


@jax.jit
def _distance(found: Any, expected: Any) -> jax.Array:
    found, expected = optax.tree.cast((found, expected), "float32")
    return optax.tree.norm(optax.tree.sub(found, expected)) / optax.tree.norm(expected)


def compare(title: str, steps: Mapping[str, Any], args: Any, rounds: int) -> None:
    """The first of the `steps` is the one that the others are measured against."""
    args = jax.device_put(args, jax.devices()[0])
    sizes, errors, expected = [working_bytes(step, *args) for step in steps.values()], [], None
    for step in steps.values():
        found = step(*args)[1]
        expected = found if expected is None else expected
        errors.append(f"{_distance(found, expected):.0e}")
    del found, expected
    calls = [lambda step=step: jax.block_until_ready(step(*args)) for step in steps.values()]
    timings = time_interleaved(calls, rounds, warms_up=False)
    rows = [
        [name, *timing.cells(), timing.over(timings[0]), mebibytes(size), size / sizes[0], error]
        for name, timing, size, error in zip(steps, timings, sizes, errors, strict=True)
    ]
    headings = "step", *Timing.HEADINGS, "time ratio", "MiB", "memory ratio", "gradient's distance"
    show(f"{title}. Times in ms, and memory besides the arguments.", headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.long_sequences", description=__doc__
    )
    parser.add_argument("--length", type=int, default=4096, help="a multiple of 512")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scanned", action="store_true", help="run the layers as a scan")
    args = parser.parse_args()
    model = dataclasses.replace(SMALL, is_scanned=args.scanned)
    console.print(describe_machine(), "\n")
    steps = {"autopar": ours(model), "by hand": by_hand(model), "jax.jit": jax.jit(model.gradient)}
    compare(f"2 x {args.length:,} tokens", steps, model.arguments(2, args.length), args.rounds)
    short, long = (
        working_bytes(steps["autopar"], *model.types(2, n * args.length)[::2]) for n in (1, 4)
    )
    console.print(f"At 4 times the length, autopar needs {long / short:.2f} times the memory.")


if __name__ == "__main__":
    main()
