"""What one accelerator reaches on single kernels, beside the rates in its description."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import autopar as ap
from benchmarks.report import console, describe_machine, show
from benchmarks.rewritten_llama import cudnn_attention
from tests.oracle import mlp, parallel, sgd_step

MATMULS = [
    (8192, 8192, 8192),
    (8192, 4096, 14336),
    (2048, 4096, 14336),
    (512, 4096, 14336),
    (128, 4096, 14336),
    (8192, 4096, 512),
    (8192, 768, 3072),
    (1024, 1024, 1024),
]
"""Rows, terms of each sum, and columns."""
ATTENTIONS = [(1024, 128), (4096, 128), (32768, 128), (4096, 64)]
"""The length, and the width of a head."""
_TOKENS, _HEADS, _REPEATS = 32768, 32, 16


def _random(*shape: int, dtype: Any = "bfloat16") -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def _seconds(call: Callable[[], Any], calls: int = _REPEATS) -> float:
    """The median of five rounds, each of which queues `calls` before it waits."""
    jax.block_until_ready(call())
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def _in_a_row(fn: Callable[..., jax.Array], *args: Any) -> float:
    """The time of `fn` among others in one program, where no dispatch hides a short kernel."""

    @jax.jit
    def repeated(*args: Any) -> list[jax.Array]:
        # Without the barriers, XLA would compute it once.
        return [fn(*(args := jax.lax.optimization_barrier(args))) for _ in range(_REPEATS)]

    return _seconds(functools.partial(repeated, *args), 4) / _REPEATS


def kernels(named: ap.Hardware) -> None:
    rows = []

    def add(name: str, amount: float, seconds: float, rate: float) -> None:
        rows.append(
            [name, f"{seconds * 1e6:,.0f}", f"{amount / seconds:.3g}", amount / seconds / rate]
        )

    for m, k, n in MATMULS:
        seconds = _in_a_row(jnp.matmul, _random(m, k), _random(k, n))
        add(f"bfloat16 matmul, {m} x {k} x {n}", 2 * m * k * n, seconds, named.flops)
    x = _random(8192, 8192, dtype="float32")
    add(
        "float32 matmul, 8192 each way",
        2 * 8192**3,
        _in_a_row(jnp.matmul, x, x),
        named.float32_flops,
    )
    for length, width in ATTENTIONS:
        x = _random(_TOKENS // length, length, _HEADS, width)
        both = jax.jit(lambda q, k, v: jax.vjp(cudnn_attention, q, k, v)[1](q))
        flops = 7 * _TOKENS * length * _HEADS * width  # Seven matmuls, over half of the scores.
        seconds = _seconds(functools.partial(both, x, x, x), 4)
        add(f"causal cuDNN and gradient, {length:,} x {width}", flops, seconds, named.flops)
    for size in (1 << 26, 1 << 28):
        x = _random(size, dtype="float32")
        seconds = _seconds(functools.partial(jax.jit(jnp.negative), x))
        add(f"elementwise, {x.nbytes >> 20:,} MiB", 2 * x.nbytes, seconds, named.memory_bandwidth)
    show(
        f"Kernels, and their share of an {named.name}'s rates",
        ("kernel", "µs", "FLOPs or bytes a second", "share"),
        rows,
    )


def overheads(named: ap.Hardware) -> None:
    x = _random(1 << 28, dtype="float32")
    pinned = jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))
    for name, source, target in ("To", x, pinned), ("From", pinned, x):
        seconds = _seconds(functools.partial(jax.device_put, source, target.sharding), 1)
        console.print(f"{name} the host's pinned memory: {x.nbytes / seconds / 1e9:.0f} GB/s")
    for depth in (4, 64):
        step, args = parallel(sgd_step, 32), mlp(depth, batch=32)
        seconds = _seconds(functools.partial(step, *step.place(*args)), 4) / 32
        console.print(
            f"A job with {2 * depth} tiny weights: {seconds * 1e6:.0f} µs, "
            f"where the description has {named.job_seconds * 1e6:.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rates", description=__doc__)
    parser.add_argument("--hardware", default="h100", help="the description to compare with")
    named = ap.Hardware.named(parser.parse_args().hardware)
    console.print(describe_machine(), "\n")
    kernels(named)
    overheads(named)
    console.print(ap.calibrate())


if __name__ == "__main__":
    main()
