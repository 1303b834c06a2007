"""Carries buffers from one stage's devices to another's."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from autopar.ir import compat, names
from autopar.ir.program import Op
from autopar.layout.attrs import attr_of
from autopar.resharding.lowering import lower_move
from autopar.resharding.routing import SAME_STATUS
from autopar.resharding.search import Move
from autopar.runtime.arrays import assemble, sharding_of
from autopar.runtime.compile import buffer_type


class Transfers:
    """The transfers that follow one job."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._targets = tuple(sharding_of(op.dist.results[0]) for op in ops)
        self._carriers = [(_carrier(op), len(op.inputs)) for op in ops]
        self._are_plain = all(op.name == names.TRANSFER and _is_plain(Move.of(op)) for op in ops)

    @property
    def executables(self) -> list[jax.stages.Compiled]:
        return [route.compiled for route, _ in self._carriers if isinstance(route, _Route)]

    def __call__(self, *buffers: jax.Array) -> Sequence[jax.Array]:
        if self._are_plain:
            return jax.device_put(buffers, self._targets)
        rest = iter(buffers)
        return [carry(*itertools.islice(rest, count)) for carry, count in self._carriers]


def _carrier(op: Op) -> Callable[..., jax.Array]:
    target = buffer_type(op.outputs[0], op.dist.results[0])
    if op.name == names.RESTACK:
        return lambda *buffers: assemble(target.shape, target.sharding, buffers)
    if _is_plain(Move.of(op)):
        return lambda buffer: jax.device_put(buffer, target.sharding)
    return _Route(op)


def _is_plain(move: Move) -> bool:
    """Whether `device_put` does it without blocking, and into new memory."""
    is_apart = set(move.src.mesh.process_ids).isdisjoint(move.dst.mesh.process_ids)
    return move.func is SAME_STATUS and is_apart


class _Route:
    """Runs a reshard function on the merge of its two meshes.

    The pieces there pose as one replicated array. JAX takes that on trust, so none is copied.
    """

    def __init__(self, op: Op) -> None:
        move, (value,) = Move.of(op), op.inputs
        source, self._target = buffer_type(value, move.src), buffer_type(value, move.dst)
        self._shape = source.sharding.shard_shape(source.shape)
        self._merged = sharding_of(attr_of(op.dist.mesh, len(self._shape)))

        def run(buffer: jax.Array) -> jax.Array:
            piece = lower_move(move, buffer.reshape(move.src.local_shape(value.shape)), value.shape)
            return piece.reshape(self._target.sharding.shard_shape(self._target.shape))

        whole, mesh = PartitionSpec(), self._merged.mesh
        mapped: Callable[..., Any]
        mapped = jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        pieces = jax.ShapeDtypeStruct(self._shape, value.dtype, sharding=self._merged)
        with compat.no_ambient_mesh():
            self.compiled = jax.jit(mapped, out_shardings=self._merged).lower(pieces).compile()
            receivers = self._merged.device_set - source.sharding.device_set
            blank = jnp.zeros(self._shape, value.dtype)
            self._blanks = {device: jax.device_put(blank, device) for device in receivers}

    def __call__(self, buffer: jax.Array) -> jax.Array:
        merged = assemble(self._shape, self._merged, [buffer, *self._blanks.values()])
        return assemble(self._target.shape, self._target.sharding, [self.compiled(merged)])
