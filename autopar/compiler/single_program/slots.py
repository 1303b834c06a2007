"""Slots, the arrays of the single program, and branches, the jobs that read and write them.

A slot has one type on all devices, but holds a different value on each rank. Each rank numbers its
slots in the same way, so identical stages get identical slots and can share one branch, which is
traced and compiled once.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from autopar.compiler.jobs.execution import Execution
from autopar.ir.fingerprint import fingerprint
from autopar.ir.program import Program, Value
from autopar.layout.mesh import ProcessMesh, stage_axis, stage_meshes


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array of the single program: a rank's `number`-th with this purpose, shape and dtype.

    `purpose` is any key that keeps unrelated arrays apart. `shape` is that of one device's shard.
    """

    purpose: Hashable
    shape: tuple[int, ...]
    dtype: Any
    number: int

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize


class Place(NamedTuple):
    """Where a value is stored: a slot, and for a ring also an index into it.

    The index is either a fixed `position`, or is read from a `column` of the tick table. With no
    slot, the table's entry is itself the value: the number of the micro-batch.
    """

    slot: Slot | None
    position: int | None = None
    column: int | None = None


class JobBranch(NamedTuple):
    """One case of a switch: a job's program, with the places of its inputs and outputs.

    Attributes:
        stages: The stages that run it. Empty if stages are the mesh's slices along `pp`.
    """

    program: Program
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]
    stages: tuple[ProcessMesh, ...] = ()


class Branches:
    """The distinct branches of one switch, in `found`. They count from 1, since 0 means idle."""

    def __init__(self) -> None:
        self.found: list[JobBranch] = []
        self._similar: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._digest = functools.cache(fingerprint)

    def number(self, branch: JobBranch) -> int:
        """The number of an equal branch that is already known, or else a new number for this one.

        Branches are equal if their places and their programs' fingerprints are. Stages that overlap
        cannot share a branch, since a device can be in only one group of a collective.
        """
        candidates = self._similar[len(branch.program.ops), branch.reads, branch.writes]
        for i in candidates:
            known = self.found[i]
            stages = tuple(dict.fromkeys([*known.stages, *branch.stages]))
            if _disjoint(stages) and self._digest(branch.program) == self._digest(known.program):
                self.found[i] = known._replace(stages=stages)
                return i + 1
        candidates.append(len(self.found))
        self.found.append(branch)
        return len(self.found)


def _disjoint(stages: Iterable[ProcessMesh]) -> bool:
    """Whether no device is in two of the stages."""
    devices = [device for stage in stages for device in stage.process_ids]
    return len(set(devices)) == len(devices)


class Slots:
    """Allocates slots, and records the place of each value of a step.

    Attributes:
        are_slices: Whether the stages are the mesh's slices along `pp`. If so, each stage is one
            rank. Otherwise each device is a rank, and a stage has several.
        axes: The mesh axes whose index is a device's rank.
        ranks: The device ids of each rank.
        disjoint_stages: The distinct stages in order, or empty if any two share a device.
        places: The place of each value that has been given one.
    """

    def __init__(self, execution: Execution, mesh: ProcessMesh) -> None:
        self.attrs, slices = execution.program.attrs, stage_meshes(mesh)
        self.are_slices = set(execution.stages) == set(slices)
        self.axes = tuple(a for a in mesh.dim_names if a == stage_axis(mesh) or not self.are_slices)
        single_devices = [(device,) for device in mesh.process_ids]
        self.ranks = [s.process_ids for s in slices] if self.are_slices else single_devices
        stages = slices if self.are_slices else tuple(dict.fromkeys(execution.stages))
        self.disjoint_stages = stages if _disjoint(stages) else ()
        self.places: dict[Value, Place] = {}
        self._ranks_of = {
            stage: tuple(r for r, ids in enumerate(self.ranks) if ids[0] in stage.process_ids)
            for stage in execution.meshes
        }
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def ranks_of(self, held: Value | ProcessMesh) -> tuple[int, ...]:
        """The ranks that make up a stage's mesh, or that hold a value."""
        return self._ranks_of[self.attrs[held].mesh if isinstance(held, Value) else held]

    def new(self, value: Value, purpose: Hashable, *owners: Hashable) -> Slot:
        """A slot for a shard of `value` that none of `owners` uses yet for this purpose.

        An owner is usually a rank, but may be a job, an op or None. Each counts its slots
        separately, so different owners get the same slots: the first float32[8] of rank 0 shares a
        slot with the first of rank 1.
        """
        key = purpose, self.attrs[value].local_shape(value.shape), value.dtype
        number = max(self._counts[key, owner] for owner in owners)
        for owner in owners:
            self._counts[key, owner] = number + 1
        return Slot(*key, number)

    def put(self, values: Iterable[Value], slot: Slot) -> None:
        """Records that each of `values` is stored in `slot`."""
        self.places.update(dict.fromkeys(values, Place(slot)))

    def branch(self, program: Program, reads: list[Place], writes: list[Place]) -> JobBranch:
        """A branch for a job's program, which names its stage unless stages are slices."""
        stages = () if self.are_slices else (program.ops[0].dist.mesh,)
        return JobBranch(program, tuple(reads), tuple(writes), stages)
