"""Finds the ops around a large value, and divides them into loops that share their tiles."""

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


class Flow:
    """A laid-out program, with who reads each value and what it takes on a device."""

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
        return stored_values(self.program)

    def size(self, value: Value) -> int:
        attr = self.program.attrs.get(value)
        return math.prod(attr.local_shape(value.shape)) if attr else value.size

    def nbytes(self, value: Value) -> int:
        attr = self.program.attrs.get(value)
        return local_bytes(value, attr) if attr else value.nbytes

    def is_read_outside(self, value: Value, ops: Collection[Op]) -> bool:
        return value in self.outputs or any(user not in ops for user, _ in self.uses[value])


class TileGroup(NamedTuple):
    """The ops that make or read some large values, and how each runs on tiles.

    Attributes:
        large_produced: The large values that it makes. No loop keeps one for a later loop.
        large_inputs: Large values that it reads, but cannot make on tiles.
    """

    dims: Mapping[Op, OpDims]
    large_produced: Collection[Value]
    large_inputs: Collection[Value]


def group_around(flow: Flow, seed: Value, at: TileDim, large: Collection[Value]) -> TileGroup:
    """Spreads from `seed` over the values that are about as large, or are among the `large`."""
    dims: dict[Op, OpDims] = {}
    large_produced: dict[Value, None] = {}
    large_inputs: dict[Value, None] = {}
    pending = [(seed, at)]

    def enter(op: Op, tensor: int, at: TileDim) -> None:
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
            enter(user, operand, made)
    return TileGroup(dims, large_produced, large_inputs)


def _result_dim(dims: Mapping[Op, OpDims], op: Op, value: Value) -> TileDim | None:
    return dims[op].results[op.outputs.index(value)] if op in dims else None


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """One pass over the tiles.

    Attributes:
        ops: In order, with how each runs on tiles. Some may repeat those of an earlier loop.
        own: Those that it takes out of the program.
        operands: What it reads from outside, each with the way in which it is tiled.
        results: What it gives whole: joined from tiles, or with `None`, combined from their terms.
    """

    site: Site
    ops: Mapping[Op, OpDims]
    own: list[Op]
    operands: list[tuple[Value, TileDim | None]]
    results: Mapping[Value, TileDim | None]

    @property
    def lead(self) -> Op:
        """The op whose line and name stand for the loop: its first matmul, if it has one."""
        return next(filter(primitives.has_matmul, self.own), self.own[0])


def loops_of(flow: Flow, group: TileGroup) -> list[TileLoop]:
    """As few as can be. A new one starts where an op needs something of all the tiles."""
    dims, loop_of = _assign_loops(flow, group)
    producers = flow.program.producers
    needed = {v for op in dims for v in op.outputs if flow.is_read_outside(v, dims)}
    loops = []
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
    """The ops that run on tiles, in order, each with how many loops it waits for and its site.

    Light ops on the way from one of the group's to another, such as the logarithm of a row's sum,
    run on tiles too, so that they need not end a loop.
    """
    positions = [flow.position[op] for op in group.dims]
    window = flow.program.ops[min(positions) : max(positions) + 1]
    on_the_way = ancestors(window, group.dims.__contains__)
    dims: dict[Op, OpDims] = {}
    loop_of: dict[Op, _LoopKey] = {}
    tiles: dict[Value, tuple[TileDim, int]] = {}
    whole_after: dict[Value, int] = {}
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
