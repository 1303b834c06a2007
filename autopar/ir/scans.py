"""`ScanParts`: a `scan` taken apart, for passes that change what goes in and out of it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from autopar.ir.edit import clone, prune
from autopar.ir.program import Op, Program, Value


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
        count = end - start
        return ScanParts(
            ins[:start], ins[start:end], ins[end:], body.ops, outs[:count], outs[count:]
        )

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
