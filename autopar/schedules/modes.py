"""The named schedules."""

import collections
from collections.abc import Sequence

from autopar.errors import StrategyError, canonical_mode, require_count
from autopar.limits import MOST_JOBS, MOST_SEGMENTS, MOST_STAGES, require_at_most
from autopar.schedules.greedy import JobCosts, greedy_orders
from autopar.schedules.schedule import (
    BACKWARD,
    FORWARD,
    INPUT_GRAD,
    WEIGHT_GRAD,
    Job,
    Schedule,
    peak_live,
    simulate,
    unit_duration,
)

AUTO = "Auto"
MODES = ("FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBVPP", AUTO)


def make_schedule(mode: str, stages: int, micro_batches: int, vpp_degree: int = 1) -> Schedule:
    """The schedule of a mode, for `vpp_degree` segments on each stage. `Auto` takes equal costs.

    >>> print(make_schedule("1F1B", 2, 3))
    0F0 0F1 0D0 0F2 0D1 0D2
    1F0 1D0 1F1 1D1 1F2 1D2
    """
    mode = canonical_mode("schedule_mode", mode, MODES)
    require_count("stages", stages, StrategyError)
    require_count("micro_batches", micro_batches, StrategyError)
    check_degree(mode, vpp_degree)
    segments = int(stages) * int(vpp_degree)
    require_at_most("The number of stages", stages, MOST_STAGES, StrategyError)
    require_at_most("Stages times vpp_degree", segments, MOST_SEGMENTS, StrategyError)
    jobs = segments * int(micro_batches)
    require_at_most("Stages times vpp_degree times micro-batches", jobs, MOST_JOBS, StrategyError)
    if mode not in ("ZBVPP", AUTO):
        ranks = (_rank_jobs(mode, r, stages, micro_batches, vpp_degree) for r in range(stages))
        return Schedule(tuple(ranks))
    # Every other chunk runs backwards, so that the last segment ends where the first begins.
    placement = [r for v in range(vpp_degree) for r in range(stages)[:: -1 if v % 2 else 1]]
    costs = JobCosts(unit_duration, [1] * len(placement), [len(placement)] * stages)
    return fastest(placement, micro_batches, costs)


def check_degree(mode: str, vpp_degree: int) -> None:
    require_count("vpp_degree", vpp_degree, StrategyError)
    require_at_most("vpp_degree", vpp_degree, MOST_SEGMENTS, StrategyError)
    if mode in ("1F1B", "Eager1F1B") and vpp_degree > 1:
        raise StrategyError(
            f"{mode} has one segment on each stage, but vpp_degree={vpp_degree}. Its interleaved "
            'form is schedule_mode="VPP".'
        )
    if mode == "ZBVPP" and vpp_degree == 1:
        raise StrategyError("ZBVPP lays the model out as a V, so it needs vpp_degree=2.")


def fastest(placement: Sequence[int], count: int, costs: JobCosts) -> Schedule:
    """The fastest candidate schedule within the memory limits. Ties go to the least memory."""
    candidates = list(greedy_orders(placement, count, costs))
    if list(placement) == list(range(len(placement))):
        candidates.append(make_schedule("ZBH1", len(placement), count))

    def score(schedule: Schedule) -> tuple[float, ...]:
        peaks = peak_live(schedule, costs.sizes.__getitem__)
        is_over = any(peak > limit for peak, limit in zip(peaks, costs.limits, strict=True))
        return is_over, simulate(schedule, costs.duration).length, max(peaks), sum(peaks)

    return min(candidates, key=score)


def _rank_jobs(mode: str, rank: int, stages: int, count: int, chunks: int) -> tuple[Job, ...]:
    """One rank's jobs: warmup forward jobs, then forward and backward in turn, then the rest."""
    # Micro-batches go through the chunks in equal groups. A short group would deadlock, so it is
    # filled up with some that are dropped at the end.
    rounds = max(1, count // stages)
    group = stages if count % rounds else count // rounds

    def jobs(kind: str, order: range) -> list[Job]:
        return [
            Job(chunk * stages + rank, kind, m)
            for start in range(0, count, group)
            for chunk in order
            for m in range(start, start + group)
        ]

    forwards = jobs(FORWARD, range(chunks))
    backwards = jobs(INPUT_GRAD if mode == "ZBH1" else BACKWARD, range(chunks)[::-1])
    # Doubling the warmup gives each transfer one job's time in which to arrive.
    per_stage = 2 if mode in ("Eager1F1B", "VPP") else 1
    warmup = (stages - 1 - rank) * per_stage + (chunks - 1) * group
    warmup = len(forwards) if mode == "FThenB" else warmup
    order, postponed = forwards[:warmup], collections.deque[Job]()
    for i, job in enumerate(backwards):
        order += [*forwards[warmup + i : warmup + i + 1], job]
        if job.kind == INPUT_GRAD:
            postponed.append(job._replace(kind=WEIGHT_GRAD))
        if len(postponed) > rank:
            order.append(postponed.popleft())
    return tuple(job for job in (*order, *postponed) if job.micro_batch < count)
