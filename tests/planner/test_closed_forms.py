"""The planner's quick formulas, against the simulator and the reshard search."""

import itertools

import numpy as np
import pytest

import autopar as ap
from autopar.layout.attrs import attr_of
from autopar.layout.placements import SUM, Split
from autopar.planner.analysis import sent_share
from autopar.planner.estimates import in_flight
from autopar.resharding.search import find_moves
from autopar.schedules.schedule import peak_live

SIZES = [(2, 2), (2, 8), (4, 4), (4, 16)]


@pytest.mark.parametrize(("ranks", "count"), SIZES)
@pytest.mark.parametrize(
    ("mode", "degree"), [("FThenB", 1), ("1F1B", 1), ("Eager1F1B", 1), ("VPP", 2), ("VPP", 4)]
)
def test_micro_batches_in_flight(mode, degree, ranks, count):
    simulated = np.array(peak_live(ap.make_schedule(mode, ranks, count, degree))) / degree
    np.testing.assert_array_equal(in_flight(mode, ranks, degree, count), simulated)


@pytest.mark.parametrize(("ranks", "count"), SIZES)
def test_a_split_backward_holds_at_most_half_as_much_again(ranks, count):
    simulated = max(peak_live(ap.make_schedule("ZBH1", ranks, count)))
    assert simulated <= in_flight("ZBH1", ranks, 1, count).max() <= 1.5 * simulated


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_bytes_sent(devices):
    mesh, shape = ap.make_mesh(x=devices), (64, 64)
    layouts = [None, Split(0), Split(1), Split(1, 2)]
    for produced, consumed in itertools.product([SUM, *layouts], layouts):
        moves = find_moves(attr_of(mesh, 2, (produced,)), attr_of(mesh, 2, (consumed,)), shape)
        sent = sum(move.sent(shape) for move in moves)
        assert sent_share(produced, consumed, devices) * 64 * 64 == sent, (produced, consumed)
