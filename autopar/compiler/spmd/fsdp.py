"""Splits the training state over the `fsdp` axis, once the batch and the other axes have spread."""

from collections.abc import Mapping, Sequence

from autopar.compiler.spmd.graph import Node
from autopar.compiler.spmd.propagate import Axis, Choices, Propagation
from autopar.ir import primitives
from autopar.ir.kinds import Kinds, is_weight
from autopar.ir.program import Program, Value
from autopar.layout.placements import Split

# Below this, dropping the gathered weights would save no memory that matters.
_SMALL_STATE_BYTES = 256 << 20


def regathers(state_bytes: float, memory_limit: float | None) -> bool:
    """Whether a job that runs both passes should gather each weight again for backward."""
    return memory_limit is not None or state_bytes > _SMALL_STATE_BYTES


def shard_state(
    propagation: Propagation,
    kinds: Kinds,
    ports: Sequence[Node],
    stage: int,
    taken: Mapping[Axis, Choices],
) -> None:
    """Stage 1 splits the optimizer's state, stage 2 the gradients too, and stage 3 the weights.

    Gathers and reduce-scatters then follow from the conflicts with the batch's own split.
    """
    graph = propagation.graph
    ports = [node for node in ports if is_weight(node.results[0])]
    parameters = [node for node in ports if not kinds.parameters.isdisjoint(node.results)]
    # What a loop reads whole in each trip is gathered before it, once.
    propagation.constrain(dict.fromkeys(graph.loop_inputs))
    if stage < 3:
        propagation.constrain(dict.fromkeys(parameters))
    if stage < 2:
        sums = [node for op, node in graph.node_of.items() if op.name == primitives.LOOP_REDUCE]
        propagation.constrain(dict.fromkeys(sums))
    shard_one_by_one(propagation, (*parameters, *ports), _scanned_values(graph.program), taken)


def shard_one_by_one(
    propagation: Propagation,
    ports: Sequence[Node],
    stacked: set[Value],
    taken: Mapping[Axis, Choices],
) -> None:
    """Splits each port that is still open. A weight's statistics follow it before their turn."""
    for node in ports:
        if node not in propagation.choices:
            is_stacked = not stacked.isdisjoint(node.results)
            propagation.constrain({node: _pick_split(node, propagation.axis, taken, is_stacked)})
            propagation.propagate([node])


def _scanned_values(program: Program) -> set[Value]:
    """The values from which a scan takes its layers."""
    stacked: set[Value] = set()
    for op in reversed(program.ops):
        if op.name == "scan":
            stacked.update(op.inputs[op.carries.stop :])
        elif len(op.inputs) == 1 and not stacked.isdisjoint(op.outputs):
            stacked.update(op.inputs)
    return stacked


def _pick_split(
    node: Node, axis: Axis, taken: Mapping[Axis, Choices], is_stacked: bool
) -> Split | None:
    """A dimension that divides: the first that no other axis splits, if there is one."""
    shape = node.results[0].shape
    covered = [1] * len(shape)
    for other, choices in taken.items():
        if isinstance(split := node.factors.entries(choices.get(node))[-1], Split):
            covered[split.dim] = max(covered[split.dim], split.outer * other.size)
    fitting = [d for d, size in enumerate(shape) if size and size % (covered[d] * axis.size) == 0]
    # Pieces of the first dimension are gathered without a transpose.
    # Split along its layers, a stack would have to be gathered whole before its scan.
    fitting.sort(key=lambda d: (is_stacked and d == 0, covered[d] > 1))
    return Split(fitting[0], covered[fitting[0]]) if fitting else None
