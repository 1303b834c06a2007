"""Lets a pass see a scan's body, its constants' light ops and its backward body as one program."""

import collections
from collections.abc import Callable, Collection, Sequence

from autopar.ir import primitives
from autopar.ir.edit import clone, prune, substitute
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.scans import Pair, ScanParts, stacked

Pass = Callable[[Program], Program]
"""It returns the very program that it was given if it changes nothing."""
Repeated = Callable[[Program], Collection[Value]]
"""Which of a joined body's values each scan computes for itself, rather than be handed them."""
_NO_SCAN = ScanParts((), (), (), (), (), ())


def at_every_depth(program: Program, change: Pass, repeated: Repeated = lambda _: ()) -> Program:
    """Applies `change` to each scan or pair of scans, to other regions, and to the program."""

    def inside(body: Program) -> Program:
        return at_every_depth(body, change, repeated)

    scans = [op for op in program.ops if op.name == "scan"]
    paired: set[object] = set()
    for backward in (op for op in scans if op.role is Role.BACKWARD):
        if backward in program.ops and (forward := _forward_of(program, backward)):
            program = _Joined(program, forward, backward).changed(inside, repeated)
            paired |= {forward, backward}
    for scan in scans:
        if scan not in paired and scan in program.ops:
            program = _Joined(program, scan).changed(inside, lambda _: ())

    def with_regions(op: Op) -> Op:
        regions = op.regions if op.name == "scan" else tuple(map(inside, op.regions))
        return op if regions == op.regions else op.replace(regions=regions)

    return change(program.with_ops(map(with_regions, program.ops)))


def _forward_of(program: Program, backward: Op) -> Op | None:
    """The last scan that runs the other way, and stacks something for this one."""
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


class _Joined:
    """One trip of both scans, after the light ops that JAX moved out of them, such as masks."""

    def __init__(self, program: Program, forward: Op, backward: Op | None = None) -> None:
        self._program, self._scans = program, (forward, backward) if backward else (forward,)
        first, second = ScanParts.of(forward), ScanParts.of(backward) if backward else _NO_SCAN
        self._parts = first, second
        slices = dict((*first.xs, *first.ys))
        self._env = {inner: outer for outer, inner in (*first.consts, *second.consts)}
        self._env |= {
            inner: self._env.get(slices[outer], slices[outer])
            for outer, inner in second.xs
            if outer in slices
        }
        live = prune(program).ops if backward else ()
        others = (op for op in live if backward and op.outputs != backward.outputs)
        read = {*program.outputs, *(value for op in others for value in op.inputs)}
        read.update(outer for outer, _ in (*second.consts, *second.inits))
        self._results = [
            first.finals,
            [y for y in first.ys if y.outer in read or not backward],
            second.finals,
            second.ys,
        ]
        self._outer = _light_ancestors(program, [p.outer for p in (*first.consts, *second.consts)])

    def changed(self, change: Pass, repeated: Repeated) -> Program:
        first, second = self._parts
        ops = [
            op.replace(inputs=substitute(op.inputs, self._env)) for op in (*first.ops, *second.ops)
        ]
        outputs = substitute([inner for pairs in self._results for _, inner in pairs], self._env)
        body = Program((), (*self._outer, *ops), outputs)
        new = change(body)
        again = set(repeated(new))
        if new is body and not self._hands_over(body, again):
            return self._program
        scans = dict(zip(self._scans, self._separated(new, again), strict=True))
        return self._program.with_ops(scans.get(op, op) for op in self._program.ops)

    def _halves(self, body: Program) -> tuple[list[Op], list[Op]]:
        """A pass gives its new ops the origins of old ones, and those say where they belong."""
        origins = [{op.origin for op in parts.ops} for parts in self._parts]
        outer = {value for op in self._outer for value in op.outputs}
        inner = [op for op in body.ops if outer.isdisjoint(op.outputs)]
        return [op for op in inner if op.origin in origins[0]], [
            op for op in inner if op.origin not in origins[0]
        ]

    def _hands_over(self, body: Program, values: set[Value]) -> bool:
        return any(
            (values & {v for op in half for v in op.inputs})
            - {v for op in half for v in op.outputs}
            for half in self._halves(body)
        )

    def _separated(self, body: Program, again: set[Value]) -> list[Op]:
        (first, second), outputs = self._parts, iter(body.outputs)
        finals, ys, back_finals, back_ys = (
            [Pair(outer, next(outputs)) for outer, _ in pairs] for pairs in self._results
        )
        ops, back_ops = (_self_sufficient(half, body, again) for half in self._halves(body))
        per_trip = {inner for _, inner in first.inits} | {v for op in ops for v in op.outputs}
        read = _free(back_ops, [*back_finals, *back_ys])
        stacks = [stacked(value, self._scans[0]) for value in read if value in per_trip]
        back_xs = [*first.xs, *(x for x in second.xs if x.inner not in self._env), *stacks]
        forward, *backward = self._scans
        return [
            _scan(forward, first.inits, first.xs, ops, finals, [*ys, *stacks]),
            *(_scan(op, second.inits, back_xs, back_ops, back_finals, back_ys) for op in backward),
        ]


def _light_ancestors(program: Program, values: Sequence[Value]) -> list[Op]:
    found, needed = collections.deque[Op](), set(values)
    for op in reversed(program.ops):
        if not needed.isdisjoint(op.outputs) and not (op.regions or primitives.has_matmul(op)):
            found.appendleft(op)
            needed.update(op.inputs)
    return list(found)


def _self_sufficient(ops: Sequence[Op], body: Program, again: set[Value]) -> list[Op]:
    """`ops`, with copies of the ops of `body` that make the values `again` for them."""
    env = {value: value for op in ops for value in op.outputs}
    found: list[Op] = []

    def own(value: Value, reader: Op) -> Value:
        if value in again and value not in env:
            op = body.producers[value]
            found.append(clone(op, [own(v, reader) for v in op.inputs], origin=reader.origin))
            env.update(zip(op.outputs, found[-1].outputs, strict=True))
        return env.get(value, value)

    for op in ops:
        inputs = tuple(own(value, op) for value in op.inputs)
        found.append(op.replace(inputs=inputs))
    return found


def _free(ops: Sequence[Op], results: Sequence[Pair]) -> list[Value]:
    """What the ops read from elsewhere to give their results."""
    body = prune(Program((), tuple(ops), tuple(inner for _, inner in results)))
    read = dict.fromkeys([*(value for op in body.ops for value in op.inputs), *body.outputs])
    return [v for v in read if v not in body.producers and not isinstance(v, Constant)]


def _scan(
    like: Op,
    inits: Sequence[Pair],
    xs: Sequence[Pair],
    ops: Sequence[Op],
    finals: Sequence[Pair],
    ys: Sequence[Pair],
) -> Op:
    bound = {inner for _, inner in (*inits, *xs)}
    consts = [Pair(value, value) for value in _free(ops, [*finals, *ys]) if value not in bound]
    return ScanParts(consts, inits, xs, ops, finals, ys).build(like)
