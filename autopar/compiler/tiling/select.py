"""Decides which values to tile, along which index, and with what tile size."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from autopar.compiler.tiling.dims import TileDim
from autopar.compiler.tiling.groups import Flow, TileGroup, TileLoop, group_around, loops_of
from autopar.compiler.tiling.scans import runs_of, scans_for
from autopar.cost.memory import temporary_bytes
from autopar.cost.ops import matmul_flops
from autopar.cost.oversized import TileSizes, oversized
from autopar.ir.dataflow import extract
from autopar.ir.printing import type_text
from autopar.ir.program import Op, Program, Value
from autopar.ir.replace import Replacement, replaced
from autopar.rewrites.build import TILE, Rewrite, record

# To be tiled, a group's peak memory must be this many times its peak after tiling, and this many
# times the bytes of its tiled operands and results.
_GAIN = 1.5
# The second of those ratios, if tiling recomputes a matmul.
_GAIN_WITH_REMAT = 6
# Every iteration reads all of the untiled weights, and reads and writes all of the running sums.
# To amortise that traffic, a tile aims for at least this fraction of it.
_SHARE_OF_FIXED = 1 / 8
# An accelerator does some 300 FLOPs in the time that it moves a byte. With this many for each byte
# of that traffic, the matmuls hide it.
_FLOPS_PER_BYTE = 1024
_FEWEST_TILES = 4
# A tiling that recomputes less may save this fraction less memory than the one that saves most.
_SLACK = 0.2
# Oversized values down to this fraction of `least_bytes`, such as masks, join a group next to them.
_SHARE_OF_LEAST = 1 / 32


class _Tiling(NamedTuple):
    """One way to tile a group, with its costs.

    Attributes:
        replacements: The old and new ops of each loop.
        tiles: The number of tiles in the longest loop.
        peak_bytes: The peak of the group's temporaries on one device, once tiled.
        saved: By how many bytes tiling lowers that peak.
        remat_flops: The FLOPs of the matmuls that later loops recompute.
    """

    replacements: list[Replacement]
    tiles: int
    peak_bytes: int
    saved: int
    remat_flops: int


def tile_large_values(
    program: Program, batch_dependent: Collection[Value], sizes: TileSizes
) -> Program:
    """Tiles the oversized values of a laid-out program and of its regions, where that pays.

    The largest value goes first. For each, it builds a group for every index that could be tiled,
    and applies the best. `batch_dependent` tells activations from weights.
    """
    program = program.with_ops(
        op.replace(regions=tuple(tile_large_values(r, batch_dependent, sizes) for r in op.regions))
        if op.regions
        else op
        for op in program.ops
    )
    if all(value.nbytes < sizes.least_bytes / 2 for value in program.producers):
        return program
    flow = Flow(program)
    large = [
        value
        for value in oversized(program, batch_dependent, sizes.ratio, flow.size)
        if flow.nbytes(value) >= _SHARE_OF_LEAST * sizes.least_bytes
    ]
    seeds = [v for v in large if flow.nbytes(v) >= sizes.least_bytes / 2 and v in flow.stored]
    known, tried = set(large), set[Value]()
    for seed in sorted(seeds, key=flow.size, reverse=True):
        if seed in tried or seed not in flow.program.producers:
            continue
        groups = list(_candidate_groups(flow, seed, known))
        tried.update(value for group in groups for value in group.large_produced)
        if tilings := [t for group in groups if (t := _tiling(flow, group, sizes))]:
            best = _best(tilings, sizes)
            _report(flow, seed, best)
            flow = Flow(replaced(flow.program, best.replacements)[0])
    return flow.program


def _candidate_groups(flow: Flow, seed: Value, large: Collection[Value]) -> Iterator[TileGroup]:
    """Yields a group for each index along which `seed` can be produced on tiles.

    It tries each dimension of `seed`. Where a reshape stops a group, it also tries the dimensions
    on the other side: `[B * T, V]` may only be tileable along the T of `[B, T, V]`.
    """
    pending, shapes = [seed], {seed.shape}
    seen: set[tuple[Value, TileDim]] = set()
    while pending:
        value = pending.pop()
        for dim, length in enumerate(flow.program.attrs[value].local_shape(value.shape)):
            if length < 2 or (value, at := TileDim(dim, 1, length)) in seen:
                continue
            group = group_around(flow, value, at, large)
            if seed in group.large_produced:
                yield group
            for op, dims in group.dims.items():
                seen.update((v, d) for v, d in zip(op.outputs, dims.results, strict=True) if d)
            users = (op for v in group.large_produced for op, _ in flow.uses[v])
            for op in users:
                if op.name == "reshape" and op not in group.dims:
                    pending += [v for v in op.outputs if v.shape not in shapes]
                    shapes.add(op.outputs[0].shape)
            sources = (flow.program.producers.get(v) for v in group.large_inputs)
            for op in filter(None, sources):
                if op.name == "reshape":
                    pending += [v for v in op.inputs if v.shape not in shapes and v in large]
                    shapes.add(op.inputs[0].shape)


def _tiling(flow: Flow, group: TileGroup, sizes: TileSizes) -> _Tiling | None:
    """Builds the loops for a group. `None` if they save too little memory or have just one tile."""
    if not _may_pay(flow, group, sizes):
        return None
    loops = loops_of(flow, group)
    sized = [(loop, _tile_size(flow, loop, sizes)) for loop in loops]
    replacements = [Replacement("", loop.own, scans_for(loop, size)) for loop, size in sized]
    old = sorted({op for loop in loops for op in loop.ops}, key=flow.position.__getitem__)
    results = [value for loop in loops for value in loop.results]
    before = _peak_bytes(flow, old, results)
    after = _peak_bytes(flow, [op for r in replacements for op in r.new], results)
    flops = sum(matmul_flops(op) for loop in loops for op in loop.ops)
    remat_flops = flops - sum(map(matmul_flops, old))
    boundary = {value for loop in loops for value, at in loop.operands if at}
    boundary.update(value for loop in loops for value, at in loop.results.items() if at)
    gain = (_GAIN_WITH_REMAT if remat_flops else _GAIN) * sum(map(flow.nbytes, boundary))
    pays = before >= max(gain, _GAIN * after, sizes.least_bytes)
    count = max((sum(run.count for run in runs_of(loop, n)) for loop, n in sized), default=0)
    if count <= 1 or not (pays or sizes.is_forced):
        return None
    return _Tiling(replacements, count, after, max(before - after, 0), remat_flops)


def _may_pay(flow: Flow, group: TileGroup, sizes: TileSizes) -> bool:
    """A quick filter before loops are built. Most gradients of weights fail it.

    The large buffers that exist only inside the group, which tiling removes, must take at least as
    many bytes as the large values that enter or leave it, which remain.
    """
    leaving = {value for value in group.large_produced if flow.is_read_outside(value, group.dims)}
    staying = (value for value in group.large_produced if value not in leaving)
    inside = sum(flow.nbytes(value) for value in staying if value in flow.stored)
    crossing = sum(map(flow.nbytes, (*leaving, *group.large_inputs)))
    return inside > 0 and (sizes.is_forced or inside >= max(crossing, sizes.least_bytes))


def _tile_size(flow: Flow, loop: TileLoop, sizes: TileSizes) -> int:
    """How many positions of the tiled index one tile should have.

    It is the power of two at which a tile of the widest result is nearest to `sizes.tile_bytes`, or
    to more if each iteration also touches large untiled arrays. It is capped at the index's length
    over `_FEWEST_TILES`, rounded up.
    """
    widest, longest = 1.0, 1
    for op, dims in loop.ops.items():
        for value, at in zip(op.outputs, dims.results, strict=True):
            if at:
                widest = max(widest, flow.nbytes(value) / at.length)
        longest = max(longest, dims.extent.length)
    fixed = sum(flow.nbytes(value) for value, at in loop.operands if at is None)
    # Each running sum is read and written (2), in float32 (4 bytes).
    fixed += 2 * 4 * sum(flow.size(value) for value, at in loop.results.items() if at is None)
    flops = sum(map(matmul_flops, loop.ops)) / longest
    busy = min(_FLOPS_PER_BYTE * fixed / flops * widest, sizes.most_bytes) if flops else 0
    size = max(sizes.tile_bytes, _SHARE_OF_FIXED * fixed, busy) / widest
    return min(2 ** max(round(math.log2(size)), 0), -(-longest // _FEWEST_TILES))


def _peak_bytes(flow: Flow, ops: Sequence[Op], results: Sequence[Value]) -> int:
    """The peak bytes of the temporaries of `ops` on one device, without operands and `results`."""
    return temporary_bytes(extract(flow.program, ops, results), on_cpu=False)


def _best(tilings: Sequence[_Tiling], sizes: TileSizes) -> _Tiling:
    """Of the tilings that save nearly the most, picks the least remat, then the fewest loops."""
    leanest = max(tilings, key=lambda tiling: tiling.saved)
    slack = max(leanest.peak_bytes, sizes.least_bytes, _SLACK * leanest.saved)
    lean = (tiling for tiling in tilings if tiling.saved >= leanest.saved - slack)
    return min(lean, key=lambda t: (t.remat_flops, len(t.replacements), -t.saved))


def _report(flow: Flow, seed: Value, tiling: _Tiling) -> None:
    """Records the tiling for the plan's list of rewrites."""
    op = tiling.replacements[0].new[0]
    shard = seed.like(flow.program.attrs[seed].local_shape(seed.shape))
    what = f"{type_text(shard)} in {tiling.tiles} tiles"
    record(Rewrite(TILE, what, op.source, op.struct_name, tiling.saved))
