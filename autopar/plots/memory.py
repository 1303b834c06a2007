"""Memory over a step."""

import itertools
from typing import Any

import numpy as np

from autopar.compiler.jobs.memory import held_parts, temporaries_on
from autopar.cost.memory import MEMORY_PARTS
from autopar.options.strategy import hardware_for
from autopar.plots.canvas import PALETTE, add_legend, new_figure, require, time_unit
from autopar.report.plan import Plan
from autopar.report.profile import (
    scaled_spans,
    stages_of,
)
from autopar.report.units import size_text


def plot_memory(plan: Plan) -> Any:
    """A matplotlib figure of the predicted memory on a device of each stage, over one step."""
    require("plot_memory", plan, Plan, "a Plan, from step.plan(*args)")
    curves = _memory_curves(plan)
    columns = min(len(curves), 4)
    rows = -(-len(curves) // columns)
    figure = new_figure(0.6 + 2.0 * rows)
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    power = min(int(np.log2(max(1, *(held.sum(1).max() for _, held in curves)))) // 10, 3)
    scale, unit = time_unit(plan.estimate.seconds)
    for stage, (axes, (times, held)) in enumerate(zip(grid.flat, curves, strict=False)):
        areas = axes.stackplot(scale * times, held.T / 1024**power, colors=PALETTE, step="post")
        axes.set_title(f"stage {stage}: up to {size_text(held.sum(1).max())}", loc="left", size=10)
        axes.set(xlabel=f"time, in {unit}", ylabel=("B", "KiB", "MiB", "GiB")[power], xmargin=0)
        axes.label_outer()
    for axes in grid.flat[len(curves) :]:
        axes.remove()
    add_legend(figure, areas, MEMORY_PARTS)
    return figure


def _memory_curves(plan: Plan) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each stage, some times, and the parts that it holds from each on."""
    execution, end = plan._execution, plan.estimate.seconds
    if plan._lowered.single:  # Its slots and rings are there throughout.
        held = np.array([list(plan.estimate.memory.values())] * 2)
        return [(np.array([0, end]), held)] * len(execution.stages)
    temporaries, spans = temporaries_on(hardware_for(plan.strategy)), scaled_spans(plan)
    first, *later = held_parts(execution, temporaries)
    points = [[(0.0, first[:, stage])] for stage in range(len(execution.stages))]
    for step, (held, after) in zip(execution.instructions, itertools.pairwise(later), strict=True):
        for stage in () if step.is_transfer else stages_of(execution, step.job):
            start, stop = spans[step.job, step.micro_batch]
            left = np.minimum(held, after)[:, stage] * [1, 1, 1, 0]  # Without its temporaries.
            points[stage] += [(start, held[:, stage]), (stop, left)]
    ended = ([*own, (end, own[-1][1])] for own in points)
    return [
        (np.maximum.accumulate([t for t, _ in own]), np.array([x for _, x in own])) for own in ended
    ]
