"""`Stages`: the meshes of a staged program, and where the user's arrays enter and leave it."""

import dataclasses
import functools

from autopar.layout.constraint import Constraint
from autopar.layout.mesh import ProcessMesh


@dataclasses.dataclass(frozen=True)
class Port:
    """One of the user's arrays, and the program's inputs and outputs for it, all in one layout.

    Attributes:
        inputs: Maps an input's position to its stage. A tied weight has an input on several stages.
        outputs: The same for the outputs that replace the array, or that form a new one.
        constraint: The layout that the user asked for, if any.
        holds_examples: Whether the array is part of the batch.
    """

    inputs: dict[int, int]
    outputs: dict[int, int]
    constraint: Constraint | None = None
    holds_examples: bool = False


@dataclasses.dataclass(frozen=True)
class Stages:
    """The stages' meshes, and where the user's arrays are among a program's inputs and outputs."""

    own: tuple[ProcessMesh, ...] = ()
    """The mesh of each stage."""
    whole: ProcessMesh | None = None
    """The whole mesh, if layers are stacked across stages. Its ops count as one extra stage."""
    placement: tuple[int, ...] = ()
    """The stage of each segment."""
    arguments: tuple[Port, ...] = ()
    results: tuple[Port, ...] = ()
    """A result that replaces an argument shares its port. An unused argument's port is empty."""

    @functools.cached_property
    def meshes(self) -> tuple[ProcessMesh, ...]:
        """The mesh for each `Site.stage`."""
        return (*self.own, self.whole) if self.whole else self.own

    @property
    def ports(self) -> tuple[Port, ...]:
        """Each port once: those of the used arguments, then those of the new results."""
        used = [port for port in self.arguments if port.inputs]
        return (*used, *(port for port in self.results if not port.inputs))
