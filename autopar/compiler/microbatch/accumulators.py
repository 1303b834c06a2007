"""Optimizes the sums over micro-batches: one accumulator per gradient, in float32 at least.

An accumulator is the result of a `loop_reduce` op, and its "term" is the operand that each
micro-batch adds to it.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from autopar.ir import primitives
from autopar.ir.canonicalize import can_swap, swapped
from autopar.ir.dataflow import use_counts
from autopar.ir.edit import Builder, clone, prune, rewrite
from autopar.ir.program import Op, Program, Value
from autopar.layout.attrs import attr_of
from autopar.layout.dist_attr import OpDistAttr
from autopar.resharding.shards import neutral
from autopar.rules.registry import rule_for

# Ops that may be applied to each term instead of to the sum, if their rule says they are linear.
_LINEAR_OPS = frozenset(
    {"add", "add_any", "convert_element_type", "reduce_sum", "reshape", "squeeze", "transpose"}
)


def widen_accumulators(program: Program) -> Program:
    """Accumulates each gradient as soon as it is computed, in float32 if it is narrower."""
    return rewrite(_hoist_merges(program), _widen)


def _is_sum(op: Op) -> bool:
    return op.name == primitives.LOOP_REDUCE and op.params["kind"] == "sum"


def merge_accumulators(program: Program) -> Program:
    """Moves linear ops on accumulators into the loop: `sum(a) + sum(b)` becomes `sum(a + b)`.

    A weight that is used many times would otherwise keep an accumulator for each use. Only
    accumulators of the same loop and segment are merged, so no term has to cross a cut.
    """
    counts = use_counts(program)
    sums: dict[Value, Op] = {}  # The accumulators that have a single user.

    def rewriter(op: Op, builder: Builder) -> Sequence[Value] | None:
        if _is_sum(op) and counts[op.outputs[0]] == 1:
            sums[op.outputs[0]] = op
        if op.name not in _LINEAR_OPS or not all(value in sums for value in op.inputs):
            return None
        parts, rule = [sums[value] for value in op.inputs], rule_for(op)
        segments = {(part.site.phase, part.site.segment) for part in parts}
        if not rule or not rule.linear_in or len(segments) > 1:
            return None
        site = max(part.site for part in parts)
        term = builder.add(clone(op, [part.inputs[0] for part in parts], site=site))
        total = parts[0].replace(inputs=term, outputs=op.outputs, site=site)
        if counts[op.outputs[0]] == 1:
            sums[op.outputs[0]] = total
        return builder.add(total)

    return prune(rewrite(program, rewriter))


def transpose_gradients(program: Program) -> Program:
    """Accumulates a weight's gradient transposed, if that makes its matmul's lhs the smaller one.

    XLA:CPU transposes a matmul's lhs, for every micro-batch. So `sum(dot(large, small))` becomes
    `sum(dot(small, large)).T`, whose last transpose runs only once, after the loop.
    """
    counts = use_counts(program)
    sums = {op.inputs[0]: op for op in program.ops if _is_sum(op) and counts[op.inputs[0]] == 1}
    builder, replaced = Builder(), set[Op]()
    for op in program.ops:
        total = sums.get(op.outputs[0]) if op.name == "dot_general" else None
        if total and op.outputs[0].ndim == 2 and _should_swap(op):
            term = builder.add(swapped(op))
            transposed = builder.add(total.replace(inputs=term, outputs=(term[0].like(),)))
            builder.call(jnp.transpose, transposed, total.replace(site=total.site.after_loop()))
            builder.ops[-1] = builder.ops[-1].replace(outputs=total.outputs)
            replaced.add(total)
        elif op not in replaced:
            builder.add(op)
    return program.with_ops(builder.ops)


def _should_swap(dot: Op) -> bool:
    """Whether the operands can be swapped, and the lhs is larger and has one free dimension."""
    lhs, rhs = dot.inputs
    contracted = dot.params["dimension_numbers"][0][0]
    return can_swap(dot) and lhs.ndim == len(contracted) + 1 and lhs.size > rhs.size


def _hoist_merges(program: Program) -> Program:
    """Moves each merge op, with the linear ops that only feed it, to just after its operands.

    Otherwise the merges come in the order in which the optimizer reads the gradients, and that
    order differs between stages that are otherwise identical.
    """
    counts = use_counts(program)
    terms, hoisted = set[Value](), set[Op]()
    for op in reversed(program.ops):
        is_term = op.name in _LINEAR_OPS and op.outputs[0] in terms and counts[op.outputs[0]] == 1
        if op.name in primitives.MERGES or (is_term and op.site.in_loop):
            hoisted.add(op)
            terms.update(op.inputs)
    # A hoisted op takes the position of its last producer, and the stable sort puts it after that.
    position: dict[Op, int] = {}
    for i, op in enumerate(program.ops):
        produced = [position[program.producers[v]] for v in op.inputs if v in program.producers]
        position[op] = max(produced) if op in hoisted and produced else i
    return program.with_ops(sorted(program.ops, key=position.__getitem__))


def _widen(op: Op, builder: Builder) -> Sequence[Value] | None:
    """Rewrites a sum of 16-bit or narrower floats to run in float32, cast back after the loop."""
    dtype = op.outputs[0].dtype
    if not _is_sum(op) or not jnp.issubdtype(dtype, np.floating) or dtype.itemsize >= 4:
        return None
    term = builder.call(lambda x: x.astype(np.float32), op.inputs)
    total = builder.add(op.replace(inputs=(term,), outputs=(term.like(),)))
    after = op.site.after_loop()
    return [builder.call(lambda x: x.astype(dtype), total, op.replace(site=after))]


def accumulate_in_place(program: Program) -> Program:
    """Turns each merge op into an in-place update of a buffer that is filled before its loop.

    `loop_reduce(term)` becomes `accumulate(term, total)`, and `loop_stack(part)` becomes
    `collect(part, stack, index)`. The buffer starts as zeros, or as the identity of a max or min.
    """

    def rewriter(op: Op, builder: Builder) -> Sequence[Value] | None:
        if op.name not in (primitives.LOOP_REDUCE, primitives.LOOP_STACK):
            return None
        (total,) = op.outputs
        (attr,) = op.dist.results
        mesh = op.dist.mesh
        kind = op.params.get("kind")
        start = {"value": neutral(kind, total.dtype) if kind in ("max", "min") else 0}
        fill = Op(primitives.FULL, (), (total.like(),), start, site=op.site.before_loop())
        # `sources` has the ops that produce the extra operands, keyed by the layout of each.
        name, sources = primitives.ACCUMULATE, {attr: fill}
        if op.name == primitives.LOOP_STACK:
            index = Op(primitives.MICRO_BATCH, (), (primitives.counter(),), site=op.site)
            name, sources = primitives.COLLECT, {attr: fill, attr_of(mesh, 0): index}
        inputs = op.inputs
        for layout, source in sources.items():
            dist = OpDistAttr(mesh, (), (layout,))
            inputs += builder.add(source.replace(origin=op.origin, dist_attr=dist))
        dist = OpDistAttr(mesh, (*op.dist.operands, *sources), op.dist.results)
        return builder.add(op.replace(name=name, inputs=inputs, dist_attr=dist))

    return rewrite(program, rewriter)
