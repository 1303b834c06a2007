"""Converts `scan`, `while` and `cond` to ops with regions (see `Op`), and reads `shard_map`.

The ops are pure. A ref that a body writes becomes a carry or a result, and so do the values of the
body's effects.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import UnsupportedError
from autopar.ir import compat
from autopar.ir.effects import MOST_TRIPS, Effect, InBranch, InLoop
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.reader import value_of

_COUNTER = np.dtype("int32")


class Reading(Protocol):
    """What has been read of one body, or of the function. `Inliner` is one.

    Attributes:
        contents: The value that each ref holds by now.
        effects: Those met so far, in order.
        effect_values: The values that they take.
    """

    ops: list[Op]
    contents: dict[Value, Value]
    effects: list[Effect]
    effect_values: list[Value]

    def within(self) -> "Reading": ...

    def inline(self, body: Any, inputs: Sequence[Value], op: Op) -> list[Value]: ...


class _Body:
    """One region of an op, while it is being read.

    Attributes:
        inputs: A value for each of the op's operands. For a ref, it is the first contents.
        operands: The same, with a ref in place of those.
    """

    def __init__(self, outer: Reading, op: Op, scanned: int = 0) -> None:
        self.reading, self._op, first = outer.within(), op, len(op.inputs) - scanned
        self.inputs = [x.like(x.shape[i >= first :]) for i, x in enumerate(op.inputs)]
        self.operands, refs = list(self.inputs), dict[Value, Value]()
        for i, operand in enumerate(op.inputs):
            if operand in outer.contents:  # A `while` can take one ref twice.
                self.operands[i] = ref = refs.setdefault(operand, self.inputs[i].like())
                self.reading.contents.setdefault(ref, self.inputs[i])

    def inline(self, body: Any, inputs: Sequence[Value]) -> list[Value]:
        return self.reading.inline(body, inputs, self._op)

    @property
    def written(self) -> list[int]:
        """The positions of the operands that are refs, and that the body has written."""
        refs = (x for x in dict.fromkeys(self.operands) if x in self.reading.contents)
        return [i for i in map(self.operands.index, refs) if self.final(i) is not self.inputs[i]]

    def final(self, position: int) -> Value:
        return self.reading.contents[self.operands[position]]

    def program(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Program:
        return Program(tuple(inputs), tuple(self.reading.ops), tuple(outputs))


def _contents(outer: Reading, values: Sequence[Value]) -> list[Value]:
    return [outer.contents.get(value, value) for value in values]


def _rebind(outer: Reading, op: Op, positions: Sequence[int]) -> list[Value]:
    """New contents for the refs at these positions among the op's operands."""
    new = {op.inputs[i]: op.inputs[i].like() for i in positions}
    outer.contents.update(new)
    return [*new.values()]


def _with_carries(carried: Sequence[int], consts: int, count: int) -> list[int]:
    """The order of a loop's operands, once the constants at `carried` are its first carries."""
    return [*(i for i in range(consts) if i not in carried), *carried, *range(consts, count)]


def _read_scan(op: Op, outer: Reading) -> Op:
    consts, carry = compat.scan_arity(op.params)
    end, length = consts + carry, op.params["length"]
    body = _Body(outer, op, scanned=len(op.inputs) - end)
    results, operands = body.inline(op.params["jaxpr"], body.operands), _contents(outer, op.inputs)
    carried, rows = [i for i in body.written if i < end], [i for i in body.written if i >= end]
    order = _with_carries(carried, consts, len(operands))
    values = body.reading.effect_values
    inner = [*map(body.final, carried), *results, *map(body.final, rows), *values]
    stacks = [value.like((length, *value.shape)) for value in values]
    outputs = (*_rebind(outer, op, carried), *op.outputs, *_rebind(outer, op, rows), *stacks)
    if body.reading.effects:
        outer.effects.append(InLoop(body.reading.effects, op.source, op.params["reverse"]))
        outer.effect_values += [Constant((), _COUNTER, data=np.int32(length)), *stacks]
    params = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    params |= {"num_consts": consts - len(carried), "num_carry": carry + len(carried)}
    region = body.program([body.inputs[i] for i in order], inner)
    inputs = tuple(operands[i] for i in order)
    return op.replace(inputs=inputs, outputs=outputs, params=params, regions=(region,))


def _read_cond(op: Op, outer: Reading) -> Op:
    """Moves the branch index from the first operand to the last."""
    params = dict(op.params)
    op = op.replace(inputs=(*op.inputs[1:], op.inputs[0]))
    operands, bodies = _contents(outer, op.inputs), [_Body(outer, op) for _ in params["branches"]]
    results = [
        b.inline(x, b.operands[:-1]) for b, x in zip(bodies, params.pop("branches"), strict=True)
    ]
    written = sorted({i for body in bodies for i in body.written})
    regions = []
    for body, own in zip(bodies, results, strict=True):
        own += map(body.final, written)
        for other in bodies:
            values = other.reading.effect_values
            own += values if other is body or not values else body.inline(_zeros(values), [])
        regions.append(body.program(body.inputs, own))
    values = [value.like() for body in bodies for value in body.reading.effect_values]
    if any(body.reading.effects for body in bodies):
        outer.effects.append(InBranch([body.reading.effects for body in bodies]))
        outer.effect_values += [operands[-1], *values]
    outputs = (*op.outputs, *_rebind(outer, op, written), *values)
    return op.replace(
        inputs=tuple(operands), outputs=outputs, params=params, regions=tuple(regions)
    )


def _zeros(values: Sequence[Value], *rows: int) -> Callable[[], list[Any]]:
    return lambda: [jnp.zeros((*rows, *value.shape), value.dtype) for value in values]


def _read_while(op: Op, outer: Reading) -> Op:
    """Gives the body and the predicate all of the op's operands."""
    tested, consts = (
        op.params["cond_nconsts"],
        op.params["cond_nconsts"] + op.params["body_nconsts"],
    )
    # Under `vmap` the predicate is an array, as each example stops on its own. The loop runs until
    # all have stopped, and a mask freezes the carries of those that are done.
    masked = op.params["cond_jaxpr"].out_avals[0].ndim > 0

    def running(body: _Body) -> list[Value]:
        return body.inline(op.params["cond_jaxpr"], body.operands[:tested] + body.operands[consts:])

    body, test = _Body(outer, op), _Body(outer, op)
    goes_on = test.inline(lambda x: [x.any()], running(test)) if masked else running(test)
    if test.written or test.reading.effects:
        raise UnsupportedError(
            f"{op.source}: the loop's predicate prints or writes a ref. Do that in its body."
        )
    mask = running(body) if masked else []
    results = body.inline(op.params["body_jaxpr"], body.operands[tested:])
    carried, operands = body.written, _contents(outer, op.inputs)
    order = _with_carries(carried, consts, len(operands))
    inputs, inner = [operands[i] for i in order], [body.inputs[i] for i in order]
    results = [*map(body.final, carried), *results]
    if masked:
        if any(x.shape[: mask[0].ndim] != mask[0].shape for x in results):
            raise UnsupportedError(
                f"{op.source}: under vmap this loop writes a ref that is not mapped along its "
                "first dimension. Carry its contents in the loop."
            )
        results = body.inline(_frozen, [*mask, *results, *inner[len(inner) - len(results) :]])
    outputs = [*_rebind(outer, op, carried), *op.outputs]
    logs: list[Value] = []
    if body.reading.effects:
        values = body.reading.effect_values
        logs = [
            Constant((), _COUNTER, data=np.int32(0)),
            *outer.inline(_zeros(values, MOST_TRIPS), [], op),
        ]
        before, after = ([log.like() for log in logs] for _ in range(2))
        results += body.inline(_logged, [*before, *values])
        inputs, inner, outputs = inputs + logs, inner + before, outputs + after
        outer.effects.append(InLoop(body.reading.effects, op.source))
        outer.effect_values += after
    tests = [*(test.inputs[i] for i in order), *(log.like() for log in logs)]
    params = {"num_consts": consts - len(carried), "num_carry": len(outputs), "masked": masked}
    regions = body.program(inner, results), test.program(tests, goes_on)
    return op.replace(inputs=tuple(inputs), outputs=tuple(outputs), params=params, regions=regions)


def _frozen(mask: Any, *carries: Any) -> list[Any]:
    """The first half of `carries` where `mask` holds, and elsewhere the second."""
    return [
        jax.lax.select(jax.lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), new, old)
        for new, old in zip(carries, carries[len(carries) // 2 :], strict=False)
    ]


def _logged(trip: Any, *arrays: Any) -> list[Any]:
    """Counts a trip, and stores the second half of `arrays` in that row of the first."""
    pairs = zip(arrays, arrays[len(arrays) // 2 :], strict=False)
    return [trip + 1, *(log.at[trip].set(value, mode="drop") for log, value in pairs)]


def _read_shard_map(op: Op, outer: Reading) -> Op:
    """Keeps the body as a param, not a region: it has the user's collectives, so cannot shard."""
    manual = op.params["newly_manual_axes"]
    axes = {axis: size for axis, size in op.params["mesh"].shape.items() if axis in manual}
    specs = {name: op.params[name] for name in ("in_specs", "out_specs")}
    inner, jaxpr = outer.within(), op.params["jaxpr"]
    takes_refs = not outer.contents.keys().isdisjoint(op.inputs)
    inputs = [value_of(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]
    outputs = [] if takes_refs else inner.inline(jaxpr, inputs, op)
    if takes_refs or inner.effects:
        raise UnsupportedError(
            f"{op.source}: this shard_map prints or takes a ref, which each device would do in its "
            "own way. Return the values from it, and use them outside."
        )
    body = Program(tuple(inputs), tuple(inner.ops), tuple(outputs))
    return op.replace(params={"body": body, "axes": axes, **specs})


READERS = {
    "shard_map": _read_shard_map,
    "cond": _read_cond,
    "scan": _read_scan,
    "while": _read_while,
}
