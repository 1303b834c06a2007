"""Steps that slice their own batch, as to accumulate gradients or to make several updates.

The batch's split ends where its rows are cut into slices. So each slice is split anew.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from autopar.compiler.microbatch.rows import example_rows
from autopar.ir import primitives
from autopar.ir.edit import Builder, clone, prune, substitute
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.scans import ScanParts
from autopar.layout.constraint import Constraint

MOST_UNROLLED = 64
"""The longest loop over slices that is unrolled, since planning takes time for each trip."""
_CUTS = ("dynamic_slice", "gather", "slice", "split", "unstack")


def own_slices(program: Program, batch: Collection[Value]) -> list[Value]:
    """The slices of the batch's rows, at any depth, that have several rows and reach a matmul."""
    found = [*_slices(program, {*batch}, set())]
    return [value for value in found if _reaches_matmul(program, value)]


def chunks(program: Program, batch: Collection[Value]) -> list[Value]:
    """Like `own_slices`, but of activations too, as a chunked loss takes them."""
    found = [*_slices(program, {*batch}, set())]
    cutting = [op for op in program.ops if op.regions or _cuts_activations(op)]
    if cutting:
        found += _slices(program.with_ops(cutting), example_rows(program, batch), set())
    return [value for value in dict.fromkeys(found) if _reaches_matmul(program, value)]


def _cuts_activations(op: Op) -> bool:
    """Not a gather, which picks tokens for experts, nor the transpose of a concatenation."""
    is_forward = op.role is not Role.BACKWARD or op.origin.is_recomputed
    return is_forward and op.name in _CUTS and op.name != "gather"


def _slices(program: Program, rows: set[Value], thin: set[Value]) -> Iterator[Value]:
    """Yields the slices of `rows`, the values that have the examples along dimension 0.

    `thin` are known slices. One with a single row, such as `[1, n, d]`, counts once a reshape or
    squeeze gives it several.
    """
    yield from (value for value in thin if _has_rows(value))
    thin = {value for value in thin if not _has_rows(value)}
    for op in program.ops:
        if op.name in ("scan", "while"):
            pairs = [*zip(op.inputs, op.regions[0].inputs, strict=True)]
            whole = {inner for outer, inner in pairs[: op.carries.start] if outer in rows}
            sliced = {inner for outer, inner in pairs[op.carries.stop :] if outer in rows}
            if whole or sliced:
                yield from _slices(op.regions[0], whole, sliced)
        elif op.inputs and op.inputs[0] in thin and op.name in ("reshape", "squeeze"):
            yield from filter(_has_rows, op.outputs)
        elif op.inputs and op.inputs[0] in rows and op.inputs[0].ndim:
            is_cut = op.outputs[0].shape[:1] != op.inputs[0].shape[:1] or op.name == "unstack"
            if op.name in _CUTS and is_cut:
                yield from filter(_has_rows, op.outputs)
                thin.update(value for value in op.outputs if not _has_rows(value))
            elif op.name in ("reshape", *_CUTS) or op.name in primitives.ELEMENTWISE:
                rows.update(op.outputs)


def _has_rows(value: Value) -> bool:
    """A vector is more likely one example than many."""
    return value.ndim > 1 and value.shape[0] > 1


def _reaches_matmul(program: Program, value: Value) -> bool:
    reached = {value}
    for op in program.walk():
        if not reached.isdisjoint(op.inputs):
            if primitives.has_matmul(op):
                return True
            reached.update(op.outputs)
    return False


def unroll_over_slices(program: Program, batch: Collection[Value]) -> Program:
    """Unrolls the scans that run the model on slices, and their backward scans.

    Each trip is then a pass of its own, which stages and micro-batches can divide.
    """
    if not (slices := {*own_slices(program, batch)}):
        return program
    builder, rows = Builder(), dict[Value, Sequence[Value]]()
    for op in program.ops:
        builder.current = op
        is_model = op.name == "scan" and primitives.has_matmul(op)
        inside = (v for x in op.inner_ops() for v in x.inputs) if is_model else ()
        is_over_slices = is_model and not (
            slices.isdisjoint(inside) and rows.keys().isdisjoint(op.inputs)
        )
        if is_over_slices and 0 < op.params["length"] <= MOST_UNROLLED:
            unroll(op, builder, rows)
        else:
            builder.add(op)
    return prune(program.with_ops(builder.ops))


def unroll(op: Op, builder: Builder, rows: dict[Value, Sequence[Value]]) -> None:
    """Adds the trips of a scan one by one.

    `rows` has the parts of each stack that an unrolled scan made, and gains this one's.
    """
    scan, trips = ScanParts.of(op), range(op.params["length"])
    carries, made, copies = [outer for outer, _ in scan.inits], {}, []
    for trip in reversed(trips) if op.params["reverse"] else trips:
        env, own = {inner: outer for outer, inner in scan.consts}, Builder(op)
        env |= zip((inner for _, inner in scan.inits), carries, strict=True)
        take = functools.partial(lax.index_in_dim, index=trip, keepdims=False)
        for outer, inner in scan.xs:
            env[inner] = rows[outer][trip] if outer in rows else builder.call(take, [outer])
        for inner_op in scan.ops:
            copy = clone(inner_op, substitute(inner_op.inputs, env))
            env.update(zip(inner_op.outputs, own.add(copy), strict=True))
        carries = [*substitute([inner for _, inner in scan.finals], env)]
        made[trip] = substitute([inner for _, inner in scan.ys], env)
        copies.append(own.ops)
    builder.ops += itertools.chain(*(zip(*copies, strict=True) if _is_half_pass(scan) else copies))
    for j, (outer, _) in enumerate(scan.ys):
        rows[outer] = [made[trip][j] for trip in trips]
        carries.append(builder.call(_stack, rows[outer]))
    for value, outer in zip(carries, op.outputs, strict=True):
        builder.add(Op(primitives.IDENTITY, (value,), (outer,), origin=op.origin))


def _is_half_pass(scan: ScanParts) -> bool:
    """Whether the trips are only forward or only backward, and meet in nothing but running sums.

    They then go through the layers side by side, since cuts follow the order of the ops.
    """
    roles = {op.role for op in scan.ops}
    readers = {value: op for op in reversed(scan.ops) for value in op.inputs}
    pairs = zip(scan.inits, scan.finals, strict=True)
    only_sums = all(
        init.inner in readers and final.inner in readers[init.inner].outputs
        for init, final in pairs
    )
    return only_sums and not {Role.FORWARD, Role.BACKWARD} <= roles


def _stack(*parts: Any) -> Any:
    return jnp.stack(parts)


def split_again(
    program: Program, slices: Collection[Value], axes: Sequence[str]
) -> tuple[Program, list[Value]]:
    """Passes the `slices` through ops that split their rows along `axes`, or with none, do nothing.

    Also returns the results of those ops that are outside any region.
    """
    builder, env = Builder(), dict[Value, Value]()
    for op in program.ops:
        for value in dict.fromkeys(x for x in op.inputs if x in slices and x not in env):
            rows = {"constraint": Constraint(((*axes,), *[()] * (value.ndim - 1)), is_open=True)}
            name, params = (primitives.ANNOTATE, rows) if axes else (primitives.IDENTITY, {})
            (env[value],) = builder.add(
                Op(name, (value,), (value.like(),), params, origin=op.origin)
            )
        regions = tuple(split_again(region, slices, axes)[0] for region in op.regions)
        builder.add(op.replace(inputs=substitute(op.inputs, env), regions=regions))
    return program.with_ops(builder.ops), [*env.values()]
