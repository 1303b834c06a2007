"""Real processes, killed at random moments and started again."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

import autopar as ap
from tests.oracle import ROOT, assert_same

SCRIPT = ROOT / "tests/runtime/scripts/long_run.py"
STEPS = 40


@contextlib.contextmanager
def running(folder, processes, axes, steps=STEPS):
    launcher = ["-m", "autopar.launch", "--nproc", "2", "--devices", "2"] * (processes - 1)
    command = [sys.executable, *launcher, SCRIPT, folder, str(steps), json.dumps(axes)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **options) as process:
        (watchdog := threading.Timer(180, process.kill)).start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def pids_after(process, steps):
    """The processes that have reported, once one has done so many steps."""
    reports, lines = [], []
    for line in process.stdout:
        lines.append(line)
        if (words := line.split()[-3:])[:1] == ["step"] and words[1].isdigit():
            reports.append(int(words[2]))
            if reports.count(reports[-1]) == steps:
                return sorted({*reports})
    raise AssertionError("".join(lines))


def finish(folder, processes, axes):
    with running(folder, processes, axes) as process:
        out = process.stdout.read()
        assert process.wait() == 0, out
    assert out.count(f"step {STEPS}/{STEPS}") == 1, out
    results = {line.split("result")[1] for line in out.splitlines() if "result" in line}
    assert len(results) == 1
    return ap.restore(folder / f"step_{STEPS:08d}"), [float(x) for x in results.pop().split()]


def kill(folder, processes, axes, rng, during_save):
    """Whether a save was cut short."""
    with running(folder, processes, axes) as process:
        victim = rng.choice(pids_after(process, rng.randint(3, 5)))
        deadline = time.monotonic() + 5
        while during_save and not any(folder.glob(".*.saving")) and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02 if during_save else 0.1))
        os.kill(victim, signal.SIGKILL)
        process.communicate()
        assert process.returncode in (-9, 137)
    return any(folder.glob(".*.saving"))


@pytest.mark.parametrize(
    ("processes", "kills"),
    [(1, 2), *(pytest.param(processes, 6, marks=pytest.mark.slow) for processes in (1, 2))],
)
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, processes, kills):
    axes, rng = {"pp": 2, "fsdp": 2}, random.Random(kills)
    expected, results = finish(tmp_path / "unbroken", processes, axes)
    for i in range(kills):
        kill(tmp_path / "killed", processes, axes, rng, during_save=i % 2)
    subprocess.run(["cp", "-r", tmp_path / "killed", tmp_path / "moved"], check=True)

    found, own = finish(tmp_path / "killed", processes, axes)
    assert_same(found, expected, 0)
    assert own == results and len([*(tmp_path / "killed").glob("*step_*")]) == 2
    found, own = finish(tmp_path / "moved", 3 - processes, {"dp": 2, "tp": 2})
    assert_same(found, expected)
    assert own == pytest.approx(results, rel=1e-4)


@pytest.mark.parametrize(
    ("victims", "number"),
    [("worker", "SIGTERM"), ("launcher", "SIGTERM"), ("all", "SIGTERM"), ("all", "SIGINT")],
)
@pytest.mark.wide(4)
def test_a_signal_makes_all_processes_save_and_stop(tmp_path, victims, number):
    with running(tmp_path, 2, {"fsdp": 4}, steps=10**6) as process:
        pids = pids_after(process, 3)
        targets = {"worker": pids[-1:], "launcher": [process.pid], "all": [*pids, process.pid]}
        for pid in targets[victims]:
            os.kill(pid, signal.Signals[number])
        out = process.stdout.read()
        assert process.wait() == (143 if victims == "worker" else 130), out
    step = int(out.split("Stopped after step ")[1].split(",")[0])
    assert ap.restore(tmp_path / f"step_{step:08d}")["step"] == step
