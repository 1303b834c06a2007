"""A tensor on its mesh."""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from autopar.errors import ArgumentError
from autopar.plots.canvas import MOST_LABELS, PALETTE, new_figure, require
from autopar.report.plan import Plan
from autopar.report.units import ranges_text
from autopar.tracing.shardings import nearest_paths


def plot_layout(what: jax.Array | Plan, path: str | None = None) -> Any:
    """A matplotlib figure of a tensor's shards, beside the mesh's devices in their colours.

    Args:
        what: An array, or a `Plan`.
        path: With a plan, the dotted path of one of its arguments, as in `plan.layouts`.
    """
    shape, indices, (ids, names) = _located(what, path)
    holders = collections.defaultdict(list)
    for device, index in indices.items():
        holders[index].append(device)
    shards = dict(zip(sorted(holders), itertools.cycle(PALETTE)))
    figure = new_figure(3.2)
    left, right = figure.subplots(1, 2)
    # The dimensions that are split are drawn, so those past the second lie within the first two.
    split = [d for d in range(len(shape)) if len({index[d] for index in shards}) > 1]
    dims = sorted(
        split + [d for d in range(len(shape)) if d not in split][: max(2 - len(split), 0)]
    )
    down, across = dims[:-1] or dims, dims[1:][-1:]
    row, column = (_positions(shards, own) for own in (down, across))
    _draw_grid(left, {(row[i], column[i]): (shards[i], ranges_text(holders[i], 3)) for i in shards})
    for axis, own in (left.yaxis, down), (left.xaxis, across):
        axis.set_label_text(", ".join(f"dimension {d}: {shape[d]}" for d in own))
    name = (path or "array").replace("$", r"\$")
    figure.suptitle(f"{name} {list(shape)}", size=11)
    left.set_title("its pieces, with the devices that hold each", loc="left", size=10)
    rows = ids.reshape(-1, ids.shape[-1] if ids.ndim else 1)
    colour = {device: shards[index] for device, index in indices.items()}
    _draw_grid(right, {at: (colour.get(i, "white"), str(i)) for at, i in np.ndenumerate(rows)})
    right.set(ylabel=", ".join(names[:-1]), xlabel="".join(names[-1:]))
    right.set_title("the mesh", loc="left", size=10)
    return figure


Index = tuple[Any, ...]
"""For each dimension, something by which the shards sort."""


def _located(
    what: Any, path: Any
) -> tuple[Index, dict[int, Index], tuple[np.ndarray, Sequence[str]]]:
    """The shape, each device's shard, and the mesh's ids and axes."""
    if isinstance(what, jax.Array) and path is None:
        found = what.sharding.devices_indices_map(what.shape)
        starts = {
            jax.devices().index(d): tuple(s.start or 0 for s in at) for d, at in found.items()
        }
        own = getattr(what.sharding, "mesh", None)
        ids = np.vectorize(jax.devices().index)(own.devices) if own else np.array(sorted(starts))
        return what.shape, starts, (ids, own.axis_names if own else ())
    require("plot_layout", what, Plan, "an array, or a Plan and a path")
    if path not in (layouts := what.layouts):
        nearest = ", ".join(nearest_paths(str(path), list(layouts)))
        raise ArgumentError(f"The plan has no layout for {path!r}. The nearest are {nearest}.")
    attr, execution = layouts[path], what._execution
    leaves = zip(execution.boundary.leaves, execution.arguments, strict=True)
    shape = next(parts[0].shape for leaf, parts in leaves if leaf.path == path and parts)
    places = zip(attr.mesh.process_ids, np.ndindex(*attr.mesh.shape), strict=True)
    numbers = [[attr.mesh.dim_names.index(axis) for axis in axes] for axes in attr.dims_mapping]
    starts = {i: tuple(tuple(at[n] for n in own) for own in numbers) for i, at in places}
    return shape, starts, (np.reshape(what.mesh.process_ids, what.mesh.shape), what.mesh.dim_names)


def _positions(shards: Collection[Index], dims: Sequence[int]) -> dict[Index, int]:
    """Each shard's place in the order along these dimensions."""
    keys = {index: tuple(index[d] for d in dims) for index in shards}
    places = {key: place for place, key in enumerate(sorted({*keys.values()}))}
    return {index: places[key] for index, key in keys.items()}


def _draw_grid(axes: Any, cells: dict[Any, tuple[str, str]]) -> None:
    (rows, columns), is_small = np.array([*cells]).T, len(cells) <= MOST_LABELS
    colours = [colour for colour, _ in cells.values()]
    axes.bar(
        columns,
        1,
        1,
        rows - 0.5,
        color=colours,
        edgecolor="#444444",
        linewidth=0.8 if is_small else 0.2,
    )
    for (row, column), (_, text) in cells.items() if is_small else ():
        axes.text(
            column,
            row,
            text,
            ha="center",
            va="center",
            size=9,
            rotation=90 * (columns.max() > 3 and len(text) > 3),
        )
    axes.set(xlim=(-0.5, columns.max() + 0.5), ylim=(rows.max() + 0.5, -0.5), xticks=[], yticks=[])
