"""Slots: the arrays of the single program. Each holds a different value on each rank."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from autopar.compiler.jobs.execution import Execution
from autopar.ir.fingerprint import fingerprint
from autopar.ir.program import Program, Value
from autopar.layout.mesh import PIPELINE_AXIS, ProcessMesh, stage_meshes


@dataclasses.dataclass(frozen=True)
class Slot:
    """The `number`-th array of its type that a rank has for a purpose. Ranks alike count alike."""

    purpose: Hashable
    shape: tuple[int, ...]
    dtype: Any
    number: int

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize


class Place(NamedTuple):
    """Where a value is. A ring has a fixed `position`, or one in a `column` of the tick's row."""

    slot: Slot | None
    position: int | None = None
    column: int | None = None


class JobBranch(NamedTuple):
    """A job's program, with the places of its inputs and outputs.

    Attributes:
        stages: The stages that run it, if they are not the mesh's slices along `pp`.
    """

    program: Program
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]
    stages: tuple[ProcessMesh, ...] = ()


class Branches:
    """Numbers branches from 1, giving those that do the same one number. 0 is idle."""

    def __init__(self) -> None:
        self.found: list[JobBranch] = []
        self._alike: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._digest = functools.cache(fingerprint)

    def number(self, branch: JobBranch) -> int:
        alike = self._alike[len(branch.program.ops), branch.reads, branch.writes]
        for i in alike:
            known = self.found[i]
            stages = tuple(dict.fromkeys([*known.stages, *branch.stages]))
            if _are_apart(stages) and self._digest(branch.program) == self._digest(known.program):
                self.found[i] = known._replace(stages=stages)
                return i + 1
        alike.append(len(self.found))
        self.found.append(branch)
        return len(self.found)


def _are_apart(stages: Iterable[ProcessMesh]) -> bool:
    devices = [device for stage in stages for device in stage.process_ids]
    return len(set(devices)) == len(devices)


class Slots:
    """Gives the values of a step their places.

    Attributes:
        are_slices: Whether the stages are the mesh's slices along `pp`. Then those are the ranks.
            Otherwise each device is a rank, and a stage has several.
        axes: The axes along which the ranks lie.
        apart: The different stages in order, or none if two of them overlap.
    """

    def __init__(self, execution: Execution, mesh: ProcessMesh) -> None:
        self.attrs, slices = execution.program.attrs, stage_meshes(mesh)
        self.are_slices = set(execution.stages) == set(slices)
        self.axes = tuple(a for a in mesh.dim_names if a == PIPELINE_AXIS or not self.are_slices)
        single_devices = [(device,) for device in mesh.process_ids]
        self.ranks = [s.process_ids for s in slices] if self.are_slices else single_devices
        stages = slices if self.are_slices else tuple(dict.fromkeys(execution.stages))
        self.apart = stages if _are_apart(stages) else ()
        self.places: dict[Value, Place] = {}
        self._ranks_of = {
            stage: tuple(r for r, ids in enumerate(self.ranks) if ids[0] in stage.process_ids)
            for stage in execution.meshes
        }
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def ranks_of(self, held: Value | ProcessMesh) -> tuple[int, ...]:
        """The ranks of a stage, or those that hold a value."""
        return self._ranks_of[self.attrs[held].mesh if isinstance(held, Value) else held]

    def new(self, value: Value, purpose: Hashable, *owners: Hashable) -> Slot:
        """The next slot of the value's type that none of the `owners` has for this purpose."""
        key = purpose, self.attrs[value].local_shape(value.shape), value.dtype
        number = max(self._counts[key, owner] for owner in owners)
        for owner in owners:
            self._counts[key, owner] = number + 1
        return Slot(*key, number)

    def put(self, values: Iterable[Value], slot: Slot) -> None:
        self.places.update(dict.fromkeys(values, Place(slot)))

    def branch(self, program: Program, reads: list[Place], writes: list[Place]) -> JobBranch:
        stages = () if self.are_slices else (program.ops[0].dist.mesh,)
        return JobBranch(program, tuple(reads), tuple(writes), stages)
