"""Turns FLOPs and bytes into seconds on some hardware."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from autopar.cost.ops import matmul_flops
from autopar.ir.program import Op
from autopar.layout.mesh import ProcessMesh
from autopar.options.hardware import Hardware


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The predicted time and memory of a step.

    Attributes:
        time: Seconds by part: `compute`, `communication` that compute does not hide, `idle` time of
            pipeline stages, and the `dispatch` of jobs that the devices' work does not hide.
        memory: Bytes on the fullest device at its peak: `arguments`, `gradients` (with anything
            else that lives through a micro-batch loop), the `activations` of micro-batches, and a
            job's `temporaries`.
    """

    time: Mapping[str, float]
    memory: Mapping[str, int]

    @property
    def seconds(self) -> float:
        """The time of a step."""
        return sum(self.time.values())

    @property
    def peak_bytes(self) -> int:
        """The peak memory of the fullest device."""
        return sum(self.memory.values())


def matmul_seconds(hardware: Hardware, op: Op) -> float:
    """The time of an op's FLOPs, at the 16-bit or the float32 rate, by its first operand."""
    rate = hardware.flops if op.inputs[0].dtype.itemsize < 4 else hardware.float32_flops
    return matmul_flops(op) / rate / hardware.efficiency


def memory_seconds(hardware: Hardware, nbytes: Any) -> Any:
    return nbytes / hardware.memory_bandwidth / hardware.efficiency


@dataclasses.dataclass(frozen=True)
class Link:
    """The latency and bandwidth that a device sees in a collective."""

    latency: float
    bandwidth: float

    def seconds(self, sent: Any, count: Any = 1) -> Any:
        """The time to send `sent` bytes in total, in `count` collectives."""
        return count * self.latency + sent / self.bandwidth


def link_among(hardware: Hardware, devices: int, on_a_host: int) -> Link:
    """The link for a collective among `devices` devices, with `on_a_host` of them on each host.

    A ring that crosses hosts can use the network cards of all of its devices on a host.
    """
    latency, bandwidth = hardware.inside_latency, hardware.inside_bandwidth
    if on_a_host < devices:
        latency = hardware.between_latency
        bandwidth = min(bandwidth, on_a_host * hardware.between_bandwidth)
    return Link(latency * math.log2(max(devices, 2)), bandwidth * hardware.efficiency)


@functools.lru_cache(maxsize=4096)
def link_along(hardware: Hardware, mesh: ProcessMesh, axes: tuple[str, ...]) -> Link:
    """The link for a collective along mesh `axes`, from the group that spans the most hosts."""
    dims = [mesh.dim_names.index(axis) for axis in axes]
    hosts = np.reshape(mesh.process_ids, mesh.shape) // hardware.devices_per_host
    groups = np.moveaxis(hosts, dims, range(-len(dims), 0)).reshape(-1, mesh.axis_size(*axes))
    most_hosts = 1 + np.count_nonzero(np.diff(np.sort(groups)), axis=1).max()
    return link_among(hardware, groups.shape[1], groups.shape[1] // int(most_hosts))


def exposed(hardware: Hardware, weight_traffic: Any, compute: Any) -> Any:
    """The part of a job's `weight_traffic` seconds that does not overlap with its compute."""
    return weight_traffic - np.minimum(hardware.overlap * weight_traffic, compute)


def exchange_seconds(hardware: Hardware, link: Link, nbytes: Any, parts: Any) -> Any:
    """The time to give results another sharding, with `nbytes` for a device and `parts` in all.

    The bytes are cut, sent and joined, and Python handles each part in a quarter of a job's time.
    """
    return (
        link.seconds(nbytes)
        + memory_seconds(hardware, 4 * nbytes)
        + parts * hardware.job_seconds / 4
    )


def time_parts(
    hardware: Hardware, devices: int, ranks: int, compute: Any, traffic: Any, length: Any, jobs: Any
) -> dict[str, Any]:
    """Splits a step's time into the parts of `Estimate.time`.

    `compute` and `traffic` are seconds, averaged over the devices. `length` is the time from start
    to end, assuming that devices share no cores. `jobs` counts the jobs of all pipeline ranks.
    """
    idle, dispatch = np.maximum(length - compute - traffic, 0), jobs * hardware.job_seconds
    if hardware.at_once is None:
        dispatch = dispatch * np.clip(hardware.devices_per_host / devices, 1 / ranks, 1)
        # Dispatch overlaps with the devices' work, except the last tenth, which follows it.
        slowdown, dispatch = 1.0, np.maximum(dispatch - 0.9 * length, 0)
    else:
        # Simulated devices share cores, so XLA's threads put an idle device's core to nearly full
        # use. Python's dispatch needs a core too.
        slowdown, dispatch = max(devices / hardware.at_once, 1), dispatch / hardware.at_once
        idle = idle / slowdown / 16
    compute, traffic = slowdown * compute, slowdown * traffic
    return {"compute": compute, "communication": traffic, "idle": idle, "dispatch": dispatch}
