from pathlib import Path

import pytest

import autopar as ap
from autopar.schedules.greedy import JobCosts
from autopar.schedules.modes import fastest
from autopar.schedules.schedule import peak_live, simulate, validate
from tests.oracle import paragraphs

RECORDED = dict(paragraphs(Path(__file__).with_name("recorded.txt")))


@pytest.mark.parametrize("mode", RECORDED)
@pytest.mark.wide(2)
def test_no_slower_and_no_larger_than_paddle_and_torch(mode):
    for word in RECORDED[mode]:
        stages, count, degree, *theirs = map(int, word.split(","))
        schedule = validate(ap.make_schedule(mode.lower(), stages, count, degree))
        if theirs and (mode != "ZBVPP" or degree == 2):
            assert simulate(schedule).length - 3 * count * degree <= theirs[0], word
            assert max(peak_live(schedule)) <= theirs[1], word


@pytest.mark.parametrize(
    ("mode", "degree"),
    [("Eager1F1B", 1), ("VPP", 3), ("ZBH1", 2), ("ZBVPP", 2), ("Auto", 1), ("Auto", 3)],
)
def test_any_micro_batch_count_finishes(mode, degree):
    for stages in (1, 3, 5):
        for count in (1, 2, 4, 7, 11):
            schedule = validate(ap.make_schedule(mode, stages, count, degree))
            assert ap.Schedule.parse(str(schedule)) == schedule
            assert (len(schedule.placement), schedule.micro_batches) == (stages * degree, count)


def test_placements():
    assert ap.make_schedule("VPP", 3, 3, 2).placement == (0, 1, 2, 0, 1, 2)
    assert ap.make_schedule("ZBVPP", 3, 3, 2).placement == (0, 1, 2, 2, 1, 0)


def test_more_memory_buys_a_shorter_order():
    lengths = []
    for limit in (1, 2, 4):
        costs = JobCosts(lambda job: 10 + job.segment % 2, [1] * 4, [limit] * 4)
        schedule = validate(fastest(range(4), 12, costs))
        assert max(peak_live(schedule)) <= limit
        lengths.append(simulate(schedule, costs.duration).length)
    assert lengths == sorted(set(lengths), reverse=True)


@pytest.mark.parametrize(
    ("ranks", "match"),
    [
        (["0D0 0F0", "1F0 1D0"], "rank 0 0D0 waits for 0F0.*rank 1 1F0 waits for 0F0"),
        (["0F0 0D0 0F1 0D1", "1F1 1F0 1D0 1D1"], "0D0 waits for 1D0.*1F1 waits for 0F1"),
        (["0F0 0W0 0B0"], "0W0 waits for 0B0"),
        (["0F0 0B0"], "both 0B0 and 0W0, but has 0F0 0B0"),
        (["0F0 0D0 0D0"], "but has 0F0 0D0 0D0"),
        (["0F0 0D0", "2F0 2D0"], "needs 1F0.*has none"),
        (["0F0 0D0 0F999999"], "needs 0F1"),
        (["0F0", "0D0"], "segment 0 is on rank 0"),
        (["0F0 0I0"], "Job 1 of rank 0 is '0I0'"),
        (["0F0 0D0", ""], "at least one job"),
    ],
)
def test_a_bad_order_names_its_step(ranks, match):
    with pytest.raises(ap.StrategyError, match=match):
        ap.Schedule.parse(ranks)


def test_an_order_saved_by_any_editor():
    text = "\ufeff0f0\t0d0 \r\n1F0,\u00a01D0\r\n\r\n"
    assert ap.Schedule.parse(text) == ap.make_schedule("1F1B", 2, 1)
