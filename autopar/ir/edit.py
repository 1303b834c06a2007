"""Pure helpers with which passes build new programs."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from autopar.ir import names
from autopar.ir.origin import Origin
from autopar.ir.program import Constant, Op, Program, Site, Value
from autopar.ir.trace import trace_snippet


class Builder:
    """Gathers the ops of a new program."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def add(self, op: Op) -> tuple[Value, ...]:
        """Appends `op`, and gives its results."""
        self.ops.append(op)
        return op.outputs

    def call(
        self, fn: Callable[..., Any], inputs: Sequence[Value], origin: Origin, site: Site
    ) -> Value:
        """Appends the ops of a JAX function that has one result."""
        snippet = trace_snippet(lambda *args: [fn(*args)], inputs, origin)
        self.ops += [op.replace(site=site) for op in snippet.ops]
        return snippet.outputs[0]


def clone(op: Op, inputs: Sequence[Value], **changes: Any) -> Op:
    """A copy of `op` over `inputs` that shares no results with it, in its regions neither."""
    fresh = {"outputs": tuple(value.like() for value in op.outputs)}
    regions = tuple(map(_clone_region, op.regions))
    return op.replace(**{"inputs": tuple(inputs), "regions": regions, **fresh, **changes})


def _clone_region(region: Program) -> Program:
    env = {value: value.like() for value in region.inputs}
    ops = []
    for op in region.ops:
        ops.append(clone(op, substitute(op.inputs, env)))
        env.update(zip(op.outputs, ops[-1].outputs, strict=True))
    inputs, outputs = substitute(region.inputs, env), substitute(region.outputs, env)
    return region.replace(inputs=inputs, ops=tuple(ops), outputs=outputs)


def substitute(values: Sequence[Value], env: Mapping[Value, Value]) -> tuple[Value, ...]:
    """`values`, with those in `env` replaced."""
    return tuple([env.get(value, value) for value in values])


Rewriter = Callable[[Op, Builder], Sequence[Value] | None]


def rewrite(program: Program, rewriter: Rewriter) -> Program:
    """Offers each op to `rewriter`, which builds and returns its results, or returns `None`."""
    builder = Builder()
    env: dict[Value, Value] = {}
    for op in program.ops:
        if op.regions or any(value in env for value in op.inputs):
            regions = tuple(rewrite(region, rewriter) for region in op.regions)
            op = op.replace(inputs=substitute(op.inputs, env), regions=regions)
        results = rewriter(op, builder)
        if results is None:
            builder.add(op)
        else:
            env.update(zip(op.outputs, results, strict=True))
    return program.replace(ops=tuple(builder.ops), outputs=substitute(program.outputs, env))


def prune(program: Program) -> Program:
    """Drops the ops on which no output depends."""
    live, kept = set(program.outputs), []
    for op in reversed(program.ops):
        if not live.isdisjoint(op.outputs):
            kept.append(op.replace(regions=tuple(map(prune, op.regions))) if op.regions else op)
            live.update(op.inputs)
    return program.replace(ops=tuple(reversed(kept)))


def use_counts(program: Program) -> collections.Counter[Value]:
    """How often each value is an operand or an output, in regions too."""
    counts = collections.Counter(program.outputs)
    counts.update(value for op in program.walk() for value in op.inputs)
    counts.update(v for op in program.walk() for region in op.regions for v in region.outputs)
    return counts


def dependents(program: Program, roots: Iterable[Value]) -> set[Value]:
    """`roots`, and every value computed from one of them."""
    found = set(roots)
    for op in program.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def zero_values(program: Program) -> set[Value]:
    """The operands and results that are known to be all zeros, in regions too."""
    zeros: set[Value] = set()

    def note_constants(values: Sequence[Value]) -> None:
        for value in values:
            if isinstance(value, Constant) and value.ndim == 0 and _is_zero(value):
                zeros.add(value)

    for op in program.walk():
        note_constants(op.inputs)
        for region in op.regions:
            note_constants(region.outputs)
        if (op.name in names.VIEWS or op.name == "convert_element_type") and op.inputs[0] in zeros:
            zeros.update(op.outputs)
    return zeros


def _is_zero(constant: Constant) -> bool:
    return isinstance(constant.dtype, np.dtype) and bool(np.asarray(constant.data) == 0)
