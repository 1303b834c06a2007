"""Orders an offloaded optimizer's ops, so that each weight is updated before the next.

An optimizer makes all the first moments and then all the second ones, and so would need all of its
state on the device at once. Here each array of the state gets a *turn*, which holds the ops that
read it and no array of a later turn. A turn starts as soon as its operands exist. That frees each
gradient early, and lets the copies overlap the rest of the backward pass.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from autopar.ir.dataflow import ancestors
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value

_NO_TURN = -1


class _Arrays(NamedTuple):
    """Some arrays of the state, and the index in the program at which a result can read them."""

    start: int
    values: tuple[Value, ...]


def weight_by_weight(program: Program, state: Collection[Value]) -> Program:
    """Reorders the ops that depend on `state`, and those that only prepare their operands."""
    sources: dict[Value, tuple[Value, ...]] = {value: (value,) for value in state}
    for op in program.ops:
        found = tuple(dict.fromkeys(x for value in op.inputs for x in sources.get(value, ())))
        sources.update(dict.fromkeys(op.outputs, found) if found else {})
    optimizer = _optimizer_ops(program, sources)
    earliest = _earliest(program, optimizer)
    results = [
        _Arrays(earliest[program.producers[value]], sources[value])
        for value in program.outputs
        if value in sources and value in program.producers
    ]
    turn_of = {value: i for i, value in enumerate(_by_weight(results))}
    turns = {
        op: max(turn_of.get(value, 0) for value in sources[op.outputs[0]])
        for op in program.ops
        if not op.site.in_loop and op.outputs[0] in sources
    }
    starts = _turn_starts(results, turn_of, [(turn, earliest[op]) for op, turn in turns.items()])

    places: dict[Op, tuple[int, int]] = {}
    readers: dict[Value, list[tuple[int, int]]] = collections.defaultdict(list)
    for op in reversed(program.ops):
        if op in turns:
            places[op] = starts[turns[op]], turns[op]
        elif op in optimizer:  # Scaling a gradient or drawing noise waits for its first reader.
            places[op] = min(place for value in op.outputs for place in readers[value])
        else:
            places[op] = earliest[op], _NO_TURN
        for value in op.inputs:
            readers[value].append(places[op])
    return program.with_ops(sorted(program.ops, key=lambda op: (op.site.phase, places[op])))


def _optimizer_ops(program: Program, from_state: Collection[Value]) -> set[Op]:
    """The ops after the backward pass that depend on the state, or that those ops depend on."""
    backward = (i for i, op in enumerate(program.ops) if op.role is Role.BACKWARD)
    end = max(backward, default=len(program.ops))
    tail = [op for op in program.ops[end + 1 :] if not op.site.in_loop]
    return ancestors(tail, lambda op: op.outputs[0] in from_state)


def _earliest(program: Program, optimizer: Collection[Op]) -> dict[Op, int]:
    """Each op's index in the program. An op of the `optimizer` takes that of its last operand."""
    found: dict[Op, int] = {}
    for i, op in enumerate(program.ops):
        operands = (found[program.producers[v]] for v in op.inputs if v in program.producers)
        found[op] = max(operands, default=0) if op in optimizer else i
    return found


def _by_weight(results: Sequence[_Arrays]) -> tuple[Value, ...]:
    """Orders the state so that the arrays that one result reads are next to each other.

    Small groups are merged first, so a weight's moments stay adjacent even if a global norm reads
    all the state.
    """

    def merged(groups: Iterable[_Arrays]) -> tuple[Value, ...]:
        distinct = {group.values[0]: group for group in groups}.values()
        by_start = sorted(distinct, key=lambda group: group.start)
        return tuple(value for group in by_start for value in group.values)

    group_of: dict[Value, _Arrays] = {}
    for start, values in sorted(results, key=lambda result: len(result.values)):
        group = _Arrays(start, merged(group_of.get(x) or _Arrays(start, (x,)) for x in values))
        group_of.update(dict.fromkeys(group.values, group))
    return merged(group_of.values())


def _turn_starts(
    results: Sequence[_Arrays], turn_of: Mapping[Value, int], ops: Iterable[tuple[int, int]]
) -> list[int]:
    """A turn starts once a result can read its array, its ops can run, and the last has started.

    `ops` has each op's turn and earliest index.
    """
    first_read: dict[int, int] = {}
    for start, values in results:
        for turn in map(turn_of.__getitem__, values):
            first_read[turn] = min(first_read.get(turn, start), start)
    starts = [first_read.get(turn, 0) for turn in range(len(turn_of) + 1)]
    for turn, earliest in ops:
        starts[turn] = max(starts[turn], earliest)
    return list(itertools.accumulate(starts, max))
