"""`Stages`: the meshes of a staged program, and where the user's arrays enter and leave it."""

import dataclasses
import functools

from autopar.layout.constraint import Constraint
from autopar.layout.mesh import ProcessMesh


@dataclasses.dataclass(frozen=True)
class Port:
    """One of the user's arrays: inputs and outputs of a program that all have one layout.

    Attributes:
        inputs: The stage of each input, by its position. A tied weight has several.
        outputs: The same for the outputs that replace it, or that are a new array.
        pin: The layout that the user asked for, if any.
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
    """The whole mesh, if it holds stacks of layers. Its ops run on one more stage."""
    placement: tuple[int, ...] = ()
    """The stage of each segment."""
    arguments: tuple[Port, ...] = ()
    results: tuple[Port, ...] = ()
    """A result that replaces an argument has its port. An unused argument's port is empty."""

    @functools.cached_property
    def meshes(self) -> tuple[ProcessMesh, ...]:
        """The mesh for each `Site.stage`."""
        return (*self.own, self.whole) if self.whole else self.own

    @property
    def ports(self) -> tuple[Port, ...]:
        used = [port for port in self.arguments if port.inputs]
        return (*used, *(port for port in self.results if not port.inputs))
