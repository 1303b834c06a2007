"""Other ways to form micro-batches, for a step that cuts its rows into blocks.

A preference loss compares `scores[:n]` with `scores[n:]`, and a chunked loss takes one block of
rows at a time. Those examples stay apart if a micro-batch takes the same rows of every block.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax import lax

from autopar.compiler.microbatch.builder import MicroBatchAxis
from autopar.ir.edit import Builder, rewrite
from autopar.ir.program import Op, Program, Value
from autopar.layout.placements import Split, with_dim

# Each try propagates the micro-batches through the whole step again.
_MOST_TRIES = 3


class _Block(NamedTuple):
    """Part `number` of `parts` equal parts of a dimension, which are consecutive or interleaved."""

    dim: int
    number: int
    parts: int
    is_interleaved: bool


def regroupings(
    program: Program, axis: MicroBatchAxis, examples: int, replicas: int
) -> Iterator[tuple[Program, int]]:
    """Yields programs that mean the same, each with a number of blocks for the batch."""
    cut, counts = set(), list[int]()
    for op in program.ops:
        entry = axis.layout.produced.get(op.inputs[0]) if op.inputs else None
        if not isinstance(entry, Split):
            continue
        if op.name == "slice" and (block := _block_of(op)) and block.dim == entry.dim:
            cut.add((block.dim, op.inputs[0].shape[block.dim]))
            counts += [1] if block.is_interleaved else [1, block.parts]
        elif op.name == "split" and op.params["axis"] == entry.dim:
            counts.append(len(op.outputs))
        elif (
            op.name == "reshape"
            and entry.dim == 0
            and op.outputs[0].shape[:1] < op.inputs[0].shape[:1]
        ):
            counts += op.outputs[0].shape[:1]

    def rewriter(op: Op, builder: Builder) -> Sequence[Value] | None:
        if (block := _block_of(op)) is None:
            return None
        whole = op.inputs[0] if op.name == "slice" else op.outputs[0]
        if (block.dim, whole.shape[block.dim]) not in cut:
            return None
        return builder.call_all(lambda *xs: _by_reshaping(block, *xs), op.inputs)

    factored = rewrite(program, rewriter, regions=False) if cut else program
    blocks = dict.fromkeys(math.lcm(count, replicas) for count in counts)
    fitting = [n for n in blocks if examples % (n * axis.count) == 0 and (cut or n != replicas)]
    yield from ((factored, n) for n in fitting[:_MOST_TRIES])


def _block_of(op: Op) -> _Block | None:
    """The block that a `slice` takes, or that its transpose, a `pad`, fills, if it is just one."""
    if op.name == "slice":
        whole, part = op.inputs[0], op.outputs[0]
        starts, strides = op.params["start_indices"], op.params["strides"] or [1] * whole.ndim
    elif op.name == "pad":
        whole, part = op.outputs[0], op.inputs[0]
        starts = [low for low, _, _ in op.params["padding_config"]]
        strides = [interior + 1 for _, _, interior in op.params["padding_config"]]
    else:
        return None
    spans = zip(whole.shape, part.shape, starts, strides, strict=True)
    dims = [d for d, (n, *span) in enumerate(spans) if span != [n, 0, 1]]
    if len(dims) != 1 or not part.size or whole.size % part.size:
        return None
    (dim,), parts = dims, whole.size // part.size
    start, stride, size = int(starts[dim]), strides[dim], part.shape[dim]
    if stride == parts and 0 <= start < parts:
        return _Block(dim, start, parts, is_interleaved=True)
    if stride == 1 and start % size == 0 and 0 <= start // size < parts:
        return _Block(dim, start // size, parts, is_interleaved=False)
    return None


def _by_reshaping(block: _Block, x: jax.Array, padding: jax.Array | None = None) -> jax.Array:
    """The slice, or with `padding` its transpose, written so that the rows can stay split.

    For example, `x[n:]` becomes `x.reshape(2, n)[1]`.
    """
    dim, number, parts, is_interleaved = block
    at = dim + is_interleaved
    if padding is None:
        sizes = (-1, parts) if is_interleaved else (parts, -1)
        return lax.index_in_dim(x.reshape(with_dim(x.shape, dim, *sizes)), number, at, False)
    config = [(number, parts - 1 - number, 0) if d == at else (0, 0, 0) for d in range(x.ndim + 1)]
    return lax.pad(lax.expand_dims(x, [at]), padding, config).reshape(with_dim(x.shape, dim, -1))
