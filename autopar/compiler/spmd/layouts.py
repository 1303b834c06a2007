"""Chooses the layout of every tensor, one mesh axis after another."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from autopar.compiler.spmd.fsdp import shard_state, split_in_turn
from autopar.compiler.spmd.fused_qkv import take_strides
from autopar.compiler.spmd.graph import Graph, Node, Use, used_value
from autopar.compiler.spmd.partial_sums import AxisLayout, settle
from autopar.compiler.spmd.propagate import Axis, Choices, Propagation
from autopar.ir.dataflow import dependents
from autopar.ir.primitives import ANNOTATE, RESTACK
from autopar.ir.program import Program, Value
from autopar.layout.attrs import attr_of, entry_of
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import (
    BATCH_AXES,
    EXPERT_AXIS,
    FSDP_AXIS,
    PIPELINE_AXIS,
    SEQUENCE_AXIS,
    ProcessMesh,
)
from autopar.layout.pin import Pin
from autopar.layout.placements import Entry, Partial, Split

_DATA_AXES = (*BATCH_AXES, EXPERT_AXIS, SEQUENCE_AXIS)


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
    pin: Pin | None = None
    holds_examples: bool = False


class Layouts:
    """The layout in which each value of a program is made, and in which each user wants it."""

    def __init__(
        self,
        program: Program,
        ports: Sequence[Port],
        meshes: Sequence[ProcessMesh],
        fsdp_stage: int,
    ) -> None:
        self.graph, self.meshes = Graph(program, meshes), meshes
        links = {self._link(port): port for port in ports}
        batch = [v for node, port in links.items() if port.holds_examples for v in node.results]
        state = [node for node, port in links.items() if port.inputs and not port.holds_examples]
        self.flowing = dependents(program, batch)
        raw_data = self.flowing - dependents(program, [v for n in state for v in n.results])
        pins = {node: port.pin for node, port in links.items() if port.pin}
        pins |= {n: op.params["pin"] for op, n in self.graph.node_of.items() if op.name == ANNOTATE}

        taken: dict[Axis, Choices] = {}
        spreadings, partial = {}, {}
        for axis in _axes(meshes):
            entries = _pinned_entries(pins, axis)
            if axis.name == FSDP_AXIS:  # A pattern for tp leaves a weight free for fsdp.
                entries = {node: e for node, e in entries.items() if e or node not in links}
            if axis.name == PIPELINE_AXIS:
                entries = {node: e for node, e in entries.items() if e}
            partial[axis] = {node: e for node, e in entries.items() if isinstance(e, Partial)}
            spreadings[axis] = spread_axis(self.graph, axis, entries, taken, self.flowing, raw_data)
            taken[axis] = spreadings[axis].choices
        for axis, spreading in spreadings.items():
            if axis.name == FSDP_AXIS and fsdp_stage:
                shard_state(spreading, state, fsdp_stage, taken)
                spreading.undo_needless()
            if axis.name == PIPELINE_AXIS:  # Stacks of layers whose cuts are not even.
                stacks = [node for node in state if node.meshes == (meshes[-1],)]
                split_in_turn(spreading, stacks, {node.results[0] for node in stacks}, taken)
                spreading.undo_needless()
        self._axes: dict[Axis, AxisLayout] = {}
        for axis, choices in taken.items():
            others = [other for other in taken.values() if other is not choices]
            self._axes[axis] = settle(
                self.graph,
                choices,
                pinned=partial[axis],
                others=others,
                sums_gradients=axis.name in _DATA_AXES,
            )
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
        return self.graph.link(uses, made, tuple(self.meshes[stage] for stage in sorted(stages)))

    def _axes_of(self, mesh: ProcessMesh) -> list[AxisLayout | None]:
        return [
            self._axes.get(Axis(*axis)) for axis in zip(mesh.dim_names, mesh.shape, strict=True)
        ]


def spread_axis(
    graph: Graph,
    axis: Axis,
    entries: Mapping[Node, Entry],
    taken: Mapping[Axis, Choices],
    flowing: Collection[Value],
    raw_data: Collection[Value],
) -> Propagation:
    """Spreads pinned `entries`. An axis's name says whose split wins where batch and weights meet.

    `flowing` has what depends on the batch, and `raw_data` what depends on nothing else.
    """
    spreading = Propagation(graph, axis, taken, flowing)
    spreading.pin({node: e if isinstance(e, Split) else None for node, e in entries.items()})
    if axis.name == EXPERT_AXIS:
        spreading.spread_near_weights(n for n in entries if n.results[0] not in flowing)
    if axis.name in _DATA_AXES:
        spreading.spread_examples([node for node in entries if node.results[0] in flowing])
    if axis.name == PIPELINE_AXIS:
        spreading.spread_from(_restacked(graph.program))
    spreading.spread(entries, resumes=raw_data)
    spreading.undo_needless()
    take_strides(spreading, taken)
    return spreading


def _restacked(program: Program) -> dict[Value, Split]:
    """The values on the whole mesh that are dealt to the stages, or put together from theirs."""
    return {
        (op.outputs if len(op.inputs) > 1 else op.inputs)[0]: Split(op.params["dim"])
        for op in program.ops
        if op.name == RESTACK
    }


def _pinned_entries(pins: Mapping[Node, Pin], axis: Axis) -> dict[Node, Entry]:
    """What `axis` must do at each node whose pin has a say in that."""
    entries = {}
    for node, pin in pins.items():
        mesh, name = node.meshes[0], axis.name or ""
        attr = pin.on(mesh) if mesh.axis_size(name) == axis.size else None
        if attr and (entry_of(attr, name) or not pin.is_open):
            entries[node] = entry_of(attr, name)
    return entries


def _axes(meshes: Sequence[ProcessMesh]) -> list[Axis]:
    """The axes that can split something. Those of the batch go first, and so win conflicts."""
    axes = {
        Axis(name, size): None
        for mesh in meshes
        for name, size in zip(mesh.dim_names, mesh.shape, strict=True)
        if size > 1
    }
    return sorted(axes, key=lambda axis: axis.name not in _DATA_AXES)
