"""Decides, once the splits are chosen, how far each pending sum travels before it is reduced."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from autopar.compiler.spmd.graph import LayoutGraph, Node, Use, used_value
from autopar.compiler.spmd.propagate import Choices
from autopar.ir import primitives
from autopar.ir.origin import Role
from autopar.ir.program import Op, Value
from autopar.layout.placements import SUM, Entry, Partial, Split
from autopar.rules.factor_map import FactorChoice

# What may lie between a 16-bit gradient and its cast to the weight's dtype.
_CASTS_AND_VIEWS = frozenset({"convert_element_type", "reshape", "squeeze", "transpose"})


@dataclasses.dataclass(frozen=True)
class AxisLayout:
    """What one axis does with each value as it is made, and as each user wants it."""

    produced: dict[Value, Entry]
    consumed: dict[Use, Entry]


def place_reductions(
    graph: LayoutGraph,
    choices: Choices,
    *,
    constrained: Mapping[Node, Partial],
    others: Sequence[Choices] = (),
    sums_gradients: bool = False,
) -> AxisLayout:
    """The layout that `choices` give, with partial sums carried through linear ops.

    `pinned` has the annotations that ask for a partial layout, `others` the other axes' choices.
    An axis that `sums_gradients` does so after a widening cast, though that sends more.
    """
    sweep_type = _PartialSums if sums_gradients else _ModelAxisSums
    sweep = sweep_type(graph, choices, constrained, others)
    for op in graph.program.ops:
        sweep.visit(op)
    return AxisLayout(sweep.produced, sweep.consumed)


def place_micro_batch_reductions(graph: LayoutGraph, choices: Choices) -> AxisLayout:
    """The same for micro-batches. Their sums cannot be reduced in a region, so they all go on."""
    sweep = _MicroBatchSums(graph, choices, {}, ())
    for op in graph.program.ops:
        if op.regions:
            sweep.visit(op)
    return AxisLayout(sweep.produced, sweep.consumed)


def can_carry_sum(
    graph: LayoutGraph,
    operands: Sequence[Value],
    results: Sequence[Value],
    is_sum: Callable[[Value], bool],
) -> bool:
    """Whether partial sums should pass through a linear op: they have no other user, nor grow."""
    terms = [value for value in operands if value not in graph.zeros]
    if not terms or not all(is_sum(value) and graph.use_counts[value] == 1 for value in terms):
        return False
    return sum(value.size for value in results) <= sum(value.size for value in terms)


@dataclasses.dataclass(eq=False)
class _PartialSums:
    graph: LayoutGraph
    choices: Choices
    constrained: Mapping[Node, Partial]
    others: Sequence[Choices]

    def __post_init__(self) -> None:
        self.produced: dict[Value, Entry] = {}
        self.consumed: dict[Use, Entry] = {}
        for node, choice in self.choices.items():
            if choice:
                self.record(node, node.factors.entries(choice))

    def record(self, node: Node, entries: list[Entry]) -> None:
        self.consumed.update(zip(node.uses, entries, strict=False))
        self.produced.update(zip(node.results, entries[len(node.uses) :], strict=True))

    def visit(self, op: Op) -> None:
        if op.regions:
            self._visit_control_flow(op)
            return
        node = self.graph.node_of[op]
        if choice := self.choices.get(node):
            if op.name in ("add", "add_any"):
                is_early = self._adds_before_scatter(node, choice)
                self.record(node, [SUM] * 3 if is_early else node.factors.entries(choice))
            elif self._widens_before_scatter(node, choice):
                self.record(node, [SUM] * len(node.values))
            elif op.name in _CASTS_AND_VIEWS:
                self.record(node, node.factors.entries(choice))
            return
        entries: list[Entry] = [self.constrained.get(node)] * len(node.values)
        for group in self._linear_groups(op):
            if self._can_carry(op, [op.inputs[i] for i in group]):
                for i in (*group, *range(len(op.inputs), len(entries))):
                    entries[i] = SUM
                break
        # Recorded either way, since a loop's body is visited again when its carries change.
        self.record(node, entries)

    def _linear_groups(self, op: Op) -> Sequence[Collection[int]]:
        """An infinite operand would make NaN of a matmul's terms, where their sum gives infinity.

        In the backward pass it would have spoilt the forward one already, and there it pays: the
        gradients of a weight's low-rank factors are far smaller than the weight's.
        """
        if op.name in primitives.MATMULS and op.role is not Role.BACKWARD:
            return ()
        return self.graph.node_of[op].factors.rule.linear_in

    def _adds_before_scatter(self, node: Node, choice: FactorChoice) -> bool:
        """Whether to add terms before they are scattered. Not if another axis shares the factor."""
        theirs = filter(None, (choices.get(node) for choices in self.others))
        if any(other.factor is choice.factor for other in theirs):
            return False
        shape = node.results[0].shape
        return all(self._can_defer(v) and v.shape == shape for v in node.operands)

    def _widens_before_scatter(self, node: Node, choice: FactorChoice) -> bool:
        """Whether the op takes a term to a wider dtype, in which it is then to be scattered."""
        op, theirs = node.op, filter(None, (choices.get(node) for choices in self.others))
        if op is None or op.name not in _CASTS_AND_VIEWS or not self._can_defer(op.inputs[0]):
            return False
        if any(other.factor is choice.factor and other.outer > choice.outer for other in theirs):
            return False
        while op and op.name in _CASTS_AND_VIEWS and self._linear_groups(op):
            (result,) = op.outputs
            if result.dtype.itemsize > op.inputs[0].dtype.itemsize:
                return True
            users = [n.op for n in self.graph.neighbours[result] if result in n.operands]
            op = users[0] if self.graph.use_counts[result] == 1 and users else None
        return False

    def _can_defer(self, value: Value) -> bool:
        """Whether `value` is a partial sum that no other user needs reduced."""
        return self.produced.get(value) == SUM and self.graph.use_counts[value] == 1

    def _can_carry(self, op: Op, operands: list[Value]) -> bool:
        return can_carry_sum(self.graph, operands, op.outputs, self._can_defer)

    def _visit_control_flow(self, op: Op) -> None:
        count = len(op.carries)
        self._find_partial_carries(op, [j for j in range(count) if self._is_unsplit(op.outputs[j])])
        for j in range(count, len(op.outputs)):
            if self._is_unsplit(op.outputs[j]):
                uses: list[Use] = [(region, j) for region in op.regions]
                self._tie(
                    uses, [op.outputs[j]], self._region_result_entry([*map(used_value, uses)])
                )

    def _region_result_entry(self, results: Sequence[Value]) -> Partial | None:
        """The reduction that the result of some regions may leave to those who read it."""
        return SUM if any(map(self._can_defer, results)) else None

    def _is_unsplit(self, value: Value) -> bool:
        return not isinstance(self.produced.get(value), Split)

    def _find_partial_carries(self, op: Op, unsplit: list[int]) -> None:
        """Takes each carry that starts at zero for a partial sum, and keeps those that stay one."""
        inits = {j: op.inputs[op.carries[j]] for j in unsplit}
        partial = {j for j, v in inits.items() if v in self.graph.zeros or self._can_defer(v)}
        while not partial <= (found := self._visit_regions(op, unsplit, partial)):
            partial &= found

    def _visit_regions(self, op: Op, unsplit: list[int], partial: set[int]) -> set[int]:
        """The carries that come out as partial sums, if those in `partial` go in as such."""
        for j in unsplit:
            inner = [region.inputs[op.carries[j]] for region in op.regions]
            uses: list[Use] = [(op, op.carries[j]), (op.regions[0], j)]
            self._tie(uses, [*inner, op.outputs[j]], SUM if j in partial else None)
        for inner_op in (o for region in op.regions for o in region.ops):
            self.visit(inner_op)
        return {j for j in unsplit if self._can_defer(op.regions[0].outputs[j])}

    def _tie(self, uses: list[Use], values: list[Value], entry: Partial | None) -> None:
        self.consumed.update(dict.fromkeys(uses, entry))
        self.produced.update(dict.fromkeys(values, entry))


class _ModelAxisSums(_PartialSums):
    """Reduces before a widening cast, where the sum could go no further than that anyway."""

    def _can_carry(self, op: Op, operands: list[Value]) -> bool:
        widens = op.name == "convert_element_type" and op.outputs[0].nbytes > op.inputs[0].nbytes
        if widens and self.graph.use_counts[op.outputs[0]] > 1:
            return False
        return super()._can_carry(op, operands)

    def _widens_before_scatter(self, node: Node, choice: FactorChoice) -> bool:
        return False


class _MicroBatchSums(_PartialSums):
    """Carries a sum however many use it, and whatever it is added to."""

    def _linear_groups(self, op: Op) -> Sequence[Collection[int]]:
        groups = [{0}] if op.name == primitives.ANNOTATE else super()._linear_groups(op)
        terms = {i for i, value in enumerate(op.inputs) if self._can_defer(value)}
        return [group for group in groups if terms and terms <= set(group)]

    def _can_defer(self, value: Value) -> bool:
        return self.produced.get(value) == SUM

    def _can_carry(self, op: Op, operands: list[Value]) -> bool:
        return True

    def _region_result_entry(self, results: Sequence[Value]) -> Partial | None:
        """Maxima and minima too."""
        return next((x for x in map(self.produced.get, results) if isinstance(x, Partial)), None)

    def _find_partial_carries(self, op: Op, unsplit: list[int]) -> None:
        partial: set[int] = set()
        while not (found := self._visit_regions(op, unsplit, partial)) <= partial:
            partial |= found
