"""Implements `fuse_all_optimizer_ops`: fewer, larger collectives and updates for small arrays.

The pass runs after layouts are chosen, so that packing only concatenates each device's own shards
and moves no data between devices.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from autopar.cost.ops import local_bytes
from autopar.ir import primitives
from autopar.ir.program import Op, Program, Value
from autopar.ir.replace import Replacement, replaced
from autopar.layout.attrs import attr_of
from autopar.layout.dist_attr import OpDistAttr, TensorDistAttr
from autopar.layout.placements import Shape
from autopar.resharding.functions import Run, changed_axes
from autopar.rewrites.buckets import buckets
from autopar.rewrites.build import report
from autopar.rewrites.flat_updates import flat_updates
from autopar.rewrites.uses import Uses


def coalesce(program: Program) -> Program:
    """Buckets small gradient reductions, then merges the optimizer updates of small leaves."""
    for find in (_bucketed_reductions, _flattened_updates):
        graph = Uses(program)
        program, made = replaced(program, find(graph))
        report("fuse_all_optimizer_ops", made, graph.position)
    return program


def _flattened_updates(graph: Uses) -> Iterator[Replacement]:
    """Runs `flat_updates`, with the new ops that it asks for built as ops on local shards."""
    attrs = graph.program.attrs

    def emit(fn: Any, inputs: Sequence[Value], outputs: Sequence[Value], like: Op) -> Op:
        given = [attrs.get(value) or attr_of(like.dist.mesh, value.ndim) for value in inputs]
        return _local_op(
            fn, zip(inputs, given, strict=True), [(v, attrs[v]) for v in outputs], like
        )

    return flat_updates(graph, emit)


def _local_op(fn: Any, inputs: Any, outputs: Any, like: Op) -> Op:
    """An op that calls `fn` on each device's shards, with the mesh, origin and site of `like`.

    `inputs` and `outputs` are (value, layout) pairs.
    """
    operands, operand_attrs = zip(*inputs, strict=True)
    results, result_attrs = zip(*outputs, strict=True)
    dist = OpDistAttr(like.dist.mesh, operand_attrs, result_attrs)
    op = Op(primitives.LOCAL, operands, results, {"fn": fn}, dist_attr=dist)
    return op.replace(origin=like.origin, site=like.site)


def _scatter_axes(op: Op) -> Run | None:
    """The mesh axes that a reduce-scatter shards its result over. `None` for an all-reduce."""
    (src,), (dst,) = op.dist.operands, op.dist.results
    return Run.of(dst, changed_axes(src, dst))


def _bucket_key(op: Op) -> Any:
    """A key that is equal for reductions that can share a collective. `None` for other ops.

    The reductions are the reshards from partial to replicated (`p_to_r`, an all-reduce) and from
    partial to sharded (`p_to_s`, a reduce-scatter). The key has the site, the dtype, the axes that
    already shard the operand, the partial axes before and after, and the axes scattered over.
    """
    if op.name != primitives.RESHARD or op.params["func"].name not in ("p_to_r", "p_to_s"):
        return None
    (src,), (dst,) = op.dist.operands, op.dist.results
    run = _scatter_axes(op)
    splitting = tuple(sorted(axis for axes in src.dims_mapping for axis in axes))
    pending = tuple(src.partial.items()), tuple(dst.partial.items())
    return op.site, op.inputs[0].dtype, splitting, pending, run.axes if run else ()


def _bucketed_reductions(graph: Uses) -> Iterator[Replacement]:
    """Replaces each bucket of gradient reductions by pack, one collective, and unpack.

    The packed buffer has one row for each device that it is scattered to, so a single row for an
    all-reduce. A row holds that device's part of every gradient, flattened and concatenated.
    """

    def nbytes(op: Op) -> int:
        return local_bytes(op.inputs[0], op.dist.operands[0])

    for ops in buckets(graph.program, _bucket_key, nbytes):
        last = ops[-1]
        _, dtype, splitting, (before, after), scattering = _bucket_key(last)
        mesh = last.dist.mesh
        shapes = tuple(op.dist.results[0].local_shape(op.outputs[0].shape) for op in ops)
        width = sum(map(math.prod, shapes)) * mesh.axis_size(*splitting)
        shape = (mesh.axis_size(*scattering), width)
        src = TensorDistAttr(mesh, ((), splitting), dict(before))
        dst = TensorDistAttr(mesh, (scattering, splitting), dict(after))
        packed, reduced = Value(shape, dtype), Value(shape, dtype)
        operands = [(op.inputs[0], op.dist.operands[0]) for op in ops]
        results = [(op.outputs[0], op.dist.results[0]) for op in ops]
        dist = OpDistAttr(mesh, (src,), (dst,))
        new = [
            _local_op(_Pack(tuple(map(_scatter_axes, ops))), operands, [(packed, src)], last),
            last.replace(inputs=(packed,), outputs=(reduced,), dist_attr=dist),
            _local_op(_Unpack(shapes), [(reduced, dst)], results, last),
        ]
        yield Replacement(f"{len(ops)} gradients in one collective", ops, new)


@dataclasses.dataclass(frozen=True)
class _Pack:
    """Packs gradients into one 2-D buffer. `runs` says how each is divided into the rows."""

    is_plain_data = True
    runs: tuple[Run | None, ...]

    def __call__(self, *shards: Any) -> list[Any]:
        rows = [
            run.scatter(x) if run else jnp.asarray(x)[None]
            for run, x in zip(self.runs, shards, strict=True)
        ]
        return [jnp.concatenate([x.reshape(len(x), -1) for x in rows], axis=1)]


@dataclasses.dataclass(frozen=True)
class _Unpack:
    """Splits the one row that a device has after the reduction into shards of these `shapes`."""

    is_plain_data = True
    shapes: tuple[Shape, ...]

    def __call__(self, bucket: Any) -> list[Any]:
        parts = lax.split(bucket[0], [math.prod(shape) for shape in self.shapes])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]
