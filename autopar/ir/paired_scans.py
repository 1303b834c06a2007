"""Runs a pass on a forward scan's body and its backward scan's body as if they were one program.

Differentiating a scan over layers gives two scans: the forward one stacks residuals, and the
backward one reads them. A pass such as attention fusion must see both bodies at once. So they are
joined, passed to it, and separated again, stacking whichever residuals are needed afterwards.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence

from autopar.ir import primitives
from autopar.ir.dataflow import free_values
from autopar.ir.edit import clone, prune, substitute
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.scans import Pair, ScanParts, stacked

Pass = Callable[[Program], Program]
"""A pass must return the same `Program` object if it changes nothing."""
RematPolicy = Callable[[Program], Collection[Value]]
"""Picks the values of a joined body that each scan recomputes instead of receiving them."""
_NO_SCAN = ScanParts((), (), (), (), (), ())


def at_every_depth(program: Program, change: Pass, policy: RematPolicy = lambda _: ()) -> Program:
    """Applies `change` to each scan body or joined pair, each other region, and the program."""

    def inside(body: Program) -> Program:
        return at_every_depth(body, change, policy)

    scans = [op for op in program.ops if op.name == "scan"]
    paired: set[object] = set()
    for backward in (op for op in scans if op.role is Role.BACKWARD):
        if backward in program.ops and (forward := _forward_of(program, backward)):
            program = _JoinedBodies(program, forward, backward).changed(inside, policy)
            paired |= {forward, backward}
    for scan in scans:
        if scan not in paired and scan in program.ops:
            program = _JoinedBodies(program, scan).changed(inside, lambda _: ())

    def with_regions(op: Op) -> Op:
        regions = op.regions if op.name == "scan" else tuple(map(inside, op.regions))
        return op if regions == op.regions else op.replace(regions=regions)

    return change(program.with_ops(map(with_regions, program.ops)))


def _forward_of(program: Program, backward: Op) -> Op | None:
    """Finds the forward scan: the last one of equal length and opposite direction that feeds it."""
    sources = {program.producers.get(outer) for outer, _ in ScanParts.of(backward).xs}
    fitting = (
        op
        for op in reversed(program.ops)
        if op in sources
        and op.name == "scan"
        and op.params["length"] == backward.params["length"]
        and op.params["reverse"] != backward.params["reverse"]
    )
    return next(fitting, None)


class _JoinedBodies:
    """One iteration of a forward scan and of its backward scan, if any, as a single program.

    The program starts with the cheap ops that JAX hoisted out of the scans, such as masks.
    """

    def __init__(self, program: Program, forward: Op, backward: Op | None = None) -> None:
        self._program = program
        self._scans = (forward, backward) if backward else (forward,)
        first, second = ScanParts.of(forward), ScanParts.of(backward) if backward else _NO_SCAN
        self._parts = first, second
        slices = dict((*first.xs, *first.ys))
        self._env = {inner: outer for outer, inner in (*first.consts, *second.consts)}
        self._env |= {
            inner: self._env.get(slices[outer], slices[outer])
            for outer, inner in second.xs
            if outer in slices
        }
        ys = first.ys
        if backward:  # Drop the stacks that only backward slices: `_separated` builds them anew.
            others = (op for op in prune(program).ops if op.outputs != backward.outputs)
            read = {*program.outputs, *(value for op in others for value in op.inputs)}
            read.update(outer for outer, _ in (*second.consts, *second.inits))
            ys = [y for y in ys if y.outer in read]
        self._results = [first.finals, ys, second.finals, second.ys]
        self._outer = _cheap_ancestors(program, [p.outer for p in (*first.consts, *second.consts)])

    def changed(self, change: Pass, policy: RematPolicy) -> Program:
        """Applies `change` to the joined body, and returns the outer program with new scans."""
        inner_ops = (op for parts in self._parts for op in parts.ops)
        ops = [op.replace(inputs=substitute(op.inputs, self._env)) for op in inner_ops]
        outputs = substitute([inner for pairs in self._results for _, inner in pairs], self._env)
        body = Program((), (*self._outer, *ops), outputs)
        new = change(body)
        remat = set(policy(new))
        if new is body and not self._reads_across(body, remat):
            return self._program
        scans = dict(zip(self._scans, self._separated(new, remat), strict=True))
        return self._program.with_ops(scans.get(op, op) for op in self._program.ops)

    def _halves(self, body: Program) -> tuple[list[Op], list[Op]]:
        """Splits a joined body into forward and backward ops, leaving out the hoisted ones.

        A pass gives each new op the origin of an old one, so the origin identifies the scan.
        """
        forward_origins = {op.origin for op in self._parts[0].ops}
        outer = {value for op in self._outer for value in op.outputs}
        inner = [op for op in body.ops if outer.isdisjoint(op.outputs)]
        forward = [op for op in inner if op.origin in forward_origins]
        return forward, [op for op in inner if op.origin not in forward_origins]

    def _reads_across(self, body: Program, values: set[Value]) -> bool:
        """Whether either half reads one of `values` that it does not compute itself."""
        for half in self._halves(body):
            read = values & {value for op in half for value in op.inputs}
            if read - {value for op in half for value in op.outputs}:
                return True
        return False

    def _separated(self, body: Program, remat: set[Value]) -> list[Op]:
        """Rebuilds the scans from a joined body. Forward stacks the residuals backward reads."""
        (first, second), outputs = self._parts, iter(body.outputs)
        finals, ys, back_finals, back_ys = (
            [Pair(outer, next(outputs)) for outer, _ in pairs] for pairs in self._results
        )
        ops, back_ops = (_with_remat(half, body, remat) for half in self._halves(body))
        per_trip = {inner for _, inner in first.inits} | {v for op in ops for v in op.outputs}
        read = _free(back_ops, [*back_finals, *back_ys])
        stacks = [stacked(value, self._scans[0]) for value in read if value in per_trip]
        back_xs = [*first.xs, *(x for x in second.xs if x.inner not in self._env), *stacks]
        forward = ScanParts((), first.inits, first.xs, ops, finals, [*ys, *stacks])
        backward = ScanParts((), second.inits, back_xs, back_ops, back_finals, back_ys)
        return list(map(_build_scan, self._scans, (forward, backward)))


def _cheap_ancestors(program: Program, values: Sequence[Value]) -> list[Op]:
    """The ops that compute `values`, going back no further than a matmul or control flow."""
    found, needed = collections.deque[Op](), set(values)
    for op in reversed(program.ops):
        if not needed.isdisjoint(op.outputs) and not (op.regions or primitives.has_matmul(op)):
            found.appendleft(op)
            needed.update(op.inputs)
    return list(found)


def _with_remat(ops: Sequence[Op], body: Program, remat: set[Value]) -> list[Op]:
    """Returns `ops`, plus copies of the ops of `body` that compute the `remat` values they read."""
    env = {value: value for op in ops for value in op.outputs}
    found: list[Op] = []

    def own(value: Value, reader: Op) -> Value:
        if value in remat and value not in env:
            op = body.producers[value]
            found.append(clone(op, [own(v, reader) for v in op.inputs], origin=reader.origin))
            env.update(zip(op.outputs, found[-1].outputs, strict=True))
        return env.get(value, value)

    for op in ops:
        inputs = tuple(own(value, op) for value in op.inputs)
        found.append(op.replace(inputs=inputs))
    return found


def _free(ops: Sequence[Op], results: Sequence[Pair]) -> list[Value]:
    """The outside values that `ops` need in order to compute `results`."""
    return free_values(prune(Program((), tuple(ops), tuple(inner for _, inner in results))))


def _build_scan(like: Op, parts: ScanParts) -> Op:
    """Builds a scan from `parts`. Each outside value that the body reads becomes a constant."""
    bound = {inner for _, inner in (*parts.inits, *parts.xs)}
    consts = [Pair(v, v) for v in _free(parts.ops, [*parts.finals, *parts.ys]) if v not in bound]
    return dataclasses.replace(parts, consts=consts).build(like)
