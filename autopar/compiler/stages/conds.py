"""Takes each `cond` outside the loops apart, since one op runs on one stage.

`optax.apply_if_finite` puts the whole optimizer in a `cond`. So cheap ops run in every branch, and
their results are selected. Costly ones, such as a preconditioner's, get a `cond` for each weight.
"""

import collections
from collections.abc import Sequence

from jax import lax

from autopar.ir import primitives
from autopar.ir.conds import Branch, cond_like
from autopar.ir.edit import Builder, rewrite
from autopar.ir.program import Op, Program, Value


def open_branches(program: Program) -> Program:
    def rewriter(op: Op, builder: Builder) -> Sequence[Value] | None:
        # A `cond` with params chooses a platform.
        if op.name != "cond" or op.site.in_loop or op.params:
            return None
        branches = [_opened(op, number, builder) for number in range(len(op.regions))]
        index, results = op.inputs[-1], zip(*branches, strict=True)
        return [builder.call(lax.select_n, [index, *cases]) for cases in results]

    has_conds = any(op.name == "cond" for op in program.ops)
    return rewrite(program, rewriter, regions=False) if has_conds else program


def _opened(cond: Op, number: int, builder: Builder) -> Sequence[Value]:
    """Adds the ops of one branch, and gives its results."""
    inlined = Builder()
    results = inlined.inline(open_branches(cond.regions[number]), cond.inputs, cond.site)
    groups = _groups(inlined.ops)
    exported = set(results)
    for group in groups:
        own = {value for op in group for value in op.outputs}
        exported.update(value for op in group for value in op.inputs if value not in own)
    for group in groups:
        outputs = [value for op in group for value in op.outputs if value in exported]
        if all(map(_is_light, group)):
            builder.ops += group
        elif outputs:
            branches = [Branch((), [None] * len(outputs))] * len(cond.regions)
            branches[number] = Branch(group, outputs)
            builder.add(cond_like(cond, branches, outputs))
    return results


def _is_light(op: Op) -> bool:
    return op.name in primitives.CHEAP or op.name == primitives.OFFLOAD


def _groups(ops: Sequence[Op]) -> list[list[Op]]:
    """The ops in groups that pass each other only scalars, in an order in which they can run."""
    producers = {value: op for op in ops for value in op.outputs}
    parents = {op: op for op in ops}

    def root(op: Op) -> Op:
        while parents[op] is not op:
            parents[op] = parents[parents[op]]
            op = parents[op]
        return op

    for op in ops:
        made = [value for value in op.inputs if value in producers]
        sources = [producers[value] for value in made if value.size > 1]
        is_scalar = all(value.size <= 1 for value in (*op.inputs, *op.outputs))
        if is_scalar and len({root(producers[value]) for value in made}) == 1:
            sources = [producers[made[0]]]
        # A sharding constraint may move its value to another stage.
        for source in sources:
            if primitives.ANNOTATE not in (op.name, source.name):
                parents[root(op)] = root(source)
    # A group that needs a scalar from another, as for a global norm, goes on in a later round.
    rounds: dict[Op, int] = {}
    groups: dict[tuple[int, Op], list[Op]] = collections.defaultdict(list)
    for op in ops:
        sources = [producers[value] for value in op.inputs if value in producers]
        rounds[op] = max((rounds[x] + (root(x) is not root(op)) for x in sources), default=0)
        groups[rounds[op], root(op)].append(op)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]
