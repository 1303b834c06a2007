"""`Profile`: when each job of one step ran."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.programs import JobProgram, Spans
from autopar.compiler.predict import predict_spans
from autopar.ir.site import JobKind
from autopar.report.plan import Plan
from autopar.report.units import seconds_text

BOTH, ONCE = "forward and backward", "once per step"


@dataclasses.dataclass(frozen=True)
class Span:
    """One job on one stage.

    Attributes:
        name: As in `jax.profiler`: the job's program, and in a loop its micro-batch.
        kind: `forward`, `backward`, `weights`, `forward and backward`, or `once per step`.
        stage: The stage. A job on the whole mesh has a span on each.
        micro_batch: `None` outside the loops.
        start: In seconds from the step's start.
        end: Likewise.
    """

    name: str
    kind: str
    stage: int
    micro_batch: int | None
    start: float
    end: float


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """The jobs of one step, from `Step.profile`. `plot_schedule` draws it.

    Attributes:
        plan: What ran.
        measured: This process's jobs, by the clock.
    """

    plan: Plan
    measured: Sequence[Span]

    @property
    def predicted(self) -> Sequence[Span]:
        """All the jobs, as the plan's estimate has them."""
        return predicted_spans(self.plan)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes both as a JSON trace, which Perfetto opens."""
        events = [*_events(1, "measured", self.measured), *_events(2, "predicted", self.predicted)]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        times = max((x.end for x in self.measured), default=0), self.plan.estimate.seconds
        measured, predicted = map(seconds_text, times)
        return f"Profile of {len(self.measured)} jobs: {measured} measured, {predicted} predicted"


def _events(process: int, title: str, spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    """Times are whole microseconds, so that rounding cannot make neighbours overlap."""
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
    tracks = {x.stage: {"pid": process, "tid": 100_000 * process + x.stage} for x in spans}
    for stage, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": f"stage {stage}"}}
    for x in spans:
        start, end = round(x.start * 1e6), round(x.end * 1e6)
        yield {
            "ph": "X",
            "name": x.name,
            "cat": x.kind,
            **tracks[x.stage],
            "ts": start,
            "dur": end - start,
        }


def scaled_spans(plan: Plan) -> Spans:
    """Stretched to the estimate, which also counts dispatch and devices that share cores."""
    spans = {key: x for key, x in predict_spans(plan._execution).items() if key[0].program.ops}
    scale = plan.estimate.seconds / (max((end for _, end in spans.values()), default=0) or 1)
    return {key: (scale * start, scale * end) for key, (start, end) in spans.items()}


def predicted_spans(plan: Plan) -> list[Span]:
    return as_spans(plan._execution, scaled_spans(plan))


def as_spans(execution: Execution, spans: Spans) -> list[Span]:
    return [
        Span(
            job.label(i),
            _kind(job),
            stage,
            i if job.site.in_loop else None,
            float(start),
            float(end),
        )
        for (job, i), (start, end) in sorted(spans.items(), key=lambda item: item[1])
        for stage in stages_of(execution, job)
    ]


def stages_of(execution: Execution, job: JobProgram) -> Sequence[int]:
    count = len(execution.stages)
    return [job.site.stage] if job.site.stage < count else range(count)


def _kind(job: JobProgram) -> str:
    if not job.site.in_loop:
        return ONCE
    return BOTH if job.site.kind is JobKind.FUSED else job.site.kind.name.lower()
