"""Gradient accumulation on one device, which has all the cores to itself.

Simulated devices share those cores, so this is the time that a pipeline with no overhead and no
idle core would approach.
"""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.contender import Contender
from benchmarks.workload import Batch, Params, Workload, loss_fn, sgd

NAME = "one device"

Totals = tuple[Any, Params]


def contenders(workload: Workload) -> list[Contender]:
    """The loop as a `scan` and in Python: which is faster depends on the JAX release."""
    count = workload.micro_batches

    def first(params: Params, micro_batch: Batch) -> Totals:
        return jax.value_and_grad(loss_fn)(params, micro_batch)

    def add(totals: Totals, params: Params, micro_batch: Batch) -> Totals:
        return jax.tree.map(jnp.add, totals, first(params, micro_batch))

    def update(params: Params, totals: Totals) -> tuple[Params, jax.Array]:
        loss, grads = jax.tree.map(lambda total: total / count, totals)
        return sgd(params, grads), loss

    def scan_step(params: Params, batch: Batch) -> tuple[Params, jax.Array]:
        zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params))
        totals, _ = jax.lax.scan(lambda totals, x: (add(totals, params, x), None), zeros, batch)
        return update(params, totals)

    jit_first = jax.jit(first)
    jit_add = jax.jit(add, donate_argnums=0)
    jit_update = jax.jit(update, donate_argnums=0)

    def loop_step(params: Params, micro_batches: list[Batch]) -> tuple[Params, jax.Array]:
        totals = jit_first(params, micro_batches[0])
        for micro_batch in micro_batches[1:]:
            totals = jit_add(totals, params, micro_batch)
        return jit_update(params, totals)

    stacked = workload.split(workload.batch())
    listed = [{name: x[i] for name, x in stacked.items()} for i in range(count)]
    variants = {
        "scan": (jax.jit(scan_step, donate_argnums=0), stacked),
        "Python loop": (loop_step, listed),
    }
    return [
        Contender(NAME, variant, step, *jax.device_put((workload.params(), batch)))
        for variant, (step, batch) in variants.items()
    ]
