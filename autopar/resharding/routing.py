"""The reshard functions that hand whole shards to other devices, on one mesh or between two."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.layout.attrs import entries_of, spans_of
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh, merge_meshes
from autopar.layout.placements import Shape
from autopar.resharding.functions import ReshardFunction
from autopar.resharding.shards import with_wide_integers


def _division(attr: TensorDistAttr) -> Hashable:
    """How a layout divides a tensor into shards and terms, whichever axes do it."""
    dims = []
    for dim in range(attr.ndim):
        merged: list[tuple[int, int]] = []
        for outer, count in spans_of(attr, dim):
            if merged and math.prod(merged[-1]) == outer:
                outer, earlier = merged.pop()
                count *= earlier
            merged.append((outer, count))
        dims.append(tuple(merged))
    runs = itertools.groupby(attr.partial, attr.partial.get)
    return tuple(dims), tuple((kind, attr.mesh.axis_size(*axes)) for kind, axes in runs)


def _holdings(attr: TensorDistAttr) -> dict[int, tuple[int, ...]]:
    """For each device, the number of its shard along each dimension, then that of its term."""
    mesh, held = attr.mesh, {}
    for device, position in zip(mesh.process_ids, np.ndindex(mesh.shape), strict=True):
        at = dict(zip(mesh.dim_names, position, strict=True))
        held[device] = tuple(
            functools.reduce(lambda number, axis: number * mesh.axis_size(axis) + at[axis], axes, 0)
            for axes in (*attr.dims_mapping, attr.partial)
        )
    return held


@functools.lru_cache(maxsize=1024)
def route(src: TensorDistAttr, dst: TensorDistAttr) -> Mapping[int, int]:
    """The sender for each device of `dst` that lacks its shard. Senders share the load."""
    held = _holdings(src)
    holders: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
    for device, shard in held.items():
        holders[shard].append(device)
    senders = {}
    for device, shard in _holdings(dst).items():
        if held.get(device) != shard:
            senders[device] = holders[shard][0]
            holders[shard].rotate(-1)
    return senders


def layouts_like(attr: TensorDistAttr, mesh: ProcessMesh) -> Iterator[TensorDistAttr]:
    """The layouts on `mesh` with consecutive shards that divide a tensor as `attr` does."""
    counts = [attr.mesh.axis_size(*axes) for axes in (*attr.dims_mapping, tuple(attr.partial))]
    kind = next(iter(attr.partial.values()), "sum")

    def assign(counts: list[int], free: frozenset[str]) -> Iterator[list[tuple[str, ...]]]:
        if not counts:
            yield []
            return
        for length in range(len(free) + 1 if counts[0] > 1 else 1):
            for axes in itertools.permutations(sorted(free), length):
                if mesh.axis_size(*axes) == counts[0]:
                    yield from ([axes, *rest] for rest in assign(counts[1:], free - {*axes}))

    usable = frozenset(axis for axis in mesh.dim_names if mesh.axis_size(axis) > 1)
    for *dims, terms in assign(counts, usable):
        yield TensorDistAttr(mesh, dims, dict.fromkeys(terms, kind))


@dataclasses.dataclass(frozen=True)
class _Routed(ReshardFunction):
    """A move between two layouts that divide a tensor alike. `accepts` tells the names apart."""

    name: str
    accepts: Callable[[TensorDistAttr, TensorDistAttr], bool]

    def is_suitable(self, src: TensorDistAttr, dst: TensorDistAttr) -> bool:
        return src != dst and self.accepts(src, dst) and _division(src) == _division(dst)

    def cost(self, src: TensorDistAttr, dst: TensorDistAttr, shape: Shape) -> float:
        return math.prod(src.local_shape(shape)) * len(route(src, dst)) / src.mesh.size

    def lower(
        self, x: jax.Array, src: TensorDistAttr, dst: TensorDistAttr, shape: Shape
    ) -> jax.Array:
        return send_shards(x, route(src, dst), merge_meshes([src.mesh, dst.mesh]))


def send_shards(
    x: jax.Array, senders: Mapping[int, int], mesh: ProcessMesh, others_keep: bool = True
) -> jax.Array:
    """Gives each device its sender's `x`. With `others_keep`, one that has none keeps its own."""

    def permuted(pairs: list[tuple[int, int]]) -> jax.Array:
        return with_wide_integers(lambda x: lax.ppermute(x, mesh.dim_names, pairs), x)

    position = {device: i for i, device in enumerate(mesh.process_ids)}
    # A permute lets each device send once, so a broadcast takes several rounds.
    rounds, sent = collections.defaultdict(list), collections.Counter[int]()
    for receiver, sender in senders.items():
        rounds[sent[sender]].append((position[sender], position[receiver]))
        sent[sender] += 1
    if len(rounds) == 1 and not others_keep:
        return permuted(rounds[0])
    result = x
    for pairs in rounds.values():
        receives = np.isin(np.arange(mesh.size), [receiver for _, receiver in pairs])
        arrived = permuted(pairs)
        result = jnp.where(jnp.asarray(receives)[lax.axis_index(mesh.dim_names)], arrived, result)
    return result


def _has_same_status(src: TensorDistAttr, dst: TensorDistAttr) -> bool:
    same_layout = (src.mesh.shape, entries_of(src)) == (dst.mesh.shape, entries_of(dst))
    return same_layout and src.mesh != dst.mesh


def _lies_within(inner: TensorDistAttr, outer: TensorDistAttr) -> bool:
    return set(inner.mesh.process_ids) < set(outer.mesh.process_ids)


def _is_other_mesh(src: TensorDistAttr, dst: TensorDistAttr) -> bool:
    is_named = _has_same_status(src, dst) or _lies_within(src, dst) or _lies_within(dst, src)
    return src.mesh != dst.mesh and not is_named


PERMUTE = _Routed("permute", lambda src, dst: src.mesh == dst.mesh)
SAME_STATUS = _Routed("same_status", _has_same_status)
ROUTED: tuple[ReshardFunction, ...] = (
    PERMUTE,
    SAME_STATUS,
    _Routed("global_to_sub_mesh", lambda src, dst: _lies_within(dst, src)),
    _Routed("sub_to_global", _lies_within),
    _Routed("cross_mesh", _is_other_mesh),
)
