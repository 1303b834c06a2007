"""How jobs are started, how stages reach each other, and the doctor."""

import subprocess
import sys

import jax
import pytest

import autopar as ap
from tests.oracle import ROOT, mlp, parallel, run_script, sgd_step
from tests.runtime.test_launch import finish, launch, script


@pytest.mark.parametrize(
    ("name", "value"),
    [("SLURM_JOB_NUM_NODES", "4"), ("SLURM_STEP_NUM_TASKS", "2"), ("OMPI_COMM_WORLD_SIZE", "16")],
)
@pytest.mark.wide(2)
def test_the_launcher_refuses_a_job_of_several_nodes(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    _, errors, status = finish(launch(script(tmp_path, "")))
    assert status == 2 and f"{name} is {value}" in errors and "jax.distributed.initialize" in errors


def test_several_processes_without_jax_distributed_are_refused(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(ap.MeshError, match=r"4 processes.*jax.distributed.initialize"):
        parallel(sgd_step, dp=2)(*mlp())


def test_a_task_that_has_not_joined_the_others_is_warned(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    with pytest.warns(UserWarning, match="SLURM_STEP_NUM_TASKS is 8.*runs by itself"):
        parallel(sgd_step, dp=2)(*mlp())


def test_processes_must_share_their_compilation_cache(tmp_path):
    source = f"""
        own = jax.process_index()
        for folder in "{tmp_path}/shared", f"{tmp_path}/own{{own}}", [None, "{tmp_path}/one"][own]:
            jax.config.update("jax_compilation_cache_dir", folder or "")
            try:
                print("loss", parallel(sgd_step, dp=2)(*mlp())[1])
            except ap.MeshError as error:
                print(error)
    """
    out, errors, status = finish(launch(script(tmp_path, source)))
    assert status == 0, errors
    assert (out.count("loss"), out.count("Process 1 does not share the compilation cache")) == (
        2,
        4,
    )
    assert not [*tmp_path.glob("*/.autopar*")]


@pytest.mark.parametrize("has_put", [False, True], ids=["ppermute", "device_put"])
@pytest.mark.wide(2)
def test_every_schedule_across_processes(tmp_path, has_put):
    """Two stages share each process. A stand-in gives the CPU an accelerator's `device_put`."""
    source = f"""
        from tests.oracle import assert_same
        from tests.runtime.put_stand_in import install

        if {has_put}:
            install()
        args = mlp(depth=8)
        for mode, degree in ("1F1B", 1), ("ZBH1", 1), ("VPP", 2), ("ZBVPP", 2):
            step = parallel(sgd_step, 4, mode=mode, options=dict(vpp_degree=degree), pp=4)
            assert_same(ap.gather(step(*args)), jax.jit(sgd_step)(*args))
            print("permutes", any(name.startswith("transfer") for name in step.compile(*args)))
    """
    out, errors, status = finish(launch(script(tmp_path, source), options=["--devices", "2"]))
    assert status == 0, errors
    assert out.count(f"permutes {not has_put}") == 8


def test_a_process_with_scattered_replicas_loads_the_part_that_holds_them(tmp_path):
    source = """
        import numpy as np

        mesh, batch = ap.ProcessMesh([0, 2, 1, 3], ["dp"]), np.arange(8.0)
        index, count = ap.batch_share(mesh)
        whole = ap.global_batch(np.split(batch, count)[index], mesh)
        print("share", index, count, (ap.gather(whole) == batch).all())
    """
    out, errors, _ = finish(launch(script(tmp_path, source), options=["--devices", "2"]))
    assert out.count("share 0 1 True") == 2, errors


def test_the_doctor_in_one_process():
    command = [sys.executable, "-m", "autopar.doctor", "--simulate", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count(" ok ") == 5, done.stderr
    assert "fast links, GB/s" in done.stdout and "All is well" in done.stdout


def test_the_doctor_reports_a_wrong_result():
    source = """
        import sys
        from autopar import doctor
        from autopar.compiler.spmd import lower

        lower.COMBINE["sum"] = lambda total, term: term
        sys.argv = ["doctor", "--simulate", "1"]
        print("status", doctor._main())
    """
    out = run_script(source)
    assert out.count("FAILED") == 3 and "status 1" in out


@pytest.mark.slow
def test_the_doctor_in_two_processes():
    out, errors, status = finish(launch("autopar.doctor", options=["-m"]))
    assert status == 0 and "network, GB/s" in out, errors
