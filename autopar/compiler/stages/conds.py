"""Splits each `cond` outside the loops, so that each stage can update its own weights.

An op runs on one stage as a whole, and `optax.apply_if_finite` puts the whole optimizer in one
`cond`. So the cheap ops of all its branches run unconditionally, and `select_n` picks the results.
Costly ops, such as a preconditioner's, stay conditional, in a small `cond` for each weight.
"""

import collections
from collections.abc import Sequence, Set

from jax import lax

from autopar.ir import primitives
from autopar.ir.conds import Branch, cond_like
from autopar.ir.edit import Builder, rewrite
from autopar.ir.program import Op, Program, Value


def split_conds(program: Program, making: Set[Value] | None = None) -> Program:
    """Replaces each `cond` outside the loops by its branches' ops and a select for each result.

    With `making`, only those with a result among these values are replaced.
    """

    def rewriter(op: Op, builder: Builder) -> Sequence[Value] | None:
        # A `cond` with params comes from `lax.platform_dependent`, and must stay whole.
        if op.name != "cond" or op.site.in_loop or op.params:
            return None
        if making is not None and making.isdisjoint(op.outputs):
            return None
        branches = [_inline_branch(op, number, builder) for number in range(len(op.regions))]
        index, results = op.inputs[-1], zip(*branches, strict=True)
        return [builder.call(lax.select_n, [index, *cases]) for cases in results]

    has_conds = any(op.name == "cond" for op in program.ops)
    return rewrite(program, rewriter, regions=False) if has_conds else program


def _inline_branch(cond: Op, number: int, builder: Builder) -> Sequence[Value]:
    """Appends the ops of branch `number` to `builder`, and returns the branch's results.

    A group of cheap ops is appended as it is. A group with a costly op gets a `cond` of its own,
    whose other branches return zeros.
    """
    inlined = Builder()
    results = inlined.inline(split_conds(cond.regions[number]), cond.inputs, cond.site)
    groups = _groups(inlined.ops)
    exported = set(results)
    for group in groups:
        own = {value for op in group for value in op.outputs}
        exported.update(value for op in group for value in op.inputs if value not in own)
    for group in groups:
        outputs = [value for op in group for value in op.outputs if value in exported]
        if all(map(_is_cheap, group)):
            builder.ops += group
        elif outputs:
            branches = [Branch((), [None] * len(outputs))] * len(cond.regions)
            branches[number] = Branch(group, outputs)
            builder.add(cond_like(cond, branches, outputs))
    return results


def _is_cheap(op: Op) -> bool:
    return op.name in primitives.CHEAP or op.name == primitives.OFFLOAD


def _groups(ops: Sequence[Op]) -> list[list[Op]]:
    """Partitions `ops` into groups, about one per weight, in an order in which they can run.

    Ops that pass each other an array are in one group (by union-find), and a scalar op joins the
    group that computes all its operands, if there is one. So only scalars, and the operands and
    results of sharding constraints, pass between unrelated groups.
    """
    producers = {value: op for op in ops for value in op.outputs}
    parents = {op: op for op in ops}

    def root(op: Op) -> Op:
        while parents[op] is not op:
            parents[op] = parents[parents[op]]
            op = parents[op]
        return op

    for op in ops:
        internal = [value for value in op.inputs if value in producers]
        sources = [producers[value] for value in internal if value.size > 1]
        is_scalar = all(value.size <= 1 for value in (*op.inputs, *op.outputs))
        if is_scalar and len({root(producers[value]) for value in internal}) == 1:
            sources = [producers[internal[0]]]
        # A sharding constraint joins no group, since it may move its value to another stage.
        for source in sources:
            if primitives.ANNOTATE not in (op.name, source.name):
                parents[root(op)] = root(source)
    # A group that needs a value from another, such as a global norm, is split there and continues
    # in a later round. Otherwise two groups could each wait for the other.
    rounds: dict[Op, int] = {}
    groups: dict[tuple[int, Op], list[Op]] = collections.defaultdict(list)
    for op in ops:
        sources = [producers[value] for value in op.inputs if value in producers]
        rounds[op] = max((rounds[x] + (root(x) is not root(op)) for x in sources), default=0)
        groups[rounds[op], root(op)].append(op)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]
