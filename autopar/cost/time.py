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
    """What a step should take.

    Attributes:
        time: Seconds by part: `compute`, `communication` that no compute hides, `idle` stages, and
            the `dispatch` of jobs that no device's work hides.
        memory: Bytes on the fullest device at its peak: `arguments`, `gradients` and what else
            lasts through a loop, `activations` of micro-batches, and a job's `temporaries`.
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
    rate = hardware.flops if op.inputs[0].dtype.itemsize < 4 else hardware.float32_flops
    return matmul_flops(op) / rate / hardware.efficiency


def memory_seconds(hardware: Hardware, nbytes: Any) -> Any:
    return nbytes / hardware.memory_bandwidth / hardware.efficiency


@dataclasses.dataclass(frozen=True)
class Link:
    """What one collective costs a device."""

    latency: float
    bandwidth: float

    def seconds(self, sent: Any, count: Any = 1) -> Any:
        return count * self.latency + sent / self.bandwidth


def link_among(hardware: Hardware, devices: int, on_a_host: int) -> Link:
    """A ring that crosses hosts can use the network cards of all its devices on each."""
    latency, bandwidth = hardware.inside_latency, hardware.inside_bandwidth
    if on_a_host < devices:
        latency = hardware.between_latency
        bandwidth = min(bandwidth, on_a_host * hardware.between_bandwidth)
    return Link(latency * math.log2(max(devices, 2)), bandwidth * hardware.efficiency)


@functools.lru_cache(maxsize=4096)
def link_along(hardware: Hardware, mesh: ProcessMesh, axes: tuple[str, ...]) -> Link:
    """That of the slowest group of devices along some axes."""
    dims = [mesh.dim_names.index(axis) for axis in axes]
    hosts = np.reshape(mesh.process_ids, mesh.shape) // hardware.devices_per_host
    groups = np.moveaxis(hosts, dims, range(-len(dims), 0)).reshape(-1, mesh.axis_size(*axes))
    most_hosts = 1 + np.count_nonzero(np.diff(np.sort(groups)), axis=1).max()
    return link_among(hardware, groups.shape[1], groups.shape[1] // int(most_hosts))


def exposed(hardware: Hardware, weight_traffic: Any, compute: Any) -> Any:
    """The time of a job's gathers and reductions of weights that its compute does not hide."""
    return weight_traffic - np.minimum(hardware.overlap * weight_traffic, compute)


def time_parts(
    hardware: Hardware, devices: int, ranks: int, compute: Any, traffic: Any, length: Any, jobs: Any
) -> dict[str, Any]:
    """The parts of a step's time.

    `compute` and `traffic` are the mean device's seconds, `length` those from start to end if each
    device is its own, and `jobs` how many all the ranks run.
    """
    idle, dispatch = np.maximum(length - compute - traffic, 0), jobs * hardware.job_seconds
    if hardware.at_once is None:
        dispatch = dispatch * np.clip(hardware.devices_per_host / devices, 1 / ranks, 1)
        # The last of the devices' work comes after the last dispatch.
        slowdown, dispatch = 1.0, np.maximum(dispatch - 0.9 * length, 0)
    else:  # XLA's threads put an idle device's core to nearly full use. Python needs one too.
        slowdown, dispatch = max(devices / hardware.at_once, 1), dispatch / hardware.at_once
        idle = idle / slowdown / 16
    compute, traffic = slowdown * compute, slowdown * traffic
    return {"compute": compute, "communication": traffic, "idle": idle, "dispatch": dispatch}
