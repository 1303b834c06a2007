"""Finds the values worth tiling: those, such as logits, far larger than their sources."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from autopar.ir import primitives
from autopar.ir.program import Program, Value
from autopar.options.hardware import Hardware, is_cpu
from autopar.options.strategy import BuildStrategy

# Logits and attention scores are tens of times larger than the activations that they come from. An
# MLP's hidden layer stays below this ratio.
_FAR_LARGER = 8
_MIB = 1 << 20


class TileSizes(NamedTuple):
    """The thresholds for tiling a value.

    Attributes:
        least_bytes: Values smaller than this are not tiled.
        tile_bytes: The target size for one tile of the largest value.
        most_bytes: The size to which a tile may grow, to keep its matmuls bound by compute.
        ratio: How many times larger than its sources a value must be.
        is_forced: Whether to tile even where that gains nothing.
    """

    least_bytes: int
    tile_bytes: int
    most_bytes: int = 0
    ratio: float = _FAR_LARGER
    is_forced: bool = False


def tile_sizes(build: BuildStrategy, hardware: Hardware) -> TileSizes | None:
    """The thresholds for this hardware, or `None` if tiling is off.

    A CPU's tiles must fit in its cache. An accelerator's must be enough to fill its matmul units.
    """
    if build.enable is False or build.tile is False:
        return None
    if is_cpu(hardware):
        sizes = TileSizes(32 * _MIB, 2 * _MIB)
    else:
        memory = int(hardware.memory_bytes)
        sizes = TileSizes(memory // 128, memory // 512, memory // 48)
    return sizes._replace(least_bytes=0, ratio=1.5, is_forced=True) if build.tile else sizes


def oversized(
    program: Program,
    batch_dependent: Collection[Value],
    ratio: float,
    size: Callable[[Value], int] = lambda value: value.size,
) -> dict[Value, int]:
    """Maps each value at least `ratio` times as large as its largest source to that source's size.

    A source is an operand. An operand that is itself oversized counts with the size of its own
    source, so `exp(logits)` is oversized too. If a matmul has a `batch_dependent` operand, its
    weight is not a source.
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
