"""Finds attention: a matmul, changes to each score, a softmax, dropout, and a second matmul."""

import functools
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autopar.ir import names
from autopar.ir.merging import Merge
from autopar.ir.program import Op, Value
from autopar.passes import flash
from autopar.passes.blockwise import Attention
from autopar.passes.formula import Formula, Term
from autopar.passes.functions import fused
from autopar.passes.graph import Graph, is_cast, is_usual_float, keeps_order, long_dims
from autopar.passes.softmax import Softmax, find_softmaxes

Labels = tuple[str | None, ...]
"""A letter for each dimension, and `None` for those of size 1."""
# Each only rises or only falls with its score, which bounds a block's scores by two evaluations.
_MONOTONIC = frozenset(
    {"add", "clamp", "div", "max", "min", "mul", "neg", "select_n", "sub", "tanh"}
)
_LINEAR = frozenset({"div", "mul", "select_n"})


class _Link(NamedTuple):
    """An elementwise op on the way, the operand that holds the scores, and its dimensions."""

    op: Op
    scores: Value
    labels: Labels


def attentions(graph: Graph, least_scores: int) -> Iterator[Merge]:
    """`least_scores` is the smallest product of the two lengths to fuse."""
    softmaxes = find_softmaxes(graph)
    for op in graph.ops if softmaxes else ():
        if op.name == "dot_general" and all(map(is_usual_float, op.inputs)):
            yield from _starting_at(graph, op, softmaxes, least_scores)


def _starting_at(
    graph: Graph, first: Op, softmaxes: dict[Value, Softmax], least: int
) -> Iterator[Merge]:
    (scores,) = first.outputs
    start = tuple(
        None if n == 1 else k for k, n in zip(string.ascii_uppercase, scores.shape, strict=False)
    )
    passed, before, value, labels = _follow(graph, scores, start, _MONOTONIC, softmaxes)
    if not (softmax := softmaxes.get(value)) or not {*softmax.ops}.issuperset(graph.users[value]):
        return
    s, labels = labels[softmax.axis], tuple(None if d is None else labels[d] for d in softmax.dims)
    more, after, value, labels = _follow(graph, softmax.result, labels, _LINEAR, {})
    if not (second := graph.only_user(value)) or second.name != "dot_general":
        return
    operands = _queries_and_keys(first, start, s)
    values = _values_and_result(second, value, labels, s)
    if not operands or not values or not all(_is_linear(graph, link) for link in after):
        return
    sizes = dict(zip(start, scores.shape, strict=True))
    own = [
        k
        for k in operands[0][1]
        if k in sizes and k not in operands[1][1] and k not in values[0][1]
    ]
    if not (own := [k for k in own if k and isinstance(sizes[k], int)]) or not isinstance(
        sizes[s], int
    ):
        return
    t = max(own, key=sizes.__getitem__)
    if sizes[t] * sizes[s] >= max(least, 1) and is_usual_float(values[0][0]):
        assert s is not None
        batch = [k for k in start if k not in (None, t, s)]
        sides = _Sides(graph, t, s, first)
        formulas = sides.formula(before), sides.formula(after)
        attention = Attention(*formulas, (first.params["precision"], second.params["precision"]))
        orders = [(t, "d"), (s, "d"), (s, "e"), *[(t, s)] * len(sides.leaves)]
        inputs = [*operands, values[0], *sides.leaves]
        layouts = [
            (labels, (*batch, *order)) for (_, labels), order in zip(inputs, orders, strict=True)
        ]
        plain = flash.plain_form(graph, attention, sides.leaves, sides.counting, t, s)
        run = functools.partial(_run, attention, plain, layouts, ((*batch, t, "e"), values[1]))
        new = fused("attention", run, [value for value, _ in inputs], second.outputs, first)
        old = [first, *passed, *softmax.ops, *more, second]
        yield Merge(f"attention over {sizes[t]} x {sizes[s]} positions", old, [*sides.ops, new])


def _follow(
    graph: Graph, value: Value, labels: Labels, allowed: frozenset[str], ends: Any
) -> tuple[list[Op], list[_Link], Value, Labels]:
    """Follows the scores for as long as a single op reads them."""
    ops, links = [], []
    while value not in ends and (op := graph.only_user(value)) and len(op.outputs) == 1:
        shape = op.outputs[0].shape
        if op.name == "transpose":
            labels = tuple(labels[d] for d in op.params["permutation"])
        elif keeps_order(op):
            labels = _relabelled(labels, shape)
        elif (
            op.name in allowed
            and shape == value.shape
            and (op.name != "div" or op.inputs[0] is value)
        ):
            links.append(_Link(op, value, labels))
        elif not is_cast(op):
            break
        ops.append(op)
        value = op.outputs[0]
    return ops, links, value, labels


def _relabelled(labels: Labels, shape: Sequence[Any]) -> Labels:
    letters = filter(None, labels)
    return tuple(None if size == 1 else next(letters) for size in shape)


def _is_linear(graph: Graph, link: _Link) -> bool:
    cases = link.op.inputs[1:] if link.op.name == "select_n" else ()
    return all(case is link.scores or graph.scalar(case) == 0 for case in cases)


def _dims(dot: Op, side: int) -> tuple[Sequence[int], Sequence[int], list[int]]:
    """An operand's summed, batch and free dimensions."""
    summed, batch = (pair[side] for pair in dot.params["dimension_numbers"])
    return summed, batch, [d for d in range(dot.inputs[side].ndim) if d not in (*summed, *batch)]


def _labels(value: Value, found: dict[int, str | None]) -> Labels:
    return tuple(None if size == 1 else found[d] for d, size in enumerate(value.shape))


def _queries_and_keys(dot: Op, result: Labels, s: str | None) -> list[tuple[Value, Labels]] | None:
    rest, pairs = iter(result[len(_dims(dot, 0)[1]) :]), []
    for side, value in enumerate(dot.inputs):
        summed, batch, free = _dims(dot, side)
        if len(long_dims([value.shape[d] for d in summed])) != 1:
            return None
        found = (
            dict.fromkeys(summed, "d")
            | dict(zip(batch, result, strict=False))
            | {d: next(rest) for d in free}
        )
        pairs.append((value, _labels(value, found)))
    pairs.sort(key=lambda pair: s in pair[1])
    return pairs if s not in pairs[0][1] else None


def _values_and_result(
    dot: Op, weights: Value, labels: Labels, s: str | None
) -> tuple[tuple[Value, Labels], Labels] | None:
    side = dot.inputs.index(weights)
    (summed, batch, free), (v_summed, v_batch, v_free) = _dims(dot, side), _dims(dot, 1 - side)
    v = dot.inputs[1 - side]
    if (
        s is None
        or [labels[d] for d in summed if labels[d]] != [s]
        or len(long_dims([v.shape[d] for d in v_free])) != 1
    ):
        return None
    pairs = zip((*v_summed, *v_batch), (*summed, *batch), strict=True)
    own = _labels(v, {d: labels[theirs] for d, theirs in pairs} | dict.fromkeys(v_free, "e"))
    scores, values = [labels[d] for d in free], [own[d] for d in v_free]
    left, right = (values, scores) if side else (scores, values)
    return (v, own), (*(labels[d] for d in batch), *left, *right)


class _Sides:
    """The masks and biases. One that is made from vectors is made again for each block."""

    def __init__(self, graph: Graph, t: str, s: str, like: Op) -> None:
        self._graph, self._both, self._like = graph, {t, s}, like
        self.leaves: list[tuple[Value, Labels]] = []
        self.ops: list[Op] = []
        self.counting: set[Value] = set()
        self._steps: list[Term] = []
        self._known: dict[tuple[Value, Labels], int] = {}
        self._is_small = functools.cache(self._needs_no_matrix)

    def formula(self, links: Sequence[_Link]) -> Formula:
        """Its first input is the scores, and the others are the leaves."""
        result = -1
        for op, scores, labels in links:
            operands = [
                result if v is scores else self._add(*self._peeled(v, labels)) for v in op.inputs
            ]
            result = len(self._steps)
            # A large mask swallows the scores in 16 bits, and so decides rows that are all masked.
            dtype = op.outputs[0].dtype.name if op.name in ("add", "sub") else "float32"
            self._steps.append(Term.of(op, operands, dtype))
        return Formula(tuple(self._steps), (result,))

    def _peeled(self, value: Value, around: Labels) -> tuple[Value, Labels]:
        """An operand of an elementwise op without its broadcasts, and its labels."""
        labels = _labels(value, dict(enumerate(around)))
        while op := self._graph.producers.get(value):
            if op.name == "broadcast_in_dim":
                labels = _labels(
                    op.inputs[0],
                    dict(enumerate(labels[d] for d in op.params["broadcast_dimensions"])),
                )
            elif op.name == "transpose":
                labels = _labels(
                    op.inputs[0], dict(zip(op.params["permutation"], labels, strict=True))
                )
            elif keeps_order(op):
                labels = _relabelled(labels, op.inputs[0].shape)
            else:
                break
            value = op.inputs[0]
        return value, labels

    def _needs_no_matrix(self, value: Value, labels: Labels) -> bool:
        op = self._graph.producers.get(value)
        if not self._both <= {*labels} or (op and op.name == "iota"):
            return True
        if not op or not op.primitive or op.name not in names.ELEMENTWISE - {names.ANNOTATE}:
            return False
        return all(self._is_small(*self._peeled(v, labels)) for v in op.inputs)

    def _add(self, value: Value, labels: Labels) -> int:
        if (value, labels) not in self._known:
            self._known[value, labels] = self._new(value, labels)
        return self._known[value, labels]

    def _new(self, value: Value, labels: Labels) -> int:
        op = self._graph.producers.get(value)
        if op and op.name == "iota":
            dim = op.params["dimension"]
            value, labels = value.like(value.shape[dim : dim + 1]), labels[dim : dim + 1]
            count = functools.partial(lax.iota, value.dtype, value.shape[0])
            self.ops.append(fused("positions", count, [], [value], self._like))
            self.counting.add(value)
        elif op and self._both <= {*labels} and self._is_small(value, labels):
            operands = [self._add(*self._peeled(v, labels)) for v in op.inputs]
            self._steps.append(Term.of(op, operands))
            return len(self._steps) - 1
        self.leaves.append((value, labels))
        return -1 - len(self.leaves)


def _run(attention: Attention, plain: Any, layouts: Any, result: Any, *arrays: Any) -> Any:
    arrays = tuple(_arranged(x, *layout) for x, layout in zip(arrays, layouts, strict=True))
    return _arranged(flash.attend(attention, plain, arrays), *result)


def _arranged(x: Any, labels: Labels, wanted: Labels) -> Any:
    """`x` with its dimensions in the `wanted` order, and size 1 for those that it lacks."""
    x = jnp.squeeze(x, [d for d, label in enumerate(labels) if label is None])
    own = list(filter(None, labels))
    x = x.transpose([own.index(label) for label in wanted if label in own])
    return jnp.expand_dims(x, [d for d, label in enumerate(wanted) if label not in own])
