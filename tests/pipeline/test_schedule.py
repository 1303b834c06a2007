import itertools

import pytest

import autopar as ap
from autopar.pipeline.simulator import simulate


@pytest.mark.parametrize("mode", ["FThenB", "1f1b"])
@pytest.mark.parametrize(("stages", "count"), [(1, 3), (2, 1), (4, 2), (4, 7), (3, 12)])
def test_length_and_live_micro_batches(mode, stages, count):
    schedule = ap.make_schedule(mode, stages, count)
    timeline = simulate(schedule)
    assert len(timeline.order) == 2 * stages * count
    assert timeline.bubble == pytest.approx((stages - 1) / (count + stages - 1))
    for rank, jobs in enumerate(schedule.ranks):
        live = max(itertools.accumulate(1 if job.kind == "F" else -1 for job in jobs))
        assert live == (count if mode == "FThenB" else min(count, stages - rank))


def test_a_deadlock_names_the_jobs():
    first, second = ap.make_schedule("1F1B", 2, 1).ranks
    with pytest.raises(ap.StrategyError, match=r"0D0 waits for 0F0.*1F0 waits for 0F0"):
        simulate(ap.Schedule((first[::-1], second)))
