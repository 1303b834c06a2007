"""`Hardware`: what the planner knows of a kind of device and its links."""

import dataclasses
import functools
import math
import os
import re
from numbers import Real
from typing import Any

import jax

from autopar.errors import StrategyError, canonical_mode, require_count, warn
from autopar.layout.topology import can_put_across_processes, is_distributed

_COUNTS = ("devices_per_host", "devices_per_slice", "matmul_tile", "at_once")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device's rates, in FLOPs, bytes and seconds. A link's are those of one direction.

    Attributes:
        name: What a plan calls it.
        flops: Of matmuls in 16 bits.
        float32_flops: Of matmuls in float32, at JAX's default precision.
        memory_bytes: What a device holds.
        memory_bandwidth: What it reads or writes.
        devices_per_host: How many one host has.
        devices_per_slice: How many share the fast links, if those join several hosts.
        inside_bandwidth: What a device can send over the fast links. On a torus, along one axis.
        inside_latency: The least that such a message takes.
        between_bandwidth: What it can send to the devices beyond them.
        between_latency: The least that this takes.
        hop_latency: What each step around a ring adds to a collective.
        torus: If the fast links join only neighbours, the length at which each axis closes.
        host_bandwidth: What it copies from or to its host's memory.
        matmul_tile: The multiple to which a matmul's width and depth are padded.
        efficiency: The share of `flops` that large matmuls keep up, and the default of the next.
        attention_efficiency: The same for a library's attention kernel, with heads of 128.
        memory_efficiency: The share of `memory_bandwidth` that kernels reach.
        link_efficiency: The share of a link's bandwidth that large messages reach.
        overlap: The share of the weights' and gradients' traffic that can hide behind compute.
        tensor_overlap: The same for the collectives along `tp` that have a matmul to run beside.
        transfers_block: Whether a transfer between hosts holds up both stages until it is done.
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
    devices_per_slice: int | None = None
    inside_bandwidth: float
    inside_latency: float = 5e-6
    between_bandwidth: float
    between_latency: float = 2e-5
    hop_latency: float = 0.0
    torus: tuple[int, ...] = ()
    host_bandwidth: float = 32e9
    matmul_tile: int = 1
    efficiency: float = 0.7
    attention_efficiency: float | None = None
    memory_efficiency: float | None = None
    link_efficiency: float | None = None
    overlap: float = 0.75
    tensor_overlap: float = 0.75
    transfers_block: bool = False
    op_seconds: float = 3e-6
    job_seconds: float = 4e-4
    at_once: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.torus, tuple | list):
            raise StrategyError(f"Hardware.torus must be a shape, but is {self.torus!r}.")
        object.__setattr__(self, "torus", tuple(self.torus))
        for length in self.torus:
            require_count("Each length in Hardware.torus", length, StrategyError)
        for field in dataclasses.fields(self):
            what, value = f"Hardware.{field.name}", getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.name in _COUNTS:
                require_count(what, value, StrategyError)
            elif field.type in (float, float | None):
                _require_rate(what, value)

    @staticmethod
    def named(name: str) -> "Hardware":
        """A description that comes with autopar. Change it with `dataclasses.replace`."""
        return KNOWN[canonical_mode("hardware", name, list(KNOWN))]


def _require_rate(what: str, value: Any) -> None:
    most = 1 if what.endswith(("efficiency", "overlap")) else math.inf
    may_be_zero = what.endswith(("latency", "overlap", "seconds"))
    if not (isinstance(value, Real) and 0 <= float(value) <= most and (value or may_be_zero)):
        wanted = "a share of at most 1" if most == 1 else "a positive number"
        raise StrategyError(f"{what} must be {wanted}, but is {value!r}.")


def is_cpu(hardware: Hardware) -> bool:
    """Whether it describes simulated devices, whose programs XLA:CPU compiles."""
    return hardware.at_once is not None


def slice_size(hardware: Hardware) -> int:
    """How many devices share the fast links."""
    return hardware.devices_per_slice or hardware.devices_per_host


# What each kind of device reaches. docs/planner.md says where these come from.
_GPU: dict[str, Any] = {
    "efficiency": 0.68,
    "attention_efficiency": 0.58,
    "memory_efficiency": 0.85,
    "link_efficiency": 0.8,
    "hop_latency": 2e-6,
    "matmul_tile": 64,
}
_BLACKWELL = _GPU | {"efficiency": 0.44, "attention_efficiency": 0.5}
_TPU = _GPU | {"efficiency": 0.88, "link_efficiency": 0.9, "hop_latency": 1e-6, "matmul_tile": 128}
_TPU_2D, _TPU_3D = _TPU | {"torus": (16, 16)}, _TPU | {"torus": (4, 4, 4), "devices_per_host": 4}
_WIDE_MXU = {"matmul_tile": 256, "devices_per_host": 8}

# The makers' figures: dense TFLOP/s, GB of memory, and then GB/s for the memory, the fast links,
# the network and the host's memory. A TPU v7 is one of a chip's two JAX devices.
_MAKERS: dict[str, tuple[tuple[float, ...], dict[str, Any]]] = {
    "a100": ((312, 80, 2039, 300, 25, 32), _GPU),
    "a100-40gb": ((312, 40, 1555, 300, 25, 32), _GPU),
    "h100": ((989, 80, 3350, 450, 50, 64), _GPU),
    "h100-pcie": ((756, 80, 2000, 64, 25, 64), _GPU),
    "h200": ((989, 141, 4800, 450, 50, 64), _GPU),
    "b200": ((2250, 180, 8000, 900, 50, 64), _BLACKWELL),
    "gb200": (
        (2500, 186, 8000, 900, 50, 225),
        _BLACKWELL | {"devices_per_host": 4, "devices_per_slice": 72},
    ),
    "mi300x": ((1307, 192, 5300, 448, 50, 64), _BLACKWELL),
    "tpu-v4": ((275, 32, 1200, 90, 6.25, 16), _TPU_3D | {"devices_per_slice": 4096}),
    "tpu-v5e": ((197, 16, 819, 100, 3.125, 16), _TPU_2D | {"devices_per_slice": 256}),
    "tpu-v5p": ((459, 95, 2765, 200, 6.25, 16), _TPU_3D | {"devices_per_slice": 6144}),
    "tpu-v6e": ((918, 32, 1638, 200, 12.5, 32), _TPU_2D | _WIDE_MXU | {"devices_per_slice": 256}),
    "tpu-v7": ((1153, 96, 3690, 200, 6.25, 16), _TPU_3D | _WIDE_MXU | {"devices_per_slice": 18432}),
}


def _described(name: str, figures: tuple[float, ...], reached: dict[str, Any]) -> Hardware:
    flops, (memory, bandwidth, inside, between, host) = figures[0] * 1e12, figures[1:]
    return Hardware(
        name=name,
        flops=flops,
        # A TPU rounds float32 to bfloat16, and a GPU to TF32.
        float32_flops=flops if "torus" in reached else flops / 2,
        memory_bytes=memory * 1e9,
        memory_bandwidth=bandwidth * 1e9,
        inside_bandwidth=inside * 1e9,
        between_bandwidth=between * 1e9,
        host_bandwidth=host * 1e9,
        **reached,
    )


KNOWN = {name: _described(name, *rest) for name, rest in _MAKERS.items()}

# Patterns for the whole of JAX's `device_kind`.
_KINDS = {
    "a100": r"NVIDIA A100-SXM4-80GB",
    "a100-40gb": r"NVIDIA A100-SXM4-40GB",
    "h100": r"NVIDIA H100( 80GB HBM3)?",
    "h100-pcie": r"NVIDIA H100 PCIe",
    "h200": r"NVIDIA H200",
    "b200": r"NVIDIA B200",
    "gb200": r"NVIDIA GB200",
    "mi300x": r"AMD Instinct MI300X.*",
    "tpu-v4": r"TPU v4",
    "tpu-v5e": r"TPU v5( lite|e)",
    "tpu-v5p": r"TPU v5p?",
    "tpu-v6e": r"TPU v6( lite|e)",
    "tpu-v7": r"TPU7x?",
}
# What a device of another kind is taken for: the first of these that occurs in its name.
_RELATIVES = {
    "tpu-v5p": r"TPU",
    "mi300x": r"AMD",
    "gb200": r"GB\d00",
    "b200": r"\bB\d00",
    "h100-pcie": r"\bH\d+ (NVL|PCIe)",
    "h100": r"\bG?H\d00",
    "a100": r"",
}


@functools.cache
def this_machine() -> Hardware:
    """Nothing is measured, so that every process and every run gets the same description."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return _simulated()
    like = _by_kind(device.device_kind)
    if like.torus:
        slices = {getattr(other, "slice_index", 0) for other in jax.devices()}
        like = dataclasses.replace(like, devices_per_slice=jax.device_count() // len(slices))
    return dataclasses.replace(
        like,
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit", like.memory_bytes),
        transfers_block=_transfers_block(),
    )


def _by_kind(kind: str) -> Hardware:
    for name, pattern in _KINDS.items():
        if re.fullmatch(pattern, kind, re.IGNORECASE):
            return KNOWN[name]
    name = next(name for name, pattern in _RELATIVES.items() if re.search(pattern, kind))
    warn(
        f"autopar has no figures for the device {kind!r}, and plans with those of {name}. Results "
        "stay exact, but the plan may be slow. To plan with measured rates, give "
        "Strategy(auto=ap.Auto(hardware=ap.calibrate()))."
    )
    return dataclasses.replace(KNOWN[name], name=f"{kind}, taken for a {name}")


def as_started(hardware: Hardware) -> Hardware:
    """Whether transfers block depends on the processes that run, whatever a description says."""
    return dataclasses.replace(hardware, transfers_block=True) if _transfers_block() else hardware


def _transfers_block() -> bool:
    return is_distributed() and not can_put_across_processes()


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
        host_bandwidth=1e10,
        overlap=0.0,
        tensor_overlap=0.0,
        transfers_block=_transfers_block(),
        at_once=len(os.sched_getaffinity(0)) if is_own else os.cpu_count() or 1,
    )
