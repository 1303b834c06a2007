"""Which values XLA keeps in memory, and which it fuses into the ops that read them."""

import collections
from collections.abc import Mapping

from autopar.ir import primitives
from autopar.ir.program import Op, Program, Value

_REDUCTIONS = {
    name for name in primitives.CHEAP if name.startswith("reduce_")
} - primitives.ELEMENTWISE
_FUSIBLE = (
    (primitives.CHEAP - _REDUCTIONS)
    | {"gather", "threefry2x32", primitives.FENCE}
    | primitives.MERGES
)
_ALIASES = {"reshape", "squeeze", "optimization_barrier", primitives.ANNOTATE, primitives.IDENTITY}
# XLA does not copy these into several fusions.
_COSTLY = {"cos", "div", "erf", "exp", "log", "log1p", "logistic", "pow", "rsqrt", "sin", "sqrt"}
_COSTLY |= {"gather", "tanh", "threefry2x32"}


def is_alias(op: Op) -> bool:
    """Whether the op's result is its operand's memory."""
    return op.name in _ALIASES


def _is_fusible(op: Op) -> bool:
    is_local = op.name == primitives.RESHARD and op.params["func"].name in ("r_to_s", "r_to_p")
    return op.name in _FUSIBLE or is_local


def stored_values(program: Program) -> set[Value]:
    """The results of a program's own ops that get memory. Those of aliases are not among them."""
    readers: dict[Value, set[Op | None]] = collections.defaultdict(set)  # The ends of fusions.
    forced, stored, dense = set(program.outputs), set[Value](), _dense_values(program)
    for op in reversed(program.ops):
        if is_alias(op):
            readers[op.inputs[0]] |= readers[op.outputs[0]]
            forced.update(op.inputs if op.outputs[0] in forced else ())
            continue
        ends = set().union(*(readers[value] for value in op.outputs))
        is_wide = sum(v in dense and v.size >= op.outputs[0].size for v in set(op.inputs)) > 1
        is_shared = len(ends) > 1 and (is_wide or op.name in _COSTLY)
        if not _is_fusible(op) or is_shared or not forced.isdisjoint(op.outputs):
            stored.update(op.outputs)
            ends = {op}
        if not _is_fusible(op) and op.name not in _REDUCTIONS:
            forced.update(op.inputs)
        for value in op.inputs:
            readers[value] |= ends
    # A loop updates its carries in place, so a sum that starts from zeros needs memory only once.
    starts = (op.inputs[i] for op in program.ops if op.regions for i in op.carries)
    made = program.producers
    return stored - {v for v in starts if v in made and made[v].name == primitives.FULL}


def _dense_values(program: Program) -> Mapping[Value, None]:
    """The values that are more than a broadcast of something smaller."""
    dense = dict.fromkeys(program.inputs)
    for op in program.ops:
        size = op.outputs[0].size
        if not _is_fusible(op) or any(v in dense and v.size >= size for v in op.inputs):
            dense.update(dict.fromkeys(op.outputs))
    return dense
