"""Lets a fused weight, such as that of q, k and v, move in place of its activations.

The weight is stored in consecutive pieces, and its matmul follows it. But each device needs its
share of every part. Where activations are the larger, the matmul takes that strided split instead.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

from autopar.compiler.spmd.graph import Node
from autopar.compiler.spmd.propagate import Axis, Choices, Propagation
from autopar.ir import primitives
from autopar.ir.program import Value
from autopar.layout.placements import Split
from autopar.rules.factor_map import FactorChoice

_MARGIN = 2  # A weight takes more collectives, with its bias and gradient.


def prefer_strided_weights(
    propagation: Propagation, taken: Mapping[Axis, Choices], micro_batches: int
) -> None:
    """`taken` has the axes before this one, which make the activations smaller.

    An activation moves for each of the `micro_batches`, and a weight once.
    """
    choices = propagation.choices

    def elements_moved(values: Iterable[Value]) -> float:
        total = 0.0
        for value in values:
            users = propagation.graph.neighbours.get(value, [])
            layouts = [{e for v, e in _splits(n, choices.get(n)) if v is value} for n in users]
            if len(set().union(*layouts)) > 1:
                times = micro_batches if _is_in_loop(propagation, value) else 1
                total += times * value.size / shard_count(users[0], value)
        return total

    def shard_count(node: Node, value: Value) -> int:
        splits = ((axis, dict(_splits(node, own.get(node)))) for axis, own in taken.items())
        return math.prod(axis.size for axis, found in splits if value in found)

    for node in [node for node in choices if node.op and node.op.name in ("split", "concatenate")]:
        for value, split in _splits(node, choices[node]):
            if split.outer > 1 and (changes := _strided_choices(propagation, value, split)):
                touched = {v for changed in changes for v in changed.values}
                before = elements_moved(touched)
                old = {changed: choices[changed] for changed in changes}
                choices.update(changes)
                if _MARGIN * elements_moved(touched) >= before:
                    choices.update(old)


def _splits(node: Node, choice: FactorChoice | None) -> Iterator[tuple[Value, Split]]:
    for value, entry in zip(node.values, node.factors.entries(choice), strict=True):
        if isinstance(entry, Split):
            yield value, entry


def _strided_choices(
    propagation: Propagation, start: Value, strided: Split
) -> dict[Node, FactorChoice]:
    """The choices that carry a strided split on, as far as the weights and finished gradients."""
    found: dict[Node, FactorChoice] = {}
    pending = [(start, strided)]
    for value, split in pending:
        for node in propagation.graph.neighbours.get(value, ()):
            index, old = node.values.index(value), propagation.choices.get(node)
            if node in found or node.factors.entries(old)[index] not in (split, Split(split.dim)):
                continue
            new = node.factors.project(index, split)
            if not new or (new != old and not (node.op and propagation.can_change(node, new))):
                return {}
            found[node] = new
            pending += [
                (other, entry)
                for other, entry in _splits(node, new)
                if entry.outer > 1
                and (other.shape == start.shape or _is_in_loop(propagation, other))
            ]
    return found


def _is_in_loop(propagation: Propagation, value: Value) -> bool:
    """Whether one micro-batch's job makes it, and it is no finished sum."""
    op = propagation.graph.program.producers.get(value)
    return op is not None and op.site.in_loop and op.name not in primitives.MERGES
