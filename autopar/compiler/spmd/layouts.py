"""Chooses the layout of every tensor, one mesh axis after another."""

from collections.abc import Collection, Mapping, Sequence

from autopar.compiler.spmd.context_parallel import balance_attention
from autopar.compiler.spmd.fsdp import shard_one_by_one, shard_state
from autopar.compiler.spmd.fused_qkv import prefer_strided_weights
from autopar.compiler.spmd.graph import LayoutGraph, Node, Use, used_value
from autopar.compiler.spmd.partial_sums import AxisLayout, place_reductions
from autopar.compiler.spmd.propagate import Axis, Choices, Propagation
from autopar.ir.kinds import Kinds
from autopar.ir.primitives import ANNOTATE, RESTACK
from autopar.ir.program import Program, Value
from autopar.ir.stages import Port, Stages
from autopar.layout.attrs import attr_of, entry_of
from autopar.layout.constraint import Constraint
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import (
    BATCH_AXES,
    EXPERT_AXIS,
    PIPELINE_AXIS,
    SEQUENCE_AXIS,
    ProcessMesh,
    role_of,
)
from autopar.layout.placements import Entry, Partial, Split

# The axes that shard the batch, by example or by position in the sequence.
_DATA_AXES = (*BATCH_AXES, EXPERT_AXIS, SEQUENCE_AXIS)


class Layouts:
    """The producer's layout of each value, and the consumer's layout at each use.

    The constructor does the work in three steps. It propagates the sharding constraints along each
    axis, shards the state that is still undecided over `fsdp` and `pp`, and decides for each axis
    where partial sums are reduced. `state_roles` are the axes that shard the state as `fsdp` does.
    """

    def __init__(
        self,
        program: Program,
        stages: Stages,
        fsdp_stage: int,
        micro_batches: int,
        state_roles: Collection[str],
    ) -> None:
        self.meshes = meshes = stages.meshes
        self.whole = stages.whole
        self.graph = LayoutGraph(program, meshes)
        links = {self._link(port): port for port in stages.ports}
        batch = [v for node, port in links.items() if port.holds_examples for v in node.results]
        state = [node for node, port in links.items() if port.inputs and not port.holds_examples]
        self.kinds = kinds = Kinds(program, batch)
        constraints = {node: port.constraint for node, port in links.items() if port.constraint}
        for op, node in self.graph.node_of.items():
            if op.name == ANNOTATE:
                constraints[node] = op.params["constraint"]

        taken: dict[Axis, Choices] = {}
        propagations, partial = {}, {}
        for axis in _axes(meshes):
            entries = _constrained_entries(constraints, axis)
            if axis.role in state_roles:
                # A constraint on an argument or result that names only other axes, such as
                # P(None, "tp"), still lets FSDP shard that array.
                entries = {node: e for node, e in entries.items() if e or node not in links}
            if axis.role == PIPELINE_AXIS:
                entries = {node: e for node, e in entries.items() if e}
            partial[axis] = {node: e for node, e in entries.items() if isinstance(e, Partial)}
            propagations[axis] = propagate_axis(
                self.graph, axis, entries, taken, kinds, micro_batches
            )
            taken[axis] = propagations[axis].choices
        for propagation in propagations.values():
            propagation.yield_to_constraints(constraints)
        for axis, propagation in propagations.items():
            if axis.role == SEQUENCE_AXIS:
                balance_attention(propagation, taken)
            if axis.role in state_roles and fsdp_stage:
                shard_state(propagation, kinds, state, fsdp_stage, taken)
                propagation.undo_needless()
            if axis.role == PIPELINE_AXIS:
                # Stacks of layers that the cuts divide unevenly may still be unsharded here.
                stacks = [node for node in state if node.meshes == (self.whole,)]
                shard_one_by_one(propagation, stacks, {node.results[0] for node in stacks}, taken)
                propagation.undo_needless()
        self._axes: dict[Axis, AxisLayout] = {}
        for axis, choices in taken.items():
            others = [other for other in taken.values() if other is not choices]
            self._axes[axis] = place_reductions(
                self.graph,
                choices,
                constrained=partial[axis],
                others=others,
                sums_gradients=axis.role in _DATA_AXES,
            )
        self._of_mesh = {mesh: self._axes_of(mesh) for mesh in meshes}

    def produced(self, value: Value, mesh: ProcessMesh) -> TensorDistAttr:
        """The layout on `mesh` in which `value` leaves its producer."""
        entries = tuple([axis and axis.produced.get(value) for axis in self._of_mesh[mesh]])
        return attr_of(mesh, value.ndim, entries)

    def consumed(self, use: Use, mesh: ProcessMesh) -> TensorDistAttr:
        """The layout on `mesh` that the consumer at `use` needs."""
        entries = tuple([axis and axis.consumed.get(use) for axis in self._of_mesh[mesh]])
        return attr_of(mesh, used_value(use).ndim, entries)

    def _link(self, port: Port) -> Node:
        """Adds a link that gives one of the user's arrays the same layout as input and output."""
        program = self.graph.program
        uses: list[Use] = [(program, i) for i in port.outputs]
        # Constraints apply to a link's result, which is normally the program's input. An array that
        # is only returned has no input, so it gets a dummy result.
        produced = [program.inputs[i] for i in port.inputs] or [used_value(uses[0]).like()]
        stages = sorted({*port.inputs.values(), *port.outputs.values()})
        return self.graph.link(uses, produced, tuple(self.meshes[stage] for stage in stages))

    def _axes_of(self, mesh: ProcessMesh) -> list[AxisLayout | None]:
        """The layouts for each axis of `mesh`, in order. An axis of size 1 has `None`."""
        axes = zip(mesh.dim_names, mesh.shape, strict=True)
        return [self._axes.get(Axis(name, size)) for name, size in axes]


def propagate_axis(
    graph: LayoutGraph,
    axis: Axis,
    entries: Mapping[Node, Entry],
    taken: Mapping[Axis, Choices],
    kinds: Kinds,
    micro_batches: int,
) -> Propagation:
    """Propagates the constraints `entries` along one axis, given the choices `taken` by others.

    A node keeps the first sharding that it gets, so the order decides conflicts, and the axis's
    role decides the order. On data axes the batch goes before the weights. On the expert axis, the
    ops next to the experts' weights go even before the batch.
    """
    batch_dependent = kinds.batch_dependent
    propagation = Propagation(graph, axis, taken, batch_dependent)
    propagation.constrain({n: e if isinstance(e, Split) else None for n, e in entries.items()})
    if axis.role == EXPERT_AXIS:
        weights = [node for node in entries if node.results[0] not in batch_dependent]
        propagation.propagate_near_weights(weights)
    if axis.role in _DATA_AXES:
        batch = [node for node in entries if node.results[0] in batch_dependent]
        propagation.propagate_batch(batch)
    if axis.role == EXPERT_AXIS:  # A reduction between two ops near the weights was passed over.
        propagation.propagate_batch(
            [node for node, choice in propagation.choices.items() if choice]
        )
    if axis.role == PIPELINE_AXIS:
        propagation.propagate_from(_restacked(graph.program))
    propagation.propagate(entries, resumes=kinds.raw_data)
    propagation.undo_needless()
    prefer_strided_weights(propagation, taken, micro_batches)
    return propagation


def _restacked(program: Program) -> dict[Value, Split]:
    """The stacks of layers that `RESTACK` ops divide among the stages, or assemble from them.

    Each comes with its sharding over the pipeline axis.
    """
    return {
        (op.outputs if len(op.inputs) > 1 else op.inputs)[0]: Split(op.params["dim"])
        for op in program.ops
        if op.name == RESTACK
    }


def _constrained_entries(constraints: Mapping[Node, Constraint], axis: Axis) -> dict[Node, Entry]:
    """The entry that each sharding constraint demands along `axis`, where `None` is replicated.

    A constraint is left out if its mesh lacks the axis, or if it is open (it has a
    `P.UNCONSTRAINED`) and does not name the axis.
    """
    entries = {}
    for node, constraint in constraints.items():
        mesh, name = node.meshes[0], axis.name or ""
        attr = constraint.on(mesh) if mesh.axis_size(name) == axis.size else None
        if attr and (entry_of(attr, name) or not constraint.is_open):
            entries[node] = entry_of(attr, name)
    return entries


def _axes(meshes: Sequence[ProcessMesh]) -> list[Axis]:
    """The mesh axes of size above 1. Data axes come first, so that they win conflicts."""
    axes = {
        Axis(name, size, role_of(mesh, name)): None
        for mesh in meshes
        for name, size in zip(mesh.dim_names, mesh.shape, strict=True)
        if size > 1
    }
    return sorted(axes, key=lambda axis: axis.role not in _DATA_AXES)
