"""`ScanParts`: a `scan` taken apart, for passes that change what goes in and out of it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autopar.ir import primitives
from autopar.ir.dataflow import dependents
from autopar.ir.edit import clone, prune
from autopar.ir.program import Constant, Op, Program, Value


class Pair(NamedTuple):
    """A value outside a scan, and what stands for it in the body."""

    outer: Value
    inner: Value


@dataclasses.dataclass(frozen=True)
class ScanParts:
    """The operands, body and results of a scan. `inits` and `finals` are those of its carries."""

    consts: Sequence[Pair]
    inits: Sequence[Pair]
    xs: Sequence[Pair]
    ops: Sequence[Op]
    finals: Sequence[Pair]
    ys: Sequence[Pair]

    @staticmethod
    def of(op: Op) -> "ScanParts":
        (body,), start, end = op.regions, op.carries.start, op.carries.stop
        ins, outs = [*map(Pair, op.inputs, body.inputs)], [*map(Pair, op.outputs, body.outputs)]
        finals, ys = outs[: end - start], outs[end - start :]
        return ScanParts(ins[:start], ins[start:end], ins[end:], body.ops, finals, ys)

    def dependents(self, roots: Iterable[Value]) -> set[Value]:
        """`roots`, and the body's values that are computed from them, in this trip or a later."""
        found, size = set(roots), -1
        while len(found) > size:
            size = len(found)
            found = dependents(Program((), tuple(self.ops), ()), found)
            pairs = zip(self.inits, self.finals, strict=True)
            found.update([init.inner for init, final in pairs if final.inner in found])
        return found

    def split(self, like: Op, late: set[Value]) -> list[Op]:
        """Two scans, of which the second makes the `late` values from what the first stacks."""
        if all(inner not in late for _, inner in (*self.finals, *self.ys)):
            return [like]
        # Views and casts of the operands are made again, since stacking would copy the weights.
        unstacked = {inner for _, inner in (*self.consts, *self.xs)}
        for op in self.ops:
            variables = (value for value in op.inputs if not isinstance(value, Constant))
            if op.name in primitives.CHEAP and unstacked.issuperset(variables):
                unstacked.update(op.outputs)
        second = [op for op in self.ops if op.outputs[0] in late or op.outputs[0] in unstacked]
        carries = list(zip(self.inits, self.finals, strict=True))
        read = [value for op in second for value in op.inputs]
        read += [final.inner for init, final in carries if init.inner in late]
        stash = [
            stacked(value, like)
            for value in dict.fromkeys(read)
            if value not in late and value not in unstacked and not isinstance(value, Constant)
        ]

        def half(is_late: bool, ops: Sequence[Op], xs: list[Pair], ys: list[Pair]) -> Op:
            own = [(init, final) for init, final in carries if (init.inner in late) == is_late]
            ys = [*(pair for pair in self.ys if (pair.inner in late) == is_late), *ys]
            inits, finals = [init for init, _ in own], [final for _, final in own]
            return ScanParts(self.consts, inits, [*self.xs, *xs], ops, finals, ys).build(like)

        halves = half(False, self.ops, [], stash), half(True, second, stash, [])
        return [scan for scan in halves if scan.outputs]

    def build(self, like: Op) -> Op:
        """A scan like `like`, with a body of its own, and without what no result needs."""
        results = (*self.finals, *self.ys)
        body = prune(Program((), tuple(self.ops), tuple(pair.inner for pair in results)))
        read = {*body.outputs, *(value for op in body.ops for value in op.inputs)}
        consts, xs = ([p for p in pairs if p.inner in read] for pairs in (self.consts, self.xs))
        operands = (*consts, *self.inits, *xs)
        scan = like.replace(
            params={**like.params, "num_consts": len(consts), "num_carry": len(self.inits)},
            regions=(body.replace(inputs=tuple(pair.inner for pair in operands)),),
        )
        return clone(scan, [p.outer for p in operands], outputs=tuple(p.outer for p in results))


def stacked(inner: Value, scan: Op) -> Pair:
    """A new stack for a value of the scan's body."""
    return Pair(inner.like((scan.params["length"], *inner.shape)), inner)
