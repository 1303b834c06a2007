"""The graph over which layouts spread: ops, and the links that tie values together."""

import collections
import dataclasses
from collections.abc import Sequence

from autopar.ir import primitives
from autopar.ir.dataflow import use_counts, zero_values
from autopar.ir.program import Constant, Op, Program, Value
from autopar.layout.mesh import ProcessMesh
from autopar.rules.factor_map import FactorMap, factor_map
from autopar.rules.registry import rule_for
from autopar.rules.rule import Dims, Rule, factors

Use = tuple[Op | Program, int]
"""An operand of an op, or an output of a program or region."""


def used_value(use: Use) -> Value:
    user, index = use
    return user.inputs[index] if isinstance(user, Op) else user.outputs[index]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """Something that makes one choice for each mesh axis: an op, or a link, which has no `op`.

    Attributes:
        values: The values used, then the values made, as `factors` numbers them.
        meshes: An axis can be chosen only if these all have it.
    """

    factors: FactorMap
    uses: tuple[Use, ...]
    values: tuple[Value, ...]
    meshes: tuple[ProcessMesh, ...]
    op: Op | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.values[: len(self.uses)]

    @property
    def results(self) -> tuple[Value, ...]:
        return self.values[len(self.uses) :]


class LayoutGraph:
    """The nodes of a program and of its regions. `meshes` holds the mesh of each stage."""

    def __init__(self, program: Program, meshes: Sequence[ProcessMesh] = ()) -> None:
        self.program = program
        self.loop_inputs: list[Node] = []  # The links of loops' constants and carries.
        self.nodes: list[Node] = []
        self.node_of: dict[Op, Node] = {}
        self.neighbours: dict[Value, list[Node]] = collections.defaultdict(list)
        self.use_counts = use_counts(program)
        self.zeros = zero_values(program)
        for outer in program.ops:
            stages = [outer.site.stage]
            if outer.name == primitives.TRANSFER:
                stages.append(outer.params["to"])
            elif outer.name == primitives.RESTACK:
                stages += outer.params["sources"]
            self._add_op(outer, tuple(meshes[stage] for stage in stages) if meshes else ())

    def link(
        self, uses: Sequence[Use], made: Sequence[Value], meshes: tuple[ProcessMesh, ...] = ()
    ) -> Node:
        """Ties values to one layout. Those of higher rank are stacks, on dimension 0."""
        values = (*map(used_value, uses), *made)
        shared = factors(min((value.shape for value in values), key=len))
        dims: list[Dims] = [[None] * (v.ndim - len(shared)) + [*shared] for v in values]
        rule = Rule(dims[: len(uses)], dims[len(uses) :])
        return self._add(Node(FactorMap(rule), tuple(uses), values, meshes))

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        for value in node.values:
            if not isinstance(value, Constant):
                self.neighbours[value].append(node)
        return node

    def _add_op(self, op: Op, meshes: tuple[ProcessMesh, ...]) -> None:
        if op.regions:
            self._link_regions(op, meshes)
            for region in op.regions:
                for inner in region.ops:
                    self._add_op(inner, meshes)
            return
        rule = rule_for(op) or Rule(
            [[None] * v.ndim for v in op.inputs], [[None] * v.ndim for v in op.outputs]
        )
        uses = tuple((op, i) for i in range(len(op.inputs)))
        node = Node(factor_map(rule), uses, op.inputs + op.outputs, meshes, op)
        self.node_of[op] = self._add(node)

    def _link_regions(self, op: Op, meshes: tuple[ProcessMesh, ...]) -> None:
        for i in range(len(op.inputs)):
            uses: list[Use] = [(op, i)]
            made = [region.inputs[i] for region in op.regions]
            if i in op.carries:
                uses.append((op.regions[0], op.carries.index(i)))
                made.append(op.outputs[op.carries.index(i)])
            link = self.link(uses, made, meshes)
            if i < op.carries.stop:
                self.loop_inputs.append(link)
        for j in range(len(op.carries), len(op.outputs)):
            self.link([(region, j) for region in op.regions], [op.outputs[j]], meshes)
