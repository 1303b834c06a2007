"""Makes attention one forward and one backward op in a step that holds its gradient already.

The forward ops are matched as they are before differentiation. Whatever else reads the scores must
then turn out to be the same ops again, or the plain derivative. If anything is left over, the
attention stays as it is.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from autopar.ir import primitives
from autopar.ir.dataflow import ancestors
from autopar.ir.edit import Builder, prune
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.replace import Replacement, replaced
from autopar.ir.value_numbering import first_equals, later_equals
from autopar.rewrites.attention import kernels
from autopar.rewrites.attention.blockwise import Attention
from autopar.rewrites.attention.kernel_choice import Target
from autopar.rewrites.attention.masks import Labelled, Labels, moved, peeled, relabelled
from autopar.rewrites.attention.match import Found, arranged, dot_dims, find_attentions
from autopar.rewrites.attention.probe import Probe, is_light
from autopar.rewrites.attention.regrouping import with_heads_apart
from autopar.rewrites.formula import is_float
from autopar.rewrites.uses import Uses, long_dims

_RESULT, _QUERIES, _KEYS, _VALUES = -1, 0, 1, 2
_UNKNOWN = "?"
"""Labels a dimension that a broadcast added, until an op pairs it with one of the scores'."""


class _Exit(NamedTuple):
    """An op that gives the gradient of the attention's input at `position`, or its `_RESULT`."""

    op: Op
    position: int
    labels: Labels


def is_forward_matmul(op: Op) -> bool:
    """The ops that pruning must keep for the match: a gradient may not use attention's result."""
    return op.name == "dot_general" and op.role is not Role.BACKWARD


def fuse_halves(program: Program, least_scores: int, target: Target, unfit: str | None) -> Program:
    """Fuses the attentions among the program's own ops. It is returned itself if there is none."""
    program = _fused(program, least_scores, target, unfit)
    if not any(op.name == "exp" and op.outputs[0].size >= least_scores for op in program.ops):
        return program
    apart = with_heads_apart(program, least_scores)
    if apart is program:
        return program
    apart = prune(apart, keep=is_forward_matmul)
    return program if (more := _fused(apart, least_scores, target, unfit)) is apart else more


def _fused(program: Program, least_scores: int, target: Target, unfit: str | None) -> Program:
    phases: list[Callable[[Op], bool]] = [
        is_forward_matmul,
        lambda op: op.name == "dot_general" and op.origin.is_recomputed,
    ]
    for is_root in phases:
        forward = ancestors(program.ops, is_root)
        primal = Program((), tuple(op for op in program.ops if op in forward), ())
        if found := list(find_attentions(Uses(primal), least_scores)):
            graph, equals, live = Uses(program), first_equals(program), _live(program)
            copies = later_equals(equals)
            halves = (_Halves(graph, one, equals, copies, live) for one in found)
            replacements = [new for one in halves for new in one.replacements(target, unfit)]
            program = replaced(program, replacements)[0] if replacements else program
    return program


def _live(program: Program) -> set[Value]:
    return {value for op in prune(program).ops for value in op.outputs}


class _Halves:
    """One attention, and all that the step computes from its scores."""

    def __init__(
        self,
        graph: Uses,
        found: Found,
        equals: Mapping[Value, Value],
        copies: Mapping[Value, Sequence[Value]],
        live: set[Value],
    ) -> None:
        self._graph, self._found, self._equals, self._live = graph, found, equals, live
        self._copies = copies
        scores, labels = found.scores
        recomputed = (v for v in copies[scores] if graph.producers[v].origin.is_recomputed)
        self._entries = [scores, *recomputed]
        self._labels = dict.fromkeys(self._entries, labels)
        self._inside = self._propagate_labels()
        self._probe = Probe(graph, found, equals, self._labels)
        self._cotangents: set[Labelled] = set()
        self._of_weights: Labelled | None = None

    def _propagate_labels(self) -> list[Op]:
        """Labels the values that light ops compute from the scores, and gives those ops."""
        ops, waiting = set[Op](), list(self._entries)
        while waiting:
            for op in self._graph.users[waiting.pop()]:
                if op and op not in ops and is_light(op):
                    ops.add(op)
                    waiting += op.outputs
        for op in (inside := self._graph.in_order(ops)):
            known = [self._labels[v] for v in op.inputs if v in self._labels]
            self._labels[op.outputs[0]] = _labels_after(op, known)
        return inside

    def replacements(self, target: Target, unfit: str | None) -> list[Replacement]:
        inside, users = set(self._inside), self._graph.users
        readers = {op for value in self._labels for op in users[value] if op and op not in inside}
        dots = self._graph.in_order(op for op in readers if op.name == "dot_general")
        exits = [found for op in dots if (found := self._matmul_exit(op))]
        gone = {*inside, *(found.op for found in exits)}
        needed = {
            value
            for value in self._labels
            for op in users[value]
            if op is None or (op not in gone and not self._live.isdisjoint(op.outputs))
        }
        for op in reversed(self._inside):
            if op.outputs[0] in needed and op.outputs[0] in self._live:
                if found := self._mask_exit(op):
                    exits.append(found)
                else:
                    needed.update(op.inputs)
        if not needed.isdisjoint(self._entries) or len(self._cotangents) > 1:
            return []
        exits = [x for x in exits if x.op.outputs[0] in self._live]
        if any(x.position > _VALUES for x in exits):
            unfit = unfit or "a bias or scale has a gradient"
        structs = [value.struct() for value, _ in self._found.inputs]
        arrays = jax.eval_shape(self._found.arranged, structs)
        attention = kernels.with_kernel(self._found.described(unfit), arrays, target)
        return self._replacements(attention, exits)

    def _first(self, value: Value) -> Value:
        return self._equals.get(value, value)

    def _is_input(self, value: Value, position: int) -> bool:
        return self._first(value) is self._first(self._found.inputs[position][0])

    def _matmul_exit(self, dot: Op) -> _Exit | None:
        if sum(value in self._labels for value in dot.inputs) != 1:
            return None
        side, inputs = int(dot.inputs[1] in self._labels), self._found.inputs
        own, other = (dot.inputs[side], self._labels[dot.inputs[side]]), dot.inputs[1 - side]
        if not _same_letters(own[1], self._found.order):
            return None

        def giving(position: int, others: Labels) -> _Exit | None:
            labels = _product_labels(dot, *((others, own[1]) if side else (own[1], others)))
            wanted = self._found.result[1] if position == _RESULT else inputs[position][1]
            if not labels or not _same_letters(labels, wanted):
                return None
            return _Exit(dot, position, labels)

        if self._probe.is_weights(own):
            if self._is_input(other, _VALUES) and (found := giving(_RESULT, inputs[_VALUES][1])):
                return found
            for labels in self._labellings(other, self._found.result):
                if found := giving(_VALUES, labels):
                    self._note_cotangent(other, labels)
                    return found
        for position, partner in ((_QUERIES, _KEYS), (_KEYS, _QUERIES)):
            found = giving(position, inputs[partner][1]) if self._is_input(other, partner) else None
            if found and self._is_gradient(own, self._found.scores):
                return found
        return None

    def _mask_exit(self, op: Op) -> _Exit | None:
        own = op.outputs[0], self._labels[op.outputs[0]]
        for position, mask in enumerate(self._found.masks.leaves, _VALUES + 1):
            fits = is_float(mask[0]) and _same_letters(own[1], mask[1])
            if fits and op.role is Role.BACKWARD and self._is_gradient(own, mask):
                return _Exit(op, position, own[1])
        return None

    def _is_gradient(self, own: Labelled, of: Labelled) -> bool:
        """Whether `own` is the gradient `of` a value. The first hit sets the weights' cotangent."""
        if self._of_weights:
            return self._probe.is_gradient(own, of, self._of_weights)
        self._probe.value(own)
        for of_weights, of_result in self._cotangent_candidates():
            if self._probe.is_gradient(own, of, of_weights):
                self._of_weights = of_weights
                self._note_cotangent(*of_result)
                return True
        return False

    def _cotangent_candidates(self) -> Iterator[tuple[Labelled, Labelled]]:
        """The products of the values with something that is shaped like the result."""
        of_values = self._found.inputs[_VALUES][1]
        for dot, side in itertools.product(list(self._probe.matmuls), (0, 1)):
            if not self._is_input(dot.inputs[side], _VALUES):
                continue
            other = dot.inputs[1 - side]
            for given in self._labellings(other, self._found.result):
                labels = _product_labels(dot, *((given, of_values) if side else (of_values, given)))
                if labels and _same_letters(labels, self._found.order):
                    yield (dot.outputs[0], labels), (other, given)

    @staticmethod
    def _labellings(value: Value, like: Labelled) -> Iterator[Labels]:
        """The ways in which `value` could be a transpose of `like`."""
        dims = [(k, size) for k, size in zip(like[1], like[0].shape, strict=True) if k]
        for order in itertools.permutations(dims):
            if tuple(size for _, size in order) == long_dims(value.shape):
                yield relabelled(tuple(k for k, _ in order), value.shape)

    def _note_cotangent(self, value: Value, labels: Labels) -> None:
        def source(labelled: Labelled) -> Labelled:
            value, labels = peeled(self._graph, *labelled)
            return self._first(value), labels

        if all(source(known) != source((value, labels)) for known in self._cotangents):
            self._cotangents.add((value, labels))

    def _replacements(self, attention: Attention, exits: Sequence[_Exit]) -> list[Replacement]:
        found, forward = self._found, Builder(self._found.ops[0])
        arrays = forward.call_all(lambda *xs: found.arranged(xs), [x for x, _ in found.inputs])
        results = forward.call_all(lambda *xs: kernels.forward(attention, xs), arrays)
        replacements = [Replacement("", [found.ops[0]], forward.ops)]
        for one in (x for x in exits if x.position == _RESULT):
            view = _defining(one, results[0], found.result_layout)
            replacements.append(Replacement("", [one.op], view))
        if gradients := [x for x in exits if x.position != _RESULT]:
            new = self._backward(attention, gradients, arrays, results)
            replacements.append(Replacement("", [x.op for x in gradients], new))
        return replacements

    def _backward(
        self,
        attention: Attention,
        exits: Sequence[_Exit],
        arrays: Sequence[Value],
        results: Sequence[Value],
    ) -> list[Op]:
        """It reads the forward half's own `arrays` where it can, and so shares their reshards."""
        found, like = self._found, self._graph.in_order(x.op for x in exits)[0]
        ((cotangent, labels),) = self._cotangents
        wanted, count = tuple(sorted({x.position for x in exits})), len(found.inputs)

        def backward(cotangent: Any, *given: Any) -> list[Any]:
            cotangent = arranged(cotangent, labels, found.result_layout)
            return kernels.backward(attention, wanted, given[:count], given[count:], cotangent)

        builder, inputs = Builder(like), [self._as_recomputed(v, like) for v, _ in found.inputs]
        again = builder.call_all(lambda *xs: found.arranged(xs), inputs)
        pairs = zip(inputs, found.inputs, arrays, again, strict=True)
        own = [first if now is value else anew for now, (value, _), first, anew in pairs]
        gradients = builder.call_all(backward, [cotangent, *own, *results])
        for one in exits:
            gradient = gradients[wanted.index(one.position)]
            builder.ops += _defining(one, gradient, found.layouts[one.position])
        return builder.ops

    def _as_recomputed(self, value: Value, like: Op) -> Value:
        """Where `jax.checkpoint` offloads or recomputes an input, backward reads that copy."""
        first, position = self._first(value), self._graph.position
        for copy in reversed([first, *self._copies[first]]):
            op = self._graph.producers.get(copy)
            if op and position[op] < position[like]:
                is_same_checkpoint = op.origin.checkpoint is like.origin.checkpoint
                is_recomputed = op.origin.is_recomputed and is_same_checkpoint
                if is_recomputed or op.name == primitives.OFFLOAD:
                    return copy
        return value


def _defining(one: _Exit, value: Value, layout: Labels) -> list[Op]:
    """Ops that define an exit's result anew, from a `value` in one of the kernel's layouts."""
    builder, (old,) = Builder(one.op), one.op.outputs
    new = builder.call(lambda x: arranged(x, layout, one.labels).astype(old.dtype), [value])
    if builder.ops and builder.ops[-1].outputs == (new,):
        return [*builder.ops[:-1], builder.ops[-1].replace(outputs=(old,))]
    return [Op(primitives.IDENTITY, (value,), (old,), origin=one.op.origin)]


def _labels_after(op: Op, known: Sequence[Labels]) -> Labels:
    """The labels of a light op's result, from those of the operands that have some."""
    known, shape = [moved(op, known[0]), *known[1:]], op.outputs[0].shape
    columns = ([labels[d] for labels in known if labels] for d in range(len(shape)))
    return tuple(
        None if size == 1 else next((k for k in column if k and k != _UNKNOWN), _UNKNOWN)
        for size, column in zip(shape, columns, strict=True)
    )


def _product_labels(dot: Op, left: Labels, right: Labels) -> Labels | None:
    """The labels of a matmul's result, unless it pairs dimensions of different labels."""
    (l_summed, l_batch, l_free), (r_summed, r_batch, r_free) = dot_dims(dot, 0), dot_dims(dot, 1)
    pairs = zip((*l_summed, *l_batch), (*r_summed, *r_batch), strict=True)
    if any(left[a] != right[b] for a, b in pairs):
        return None
    return (*(left[d] for d in (*l_batch, *l_free)), *(right[d] for d in r_free))


def _same_letters(labels: Labels, others: Labels) -> bool:
    return sorted(filter(None, labels)) == sorted(filter(None, others))
