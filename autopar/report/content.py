"""What is shown of a plan, whether as text or as HTML."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from autopar.hardware import Hardware
from autopar.ir.printing import type_text
from autopar.ir.program import Value
from autopar.lockstep.program import SingleProgram
from autopar.pipeline.execution import Execution
from autopar.report import figures
from autopar.report.layers import stage_layers
from autopar.report.units import ranges_text, seconds_text, size_text
from autopar.runtime.machine import hardware_for

if TYPE_CHECKING:
    from autopar.report.plan import Plan

Row = Sequence[str]


class Table(NamedTuple):
    """`source` is the attribute of `Plan` that has what the rows fold, if one has."""

    title: str
    source: str
    header: Row
    rows: Sequence[Row]


class Content(NamedTuple):
    title: str
    warnings: Sequence[str]
    summary: Sequence[str]
    tables: Sequence[Table]
    schedule: Sequence[Row]


def plan_content(plan: "Plan", has_whole_leaves: bool) -> Content:
    execution, hardware = plan._execution, hardware_for(plan.strategy)
    count, is_pipeline = execution.micro_batches, len(execution.stages) > 1
    title = f"Plan for the mesh {plan.mesh}: {count} micro-batch{'es' * (count > 1)}"
    if is_pipeline:
        mode = plan.strategy.pipeline.schedule_mode
        title += f", {mode if isinstance(mode, str) else 'own schedule'}, {plan.bubble:.0%} idle"
    tables = (
        _stages(plan, hardware),
        _layouts(execution, has_whole_leaves),
        _traffic(plan),
        _rewrites(plan),
        _runners_up(plan),
    )
    schedule = [list(map(str, jobs)) for jobs in execution.schedule.ranks if is_pipeline]
    summary = list(_summary(plan, hardware))
    return Content(title, plan.warnings, summary, [x for x in tables if x.rows], schedule)


def _summary(plan: "Plan", hardware: Hardware) -> Iterator[str]:
    estimate = plan.estimate
    time = ", ".join(f"{part} {seconds_text(x)}" for part, x in estimate.time.items() if x > 1e-9)
    parts = (f"{part} {size_text(x)}" for part, x in estimate.memory.items() if x)
    memory = ", ".join(parts).replace("arguments", "arguments and results")
    if plan.runners_up:
        yield f"Chosen: {plan.choice}"
    yield f"Predicted time on {hardware.name}: {seconds_text(estimate.seconds)} ({time})"
    yield f"Predicted peak memory: {size_text(estimate.peak_bytes)} ({memory})"
    if plan._single:
        yield _single_program(plan._single)


def _single_program(single: SingleProgram) -> str:
    ticks = sum(loop.table.shape[1] for loop in single.loops)
    branches = sum(len(found) for loop in single.loops for _, found in loop.switches)
    return (
        f"As a single program: {ticks} ticks, {branches} branches, and "
        f"{size_text(single.padding_bytes)} of padding among the arguments."
    )


def _stages(plan: "Plan", hardware: Hardware) -> Table:
    execution = plan._execution
    stages, work, layers = execution.stages, figures.stage_work(execution), stage_layers(execution)
    # In the single program, every device has room for any stage.
    peaks = (
        [plan.peak_bytes] * len(stages) if plan._single else figures.peak_bytes(execution, hardware)
    )
    inputs = [figures.bytes_by_stage(execution, value) for value in execution.program.inputs]
    rows = [
        (
            str(i),
            ranges_text(mesh.process_ids),
            f"{work[i] / sum(work) if sum(work) else 1 / len(stages):.0%}",
            size_text(sum(n[i] for n in inputs)),
            size_text(peaks[i]),
            layers[i],
        )
        for i, mesh in enumerate(stages)
    ]
    header = "stage", "devices", "work", "arguments", "peak memory", "layers"
    return Table("Stages", "", header, rows)


def _layouts(execution: Execution, has_whole_leaves: bool) -> Table:
    """Repeated layers share a row, and so does an optimizer's state with its weights.

    The largest rows come first.
    """
    attrs = execution.program.attrs
    groups = collections.defaultdict[tuple[str, str], list[Value]](list)
    for parts, leaf in zip(execution.arguments, execution.boundary.leaves, strict=True):
        if parts and (has_whole_leaves or not attrs[parts[0]].is_replicated):
            path = re.sub(r"(?<=[._])\d+(?=\.|$)", "*", leaf.path)
            groups[path, type_text(parts[0], attrs[parts[0]])].append(parts[0])
    rows = [
        (path, str(len(groups[path, layout])), layout, ", ".join(trees))
        for (path, layout), trees in sorted(
            _with_mirrors(list(groups)).items(),
            key=lambda item: -sum(value.nbytes for value in groups[item[0]]),
        )
    ]
    width = 4 if any(row[-1] for row in rows) else 3
    first = "arguments" if has_whole_leaves else "split arguments"
    header = first, "count", "type and layout", "likewise"
    return Table("Layouts", "layouts", header[:width], [row[:width] for row in rows])


def _with_mirrors(rows: Sequence[tuple[str, str]]) -> dict[tuple[str, str], list[str]]:
    """For each path and layout under `params` or the first argument, the trees that repeat it."""
    kept: dict[tuple[str, str], list[str]] = {}
    originals: dict[tuple[str, str], list[str]] = {}
    for path, layout in rows:
        keys = path.split(".")
        start = keys.index("params", 0, 2) + 1 if "params" in keys[:2] else 1
        is_state = bool(kept) and keys[:start] != next(iter(kept))[0].split(".")[:start]
        is_state |= "opt_state" in keys
        ends = ((keys[i - 1], (".".join(keys[i:]), layout)) for i in range(2, len(keys)))
        if is_state and (found := next((end for end in ends if end[1] in originals), None)):
            originals[found[1]].append(found[0])
        else:
            kept[path, layout] = originals[".".join(keys[start:]), layout] = []
    return kept


def _traffic(plan: "Plan") -> Table:
    times, sent = (collections.Counter[tuple[str, ...]]() for _ in range(2))
    for found in plan.collectives:
        key = found.kind, ",".join(found.axes), found.source
        times[key] += found.times
        sent[key] += found.times * found.bytes
    rows = [(*key[:2], str(times[key]), size_text(n), key[2]) for key, n in sent.most_common()]
    header = "collective", "axes", "per step", "sent per device", "line"
    return Table("Collectives", "collectives", header, rows)


def _rewrites(plan: "Plan") -> Table:
    """Repeated layers share a row. Those that save most come first."""
    groups = collections.defaultdict[tuple[str, str], list[int]](list)
    for rewrite in plan.rewrites:
        groups[rewrite.what, rewrite.source].append(rewrite.bytes_saved)
    rows = [
        (what, str(len(saved)), size_text(max(saved)) if any(saved) else "", source)
        for (what, source), saved in sorted(groups.items(), key=lambda item: -sum(item[1]))
    ]
    return Table("Rewrites", "rewrites", ("rewritten", "count", "each saves", "line"), rows)


def _runners_up(plan: "Plan") -> Table:
    rows = []
    for other in plan.runners_up:
        choice, estimate = other.choice, other.estimate
        is_relaid = choice.mesh == plan.mesh and choice.shardings != plan.choice.shardings
        costs = seconds_text(estimate.seconds), size_text(estimate.peak_bytes)
        rows.append((f"{choice}{', other layouts' * is_relaid}", *costs, other.reason))
    header = "runner-up", "time", "peak memory", "why it lost"
    return Table("Runners-up", "runners_up", header, rows)
