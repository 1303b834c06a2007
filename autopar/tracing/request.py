"""`Request`: what the user gave `parallelize`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autopar.ir.program import Program
from autopar.layout.constraint import Layout
from autopar.layout.mesh import ProcessMesh, with_users_roles
from autopar.options.choice import Choice, sections_of
from autopar.options.strategy import SINGLE_PROGRAM, Strategy
from autopar.tracing.jit_options import JitOptions


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user gave `parallelize`.

    Attributes:
        is_open: The user gave no mesh, so `mesh` is a stand-in until the planner chooses one.
        takes_any_size: A batch that does not divide is no error. It runs as fewer micro-batches,
            or as one that the replicas share unevenly.
        roles: The roles of the user's axes. `mesh` has them, unless it is a stand-in.
        results: Where results lie: `ON_MESH` or `ON_STAGES`. `None` is the second, unless the
            planner chooses stages that nobody asked for.
    """

    fn: Callable[..., Any]
    mesh: ProcessMesh
    strategy: Strategy
    shardings: Mapping[str, Layout]
    passes: Sequence[Callable[[Program], Program]]
    is_open: bool = False
    takes_any_size: bool = False
    roles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    results: str | None = None
    jit: JitOptions = dataclasses.field(default_factory=JitOptions)

    def with_choice(self, choice: Choice) -> "Request":
        """This request with the choice's mesh, strategy and shardings, so that no search runs."""
        sections = sections_of(choice.strategy)
        auto = dataclasses.replace(self.strategy.auto, fill_in=False)
        strategy = dataclasses.replace(self.strategy, auto=auto, **sections)
        results = self.results or choice.results
        return dataclasses.replace(
            self,
            mesh=choice.mesh,
            strategy=strategy,
            shardings=choice.shardings,
            results=results,
            is_open=False,
        )

    def on_own_mesh(self, mesh: ProcessMesh) -> "Request":
        """For a request with no mesh: the script's own, on which the planner finds the rest."""
        auto = dataclasses.replace(self.strategy.auto, fill_in=True)
        strategy = dataclasses.replace(self.strategy, auto=auto)
        mesh = with_users_roles(mesh, self.roles)
        return dataclasses.replace(self, mesh=mesh, strategy=strategy, is_open=False)

    @property
    def is_single_program(self) -> bool:
        return self.strategy.pipeline.executor == SINGLE_PROGRAM

    def as_single_program(self) -> "Request":
        pipeline = dataclasses.replace(self.strategy.pipeline, executor=SINGLE_PROGRAM)
        strategy = dataclasses.replace(self.strategy, pipeline=pipeline)
        return dataclasses.replace(self, strategy=strategy)
