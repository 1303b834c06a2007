"""Chooses the layout of every tensor, one mesh axis after another."""

import dataclasses
from collections.abc import Sequence

from autopar.ir.program import Program, Value
from autopar.layout.dist_attr import TensorDistAttr, attr_of, entry_of
from autopar.layout.mesh import BATCH_AXES, ProcessMesh
from autopar.layout.placements import Split
from autopar.spmd.graph import Graph, Node, Use, used_value
from autopar.spmd.partial import AxisLayout, settle
from autopar.spmd.propagate import Axis, Choices, propagate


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
    pin: TensorDistAttr | None = None
    holds_examples: bool = False


class Layouts:
    """The layout in which each value of a program is made, and in which each user wants it."""

    def __init__(self, program: Program, ports: Sequence[Port], meshes: Sequence[ProcessMesh]):
        self.graph = Graph(program, meshes)
        self.meshes = meshes
        nodes = {self._link(port): port for port in ports}
        taken: dict[Axis, Choices] = {}
        for axis in _axes(meshes):
            batch, pinned = dict[Node, Split | None](), dict[Node, Split | None]()
            for node, port in nodes.items():
                if port.pin and axis.name:
                    entry = entry_of(port.pin, axis.name)
                    seeds = batch if port.holds_examples and axis.name in BATCH_AXES else pinned
                    seeds[node] = entry if isinstance(entry, Split) else None
            taken[axis] = propagate(self.graph, axis, batch=batch, pinned=pinned, taken=taken)
        self._axes: dict[Axis, AxisLayout] = {a: settle(self.graph, c) for a, c in taken.items()}
        self._of_mesh = {mesh: self._axes_of(mesh) for mesh in meshes}

    def made(self, value: Value, mesh: ProcessMesh) -> TensorDistAttr:
        entries = tuple([axis and axis.made.get(value) for axis in self._of_mesh[mesh]])
        return attr_of(mesh, value.ndim, entries)

    def wanted(self, use: Use, mesh: ProcessMesh) -> TensorDistAttr:
        entries = tuple([axis and axis.wanted.get(use) for axis in self._of_mesh[mesh]])
        return attr_of(mesh, used_value(use).ndim, entries)

    def _link(self, port: Port) -> Node:
        program = self.graph.program
        uses: list[Use] = [(program, i) for i in port.outputs]
        # A link needs a result to split, and a new array has no input to serve as one.
        made = [program.inputs[i] for i in port.inputs] or [used_value(uses[0]).like()]
        stages = {*port.inputs.values(), *port.outputs.values()}
        return self.graph.link(uses, made, tuple(self.meshes[stage] for stage in stages))

    def _axes_of(self, mesh: ProcessMesh) -> list[AxisLayout | None]:
        return [
            self._axes.get(Axis(*axis)) for axis in zip(mesh.dim_names, mesh.shape, strict=True)
        ]


def _axes(meshes: Sequence[ProcessMesh]) -> list[Axis]:
    """The axes that can split something. Those of the batch go first, and so win conflicts."""
    axes = {
        Axis(name, size): None
        for mesh in meshes
        for name, size in zip(mesh.dim_names, mesh.shape, strict=True)
        if size > 1
    }
    return sorted(axes, key=lambda axis: axis.name not in BATCH_AXES)
