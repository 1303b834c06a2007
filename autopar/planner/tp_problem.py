"""States the choice of layouts along a tensor-parallel axis as a `Problem` for the solver.

Weights, matmuls and embedding lookups are leaders. Each has a variable whose options are its
layouts, with option 0 replicated, and repeated layers share their variables. Every other op follows
the layout of its largest operand. Sharding starts only at weights, so the example and sequence
dimensions stay whole. The costs are the seconds of reshards and of matmuls left unsharded.
"""

import collections
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autopar.compiler.spmd.graph import Node
from autopar.compiler.spmd.partial_sums import can_carry_sum
from autopar.cost.time import Link, matmul_seconds, memory_seconds
from autopar.ir import primitives
from autopar.ir.program import Op, Value
from autopar.layout.placements import SUM, Entry, Split
from autopar.options.hardware import Hardware
from autopar.planner.analysis import Analysis, sent_share
from autopar.planner.solver import Problem
from autopar.rules.factor_map import FactorChoice, FactorMap

# A matmul with more than this share of the work must be sharded, and so must its weights.
_MUST_SPLIT = 0.02
# A fused weight, such as that of q, k and v, has at most this many parts.
_MOST_PARTS = 4
# Penalizes resharding a weight for its matmul. Only the weights' layouts go on to propagation,
# which shards a matmul as its weight is sharded.
_MOVING_A_WEIGHT = 1000
_LEADERS = primitives.MATMULS | {"gather", "scatter-add"}

_Entries = tuple[Entry, ...]
"""One tensor's layout along the axis, under each option of a variable."""


class _State(NamedTuple):
    """How a value is produced under each option of the variable that decides its layout.

    `mass` is its size before any broadcast, so that an op does not follow a broadcast bias.
    """

    variable: int
    entries: _Entries
    mass: int


class LayoutProblem:
    """Builds the problem for an axis of `devices`, beside `replicas` that share the batch.

    Attributes:
        weights: For each input index in `free`, its variable and its layout under each option.
    """

    def __init__(
        self, analysis: Analysis, free: list[int], devices: int, replicas: int, hardware: Hardware
    ) -> None:
        self._analysis, self._devices, self._replicas = analysis, devices, replicas
        self._hardware, self._parts = hardware, _fused_parts(analysis)
        self._variables: dict[Hashable, int] = {}
        self._own: list[np.ndarray] = []
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._states: dict[Value, _State | None] = {}
        self._consumed: dict[Node, tuple[int, Sequence[_Entries]]] = {}
        self._followed: dict[Hashable, list[_Entries]] = {}
        self._work: dict[int, float] = collections.defaultdict(float)
        self._weights_of: dict[int, set[int]] = collections.defaultdict(set)
        self.weights = {i: self._add_weight(i) for i in free}
        links = [node for node in analysis.graph.nodes if node.op is None and node.uses]
        inputs = set(analysis.input_nodes)
        self._links = {v: node for node in links if node not in inputs for v in node.results}
        for op, node in analysis.graph.node_of.items():
            (self._lead if op.name in _LEADERS else self._follow)(node)
        for value in self._links:
            self._state(value)

    def problem(self, link: Link) -> Problem:
        """The costs, with reshards priced on `link`."""
        own, total = [costs.copy() for costs in self._own], sum(self._work.values())
        for variable, work in self._work.items():
            if work > _MUST_SPLIT * total:
                for heavy in (variable, *self._weights_of[variable]):
                    own[heavy][0] = math.inf
        pairs: dict[tuple[int, int], np.ndarray] = {}
        for (u, produced, v, consumed), (count, nbytes) in self._edges().items():
            sent = np.array([[sent_share(a, b, self._devices) for b in consumed] for a in produced])
            costs = link.seconds(sent * nbytes, count * (sent > 0))
            if u in self._weights_of.get(v, ()):
                costs *= [[_weight_penalty(a, b) for b in consumed] for a in produced]
            if u == v:
                own[u] += costs.diagonal()
            elif costs.any():
                key, costs = ((u, v), costs) if u < v else ((v, u), costs.T)
                pairs[key] = pairs.get(key, 0) + costs
        return Problem(own, pairs)

    def _edges(self) -> dict[tuple[int, _Entries, int, _Entries], list[float]]:
        """The count and the total bytes of the values that may need a reshard.

        The key is the producer's variable and layouts, then the consumer's variable and layouts.
        """
        edges: dict[Any, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
        analysis, seen = self._analysis, set()
        for node in analysis.graph.nodes:
            variable, needs = self._consumed.get(node, (None, ()))
            for i, (value, (user, _)) in enumerate(zip(node.operands, node.uses, strict=True)):
                if (state := self._states.get(value)) is None or (node.op is None and not needs):
                    continue
                # A node without a variable needs its operands replicated.
                replicated = state.variable, (None,) * len(state.entries)
                own = (variable, needs[i]) if needs else replicated
                if (value, own) not in seen and own != state[:2]:
                    seen.add((value, own))
                    edge = edges[state.variable, state.entries, *own]
                    edge[0] += analysis.times[user]
                    edge[1] += analysis.times[user] * value.nbytes * self._share(value)
        return edges

    def _share(self, *values: Value) -> float:
        """The fraction of an op's values that one replica handles."""
        return 1 if self._analysis.by_example.isdisjoint(values) else 1 / self._replicas

    def _variable(self, key: Hashable, options: int) -> int:
        """The variable for `key`, which is created on first use."""
        if key not in self._variables:
            self._variables[key] = len(self._own)
            self._own.append(np.zeros(options))
        return self._variables[key]

    def _add_weight(self, index: int) -> tuple[int, _Entries]:
        """Gives a weight its variable, shared by those whose paths differ only in their numbers."""
        node, leaf = self._analysis.input_nodes[index], self._analysis.boundary.leaves[index]
        (value,), devices = node.results, self._devices
        # Only a long dimension, such as a vocabulary, is worth padding.
        dims = [d for d, n in enumerate(value.shape) if n % devices == 0 or n > 64 * devices]
        entries = (None, *map(Split, dims))
        variable = self._variable((re.sub(r"\d+", "", leaf.path), value.shape), len(entries))
        # A small cost of replication breaks ties in favour of sharding, which saves memory.
        self._own[variable][0] += 1e-3 * memory_seconds(self._hardware, value.nbytes)
        self._states[value] = _State(variable, entries, value.size)
        self._consumed[node] = variable, [entries] * len(node.uses)
        return variable, entries

    def _state(self, value: Value) -> _State | None:
        """A value's state. `None` means that it derives from no weight, so any shard is free."""
        if value not in self._states and value in self._links:
            self._states.update(dict.fromkeys(self._links[value].results))
            self._follow(self._links[value])
        return self._states.get(value)

    def _lead(self, node: Node) -> None:
        """Gives a leader its variable, with an option for each split that an operand can offer."""
        op, factors = node.op, node.factors
        assert op is not None
        offered: dict[FactorChoice | None, None] = {}
        for i, state in enumerate(map(self._state, node.operands)):
            for split in (e for e in (state.entries if state else ()) if isinstance(e, Split)):
                size = node.operands[i].shape[split.dim]
                parts = self._parts.get(size, ()) if split.outer == 1 else ()
                for outer in (split.outer, *parts):
                    offered[self._project(factors, i, Split(split.dim, outer))] = None
        rows = sorted((factors.entries(choice) for choice in offered if choice), key=repr)
        options = tuple(zip(factors.entries(None), *rows, strict=True))
        place = op.struct_name, op.role, op.name, tuple(v.shape for v in node.values), options
        self._seen[place] += 1
        key = re.sub(r"_?\d+", "", op.struct_name), place[1:], self._seen[place]
        variable = self._variable(key, 1 + len(rows))
        if rows and op.name in primitives.MATMULS:
            seconds = matmul_seconds(self._hardware, op)
            seconds *= self._analysis.times[op] * self._share(*node.values)
            self._own[variable][0] += seconds * (1 - 1 / self._devices)
            batch_dependent = self._analysis.kinds.batch_dependent
            if weights := [value for value in node.operands if value not in batch_dependent]:
                self._work[variable] += seconds
                states = filter(None, map(self._states.get, weights))
                self._weights_of[variable].update(s.variable for s in states if any(s.entries))
        self._record(node, variable, options, math.inf)

    def _follow(self, node: Node) -> None:
        """Derives a node's layouts from its largest operand that is not always replicated."""
        # A link follows only its first operand, since a carry's next value is produced later.
        states = [self._state(value) for value in node.operands[: None if node.op else 1]]
        known = [(i, state) for i, state in enumerate(states) if state and any(state.entries)]
        if not known or _is_closed(node.op):
            return
        index, state = max(known, key=lambda pair: pair[1].mass)
        carried = self._linear_operands(node, index) if SUM in state.entries else ()
        key = node.factors, index, state.entries, carried
        if key not in self._followed:
            rows = [self._row(node, index, entry, carried) for entry in state.entries]
            self._followed[key] = list(zip(*rows, strict=True))
        self._record(node, state.variable, self._followed[key], state.mass)

    def _row(self, node: Node, index: int, entry: Entry, carried: Sequence[int]) -> list[Entry]:
        """The layouts of a node's operands and results if operand `index` is `entry`."""
        if entry == SUM and carried:
            operands = [SUM if i in carried else None for i in range(len(node.uses))]
            return [*operands, *[SUM] * len(node.results)]
        choice = self._project(node.factors, index, entry) if isinstance(entry, Split) else None
        return node.factors.entries(choice)

    def _linear_operands(self, node: Node, index: int) -> tuple[int, ...]:
        """The operands, `index` among them, whose partial sums can pass through the op."""

        def is_sum(value: Value) -> bool:
            state = self._states.get(value)
            return state is not None and SUM in state.entries

        graph = self._analysis.graph
        for group in node.factors.rule.linear_in:
            operands = [node.operands[i] for i in group]
            if index in group and can_carry_sum(graph, operands, node.results, is_sum):
                return tuple(group)
        return ()

    def _project(self, factors: FactorMap, tensor: int, split: Split) -> FactorChoice | None:
        """The factor that a split of one tensor shards, unless it neither divides nor can pad."""
        choice = factors.project(tensor, split)
        if choice is None or choice.factor.size % (choice.outer * self._devices) == 0:
            return choice
        is_long = choice.outer == 1 and choice.factor.size > 64 * self._devices
        return choice if is_long and factors.can_pad(choice.factor) else None

    def _record(self, node: Node, variable: int, options: Sequence[_Entries], mass: float) -> None:
        """Stores the layouts in which a node consumes its operands and produces its results."""
        self._consumed[node] = variable, options[: len(node.uses)]
        for value, entries in zip(node.results, options[len(node.uses) :], strict=True):
            self._states[value] = _State(variable, entries, int(min(mass, value.size)))


def _weight_penalty(produced: Entry, consumed: Entry) -> int:
    """The factor on the cost of a reshard between a weight and the matmul that reads it."""
    if not isinstance(produced, Split):
        return 1
    return 1 if isinstance(consumed, Split) and consumed.dim == produced.dim else _MOVING_A_WEIGHT


def _is_closed(op: Op | None) -> bool:
    """Whether the op is a sharding constraint that lets no other axis shard its value."""
    return op is not None and op.name == primitives.ANNOTATE and not op.params["constraint"].is_open


def _fused_parts(analysis: Analysis) -> dict[int, list[int]]:
    """For each dimension size that the step splits into a few parts, the numbers of parts.

    A fused q, k, v projection of width 2304 gives {2304: [3]}.
    """
    found = collections.defaultdict(set)
    for op, node in analysis.graph.node_of.items():
        if op.name in ("split", "reshape"):
            for dim in node.factors.tensors[0]:
                if len(dim) > 1 and dim[0].size <= _MOST_PARTS:
                    found[math.prod(factor.size for factor in dim)].add(dim[0].size)
    return {size: sorted(parts) for size, parts in found.items()}
