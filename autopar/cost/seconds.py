"""The time that an op, a program or a job takes on given hardware.

Schedules, the planner and `plan.estimate` all use `op_seconds`, so that they agree.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.cost.fusion import moved_bytes
from autopar.cost.ops import inner_work, local_bytes, matmul_flops, trip_count
from autopar.cost.time import (
    exposed,
    host_seconds,
    link_along,
    link_among,
    matmul_seconds,
    memory_seconds,
    roofline,
)
from autopar.ir import primitives
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program
from autopar.ir.site import JobKind
from autopar.layout.mesh import BATCH_AXES, SEQUENCE_AXIS, TENSOR_AXIS, role_axes
from autopar.options.hardware import Hardware, slice_size
from autopar.resharding.functions import changed_axes
from autopar.resharding.search import Move


class Seconds(NamedTuple):
    """The parts of an op's time on one device.

    Attributes:
        launch: Launching its kernel.
        matmul: A matmul or a custom call, with its memory traffic.
        memory: The memory traffic of any other kernel.
        traffic: Collectives and transfers that the device must wait for.
        weight_traffic: Collectives of weights and gradients, which can overlap with any compute.
        tensor_traffic: Collectives along `tp` that have a matmul to run beside.
        fetch: Copies from the host's memory.
        offload: Copies to it.
    """

    launch: float = 0.0
    matmul: float = 0.0
    memory: float = 0.0
    traffic: float = 0.0
    weight_traffic: float = 0.0
    tensor_traffic: float = 0.0
    fetch: float = 0.0
    offload: float = 0.0

    @property
    def compute(self) -> float:
        return self.launch + self.matmul + self.memory

    def waiting(self, hardware: Hardware) -> float:
        """For a whole job, the communication that its compute does not hide."""
        return (
            self.traffic
            + exposed(hardware.overlap, self.weight_traffic, self.compute)
            + exposed(hardware.tensor_overlap, self.tensor_traffic, self.matmul / 2)
            + exposed(bool(hardware.overlap), max(self.fetch, self.offload), self.compute)
        )


_FREE = Seconds()


def op_seconds(op: Op, hardware: Hardware, moved: Mapping[Op, int]) -> Seconds:
    """The time of one op, given its program's `moved_bytes`. An op that is fused costs nothing."""
    if op.regions:
        trips = (program_seconds(region, hardware) for region in op.regions)
        return Seconds(*(trip_count(op) * part for part in max(trips, key=sum)))
    if op.name in primitives.RESHARDS:
        return _traffic(op, hardware)
    if op.name == primitives.FETCH:
        # Nothing hides the optimizer's copies, and XLA mostly runs them one after another.
        seconds = host_seconds(hardware, _result_bytes(op))
        return Seconds(traffic=seconds) if op.role is Role.OTHER else Seconds(fetch=seconds)
    if op.name == primitives.OFFLOAD:
        attr = op.dist.operands[0] if op.dist_attr else None
        seconds = host_seconds(hardware, local_bytes(op.inputs[0], attr))
        return Seconds(traffic=seconds) if op.role is Role.OTHER else Seconds(offload=seconds)
    if op not in moved:
        return _FREE
    own = inner_work(op)
    memory = memory_seconds(hardware, moved[op] + own.moved)
    if op.name not in primitives.MATMULS:
        return Seconds(hardware.op_seconds, memory=memory)
    if op.name != primitives.CUSTOM_CALL:
        return Seconds(
            hardware.op_seconds, roofline(hardware, matmul_seconds(hardware, op), memory)
        )
    traffic = sum(
        link_along(hardware, op.dist.mesh, op.params["box"].axes, kind == "all_to_all").seconds(
            sent
        )
        for kind, sent in own.sends
    )
    return Seconds(hardware.op_seconds, matmul_seconds(hardware, op) + memory, traffic=traffic)


def work(op: Op) -> float:
    """A matmul's FLOPs, or the bytes that another op moves or sends if only views are fused.

    Cuts and remat use it and not the time, so that the rates of the hardware move no cut, and a
    saved `Choice` need not hold its cuts.
    """
    if op.regions:
        return trip_count(op) * max(sum(map(work, region.ops)) for region in op.regions)
    if op.name in primitives.RESHARDS:
        return _sent_bytes(op)
    return 0 if op.name in primitives.VIEWS else matmul_flops(op) or 2 * _result_bytes(op)


def _result_bytes(op: Op) -> int:
    attrs = op.dist_attr.results if op.dist_attr else itertools.repeat(None)
    return sum(map(local_bytes, op.outputs, attrs))


def _sent_bytes(op: Op) -> float:
    return Move.of(op).sent(op.inputs[0].shape) * op.inputs[0].dtype.itemsize


def program_seconds(program: Program, hardware: Hardware) -> Seconds:
    """The total time of a program's ops."""
    moved = moved_bytes(program)
    parts = (op_seconds(op, hardware, moved) for op in program.ops)
    return Seconds(*map(sum, zip(_FREE, *(x for x in parts if x is not _FREE), strict=True)))


def job_seconds(program: Program, ops: Sequence[Op], hardware: Hardware) -> np.ndarray:
    """Returns a job's `[compute, communication]` seconds.

    Communication is what compute does not hide, and includes the transfers among `ops`.
    """
    own = program_seconds(program, hardware)
    sends = sum(_traffic(op, hardware).traffic for op in ops if op.name == primitives.TRANSFER)
    return np.array([own.compute, own.waiting(hardware) + sends])


def _traffic(op: Op, hardware: Hardware) -> Seconds:
    """The time of a reshard or transfer, as the part of `Seconds` that says what can hide it."""
    move, (value,) = Move.of(op), op.inputs
    if not (sent := _sent_bytes(op)):
        return _FREE
    if op.name == primitives.TRANSFER:
        slices = {a.mesh.process_ids[0] // slice_size(hardware) for a in (move.src, move.dst)}
        return Seconds(traffic=link_among(hardware, 2, 2 // len(slices)).seconds(sent))
    axes, mesh, kind = changed_axes(move.src, move.dst), move.src.mesh, move.func.kind
    link = link_along(hardware, mesh, axes, kind == "all_to_all")
    # Along `cp`, only weights and their gradients have fewer dimensions than keys and values.
    roles = (*BATCH_AXES, *[SEQUENCE_AXIS] * (kind != "all_to_all" and value.ndim < 4))
    if {*axes} <= {*role_axes(mesh, *roles)}:
        # XLA combines the gradients' all-reduces, so they pay no latency each.
        return Seconds(weight_traffic=link.seconds(sent, kind != "all_reduce"))
    # In the backward pass, the weights' gradients do not wait for the activations'.
    is_backward = op.role is Role.BACKWARD and not op.origin.is_recomputed
    is_backward |= op.role is Role.FORWARD and op.site.kind > JobKind.FUSED  # Gathered again.
    if op.params.get("has_company", is_backward) and {*axes} <= {*role_axes(mesh, TENSOR_AXIS)}:
        return Seconds(tensor_traffic=link.seconds(sent))
    return Seconds(traffic=link.seconds(sent))
