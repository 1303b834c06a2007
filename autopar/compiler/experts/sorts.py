"""Finds the sorts of tokens by expert whose effect the step undoes.

Everything that follows from such a sort is checked. A value in sorted order may only meet others in
that order, row by row, until it is gathered or scattered back, or summed over its rows. The step
then gives the same results if the sort leaves every row where it is, provided that each ragged dot
still multiplies a row by its own expert.
"""

import collections
import dataclasses
import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from autopar.compiler.experts.indices import Follows, counts_experts, how_it_follows
from autopar.ir import primitives
from autopar.ir.constants import constant_producers, formula
from autopar.ir.dataflow import free_values
from autopar.ir.edit import Builder
from autopar.ir.program import Constant, Op, Value
from autopar.ir.value_numbering import first_equals, later_equals
from autopar.layout.placements import Partial, Split
from autopar.rewrites.uses import Uses
from autopar.rules.factor_map import factor_map
from autopar.rules.indexing import Lookup
from autopar.rules.registry import rule_for

RAGGED_DOT = "ragged_dot_general"
_REARRANGING = (
    "convert_element_type",
    "copy",
    primitives.IDENTITY,
    "reshape",
    "squeeze",
    "transpose",
)


@dataclasses.dataclass
class Routing:
    """One layer's sort, and what follows from it.

    Attributes:
        sorts: The sort, and any others with the same keys, such as its recomputation.
        dots: The ragged dots on its rows.
        rows: The values whose rows are in sorted order.
        fills: The masks that turn out to hold one number, whatever the order.
    """

    sorts: Sequence[Op]
    dots: list[Op] = dataclasses.field(default_factory=list)
    rows: set[Value] = dataclasses.field(default_factory=set)
    fills: dict[Value, Any] = dataclasses.field(default_factory=dict)


def find_routings(graph: Uses) -> Iterator[Routing]:
    """The routings among the program's own ops."""
    equals, groups = first_equals(graph.program), collections.defaultdict(list)
    for op in filter(_sorts_integers, graph.ops):
        groups[equals.get(op.inputs[0], op.inputs[0])].append(op)
    fixed = constant_producers(graph.program)
    copies = later_equals(equals)
    for sorts in groups.values():
        if len(sorts) == 1 or all(op.params["is_stable"] for op in sorts):
            tracker = _Tracker(graph, Routing(sorts), fixed, equals, copies)
            if tracker.run() and tracker.routing.dots:
                yield tracker.routing


def _sorts_integers(op: Op) -> bool:
    if op.name != "sort" or op.params["num_keys"] != 1:
        return False
    keys = op.inputs[0]
    return keys.ndim == 1 and keys.size > 1 and jnp.issubdtype(keys.dtype, np.integer)


def is_uniform(value: Value, producers: Mapping[Value, Op]) -> bool:
    """Whether all the rows of `value` are the same, since it was broadcast along them."""
    if not value.ndim or value.shape[0] == 1:
        return True
    if (op := producers.get(value)) is None:
        return False
    if op.name == "broadcast_in_dim" and 0 not in op.params["broadcast_dimensions"]:
        return True
    keeps_rows = op.name == "broadcast_in_dim" or op.name in primitives.ELEMENTWISE
    return keeps_rows and all(is_uniform(operand, producers) for operand in op.inputs)


class _Tracker:
    """Follows one routing through the program.

    Attributes:
        indices: The values that are functions of the permutation alone.
        index_producers: The op of each index and constant. A sort is replaced by a lookup in
            `order`, which stands for the permutation.
        tried: What each index does, once that was needed.
    """

    def __init__(
        self,
        graph: Uses,
        routing: Routing,
        fixed: Mapping[Value, Op],
        equals: Mapping[Value, Value],
        copies: Mapping[Value, Sequence[Value]],
    ) -> None:
        self.graph, self.routing, self.equals, self.copies = graph, routing, equals, copies
        self.fixed = fixed
        self.index_producers = dict(fixed)
        self.order = Value(routing.sorts[0].inputs[0].shape, np.dtype(np.int32))
        self.indices = set[Value]()
        self.tried: dict[Value, Follows] = {}

    def run(self) -> bool:
        """Fills in the routing. Returns whether the step's results are free of the order."""
        for op in self._readers():
            if op in self.routing.sorts:
                self._add_sort(op)
            elif all(value in self.indices or self._is_fixed(value) for value in op.inputs):
                self._add_indices([op])
            elif op.regions or not self._add(op):
                return False
        results = filter(self._is_tracked, self.graph.program.outputs)
        return not any(map(self._has_order, results))

    def _readers(self) -> Iterator[Op]:
        """The sorts, and the ops that read a tracked value, in program order.

        The caller must record each op's results before it asks for the next op.
        """
        graph, seen = self.graph, {*self.routing.sorts}
        pending = sorted(graph.position[op] for op in seen)
        while pending:
            yield (op := graph.ops[heapq.heappop(pending)])
            for value in filter(self._is_tracked, op.outputs):
                for user in graph.users[value]:
                    if user is not None and user not in seen:
                        seen.add(user)
                        heapq.heappush(pending, graph.position[user])

    def _is_tracked(self, value: Value) -> bool:
        return value in self.routing.rows or value in self.indices

    def _is_fixed(self, value: Value) -> bool:
        return isinstance(value, Constant) or value in self.fixed

    def _add_indices(self, ops: Sequence[Op]) -> None:
        """Records `ops`, of which the last computes indices."""
        self.index_producers.update({value: op for op in ops for value in op.outputs})
        self.indices.update(ops[-1].outputs)

    def _add_sort(self, op: Op) -> None:
        for operand, result in zip(op.inputs, op.outputs, strict=True):
            if self._is_fixed(operand):
                builder = Builder(op)
                taken = builder.call(lambda x, order: x[order], [operand, self.order])
                self._add_indices([*builder.ops, Op(primitives.IDENTITY, (taken,), (result,))])
            else:
                self.routing.rows.add(result)

    def _follows(self, value: Value) -> Follows:
        if value not in self.indices:
            return Follows.ORDER if value in self.routing.rows else Follows.NOTHING
        if value not in self.tried:
            of_order = formula(self.index_producers, [self.order], value)
            self.tried[value], fill = how_it_follows(of_order)
            if fill is not None:
                self.routing.fills[value] = fill
        return self.tried[value]

    def _has_order(self, value: Value) -> bool:
        return Follows.NOTHING not in self._follows(value)

    def _is_in_order(self, value: Value) -> bool:
        """Whether the sort permutes its rows, or they are all the same."""
        is_plain = not self._has_order(value)
        return Follows.ORDER in self._follows(value) or (
            is_plain and is_uniform(value, self.graph.producers)
        )

    def _add(self, op: Op) -> bool:
        """Records what `op` does with the order. Returns False if its result would depend on it."""
        if not any(map(self._has_order, op.inputs)):
            return True
        if op.name == RAGGED_DOT:
            self.routing.dots.append(op)
            return self._is_routed(op) and self._add_by_rows(op, op.inputs[:2])
        is_lookup = op.name == "gather" or op.name in primitives.SCATTERS
        if is_lookup and Follows.INVERSE in self._follows(op.inputs[1]):
            return self._add_inverse(op)
        if op.name == "scatter":  # Rows that go to distinct places may come in any order.
            lookup, wanted = Lookup.of(op), Follows.ORDER | Follows.DISTINCT
            is_distinct = wanted in self._follows(op.inputs[1]) or op.params["unique_indices"]
            are_rows = lookup.values[0] is lookup.indices[0] and all(
                map(self._is_in_order, op.inputs[1:])
            )
            return is_distinct and are_rows and not self._has_order(op.inputs[0])
        return self._add_by_rows(op, op.inputs)

    def _add_by_rows(self, op: Op, operands: Sequence[Value]) -> bool:
        """Whether `op` treats each row apart, or sums over them, by its sharding rule."""
        first = next((i for i, value in enumerate(operands) if self._has_order(value)), None)
        if first is None or not operands[first].ndim or (rule := rule_for(op)) is None:
            return False
        if (
            first == 0
            and op.name in ("gather", *primitives.SCATTERS)
            and 0 in Lookup.of(op).indexed
        ):
            return False
        factors = factor_map(rule)
        entries = factors.entries(factors.project(first, Split(0)))
        for value, entry in zip(operands, entries, strict=False):
            if entry == Split(0) and value.shape[0] == self.order.size:
                if not self._is_in_order(value):
                    return False
            elif isinstance(entry, Split) or self._has_order(value):
                return False
        for value, entry in zip(op.outputs, entries[len(op.inputs) :], strict=True):
            if entry == Split(0) and value.shape[0] == self.order.size:
                self.routing.rows.add(value)
            elif not isinstance(entry, Partial):
                return False
        return True

    def _add_inverse(self, op: Op) -> bool:
        """A gather that takes sorted rows back, or its transpose, which puts rows in order."""
        table, indices, *updates = op.inputs
        numbers = op.params["dimension_numbers"]
        # Fields 1 to 3 of a gather's or scatter's numbers: the collapsed, indexed and batch dims.
        picks_rows = tuple(numbers[1]) == tuple(numbers[2]) == (0,) and not numbers[3]
        if not picks_rows or table.shape[0] != self.order.size or not self._is_in_order(table):
            return False
        if updates:
            self.routing.rows.update(op.outputs)
        return indices.shape[-1] == 1 and not any(map(self._has_order, updates))

    def _is_routed(self, dot: Op) -> bool:
        """Whether the groups are the sort's experts, and the ragged dimension holds the rows."""
        numbers = dot.params["ragged_dot_dimension_numbers"]
        if rule_for(dot) is None or tuple(numbers.lhs_ragged_dimensions) != (0,):
            return False
        chosen = self.routing.sorts[0].inputs[0]
        while (op := self.graph.producers.get(chosen)) and op.name in _REARRANGING:
            if op.outputs[0].dtype.itemsize < 4 or op.inputs[0].dtype.kind not in "iu":
                break
            chosen = op.inputs[0]
        first = self.equals.get(chosen, chosen)
        same = [first, *self.copies[first]]
        sizes = formula(self.graph.producers, same, dot.inputs[2])
        read = free_values(sizes)
        if len(read) != 1 or read[0] not in same:
            return False
        return counts_experts(sizes.replace(inputs=(*read,)), self._may_be_negative(chosen))

    def _may_be_negative(self, value: Value) -> bool:
        """False for the positions that `top_k`, `argmax` or `argsort` give, and picks of them."""
        if isinstance(value, Constant):
            return bool(np.any(np.asarray(value.data) < 0))
        op = self.graph.producers.get(value)
        if op is None or value.dtype.kind == "u":
            return value.dtype.kind != "u"
        if op.name in ("argmax", "argmin", "iota") or (
            op.name == "top_k" and value is op.outputs[1]
        ):
            return False
        if op.name == "sort":
            return self._may_be_negative(op.inputs[op.outputs.index(value)])
        if op.name in (
            *_REARRANGING,
            "broadcast_in_dim",
            "concatenate",
            "rev",
            "select_n",
            "slice",
        ):
            operands = op.inputs[1:] if op.name == "select_n" else op.inputs  # Not the predicate.
            return any(map(self._may_be_negative, operands))
        return True
