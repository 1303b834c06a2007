"""Predicts which values XLA stores in memory, and which it fuses into their consumers."""

import collections

from autopar.ir import primitives
from autopar.ir.program import Op, Program, Value

_REDUCTIONS = {n for n in primitives.CHEAP - primitives.ELEMENTWISE if n.startswith("reduce_")}
_FUSIBLE = (primitives.CHEAP - _REDUCTIONS) | primitives.MERGES
_FUSIBLE |= {"gather", "threefry2x32", primitives.FENCE}
_ALIASES = {"reshape", "squeeze", "optimization_barrier", primitives.ANNOTATE, primitives.IDENTITY}
# XLA does not duplicate these ops into several fusions. It stores their results instead.
_EXPENSIVE = {"cos", "div", "erf", "exp", "log", "log1p", "logistic", "pow", "rsqrt", "sin", "sqrt"}
_EXPENSIVE |= {"gather", "tanh", "threefry2x32"}


def is_alias(op: Op) -> bool:
    """Whether the op's result shares its operand's buffer."""
    return op.name in _ALIASES


def _is_fusible(op: Op) -> bool:
    """Whether XLA can compute the op inside its consumer's kernel."""
    is_local = op.name == primitives.RESHARD and op.params["func"].name in ("r_to_s", "r_to_p")
    return op.name in _FUSIBLE or is_local


def stored_values(program: Program) -> set[Value]:
    """The results of the program's top-level ops that get a buffer. Aliases do not get one.

    A fusible op's result is still stored if it is an output, or if an op such as a matmul needs it
    in memory. It is also stored if several fusions read it and duplicating it would cost too much,
    because the op is expensive or reads several full-size arrays.
    """
    fusion_roots: dict[Value, set[Op | None]] = collections.defaultdict(set)
    forced, stored, dense = set(program.outputs), set[Value](), _dense_values(program)
    for op in reversed(program.ops):
        if is_alias(op):
            fusion_roots[op.inputs[0]] |= fusion_roots[op.outputs[0]]
            if op.outputs[0] in forced:
                forced.update(op.inputs)
            continue
        roots = set().union(*(fusion_roots[value] for value in op.outputs))
        is_fusible = _is_fusible(op)
        is_shared = len(roots) > 1 and (op.name in _EXPENSIVE or _count_dense(op, dense) > 1)
        if not is_fusible or is_shared or not forced.isdisjoint(op.outputs):
            stored.update(op.outputs)
            roots = {op}
        if not is_fusible and op.name not in _REDUCTIONS:
            forced.update(op.inputs)
        for value in op.inputs:
            fusion_roots[value] |= roots
    # A loop updates its carries in place, so the zeros that start a sum need no separate buffer.
    starts = (op.inputs[i] for op in program.ops if op.regions for i in op.carries)
    made = program.producers
    return stored - {v for v in starts if v in made and made[v].name == primitives.FULL}


def _dense_values(program: Program) -> set[Value]:
    """The values that hold full-size data, rather than a broadcast of something smaller."""
    dense = set(program.inputs)
    for op in program.ops:
        if not _is_fusible(op) or _count_dense(op, dense):
            dense.update(op.outputs)
    return dense


def _count_dense(op: Op, dense: set[Value]) -> int:
    """How many of the op's operands are dense and at least as large as its result."""
    size = op.outputs[0].size
    return len([v for v in dense.intersection(op.inputs) if v.size >= size])
