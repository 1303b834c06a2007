"""Spreads the split along one mesh axis through a graph, in both directions."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping

from autopar.compiler.spmd.graph import LayoutGraph, Node
from autopar.ir import primitives
from autopar.ir.dataflow import dependents, draws
from autopar.ir.program import Value
from autopar.layout.placements import Entry, Partial, Split, are_contiguous, divide_evenly
from autopar.rules.factor_map import FactorChoice
from autopar.rules.indexing import indexed_dims


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of a mesh, or with no name, the micro-batches. Those cannot be padded."""

    name: str | None
    size: int


Choices = Mapping[Node, FactorChoice | None]


class Propagation:
    """A worklist that decides each node at most once. Conflicts are left for reshards.

    Args:
        graph: The program.
        axis: The axis to spread.
        taken: The choices of other axes, which this one must fit in with.
        flowing: The values that depend on the batch. The others are weights, which stay put.
    """

    def __init__(
        self,
        graph: LayoutGraph,
        axis: Axis,
        taken: Mapping[Axis, Choices],
        batch_dependent: Collection[Value],
    ) -> None:
        self.graph = graph
        self.axis = axis
        self._taken = taken
        self._batch_dependent = batch_dependent
        self.choices: dict[Node, FactorChoice | None] = {}
        self._seeds: set[Node] = set()
        self._hints: dict[Value, Split] = {}
        self._resumed: set[Value] = set()
        self._queue: list[tuple[int, int, Node]] = []
        self._order = itertools.count()

    def constrain(self, splits: Mapping[Node, Split | None]) -> None:
        """Decides nodes that are still open by the split of their results. Nothing spreads yet."""
        for node, split in splits.items():
            if node not in self.choices:
                self.choices[node] = split and node.factors.project(len(node.values) - 1, split)
                self._seeds.add(node)

    def propagate_batch(self, seeds: Iterable[Node]) -> None:
        """Spreads a split of the batch, heeding no hints but its own."""
        earlier, self._hints = self._hints, {}
        # Looking up examples by position would leave them unsplit from there on.
        self._run(seeds, lookups=False, resumes=lambda value: True)
        self._propagate_noise()
        self._hints = earlier | self._hints

    def _propagate_noise(self) -> None:
        """Splits the matmuls that the batch never meets, but that work on a batch of noise."""
        matmuls = [node for op, node in self.graph.node_of.items() if op.name in primitives.MATMULS]
        if all(node in self.choices for node in matmuls):
            return
        found = ((v, self._hints.get(v)) for node in matmuls for v in node.operands[:1])
        splits = {value.shape[:1]: split for value, split in found if split and split.dim == 0}
        noisy = dependents(self.graph.program, draws(self.graph.program, splits))
        for node in matmuls:
            rows = node.operands[0].shape[:1]
            if node not in self.choices and node.operands[0] in noisy and rows in splits:
                self._hint(node.operands[0], splits[rows])
                self._run((), lookups=False, resumes=lambda value: True)

    def propagate(self, seeds: Iterable[Node], resumes: Collection[Value] = ()) -> None:
        """Spreads the splits of decided nodes. That of a value in `resumes` outlasts a slice."""
        self._run(seeds, lookups=True, resumes=resumes.__contains__)

    def propagate_from(self, splits: Mapping[Value, Split]) -> None:
        """Spreads from values that will have these splits, whatever their nodes choose."""
        self._resumed.update(splits)
        for value, split in splits.items():
            self._hint(value, split)
        self.propagate(())

    def propagate_near_weights(self, seeds: Iterable[Node]) -> None:
        """Spreads the splits of weights through their matmuls, and no further than the next."""
        self._run(seeds, lookups=False, resumes=lambda value: False, near_weights=True)

    def _run(
        self,
        seeds: Iterable[Node],
        lookups: bool,
        resumes: Callable[[Value], bool],
        near_weights: bool = False,
    ) -> None:
        for node in seeds:
            self._hint_values_of(node, again=True)
        blocked: collections.deque[Node] = collections.deque()
        while self._queue or blocked:
            if not self._queue:
                self._resume(blocked.popleft(), resumes)
                continue
            *_, node = heapq.heappop(self._queue)
            if node in self.choices or (near_weights and self._is_past_weights(node)):
                continue
            if choice := self._choose(node, lookups):
                self.choices[node] = choice
                self._hint_values_of(node)
            elif node.op:
                blocked.append(node)

    def _is_past_weights(self, node: Node) -> bool:
        """Whether a matmul neither uses a split weight, nor lies between two that do."""
        hinted = [value for value in node.values if value in self._hints]
        is_near = len(hinted) > 1 or any(value not in self._batch_dependent for value in hinted)
        return node.factors.rule.reduce is not None and not is_near

    def _hint_values_of(self, node: Node, again: bool = False) -> None:
        for value, entry in zip(node.values, self._entries(node), strict=True):
            if isinstance(entry, Split) and (again or value not in self._hints):
                self._hint(value, entry)

    def _hint(self, value: Value, split: Split) -> None:
        if value not in self.graph.neighbours:
            return
        self._hints.setdefault(value, split)
        for node in self.graph.neighbours[value]:
            if node not in self.choices:
                # Ops that only pass a layout on go first, so that the others choose informed.
                priority = node.factors.rule.reduce is not None
                heapq.heappush(self._queue, (priority, next(self._order), node))

    def _resume(self, node: Node, resumes: Callable[[Value], bool]) -> None:
        """After an op that mixes examples, such as a shuffle, splits its results again."""
        if node in self.choices or node.op is None:
            return
        for operand in filter(resumes, node.operands):
            if (split := self._hints.get(operand)) is None:
                continue
            # A sequence stays one when its ends are cut or extended, as `tokens[:, 1:]` does.
            may_resize = split.dim > 0 and node.op.name in primitives.RESIZING
            same = split.dim if may_resize else split.dim + 1
            for result in node.results:
                if result.shape[:same] == operand.shape[:same] and result not in self._hints:
                    self._resumed.add(result)
                    self._hint(result, split)

    def _choose(self, node: Node, lookups: bool) -> FactorChoice | None:
        name, factors = self.axis.name, node.factors
        if name and any(mesh.axis_size(name) != self.axis.size for mesh in node.meshes):
            return None
        hints = [self._hints.get(value) for value in node.values]
        offered = dict.fromkeys(factors.project(i, hint) for i, hint in enumerate(hints) if hint)
        candidates = [
            choice
            for choice in offered
            if choice and self._fits(node, choice) and self._may_index(node, choice, lookups)
        ]

        def elements_moved(choice: FactorChoice) -> list[int]:
            moved = [0, 0]  # Of weights, which count first, and of the rest.
            for value, hint, entry in zip(node.values, hints, factors.entries(choice), strict=True):
                if isinstance(entry, Partial) or (hint and hint != entry):
                    is_weight = hint and value not in self._batch_dependent
                    moved[0 if is_weight else 1] += value.size
            return moved

        if len(candidates) > 1:
            return min(candidates, key=elements_moved)
        return candidates[0] if candidates else None

    def _may_index(self, node: Node, choice: FactorChoice, lookups: bool) -> bool:
        """Whether `choice` is allowed, if it makes the op ask where its piece lies."""
        start = node.factors.starts[choice.factor].get(0)
        if node.op is None or start is None or start.dim not in indexed_dims(node.op):
            return True
        return self.axis.name is not None and (lookups or node.op.name in primitives.MATMULS)

    def can_change(self, node: Node, choice: FactorChoice) -> bool:
        """Whether a node that has been decided could make this choice instead."""
        return node not in self._seeds and self._fits(node, choice)

    def _fits(self, node: Node, choice: FactorChoice) -> bool:
        spans = [(choice.outer, self.axis.size)]
        for axis, choices in self._taken.items():
            if axis != self.axis and (other := choices.get(node)) and other.factor is choice.factor:
                spans.append((other.outer, axis.size))
        if divide_evenly(choice.factor.size, spans):
            return True
        is_mesh_axis = bool(self.axis.name)
        return is_mesh_axis and are_contiguous(spans) and node.factors.can_pad(choice.factor)

    def _entries(self, node: Node) -> list[Entry]:
        return node.factors.entries(self.choices.get(node))

    def undo_needless(self) -> None:
        """Replicates what is made from replicated values, if a user would have to gather it."""
        kept = self._worth_sharding()
        pending = [node for node, choice in self.choices.items() if choice and node not in kept]
        while pending:
            node = pending.pop()
            if self.choices.get(node) and node not in kept and not self._matches_consumers(node):
                del self.choices[node]
                pending += [n for v in node.operands for n in self.graph.neighbours.get(v, ())]

    def _worth_sharding(self) -> set[Node]:
        """The nodes whose split saves real work, or comes to them from an input."""
        inputs = set(self.graph.program.inputs)
        kept = {
            node
            for node, choice in self.choices.items()
            if choice
            and (
                node in self._seeds
                or (node.op and node.op.name in primitives.MATMULS)
                or not inputs.isdisjoint(node.results)
                or not self._resumed.isdisjoint(node.operands)
            )
        }
        pending = list(kept)
        while pending:
            for value in pending.pop().results:
                for user in self.graph.neighbours.get(value, ()):
                    if user not in kept and self.choices.get(user) and value in user.operands:
                        kept.add(user)
                        pending.append(user)
        return kept

    def _matches_consumers(self, node: Node) -> bool:
        for value, produced in zip(
            node.results, self._entries(node)[len(node.uses) :], strict=True
        ):
            for user in self.graph.neighbours[value]:
                consumed = zip(user.operands, self._entries(user), strict=False)
                if any(operand is value and entry != produced for operand, entry in consumed):
                    return False
        return True
