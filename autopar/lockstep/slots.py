"""Slots: the arrays of the single program. Each holds a different value on each rank."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from autopar.errors import StrategyError
from autopar.ir.fingerprint import fingerprint
from autopar.ir.program import Program, Value
from autopar.layout.mesh import ProcessMesh, stage_meshes
from autopar.pipeline.execution import Execution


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

    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class Place(NamedTuple):
    """Where a value is. A ring has a fixed `position`, or one in a `column` of the tick's row."""

    slot: Slot | None
    position: int | None = None
    column: int | None = None


class Branch(NamedTuple):
    """A job's program, with the places of its inputs and outputs."""

    program: Program
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]


class Branches:
    """Numbers branches from 1, giving those that do the same one number. 0 is idle."""

    def __init__(self) -> None:
        self.found: list[Branch] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, branch: Branch) -> int:
        key = fingerprint(branch.program), branch.reads, branch.writes
        if key not in self._numbers:
            self.found.append(branch)
            self._numbers[key] = len(self.found)
        return self._numbers[key]


class Slots:
    """Gives the values of a step their places."""

    def __init__(self, execution: Execution, mesh: ProcessMesh) -> None:
        self.attrs, self.ranks = execution.program.attrs, stage_meshes(mesh)
        self.places: dict[Value, Place] = {}
        self._counts: collections.Counter[Hashable] = collections.Counter()
        if set(execution.stages) != set(self.ranks):
            raise StrategyError(
                f"The single program needs the stages to be the slices of {mesh} along pp, but the "
                f'model places them on {list(execution.stages)}. Use executor="jobs".'
            )

    def rank(self, value: Value) -> int | None:
        """The position along `pp` that holds a value, or `None` for the whole mesh."""
        mesh = self.attrs[value].mesh
        return self.ranks.index(mesh) if mesh in self.ranks else None

    def new(self, value: Value, purpose: Hashable, owner: Hashable) -> Slot:
        """The next slot of the value's type that `owner` has for this purpose."""
        key = purpose, self.attrs[value].local_shape(value.shape), value.dtype
        self._counts[key, owner] += 1
        return Slot(*key, self._counts[key, owner] - 1)

    def put(self, values: Iterable[Value], slot: Slot) -> None:
        self.places.update(dict.fromkeys(values, Place(slot)))
