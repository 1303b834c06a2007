"""What `fit` reads from a training step's trace: its frozen leaves, and its FLOPs."""

import jax.numpy as jnp

from autopar.compiler.attention import canonicalize_and_fuse
from autopar.cost.ops import matmul_flops, trip_count
from autopar.ir import primitives
from autopar.ir.dataflow import zero_values
from autopar.ir.program import Op, Value
from autopar.rewrites.attention.kernels import is_half
from autopar.rewrites.low_rank import factor_gradients
from autopar.step.compiled import CompiledStep

_KEEPING = ("add", "convert_element_type", primitives.IDENTITY)


def frozen_leaves(planned: CompiledStep, count: int) -> set[int]:
    """The positions of those of the first `count` leaves that the step returns as it got them.

    That includes a weight to which it adds zeros, as after `optax.set_to_zero`.
    """
    step = planned.lowered.step
    program, zeros = step.traced.program, zero_values(step.traced.program)

    def source(result: Value) -> Value:
        value = result
        while (op := program.producers.get(value)) and op.name in _KEEPING:
            operands = [x for x in op.inputs if x not in zeros]
            if len(operands) != 1 or not _holds(value, result):
                break
            value = operands[0]
        return value

    results = step.result.leaves(program.outputs, program.inputs)
    pairs = enumerate(zip(results[:count], program.inputs, strict=False))
    return {i for i, (result, given) in pairs if source(result) is given}


def _holds(value: Value, other: Value) -> bool:
    """Whether casting from `other`'s dtype to `value`'s is lossless."""
    is_narrow_float = other.dtype in (jnp.bfloat16, jnp.float16)
    return value.dtype == other.dtype or (is_narrow_float and value.dtype == jnp.float32)


def model_flops(planned: CompiledStep) -> int:
    """The FLOPs of a step's matmuls, without any recomputation or masked parts of attention."""
    step = planned.lowered.whole_batch or planned.lowered.step
    program = step.traced.program
    program = factor_gradients(program, step.boundary.batch(program))
    return sum(map(_useful_flops, canonicalize_and_fuse(program, planned.request.strategy).ops))


def _useful_flops(op: Op) -> int:
    if op.regions:
        return trip_count(op) * max(sum(map(_useful_flops, region.ops)) for region in op.regions)
    if op.origin.is_recomputed:
        return 0
    if is_half(op):  # The backward kernel makes the scores again, besides its own four matmuls.
        count = len(op.params["box"].matmuls)
        return matmul_flops(op) * min(count, 4) // count
    return matmul_flops(op)
