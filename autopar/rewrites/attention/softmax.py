"""Finds softmaxes, however their dimensions are ordered on the way."""

from collections.abc import Sequence
from typing import NamedTuple

from autopar.ir.program import Op, Value
from autopar.rewrites import read
from autopar.rewrites.patterns import Match, Pattern, either, leaf, matches, node, number
from autopar.rewrites.uses import Uses, keeps_order

Dims = tuple[int | None, ...]
"""For each dimension, which of the scores' it is; or `None` if nothing varies along it."""


class Softmax(NamedTuple):
    ops: Sequence[Op]
    result: Value
    dims: Dims
    axis: int


def _perhaps(name: str, operand: Pattern, *others: Pattern) -> Pattern:
    return either(node(name, operand, *others), operand)


_LARGEST = _perhaps("max", node("reduce_max", leaf("s")), number(-float("inf")))
_SHIFT = _perhaps("stop_gradient", _perhaps("transpose", _LARGEST))
_EXPS = node("exp", node("sub", _perhaps("transpose", leaf("s")), _SHIFT)), node("exp", leaf("s"))
_SOFTMAX = either(
    node("softmax", leaf("s")), *(node("div", e, node("reduce_sum", e)) for e in _EXPS)
)


def find_softmaxes(graph: Uses) -> dict[Value, Softmax]:
    """Those of whose values only the result is used elsewhere, by their operands."""
    found: dict[Value, Softmax] = {}
    for root, match in matches(graph, _SOFTMAX):
        if graph.leaving(match.ops) == [*root.outputs] and (
            softmax := _checked(graph, match, root)
        ):
            found.setdefault(match.bound["s"], softmax)
    return found


def _checked(graph: Uses, match: Match, root: Op) -> Softmax | None:
    """Both reductions must be over one axis, and each must go back to the row that it came from."""
    scores, reduced = match.bound["s"], set[Dims]()
    dims: dict[Value, Dims] = {
        scores: tuple(None if n == 1 else d for d, n in enumerate(scores.shape))
    }
    for op in graph.in_order(match.ops):
        if not (known := [dims[value] for value in op.inputs if value in dims]):
            return None
        first, shape = known[0], op.outputs[0].shape
        if op.name == "softmax":
            body = Uses(read.read(op.params["call_jaxpr"]))
            inner = find_softmaxes(body).get(body.program.inputs[0])
            if not inner or body.program.outputs != (inner.result,):
                return None
            reduced.add((first[inner.axis],))
            first = tuple(None if d is None else first[d] for d in inner.dims)
        elif op.name.startswith("reduce_"):
            reduced.add(tuple(first[d] for d in op.params["axes"]))
            first = tuple(dim for d, dim in enumerate(first) if d not in op.params["axes"])
        elif op.name == "transpose":
            first = tuple(first[d] for d in op.params["permutation"])
        elif op.name == "broadcast_in_dim":
            first = tuple(
                map(
                    dict(zip(op.params["broadcast_dimensions"], first, strict=True)).get,
                    range(len(shape)),
                )
            )
        elif keeps_order(op):
            rest = (dim for dim, n in zip(first, op.inputs[0].shape, strict=True) if n != 1)
            first = tuple(None if n == 1 else next(rest) for n in shape)
        elif any(
            b not in (None, a) for other in known[1:] for a, b in zip(first, other, strict=True)
        ):
            return None
        dims[op.outputs[0]] = first
    (result,), (axis, *others) = root.outputs, [dim for axes in reduced for dim in axes] or [None]
    is_whole = all(
        (dim is None) == (n == 1) for dim, n in zip(dims[result], result.shape, strict=True)
    )
    return (
        Softmax(match.ops, result, dims[result], axis)
        if is_whole and axis is not None and not others
        else None
    )
