"""Finds the weights that `tp` and `ep` split, and writes them as `shardings`."""

import collections
import fnmatch
import glob
import math
import re
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from autopar.cost.time import link_among
from autopar.ir import primitives
from autopar.ir.dataflow import ancestors
from autopar.ir.program import Value
from autopar.layout.constraint import Constraint, Layout
from autopar.layout.dist_attr import spec_of
from autopar.layout.mesh import EXPERT_AXIS, TENSOR_AXIS
from autopar.layout.placements import Split
from autopar.options.hardware import Hardware
from autopar.planner.analysis import Analysis
from autopar.planner.solver import Problem, solve
from autopar.planner.tp_problem import LayoutProblem

Constraints = Mapping[int, Constraint]
"""Layouts by the position of an input."""


def free_weights(analysis: Analysis) -> list[int]:
    """The matrices that the model reads, and whose layout the user has left open."""
    program = analysis.program
    read = {v for op in ancestors(program.ops, lambda op: op.site.in_loop) for v in op.inputs}
    return [
        i
        for i, (value, leaf) in enumerate(
            zip(program.inputs, analysis.boundary.leaves, strict=True)
        )
        if value in read
        and value.ndim > 1
        and value.size
        and jnp.issubdtype(value.dtype, np.number)
        if not leaf.holds_examples
        and not leaf.is_captured
        and (not leaf.constraint or leaf.constraint.is_open)
    ]


def tensor_layouts(
    analysis: Analysis, devices: int, replicas: int, hardware: Hardware
) -> list[Constraints]:
    """The layouts with the least traffic; then lean ones, with all weights and sequences split."""
    built = LayoutProblem(analysis, free_weights(analysis), devices, replicas, hardware)
    link = link_among(hardware, devices, min(devices, hardware.devices_per_host))
    problem, inputs = built.problem(link), analysis.program.inputs

    def constraints(problem: Problem) -> dict[int, Constraint]:
        chosen = solve(problem)
        return {
            i: _constraint(inputs[i], entries[chosen[variable]], TENSOR_AXIS)
            for i, (variable, entries) in built.weights.items()
        }

    fastest, own = constraints(problem), [costs.copy() for costs in problem.own]
    for variable, entries in built.weights.values():
        own[variable][0] = math.inf if len(entries) > 1 else own[variable][0]
    leanest = constraints(Problem(own, problem.pairs))
    for i, leaf in enumerate(analysis.boundary.leaves):
        value, is_open = inputs[i], not leaf.constraint or leaf.constraint.is_open
        if leaf.holds_examples and is_open and value.ndim > 1 and value.shape[1] % devices == 0:
            leanest[i] = _constraint(value, Split(1), TENSOR_AXIS)
    return [fastest] if leanest == fastest else [fastest, leanest]


def expert_layouts(analysis: Analysis, devices: int) -> Constraints:
    """Splits each weight along the dimension, if any, that a matmul pairs with its tokens'."""
    found = {}
    for i in free_weights(analysis):
        value = analysis.program.inputs[i]
        dims = (d for d, size in enumerate(value.shape) if size % devices == 0 and value.ndim > 2)
        if (
            dim := next((d for d in dims if _counts_experts(analysis, value, d)), None)
        ) is not None:
            found[i] = _constraint(value, Split(dim), EXPERT_AXIS)
    return found


def _counts_experts(analysis: Analysis, weight: Value, dim: int) -> bool:
    pending = [(weight, Split(dim))]
    while pending:
        value, split = pending.pop()
        for node in analysis.graph.neighbours[value]:
            is_read = value in node.operands and value not in node.results
            choice = node.factors.project(node.operands.index(value), split) if is_read else None
            if choice is None:
                continue
            entries = node.factors.entries(choice)
            if node.op and node.op.name in primitives.MATMULS:
                has_tokens = not analysis.kinds.batch_dependent.isdisjoint(node.operands)
                is_depthwise = node.op.name == "conv_general_dilated"
                if (
                    has_tokens
                    and not is_depthwise
                    and all(isinstance(entry, Split) for entry in entries)
                ):
                    return True
            elif len(node.uses) == 1:
                made = zip(node.results, entries[1:], strict=True)
                pending += [(v, entry) for v, entry in made if isinstance(entry, Split)]
    return False


def _constraint(value: Value, entry: object, axis: str) -> Constraint:
    dim = entry.dim if isinstance(entry, Split) else None
    return Constraint(tuple((axis,) if d == dim else () for d in range(value.ndim)))


def joined(first: Constraints, second: Constraints) -> dict[int, Constraint]:
    """The splits of both. Where they share a dimension, the first's axes are major."""
    both = {
        i: Constraint(
            tuple(a + b for a, b in zip(first[i].dims_mapping, second[i].dims_mapping, strict=True))
        )
        for i in first.keys() & second.keys()
    }
    return {**first, **second, **both}


def as_shardings(analysis: Analysis, constraints: Constraints) -> dict[str, PartitionSpec]:
    """Patterns for these pins. Numbers become `*` where that names no leaf of another layout."""
    paths = [leaf.path for leaf in analysis.boundary.leaves]
    groups = collections.defaultdict(list)
    for i in sorted(constraints):
        groups[re.sub(r"(?<=[._])\d+(?=\.|$)", "*", glob.escape(paths[i]))].append(i)
    found = {}
    for pattern, members in groups.items():
        named = (i for i, path in enumerate(paths) if fnmatch.fnmatchcase(path, pattern))
        if all(constraints.get(i) == constraints[members[0]] for i in named):
            found[pattern] = spec_of(constraints[members[0]].dims_mapping)
        else:
            found |= {glob.escape(paths[i]): spec_of(constraints[i].dims_mapping) for i in members}
    return found


def after(given: Mapping[str, Layout], found: Mapping[str, Layout]) -> dict[str, Layout]:
    """Both sets of patterns. The user's come first, and so win."""
    return {
        **given,
        **{pattern: layout for pattern, layout in found.items() if pattern not in given},
    }
