"""Small leaves that share an optimizer's update, in one flat buffer."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from autopar.ir import primitives
from autopar.ir.origin import Role
from autopar.ir.program import Op, Value
from autopar.ir.replace import Replacement
from autopar.ir.value_numbering import Numbering
from autopar.rewrites.buckets import flattened, from_gradients, unflattened
from autopar.rewrites.formula import Formula, Term
from autopar.rewrites.replay import fused
from autopar.rewrites.uses import Uses

# Beyond this size a kernel's launch matters less than a copy.
_LARGEST_SMALL_LEAF = 1 << 14


@dataclasses.dataclass(frozen=True)
class FlatUpdate:
    """Runs one formula for `count` leaves. It takes the scalars, then each array of all leaves."""

    is_plain_data = True

    formula: Formula
    is_scalar: tuple[bool, ...]
    count: int

    def __call__(self, *arrays: Any) -> list[Any]:
        scalars, rest = iter(arrays), arrays[sum(self.is_scalar) :]
        columns = (rest[i : i + self.count] for i in range(0, len(rest), self.count))
        inputs = [next(scalars) if flag else flattened(next(columns)) for flag in self.is_scalar]
        like = rest[: self.count]
        total = sum(x.size for x in like)
        flats = (jnp.broadcast_to(flat, total) for flat in self.formula(*inputs))
        return [x for flat in flats for x in unflattened(flat, like)]


Emit = Callable[[FlatUpdate, Sequence[Value], Sequence[Value], Op], Op]


def flat_updates(graph: Uses, emit: Emit | None = None) -> Iterator[Replacement]:
    """Small leaves that go through the same elementwise ops do so together."""
    emit = emit or functools.partial(fused, "update")
    gradients = from_gradients(graph)
    groups, numbering = collections.defaultdict(list), Numbering()
    for op in graph.ops:  # Each leaf's update computes its own copies of the scalars.
        is_pure = op.primitive and (op.name in primitives.ELEMENTWISE or op.name == "pvary")
        if is_pure and not op.outputs[0].ndim:
            numbering.add(op, op.site)
    for level, ops in _chains(graph):
        if len(ops) > 1 and any(op.outputs[0] in gradients for op in ops):
            formula, inputs, outputs = _as_formula(graph, ops, numbering)
            kinds = tuple(v.dtype if v.ndim else numbering.of(v) for v in inputs)
            if any(v.ndim for v in inputs) and outputs:
                groups[level, _where(ops[0]), formula, kinds].append((ops, inputs, outputs))
    for (_, _, formula, _), leaves in groups.items():
        if len(leaves) > 1:
            chains, read, made = zip(*leaves, strict=True)
            update = FlatUpdate(formula, tuple(not v.ndim for v in read[0]), len(leaves))
            operands = [v for v in read[0] if not v.ndim]
            operands += [v for column in zip(*read, strict=True) for v in column if v.ndim]
            results = list(itertools.chain(*zip(*made, strict=True)))
            new = emit(update, operands, results, chains[-1][-1])
            old = list(itertools.chain(*chains))
            yield Replacement(f"the updates of {len(leaves)} small leaves", old, [new])


def _where(op: Op) -> Hashable:
    """The op's site, and in a `shard_map`, the axes along which its result varies."""
    equation = op.origin.equation
    return op.site, equation and str(equation.outvars[0].aval.manual_axis_type)


def _is_update(op: Op) -> bool:
    if op.name not in primitives.ELEMENTWISE or op.primitive is None or op.role is not Role.OTHER:
        return False
    shape, size = op.outputs[0].shape, op.outputs[0].size
    is_small = isinstance(size, int) and 0 < size <= _LARGEST_SMALL_LEAF and bool(shape)
    return is_small and not op.site.in_loop and all(v.shape in ((), shape) for v in op.inputs)


def _chains(graph: Uses) -> list[tuple[int, list[Op]]]:
    """The groups of connected elementwise ops, each with its level.

    The level counts the steps out of a chain on the longest path to the end of the program, so
    chains of one level do not depend on each other.
    """
    levels: dict[Op, int] = {}
    chain_of: dict[Op, list[Op]] = {}
    for op in reversed(graph.ops):
        users = [user for value in op.outputs for user in graph.users[value] if user]
        near = {u for u in users if u in chain_of and u.site == op.site and _is_update(op)}
        levels[op] = max((levels[user] + (user not in near) for user in users), default=0)
        if _is_update(op):
            joined = {id(chain_of[u]): chain_of[u] for u in near if levels[u] == levels[op]}
            chain = [op, *itertools.chain(*joined.values())]
            chain_of.update(dict.fromkeys(chain, chain))
    chains = {id(chain): chain for chain in reversed(chain_of.values())}
    return [(levels[chain[0]], graph.in_order(chain)) for chain in chains.values()]


def _as_formula(
    graph: Uses, ops: Sequence[Op], numbering: Numbering
) -> tuple[Formula, list[Value], list[Value]]:
    slots: dict[Hashable, int] = {}
    inputs, steps = list[Value](), list[Term]()
    for op in ops:
        operands = []
        for value in op.inputs:
            source = graph.producers.get(value)
            if source and source.name == "broadcast_in_dim" and not source.inputs[0].ndim:
                value = source.inputs[0]
            if (key := value if value.ndim else numbering.of(value)) not in slots:
                inputs.append(value)
                slots[key] = -len(inputs)
            operands.append(slots[key])
        slots[op.outputs[0]] = len(steps)
        steps.append(Term.of(op, operands))
    outputs = graph.leaving(ops)
    return Formula(tuple(steps), tuple(slots[value] for value in outputs)), inputs, outputs
