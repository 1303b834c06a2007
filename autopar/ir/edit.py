"""The tools with which passes build new programs. None of them modifies an existing program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from autopar.errors import ProgramError
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site
from autopar.ir.trace import trace_snippet


class Builder:
    """Collects the ops of a new program.

    Ops traced by `call` and `call_all` inherit the role, struct name, source line and site of their
    `like` argument, which defaults to `current`. They get no dist attr: once a program has
    layouts, add a `clone` of an op instead, which keeps it.
    """

    def __init__(self, current: Op | None = None) -> None:
        self.ops: list[Op] = []
        self.current = current

    def add(self, op: Op) -> tuple[Value, ...]:
        """Appends `op` and returns its results."""
        self.ops.append(op)
        return op.outputs

    def call_all(
        self, fn: Callable[..., Any], inputs: Sequence[Value], like: Op | None = None
    ) -> tuple[Value, ...]:
        """Traces the JAX function `fn` on `inputs`, appends its ops, and returns flat results."""
        like = like or self.current
        assert like is not None, "New ops need an op to take their origin from."
        snippet = trace_snippet(lambda *args: jax.tree.leaves(fn(*args)), inputs, like.origin)
        self.ops += [op.replace(site=like.site) for op in snippet.ops]
        return snippet.outputs

    def call(
        self, fn: Callable[..., Any], inputs: Sequence[Value], like: Op | None = None
    ) -> Value:
        """Like `call_all`, for a function with one result."""
        (result,) = self.call_all(fn, inputs, like)
        return result

    def inline(self, region: Program, inputs: Sequence[Value], site: Site) -> tuple[Value, ...]:
        """Appends a copy of a region's ops, applied to `inputs`, and returns its outputs."""
        env = dict(zip(region.inputs, inputs, strict=True))
        for op in region.ops:
            results = self.add(clone(op, substitute(op.inputs, env), site=site))
            env.update(zip(op.outputs, results, strict=True))
        return substitute(region.outputs, env)


def clone(op: Op, inputs: Sequence[Value], **changes: Any) -> Op:
    """Copies `op` to read `inputs`. Its results, and the values in its regions, are new values."""
    fresh = {"outputs": tuple(value.like() for value in op.outputs)}
    regions = tuple(map(_clone_region, op.regions))
    return op.replace(**{"inputs": tuple(inputs), "regions": regions, **fresh, **changes})


def _clone_region(region: Program) -> Program:
    builder, inputs = Builder(), tuple(value.like() for value in region.inputs)
    outputs = builder.inline(region, inputs, region.ops[0].site if region.ops else Site())
    return region.replace(inputs=inputs, ops=tuple(builder.ops), outputs=outputs)


def substitute(values: Sequence[Value], env: Mapping[Value, Value]) -> tuple[Value, ...]:
    """Replaces each of `values` by its entry in `env`, if it has one."""
    return tuple([env.get(value, value) for value in values])


Rewriter = Callable[[Op, Builder], Sequence[Value] | Value | None]


def rewrite(program: Program, rewriter: Rewriter, *, regions: bool = True) -> Program:
    """Builds a new program by calling `rewriter(op, builder)` on each op.

    To replace the op, `rewriter` adds ops to the builder and returns the new results. To keep it,
    it returns `None`. The op's operands are already those of the new program. With `regions`, the
    ops inside `scan`, `while` and `cond` are visited too.
    """
    builder = Builder()
    env: dict[Value, Value] = {}
    for op in program.ops:
        if regions and op.regions:
            op = op.replace(regions=tuple(rewrite(region, rewriter) for region in op.regions))
        if any(value in env for value in op.inputs):
            op = op.replace(inputs=substitute(op.inputs, env))
        builder.current = op
        results = rewriter(op, builder)
        if results is None:
            builder.add(op)
        else:
            results = [results] if isinstance(results, Value) else results
            require_same_types(results, op.outputs, f"What replaces {op.name}", op)
            env.update(zip(op.outputs, results, strict=True))
    return program.replace(ops=tuple(builder.ops), outputs=substitute(program.outputs, env))


def require_same_types(
    new: Sequence[Value], old: Sequence[Value], what: str, at: Op | None = None
) -> None:
    """Raises `ProgramError` unless `new` has the same shapes and dtypes as `old`."""
    found, wanted = ([(v.shape, str(v.dtype)) for v in values] for values in (new, old))
    if found != wanted:
        where = f"{at.source}: " if at else ""
        raise ProgramError(f"{where}{what} must have the types {wanted}, but has {found}.")


def prune(program: Program, keep: Callable[[Op], bool] | None = None) -> Program:
    """Dead-code elimination: drops the ops that no output needs, nor any op that `keep` accepts."""
    live, kept = set(program.outputs), []
    for op in reversed(program.ops):
        if not live.isdisjoint(op.outputs) or (keep and keep(op)):
            kept.append(op.replace(regions=tuple(map(prune, op.regions))) if op.regions else op)
            live.update(op.inputs)
    return program.replace(ops=tuple(reversed(kept)))
