"""Dataflow analyses: which values are used, what depends on what, and what is live where."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
from jax.dtypes import float0

from autopar.ir import primitives
from autopar.ir.program import Constant, Op, Program, Value, is_key
from autopar.layout.placements import Shape


def use_counts(program: Program) -> collections.Counter[Value]:
    """How many times each value is used as an operand or an output, including inside regions."""
    counts = collections.Counter(program.outputs)
    counts.update(value for op in program.walk() for value in op.inputs)
    counts.update(v for op in program.walk() for region in op.regions for v in region.outputs)
    return counts


def dependents(program: Program, roots: Iterable[Value]) -> set[Value]:
    """`roots` and every value computed from them, including inside regions.

    If a loop reads any such value, all of its carries and results count as dependent.
    """
    found = set(roots)
    for op in program.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
            for region in op.regions:
                pairs = enumerate(zip(region.inputs, op.inputs, strict=True))
                inner_roots = [new for i, (new, old) in pairs if old in found or i in op.carries]
                found |= dependents(region, inner_roots)
    return found


def ancestors(ops: Sequence[Op], is_root: Callable[[Op], bool]) -> set[Op]:
    """The ops that `is_root` accepts, and every op that they depend on."""
    found, needed = set(), set[Value]()
    for op in reversed(ops):
        if is_root(op) or not needed.isdisjoint(op.outputs):
            found.add(op)
            needed.update(op.inputs)
    return found


def backward_slice(
    producers: Mapping[Value, Op], values: Iterable[Value], accepts: Callable[[Op], bool]
) -> list[Op]:
    """The ops that compute `values`, in topological order.

    The walk stops at, and leaves out, any op for which `accepts` is false. Unlike `ancestors` it
    visits no other op, and so suits a pass that slices every layer.
    """
    found: list[Op] = []
    seen: set[Op] = set()
    # Each op is pushed under its operands, so it is popped after their producers.
    pending: list[Value | Op] = [*values]
    while pending:
        if isinstance(item := pending.pop(), Op):
            found.append(item)
        elif (op := producers.get(item)) and op not in seen and accepts(op):
            seen.add(op)
            pending += op, *op.inputs
    return found


def free_values(body: Program) -> list[Value]:
    """The values that `body` reads or returns but does not compute, in order. Skips constants."""
    used = dict.fromkeys([*(value for op in body.ops for value in op.inputs), *body.outputs])
    return [v for v in used if v not in body.producers and not isinstance(v, Constant)]


def extract(whole: Program, ops: Sequence[Op], outputs: Sequence[Value]) -> Program:
    """Makes a program of `ops`. Its inputs are their free values, laid out as in `whole`."""
    part = Program((), tuple(ops), tuple(outputs))
    inputs = tuple(free_values(part))
    return part.replace(inputs=inputs, input_attrs=tuple(whole.attrs[value] for value in inputs))


def draws(program: Program, leading: Collection[Shape]) -> list[Value]:
    """The random arrays whose `shape[:1]` is in `leading`, such as per-example dropout noise."""
    ops = (op for op in program.ops if op.name == "threefry2x32" or op.name.startswith("random_"))
    return [v for op in ops for v in op.outputs if v.ndim and v.shape[:1] in leading]


def zero_values(program: Program) -> set[Value]:
    """The values known to be all zeros: scalar zeros and their views and casts, in regions too."""
    zeros: set[Value] = set()
    for op in program.walk():
        zeros.update(filter(_is_scalar_zero, op.inputs))
        for region in op.regions:
            zeros.update(filter(_is_scalar_zero, region.outputs))
        keeps_zeros = op.name in primitives.VIEWS or op.name == "convert_element_type"
        if keeps_zeros and op.inputs[0] in zeros:
            zeros.update(op.outputs)
    return zeros


def _is_scalar_zero(value: Value) -> bool:
    if not isinstance(value, Constant) or value.ndim or is_key(value.dtype):
        return False
    return value.dtype != float0 and bool(np.asarray(value.data) == 0)


def crossing_bytes(ops: Sequence[Op]) -> np.ndarray:
    """The live bytes at each possible cut: entry i counts values made before op i and used later.

    Op i itself counts as later. The result has `len(ops) + 1` entries, and ignores program inputs.
    """
    change = np.zeros(len(ops) + 2, np.int64)
    last_use = {value: i for i, op in enumerate(ops) for value in op.inputs}
    for i, op in enumerate(ops):
        for value in op.outputs:
            if value in last_use:
                change[i + 1] += value.nbytes
                change[last_use[value] + 1] -= value.nbytes
    return np.cumsum(change)[:-1]


def narrow_points(widths: np.ndarray, heavy: Sequence[int]) -> np.ndarray:
    """For each two consecutive matmuls, the cut between them that the fewest bytes cross.

    `widths` has the bytes at each cut, and `heavy` the matmuls' positions. The last cut wins a tie.
    """
    return np.array([b - np.argmin(widths[b:a:-1]) for a, b in itertools.pairwise(heavy)], int)
