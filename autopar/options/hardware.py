"""`Hardware`: what the planner knows of a kind of device and its links."""

import dataclasses
import functools
import math
import os
from numbers import Real

import jax

from autopar.errors import StrategyError, canonical_mode, require_count
from autopar.layout.mesh import is_distributed

_KINDS = {
    "a100": "a100",
    "h100": "h100",
    "h200": "h200",
    "tpu v5 lite": "tpu-v5e",
    "tpu v5e": "tpu-v5e",
    "tpu v5": "tpu-v5p",
    "tpu v6": "tpu-v6e",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device's rates, in FLOPs, bytes and seconds. A link's are those of one direction.

    Attributes:
        name: What a plan calls it.
        flops: Of matmuls in 16 bits.
        float32_flops: Of matmuls in float32, at JAX's default precision.
        memory_bytes: What a device holds.
        memory_bandwidth: What it reads or writes.
        devices_per_host: How many share the fast links.
        inside_bandwidth: What a device can send to the others of its host.
        inside_latency: The least that such a message takes.
        between_bandwidth: What it can send to other hosts.
        between_latency: The least that this takes.
        efficiency: The share of all these rates that real work reaches.
        overlap: The share of the weights' and gradients' traffic that can hide behind compute.
        op_seconds: The least that a kernel takes.
        job_seconds: What Python takes to dispatch a job.
        at_once: For simulated devices, how many can compute at once: the cores that they share.

    >>> Hardware.named("H100").memory_bytes
    80000000000.0
    """

    name: str = "own hardware"
    flops: float
    float32_flops: float
    memory_bytes: float
    memory_bandwidth: float
    devices_per_host: int = 8
    inside_bandwidth: float
    inside_latency: float = 5e-6
    between_bandwidth: float
    between_latency: float = 2e-5
    efficiency: float = 0.7
    overlap: float = 0.75
    op_seconds: float = 3e-6
    job_seconds: float = 4e-4
    at_once: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            what, value = f"Hardware.{field.name}", getattr(self, field.name)
            if field.name == "devices_per_host" or (field.name == "at_once" and value is not None):
                require_count(what, value, StrategyError)
            if field.type is not float:
                continue
            most = 1 if field.name in ("efficiency", "overlap") else math.inf
            may_be_zero = field.name.endswith(("latency", "overlap", "seconds"))
            if not (
                isinstance(value, Real) and 0 <= float(value) <= most and (value or may_be_zero)
            ):
                wanted = "a share of at most 1" if most == 1 else "a positive number"
                raise StrategyError(f"{what} must be {wanted}, but is {value!r}.")

    @staticmethod
    def named(name: str) -> "Hardware":
        """A description that comes with autopar. Change it with `dataclasses.replace`."""
        return KNOWN[canonical_mode("hardware", name, list(KNOWN))]


def is_cpu(hardware: Hardware) -> bool:
    """Whether it describes simulated devices, whose programs XLA:CPU compiles."""
    return hardware.at_once is not None


def _gpu(name: str, tflops: float, gb: float, memory: float, nvlink: float, nic: float) -> Hardware:
    """An SXM board of eight, with a network card for each. Rates are in GB/s."""
    return Hardware(
        name=name,
        flops=tflops * 1e12,
        float32_flops=tflops * 1e12 / 2,  # As TF32.
        memory_bytes=gb * 1e9,
        memory_bandwidth=memory * 1e9,
        inside_bandwidth=nvlink * 1e9,
        between_bandwidth=nic * 1e9,
    )


def _tpu(name: str, tflops: float, gb: float, memory: float, ring: float, chips: int) -> Hardware:
    """One slice, whose torus joins hosts as it joins chips. A mesh axis gets two of its links."""
    return Hardware(
        name=name,
        flops=tflops * 1e12,
        float32_flops=tflops * 1e12,  # Rounded to bfloat16.
        memory_bytes=gb * 1e9,
        memory_bandwidth=memory * 1e9,
        devices_per_host=chips,
        inside_bandwidth=ring * 1e9,
        between_bandwidth=ring * 1e9,
        between_latency=5e-6,
    )


# The makers' figures for dense matmuls, as docs/planner.md lists them.
KNOWN = {
    hardware.name: hardware
    for hardware in (
        _gpu("a100", 312, 80, 2039, 300, 25),
        _gpu("a100-40gb", 312, 40, 1555, 300, 25),
        _gpu("h100", 989, 80, 3350, 450, 50),
        _gpu("h200", 989, 141, 4800, 450, 50),
        _tpu("tpu-v5e", 197, 16, 819, 100, 8),
        _tpu("tpu-v5p", 459, 95, 2765, 200, 4),
        _tpu("tpu-v6e", 918, 32, 1638, 200, 8),
    )
}


@functools.cache
def this_machine() -> Hardware:
    """Nothing is measured, so that every process and every run gets the same description."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return _simulated()
    known = next((name for kind, name in _KINDS.items() if kind in device.device_kind.lower()), "")
    like = KNOWN[known or ("tpu-v5p" if device.platform == "tpu" else "a100")]
    return dataclasses.replace(
        like,
        name=known or f"{device.device_kind}, taken for a {like.name}",
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit", like.memory_bytes),
    )


def _simulated() -> Hardware:
    """The rates are one core's, as steps reached them on an AMD EPYC."""
    is_own = hasattr(os, "sched_getaffinity") and not is_distributed()
    memory = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**34
    )
    return Hardware(
        name="simulated devices",
        flops=8e10,
        float32_flops=8e10,
        memory_bytes=memory // jax.device_count(),
        memory_bandwidth=1e10,
        devices_per_host=jax.local_device_count(),
        inside_bandwidth=2e9,
        inside_latency=6e-5,
        between_bandwidth=1e9,
        between_latency=2e-4,
        efficiency=1.0,
        overlap=0.0,
        at_once=len(os.sched_getaffinity(0)) if is_own else os.cpu_count() or 1,
    )
