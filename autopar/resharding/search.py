"""The registry of reshard functions, and the search for their cheapest composition."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterator

from autopar.errors import LayoutError
from autopar.ir.program import Op
from autopar.layout.dist_attr import (
    TensorDistAttr,
    entry_of,
    fits,
    on_mesh,
    padded_dims,
    spans_of,
    with_entries,
)
from autopar.layout.placements import Shape, Split
from autopar.resharding.functions import BUILT_IN, ReshardFunction, changed_axes

_registry: list[ReshardFunction] = list(BUILT_IN)


@dataclasses.dataclass(frozen=True)
class Move:
    """One use of a reshard function."""

    func: ReshardFunction
    src: TensorDistAttr
    dst: TensorDistAttr

    @staticmethod
    def of(op: Op) -> "Move":
        """The move that a reshard op makes."""
        return Move(op.params["func"], op.dist.operands[0], op.dist.results[0])

    def sent(self, shape: Shape) -> float:
        """The elements that one device sends, for a tensor of this whole shape."""
        return self.func.cost(self.src, self.dst, shape)


@functools.lru_cache(maxsize=4096)
def find_moves(src: TensorDistAttr, dst: TensorDistAttr, shape: Shape) -> tuple[Move, ...]:
    """The moves from `src` to `dst` that send the least, by Dijkstra's search over layouts.

    Ties go to fewer moves, then to smaller pieces on the way, then to the registry's order.
    """
    order = itertools.count()
    queue: list[tuple[float, int, int, int, TensorDistAttr, tuple[Move, ...]]]
    queue = [(0.0, 0, 0, next(order), src, ())]
    settled = set()
    while queue:
        sent, _, largest, _, attr, moves = heapq.heappop(queue)
        if attr == dst:
            return moves
        if attr in settled:
            continue
        settled.add(attr)
        for target in dict.fromkeys(_neighbours(attr, dst, shape)):
            if target in settled or not _can_step(attr, target, shape):
                continue
            peak = max(largest, math.prod(target.local_shape(shape)))
            for func in _registry:
                if func.is_suitable(attr, target):
                    total = round(sent + func.cost(attr, target, shape), 3)
                    path = (*moves, Move(func, attr, target))
                    heapq.heappush(queue, (total, len(path), peak, next(order), target, path))
    raise LayoutError(f"No reshard functions lead from {src!r} to {dst!r}.")


def _neighbours(
    attr: TensorDistAttr, dst: TensorDistAttr, shape: Shape
) -> Iterator[TensorDistAttr]:
    """The layouts worth trying next, on the way to `dst`."""
    yield dst
    yield on_mesh(attr, dst.mesh)
    changed = changed_axes(attr, on_mesh(dst, attr.mesh))
    for count in range(len(changed), 0, -1):
        for axes in itertools.combinations(changed, count):
            yield with_entries(attr, {axis: entry_of(dst, axis) for axis in axes})
            yield with_entries(attr, dict.fromkeys(axes))
    for dim, axes in enumerate(attr.dims_mapping):
        yield with_entries(attr, dict.fromkeys(axes))
        # An axis can wait on another dimension until its place is free.
        covered = math.prod(spans_of(attr, dim)[-1]) if axes else 1
        for axis in changed:
            if shape[dim] % (covered * attr.mesh.axis_size(axis)) == 0:
                yield with_entries(attr, {axis: Split(dim, covered)})


def _can_step(src: TensorDistAttr, dst: TensorDistAttr, shape: Shape) -> bool:
    if not fits(dst, shape):
        return False
    # Padding depends on all the axes of a dimension, so they come and go together.
    return all(
        not spans_of(src, dim) or not spans_of(dst, dim) or spans_of(src, dim) == spans_of(dst, dim)
        for dim in {*padded_dims(src, shape), *padded_dims(dst, shape)}
    )
