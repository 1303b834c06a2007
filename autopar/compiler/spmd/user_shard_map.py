"""Emulates a user's own `shard_map` on unsharded values, with a `vmap` for each manual axis.

Collectives in the body, such as `psum`, then act on the `vmap` axis of the same name.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autopar.ir.evaluate import bind, evaluate
from autopar.ir.program import Op


def emulate_shard_map(op: Op, args: Sequence[Any]) -> list[Any]:
    """Computes the results of a `shard_map` op, whose param `body` is a `Program`."""
    sizes: dict[str, int] = op.params["axes"]
    body = lambda *shards: evaluate(op.params["body"], shards, _bind_under_vmap)  # noqa: E731
    for axis in reversed(sizes):
        body = jax.vmap(body, axis_name=axis, axis_size=sizes[axis])
    shards = [_to_shards(x, s, sizes) for x, s in zip(args, op.params["in_specs"], strict=True)]
    results = zip(body(*shards), op.params["out_specs"], strict=True)
    return [_to_whole(x, spec, sizes) for x, spec in results]


def _bind_under_vmap(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """Binds an op of the body, replacing the two primitives that only work under `shard_map`.

    `pvary` and `psum_invariant` track which values are replicated, which `vmap` knows nothing of.
    """
    if op.name == "pvary":
        return args
    if op.name == "psum_invariant":
        return lax.psum(list(args), op.params["axes"])
    return bind(op, args, _bind_under_vmap)


def _factors(spec: Any, ndim: int, sizes: dict[str, int]) -> list[list[str | int]]:
    """For each dimension, the manual axes that shard it, then its index for the local part.

    For example, `P(("x", "y"), None)` gives `[["x", "y", 0], [1]]`.
    """
    dims = [(axes,) if isinstance(axes, str) else axes or () for axes in (*spec, *[None] * ndim)]
    return [[*(axis for axis in dims[d] if axis in sizes), d] for d in range(ndim)]


def _to_shards(x: Any, spec: Any, sizes: dict[str, int]) -> Any:
    """Stacks the shards of `x`, with one leading dimension for each manual axis in `sizes`.

    With `sizes={"x": 2, "y": 3}` and `P("x")`, shape `[8, 5]` becomes `[2, 3, 4, 5]`. It is
    broadcast along y, which the spec does not name.
    """
    x = jnp.asarray(x)
    dims = _factors(spec, x.ndim, sizes)
    extent: dict[Any, int] = dict(sizes)
    extent |= {d: x.shape[d] // math.prod(extent[a] for a in dims[d][:-1]) for d in range(x.ndim)}
    flat = [factor for dim in dims for factor in dim]
    order = [*(axis for axis in sizes if axis not in flat), *flat]
    x = jnp.broadcast_to(x.reshape([extent[f] for f in flat]), [extent[f] for f in order])
    return x.transpose([order.index(factor) for factor in extent])


def _to_whole(x: Any, spec: Any, sizes: dict[str, int]) -> Any:
    """The inverse of `_to_shards`. Along an axis that `spec` omits, it takes the first copy."""
    dims = _factors(spec, x.ndim - len(sizes), sizes)
    extent = dict(zip([*sizes, *range(len(dims))], x.shape, strict=True))
    flat = [factor for dim in dims for factor in dim]
    replicated = [axis for axis in sizes if axis not in flat]
    x = x.transpose([list(extent).index(factor) for factor in (*replicated, *flat)])
    return x[(0,) * len(replicated)].reshape([math.prod(extent[f] for f in dim) for dim in dims])
