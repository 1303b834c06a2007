"""Attention's masks and biases, as formulas over vectors wherever they are made from such."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from autopar.ir import primitives
from autopar.ir.evaluate import bind_primitive
from autopar.ir.program import Constant, Op, Value
from autopar.rewrites.formula import Formula, Term
from autopar.rewrites.replay import fused
from autopar.rewrites.uses import Uses, keeps_order

Labels = tuple[str | None, ...]
"""A letter for each dimension, and `None` for those of size 1."""
Labelled = tuple[Value, Labels]
# Dropout's mask is a hash of each position.
_HASHING = {"bitcast_convert_type", "threefry2x32"}
_PER_ELEMENT = (primitives.ELEMENTWISE | _HASHING) - {primitives.ANNOTATE}


class ScoreOp(NamedTuple):
    """An elementwise op between the matmuls, its operand that holds the scores, and its labels."""

    op: Op
    scores: Value
    labels: Labels


def labels_at(value: Value, found: Mapping[int, str | None]) -> Labels:
    return tuple(None if size == 1 else found[d] for d, size in enumerate(value.shape))


def relabelled(labels: Labels, shape: Sequence[Any]) -> Labels:
    """The labels after dimensions of size 1 are added or dropped."""
    letters = filter(None, labels)
    return tuple(None if size == 1 else next(letters) for size in shape)


def moved(op: Op, labels: tuple[Any, ...]) -> tuple[Any, ...]:
    """Where an op puts its operand's labels. A dimension that it adds gets `None`."""
    shape = op.outputs[0].shape
    if op.name == "transpose":
        return tuple(labels[d] for d in op.params["permutation"])
    if op.name in ("reduce_max", "reduce_sum"):
        return tuple(k for d, k in enumerate(labels) if d not in op.params["axes"])
    if op.name == "broadcast_in_dim":
        placed = dict(zip(op.params["broadcast_dimensions"], labels, strict=True))
        return tuple(map(placed.get, range(len(shape))))
    if keeps_order(op):
        rest = (k for k, size in zip(labels, op.inputs[0].shape, strict=True) if size != 1)
        return tuple(None if size == 1 else next(rest) for size in shape)
    return labels


def peeled(graph: Uses, value: Value, around: Labels) -> Labelled:
    """An operand of an elementwise op without its broadcasts and transposes, and its labels."""
    labels = labels_at(value, dict(enumerate(around)))
    while op := graph.producers.get(value):
        if op.name == "broadcast_in_dim":
            kept = (labels[d] for d in op.params["broadcast_dimensions"])
            labels = labels_at(op.inputs[0], dict(enumerate(kept)))
        elif op.name == "transpose":
            pairs = zip(op.params["permutation"], labels, strict=True)
            labels = labels_at(op.inputs[0], dict(pairs))
        elif keeps_order(op):
            labels = relabelled(labels, op.inputs[0].shape)
        else:
            break
        value = op.inputs[0]
    return value, labels


def _is_fixed(op: Op) -> bool:
    """Whether its results have known sizes, and are small enough to compute while planning."""
    return all(isinstance(value.size, int) and value.size <= 1 << 22 for value in op.outputs)


class Masks:
    """The masks and biases. One that is computed from vectors is recomputed for each block.

    Attributes:
        leaves: What the formulas take after the scores.
        ops: New ops that define some of the leaves.
    """

    def __init__(self, graph: Uses, t: str, s: str, like: Op) -> None:
        self._graph, self._both, self._like = graph, {t, s}, like
        self.leaves: list[Labelled] = []
        self.ops: list[Op] = []
        self._entries: dict[Value, Any] = {}
        self._steps: list[Term] = []
        self._known: dict[Labelled, int] = {}
        self._is_small = functools.cache(self._needs_no_matrix)

    def formula(self, links: Sequence[ScoreOp]) -> Formula:
        """The `links` as a formula, whose inputs are the scores and then the leaves."""
        result = -1
        for op, scores, labels in links:
            operands = [result if v is scores else self._add(v, labels) for v in op.inputs]
            result = len(self._steps)
            # A large mask swallows the scores in 16 bits, and so decides rows that are all masked.
            dtype = op.outputs[0].dtype.name if op.name in ("add", "sub") else "float32"
            self._steps.append(Term.of(op, operands, dtype))
        return Formula(tuple(self._steps), (result,))

    def known(self, value: Value) -> Any:
        """The entries of a leaf, if cheap ops compute them from constants alone."""
        if value not in self._entries:
            self._entries[value] = None
            op = self._graph.producers.get(value)
            if isinstance(value, Constant) and not isinstance(value.data, jax.core.Tracer):
                self._entries[value] = value.data
            elif op and op.primitive and op.name in primitives.CHEAP and _is_fixed(op):
                operands = map(self.known, op.inputs)
                args = list(itertools.takewhile(lambda x: x is not None, operands))
                if len(args) == len(op.inputs):
                    self._entries.update(zip(op.outputs, bind_primitive(op, args), strict=True))
        return self._entries[value]

    def _needs_no_matrix(self, value: Value, labels: Labels) -> bool:
        op = self._graph.producers.get(value)
        if not self._both <= {*labels} or (op and op.name == "iota"):
            return True
        if not op or not op.primitive or op.name not in _PER_ELEMENT:
            return False
        return all(
            v.ndim in (0, value.ndim) and self._is_small(*peeled(self._graph, v, labels))
            for v in op.inputs
        )

    def _add(self, value: Value, around: Labels) -> int:
        key = peeled(self._graph, value, around)
        if key not in self._known:
            self._known[key] = self._new(*key)
        return self._known[key]

    def _new(self, value: Value, labels: Labels) -> int:
        op = self._graph.producers.get(value)
        if op and op.name == "iota" and value.ndim > 1:
            dim = op.params["dimension"]
            value, labels = value.like(value.shape[dim : dim + 1]), labels[dim : dim + 1]
            count = functools.partial(lax.iota, value.dtype, value.shape[0])
            self.ops.append(fused("positions", count, [], [value], self._like))
            self._entries[value] = np.arange(value.shape[0], dtype=value.dtype)
        elif op and self._both <= {*labels} and self._is_small(value, labels):
            term = Term.of(op, [self._add(v, labels) for v in op.inputs])
            self._steps.append(term._replace(result=op.outputs.index(value)))
            return len(self._steps) - 1
        self.leaves.append((value, labels))
        return -1 - len(self.leaves)
