"""Hides the forward collectives of `tp` behind their own matmuls.

The next op needs such a collective's result, so nothing else can run beside it. This pass cuts the
collective and its matmul into chunks of rows, so that one chunk travels while the next is
multiplied. XLA's own collective matmul is part of its partitioner, which `shard_map` bypasses.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autopar.cost.ops import local_shapes
from autopar.cost.seconds import op_seconds
from autopar.cost.time import link_along, matmul_seconds
from autopar.ir import primitives
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.replace import Replacement, replaced
from autopar.layout.attrs import fits, padded_dims
from autopar.layout.dist_attr import OpDistAttr, TensorDistAttr
from autopar.layout.mesh import TENSOR_AXIS, role_axes
from autopar.layout.placements import with_dim
from autopar.options.hardware import Hardware
from autopar.resharding.functions import Run, changed_axes

CHUNKS = 4
# With fewer rows, a matmul no longer fills an accelerator.
_FEWEST_ROWS = 512


class _Chunking(NamedTuple):
    """A dimension to cut. It has `blocks` per-device parts, and a chunk takes rows from each."""

    dim: int
    blocks: int


class _Pair(NamedTuple):
    """A collective and the matmuls just before or after it, with how their values are cut."""

    ops: Sequence[Op]
    cuts: Mapping[Value, _Chunking]


def overlap_with_matmuls(program: Program, hardware: Hardware, is_forced: bool) -> Program:
    """Cuts each pair for which the cost model predicts a gain, or with `is_forced`, all."""
    users = collections.defaultdict(list)
    for op in program.ops:
        for value in op.inputs:
            users[value].append(op)
    found, taken = [], set[Op]()
    for op in filter(_is_forward_along_tp, program.ops):
        for group in _groups(op, program, users):
            if taken.isdisjoint(group.ops) and (is_forced or _pays(op, group, hardware)):
                taken.update(group.ops)
                found.append(Replacement("", group.ops, _in_chunks(group, program, users)))

    def inside(op: Op) -> Op:
        regions = tuple(overlap_with_matmuls(r, hardware, is_forced) for r in op.regions)
        return op if regions == op.regions else op.replace(regions=regions)

    program = replaced(program, found)[0]
    return program.with_ops(map(inside, program.ops))


def _is_forward_along_tp(op: Op) -> bool:
    if op.name != primitives.RESHARD or (op.role is Role.BACKWARD and not op.origin.is_recomputed):
        return False
    axes = changed_axes(op.dist.operands[0], op.dist.results[0])
    return {*axes} <= {*role_axes(op.dist.mesh, TENSOR_AXIS)}


def _groups(move: Op, program: Program, users: Mapping[Value, Sequence[Op]]) -> Iterator[_Pair]:
    """The ways to cut a reduction with the matmul before it, or a gather with those after it."""
    (source,), (result,), kind = move.inputs, move.outputs, move.params["func"].kind
    dot = program.producers.get(source)
    is_sum = kind in ("all_reduce", "reduce_scatter") and source not in program.outputs
    for dim in range(source.ndim):
        cuts = dict(zip((source, result), _cuts_around(move, dim), strict=True))
        ops, own = [move], cuts[result]
        if is_sum and dot and _is_beside(dot, move) and users[source] == [move]:
            if operand := _free_dims(dot).get(dim):
                cuts[operand[0]] = cuts[source]._replace(dim=operand[1])
                ops.insert(0, dot)
        elif kind == "all_gather":
            for user in (op for op in users[result] if _is_beside(op, move)):
                for out, operand in _free_dims(user).items():
                    if operand == (result, dim) and len(cuts.keys() & user.inputs) == 1:
                        cuts[user.outputs[0]] = own._replace(dim=out)
                        ops.append(user)
        attrs = program.attrs
        if len(ops) > 1 and all(v in attrs and _divides(v, attrs[v], c) for v, c in cuts.items()):
            yield _Pair(ops, cuts)


def _is_beside(dot: Op, move: Op) -> bool:
    """Whether `dot` is a matmul of two different values, in the same pass and job as `move`."""
    is_dot = dot.name == "dot_general" and len({*dot.inputs}) == 2
    return is_dot and (dot.site, dot.role) == (move.site, move.role)


def _free_dims(dot: Op) -> dict[int, tuple[Value, int]]:
    """For each dimension of the result that comes from one operand alone, that one's dimension."""
    contracted, batch = dot.params["dimension_numbers"]
    free = [
        (value, dim)
        for i, value in enumerate(dot.inputs)
        for dim in range(value.ndim)
        if dim not in (*contracted[i], *batch[i])
    ]
    return dict(enumerate(free, len(batch[0])))


def _cuts_around(move: Op, dim: int) -> list[_Chunking]:
    """How a reshard's operand and result are cut along `dim`, so that their chunks correspond."""
    attrs = *move.dist.operands, *move.dist.results
    runs = [Run.of(attr, changed_axes(*attrs)) for attr in attrs]
    run = next((run for run in runs if run and run.dim == dim), None)
    return [_Chunking(dim, run.blocks * (1 if own else run.count) if run else 1) for own in runs]


def _chunk(value: Value, cut: _Chunking) -> Value:
    return value.like(with_dim(value.shape, cut.dim, value.shape[cut.dim] // CHUNKS))


def _divides(value: Value, attr: TensorDistAttr, cut: _Chunking) -> bool:
    rows, shape = attr.local_shape(value.shape)[cut.dim], _chunk(value, cut).shape
    is_even = value.size and rows % (CHUNKS * cut.blocks) == 0
    return bool(is_even and not padded_dims(attr, value.shape) and fits(attr, shape))


def _pays(move: Op, group: _Pair, hardware: Hardware) -> bool:
    """Whether the traffic that hides outweighs the latency of the further collectives."""
    dots = [op for op in group.ops if op is not move]
    shape, cut = local_shapes(dots[0])[1][0], group.cuts[dots[0].outputs[0]]
    link = link_along(hardware, move.dist.mesh, role_axes(move.dist.mesh, TENSOR_AXIS))
    sending = op_seconds(move, hardware, {}).traffic - link.latency
    hidden = min(sending, sum(matmul_seconds(hardware, dot) for dot in dots))
    rows = shape[cut.dim] if cut.dim == len(shape) - 1 else math.prod(shape[:-1])
    return rows >= CHUNKS * _FEWEST_ROWS and gain(hardware, hidden, link.latency) > 0


def gain(hardware: Hardware, hidden: Any, latency: Any) -> Any:
    """The seconds saved if the shorter of a collective and its matmul takes `hidden` seconds."""
    share = hardware.tensor_overlap * (CHUNKS - 1) / CHUNKS
    extra = latency * (1 - hardware.tensor_overlap) + hardware.op_seconds
    return share * hidden - (CHUNKS - 1) * extra


def _in_chunks(group: _Pair, program: Program, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """A pipeline in which step i runs the first op on chunk i, and the others on chunk i - 1.

    A barrier stands between the steps. Without it, XLA merges the matmuls and collectives again.
    """
    attrs, ops, (first, *others) = program.attrs, list[Op](), group.ops
    chunks = {v: [_chunk(v, cut) for _ in range(CHUNKS)] for v, cut in group.cuts.items()}
    source, middle = next(v for v in first.inputs if v in chunks), first.outputs[0]

    def local(fn: Any, ins: Sequence[Value], outs: Sequence[Value], like: Sequence[Value]) -> None:
        """Adds a per-device op, with the layouts of `like`, repeated over `ins` and `outs`."""
        layouts = [attrs[like[i % len(like)]] for i in range(len(ins) + len(outs))]
        dist = OpDistAttr(first.dist.mesh, (*layouts[: len(ins)],), (*layouts[len(ins) :],))
        op = Op(primitives.LOCAL, (*ins,), (*outs,), {"fn": fn, "is_fusible": True}, dist_attr=dist)
        ops.append(op.replace(origin=first.origin, site=first.site))

    def run(op: Op, i: int, has_company: bool) -> None:
        """Adds `op` on chunk i. `has_company` tells the cost model that a matmul overlaps it."""
        inputs = tuple(chunks[v][i] if v in chunks else v for v in op.inputs)
        mark = {"has_company": has_company} if op.name == primitives.RESHARD else {}
        outputs = (chunks[op.outputs[0]][i],)
        ops.append(op.replace(inputs=inputs, outputs=outputs, params={**op.params, **mark}))

    local(_Split(*group.cuts[source]), [source], chunks[source], [source])
    run(first, 0, has_company=False)
    for step in range(1, CHUNKS + 1):
        held = [(source, step), (middle, step - 1), *((op.outputs[0], step - 2) for op in others)]
        held = [(value, i) for value, i in held if 0 <= i < CHUNKS]
        before = [chunks[value][i] for value, i in held]
        for value, i in held:
            chunks[value][i] = chunks[value][i].like()
        local(_barrier, before, [chunks[v][i] for v, i in held], [v for v, _ in held])
        for op in others:
            run(op, step - 1, has_company=step < CHUNKS)
        if step < CHUNKS:
            run(first, step, has_company=True)
    for (result,) in (op.outputs for op in group.ops):
        if result in program.outputs or not {*users[result]} <= {*group.ops}:
            local(_Join(*group.cuts[result]), chunks[result], [result], [result])
    return ops


def _barrier(*arrays: Any) -> list[Any]:
    return lax.optimization_barrier(list(arrays))


@dataclasses.dataclass(frozen=True)
class _Split:
    is_plain_data = True
    dim: int
    blocks: int

    def __call__(self, x: Any) -> list[Any]:
        head, tail = x.shape[: self.dim], x.shape[self.dim + 1 :]
        blocks = x.reshape(*head, self.blocks, -1, *tail)
        return [part.reshape(*head, -1, *tail) for part in jnp.split(blocks, CHUNKS, self.dim + 1)]


@dataclasses.dataclass(frozen=True)
class _Join:
    is_plain_data = True
    dim: int
    blocks: int

    def __call__(self, *chunks: Any) -> list[Any]:
        head, tail = chunks[0].shape[: self.dim], chunks[0].shape[self.dim + 1 :]
        blocks = [chunk.reshape(*head, self.blocks, -1, *tail) for chunk in chunks]
        return [lax.concatenate(blocks, self.dim + 1).reshape(*head, -1, *tail)]
