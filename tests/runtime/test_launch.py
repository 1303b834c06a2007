"""Real processes, on loopback."""

import itertools
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

from tests.oracle import ROOT

TRAIN = Path(__file__).with_name("scripts") / "train.py"
PRELUDE = """
import os, jax, autopar as ap
from tests.oracle import mlp, parallel, sgd_step
"""


def launch(script, *arguments, options=()):
    command = [sys.executable, "-m", "autopar.launch", "--nproc", "2", *options, script, *arguments]
    return subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(launcher, timeout=240):
    try:
        return *launcher.communicate(timeout=timeout), launcher.returncode
    finally:
        launcher.kill()


def script(tmp_path, source):
    (path := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(source))
    return path


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        (["jobs"], ["0 1 compiled stage0 transf", "0 1 compiled stage1 transf"]),
        (["single_program", "replicas-apart"], ["0 2 compiled single", "1 2 compiled single"]),
        pytest.param(["single_program"], ["0 1 compiled single"] * 2, marks=pytest.mark.slow),
        pytest.param(["jobs", "replicas-apart"], ["0 2", "1 2"], marks=pytest.mark.slow),
    ],
    ids=lambda value: " ".join(value)[:30],
)
@pytest.mark.wide(2)
def test_two_processes_train_with_one_devices_losses(arguments, lines):
    out, errors, status = finish(launch(TRAIN, *arguments))
    assert status == 0, errors
    for i, line in enumerate(lines):
        assert f"[{i}] share {line}" in out and f"[{i}] done" in out


def test_tp_stays_within_a_process_and_different_plans_are_an_error(tmp_path):
    source = """
        print(repr(ap.make_mesh(tp=2, pp=2)))
        parallel(sgd_step, 2, pp=2, dp=2)(*mlp(batch=16 + 16 * jax.process_index()))
    """
    out, errors, status = finish(launch(script(tmp_path, source), options=["--devices", "2"]), 120)
    assert "[1] ProcessMesh([[0, 2], [1, 3]], ['tp', 'pp'])" in out and status == 1
    assert re.search(r"different plans: the list of arguments of process 1.*batch.x: f32", errors)


def test_many_steps_with_both_stages_in_each_process_do_not_hang(tmp_path):
    source = """
        mesh, (params, batch) = ap.ProcessMesh([[0, 1], [2, 3]], ["dp", "pp"]), mlp()
        step = ap.parallelize(sgd_step, mesh, strategy={"pipeline": {"accumulate_steps": 4}})
        for _ in range(30):
            params, loss = step(params, batch)
        print(float(loss) < 1)
    """
    out, _, status = finish(launch(script(tmp_path, source), options=["--devices", "2"]), 120)
    assert status == 0 and "[1] True" in out


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return status.stdout.strip()[:1] not in ("", "Z")


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("worker", signal.SIGKILL, 137, "Process 1 was killed by SIGKILL, so the others were"),
        ("launcher", signal.SIGINT, 130, "Interrupted, so all the processes were stopped"),
        ("launcher", signal.SIGKILL, -9, ""),
    ],
)
@pytest.mark.wide(3)
def test_a_run_ends_with_any_of_its_processes(tmp_path, victim, number, status, message):
    source = """
        (params, batch), step = mlp(), parallel(sgd_step, 2, pp=2)
        params, loss = step(params, batch)
        print("pid", os.getpid(), float(loss))
        while True:
            params, loss = step(params, batch)
    """
    launcher = launch(script(tmp_path, source))
    watchdog = threading.Timer(120, launcher.kill)
    watchdog.start()
    lines = sorted(itertools.islice((line for line in launcher.stdout if " pid " in line), 2))
    watchdog.cancel()
    pids = [int(line.split()[2]) for line in lines]
    os.kill(pids[1] if victim == "worker" else launcher.pid, number)
    _, errors, found = finish(launcher, 60)
    assert found == status and message in errors
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_missing_script():
    _, errors, status = finish(launch("nowhere.py"))
    assert status == 2 and "there is no script at nowhere.py" in errors


def test_gathering_takes_one_replica_where_they_differ_by_rounding(tmp_path):
    source = """
        import numpy as np
        pair = jax.NamedSharding(ap.make_mesh(tp=2).to_jax(), jax.P())
        own = np.nextafter(np.float32([2]), 2 - jax.process_index())
        shards = [jax.device_put(own, device) for device in pair.addressable_devices]
        print(ap.gather(jax.make_array_from_single_device_arrays((1,), pair, shards, dtype="f4")))
    """
    out, errors, _ = finish(launch(script(tmp_path, source), options=["--nproc", "3"]), 120)
    assert all(f"[{i}] [2.]" in out for i in range(3)), out + errors


@pytest.mark.parametrize("cases", [["ZBH1"], pytest.param([], marks=pytest.mark.slow)], ids=str)
@pytest.mark.slow
def test_four_processes_match_one_device(cases):
    """`make bench-gpu` runs the same script over NCCL."""
    launcher = launch(TRAIN.with_name("meshes.py"), *cases, options=["--nproc", "4"])
    out, errors, status = finish(launcher, 900)
    assert status == 0 and "[0] ZBH1 on cpu: the worst leaf is" in out, errors


def test_large_gradients_are_scattered_rightly(tmp_path):
    source = """
        from tests.oracle import assert_same
        args, step = mlp(2, 2048), parallel(sgd_step, fsdp=2)
        expected = jax.jit(sgd_step)(*args)
        for _ in range(8):
            assert_same(ap.gather(step(*args)), expected, 1e-6)
        (compiled,) = step.compile(*args).values()
        assert "reduce-scatter" not in compiled.as_text()
    """
    _, errors, status = finish(launch(script(tmp_path, source)), 120)
    assert status == 0, errors
