"""The cost model's predictions for runs that others have measured."""

import statistics

import pytest

from benchmarks.cost_model import fit, misranked, predict
from benchmarks.measured_runs import RUNS
from benchmarks.rebuilt_runs import hardware_of

COUNTED = [run for run in RUNS if run.is_counted]


def assert_close(found):
    errors = [abs(x.seconds / x.run.seconds - 1) for x in found]
    assert max(errors) <= 0.25 and statistics.median(errors) <= 0.1
    assert all(abs(x.gib / x.run.gib - 1) <= 0.15 for x in found if x.run.gib)
    wrong, pairs = misranked(found, [x.seconds for x in found])
    assert pairs and not wrong


def test_the_runs_that_are_quick_to_plan():
    assert_close([*map(predict, [run for run in COUNTED if run.model.depth <= 12][:3])])


@pytest.mark.slow
def test_all_the_runs_and_the_constants_that_fit_them():
    assert_close(found := [*map(predict, COUNTED)])
    for x in found:
        assert fit(found, x.kind) == pytest.approx(hardware_of(x.run).efficiency, abs=0.02)
        assert abs(x.at(fit([y for y in found if y is not x], x.kind)) / x.run.seconds - 1) <= 0.25
