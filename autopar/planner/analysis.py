"""`Analysis`: what the planner knows of a step before anything is split."""

import functools
from collections.abc import Mapping

from autopar.compiler.microbatch.loops import find_phases
from autopar.compiler.microbatch.split import loop_once, micro_batch_axis
from autopar.compiler.spmd.graph import LayoutGraph
from autopar.compiler.spmd.layouts import propagate_axis
from autopar.compiler.spmd.partial_sums import AxisLayout, place_reductions
from autopar.compiler.spmd.propagate import Axis
from autopar.errors import CouplingError
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.program import Op, Program, Value
from autopar.layout.attrs import entry_of
from autopar.layout.constraint import Constraint
from autopar.layout.mesh import EXPERT_AXIS, make_mesh
from autopar.layout.placements import Entry, Split

# Layouts are found before the number of micro-batches is chosen. Pipelines have at least this many.
_TYPICAL_MICRO_BATCHES = 4


class Analysis:
    """A simplified step at whole shapes, with its passes through the model marked as loops.

    Attributes:
        input_nodes: The link of each input.
        times: How often the ops of each region run, by op and by region.
        examples: The batch's size, or 1 without a batch.
        by_example: The values that shrink with the batch.
    """

    def __init__(self, program: Program, boundary: Boundary) -> None:
        self.boundary = boundary
        self.program = program = loop_once(program, boundary.kinds(program).batch)
        self.graph, batch = LayoutGraph(program), boundary.batch(program)
        sizes = {value.shape[0] if value.ndim else 1 for value in batch}
        self.examples = max(sizes.pop(), 1) if len(sizes) == 1 else 1
        divisible = batch if self.examples > 1 else ()
        self._micro_batch_axis = micro_batch_axis(self.graph, divisible, self.examples, 1)
        self.by_example = sharded_values(self._micro_batch_axis.layout)
        annotate_ops = (op for op in program.walk() if op.name == primitives.ANNOTATE)
        self.annotations = {op: op.params["constraint"] for op in annotate_ops}
        replaced = {old: j for j, old in enumerate(boundary.aliases) if old is not None}
        self.input_nodes = [
            self.graph.link([(program, replaced[i])] if i in replaced else [], [value])
            for i, value in enumerate(program.inputs)
        ]
        self.kinds = boundary.kinds(program)
        self.has_backward = program.has_gradient
        self.times: dict[Op | Program, int] = {}
        self._count_runs(program, 1)

    def _count_runs(self, program: Program, times: int) -> None:
        self.times[program] = times
        for op in program.ops:
            self.times[op] = times
            for region in op.regions:
                self._count_runs(region, times * op.params.get("length", 1))

    @functools.cached_property
    def coupling(self) -> str | None:
        """Why micro-batches would likely change the numbers, if they would."""
        try:
            find_phases(self.program, self._micro_batch_axis)
        except CouplingError as error:
            return error.reason
        return None

    @functools.cached_property
    def constrained_axes(self) -> set[str]:
        """The axes that split something by the user's own word, the batch apart."""
        annotated = {axis for constraint in self.annotations.values() for axis in constraint.axes}
        return annotated | argument_axes(self.boundary)

    def propagate(self, name: str, size: int, found: Mapping[int, Constraint]) -> AxisLayout:
        """What an axis will do, given the user's pins and those `found` for more inputs."""
        leaves, graph = self.boundary.leaves, self.graph
        constraints = {
            n: found.get(i) or leaves[i].constraint for i, n in enumerate(self.input_nodes)
        }
        constraints |= {graph.node_of[op]: asked for op, asked in self.annotations.items()}
        entries = {
            node: _entry(constraint, name)
            for node, constraint in constraints.items()
            if constraint and (name in constraint.axes or not constraint.is_open)
        }
        if name == EXPERT_AXIS:  # Outside the experts, it splits the batch.
            inputs = zip(self.input_nodes, leaves, strict=True)
            entries |= {node: Split(0) for node, leaf in inputs if leaf.holds_examples}
        axis = Axis(name, size)
        propagation = propagate_axis(graph, axis, entries, {}, self.kinds, _TYPICAL_MICRO_BATCHES)
        return place_reductions(graph, propagation.choices, constrained={})


def argument_axes(boundary: Boundary) -> set[str]:
    constraints = (leaf.constraint for leaf in boundary.leaves if not leaf.holds_examples)
    return {axis for constraint in constraints if constraint for axis in constraint.axes}


def sharded_values(layout: AxisLayout) -> set[Value]:
    return {value for value, entry in layout.produced.items() if isinstance(entry, Split)}


def _entry(constraint: Constraint, axis: str) -> Entry:
    attr = constraint.on(make_mesh(**{axis: 2}))
    return entry_of(attr, axis) if attr else None


def sent_share(produced: Entry, consumed: Entry, devices: int) -> float:
    """The share of a whole tensor that a device sends to change what one axis does with it."""
    if produced is None or produced == consumed:
        return 0.0
    others = (devices - 1) / devices
    if not isinstance(produced, Split):
        return others if isinstance(consumed, Split) else 2 * others
    if isinstance(consumed, Split):  # Within one dimension, pieces change places by way of another.
        return others / devices * (2 if produced.dim == consumed.dim else 1)
    return others
