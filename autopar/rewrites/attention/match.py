"""Finds attention: a matmul, changes to each score, a softmax, dropout, and a second matmul."""

import dataclasses
import functools
import string
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from autopar.ir import compat
from autopar.ir.program import Op, Value
from autopar.ir.replace import Replacement
from autopar.rewrites.attention import kernels
from autopar.rewrites.attention.blockwise import Attention
from autopar.rewrites.attention.forms import Mask, form_of
from autopar.rewrites.attention.kernel_choice import target_for
from autopar.rewrites.attention.masks import Labelled, Labels, Masks, ScoreOp, labels_at, moved
from autopar.rewrites.attention.softmax import Softmax, find_softmaxes
from autopar.rewrites.replay import fused
from autopar.rewrites.uses import Uses, is_cast, is_usual_float, keeps_order, long_dims

# Each only rises or only falls with its score, which bounds a block's scores by two evaluations.
_MONOTONIC = frozenset(
    {"add", "clamp", "div", "max", "min", "mul", "neg", "select_n", "sub", "tanh"}
)
_LINEAR = frozenset({"div", "mul", "select_n"})


@dataclasses.dataclass(frozen=True)
class Found:
    """The forward ops of one attention.

    Attributes:
        ops: From the first matmul to the second.
        inputs: The queries, keys and values, and then the masks.
        weights: What the second matmul multiplies the values by.
        order: The labels of the batch dimensions, of the queries and of the keys.
    """

    attention: Attention
    ops: Sequence[Op]
    inputs: Sequence[Labelled]
    scores: Labelled
    weights: Labelled
    result: Labelled
    order: tuple[str, ...]
    masks: Masks

    @property
    def layouts(self) -> list[Labels]:
        """The order of dimensions in which the kernel takes each of the `inputs`."""
        *batch, t, s = self.order
        ends = [(t, "d"), (s, "d"), (s, "e"), *[(t, s)] * len(self.masks.leaves)]
        return [(*batch, *end) for end in ends]

    @property
    def result_layout(self) -> Labels:
        return (*self.order[:-1], "e")

    @property
    def lengths(self) -> tuple[int, int]:
        """How many queries and keys there are."""
        value, labels = self.scores
        rows, columns = (value.shape[labels.index(k)] for k in self.order[-2:])
        return rows, columns

    def arranged(self, arrays: Sequence[Any]) -> list[Any]:
        """Arrays for the `inputs`, as the kernel takes them."""
        given = zip(arrays, self.inputs, self.layouts, strict=True)
        return [arranged(x, labels, layout) for x, (_, labels), layout in given]

    def described(self, unfit: str | None) -> Attention:
        """The attention with its form. `unfit` is a reason for the portable kernel."""
        masks, formulas = [], (self.attention.before, self.attention.after)
        for (value, labels), layout in zip(self.masks.leaves, self.layouts[3:], strict=True):
            shape = tuple(value.shape[labels.index(k)] if k in labels else 1 for k in layout)
            # A mask that differs between examples or heads is read when the kernel runs.
            is_shared = not long_dims(shape[:-2]) and min(shape[-2:]) == 1
            with compat.right_now():
                data = self.masks.known(value) if is_shared else None
                data = None if data is None else np.asarray(data, value.dtype)
            masks.append(Mask(shape, value.dtype, data))
        form = form_of(formulas, masks, self.lengths, unfit)
        return dataclasses.replace(self.attention, form=form)


def attentions(
    graph: Uses, is_under_parallelize: bool, least_scores: int, unfit: str | None
) -> Iterator[Replacement]:
    """Before differentiation, each attention becomes a function with a gradient of its own.

    One whose mask is a matrix here is left to `parallelize`, which can see how a mask is made
    outside a scan.
    """
    for found in find_attentions(graph, least_scores):
        attention = found.described(unfit)
        if is_under_parallelize and attention.form.has_matrix:
            continue
        inputs = [value for value, _ in found.inputs]
        run = functools.partial(_run, found, attention)
        new = fused("attention", run, inputs, [found.result[0]], found.ops[0])
        what = "attention over {} x {} positions".format(*found.lengths)
        yield Replacement(what, found.ops, [*found.masks.ops, new])


def _run(found: Found, attention: Attention, *arrays: Any) -> Any:
    out = kernels.attend(attention, found.arranged(arrays), target_for(None))
    return arranged(out, found.result_layout, found.result[1])


def find_attentions(graph: Uses, least_scores: int) -> Iterator[Found]:
    """`least_scores` is the smallest product of the two lengths to fuse."""
    firsts = [
        op
        for op in graph.ops
        if op.name == "dot_general"
        and all(map(is_usual_float, op.inputs))
        and not (isinstance(size := op.outputs[0].size, int) and size < least_scores)
    ]
    if not firsts or not (softmaxes := find_softmaxes(graph)):
        return
    for op in firsts:
        if found := _starting_at(graph, op, softmaxes, least_scores):
            yield found


def _starting_at(
    graph: Uses, first: Op, softmaxes: dict[Value, Softmax], least: int
) -> Found | None:
    (scores,) = first.outputs
    letters = zip(string.ascii_uppercase, scores.shape, strict=False)
    start = tuple(None if n == 1 else k for k, n in letters)
    passed, before, value, labels = _follow(graph, scores, start, _MONOTONIC, softmaxes)
    if not (softmax := softmaxes.get(value)) or not {*softmax.ops}.issuperset(graph.users[value]):
        return None
    s, labels = labels[softmax.axis], tuple(None if d is None else labels[d] for d in softmax.dims)
    more, after, value, labels = _follow(graph, softmax.result, labels, _LINEAR, {})
    if not (second := graph.only_user(value)) or second.name != "dot_general" or s is None:
        return None
    operands = _queries_and_keys(first, start, s)
    values = _values_and_result(second, value, labels, s)
    if not operands or not values or not all(_is_linear(graph, link) for link in after):
        return None
    sizes = dict(zip(start, scores.shape, strict=True))
    shared = {*operands[1][1], *values[0][1]}
    own = [k for k in operands[0][1] if k and k not in shared and isinstance(sizes.get(k), int)]
    if not own or not isinstance(sizes[s], int):
        return None
    t = max(own, key=sizes.__getitem__)
    if sizes[t] * sizes[s] < max(least, 1) or not is_usual_float(values[0][0]):
        return None
    masks = Masks(graph, t, s, first)
    formulas = masks.formula(before), masks.formula(after)
    return Found(
        Attention(*formulas, (first.params["precision"], second.params["precision"])),
        [first, *passed, *graph.in_order(softmax.ops), *more, second],
        [*operands, values[0], *masks.leaves],
        (scores, start),
        (value, labels),
        (second.outputs[0], values[1]),
        (*(k for k in start if k and k not in (t, s)), t, s),
        masks,
    )


def _follow(
    graph: Uses, value: Value, labels: Labels, allowed: frozenset[str], ends: Any
) -> tuple[list[Op], list[ScoreOp], Value, Labels]:
    """Follows the scores for as long as a single op reads them, or until one of the `ends`.

    Gives all the ops on the way, the `allowed` ones among them, and the last value with its labels.
    """
    ops, links = [], []
    while value not in ends and (op := graph.only_user(value)) and len(op.outputs) == 1:
        is_divisor = op.name == "div" and op.inputs[0] is not value
        if op.name == "transpose" or keeps_order(op):
            labels = moved(op, labels)
        elif op.name in allowed and op.outputs[0].shape == value.shape and not is_divisor:
            links.append(ScoreOp(op, value, labels))
        elif not is_cast(op):
            break
        ops.append(op)
        value = op.outputs[0]
    return ops, links, value, labels


def _is_linear(graph: Uses, link: ScoreOp) -> bool:
    cases = link.op.inputs[1:] if link.op.name == "select_n" else ()
    return all(case is link.scores or graph.scalar(case) == 0 for case in cases)


def dot_dims(dot: Op, side: int) -> tuple[Sequence[int], Sequence[int], list[int]]:
    """An operand's summed, batch and free dimensions."""
    summed, batch = (pair[side] for pair in dot.params["dimension_numbers"])
    return summed, batch, [d for d in range(dot.inputs[side].ndim) if d not in (*summed, *batch)]


def _queries_and_keys(dot: Op, result: Labels, s: str | None) -> list[Labelled] | None:
    rest, pairs = iter(result[len(dot_dims(dot, 0)[1]) :]), []
    for side, value in enumerate(dot.inputs):
        summed, batch, free = dot_dims(dot, side)
        if len(long_dims([value.shape[d] for d in summed])) != 1:
            return None
        found = dict.fromkeys(summed, "d") | dict(zip(batch, result, strict=False))
        found |= {d: next(rest) for d in free}
        pairs.append((value, labels_at(value, found)))
    pairs.sort(key=lambda pair: s in pair[1])
    return pairs if s not in pairs[0][1] else None


def _values_and_result(
    dot: Op, weights: Value, labels: Labels, s: str
) -> tuple[Labelled, Labels] | None:
    side = dot.inputs.index(weights)
    summed, batch, free = dot_dims(dot, side)
    v_summed, v_batch, v_free = dot_dims(dot, 1 - side)
    v = dot.inputs[1 - side]
    widths = long_dims([v.shape[d] for d in v_free])
    if [labels[d] for d in summed if labels[d]] != [s] or len(widths) != 1:
        return None
    pairs = zip((*v_summed, *v_batch), (*summed, *batch), strict=True)
    own = labels_at(v, {d: labels[theirs] for d, theirs in pairs} | dict.fromkeys(v_free, "e"))
    scores, values = [labels[d] for d in free], [own[d] for d in v_free]
    left, right = (values, scores) if side else (scores, values)
    return (v, own), (*(labels[d] for d in batch), *left, *right)


def arranged(x: Any, labels: Labels, wanted: Labels) -> Any:
    """`x` with its dimensions in the `wanted` order, and size 1 for those that it lacks."""
    x = jnp.squeeze(x, [d for d, k in enumerate(labels) if k is None or k not in wanted])
    own = [k for k in labels if k and k in wanted]
    x = x.transpose([own.index(label) for label in wanted if label in own])
    return jnp.expand_dims(x, [d for d, label in enumerate(wanted) if label not in own])
