"""Jobs in time."""

from typing import Any

from autopar.plots.canvas import (
    MOST_LABELS,
    PALETTE,
    add_legend,
    new_figure,
    require,
    time_unit,
)
from autopar.report.plan import Plan
from autopar.report.profile import (
    BOTH,
    ONCE,
    Profile,
    Span,
    predicted_spans,
)
from autopar.schedules.schedule import (
    BACKWARD,
    FORWARD,
    INPUT_GRAD,
    WEIGHT_GRAD,
    Schedule,
    simulate,
)

_COLOURS = dict(zip(("forward", "backward", "weights", BOTH, ONCE), PALETTE, strict=False))
_KINDS = {FORWARD: "forward", BACKWARD: "backward", INPUT_GRAD: "backward", WEIGHT_GRAD: "weights"}


def plot_schedule(what: Schedule | Plan | Profile) -> Any:
    """A matplotlib figure of each stage's jobs in time, with their micro-batches.

    A `Profile` shows the predicted jobs above the measured ones, and a `Plan` the predicted. In a
    `Schedule`, forward and each half of backward take one unit.
    """
    if isinstance(what, Schedule):
        times = simulate(what).spans
        spans = [
            Span(str(job), _KINDS[job.kind], rank, job.micro_batch, *times[job])
            for rank, jobs in enumerate(what.ranks)
            for job in jobs
        ]
        return _timelines({"": spans}, len(what.ranks), 1, "units")
    require("plot_schedule", what, Plan | Profile, "a Schedule, a Plan or a Profile")
    plan = what if isinstance(what, Plan) else what.plan
    panels = {"predicted": predicted_spans(plan)}
    panels |= {"measured": list(what.measured)} if isinstance(what, Profile) else {}
    return _timelines(panels, len(plan.schedule.ranks), *time_unit(plan.estimate.seconds))


def _timelines(panels: dict[str, list[Span]], stages: int, scale: float, unit: str) -> Any:
    figure = new_figure(0.8 + len(panels) * (0.35 + 0.3 * min(stages, 24)))
    grid, bars = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], {}
    last = max((x.end for spans in panels.values() for x in spans), default=0) or 1
    for axes, (title, spans) in zip(grid, panels.items(), strict=True):
        for kind, stage in sorted({(x.kind, x.stage) for x in spans}):
            own = [x for x in spans if (x.kind, x.stage) == (kind, stage)]
            bars[kind] = axes.broken_barh(
                [(scale * x.start, scale * (x.end - x.start)) for x in own],
                (stage - 0.42, 0.84),
                facecolor=_COLOURS[kind],
                edgecolor="#444444",
                linewidth=0.4 * (len(own) <= MOST_LABELS),
            )
        for x in spans:
            if x.micro_batch is not None and x.end - x.start > last * len(str(x.micro_batch)) / 110:
                middle = scale * (x.start + x.end) / 2
                axes.text(middle, x.stage, x.micro_batch, ha="center", va="center", size=7)
        length = max((x.end for x in spans), default=0) or 1
        idle = max(1 - sum(x.end - x.start for x in spans) / (stages * length), 0)
        heading = (
            f"{title}: " * bool(title) + f"{round(scale * length, 2):,g} {unit}, {idle:.0%} idle"
        )
        axes.set_title(heading, loc="left", size=10)
        axes.set(
            ylim=(stages - 0.5, -0.5), ylabel="stage", yticks=range(0, stages, 1 + stages // 25)
        )
    grid[-1].set(xlim=(0, scale * last), xlabel=f"time, in {unit}")
    kinds = [kind for kind in _COLOURS if kind in bars]
    add_legend(figure, [bars[kind] for kind in kinds], kinds)
    return figure
