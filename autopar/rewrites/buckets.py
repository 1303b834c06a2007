"""Gradients that share a collective."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from autopar.ir import primitives
from autopar.ir.dataflow import dependents
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.replace import Replacement
from autopar.rewrites import replay
from autopar.rewrites.replay import fused
from autopar.rewrites.uses import Uses

# Beyond these sizes a collective's latency matters less than a copy.
_LARGEST_MEMBER_BYTES, _BUCKET_BYTES = 4 << 20, 32 << 20


def buckets(
    program: Program, kind: Callable[[Op], Hashable], nbytes: Callable[[Op], int]
) -> list[list[Op]]:
    """Groups the collectives on finished gradients by `kind`, which is `None` for other ops."""
    urgent: set[Value] = set()
    for op in reversed(program.ops):
        is_model = op.role is not Role.OTHER and (
            primitives.has_matmul(op) or op.name in ("remat2", "scan")
        )
        if is_model or (not urgent.isdisjoint(op.outputs) and op.name not in primitives.MERGES):
            urgent.update(op.inputs)
    # A value's depth counts the collectives that lead to it. Those of one depth are independent.
    depths: dict[Value, int] = {}
    groups: dict[Hashable, list[list[Op]]] = collections.defaultdict(lambda: [[]])
    held: dict[Hashable, int] = collections.defaultdict(int)
    for op in program.ops:
        depth = max((depths.get(value, 0) for value in op.inputs), default=0)
        is_finished = op.role is Role.BACKWARD and urgent.isdisjoint(op.outputs)
        if is_finished and (key := kind(op)) and 0 < nbytes(op) <= _LARGEST_MEMBER_BYTES:
            key, depth = (key, depth), depth + 1
            if held[key] + nbytes(op) > _BUCKET_BYTES:
                groups[key].append([])
                held[key] = 0
            groups[key][-1].append(op)
            held[key] += nbytes(op)
        depths.update(dict.fromkeys(op.outputs, depth))
    return [bucket for found in groups.values() for bucket in found if len(bucket) > 1]


def summed_gradients(graph: Uses) -> Iterator[Replacement]:
    """In a user's own `shard_map`, the gradients' `psum`s share buckets."""
    gradients = from_gradients(graph)

    def kind(op: Op) -> Hashable:
        if op.name in ("psum", "psum_invariant") and len(op.inputs) == 1:
            aval = op.origin.equation.invars[0].aval
            return op.name, str(op.params), aval.dtype, str(aval.manual_axis_type)
        return None

    # A `psum` that the user wrote after `jax.grad` is no backward op.
    ops = [_as_backward(op) if kind(op) and op.inputs[0] in gradients else op for op in graph.ops]
    own = dict(zip(ops, graph.ops, strict=True))
    for bucket in buckets(graph.program.with_ops(ops), kind, lambda op: op.inputs[0].nbytes):
        run = functools.partial(_summed_together, bucket[0])
        inputs, outputs = [op.inputs[0] for op in bucket], [op.outputs[0] for op in bucket]
        new = fused("bucket", run, inputs, outputs, bucket[-1])
        old = [own[op] for op in bucket]
        yield Replacement(f"{len(bucket)} gradients in one collective", old, [new])


def _as_backward(op: Op) -> Op:
    return op.replace(origin=dataclasses.replace(op.origin, role=Role.BACKWARD))


def _summed_together(like: Op, *arrays: Any) -> list[Any]:
    return unflattened(replay.bind(like, [flattened(arrays)])[0], arrays)


def flattened(arrays: Sequence[Any]) -> Any:
    return jnp.concatenate([jnp.ravel(x) for x in arrays])


def unflattened(flat: Any, like: Sequence[Any]) -> list[Any]:
    parts = zip(lax.split(flat, [x.size for x in like]), like, strict=True)
    return [part.reshape(x.shape) for part, x in parts]


def from_gradients(graph: Uses) -> set[Value]:
    """What backward makes, and all that follows from it."""
    made = [value for op in graph.ops if op.role is Role.BACKWARD for value in op.outputs]
    return dependents(graph.program, made)
