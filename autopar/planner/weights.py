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
from autopar.layout.dist_attr import spec_of
from autopar.layout.mesh import EXPERT_AXIS, TENSOR_AXIS
from autopar.layout.pin import Layout, Pin
from autopar.layout.placements import Split
from autopar.options.hardware import Hardware
from autopar.planner.analysis import Survey
from autopar.planner.solver import Problem, solve
from autopar.planner.tp_problem import LayoutProblem

Pins = Mapping[int, Pin]
"""Layouts by the position of an input."""


def free_weights(survey: Survey) -> list[int]:
    """The matrices that the model reads, and whose layout the user has left open."""
    program = survey.program
    read = {v for op in ancestors(program.ops, lambda op: op.site.in_loop) for v in op.inputs}
    return [
        i
        for i, (value, leaf) in enumerate(zip(program.inputs, survey.boundary.leaves, strict=True))
        if value in read
        and value.ndim > 1
        and value.size
        and jnp.issubdtype(value.dtype, np.number)
        if not leaf.holds_examples and not leaf.is_captured and (not leaf.pin or leaf.pin.is_open)
    ]


def tensor_layouts(survey: Survey, devices: int, replicas: int, hardware: Hardware) -> list[Pins]:
    """The layouts with the least traffic; then lean ones, with all weights and sequences split."""
    built = LayoutProblem(survey, free_weights(survey), devices, replicas, hardware)
    link = link_among(hardware, devices, min(devices, hardware.devices_per_host))
    problem, inputs = built.problem(link), survey.program.inputs

    def pins(problem: Problem) -> dict[int, Pin]:
        chosen = solve(problem)
        return {
            i: _pin(inputs[i], entries[chosen[variable]], TENSOR_AXIS)
            for i, (variable, entries) in built.weights.items()
        }

    fastest, own = pins(problem), [costs.copy() for costs in problem.own]
    for variable, entries in built.weights.values():
        own[variable][0] = math.inf if len(entries) > 1 else own[variable][0]
    leanest = pins(Problem(own, problem.pairs))
    for i, leaf in enumerate(survey.boundary.leaves):
        value, is_open = inputs[i], not leaf.pin or leaf.pin.is_open
        if leaf.holds_examples and is_open and value.ndim > 1 and value.shape[1] % devices == 0:
            leanest[i] = _pin(value, Split(1), TENSOR_AXIS)
    return [fastest] if leanest == fastest else [fastest, leanest]


def expert_layouts(survey: Survey, devices: int) -> Pins:
    """Splits each weight along the dimension, if any, that a matmul pairs with its tokens'."""
    found = {}
    for i in free_weights(survey):
        value = survey.program.inputs[i]
        dims = (d for d, size in enumerate(value.shape) if size % devices == 0 and value.ndim > 2)
        if (dim := next((d for d in dims if _counts_experts(survey, value, d)), None)) is not None:
            found[i] = _pin(value, Split(dim), EXPERT_AXIS)
    return found


def _counts_experts(survey: Survey, weight: Value, dim: int) -> bool:
    pending = [(weight, Split(dim))]
    while pending:
        value, split = pending.pop()
        for node in survey.graph.neighbours[value]:
            is_read = value in node.operands and value not in node.results
            choice = node.factors.project(node.operands.index(value), split) if is_read else None
            if choice is None:
                continue
            entries = node.factors.entries(choice)
            if node.op and node.op.name in primitives.MATMULS:
                has_tokens = not survey.flowing.isdisjoint(node.operands)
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


def _pin(value: Value, entry: object, axis: str) -> Pin:
    dim = entry.dim if isinstance(entry, Split) else None
    return Pin(tuple((axis,) if d == dim else () for d in range(value.ndim)))


def joined(first: Pins, second: Pins) -> dict[int, Pin]:
    """The splits of both. Where they share a dimension, the first's axes are major."""
    both = {
        i: Pin(
            tuple(a + b for a, b in zip(first[i].dims_mapping, second[i].dims_mapping, strict=True))
        )
        for i in first.keys() & second.keys()
    }
    return {**first, **second, **both}


def as_shardings(survey: Survey, pins: Pins) -> dict[str, PartitionSpec]:
    """Patterns for these pins. Numbers become `*` where that names no leaf of another layout."""
    paths = [leaf.path for leaf in survey.boundary.leaves]
    groups = collections.defaultdict(list)
    for i in sorted(pins):
        groups[re.sub(r"(?<=[._])\d+(?=\.|$)", "*", glob.escape(paths[i]))].append(i)
    found = {}
    for pattern, members in groups.items():
        named = (i for i, path in enumerate(paths) if fnmatch.fnmatchcase(path, pattern))
        if all(pins.get(i) == pins[members[0]] for i in named):
            found[pattern] = spec_of(pins[members[0]].dims_mapping)
        else:
            found |= {glob.escape(paths[i]): spec_of(pins[i].dims_mapping) for i in members}
    return found


def after(given: Mapping[str, Layout], found: Mapping[str, Layout]) -> dict[str, Layout]:
    """Both sets of patterns. The user's come first, and so win."""
    return {
        **given,
        **{pattern: layout for pattern, layout in found.items() if pattern not in given},
    }
