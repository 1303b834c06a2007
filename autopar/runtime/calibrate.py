"""Describes the machine at hand, by its kind of device or by measuring it."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autopar.cost.time import link_among
from autopar.ir import compat
from autopar.layout.mesh import make_mesh
from autopar.layout.topology import is_distributed
from autopar.options.hardware import Hardware, slice_size, this_machine
from autopar.runtime.dispatch import wait_for_jobs
from autopar.runtime.shards import from_all_processes

_ROUNDS, _CHAIN, _QUEUED = 5, 32, 16
_LINKS = ("inside_bandwidth", "between_bandwidth", "host_bandwidth")


def calibrate() -> Hardware:
    """Measures this machine's devices and links for a few seconds, for `Auto(hardware=...)`.

    With several processes, all must call this together, and each gets the same result.
    """
    like = this_machine()
    # Simulated devices take turns on the cores, and a description has the rates of one core.
    turns = max(jax.device_count() / like.at_once, 1) if like.at_once else 1
    side, elements = (1024, 1 << 21) if like.at_once else (8192, 1 << 26)
    local, grid = np.array([jax.local_devices()]), devices_by_slice(like)
    wait_for_jobs()

    def seconds(fn: Any, devices: np.ndarray, shape: tuple[int, ...], dtype: Any) -> float:
        return _seconds(fn, devices, shape, dtype) / turns

    found = {
        field: 2 * side**3 / seconds(lambda x: x @ x, local, (side, side), dtype)
        for field, dtype in (("flops", jnp.bfloat16), ("float32_flops", np.float32))
    }
    found["memory_bandwidth"] = (
        8 * elements / seconds(lambda x: x + 1, local, (elements,), np.float32)
    )
    reached = like.link_efficiency or like.efficiency
    found |= {field: reached * getattr(like, field) for field in _LINKS}
    for link, count in ("inside", grid.shape[1]), ("between", grid.shape[0]):
        if count > 1:
            described = link_among(like, count, count if link == "inside" else 1)
            chain, whole = (functools.partial(fn, axis_name=link) for fn in (_chain, jax.lax.psum))
            latency = seconds(chain, grid, (1,), np.float32) / _CHAIN
            sent = 8 * elements * (count - 1) / count
            bandwidth = sent / seconds(whole, grid, (elements,), np.float32)
            found[f"{link}_latency"] = (
                getattr(like, f"{link}_latency") * latency / described.latency
            )
            found[f"{link}_bandwidth"] *= bandwidth / described.bandwidth
    rates = np.array(list(found.values()), np.float32)
    rates = from_all_processes(rates)[0] if is_distributed() else rates
    measured: dict[str, Any] = dict(zip(found, rates.tolist(), strict=True))
    measured |= dict.fromkeys(["efficiency", "memory_efficiency", "link_efficiency"], 1.0)
    attention = (like.attention_efficiency or like.efficiency) / like.efficiency
    return dataclasses.replace(
        like, name=f"{like.name}, measured", attention_efficiency=attention, **measured
    )


def matmul_rate(side: int = 1024) -> float:
    """The FLOP/s of a float32 matmul on one device. A simulated one gets all the cores."""
    device = np.array([jax.local_devices()[:1]])
    return 2 * side**3 / _seconds(lambda x: x @ x, device, (side, side), np.float32)


def devices_by_slice(hardware: Hardware) -> np.ndarray:
    """All the devices, with a row for each group that shares the fast links."""
    count = jax.device_count()
    size = count if count <= slice_size(hardware) else math.gcd(count, slice_size(hardware))
    mesh = make_mesh(dp=count // size, tp=size)
    return mesh.to_jax().devices


def _chain(x: jax.Array, axis_name: str) -> jax.Array:
    """Enough sums for the call's own time not to count."""
    return jax.lax.fori_loop(0, _CHAIN, lambda _, x: jax.lax.psum(jnp.sin(x), axis_name), x)


def _seconds(
    fn: Callable[[jax.Array], jax.Array], devices: np.ndarray, shape: tuple[int, ...], dtype: Any
) -> float:
    """The best time for `fn` on all the devices at once, each with its own array of this shape."""
    mesh = Mesh(devices, ("between", "inside"))
    spec = PartitionSpec(mesh.axis_names)
    whole = (devices.size * shape[0], *shape[1:])
    # Waiting for an accelerator takes as long as a call, so several are queued.
    calls = 1 if devices[0, 0].platform == "cpu" else _QUEUED

    def values() -> jax.Array:
        """A GPU draws less power for constant operands, and so runs faster than on real ones."""
        return jax.random.normal(jax.random.key(0), whole, dtype)

    with compat.no_ambient_mesh():
        x = jax.jit(values, out_shardings=NamedSharding(mesh, spec))()
        mapped = jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        # Each result takes the memory of the one before.
        run = jax.jit(lambda _, x: mapped(x), donate_argnums=0, keep_unused=True)
        result, times = jnp.copy(x), []
        for _ in range(1 + _ROUNDS):
            start = time.perf_counter()
            for _ in range(calls):
                result = run(result, x)
            result.block_until_ready()
            times.append((time.perf_counter() - start) / calls)
    return min(times[1:])
