"""The measurements of `benchmarks.gpu`: attention's kernels, and a step at a real width."""

import argparse
from typing import Any

import jax
import numpy as np

import autopar as ap
from benchmarks import long_sequences, rewritten_llama
from benchmarks.plain_llama import PlainLlama, plain_attention
from benchmarks.report import console, describe_machine

WIDE = PlainLlama(2, 4096, 14336, 32, 8, 128256)


def _say_predictions(steps: dict[str, Any], args: Any) -> None:
    for name, step in steps.items():
        if isinstance(step, ap.Step):
            plan = step.plan(*args)
            print(f"{name} is predicted to take {plan.estimate.seconds * 1e3:.1f} ms.")
            print(*(f"  {rewrite}" for rewrite in plan.rewrites), sep="\n")


def kernels(model: PlainLlama = WIDE, length: int = 8192) -> None:
    """Attention alone, forward and backward."""

    def gradient(attention: Any) -> Any:
        def loss(arrays: Any, batch: Any) -> jax.Array:
            return (attention(*arrays) * batch).astype("float32").sum()

        return jax.value_and_grad(loss)

    def ours(kernel: str) -> Any:
        build = {"fuse_dot_product_attention": True, "attention_kernel": kernel}
        return ap.parallelize(
            gradient(plain_attention), ap.make_mesh(dp=1), strategy={"build": build}
        )

    rng, width = np.random.default_rng(0), model.width // model.heads
    *arrays, weights = (
        rng.standard_normal((2, length, heads, width), "float32").astype(jax.numpy.bfloat16)
        for heads in (model.heads, model.kv_heads, model.kv_heads, model.heads)
    )
    steps = {"autopar": ours("auto"), "autopar, portable": ours("portable")}
    steps["cuDNN by hand"] = jax.jit(gradient(rewritten_llama.cudnn_attention))
    long_sequences.compare(f"Attention over 2 x {length:,} tokens", steps, (arrays, weights), 10)
    _say_predictions(steps, (arrays, weights))


def step(model: PlainLlama = WIDE, length: int = 4096) -> None:
    """The loss and gradient of two layers and a head."""
    steps = {
        "autopar": long_sequences.ours(model),
        "by hand": long_sequences.by_hand(model, rewritten_llama.cudnn_attention),
        "jax.jit": jax.jit(model.gradient),
    }
    title, args = f"Width {model.width:,} over 2 x {length:,} tokens", model.arguments(2, length)
    long_sequences.compare(title, steps, args, 10)
    _say_predictions(steps, args)


def main() -> None:
    parts = {"kernels": kernels, "step": step}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_parts", description=__doc__)
    parser.add_argument("part", choices=parts)
    console.print(describe_machine(), "\n")
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
