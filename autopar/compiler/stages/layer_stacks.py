"""Moves the layers of a stacked array to the stages that run them, and back.

A stack is an array with one entry per layer, such as a scan's weights. It lives on the whole mesh,
sharded over `pp`, so the optimizer sees the user's own pytree leaf. The whole mesh counts as one
more stage, numbered after the real ones. If each stage runs exactly the layers in its shard, no
data moves. Otherwise the layers are first reordered by stage, and padded to equal shares.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from autopar.ir import primitives
from autopar.ir.edit import Builder
from autopar.ir.program import Op, Value
from autopar.layout.placements import with_dim


class Chunk(NamedTuple):
    """The `size` consecutive layers from `start` on, which one `segment` runs."""

    start: int
    size: int
    segment: int


Chunks = tuple[Chunk, ...]


class Chunked(NamedTuple):
    """A stack that is split along `dim`: `values[i]` holds the layers of `chunks[i]`."""

    chunks: Chunks
    dim: int
    values: Sequence[Value]


class StackBuilder:
    """Appends the ops that split and join stacks to `builder`.

    `placement` has the stage of each segment. In every method, the new ops take their origin and
    site from the op `like`.
    """

    def __init__(self, builder: Builder, placement: Sequence[int]) -> None:
        self.builder, self.placement, self.stages = builder, placement, max(placement) + 1

    def slice(self, value: Value, dim: int, chunks: Chunks, like: Op) -> list[Value]:
        """Slices `value` into one array per chunk, without choosing stages for them."""
        return [self._slice(value, dim, chunk.start, chunk.size, like) for chunk in chunks]

    def distribute(self, value: Value, dim: int, chunks: Chunks, like: Op) -> list[Value]:
        """Splits a stack on the whole mesh into one array per chunk, each on its chunk's stage."""
        share, offsets = self._offsets(chunks)
        if not self._is_in_order(chunks):
            rows = self._padded(Chunked(chunks, dim, self.slice(value, dim, chunks, like)), like)
            value = self.concatenate([x for row in rows for x in row], dim, like)
        shares = {
            stage: self._restack([value], [self.stages], stage, dim, share, like)
            for stage in dict(offsets)
        }
        pairs = zip(chunks, offsets, strict=True)
        return [
            self._slice(shares[stage], dim, at, chunk.size, like) for chunk, (stage, at) in pairs
        ]

    def join(self, chunked: Chunked, like: Op) -> Value:
        """The inverse of `distribute`: one stack on the whole mesh, from the stages' chunks."""
        chunks, dim, _ = chunked
        share, offsets = self._offsets(chunks)
        rows = [self.concatenate(row, dim, like) for row in self._padded(chunked, like)]
        value = self._restack(rows, range(self.stages), self.stages, dim, share * self.stages, like)
        if self._is_in_order(chunks):
            return value
        found = [
            self._slice(value, dim, stage * share + at, chunk.size, like)
            for chunk, (stage, at) in zip(chunks, offsets, strict=True)
        ]
        return self.concatenate(found, dim, like)

    def concatenate(self, values: Sequence[Value], dim: int, like: Op) -> Value:
        if len(values) == 1:
            return values[0]
        return self.builder.call(lambda *xs: lax.concatenate(xs, dim), values, like)

    def _offsets(self, chunks: Chunks) -> tuple[int, list[tuple[int, int]]]:
        """The most layers that any stage runs, and each chunk's `(stage, offset in its share)`.

        Four chunks of 2 layers on stages 0, 1, 0, 1 give `4, [(0, 0), (1, 0), (0, 2), (1, 2)]`.
        """
        filled, offsets = [0] * self.stages, []
        for chunk in chunks:
            stage = self.placement[chunk.segment]
            offsets.append((stage, filled[stage]))
            filled[stage] += chunk.size
        return max(filled), offsets

    def _is_in_order(self, chunks: Chunks) -> bool:
        """Whether chunk `i` is exactly stage `i`'s shard of the stack, so that nothing moves."""
        share, offsets = self._offsets(chunks)
        is_even = all(chunk.size == share for chunk in chunks)
        return is_even and offsets == [(stage, 0) for stage in range(self.stages)]

    def _padded(self, chunked: Chunked, like: Op) -> list[list[Value]]:
        """For each stage, its chunks' arrays, and then zeros to make all stages' shares equal."""
        (share, offsets), dim, first = self._offsets(chunked.chunks), chunked.dim, chunked.values[0]
        rows: list[list[Value]] = [[] for _ in range(self.stages)]
        for value, (stage, _) in zip(chunked.values, offsets, strict=True):
            rows[stage].append(value)
        for row in rows:
            if lacking := share - sum(value.shape[dim] for value in row):
                shape = with_dim(first.shape, dim, lacking)
                row.append(self.builder.call(lambda s=shape: jnp.zeros(s, first.dtype), [], like))
        return rows

    def _slice(self, value: Value, dim: int, start: int, size: int, like: Op) -> Value:
        if size == value.shape[dim]:
            return value
        end = start + size
        return self.builder.call(lambda x: lax.slice_in_dim(x, start, end, axis=dim), [value], like)

    def _restack(
        self, values: list[Value], sources: Sequence[int], to: int, dim: int, size: int, like: Op
    ) -> Value:
        """Appends a `RESTACK` op, whose result is on stage `to` and has `size` layers along `dim`.

        It takes one stage's shard of a stack, or views all the stages' shards as one stack.
        `sources` has the stage of each of `values`.
        """
        result = values[0].like(with_dim(values[0].shape, dim, size))
        params = {"dim": dim, "sources": tuple(sources)}
        op = Op(primitives.RESTACK, tuple(values), (result,), params, origin=like.origin)
        return self.builder.add(op.replace(site=like.site.on_stage(to)))[0]
