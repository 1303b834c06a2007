"""Makes batch norms take their statistics over all the devices of a `shard_map` axis.

The results depend on it, so unlike a fusion it raises an error at a norm that it cannot match.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax

from autopar.errors import StrategyError
from autopar.ir import compat
from autopar.ir.program import Op
from autopar.ir.replace import Replacement
from autopar.rewrites.layer_patterns import STANDARDISED, SYNCED_MEAN, batch_norm_axes
from autopar.rewrites.patterns import matches
from autopar.rewrites.read import FUSED
from autopar.rewrites.replay import fused
from autopar.rewrites.uses import Uses


def sync_batch_norms(graph: Uses, axis: str | bool, is_optional: bool) -> Iterator[Replacement]:
    """Each mean of a batch norm becomes the mean over all the devices along `axis`."""
    synced: set[Op] = set()
    for root, match in matches(graph, STANDARDISED):
        sums = {op.outputs[0] for op in match.named("reduce_sum")}
        divisions = graph.in_order(match.named("div"))
        means = [op for op in divisions if graph.scalar(op.inputs[1]) and _reads(graph, op, sums)]
        if means and batch_norm_axes(match) and (name := _bound_axis(axis, root, is_optional)):
            run = functools.partial(_synced_mean, name, match.bound["count"])
            # Each mean is replaced alone, since the variance may need the first.
            for op in means:
                new = fused(SYNCED_MEAN, run, op.inputs[:1], op.outputs, op)
                yield Replacement(f"a batch statistic, over {name}", [op], [new])
            synced.update(means)
    for op in graph.ops:
        if _centres_locally(graph, op, synced) and _bound_axis(axis, op, is_optional):
            raise StrategyError(
                f"{op.source}: this mean over the batch is subtracted from it, but not as in a "
                "batch norm that sync_batch_norm knows. Use lax.pmean, or Flax's axis_name."
            )


def _centres_locally(graph: Uses, total: Op, synced: set[Op]) -> bool:
    """Whether a sum over all but the channels is subtracted with no collective between."""
    if total.name != "reduce_sum":
        return False
    shape, axes = total.inputs[0].shape, total.params["axes"]
    if 0 not in axes or len(axes) != len(shape) - 1:
        return False
    values, seen = list(total.outputs), set(synced)
    while values:
        for op in filter(None, graph.users[values.pop()]):
            if op in seen or op.name.startswith(("psum", FUSED + SYNCED_MEAN)):
                continue
            if op.name == "sub" and op.outputs[0].shape == shape:
                return True
            seen.add(op)
            is_small = all(v.size <= 2 * total.outputs[0].size for v in op.outputs)
            if is_small or op.name == "broadcast_in_dim":
                values += op.outputs
    return False


def _reads(graph: Uses, op: Op, sums: Any) -> bool:
    value = op.inputs[0]
    while value not in sums and len(graph.producers[value].inputs) == 1:
        value = graph.producers[value].inputs[0]
    return value in sums


def _bound_axis(axis: str | bool, norm: Op, is_optional: bool) -> str | None:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if axis is True and len(manual) == 1:
        return manual[0]
    try:
        if isinstance(axis, str) and lax.axis_size(axis):
            return axis
    except NameError:
        pass
    if is_optional and not manual:
        return None
    raise StrategyError(
        f"{norm.source}: sync_batch_norm={axis!r}, but around this batch norm the axes of a "
        f"shard_map are {list(manual)}. Name the one that splits the batch. Under ap.parallelize "
        "alone, the statistics are always those of the whole batch."
    )


def _synced_mean(axis: str, count: float, total: Any) -> Any:
    return compat.varying(lax.pmean(total / count, axis), compat.varying_axes(total))
