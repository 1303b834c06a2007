"""Undoes a reshape that joins two dimensions of the scores, as of grouped queries' heads.

Attention is matched dimension by dimension, so the ops between such a reshape and its inverse
are written again with the two apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from autopar.ir.edit import Builder, clone, rewrite
from autopar.ir.program import Op, Program, Value
from autopar.rewrites.attention.probe import is_light
from autopar.rewrites.uses import keeps_order


class _Apart(NamedTuple):
    """A value again, with its dimension `dim` as two of these `sizes`."""

    value: Value
    dim: int
    sizes: tuple[int, ...]


def with_heads_apart(program: Program, least_scores: int) -> Program:
    """The rewritten program, with its dead ops left in; or itself if it has no such reshape."""
    if not any(_joining(op, least_scores) for op in program.ops):
        return program
    known: dict[Value, _Apart] = {}

    def rewriter(op: Op, builder: Builder) -> Value | None:
        source = next((known[value] for value in op.inputs if value in known), None)
        if source is None:
            if found := _joining(op, least_scores):
                known[op.outputs[0]] = found
            return None
        if op.name == "reshape" and op.outputs[0].shape == source.value.shape and _is_plain(op):
            return source.value
        if not is_light(op):
            return None
        operands = [
            known[v].value if v in known else _parted(program, builder, v, source)
            for v in op.inputs
        ]
        if any(v in known and known[v][1:] != source[1:] for v in op.inputs):
            return None
        new, dim = _on_parts(op, builder, operands, source)
        if dim is None:
            return new
        joined = builder.call(lambda x: x.reshape(op.outputs[0].shape), [new])
        known[joined] = _Apart(new, dim, source.sizes)
        return joined

    return rewrite(program, rewriter, regions=False)


def _is_plain(reshape: Op) -> bool:
    return not reshape.params.get("dimensions")


def _joining(op: Op, least: int) -> _Apart | None:
    if op.name != "reshape" or not _is_plain(op) or op.outputs[0].ndim < 3:
        return None
    old, new = op.inputs[0].shape, op.outputs[0].shape
    if len(old) != len(new) + 1 or op.outputs[0].size < least:
        return None
    for dim in range(len(new)):
        if old[:dim] == new[:dim] and old[dim + 2 :] == new[dim + 1 :] and not keeps_order(op):
            return _Apart(op.inputs[0], dim, old[dim : dim + 2])
    return None


def _shape(shape: Sequence[int], dim: int, sizes: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:dim], *(sizes if shape[dim] > 1 else (1, 1)), *shape[dim + 1 :])


def _dims(dims: Sequence[int], parted: int) -> list[int]:
    """Dimensions' numbers once that of `parted` is two."""
    return [n for d in dims for n in ((d, d + 1) if d == parted else (d + (d > parted),))]


def _parted(program: Program, builder: Builder, value: Value, like: _Apart) -> Value:
    """Another operand of an elementwise op. A broadcast stays one, so that a mask stays small."""
    if not value.ndim:
        return value
    shape, op = _shape(value.shape, like.dim, like.sizes), program.producers.get(value)
    if not op or op.name != "broadcast_in_dim":
        return builder.call(lambda x: x.reshape(shape), [value])
    dims, source = list(op.params["broadcast_dimensions"]), op.inputs[0]
    if like.dim in dims:
        source = _parted(program, builder, source, like._replace(dim=dims.index(like.dim)))
    return builder.call(lambda x: lax.broadcast_in_dim(x, shape, _dims(dims, like.dim)), [source])


def _on_parts(
    op: Op, builder: Builder, operands: Sequence[Value], source: _Apart
) -> tuple[Value, int | None]:
    """The op's result from parted operands, and which of its dimensions is parted, if any."""
    (result,), at, params = op.outputs, source.dim, dict(op.params)
    if op.name == "transpose":
        dim = params["permutation"].index(at)
        params["permutation"] = tuple(_dims(params["permutation"], at))
    elif op.name in ("reduce_max", "reduce_sum"):
        dim = None if at in params["axes"] else at - sum(d < at for d in params["axes"])
        params["axes"] = tuple(_dims(params["axes"], at))
    elif op.name == "broadcast_in_dim":
        dim = params["broadcast_dimensions"][at]
        params["broadcast_dimensions"] = tuple(_dims(params["broadcast_dimensions"], dim))
        params["shape"] = _shape(result.shape, dim, source.sizes)
    elif op.name in ("reshape", "squeeze"):
        before = sum(size != 1 for size in op.inputs[0].shape[:at])
        dim = [d for d, size in enumerate(result.shape) if size != 1][before]
        shape = _shape(result.shape, dim, source.sizes)
        return builder.call(lambda x: x.reshape(shape), operands), dim
    else:
        dim = at
    new = result.like(result.shape if dim is None else _shape(result.shape, dim, source.sizes))
    return builder.add(clone(op, operands, params=params, outputs=(new,)))[0], dim
