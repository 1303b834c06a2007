"""Where `jax.checkpoint` runs a whole scan again, hands some results over from its first run."""

import dataclasses
from collections.abc import Sequence

from autopar.ir.edit import substitute
from autopar.ir.program import Op, Program, Value
from autopar.ir.scans import ScanParts, stacked
from autopar.ir.value_numbering import Meaning, signatures


def keep_across_rescans(program: Program, kept: Meaning) -> Program:
    """Has each first run stack the results of some ops, for the second to read.

    Those ops are the ones for which `kept` gives a meaning. The program is returned itself if
    nothing changes.
    """
    scans = [op for op in program.ops if op.name == "scan"]
    if not any(scan.origin.is_recomputed and _has_kept_op(scan, kept) for scan in scans):
        return program
    reuse = _Reuse(program, kept)
    for i, second in enumerate(scans):
        if second.origin.is_recomputed:
            reuse.link([first for first in scans[:i] if not first.origin.is_recomputed], second)
    if not reuse.replaced:
        return program
    outputs = substitute(program.outputs, reuse.env)
    return program.replace(ops=tuple(reuse.applied(program.ops)), outputs=outputs)


def _has_kept_op(scan: Op, kept: Meaning) -> bool:
    return any(map(kept, scan.regions[0].walk()))


class _Reuse:
    """Gathers the changes, at every depth.

    Attributes:
        replaced: The new form of each op that changed, or None if it is dropped.
        env: What to read in place of the results that are no longer made.
    """

    def __init__(self, program: Program, kept: Meaning) -> None:
        self._keys, self._kept = signatures(program, kept), kept
        self.env: dict[Value, Value] = {}
        self.replaced: dict[Op, Op | None] = {}

    def applied(self, ops: Sequence[Op]) -> list[Op]:
        new = filter(None, (self.replaced.get(op, op) for op in ops))
        return [op.replace(inputs=substitute(op.inputs, self.env)) for op in new]

    def link(self, candidates: Sequence[Op], second: Op) -> list[Value]:
        """Lets `second` reuse the work of a candidate. Gives the results that it then reads."""
        for first in candidates:
            if first in self.replaced or self._keys[first] != self._keys[second]:
                continue
            if self._kept(second):
                self.replaced |= {first: first.replace(params=second.params), second: None}
                self.env.update(zip(second.outputs, first.outputs, strict=True))
                return list(first.outputs)
            if second.name == "scan" and (stacks := self._link_scans(first, second)):
                return stacks
        return []

    def _link_scans(self, first: Op, second: Op) -> list[Value]:
        before, again = ScanParts.of(first), ScanParts.of(second)
        read = dict.fromkeys(value for op in again.ops for value in self.link(before.ops, op))
        if not read:
            return []
        stacks = {value: stacked(value, first) for value in read}
        finals, ys = (
            [pair._replace(inner=self.env.get(pair.inner, pair.inner)) for pair in pairs]
            for pairs in (again.finals, again.ys)
        )
        # The backward scan reads the first run's stacks, and not copies of them.
        self.env.update({outer: stacks[inner].outer for outer, inner in ys if inner in stacks})
        ys = [pair for pair in ys if pair.inner not in stacks]
        first_ops, first_ys = self.applied(before.ops), [*before.ys, *stacks.values()]
        self.replaced[first] = dataclasses.replace(before, ops=first_ops, ys=first_ys).build(first)
        xs, ops = [*again.xs, *stacks.values()], self.applied(again.ops)
        scan = ScanParts(again.consts, again.inits, xs, ops, finals, ys).build(second)
        self.replaced[second] = scan if scan.outputs else None
        return [pair.outer for pair in stacks.values()]
