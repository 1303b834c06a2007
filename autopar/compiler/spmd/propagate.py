"""Propagates the sharding along one mesh axis through the graph, forwards and backwards.

Nodes with a sharding constraint are decided first. A decided node leaves a hint on each value that
it shards, and the value's other nodes then choose a factor that agrees with their hints. In `y = x
@ w`, a hint on the rows of `x` makes the matmul shard m, which hints the rows of `y`.
"""

import collections
import dataclasses
import heapq
import itertools
import math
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
    """A mesh axis, or with `name=None`, the micro-batch axis. Only mesh axes allow padding."""

    name: str | None
    size: int
    role: str | None = dataclasses.field(default=None, compare=False)


Choices = Mapping[Node, FactorChoice | None]
"""The factor that one axis shards at each decided node. `None` is replicated."""


class Propagation:
    """The worklist for one axis. A node keeps its first choice, and conflicts become reshards.

    The result is in `choices`. A node that is missing there is undecided, and ends up replicated.

    Args:
        graph: The program.
        axis: The axis to propagate along.
        taken: The choices of other axes, which this one must be compatible with.
        batch_dependent: The values that depend on the batch. The others count as weights, which are
            resharded only as a last resort.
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
        self._seeds: set[Node] = set()  # The nodes decided by `constrain`.
        self._hints: dict[Value, Split] = {}
        # Values that are sharded though their producer is not, such as `tokens[:, 1:]` along cp.
        self._resumed: set[Value] = set()
        self._queue: list[tuple[int, int, Node]] = []  # A heap of (priority, arrival, node).
        self._order = itertools.count()

    def constrain(self, splits: Mapping[Node, Split | None]) -> None:
        """Decides each undecided node by the sharding of its last result. `None` is replicated.

        Nothing is propagated until the nodes are passed to one of the `propagate` methods.
        """
        for node, split in splits.items():
            if node not in self.choices:
                self.choices[node] = split and node.factors.project(len(node.values) - 1, split)
                self._seeds.add(node)

    def propagate_batch(self, seeds: Iterable[Node]) -> None:
        """Propagates the batch's sharding from `seeds`, ignoring the hints of earlier calls."""
        earlier, self._hints = self._hints, {}
        # No lookups: a gather from the sharded batch, as in `x[permutation]`, would give a partial
        # sum, and the examples would be unsharded from there on.
        self._run(seeds, lookups=False, resumes=lambda value: True)
        self._propagate_noise()
        self._hints = earlier | self._hints

    def _propagate_noise(self) -> None:
        """Shards the matmuls that work on a batch of random noise, as a GAN's generator does.

        Propagation from the batch may never reach them. They are recognised by a left operand that
        comes from a random array, and has as many rows as that of a matmul with sharded rows.
        """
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
        """Propagates the shardings of the decided nodes `seeds` as far as they reach.

        Values in `resumes` are sharded again after a slice such as `tokens[:, 1:]`.
        """
        self._run(seeds, lookups=True, resumes=resumes.__contains__)

    def propagate_from(self, splits: Mapping[Value, Split]) -> None:
        """Propagates from values that will have these shardings, whatever their nodes choose."""
        self._resumed.update(splits)
        for value, split in splits.items():
            self._hint(value, split)
        self.propagate(())

    def keep_readers_sharded(self, values: Iterable[Value]) -> None:
        """Exempts from `undo_needless` the readers of values that are not free to have whole."""
        self._resumed.update(values)

    def propagate_near_weights(self, seeds: Iterable[Node]) -> None:
        """Propagates weights' shardings through their matmuls, stopping at the next other matmul.

        This shards an MoE layer's experts by expert, and leaves the layers around them to the
        batch.
        """
        self._run(seeds, lookups=False, resumes=lambda value: False, near_weights=True)

    def _run(
        self,
        seeds: Iterable[Node],
        lookups: bool,
        resumes: Callable[[Value], bool],
        near_weights: bool = False,
    ) -> None:
        """Decides queued nodes until none is left, starting with the neighbours of `seeds`.

        Args:
            seeds: Nodes that are already decided.
            lookups: Whether a gather or scatter may shard the dimension that it indexes into.
            resumes: Whether a value's sharding continues behind an op that cannot keep it. This is
                tried only when the queue is empty, so that ordinary hints come first.
            near_weights: Whether to skip the nodes for which `_is_past_weights` holds.
        """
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
                self._resume_after_lookup(node)
            elif node.op:
                blocked.append(node)

    def _is_past_weights(self, node: Node) -> bool:
        """Whether a matmul or reduction has no sharded weight, and at most one hinted value.

        One with two hinted values lies between ops that are already sharded, and may join them.
        """
        hinted = [value for value in node.values if value in self._hints]
        is_near = len(hinted) > 1 or any(value not in self._batch_dependent for value in hinted)
        return node.factors.rule.reduce is not None and not is_near

    def _hint_values_of(self, node: Node, again: bool = False) -> None:
        """Hints the values that a decided node shards.

        With `again`, values that already have a hint queue their nodes once more.
        """
        for value, entry in zip(node.values, self._entries(node), strict=True):
            if isinstance(entry, Split) and (again or value not in self._hints):
                self._hint(value, entry)

    def _hint(self, value: Value, split: Split) -> None:
        """Suggests `split` for `value`, unless it has a hint, and queues its undecided nodes."""
        if value not in self.graph.neighbours:
            return
        self._hints.setdefault(value, split)
        for node in self.graph.neighbours[value]:
            if node not in self.choices:
                # Matmuls and reductions go last, so that they have all their hints when choosing.
                priority = node.factors.rule.reduce is not None
                heapq.heappush(self._queue, (priority, next(self._order), node))

    def _resume(self, node: Node, resumes: Callable[[Value], bool]) -> None:
        """Continues a sharding behind an op that cannot run sharded, such as a shuffle of examples.

        A result takes an operand's hint if their shapes agree up to the sharded dimension.
        """
        if node in self.choices or node.op is None:
            return
        for operand in filter(resumes, node.operands):
            if (split := self._hints.get(operand)) is None:
                continue
            # Slicing or padding may change a sequence's length, as `tokens[:, 1:]` does. The batch
            # dimension must keep its size.
            may_resize = split.dim > 0 and node.op.name in primitives.RESIZING
            same = split.dim if may_resize else split.dim + 1
            for result in node.results:
                if result.shape[:same] == operand.shape[:same] and result not in self._hints:
                    self._resumed.add(result)
                    self._hint(result, split)

    def _resume_after_lookup(self, node: Node) -> None:
        """Gives the rows from a sharded table the sharding of their indices, as along a sequence.

        Their partial sums are then reduce-scattered, and the ops after them stay sharded.
        """
        if (
            not node.op
            or node.op.name != "gather"
            or not (hint := self._hints.get(node.operands[1]))
        ):
            return
        split = node.factors.entries(node.factors.project(1, hint))[-1]
        if isinstance(self._entries(node)[-1], Partial) and isinstance(split, Split):
            self._resumed.add(node.results[0])
            self._hint(node.results[0], split)

    def _choose(self, node: Node, lookups: bool) -> FactorChoice | None:
        """Picks the factor to shard at `node` among those that its hints suggest, if any is valid.

        If there are several, it takes the one that reshards the fewest elements of weights, and
        then the fewest other elements. A partial result counts as resharded.
        """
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
            moved = [0, 0]  # Elements of weights, then of everything else.
            for value, hint, entry in zip(node.values, hints, factors.entries(choice), strict=True):
                if isinstance(entry, Partial) or (hint and hint != entry):
                    is_weight = hint and value not in self._batch_dependent
                    moved[0 if is_weight else 1] += value.size
            return moved

        if len(candidates) > 1:
            return min(candidates, key=elements_moved)
        return candidates[0] if candidates else None

    def _may_index(self, node: Node, choice: FactorChoice, lookups: bool) -> bool:
        """Whether `choice` is allowed, in case it shards a dimension that the op indexes into.

        The op then has to know its shard's offset (see lower_gather.py), which only a mesh axis
        provides. A ragged dot may always do that, and a gather or scatter only with `lookups`.
        """
        start = node.factors.starts[choice.factor].get(0)
        if node.op is None or start is None or start.dim not in indexed_dims(node.op):
            return True
        return self.axis.name is not None and (lookups or node.op.name in primitives.MATMULS)

    def yield_to_constraints(self, constrained: Iterable[Node]) -> None:
        """Undoes this axis's choice at each node where another's constraint takes the same place.

        A constraint such as `P("tp", UNCONSTRAINED)` leaves `dp` free, and `dp` propagates first.
        """
        for node in constrained:
            choice = self.choices.get(node)
            if choice and node not in self._seeds and not self._fits(node, choice):
                del self.choices[node]

    def can_change(self, node: Node, choice: FactorChoice) -> bool:
        """Whether a decided node could switch to `choice`. A constrained node cannot."""
        return node not in self._seeds and self._fits(node, choice)

    def _fits(self, node: Node, choice: FactorChoice) -> bool:
        """Whether this axis can shard the chosen factor, along with the other axes that shard it.

        Either they divide it evenly, or the shards are contiguous and the op allows padding.
        """
        if node.op and choice.factor is node.exchanged:
            return node.op.params["box"].exchange.role == self.axis.role and self._is_next(
                node, choice
            )
        spans = [(choice.outer, self.axis.size)]
        for axis, choices in self._taken.items():
            if axis != self.axis and (other := choices.get(node)) and other.factor is choice.factor:
                spans.append((other.outer, axis.size))
        if divide_evenly(choice.factor.size, spans):
            return True
        is_mesh_axis = bool(self.axis.name)
        return is_mesh_axis and are_contiguous(spans) and node.factors.can_pad(choice.factor)

    def _is_next(self, node: Node, choice: FactorChoice) -> bool:
        """Whether this axis directly follows the others on the factor, so no shard is strided."""
        theirs = {axis: choices.get(node) for axis, choices in self._taken.items()}
        sizes = (axis.size for axis, x in theirs.items() if x and x.factor is choice.factor)
        return choice.outer == math.prod(sizes)

    def _entries(self, node: Node) -> list[Entry]:
        return node.factors.entries(self.choices.get(node))

    def undo_needless(self) -> None:
        """Replicates cheap ops on replicated values, where sharding them would only add a reshard.

        For example, one consumer may shard a mask made from `iota`, while another needs all of it.
        Computing it whole on each device and slicing it is cheaper than an all-gather.
        """
        kept = self._worth_sharding()
        pending = [node for node, choice in self.choices.items() if choice and node not in kept]
        while pending:
            node = pending.pop()
            if self.choices.get(node) and node not in kept and not self._matches_consumers(node):
                del self.choices[node]
                pending += [n for v in node.operands for n in self.graph.neighbours.get(v, ())]

    def _worth_sharding(self) -> set[Node]:
        """The sharded nodes that `undo_needless` must keep.

        These are constrained nodes, matmuls, the links of program inputs, the consumers of resumed
        values, and every sharded node downstream of one of them.
        """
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
        """Whether every consumer takes the node's results in the layout that it produces."""
        for value, produced in zip(
            node.results, self._entries(node)[len(node.uses) :], strict=True
        ):
            for user in self.graph.neighbours[value]:
                consumed = zip(user.operands, self._entries(user), strict=False)
                if any(operand is value and entry != produced for operand, entry in consumed):
                    return False
        return True
