"""`Survey`: what the planner knows of a step before anything is split."""

import functools
from collections.abc import Mapping

from autopar.compiler.microbatch.loops import find_phases
from autopar.compiler.microbatch.split import loop_once, time_axis
from autopar.compiler.spmd.graph import Graph
from autopar.compiler.spmd.layouts import spread_axis
from autopar.compiler.spmd.partial_sums import AxisLayout, settle
from autopar.compiler.spmd.propagate import Axis
from autopar.errors import CouplingError
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.dataflow import dependents
from autopar.ir.program import Op, Program, Value
from autopar.layout.attrs import entry_of
from autopar.layout.mesh import EXPERT_AXIS, make_mesh
from autopar.layout.pin import Pin
from autopar.layout.placements import Entry, Split


class Survey:
    """A simplified step at whole shapes, with its passes through the model marked as loops.

    Attributes:
        ports: The link of each input.
        times: How often the ops of each region run, by op and by region.
        examples: The batch's size, or 1 without a batch.
        by_example: The values that shrink with the batch.
    """

    def __init__(self, program: Program, boundary: Boundary) -> None:
        self.boundary = boundary
        self.program = program = loop_once(program, boundary.data(program))
        self.graph, batch = Graph(program), boundary.batch(program)
        sizes = {value.shape[0] if value.ndim else 1 for value in batch}
        self.examples = max(sizes.pop(), 1) if len(sizes) == 1 else 1
        self._time = time_axis(self.graph, batch if self.examples > 1 else (), self.examples, 1)
        self.by_example = {v for v, e in self._time.layout.made.items() if isinstance(e, Split)}
        replaced = {old: j for j, old in enumerate(boundary.replaces) if old is not None}
        self.ports = [
            self.graph.link([(program, replaced[i])] if i in replaced else [], [value])
            for i, value in enumerate(program.inputs)
        ]
        self.flowing = dependents(program, boundary.data(program))
        self.has_backward = program.has_gradient
        self.times: dict[Op | Program, int] = {}
        self._count(program, 1)

    def _count(self, program: Program, times: int) -> None:
        self.times[program] = times
        for op in program.ops:
            self.times[op] = times
            for region in op.regions:
                self._count(region, times * op.params.get("length", 1))

    @functools.cached_property
    def coupling(self) -> str | None:
        """Why micro-batches would likely change the numbers, if they would."""
        try:
            find_phases(self.program, self._time)
        except CouplingError as error:
            return error.reason
        return None

    @functools.cached_property
    def pinned_axes(self) -> set[str]:
        """The axes that split something by the user's own word, the batch apart."""
        pins = [leaf.pin for leaf in self.boundary.leaves if leaf.pin and not leaf.holds_examples]
        pins += [op.params["pin"] for op in self.graph.node_of if op.name == primitives.ANNOTATE]
        return {axis for pin in pins for axis in pin.axes}

    def spread(self, name: str, size: int, found: Mapping[int, Pin]) -> AxisLayout:
        """What an axis will do, given the user's pins and those `found` for more inputs."""
        leaves, graph = self.boundary.leaves, self.graph
        pins = {n: found.get(i) or leaves[i].pin for i, n in enumerate(self.ports)}
        pins |= {
            n: op.params["pin"] for op, n in graph.node_of.items() if op.name == primitives.ANNOTATE
        }
        entries = {
            node: _entry(pin, name)
            for node, pin in pins.items()
            if pin and (name in pin.axes or not pin.is_open)
        }
        if name == EXPERT_AXIS:  # Outside the experts, it splits the batch.
            entries |= {
                n: Split(0) for n, x in zip(self.ports, leaves, strict=True) if x.holds_examples
            }
        spreading = spread_axis(graph, Axis(name, size), entries, {}, self.flowing, self._raw_data)
        return settle(graph, spreading.choices, pinned={})

    @functools.cached_property
    def _raw_data(self) -> set[Value]:
        state = set(self.program.inputs) - self.flowing
        return self.flowing - dependents(self.program, state)


def _entry(pin: Pin, axis: str) -> Entry:
    attr = pin.on(make_mesh(**{axis: 2}))
    return entry_of(attr, axis) if attr else None


def sent_share(made: Entry, wanted: Entry, devices: int) -> float:
    """The share of a whole tensor that a device sends to change what one axis does with it."""
    if made is None or made == wanted:
        return 0.0
    others = (devices - 1) / devices
    if not isinstance(made, Split):
        return others if isinstance(wanted, Split) else 2 * others
    if isinstance(wanted, Split):  # Within one dimension, pieces change places by way of another.
        return others / devices * (2 if made.dim == wanted.dim else 1)
    return others
