"""Hands the layers of a stacked array to the stages that run them, and takes them back.

A stack lies on the whole mesh, which counts as one more stage, split over `pp`. So the optimizer
sees the user's own leaf. If each stage's layers are just its share of that, nothing moves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from autopar.ir import primitives
from autopar.ir.edit import Builder
from autopar.ir.program import Op, Value
from autopar.layout.placements import with_dim


class Part(NamedTuple):
    """The consecutive layers that one segment runs."""

    start: int
    size: int
    segment: int


class Pieces(NamedTuple):
    """A value as one piece along `dim` for each part."""

    parts: tuple[Part, ...]
    dim: int
    values: Sequence[Value]


class Stacks:
    """Builds these moves. `placement` has the stage of each segment."""

    def __init__(self, builder: Builder, placement: Sequence[int]) -> None:
        self.builder, self.placement, self.stages = builder, placement, max(placement) + 1

    def slice(self, value: Value, dim: int, parts: Sequence[Part], like: Op) -> list[Value]:
        """The pieces of a value, wherever that is."""
        return [self._slice(value, dim, part.start, part.size, like) for part in parts]

    def deal(self, value: Value, dim: int, parts: Sequence[Part], like: Op) -> list[Value]:
        """The pieces of a value on the whole mesh, each on its own stage."""
        share, places = self._places(parts)
        if not self._is_in_order(parts):
            rows = self._rows(Pieces(tuple(parts), dim, self.slice(value, dim, parts, like)), like)
            value = self.concatenate([piece for row in rows for piece in row], dim, like)
        shares = {
            stage: self._restack([value], [self.stages], stage, dim, share, like)
            for stage in dict(places)
        }
        pairs = zip(parts, places, strict=True)
        return [self._slice(shares[stage], dim, at, part.size, like) for part, (stage, at) in pairs]

    def join(self, pieces: Pieces, like: Op) -> Value:
        """The value on the whole mesh, from its pieces on their stages."""
        parts, dim, _ = pieces
        share, places = self._places(parts)
        rows = [self.concatenate(row, dim, like) for row in self._rows(pieces, like)]
        value = self._restack(rows, range(self.stages), self.stages, dim, share * self.stages, like)
        if self._is_in_order(parts):
            return value
        found = [
            self._slice(value, dim, stage * share + at, part.size, like)
            for part, (stage, at) in zip(parts, places, strict=True)
        ]
        return self.concatenate(found, dim, like)

    def concatenate(self, values: Sequence[Value], dim: int, like: Op) -> Value:
        if len(values) == 1:
            return values[0]
        return self.builder.call(lambda *xs: lax.concatenate(xs, dim), values, like)

    def _places(self, parts: Sequence[Part]) -> tuple[int, list[tuple[int, int]]]:
        """The most layers that a stage has; and each part's stage, and its start among those."""
        filled, places = [0] * self.stages, []
        for part in parts:
            stage = self.placement[part.segment]
            places.append((stage, filled[stage]))
            filled[stage] += part.size
        return max(filled), places

    def _is_in_order(self, parts: Sequence[Part]) -> bool:
        share, places = self._places(parts)
        is_even = all(part.size == share for part in parts)
        return is_even and places == [(stage, 0) for stage in range(self.stages)]

    def _rows(self, pieces: Pieces, like: Op) -> list[list[Value]]:
        """Each stage's pieces, with zeros to make all the shares equal."""
        (share, places), dim, first = self._places(pieces.parts), pieces.dim, pieces.values[0]
        rows: list[list[Value]] = [[] for _ in range(self.stages)]
        for value, (stage, _) in zip(pieces.values, places, strict=True):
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
        result = values[0].like(with_dim(values[0].shape, dim, size))
        params = {"dim": dim, "sources": tuple(sources)}
        op = Op(primitives.RESTACK, tuple(values), (result,), params, origin=like.origin)
        return self.builder.add(op.replace(site=like.site.on_stage(to)))[0]
