"""Collects the ops around a large value into a group, and divides the group into loops."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from autopar.compiler.tiling.dims import OpDims, TileDim, tile_dims
from autopar.cost.fusion import stored_values
from autopar.cost.ops import local_bytes
from autopar.ir import primitives
from autopar.ir.dataflow import ancestors
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site

_LoopKey = tuple[int, Site]
"""Identifies a loop: how many loops must run one after another before it, and its site."""


class Flow:
    """A laid-out program, with lookups for each value's consumers and its size on one device."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.outputs = set(program.outputs)
        self.position = {op: i for i, op in enumerate(program.ops)}
        self.uses: dict[Value, list[tuple[Op, int]]] = collections.defaultdict(list)
        for op in program.ops:
            for i, value in enumerate(op.inputs):
                self.uses[value].append((op, i))

    @functools.cached_property
    def stored(self) -> set[Value]:
        """The values that get a buffer. XLA is expected to fuse the others into their consumers."""
        return stored_values(self.program)

    def size(self, value: Value) -> int:
        """The number of elements in one device's shard."""
        attr = self.program.attrs.get(value)
        return math.prod(attr.local_shape(value.shape)) if attr else value.size

    def nbytes(self, value: Value) -> int:
        """The number of bytes in one device's shard."""
        attr = self.program.attrs.get(value)
        return local_bytes(value, attr) if attr else value.nbytes

    def is_read_outside(self, value: Value, ops: Collection[Op]) -> bool:
        """Whether `value` is an output of the program, or is read by an op that is not in `ops`."""
        return value in self.outputs or any(user not in ops for user, _ in self.uses[value])


class TileGroup(NamedTuple):
    """The ops that produce or consume some large values, all tiled along one index.

    Attributes:
        dims: How each op runs on tiles.
        large_produced: The large values that these ops produce. A later loop that needs their tiles
            recomputes them, since keeping them would undo the saving.
        large_inputs: The large values that these ops read, but that cannot be produced on tiles.
    """

    dims: Mapping[Op, OpDims]
    large_produced: Collection[Value]
    large_inputs: Collection[Value]


def group_around(flow: Flow, seed: Value, at: TileDim, large: Collection[Value]) -> TileGroup:
    """Grows a group from `seed`, which is tiled `at`, through producers and consumers.

    It continues through the tiled values that are in `large` or over half the size of `seed`, and
    stops at ops that cannot run on tiles.
    """
    dims: dict[Op, OpDims] = {}
    large_produced: dict[Value, None] = {}
    large_inputs: dict[Value, None] = {}
    pending = [(seed, at)]

    def enter(op: Op, tensor: int, at: TileDim) -> None:
        """Adds `op` to the group if it can run on tiles, and queues its large tensors."""
        if op in dims or (found := tile_dims(op, tensor, at)) is None:
            return
        dims[op] = found
        tensors = zip((*op.inputs, *op.outputs), (*found.operands, *found.results), strict=True)
        for value, own in tensors:
            if own and (value in large or 2 * flow.size(value) > flow.size(seed)):
                pending.append((value, own))

    while pending:
        value, at = pending.pop()
        if value in large_produced:
            continue
        if producer := flow.program.producers.get(value):
            enter(producer, len(producer.inputs) + producer.outputs.index(value), at)
        if producer is None or (made := _result_dim(dims, producer, value)) is None:
            large_inputs[value] = None
            continue
        large_produced[value] = None
        for user, operand in flow.uses[value]:
            # A result's identity at a later site needs the whole value, so a loop there would only
            # compute it again.
            if user.name != primitives.IDENTITY or user.site == producer.site:
                enter(user, operand, made)
    return TileGroup(dims, large_produced, large_inputs)


def _result_dim(dims: Mapping[Op, OpDims], op: Op, value: Value) -> TileDim | None:
    """How the result `value` of `op` is tiled. `None` if it is not, or `op` is not in `dims`."""
    return dims[op].results[op.outputs.index(value)] if op in dims else None


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """One loop over all the tiles.

    Attributes:
        site: When and where the loop runs.
        ops: Its body in order, with how each op is tiled. Some may recompute an earlier loop's ops.
        own: The ops of the program that this loop replaces, so without the recomputed ones.
        operands: The values that it reads from outside, each with its tiling, or `None` if whole.
        results: The values that it returns. One with a `TileDim` is assembled from tiles, and one
            with `None` is reduced over them.
    """

    site: Site
    ops: Mapping[Op, OpDims]
    own: list[Op]
    operands: list[tuple[Value, TileDim | None]]
    results: Mapping[Value, TileDim | None]

    @property
    def lead(self) -> Op:
        """The op whose source line and name the loop takes: its first matmul, or else first op."""
        return next(filter(primitives.has_matmul, self.own), self.own[0])


def loops_of(flow: Flow, group: TileGroup) -> list[TileLoop]:
    """Divides a group into as few loops as possible, in the order in which they run.

    A new loop starts where an op needs a result of all the tiles. For example, a softmax tiled
    along the vocabulary needs each row's finished maximum before it can exponentiate. Ops at
    different sites also go in different loops.
    """
    dims, loop_of = _assign_loops(flow, group)
    producers = flow.program.producers
    needed = {v for op in dims for v in op.outputs if flow.is_read_outside(v, dims)}
    loops = []
    # Last loop first, so that each loop knows which of its values the later ones need.
    for key in sorted(set(loop_of.values()), reverse=True):
        own = [op for op in dims if loop_of[op] == key]
        results = {v: _result_dim(dims, op, v) for op in own for v in op.outputs if v in needed}
        live = set(results)
        ops = []
        operands: dict[tuple[Value, TileDim | None], None] = {}
        for op in reversed(dims):
            if live.isdisjoint(op.outputs):
                continue
            ops.append(op)
            for value, at in zip(op.inputs, dims[op].operands, strict=True):
                source = producers.get(value)
                is_tile = source and at and _result_dim(dims, source, value) == at
                if source and is_tile and (value in group.large_produced or loop_of[source] == key):
                    live.add(value)
                else:
                    operands[value, at] = None
        needed.update(value for value, _ in operands)
        if results:
            body = {op: dims[op] for op in reversed(ops)}
            loops.append(TileLoop(own[0].site, body, own, list(operands), results))
    return loops[::-1]


def _assign_loops(flow: Flow, group: TileGroup) -> tuple[dict[Op, OpDims], dict[Op, _LoopKey]]:
    """Returns how each op is tiled, in program order, and the loop to which each belongs.

    An op that reads a tile can share its producer's loop. One that needs the whole value, or
    another tiling of it, must wait for that loop to end. Cheap ops between the group's ops, such as
    the log of a row's sum, are tiled too, so that they do not force another loop.
    """
    positions = [flow.position[op] for op in group.dims]
    window = flow.program.ops[min(positions) : max(positions) + 1]
    on_the_way = ancestors(window, group.dims.__contains__)
    dims: dict[Op, OpDims] = {}
    loop_of: dict[Op, _LoopKey] = {}
    tiles: dict[Value, tuple[TileDim, int]] = {}  # Each tiled value's tiling, and its op's `waits`.
    whole_after: dict[Value, int] = {}  # After how many loops each value is complete.
    for op in filter(on_the_way.__contains__, window):
        own = group.dims.get(op)
        if own is None and not primitives.has_matmul(op):
            found = (tile_dims(op, i, tiles[v][0]) for i, v in enumerate(op.inputs) if v in tiles)
            own = next(found, None)
        waits = 0
        for i, value in enumerate(op.inputs):
            is_tile = own and value in tiles and tiles[value][0] == own.operands[i]
            waits = max(waits, tiles[value][1] if is_tile else whole_after.get(value, 0))
        whole_after.update(dict.fromkeys(op.outputs, waits + 1 if own else waits))
        if own:
            dims[op], loop_of[op] = own, (waits, op.site)
            made = zip(op.outputs, own.results, strict=True)
            tiles.update((value, (at, waits)) for value, at in made if at)
    return dims, loop_of
