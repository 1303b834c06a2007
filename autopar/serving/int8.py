"""Rewrites a traced function to take its matmuls' weights as int8, with a scale for each channel.

Activations become two int8 terms, which hold 16 bits. So the matmul runs on integers and no float
copy of a weight is made, yet the error is that of the weights alone.
"""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.errors import ExportError
from autopar.ir import compat
from autopar.ir.edit import Builder, prune
from autopar.ir.program import Op, Program, Value
from autopar.ops.fused import fused_bias_act
from autopar.rewrites.uses import is_cast, is_usual_float

Dims = tuple[int, ...]
LARGEST = 127
_LONGEST_SUM = 2**31 // LARGEST**2  # In int32.


def summed_dims(program: Program, weights: Collection[Value]) -> dict[Value, Dims]:
    """For each weight that a matmul reads, the dimensions that its first matmul contracts."""
    found: dict[Value, Dims] = {}
    sources = {weight: (weight, tuple(range(weight.ndim))) for weight in weights}
    for weight, dims in _sums(program, sources):
        terms = math.prod(weight.shape[d] for d in dims)
        if 0 < len(dims) < weight.ndim and 1 < terms < _LONGEST_SUM:
            found.setdefault(weight, dims)
    return found


def _sums(
    program: Program, sources: dict[Value, tuple[Value, Dims]]
) -> Iterator[tuple[Value, Dims]]:
    """Each weight that a matmul reads, with the dimensions that it contracts.

    `sources` maps a weight, or its cast, transpose or scanned slice, to that weight and to the
    weight's dimension for each of its own.
    """
    for op in program.ops:
        for i, value in enumerate(op.inputs):
            if value not in sources:
                continue
            weight, dims = sources[value]
            if op.name == "dot_general":
                yield weight, tuple(sorted(dims[d] for d in op.params["dimension_numbers"][0][i]))
            elif op.name == "transpose" or is_cast(op):
                order = op.params.get("permutation", range(value.ndim))
                sources[op.outputs[0]] = weight, tuple(dims[d] for d in order)
            elif op.name == "scan" and i >= op.carries.stop:
                sources[op.regions[0].inputs[i]] = weight, dims[1:]
        if op.name == "scan":
            yield from _sums(op.regions[0], sources)


def with_int8(program: Program, summed: Mapping[Value, Dims]) -> Program:
    """The program that takes these weights as int8, and their scales after its other inputs."""
    scales = {w: Value(_scale_shape(w, dims), np.dtype("f4")) for w, dims in summed.items()}
    return prune(_rewritten(program, scales))


def _scale_shape(weight: Value, summed: Dims) -> tuple[int, ...]:
    return tuple(1 if d in summed else n for d, n in enumerate(weight.shape))


def _rewritten(program: Program, scales: Mapping[Value, Value]) -> Program:
    """Also dequantizes each weight, for ops that need floats. Pruning drops the unused copies."""
    known = {w: (Value(w.shape, np.dtype("i1")), scale) for w, scale in scales.items()}
    inputs = (*(known[v][0] if v in known else v for v in program.inputs), *scales.values())
    builder = Builder()

    def replace(fn: Any, operands: Sequence[Value], result: Value) -> None:
        builder.call(lambda *xs: fn(*xs).astype(result.dtype), operands)
        builder.ops[-1] = builder.ops[-1].replace(outputs=(result,))

    for weight, pair in known.items():
        builder.current = next((op for op in program.ops if weight in op.inputs), Op("", (), ()))
        replace(lambda values, scale: values.astype(np.float32) * scale, pair, weight)
    for op in program.ops:
        builder.current, pairs = op, [known.get(value) for value in op.inputs]
        sides = (i for i in (1, 0) if _fits(op, i, pairs[i]))
        if op.name == "dot_general" and (side := next(sides, None)) is not None:
            operands = op.inputs[1 - side], *known[op.inputs[side]]
            replace(functools.partial(_matmul, op, side), operands, op.outputs[0])
        elif op.name == "gather" and pairs[0] and _takes_channels(op, pairs[0][1]):
            replace(functools.partial(_lookup, op), [*pairs[0], op.inputs[1]], op.outputs[0])
        elif op.name == "scan" and any(pairs[op.carries.stop :]):
            builder.add(_scan(op, known))
        else:
            builder.add(op)
            if op.name == "transpose" and pairs[0]:
                flip = functools.partial(lax.transpose, permutation=op.params["permutation"])
                values, scale = pairs[0]
                known[op.outputs[0]] = builder.call(flip, (values,)), builder.call(flip, (scale,))
            elif is_cast(op) and pairs[0]:
                known[op.outputs[0]] = pairs[0]
    return Program(inputs, tuple(builder.ops), program.outputs)


def _scan(op: Op, known: Mapping[Value, tuple[Value, Value]]) -> Op:
    """A stack's scales are scanned along with it."""
    (body,), inputs = op.regions, list(op.inputs)
    inner = {}
    for i in range(op.carries.stop, len(inputs)):
        if (pair := known.get(inputs[i])) and pair[1].shape[0] == pair[0].shape[0]:
            inputs[i], inner[body.inputs[i]] = pair[0], pair[1].like(pair[1].shape[1:])
            inputs.append(pair[1])
    return op.replace(inputs=tuple(inputs), regions=(_rewritten(body, inner),))


def _fits(op: Op, side: int, pair: tuple[Value, Value] | None) -> bool:
    """Whether this operand is int8, with scales that are constant along just the summed dims."""
    summed = op.params["dimension_numbers"][0][side]
    is_float = all(map(is_usual_float, (*op.inputs, *op.outputs)))
    wanted = _scale_shape(op.inputs[side], summed)
    return bool(pair and summed and is_float and pair[1].shape == wanted)


def _matmul(op: Op, side: int, x: jax.Array, values: jax.Array, scales: jax.Array) -> jax.Array:
    (summed, own_summed), (batch, own_batch) = (
        dims[::-1] if side == 0 else dims for dims in op.params["dimension_numbers"]
    )
    x = x.astype(np.float32)
    largest = jnp.abs(x).max(summed, keepdims=True)
    unit = jnp.where(largest == 0, 1, largest) / LARGEST
    high = jnp.round(x / unit)
    terms = jnp.stack([high, jnp.round((x / unit - high) * 2 * LARGEST)]).astype(np.int8)
    dims = ([d + 1 for d in summed], own_summed), ([d + 1 for d in batch], own_batch)
    sums = lax.dot_general(terms, values, dims, preferred_element_type=np.int32)

    # The fused op scales along the last axis, so all that the scales vary along goes there.
    rows = [d for d in range(x.ndim) if d not in (*summed, *batch)]
    channels = [d for d in range(values.ndim) if d not in (*own_summed, *own_batch)]
    first, later = range(len(batch)), range(len(rows), len(rows) + len(batch))
    sums = jnp.moveaxis(sums, first, [d + 1 for d in later])
    scales = scales.transpose(*own_batch, *channels, *own_summed).reshape(-1)
    flat = sums.reshape(*sums.shape[: len(rows) + 1], scales.size)
    flat = fused_bias_act(flat, dequant_scales=scales, act_method="identity", compute_dtype="fp32")
    y = (flat[0] + flat[1] / (2 * LARGEST)).reshape(sums.shape[1:])
    unit_shape = (*y.shape[: later.stop], *[1] * len(channels))
    y = jnp.moveaxis(y * unit.transpose(*rows, *batch, *summed).reshape(unit_shape), later, first)
    if side == 0:  # The weight is the left operand, so its channels come before the rows.
        y = jnp.moveaxis(y, range(later.stop, y.ndim), range(len(batch), y.ndim - len(rows)))
    return y


def _takes_channels(op: Op, scales: Value) -> bool:
    """Whether a gather takes whole channels, as an embedding's does."""
    sizes = zip(op.params["slice_sizes"], op.inputs[0].shape, scales.shape, strict=True)
    return all(size == whole for size, whole, own in sizes if own != whole)


def _lookup(op: Op, values: jax.Array, scales: jax.Array, indices: jax.Array) -> jax.Array:
    sizes = tuple(map(min, op.params["slice_sizes"], scales.shape))
    take = functools.partial(op.primitive.bind, **op.params)  # type: ignore[union-attr]
    rows = take(values, indices, fill_value=1)
    return rows.astype(np.float32) * take(scales, indices, slice_sizes=sizes)


@functools.cache
def require_exact_int8_matmuls() -> None:
    """With its autotuning off, XLA's GPU compiler in JAX 0.11.2 doubles their results."""
    ones = np.ones((32, 32), np.int8)
    with compat.no_ambient_mesh():
        found = np.asarray(jnp.matmul(ones[:8], ones, preferred_element_type=np.int32))
    if (found != len(ones)).any():
        raise ExportError(
            f"XLA multiplies int8 matrices wrongly here: a sum of {len(ones)} ones gave "
            f"{found[found != len(ones)][0]}. Take --xla_gpu_autotune_level=0, or any other flag "
            "that turns autotuning off, out of XLA_FLAGS, or do not quantize."
        )
