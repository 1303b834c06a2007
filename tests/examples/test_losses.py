import io

import pytest
from rich.console import Console

from examples.losses import compare, milestones, track


def make_console(terminal=False):
    return Console(file=io.StringIO(), force_terminal=terminal, force_interactive=terminal)


def test_milestones_run_from_the_first_step_to_the_last():
    assert milestones(200, 4) == [1, 50, 100, 150, 200]
    assert milestones(3, 10) == [1, 2, 3]
    assert milestones(1, 10) == [1]


def test_a_log_gets_plain_lines():
    console = make_console()
    assert track(console, "run", iter([3.0, 2.0]), steps=2) == [3.0, 2.0]
    output = console.file.getvalue()
    assert "run: step 2/2, loss 2.000" in output
    assert "\x1b" not in output


def test_a_terminal_gets_a_bar():
    console = make_console(terminal=True)
    assert track(console, "run", iter([3.0, 2.0]), steps=2) == [3.0, 2.0]
    assert "━" in console.file.getvalue()


def test_rounding_is_no_alarm():
    console = make_console()
    compare(console, [3.0, 2.000002], [3.0, 2.0])
    assert "agree at every step, to 1.0e-06" in console.file.getvalue()


@pytest.mark.parametrize("wrong", [2.002, float("nan")])
def test_a_difference_at_a_step_that_is_not_shown_still_fails(wrong):
    parallel = [2.0] * 100
    parallel[42] = wrong
    with pytest.raises(SystemExit, match="part ways at step 43"):
        compare(make_console(), parallel, [2.0] * 100)
