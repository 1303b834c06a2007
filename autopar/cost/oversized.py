"""Which values are far larger than what they are made from, and how large a tile should be."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from autopar.ir import primitives
from autopar.ir.program import Program, Value
from autopar.options.hardware import Hardware, is_cpu
from autopar.options.strategy import BuildStrategy

# Logits and scores are tens of times wider than the activations. An MLP's hidden layer is not.
_FAR_LARGER = 8
_MIB = 1 << 20


class TileSizes(NamedTuple):
    """When a value is worth tiling.

    Attributes:
        least_bytes: Smaller values are left whole.
        tile_bytes: What a tile of the largest value should take.
        ratio: How many times larger than its sources a value must be.
        is_forced: Whether to tile even where that gains nothing.
    """

    least_bytes: int
    tile_bytes: int
    ratio: float = _FAR_LARGER
    is_forced: bool = False


def tile_sizes(build: BuildStrategy, hardware: Hardware) -> TileSizes | None:
    """A CPU's tiles stay in its cache. An accelerator's must fill its matmul units."""
    if build.enable is False or build.tile is False:
        return None
    if is_cpu(hardware):
        sizes = TileSizes(32 * _MIB, 2 * _MIB)
    else:
        sizes = TileSizes(int(hardware.memory_bytes / 128), int(hardware.memory_bytes / 512))
    return sizes._replace(least_bytes=0, ratio=1.5, is_forced=True) if build.tile else sizes


def oversized(
    program: Program,
    batch_dependent: Collection[Value],
    ratio: float,
    size: Callable[[Value], int] = lambda value: value.size,
) -> dict[Value, int]:
    """The values that are `ratio` times as large as their largest source, with the size of that.

    An oversized operand counts as its own source does. A matmul's weight, which is not among the
    `flowing` values that depend on the batch, is no source.
    """
    found: dict[Value, int] = {}
    for op in program.ops:
        if op.regions or op.name in primitives.MERGES or op.name == primitives.CUSTOM_CALL:
            continue
        if op.name in primitives.RESHARDS and op.inputs[0] not in found:
            continue  # A gathered weight, say, is larger than its shard but not oversized.
        activations = [v for v in op.inputs if v in batch_dependent and op.name == "dot_general"]
        source = max([1, *(found.get(v) or size(v) for v in activations or op.inputs)])
        found.update((value, source) for value in op.outputs if size(value) >= ratio * source)
    return found
