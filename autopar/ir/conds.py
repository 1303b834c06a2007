"""Takes a `cond` apart into branches that read the enclosing program's values, and builds one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from autopar.ir.dataflow import free_values
from autopar.ir.edit import Builder, clone, prune, substitute
from autopar.ir.program import Op, Program, Value


class Branch(NamedTuple):
    """The ops and results of one branch. A result of `None` means zeros."""

    ops: Sequence[Op]
    results: Sequence[Value | None]


def branches_of(cond: Op) -> list[Branch]:
    """The branches of `cond`, rewritten to read its operands instead of the regions' inputs."""
    found = []
    for region in cond.regions:
        env = dict(zip(region.inputs, cond.inputs, strict=True))
        ops = [op.replace(inputs=substitute(op.inputs, env)) for op in region.ops]
        found.append(Branch(ops, substitute(region.outputs, env)))
    return found


def cond_like(like: Op, branches: Sequence[Branch], outputs: Sequence[Value]) -> Op:
    """Builds a `cond` on the same index as `like`. Its operands are what the branches read."""
    bodies, index = [_body(like, branch, outputs) for branch in branches], like.inputs[-1]
    read = dict.fromkeys(value for body in bodies for value in free_values(body))
    regions = tuple(body.replace(inputs=(*read, index.like())) for body in bodies)
    return clone(like.replace(regions=regions), [*read, index], outputs=tuple(outputs))


def _body(like: Op, branch: Branch, outputs: Sequence[Value]) -> Program:
    """A branch as a pruned program, with zeros for its missing results and no inputs yet."""
    builder = Builder(like)
    results = tuple(
        own or builder.call(lambda v=output: jnp.zeros(v.shape, v.dtype), [])
        for own, output in zip(branch.results, outputs, strict=True)
    )
    return prune(Program((), (*branch.ops, *builder.ops), results))
