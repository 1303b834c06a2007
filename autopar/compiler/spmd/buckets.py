"""`fuse_all_optimizer_ops` on a laid-out program, where it moves nothing between devices."""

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
    for find in (_bucketed_reductions, _flattened_updates):
        graph = Uses(program)
        program, made = replaced(program, find(graph))
        report("fuse_all_optimizer_ops", made, graph.position)
    return program


def _flattened_updates(graph: Uses) -> Iterator[Replacement]:
    attrs = graph.program.attrs

    def emit(fn: Any, inputs: Sequence[Value], outputs: Sequence[Value], like: Op) -> Op:
        given = [attrs.get(value) or attr_of(like.dist.mesh, value.ndim) for value in inputs]
        return _local_op(
            fn, zip(inputs, given, strict=True), [(v, attrs[v]) for v in outputs], like
        )

    return flat_updates(graph, emit)


def _local_op(fn: Any, inputs: Any, outputs: Any, like: Op) -> Op:
    operands, operand_attrs = zip(*inputs, strict=True)
    results, result_attrs = zip(*outputs, strict=True)
    dist = OpDistAttr(like.dist.mesh, operand_attrs, result_attrs)
    op = Op(primitives.LOCAL, operands, results, {"fn": fn}, dist_attr=dist)
    return op.replace(origin=like.origin, site=like.site)


def _scatter_axes(op: Op) -> Run | None:
    """The axes along which a reduction scatters its result, if it does."""
    (src,), (dst,) = op.dist.operands, op.dist.results
    return Run.of(dst, changed_axes(src, dst))


def _bucket_key(op: Op) -> Any:
    if op.name != primitives.RESHARD or op.params["func"].name not in ("p_to_r", "p_to_s"):
        return None
    (src,), (dst,) = op.dist.operands, op.dist.results
    run = _scatter_axes(op)
    splitting = tuple(sorted(axis for axes in src.dims_mapping for axis in axes))
    pending = tuple(src.partial.items()), tuple(dst.partial.items())
    return op.site, op.inputs[0].dtype, splitting, pending, run.axes if run else ()


def _bucketed_reductions(graph: Uses) -> Iterator[Replacement]:
    """A bucket has a row for each device that it is scattered to, and the pieces side by side."""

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
    is_plain_data = True
    shapes: tuple[Shape, ...]

    def __call__(self, bucket: Any) -> list[Any]:
        parts = lax.split(bucket[0], [math.prod(shape) for shape in self.shapes])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]
