"""Finds the ops around a large value, and divides them into loops that share their tiles."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from autopar.compiler.tiling.dims import OpDims, TileDim, follow
from autopar.cost.fusion import stored_values
from autopar.cost.ops import local_bytes
from autopar.ir import primitives
from autopar.ir.dataflow import ancestors
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site


class Flow:
    """A laid-out program, with who reads each value and what it takes on a device."""

    def __init__(self, program: Program) -> None:
        self.program, self.outputs = program, set(program.outputs)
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


class Region(NamedTuple):
    """The ops that make or read some large values, and how each runs on tiles.

    Attributes:
        wide: The large values that it makes. No loop keeps one for a later loop.
        edges: Large values that it reads, but cannot make on tiles.
    """

    dims: Mapping[Op, OpDims]
    wide: Collection[Value]
    edges: Collection[Value]


def region_around(flow: Flow, seed: Value, at: TileDim, large: Collection[Value]) -> Region:
    """Spreads from `seed` over the values that are about as large, or are among the `large`."""
    dims: dict[Op, OpDims] = {}
    wide: dict[Value, None] = {}
    edges: dict[Value, None] = {}
    pending = [(seed, at)]

    def enter(op: Op, tensor: int, at: TileDim) -> None:
        if op in dims or (found := follow(op, tensor, at)) is None:
            return
        dims[op] = found
        tensors = zip((*op.inputs, *op.outputs), (*found.operands, *found.results), strict=True)
        for value, own in tensors:
            if own and (value in large or 2 * flow.size(value) > flow.size(seed)):
                pending.append((value, own))

    while pending:
        value, at = pending.pop()
        if value in wide:
            continue
        if producer := flow.program.producers.get(value):
            enter(producer, len(producer.inputs) + producer.outputs.index(value), at)
        if producer is None or (made := _made(dims, producer, value)) is None:
            edges[value] = None
            continue
        wide[value] = None
        for user, operand in flow.uses[value]:
            enter(user, operand, made)
    return Region(dims, wide, edges)


def _made(dims: Mapping[Op, OpDims], op: Op, value: Value) -> TileDim | None:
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


def loops_of(flow: Flow, region: Region) -> list[TileLoop]:
    """As few as can be. A new one starts where an op needs something of all the tiles."""
    dims, turns = _turns(flow, region)
    producers = flow.program.producers
    needed = {v for op in dims for v in op.outputs if flow.is_read_outside(v, dims)}
    loops = []
    for turn in sorted(set(turns.values()), reverse=True):
        own = [op for op in dims if turns[op] == turn]
        results = {v: _made(dims, op, v) for op in own for v in op.outputs if v in needed}
        wanted, ops = set(results), list[Op]()
        operands: dict[tuple[Value, TileDim | None], None] = {}
        for op in reversed(dims):
            if wanted.isdisjoint(op.outputs):
                continue
            ops.append(op)
            for value, at in zip(op.inputs, dims[op].operands, strict=True):
                source = producers.get(value)
                is_tile = source and at and _made(dims, source, value) == at
                if source and is_tile and (value in region.wide or turns[source] == turn):
                    wanted.add(value)
                else:
                    operands[value, at] = None
        needed.update(value for value, _ in operands)
        if results:
            body = {op: dims[op] for op in reversed(ops)}
            loops.append(TileLoop(turn[1], body, own, list(operands), results))
    return loops[::-1]


def _turns(flow: Flow, region: Region) -> tuple[dict[Op, OpDims], dict[Op, tuple[int, Site]]]:
    """The ops that run on tiles, in order, each with how many loops it waits for and its site.

    Light ops on the way from one of the region's to another, such as the logarithm of a row's sum,
    run on tiles too, so that they need not end a loop.
    """
    positions = [flow.position[op] for op in region.dims]
    window = flow.program.ops[min(positions) : max(positions) + 1]
    on_the_way = ancestors(window, region.dims.__contains__)
    dims: dict[Op, OpDims] = {}
    turns: dict[Op, tuple[int, Site]] = {}
    tiles: dict[Value, tuple[TileDim, int]] = {}
    whole_after: dict[Value, int] = {}
    for op in filter(on_the_way.__contains__, window):
        own = region.dims.get(op)
        if own is None and not primitives.has_matmul(op):
            found = (follow(op, i, tiles[v][0]) for i, v in enumerate(op.inputs) if v in tiles)
            own = next(found, None)
        waits = 0
        for i, value in enumerate(op.inputs):
            is_tile = own and value in tiles and tiles[value][0] == own.operands[i]
            waits = max(waits, tiles[value][1] if is_tile else whole_after.get(value, 0))
        whole_after.update(dict.fromkeys(op.outputs, waits + (own is not None)))
        if own:
            dims[op], turns[op] = own, (waits, op.site)
            made = zip(op.outputs, own.results, strict=True)
            tiles.update((value, (at, waits)) for value, at in made if at)
    return dims, turns
