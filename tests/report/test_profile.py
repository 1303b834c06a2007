"""Profiles, traces, pictures and the status line."""

import gzip
import itertools
import json
import time

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import waiting
from autopar.runtime.job_timer import Observation, infer_spans
from tests.oracle import assert_same, mlp, normal, parallel, sgd_step

ARGS = mlp()
STEP = parallel(sgd_step, 4, {"*.w": P(None, "tp")}, donate=0, pp=2, tp=2)


def test_a_profile_has_each_job_after_those_it_needs_and_donates_nothing():
    args = STEP.place(*ARGS)
    profile = STEP.profile(*args)
    assert_same(args[0], ARGS[0], 0)
    assert sorted(x.name for x in profile.measured) == sorted(x.name for x in profile.predicted)
    for spans in profile.measured, profile.predicted:
        named = {span.name: span for span in spans}
        chain = [
            named[f"{name} 3"] for name in ("stage0.forward", "stage1.backward", "stage0.backward")
        ]
        assert all(a.start < a.end <= b.start + 1e-12 for a, b in itertools.pairwise(chain))
        assert [x.kind for x in chain] == ["forward", "forward and backward", "backward"]
    assert max(x.end for x in profile.predicted) == pytest.approx(profile.plan.estimate.seconds)


@pytest.mark.parametrize(
    "seen, ends",
    [
        ((2, 5, 6), (2, 5, 6)),
        ((7, 4, 9), (2, 4, 9)),
        ((8, 7, 6), (2, 4, 6)),
        ((2, 6, 6), (2, 4, 6)),
    ],
)
def test_jobs_whose_ends_are_seen_out_of_order_share_their_time(seen, ends):
    first, _, second, _, third = infer_spans(
        [
            Observation([0], ["a", 0], 0, seen[0]),
            Observation(["a"], ["a sent"], 0, None),
            Observation(["a sent", 1], ["b", 1], 0, seen[1]),
            Observation(["b"], ["b sent"], 0, None),
            Observation(["b sent", 0], [0], 0, seen[2]),
        ]
    )
    assert [first, second, third] == list(itertools.pairwise((0, *ends)))


def test_a_trace_has_a_track_for_each_stage_with_no_overlap(tmp_path):
    (profile := STEP.profile(*ARGS)).save(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    jobs = sorted((x["tid"], x["ts"], x["ts"] + x["dur"]) for x in events if x["ph"] == "X")
    assert len(jobs) == 2 * len(profile.measured) and len({job[0] for job in jobs}) == 4
    assert all(a[2] <= b[1] for a, b in itertools.pairwise(jobs) if a[0] == b[0])


def test_jobs_carry_their_names_in_the_jax_profiler(tmp_path):
    STEP.compile(*ARGS)
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        jax.block_until_ready(STEP(*ARGS))
    text = gzip.decompress(next(tmp_path.rglob("perfetto_trace.json.gz")).read_bytes())
    assert b"stage0.forward 3" in text and b"jit_stage1_backward" in text


def test_the_single_program_names_its_branches_but_has_no_profile():
    step = parallel(sgd_step, 2, pp=2, options={"executor": "single_program"})
    assert "/backward/" in step.compile(*ARGS)["single_program"].as_text()
    with pytest.raises(ap.StrategyError, match="no separate jobs"):
        step.profile(*ARGS)


def test_the_timeline_shows_predicted_above_measured():
    figure = ap.plot_schedule(profile := STEP.profile(*ARGS))
    assert [axes.get_title("left").split(":")[0] for axes in figure.axes] == [
        "predicted",
        "measured",
    ]
    bars = [sum(len(x.get_paths()) for x in axes.collections) for axes in figure.axes]
    assert bars == [len(profile.measured)] * 2 and figure._repr_png_().startswith(b"\x89PNG")
    (axes,) = ap.plot_schedule(ap.make_schedule("1F1B", 4, 8)).axes
    assert axes.get_title("left") == "33 units, 27% idle"


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
def test_the_memory_plot_reaches_the_plans_peak(executor):
    plan = parallel(sgd_step, 4, pp=2, options={"executor": executor}).plan(*ARGS)
    tops = [
        axes.collections[-1].get_paths()[0].vertices[:, 1] for axes in ap.plot_memory(plan).axes
    ]
    assert len(tops) == 2 and max(map(np.max, tops)) * 1024 == pytest.approx(plan.peak_bytes)


def pieces(figure):
    return {text.get_position()[::-1]: text.get_text() for text in figure.axes[0].texts}


def test_the_layout_plot_puts_each_device_on_its_piece():
    x = ap.shard_tensor(normal(3, 4, 4), ap.make_mesh(a=2, b=2, c=2), P(None, "c", "a"))
    assert pieces(ap.plot_layout(x)) == {(0, 0): "0,2", (1, 0): "1,3", (0, 1): "4,6", (1, 1): "5,7"}
    plan = STEP.plan(*ARGS)
    assert pieces(ap.plot_layout(plan, "params.3.w")) == {(0, 0): "2", (0, 1): "3"}
    assert pieces(ap.plot_layout(jax.numpy.ones(()))) == {(0, 0): "0"}
    with pytest.raises(ap.ArgumentError, match=r"nearest are params\.3\.w"):
        ap.plot_layout(plan, "params.3.ww")


def test_a_long_wait_is_shown_and_a_short_one_is_not(capsys, monkeypatch):
    with waiting.waiting("planning"):
        waiting.note("layouts")
    assert not capsys.readouterr().err
    monkeypatch.setattr(waiting, "_QUIET_SECONDS", 0)
    with waiting.waiting(None), waiting.waiting("planning"):
        time.sleep(0.05)
    assert not capsys.readouterr().err
    step = parallel(sgd_step, 2, pp=2)
    step.compile(*ARGS)
    shown = capsys.readouterr().err
    assert "autopar: planning took" in shown and "autopar: compiling took" in shown
