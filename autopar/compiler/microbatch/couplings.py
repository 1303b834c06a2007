"""Orders a pass whose examples interact, so that micro-batches still give its exact numbers.

A first loop runs forward as far as the values that are needed for the whole batch, such as the
embeddings of a contrastive loss. The coupled ops run once, on those merged values. A last loop
repeats the forward ops whose results backward reads, and runs backward. This is known as GradCache.

If much of the model follows the coupling, that part gets a loop of its own between the two.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from autopar.compiler.microbatch.builder import MicroBatchAxis
from autopar.cost.seconds import work
from autopar.errors import CouplingError
from autopar.ir import primitives
from autopar.ir.dataflow import ancestors, dependents
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.layout.placements import Partial
from autopar.rules.registry import rule_for

# Layers after a coupling run on the whole batch if they have at most this share of the earlier
# layers' work. Larger ones get a loop.
_SMALL_SHARE = 0.25


class LoopOps(NamedTuple):
    """The ops of one loop, and the coupled ops after it. `merged` is what those read of it."""

    ops: Sequence[Op]
    merged: Collection[Value]


@dataclasses.dataclass(frozen=True)
class CoupledPass:
    """The new order of a pass through the model.

    Attributes:
        reason: Which line makes the examples interact, as a sentence.
        span: The positions of the pass's ops in the program.
        sections: The ops of each loop.
        whole: The ops that run once, on the whole batch.
        repeated: The forward ops of the first loop that the last loop runs again.
        scalar: The one value through which the coupling reaches backward, if that is a scalar.
    """

    reason: str
    span: range
    sections: Sequence[LoopOps]
    whole: Collection[Op]
    repeated: Sequence[Op]
    scalar: Value | None

    @property
    def repeated_share(self) -> float:
        """The share of the first loop's matmul work that runs twice."""
        first = [op for op in self.sections[0].ops if op not in self.whole]
        again, once = (
            sum(map(work, filter(primitives.has_matmul, x))) for x in (self.repeated, first)
        )
        return again / max(once, 1)


def order_pass(
    program: Program, axis: MicroBatchAxis, start: int, blocked: Op, reason: str
) -> CoupledPass:
    """Orders the pass from op number `start` on, whose matmul `blocked` needs other examples.

    Raises `CouplingError` for a chain of couplings with most of the model between them.
    """
    span = range(start, _end_of_pass(program, axis, program.ops.index(blocked)))
    found = _Pass(program, axis, span, blocked)
    needed = found.needed_whole()
    backward = {value for value in needed if value in found.gradients}
    barriers = [needed]
    if found.share_of(barriers) > max(_SMALL_SHARE, found.share_of([needed - backward, backward])):
        barriers = [needed - backward, backward]
    if found.share_of(barriers) >= 1:
        raise refusal(reason, axis.count, found.chain(barriers))
    sections, coupled = found.sections(barriers), found.coupled(barriers)
    whole = found.on_merged(coupled, {value for section in sections for value in section.merged})
    repeated = found.repeated(sections, whole)
    return CoupledPass(reason, span, sections, whole, repeated, found.scalar(needed))


def refusal(reason: str, count: int, kind: str) -> CouplingError:
    """The error for a step that cannot be split. `kind` says why no further loop would do."""
    return CouplingError(
        reason,
        f"{kind} Splitting the step into {count} micro-batches would change its numbers. Use "
        "accumulate_steps=1, which is exact on any mesh, or Pipeline(exact=False), which averages "
        "the loss over the micro-batches.",
    )


def _end_of_pass(program: Program, axis: MicroBatchAxis, position: int) -> int:
    """The position after the last backward op, before the next forward pass if there is one."""
    end = None
    for i, op in enumerate(program.ops[position:], position):
        if op.role is Role.BACKWARD:
            end = i + 1
        elif end and op.role is Role.FORWARD and axis.splits(op):
            break
    return end or len(program.ops)


def _results(ops: Iterable[Op]) -> set[Value]:
    return {value for op in ops for value in op.outputs}


class _Pass:
    """The dataflow of one pass through the model. A barrier is a set of values needed whole.

    Attributes:
        given: The values that depend on the step's inputs, unlike a fixed mask.
        activations: The results of split matmuls, and all values computed from them.
        gradients: The results of the pass's backward ops, and all values computed from them.
        examples: Those activations, of earlier passes too, that still hold single examples.
        trained: The ops that gradients depend on, or all ops if there is no gradient.
        model: Among those, the matmuls that read examples, and the ops that they depend on.
    """

    def __init__(self, program: Program, axis: MicroBatchAxis, span: range, blocked: Op) -> None:
        self.axis, self.ops = axis, program.ops[span.start : span.stop]
        self.body, self.given = Program((), self.ops, ()), dependents(program, program.inputs)
        self.gradients = self._after(_results(op for op in self.ops if op.role is Role.BACKWARD))
        # A sum over the batch holds no examples, so neither does what follows from it alone.
        self.examples = set[Value]()
        for op in program.ops[: span.stop]:
            if not self.examples.isdisjoint(op.inputs) or (
                primitives.has_matmul(op) and axis.splits(op)
            ):
                self.examples.update(v for v in op.outputs if not self._is_partial(v))
        reads_examples = (op for op in self.ops if axis.splits(op) or self.examples & {*op.inputs})
        matmuls = {blocked, *filter(primitives.has_matmul, reads_examples)}
        self.activations = self._after(_results(matmuls)) | self.examples
        self.trained = ancestors(self.ops, lambda op: op.role is Role.BACKWARD) or {*self.ops}
        self.model = ancestors(self.ops, (matmuls & self.trained | {blocked}).__contains__)

    def _after(self, values: Iterable[Value]) -> set[Value]:
        return dependents(self.body, values)

    def _before(self, values: set[Value]) -> set[Op]:
        return ancestors(self.ops, lambda op: not values.isdisjoint(op.outputs))

    def _is_partial(self, value: Value) -> bool:
        return isinstance(self.axis.layout.produced.get(value), Partial)

    def _has_weights(self, op: Op) -> bool:
        """Whether `op` is a matmul of a layer, rather than one between activations."""
        others = (
            v
            for v in op.inputs
            if v not in self.activations and not self.axis.layout.produced.get(v)
        )
        return primitives.has_matmul(op) and any(v.ndim > 1 and v in self.given for v in others)

    def needed_whole(self) -> set[Value]:
        """The activations and sums of which some op of the model needs all the micro-batches.

        The results of a scan that needs them inside count too.
        """
        found = set()
        for op in self.model:
            found.update(self.axis.incomplete_operands(op))
            if self.axis.blocker(op):
                found.update(
                    v for v in (*op.inputs, *op.outputs) if self.axis.layout.produced.get(v)
                )
        return found & self.activations

    def coupled(self, barriers: Sequence[set[Value]]) -> set[Op]:
        """The ops on a path from one value of a barrier to another, and those that mix examples."""
        found = {
            op for op in self.model if self.axis.blocker(op) and self.activations & {*op.outputs}
        }
        for barrier in barriers:
            late = self._after(barrier)
            found.update(op for op in self._before(barrier) if not late.isdisjoint(op.inputs))
        return found

    def _only_reads_whole(self, op: Op) -> bool:
        """Whether a scan mixes examples only by reading whole operands, as when it slices them."""
        if op.name != "scan" or not self.axis.blocker(op):
            return False
        (body,) = op.regions
        read = (self.axis.incomplete_operands(inner) for inner in self.axis.blocked_ops(body))
        operands = {value for i, value in enumerate(body.inputs) if i not in op.carries}
        return all(values and operands.issuperset(values) for values in read)

    def _layers(self, ops: Collection[Op]) -> list[Op]:
        forward = (op for op in self.ops if op in ops and op.role is not Role.BACKWARD)
        return [op for op in forward if self._has_weights(op) and not self._only_reads_whole(op)]

    def share_of(self, barriers: Sequence[set[Value]]) -> float:
        """The work of the layers that would run on the whole batch, over that of earlier ones."""
        coupled = self.coupled(barriers)
        earlier = filter(primitives.has_matmul, self._before(barriers[0]) - coupled)
        forward = (op for op in earlier if op.role is not Role.BACKWARD)
        return sum(map(work, self._layers(coupled))) / max(sum(map(work, forward)), 1)

    def chain(self, barriers: Sequence[set[Value]]) -> str:
        """Describes a chain of couplings, by the first one that follows a layer after another."""
        layers = self._layers(self.coupled(barriers))
        later = self._after(layers[0].outputs)
        mixing = (
            op
            for op in self.ops
            if op in self.model and later.intersection(self.axis.incomplete_operands(op))
        )
        again = self.axis.blocker(layers[0]) or next(mixing, layers[0])
        if not again.regions and rule_for(again) is None:
            return (
                f"An op with no rule counts as mixing the examples, and {again.name} at "
                f"{again.source} makes that a chain through the model."
            )
        if self.axis.blocker(layers[0]):
            where = f"That happens in each trip of the {layers[0].name} at {layers[0].source}"
        else:
            where = f"After further layers, the examples interact again at {again.source}"
        return (
            f"{where}. This is a chain of couplings inside the model, as with a batch norm in "
            "every layer, and each link would need another pass."
        )

    def sections(self, barriers: Sequence[set[Value]]) -> list[LoopOps]:
        """The ops of each loop, which are those that its barrier needs.

        So that little is kept for the whole batch, a loop also takes what follows from the barrier
        before it, and the ops that no gradient needs, such as metrics, once their operands exist.
        """
        found, left, passed = [], list(self.ops), set[Value]()
        coupled = self.coupled(barriers)
        for barrier in barriers:
            now, late = self._before(barrier), self._after(barrier)
            pending = set[Value]()
            for op in left:
                is_untrained = not self.gradients or op not in self.trained
                is_due = passed.intersection(op.inputs) or (
                    is_untrained and pending.isdisjoint(op.inputs)
                )
                if is_due and late.isdisjoint(op.inputs):
                    now.add(op)
                elif op not in now:
                    pending.update(op.outputs)
            now = ancestors(left, now.__contains__)
            read = {value for op in now & coupled for value in op.inputs}
            found.append(LoopOps([op for op in left if op in now], barrier | read))
            left, passed = [op for op in left if op not in now], late
        return [*found, LoopOps(left, ())]

    def on_merged(self, coupled: set[Op], merged: set[Value]) -> set[Op]:
        """Adds to `coupled` the matmuls between merged values, such as a similarity matrix's."""
        found, ready = set(coupled), set(merged)
        for op in self.ops:
            read = self.activations.intersection(op.inputs)
            if op in coupled or (
                read and read <= ready and not self._has_weights(op) and not op.regions
            ):
                ready.update(op.outputs)
                if primitives.has_matmul(op):
                    found.add(op)
        return found

    def repeated(self, sections: Sequence[LoopOps], whole: Collection[Op]) -> list[Op]:
        """The first loop's forward ops whose results the last loop's backward pass needs."""
        first, last = sections[0], sections[-1]
        readers = (op for op in last.ops if op in self.trained and op not in whole)
        needed = {value for op in readers for value in op.inputs if value not in first.merged}
        if not self.gradients:
            return []
        found = []
        for op in reversed(first.ops):
            if op not in whole and op.outputs[0] not in self.gradients and needed & {*op.outputs}:
                found.append(op)
                needed.update(op.inputs)
        return found[::-1]

    def scalar(self, needed: set[Value]) -> Value | None:
        """The only scalar that follows from `needed` and is spread over the examples, if any."""
        late = self._after(needed)
        spreading = (op for op in self.model if any(value.size > 1 for value in op.outputs))
        found = {v for op in spreading for v in op.inputs if v in late and v.size == 1}
        return found.pop() if len(found) == 1 else None
