"""Decides where partial sums are reduced, once the shardings along an axis are chosen.

A matmul with a sharded contracting dimension leaves each device one term of the result. Linear ops
can run on the terms, so the all-reduce can often wait: `a @ b + c @ d` needs one, not two. No
collective is placed here. One is inserted later wherever a value is produced as a partial sum and
consumed in another layout.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from autopar.compiler.spmd.graph import LayoutGraph, Node, Use, used_value
from autopar.compiler.spmd.propagate import Choices
from autopar.ir import primitives
from autopar.ir.origin import Role
from autopar.ir.program import Op, Value
from autopar.layout.placements import SUM, Entry, Partial, Split
from autopar.rules.factor_map import FactorChoice

# The ops that may lie between a 16-bit gradient and its cast to the weight's dtype.
_CASTS_AND_VIEWS = frozenset({"convert_element_type", "reshape", "squeeze", "transpose"})


@dataclasses.dataclass(frozen=True)
class AxisLayout:
    """Along one axis, the producer's layout of each value and the consumer's at each use.

    A missing key means replicated.
    """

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
    """Turns one axis's `choices` into layouts, carrying partial sums through linear ops.

    Args:
        graph: The program.
        choices: The result of propagation along this axis.
        constrained: The nodes whose sharding constraint asks for a partial layout.
        others: The choices of the other axes.
        sums_gradients: Whether this is a data axis. It sums 16-bit gradients after their cast to a
            wider dtype, which is more accurate but sends more bytes.
    """
    sweep_type = _PartialSums if sums_gradients else _ModelAxisSums
    sweep = sweep_type(graph, choices, constrained, others)
    for op in graph.program.ops:
        sweep.visit(op)
    return AxisLayout(sweep.produced, sweep.consumed)


def place_micro_batch_reductions(graph: LayoutGraph, choices: Choices) -> AxisLayout:
    """Like `place_reductions`, for the micro-batch axis.

    A scan body cannot sum over micro-batches, so partial sums stay partial until it ends. Only
    control-flow ops are visited: elsewhere, results keep the layouts that `choices` give them.
    """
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
    """Whether a linear op should run on the partial sums `operands` before they are reduced.

    Each operand that is not all zeros must be a partial sum with no other use, which would need it
    reduced anyway. The results must be no larger than these, or the reduction would cost more.
    """
    terms = [value for value in operands if value not in graph.zeros]
    if not terms or not all(is_sum(value) and graph.use_counts[value] == 1 for value in terms):
        return False
    return sum(value.size for value in results) <= sum(value.size for value in terms)


@dataclasses.dataclass(eq=False)
class _PartialSums:
    """A forward sweep that fills in `produced` and `consumed`, deferring reductions where it can.

    The fields are the arguments of `place_reductions`. This class has the policy for data axes, and
    its subclasses those for model axes and micro-batches.
    """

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
        """Stores the node's layouts. `entries` has those of its operands, then of its results."""
        self.consumed.update(zip(node.uses, entries, strict=False))
        self.produced.update(zip(node.results, entries[len(node.uses) :], strict=True))

    def visit(self, op: Op) -> None:
        """Decides whether `op` runs on partial sums, and records its layouts."""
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
        # Record even if nothing is partial, to overwrite an earlier visit: a loop's body is visited
        # again whenever the assumption about its carries changes.
        self.record(node, entries)

    def _linear_groups(self, op: Op) -> Sequence[Collection[int]]:
        """The sets of operand positions that may be partial sums together, by the op's rule.

        Matmuls have none except in the backward pass: if the other operand is infinite, the terms
        can be inf and -inf and sum to NaN, where reducing first gives infinity. In backward, such
        an operand would already have spoilt the forward pass. Deferring also pays there, since the
        gradients of a weight's low-rank factors are far smaller than that of the weight.
        """
        if op.name in primitives.MATMULS and op.role is not Role.BACKWARD:
            return ()
        return self.graph.node_of[op].factors.rule.linear_in

    def _adds_before_scatter(self, node: Node, choice: FactorChoice) -> bool:
        """Whether a sharded `add` should add two partial sums, to reduce-scatter once, not twice.

        It does not if another axis shards the same factor, or if an operand is broadcast.
        """
        theirs = filter(None, (choices.get(node) for choices in self.others))
        if any(other.factor is choice.factor for other in theirs):
            return False
        shape = node.results[0].shape
        return all(self._can_defer(v) and v.shape == shape for v in node.operands)

    def _widens_before_scatter(self, node: Node, choice: FactorChoice) -> bool:
        """Whether the op leads a partial sum to a widening cast, which its reduction should follow.

        It follows a chain of casts, reshapes and transposes that each have one use. So a bfloat16
        gradient of a float32 weight is reduce-scattered in float32.
        """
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
        """Whether `value` is a partial sum with one use, so that nothing else needs it reduced."""
        return self.produced.get(value) == SUM and self.graph.use_counts[value] == 1

    def _can_carry(self, op: Op, operands: list[Value]) -> bool:
        """Whether `op`, which is linear in `operands`, should take them as partial sums."""
        if op.name == "dot_general" and self._is_only_contracted(operands[0]):
            return True
        return can_carry_sum(self.graph, operands, op.outputs, self._can_defer)

    def _is_only_contracted(self, value: Value) -> bool:
        """Whether a partial sum is read just by backward matmuls, with smaller results in all."""
        users = [node for node in self.graph.neighbours.get(value, ()) if value in node.operands]
        if self.produced.get(value) != SUM or len(users) != self.graph.use_counts[value]:
            return False
        for node in users:
            if not node.op or node.op.name != "dot_general" or node.op.role is not Role.BACKWARD:
                return False
            if self.choices.get(node):
                return False
        return sum(node.results[0].size for node in users) < value.size

    def _visit_control_flow(self, op: Op) -> None:
        """Visits an op's regions, and lets its unsharded results leave them as partial sums."""
        count = len(op.carries)
        self._find_partial_carries(op, [j for j in range(count) if self._is_unsplit(op.outputs[j])])
        for j in range(count, len(op.outputs)):
            if self._is_unsplit(op.outputs[j]):
                uses: list[Use] = [(region, j) for region in op.regions]
                self._tie(
                    uses, [op.outputs[j]], self._region_result_entry([*map(used_value, uses)])
                )

    def _region_result_entry(self, results: Sequence[Value]) -> Partial | None:
        """The layout of a control-flow op's result, given the regions' `results` for that output.

        If any of them is a partial sum that can wait, the reduction is left to the op's consumers.
        """
        return SUM if any(map(self._can_defer, results)) else None

    def _is_unsplit(self, value: Value) -> bool:
        return not isinstance(self.produced.get(value), Split)

    def _find_partial_carries(self, op: Op, unsplit: list[int]) -> None:
        """Finds the carries that stay partial sums throughout a loop, to be reduced once after it.

        It first assumes that of every carry that starts as zeros or as a partial sum. It then drops
        those that the body does not return as partial sums, until nothing changes.
        """
        inits = {j: op.inputs[op.carries[j]] for j in unsplit}
        partial = {j for j, v in inits.items() if v in self.graph.zeros or self._can_defer(v)}
        while not partial <= (found := self._visit_regions(op, unsplit, partial)):
            partial &= found

    def _visit_regions(self, op: Op, unsplit: list[int], partial: set[int]) -> set[int]:
        """Visits the regions with the `partial` carries as partial sums. Returns those that end so.

        Carries are given by their positions among the op's results.
        """
        for j in unsplit:
            inner = [region.inputs[op.carries[j]] for region in op.regions]
            uses: list[Use] = [(op, op.carries[j]), (op.regions[0], j)]
            self._tie(uses, [*inner, op.outputs[j]], SUM if j in partial else None)
        for inner_op in (o for region in op.regions for o in region.ops):
            self.visit(inner_op)
        return {j for j in unsplit if self._can_defer(op.regions[0].outputs[j])}

    def _tie(self, uses: list[Use], values: list[Value], entry: Partial | None) -> None:
        """Gives all these uses and values the layout `entry`."""
        self.consumed.update(dict.fromkeys(uses, entry))
        self.produced.update(dict.fromkeys(values, entry))


class _ModelAxisSums(_PartialSums):
    """The policy for axes such as `tp`: reduce in the narrow dtype, which sends fewer bytes.

    A sum is reduced before a widening cast whose result has several uses, since it would have to be
    reduced right after that cast anyway. A reduce-scatter never waits for a cast.
    """

    def _can_carry(self, op: Op, operands: list[Value]) -> bool:
        widens = op.name == "convert_element_type" and op.outputs[0].nbytes > op.inputs[0].nbytes
        if widens and self.graph.use_counts[op.outputs[0]] > 1:
            return False
        return super()._can_carry(op, operands)

    def _widens_before_scatter(self, node: Node, choice: FactorChoice) -> bool:
        return False


class _MicroBatchSums(_PartialSums):
    """The policy for micro-batches, whose sums cannot be reduced inside a region.

    So a partial sum passes through every linear op, however many uses it has and whatever it is
    added to.
    """

    def _linear_groups(self, op: Op) -> Sequence[Collection[int]]:
        """The linear groups that cover all the partial operands. A constraint counts as linear."""
        groups = [{0}] if op.name == primitives.ANNOTATE else super()._linear_groups(op)
        terms = {i for i, value in enumerate(op.inputs) if self._can_defer(value)}
        return [group for group in groups if terms and terms <= set(group)]

    def _can_defer(self, value: Value) -> bool:
        return self.produced.get(value) == SUM

    def _can_carry(self, op: Op, operands: list[Value]) -> bool:
        return True

    def _region_result_entry(self, results: Sequence[Value]) -> Partial | None:
        """The first partial layout among `results`, which may also be a max or a min."""
        return next((x for x in map(self.produced.get, results) if isinstance(x, Partial)), None)

    def _find_partial_carries(self, op: Op, unsplit: list[int]) -> None:
        """Starts with no partial carries, and keeps adding those that the body makes partial."""
        partial: set[int] = set()
        while not (found := self._visit_regions(op, unsplit, partial)) <= partial:
            partial |= found
