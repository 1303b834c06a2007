"""Runs a `Program` by binding its primitives, like `eval_jaxpr`. Under a trace, a jaxpr results."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from autopar.ir import primitives
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value, is_key

REPLICATED_COND = "replicated_cond"
"""The named scope that marks the IR's `cond`s, in which all devices take the same branch."""

Apply = Callable[[Op, Sequence[Any]], Sequence[Any]]
Signals = Mapping[Op, Sequence[Value]]
"""For each `FENCE`, the values that it waits for."""


def evaluate(program: Program, args: Sequence[Any], apply: Apply | None = None) -> list[Any]:
    """Runs `program` on `args` and returns its outputs. `apply` runs one op; `bind` by default."""
    env = dict(zip(program.inputs, args, strict=True))
    run_ops(program.ops, env, apply or bind, fence_signals(program))
    return read_values(program.outputs, env)


def read_values(values: Sequence[Value], env: Mapping[Value, Any]) -> list[Any]:
    """The array for each value: from `env`, or a constant's own data."""
    return [v.data if isinstance(v, Constant) and v not in env else env[v] for v in values]


def checkpoint_groups(ops: Iterable[Op]) -> Iterator[list[Op]]:
    """Groups consecutive ops that recompute one `jax.checkpoint`. Any other op is on its own."""
    groups = itertools.groupby(ops, lambda op: op.origin.checkpoint or op)  # No two ops are equal.
    return (list(group) for _, group in groups)


def run_ops(ops: Iterable[Op], env: dict[Value, Any], apply: Apply, signals: Signals) -> None:
    """Runs `ops` on the arrays in `env`, and adds their results to it."""
    for group in checkpoint_groups(ops):
        originals = {}
        # The ops that recompute a `jax.checkpoint` read their inputs through a barrier. Otherwise
        # XLA's CSE would merge them with the forward pass.
        if group[0].origin.checkpoint:
            originals = {v: env[v] for op in group for v in op.inputs if v in env}
        if originals:
            guarded = lax.optimization_barrier(list(originals.values()))
            env.update(zip(originals, guarded, strict=True))
        for op in group:
            operands = read_values(op.inputs, env)
            if op in signals:
                (x,) = operands
                for value in signals[op]:  # It waits for the op itself, and not for the barrier.
                    x = _wait_for(x, originals.get(value, env[value]))
                env[op.outputs[0]] = x
            else:
                env.update(zip(op.outputs, apply(op, operands), strict=True))
        env.update(originals)


def fence_signals(program: Program) -> Signals:
    """Maps each fence to the results that it waits for: a matmul's, and earlier reduce-scatters'.

    Nothing else reads a reduce-scatter's result until the end of the program. Without the wait, XLA
    would delay it and hold the unsharded gradient until then.
    """
    if not any(op.name == primitives.FENCE for op in program.ops):
        return {}
    signals: dict[Op, list[Value]] = {}
    # Each value is listed with the number of matmuls before it.
    matmuls: list[tuple[int, Value]] = []
    scatters: collections.deque[tuple[int, Value]] = collections.deque()
    for op in program.ops:
        is_scatter = op.name == primitives.RESHARD and op.params["func"].kind == "reduce_scatter"
        if op.name == primitives.FENCE:
            signals[op] = []
            if awaited := signal_for(op, matmuls):
                position, matmul = awaited
                while scatters and scatters[0][0] <= position:
                    signals[op].append(scatters.popleft()[1])
                signals[op].append(matmul)
        elif is_scatter or primitives.has_matmul(op):
            floats = [v for v in op.outputs if v.size and jnp.issubdtype(v.dtype, np.floating)]
            if floats:
                (scatters if is_scatter else matmuls).append((len(matmuls), floats[0]))
    return signals


def signal_for(fence: Op, matmuls: Sequence[Any]) -> Any:
    """The matmul that `fence` waits for: the one `lag` places before the latest.

    If there are too few matmuls, a backward fence waits for the first, and other fences for none.
    """
    position = len(matmuls) - 1 - fence.params["lag"]
    has_no_signal = not matmuls or (position < 0 and fence.role is not Role.BACKWARD)
    return None if has_no_signal else matmuls[max(position, 0)]


def _wait_for(x: Any, signal: jax.Array) -> Any:
    """Makes `x` depend on `signal`, through a select whose predicate is always true.

    An optimization barrier would be simpler, but XLA:CPU 0.10 drops it, and on GPUs it costs more
    memory and overlap than the select does: see docs/performance.md.
    """
    return jnp.where(true_after(signal), x, jnp.zeros_like(x))


def true_after(signal: jax.Array) -> jax.Array:
    """A scalar that is always true, but that XLA cannot compute before the float array `signal`."""
    entry = lax.slice(signal, [0] * signal.ndim, [1] * signal.ndim).reshape(())
    return (entry <= np.inf) | jnp.isnan(entry)


def bind(op: Op, args: Sequence[Any], apply: Apply | None = None) -> Sequence[Any]:
    """Runs one op as JAX code. `apply` runs the ops inside its regions."""
    if op.name in (primitives.ANNOTATE, primitives.IDENTITY, primitives.OFFLOAD):
        return args
    if op.regions:
        return _CONTROL_FLOW[op.name](op, args, lambda r, *xs: evaluate(r, xs, apply))
    if any(is_key(value.dtype) for value in op.inputs):
        with jax.threefry_partitionable(op.origin.threefry_partitionable):
            return bind_primitive(op, args)
    return bind_primitive(op, args)


def bind_verbatim(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """Runs an op of `Traced.verbatim` under the JAX settings with which it was traced."""
    if op.name in ("sharding_constraint", primitives.OFFLOAD):
        return args
    with op.origin.context.manager:
        return bind_primitive(op, args)


def bind_primitive(op: Op | JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    assert op.primitive is not None, f"{op} has no primitive"
    result = op.primitive.bind(*args, **op.primitive.get_bind_params(dict(op.params)))
    return result if op.primitive.multiple_results else [result]


def _loop_operands(op: Op, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a loop's operands into constants, initial carries and a scan's `xs`."""
    start, end = op.carries.start, op.carries.stop
    return list(args[:start]), list(args[start:end]), list(args[end:])


def _scan(op: Op, args: Sequence[Any], run: Callable[..., list[Any]]) -> list[Any]:
    consts, init, stacked = _loop_operands(op, args)

    def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(op.regions[0], *consts, *carry, *xs)
        return results[: len(init)], results[len(init) :]

    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    final, ys = lax.scan(body, init, stacked, **options)
    return [*final, *ys]


def _while(op: Op, args: Sequence[Any], run: Callable[..., list[Any]]) -> list[Any]:
    consts, init, _ = _loop_operands(op, args)
    body, test = op.regions
    return lax.while_loop(
        lambda carry: run(test, *consts, *carry)[0], lambda carry: run(body, *consts, *carry), init
    )


def _cond(op: Op, args: Sequence[Any], run: Callable[..., list[Any]]) -> list[Any]:
    # Bind the primitive directly: `lax.switch` would drop the params with which
    # `lax.platform_dependent` prunes branches.
    assert op.primitive is not None
    *operands, index = args
    branches = tuple(
        jax.make_jaxpr(lambda *xs, region=region: run(region, *xs, 0))(*operands)
        for region in op.regions
    )
    with jax.named_scope(REPLICATED_COND):
        return op.primitive.bind(index, *operands, branches=branches, **op.params)


_CONTROL_FLOW = {"cond": _cond, "scan": _scan, "while": _while}
