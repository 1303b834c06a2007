"""Rules for ops that move, repeat or drop elements at positions known in advance."""

import math
from collections.abc import Sequence
from typing import Any

from autopar.ir import primitives
from autopar.ir.program import Op
from autopar.layout.placements import Shape
from autopar.rules.registry import cached_rule, register_rule
from autopar.rules.rule import Factor, Rule, factors, keeping, result_shape


@register_rule("transpose")
@cached_rule
def _transpose(op: Op) -> Rule:
    dims = factors(op.inputs[0].shape)
    return Rule([dims], [[dims[d] for d in op.params["permutation"]]], linear_in=[{0}])


@register_rule("broadcast_in_dim")
@cached_rule
def _broadcast(op: Op) -> Rule:
    dims = factors(op.outputs[0].shape)
    sources = zip(op.params["broadcast_dimensions"], op.inputs[0].shape, strict=True)
    operand = [dims[d] if dims[d].size == size else None for d, size in sources]
    return Rule([operand], [dims], linear_in=[{0}], resize=result_shape("shape"))


@register_rule("squeeze", "unstack")
@cached_rule
def _drop_dims(op: Op) -> Rule:
    dims = factors(op.inputs[0].shape)
    dropped = op.params["dimensions"] if op.name == "squeeze" else [op.params["axis"]]
    kept = [factor for d, factor in enumerate(dims) if d not in dropped]
    return Rule([dims], [kept] * len(op.outputs), linear_in=[{0}])


@register_rule("stack", primitives.LOOP_STACK)
def _stack(op: Op) -> Rule:
    dims, at = factors(op.inputs[0].shape), op.params["axis" if op.name == "stack" else "dim"]
    count = len(op.inputs)
    return Rule([dims] * count, [[*dims[:at], None, *dims[at:]]], linear_in=[range(count)])


@register_rule("reshape")
@cached_rule
def _reshape(op: Op) -> Rule:
    old, new = op.inputs[0].shape, op.outputs[0].shape
    order = op.params["dimensions"] or range(len(old))
    permuted, result = _shared_factors([old[d] for d in order], new)
    operand = [permuted[order.index(d)] for d in range(len(old))]
    only_new = {f for parts in result for f in parts} - {f for parts in operand for f in parts}
    resize = result_shape("new_sizes")
    return Rule([operand], [result], linear_in=[{0}], whole=only_new, resize=resize)


def _shared_factors(*shapes: Sequence[int]) -> list[list[tuple[Factor, ...]]]:
    """Factors two shapes of one size, sharing each stretch of the flat index that both have."""
    total = math.prod(shapes[0])
    if total == 0:
        return [[()] * len(shape) for shape in shapes]
    # A dimension spans from the product of the sizes before it to the product with its own.
    old, new = (
        [(math.prod(shape[:d]), math.prod(shape[: d + 1])) for d in range(len(shape))]
        for shape in shapes
    )
    shared = {}
    for start_a, end_a in old:
        for start_b, end_b in new:
            start, end = math.lcm(start_a, start_b), math.gcd(end_a, end_b)
            if start < end and end % start == 0:
                shared[start] = Factor(end // start)

    def split_up(start: int, end: int) -> tuple[Factor, ...]:
        parts = []
        for at, factor in sorted(shared.items()):
            if start <= at < end:
                parts += [Factor(at // start), factor]
                start = at * factor.size
        return tuple(f for f in (*parts, Factor(end // start)) if f.size > 1)

    return [[split_up(*span) for span in spans] for spans in (old, new)]


@register_rule("concatenate", "split")
@cached_rule
def _join_or_split(op: Op) -> Rule:
    joining = op.name == "concatenate"
    parts, at = (op.inputs, op.params["dimension"]) if joining else (op.outputs, op.params["axis"])
    part: list[Any] = factors(parts[0].shape)
    joined, count = list(part), Factor(len(parts))
    equal = len({value.shape for value in parts}) == 1
    if equal:  # Each device can take its share of every part, as of q, k and v.
        joined[at] = (count, part[at])
    else:
        joined[at] = part[at] = None
    if joining:
        return Rule([part] * len(parts), [joined], linear_in=[range(len(parts))], whole=[count])

    def resize(operands: Sequence[Shape], results: Sequence[Shape]) -> dict[str, Any]:
        return {"sizes": tuple(shape[at] for shape in results)}

    return Rule([joined], [part] * len(parts), linear_in=[{0}], resize=resize)


@register_rule("tile")
def _tile(op: Op) -> Rule:
    dims, copies = factors(op.inputs[0].shape), factors(op.params["reps"])
    tiled = [(n, f) if n.size > 1 else f for n, f in zip(copies, dims, strict=True)]
    return Rule([dims], [tiled], linear_in=[{0}], whole=copies)


@register_rule("rev")
def _reverse(op: Op) -> Rule:
    dims = keeping(factors(op.inputs[0].shape), op.params["dimensions"])
    return Rule([dims], [dims], linear_in=[{0}])


@register_rule("pad")
@cached_rule
def _pad(op: Op) -> Rule:
    touched = [d for d, config in enumerate(op.params["padding_config"]) if any(config)]
    dims = keeping(factors(op.inputs[0].shape), touched)
    return Rule([dims, []], [dims], linear_in=[{0, 1}])


def _uncut_dims(whole: Shape, part: Shape) -> list[Any]:
    """A factor for each dimension that a slice takes in full, and `None` for the others."""
    return [Factor(n) if n == m else None for n, m in zip(whole, part, strict=True)]


@register_rule("slice")
@cached_rule
def _slice(op: Op) -> Rule:
    dims = _uncut_dims(op.inputs[0].shape, op.outputs[0].shape)

    def resize(operands: Sequence[Shape], results: Sequence[Shape]) -> dict[str, Any]:
        limits = zip(dims, operands[0], op.params["limit_indices"], strict=True)
        return {"limit_indices": tuple(size if uncut else limit for uncut, size, limit in limits)}

    return Rule([dims], [dims], linear_in=[{0}], resize=resize)


# Along a dimension that is not sliced, the start index is clamped to 0, in a shard as in the whole
# array.


@register_rule("dynamic_slice")
def _dynamic_slice(op: Op) -> Rule:
    dims = _uncut_dims(op.inputs[0].shape, op.outputs[0].shape)
    starts: list[Any] = [[]] * (len(op.inputs) - 1)
    return Rule([dims, *starts], [dims], linear_in=[{0}], resize=result_shape("slice_sizes"))


@register_rule("dynamic_update_slice")
def _dynamic_update_slice(op: Op) -> Rule:
    dims = _uncut_dims(op.inputs[0].shape, op.inputs[1].shape)
    starts: list[Any] = [[]] * (len(op.inputs) - 2)
    return Rule([dims, dims, *starts], [dims], linear_in=[{0, 1}])


@register_rule(primitives.RESTACK)
def _restack(op: Op) -> Rule:
    dims = keeping(factors(op.inputs[0].shape), [op.params["dim"]])
    return Rule([dims] * len(op.inputs), [dims])
