"""Pure helpers with which passes build new programs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autopar.ir.origin import Origin
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site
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

    def inline(self, region: Program, inputs: Sequence[Value], site: Site) -> tuple[Value, ...]:
        """Appends a copy of a region's ops over `inputs`, and gives its outputs."""
        env = dict(zip(region.inputs, inputs, strict=True))
        for op in region.ops:
            results = self.add(clone(op, substitute(op.inputs, env), site=site))
            env.update(zip(op.outputs, results, strict=True))
        return substitute(region.outputs, env)


def clone(op: Op, inputs: Sequence[Value], **changes: Any) -> Op:
    """A copy of `op` over `inputs` that shares no results with it, in its regions neither."""
    fresh = {"outputs": tuple(value.like() for value in op.outputs)}
    regions = tuple(map(_clone_region, op.regions))
    return op.replace(**{"inputs": tuple(inputs), "regions": regions, **fresh, **changes})


def _clone_region(region: Program) -> Program:
    builder, inputs = Builder(), tuple(value.like() for value in region.inputs)
    outputs = builder.inline(region, inputs, region.ops[0].site if region.ops else Site())
    return region.replace(inputs=inputs, ops=tuple(builder.ops), outputs=outputs)


def substitute(values: Sequence[Value], env: Mapping[Value, Value]) -> tuple[Value, ...]:
    """`values`, with those in `env` replaced."""
    return tuple([env.get(value, value) for value in values])


Rewriter = Callable[[Op, Builder], Sequence[Value] | None]


def rewrite(program: Program, rewriter: Rewriter, *, regions: bool = True) -> Program:
    """Offers each op to `rewriter`, which builds and returns its results, or returns `None`."""
    builder = Builder()
    env: dict[Value, Value] = {}
    for op in program.ops:
        if regions and op.regions:
            op = op.replace(regions=tuple(rewrite(region, rewriter) for region in op.regions))
        if any(value in env for value in op.inputs):
            op = op.replace(inputs=substitute(op.inputs, env))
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
