"""Spreads the split along one mesh axis through a graph, in both directions."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Iterable, Mapping

from autopar.ir import names
from autopar.ir.program import Value
from autopar.layout.placements import Entry, Partial, Split, are_contiguous, divide_evenly
from autopar.rules.indexing import indexed_dims
from autopar.spmd.factor_map import Choice
from autopar.spmd.graph import Graph, Node


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of a mesh, or with no name, the micro-batches. Those cannot be padded."""

    name: str | None
    size: int


Choices = Mapping[Node, Choice | None]


def propagate(
    graph: Graph,
    axis: Axis,
    *,
    batch: Mapping[Node, Split | None],
    pinned: Mapping[Node, Split | None],
    taken: Mapping[Axis, Choices],
) -> Choices:
    """Chooses the factor that `axis` splits at each node.

    Args:
        graph: The program.
        axis: The axis to spread.
        batch: Nodes whose split divides examples. They spread first.
        pinned: Other nodes whose results' split is given.
        taken: The choices of the axes that have already spread.
    """
    state = _Propagation(graph, axis, taken)
    for node, split in {**pinned, **batch}.items():
        state.choices[node] = split and node.factors.project(len(node.values) - 1, split)
    state.spread(batch, holds_examples=True)
    state.spread(pinned, holds_examples=False)
    state.undo_needless({*batch, *pinned})
    return state.choices


class _Propagation:
    """A worklist that decides each node at most once. Conflicts are left for reshards."""

    def __init__(self, graph: Graph, axis: Axis, taken: Mapping[Axis, Choices]) -> None:
        self.graph, self.axis, self.taken = graph, axis, taken
        self.choices: dict[Node, Choice | None] = {}
        self.hints: dict[Value, Split] = {}
        self.resumed: set[Value] = set()
        self.queue: list[tuple[int, int, Node]] = []
        self.order = itertools.count()

    def spread(self, seeds: Iterable[Node], holds_examples: bool) -> None:
        for node in seeds:
            self._announce(node)
        blocked: collections.deque[Node] = collections.deque()
        while self.queue or blocked:
            if not self.queue:
                self._resume(blocked.popleft())
                continue
            *_, node = heapq.heappop(self.queue)
            if node in self.choices:
                continue
            # Looking up examples by position would leave them unsplit from there on.
            if choice := self._choose(node, lookups=not holds_examples):
                self.choices[node] = choice
                self._announce(node)
            elif holds_examples and node.op:
                blocked.append(node)

    def _announce(self, node: Node) -> None:
        for value, entry in zip(node.values, self._entries(node), strict=True):
            if isinstance(entry, Split):
                self._hint(value, entry)

    def _hint(self, value: Value, split: Split) -> None:
        if value in self.hints or value not in self.graph.neighbours:
            return
        self.hints[value] = split
        for node in self.graph.neighbours[value]:
            if node not in self.choices:
                # Ops that only pass a layout on go first, so that the others choose informed.
                turn = node.factors.rule.reduce is not None
                heapq.heappush(self.queue, (turn, next(self.order), node))

    def _resume(self, node: Node) -> None:
        """After an op that mixes examples, such as a shuffle, splits its results again."""
        if node in self.choices:
            return
        for operand in node.operands:
            if split := self.hints.get(operand):
                leading = operand.shape[: split.dim + 1]
                for result in node.results:
                    if result.shape[: split.dim + 1] == leading and result not in self.hints:
                        self.resumed.add(result)
                        self._hint(result, split)

    def _choose(self, node: Node, lookups: bool) -> Choice | None:
        name, factors = self.axis.name, node.factors
        if name and any(mesh.axis_size(name) != self.axis.size for mesh in node.meshes):
            return None
        hints = [self.hints.get(value) for value in node.values]
        offered = dict.fromkeys(factors.project(i, hint) for i, hint in enumerate(hints) if hint)
        candidates = [
            choice
            for choice in offered
            if choice and self._fits(node, choice) and (lookups or not _is_lookup(node, choice))
        ]

        def elements_moved(choice: Choice) -> int:
            return sum(
                value.size
                for value, hint, entry in zip(
                    node.values, hints, factors.entries(choice), strict=True
                )
                if isinstance(entry, Partial) or (hint and hint != entry)
            )

        if len(candidates) > 1:
            return min(candidates, key=elements_moved)
        return candidates[0] if candidates else None

    def _fits(self, node: Node, choice: Choice) -> bool:
        spans = [(choice.outer, self.axis.size)]
        for axis, choices in self.taken.items():
            if (other := choices.get(node)) and other.factor is choice.factor:
                spans.append((other.outer, axis.size))
        if divide_evenly(choice.factor.size, spans):
            return True
        return (
            bool(self.axis.name) and are_contiguous(spans) and node.factors.can_pad(choice.factor)
        )

    def _entries(self, node: Node) -> list[Entry]:
        return node.factors.entries(self.choices.get(node))

    def undo_needless(self, seeds: set[Node]) -> None:
        """Replicates what is made from replicated values, if a user would have to gather it."""
        rooted = self._rooted(seeds)
        pending = [node for node, choice in self.choices.items() if choice and node not in rooted]
        while pending:
            node = pending.pop()
            if self.choices.get(node) and node not in rooted and not self._suits_users(node):
                del self.choices[node]
                pending += [n for v in node.operands for n in self.graph.neighbours.get(v, ())]

    def _rooted(self, seeds: set[Node]) -> set[Node]:
        """The nodes whose split saves real work, or comes to them from an input."""
        inputs = set(self.graph.program.inputs)
        rooted = {
            node
            for node, choice in self.choices.items()
            if choice
            and (
                node in seeds
                or (node.op and node.op.name in names.MATMULS)
                or not inputs.isdisjoint(node.results)
                or not self.resumed.isdisjoint(node.operands)
            )
        }
        pending = list(rooted)
        while pending:
            for value in pending.pop().results:
                for user in self.graph.neighbours.get(value, ()):
                    if user not in rooted and self.choices.get(user) and value in user.operands:
                        rooted.add(user)
                        pending.append(user)
        return rooted

    def _suits_users(self, node: Node) -> bool:
        for value, made in zip(node.results, self._entries(node)[len(node.uses) :], strict=True):
            for user in self.graph.neighbours[value]:
                wanted = zip(user.operands, self._entries(user), strict=False)
                if any(operand is value and entry != made for operand, entry in wanted):
                    return False
        return True


def _is_lookup(node: Node, choice: Choice) -> bool:
    start = node.factors.starts[choice.factor].get(0)
    return bool(node.op and start and start.dim in indexed_dims(node.op))
