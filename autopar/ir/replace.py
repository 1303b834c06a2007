"""Replaces groups of ops that may be far apart, then sorts the ops back into a valid order."""

import collections
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autopar.ir import compat
from autopar.ir.edit import prune
from autopar.ir.program import Op, Program


class Replacement(NamedTuple):
    """Ops `new` replace ops `old`, defining their results that are still needed.

    `what` describes the replacement in the report.
    """

    what: str
    old: Sequence[Op]
    new: Sequence[Op]


def replaced(
    program: Program, replacements: Iterable[Replacement]
) -> tuple[Program, list[Replacement]]:
    """Applies replacements, and returns the new program and the replacements that were applied.

    One is skipped if it shares an op with an earlier one, or if it would create a cycle.
    """
    accepted, claimed = [], set[Op]()
    for replacement in replacements:
        if claimed.isdisjoint(replacement.old):
            accepted.append(replacement)
            claimed.update(replacement.old)
    while accepted:
        ops = _spliced(program.ops, accepted)
        if len(ordered := _topological_order(ops)) == len(ops):
            return prune(program.replace(ops=tuple(ordered)), keep=has_effects), accepted
        done = set(ordered)
        stuck = [replacement for replacement in accepted if not done.issuperset(replacement.new)]
        position = {op: i for i, op in enumerate(program.ops)}
        accepted.remove(min(stuck, key=lambda r: min(position[op] for op in r.old)))
    return program, []


def _spliced(ops: Sequence[Op], replacements: Sequence[Replacement]) -> list[Op]:
    """Inserts each group's new ops at its last old op, and drops the ops that they redefine."""
    position = {op: i for i, op in enumerate(ops)}
    last = {max(r.old, key=position.__getitem__): r.new for r in replacements}
    redefined = {value for r in replacements for op in r.new for value in op.outputs}
    spliced = []
    for op in ops:
        if redefined.isdisjoint(op.outputs):
            spliced.append(op)
        spliced += last.get(op, ())
    return spliced


def _topological_order(ops: Sequence[Op]) -> list[Op]:
    """Delays each op until its operands exist, keeping side effects in their order.

    Ops on a cycle, and those that depend on them, are left out of the result.
    """
    made_by = {value: i for i, op in enumerate(ops) for value in op.outputs}
    waits, users = [], collections.defaultdict(list)
    last_effect: list[int] = []
    for i, op in enumerate(ops):
        needs = {made_by[value] for value in op.inputs if value in made_by}
        if has_effects(op):
            needs.update(last_effect)
            last_effect = [i]
        waits.append(len(needs))
        for j in needs:
            users[j].append(i)
    ready, ordered = [i for i, count in enumerate(waits) if not count], []
    while ready:
        j = heapq.heappop(ready)
        ordered.append(ops[j])
        for i in users[j]:
            waits[i] -= 1
            if not waits[i]:
                heapq.heappush(ready, i)
    return ordered


def has_effects(op: Op) -> bool:
    """Whether the op's equation has side effects, so that the op cannot be dropped or reordered."""
    return op.origin.equation is not None and compat.has_side_effects(op.origin.equation)
