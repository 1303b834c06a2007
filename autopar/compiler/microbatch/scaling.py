"""Spares the second forward pass where a coupling only scales the gradient.

The gradient of `sqrt(mean(errors))` is that of `mean(errors)`, times a scalar that is known once
all micro-batches have run. So backward runs with a constant in the scalar's place, and the
accumulated gradients are multiplied by it after the loop. That holds only for ops that are linear
in the cotangent, which a custom derivative need not be.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from autopar.ir import primitives
from autopar.ir.dataflow import zero_values
from autopar.ir.edit import Builder, prune, substitute
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value
from autopar.rewrites.attention.kernels import is_half
from autopar.rules.registry import rule_for

# Replaces the scalar during backward, like a loss scale. With 1, the cotangents of a tiny sum would
# silently underflow. The price is that those of a sum beyond 1e31 overflow to infinity.
_STAND_IN = 2.0**24
_Groups = Sequence[Collection[int]]
# `Rule.linear_in` is about sums, so it leaves out ops that round or that may meet an infinity.
_COMMUTES_WITH_SCALING: dict[str, _Groups] = {
    **dict.fromkeys(
        ["mul", "conv_general_dilated", "dot_general", "ragged_dot_general"], ({0}, {1})
    ),
    **dict.fromkeys([primitives.ANNOTATE, "convert_element_type", "div", "fft"], ({0},)),
    **dict.fromkeys(["optimization_barrier", "select_and_scatter_add"], ({0},)),
}


def scale_afterwards(program: Program, scalar: Value) -> Program:
    """Moves the factor `scalar` from the start of the backward pass to its results.

    An op that is not linear gets its operands scaled, so the program keeps its meaning regardless.
    """
    if not _has_wide_range(scalar):
        return program
    builder, linear, zeros = Builder(), set[Value](), zero_values(program)
    stand_in = Constant(
        scalar.shape, scalar.dtype, scalar.weak_type, np.full(scalar.shape, _STAND_IN, scalar.dtype)
    )
    scaled: dict[Value, Value] = {}

    def with_factor(value: Value) -> Value:
        if value in linear and value not in scaled:
            scaled[value] = builder.call(_times, [value, scalar], program.producers[value])
        return scaled.get(value, value)

    for op in program.ops:
        given = linear.intersection(op.inputs)
        if scalar in op.inputs and any(value.size > 1 for value in op.outputs):
            given.add(scalar)
        found = _linear_results(op, given, zeros) if given and op.role is Role.BACKWARD else None
        if found is None:
            builder.add(op.replace(inputs=tuple(map(with_factor, op.inputs))))
        else:
            builder.add(
                op.replace(
                    inputs=substitute(op.inputs, {scalar: stand_in} if scalar in given else {})
                )
            )
            linear |= found
    outputs = tuple(map(with_factor, program.outputs))
    return prune(program.replace(ops=tuple(builder.ops), outputs=outputs))


def _times(x: jax.Array, scalar: jax.Array) -> jax.Array:
    return (x * (scalar.reshape(()) / _STAND_IN)).astype(x.dtype)


def _has_wide_range(value: Value) -> bool:
    """In float16 or less, a cotangent that lacks its factor could overflow or vanish."""
    return jnp.issubdtype(value.dtype, np.floating) and jnp.finfo(value.dtype).nexp >= 8


def _linear_results(op: Op, linear: set[Value], zeros: set[Value]) -> set[Value] | None:
    """The results that scale as the `linear` operands do, or None if some change in another way."""
    positions = {i for i, value in enumerate(op.inputs) if value in linear}
    if op.regions:
        return _through_regions(op, positions, zeros)
    rule = rule_for(op)
    groups = _COMMUTES_WITH_SCALING.get(op.name, rule.linear_in if rule else ())
    if is_half(op) and op.params["box"].fn.wanted:  # Its last operand is the cotangent.
        groups = [{len(op.inputs) - 1}]
    for group in groups:
        others = (op.inputs[i] for i in group if i not in positions)
        if positions <= {*group} and zeros.issuperset(others):
            return {*op.outputs} if all(map(_has_wide_range, op.outputs)) else None
    return None


def _through_regions(op: Op, positions: set[int], zeros: set[Value]) -> set[Value] | None:
    """The same for a `scan` or `cond`. A carry or a result that scales may also be zeros."""
    if op.name == "while":
        return None
    sums = {i for i in op.carries if op.inputs[i] in zeros and _has_wide_range(op.inputs[i])}
    results, zeros = {op.carries.index(i) for i in positions | sums if i in op.carries}, set(zeros)
    for region in op.regions:
        pairs = enumerate(zip(op.inputs, region.inputs, strict=True))
        zeros.update(inner for i, (outer, inner) in pairs if outer in zeros and i not in op.carries)
    while True:
        carried = {op.carries[j] for j in results if j < len(op.carries)}
        found = [_in_region(region, positions | carried, zeros) for region in op.regions]
        known = [own for own in found if own is not None]
        if len(known) < len(found):
            return None
        if results.issuperset(now := set().union(*known)):
            break
        results |= now
    rest = [op.inputs[i] for i in carried - positions]
    rest += [r.outputs[j] for r, own in zip(op.regions, known, strict=True) for j in results - own]
    return {op.outputs[j] for j in results} if zeros.issuperset(rest) else None


def _in_region(region: Program, positions: set[int], zeros: set[Value]) -> set[int] | None:
    """The positions of the outputs that scale as the inputs at `positions` do."""
    linear = {region.inputs[i] for i in positions}
    for op in region.ops:
        if not linear.isdisjoint(op.inputs):
            if (found := _linear_results(op, linear, zeros)) is None:
                return None
            linear |= found
    return {j for j, value in enumerate(region.outputs) if value in linear}
