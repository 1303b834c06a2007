"""Where `jax.checkpoint` recomputes a whole scan, reuses some results of the scan's first run."""

import dataclasses
from collections.abc import Sequence

from autopar.ir.edit import substitute
from autopar.ir.program import Op, Program, Value
from autopar.ir.scans import ScanParts, stacked
from autopar.ir.value_numbering import Meaning, signatures


def keep_across_rescans(program: Program, kept: Meaning) -> Program:
    """Makes the first run of a scan stack some ops' results, which the recomputation then reads.

    The ops to keep are those for which `kept` returns a key, such as an attention's forward kernel.
    Returns the same `program` object if nothing changes.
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
    """Collects the edits to first runs and recomputations, at every depth of nesting.

    Attributes:
        replaced: The new form of each op that changed, or `None` if it is dropped.
        env: The replacement for each result that is no longer computed.
    """

    def __init__(self, program: Program, kept: Meaning) -> None:
        self._keys, self._kept = signatures(program, kept), kept
        self.env: dict[Value, Value] = {}
        self.replaced: dict[Op, Op | None] = {}

    def applied(self, ops: Sequence[Op]) -> list[Op]:
        """Returns `ops` with the edits so far applied."""
        new = filter(None, (self.replaced.get(op, op) for op in ops))
        return [op.replace(inputs=substitute(op.inputs, self.env)) for op in new]

    def link(self, candidates: Sequence[Op], second: Op) -> list[Value]:
        """Makes `second` reuse a candidate that it duplicates. Returns the values reused."""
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
        """Links the ops of two scans' bodies, and returns the new stacks that connect them."""
        before, again = ScanParts.of(first), ScanParts.of(second)
        read = dict.fromkeys(value for op in again.ops for value in self.link(before.ops, op))
        if not read:
            return []
        stacks = {value: stacked(value, first) for value in read}
        finals, ys = (
            [pair._replace(inner=self.env.get(pair.inner, pair.inner)) for pair in pairs]
            for pairs in (again.finals, again.ys)
        )
        # Where the recomputation only restacks a kept value, use the first run's stack instead.
        self.env.update({outer: stacks[inner].outer for outer, inner in ys if inner in stacks})
        ys = [pair for pair in ys if pair.inner not in stacks]
        first_ops, first_ys = self.applied(before.ops), [*before.ys, *stacks.values()]
        self.replaced[first] = dataclasses.replace(before, ops=first_ops, ys=first_ys).build(first)
        xs, ops = [*again.xs, *stacks.values()], self.applied(again.ops)
        scan = ScanParts(again.consts, again.inits, xs, ops, finals, ys).build(second)
        self.replaced[second] = scan if scan.outputs else None
        return [pair.outer for pair in stacks.values()]
