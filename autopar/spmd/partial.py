"""Decides, once the splits are chosen, how far each pending sum travels before it is reduced."""

import dataclasses
from collections.abc import Mapping, Sequence

from autopar.ir.program import Op, Program, Value
from autopar.layout.placements import SUM, Entry, Partial
from autopar.spmd.factor_map import Choice
from autopar.spmd.graph import Graph, Node, Use, used_value
from autopar.spmd.propagate import Choices


@dataclasses.dataclass(frozen=True)
class AxisLayout:
    """What one axis does with each value as it is made, and as each user wants it."""

    made: dict[Value, Entry]
    wanted: dict[Use, Entry]


def settle(
    graph: Graph,
    choices: Choices,
    *,
    pinned: Mapping[Node, Partial],
    others: Sequence[Choices] = (),
    regions_only: bool = False,
) -> AxisLayout:
    """The layout that `choices` give, with partial sums carried through linear ops.

    `pinned` has the annotations that ask for a partial layout, `others` the other axes' choices.
    """
    sweep = _Sweep(graph, choices, pinned, others)
    for node, choice in choices.items():
        if choice:
            sweep.record(node, node.factors.entries(choice))
    for op in graph.program.ops:
        if op.regions or not regions_only:
            sweep.visit(op)
    return AxisLayout(sweep.made, sweep.wanted)


class _Sweep:
    def __init__(
        self,
        graph: Graph,
        choices: Choices,
        pinned: Mapping[Node, Partial],
        others: Sequence[Choices],
    ) -> None:
        self.graph, self.choices, self.pinned, self.others = graph, choices, pinned, others
        self.made: dict[Value, Entry] = {}
        self.wanted: dict[Use, Entry] = {}

    def record(self, node: Node, entries: list[Entry]) -> None:
        self.wanted.update(zip(node.uses, entries, strict=False))
        self.made.update(zip(node.results, entries[len(node.uses) :], strict=True))

    def visit(self, op: Op) -> None:
        if op.regions:
            self._visit_control_flow(op)
            return
        node = self.graph.node_of[op]
        if choice := self.choices.get(node):
            if op.name in ("add", "add_any"):
                is_early = self._adds_terms(node, choice)
                self.record(node, [SUM] * 3 if is_early else node.factors.entries(choice))
            return
        entries: list[Entry] = [self.pinned.get(node)] * len(node.values)
        for group in node.factors.rule.linear_in:
            if self._can_carry(op, [op.inputs[i] for i in group]):
                for i in (*group, *range(len(op.inputs), len(entries))):
                    entries[i] = SUM
                break
        # Recorded either way, since a loop's body is visited again when its carries change.
        self.record(node, entries)

    def _adds_terms(self, node: Node, choice: Choice) -> bool:
        """Whether to add terms before they are scattered. Not if another axis shares the factor."""
        theirs = filter(None, (choices.get(node) for choices in self.others))
        if any(other.factor is choice.factor for other in theirs):
            return False
        return all(
            self._is_free_term(v) and v.shape == node.results[0].shape for v in node.operands
        )

    def _is_free_term(self, value: Value) -> bool:
        """Whether `value` is a partial sum that no other user needs reduced."""
        return self.made.get(value) == SUM and self.graph.use_counts[value] == 1

    def _can_carry(self, op: Op, operands: list[Value]) -> bool:
        terms = [value for value in operands if value not in self.graph.zeros]
        if not terms or not all(map(self._is_free_term, terms)):
            return False
        return sum(value.size for value in op.outputs) <= sum(value.size for value in terms)

    def _visit_region(self, region: Program) -> None:
        for op in region.ops:
            self.visit(op)

    def _visit_control_flow(self, op: Op) -> None:
        first, carries = op.carries.start, len(op.carries)
        # Assume that each carry that starts at zero is a partial sum, and keep those that stay one.
        candidates = [
            j
            for j, init in enumerate(op.inputs[first : first + carries])
            if (init in self.graph.zeros or self._is_free_term(init))
            and self.made.get(op.outputs[j]) in (None, SUM)
        ]
        partial = candidates
        while True:
            for j in candidates:
                inner = [region.inputs[first + j] for region in op.regions]
                uses: list[Use] = [(op, first + j), (op.regions[0], j)]
                self._tie(uses, [*inner, op.outputs[j]], j in partial)
            for region in op.regions:
                self._visit_region(region)
            kept = [j for j in partial if self._is_free_term(op.regions[0].outputs[j])]
            if kept == partial:
                break
            partial = kept
        for j in range(carries, len(op.outputs)):
            if self.made.get(op.outputs[j]) in (None, SUM):
                uses = [(region, j) for region in op.regions]
                is_partial = any(self._is_free_term(used_value(use)) for use in uses)
                self._tie(uses, [op.outputs[j]], is_partial)

    def _tie(self, uses: list[Use], values: list[Value], is_partial: bool) -> None:
        self.wanted.update(dict.fromkeys(uses, SUM if is_partial else None))
        self.made.update(dict.fromkeys(values, SUM if is_partial else None))
