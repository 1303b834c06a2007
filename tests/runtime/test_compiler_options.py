"""The options that each executable gets."""

import dataclasses

import pytest

import autopar as ap
from autopar.runtime.compiler_options import options_for
from benchmarks.plain_llama import LLAMA_8B

SCHEDULER = "xla_gpu_enable_latency_hiding_scheduler"


def job(is_scanned):
    model = dataclasses.replace(LLAMA_8B, depth=2, is_scanned=is_scanned)
    plan = ap.parallelize(model.step, ap.make_mesh(fsdp=8)).plan(*model.types(8, 128))
    return plan._execution.jobs[0].program


def test_only_a_scan_that_gathers_weights_is_pipelined():
    assert options_for("gpu", job(False), None) == options_for("gpu", None, None)
    options = options_for("gpu", job(True), None)
    # Each release of XLA knows one of the two names.
    assert sum("pipeline" in x and "all_gather" in x for x in options) == 1


def test_only_a_scan_that_offloads_goes_without_cuda_graphs():
    model = dataclasses.replace(LLAMA_8B, depth=2, is_scanned=True)
    step = ap.parallelize(
        model.step, ap.make_mesh(dp=1), strategy={"offload": {"activations": True}}
    )
    jobs = step.plan(*model.types(1, 128))._execution.jobs
    found = [options_for("gpu", x.program, None).get("xla_gpu_enable_command_buffer") for x in jobs]
    assert found == [None, "", "", None]


def test_a_cpu_gets_only_the_users():
    assert options_for("cpu", job(True), {"a": 1}) == {"a": 1}


@pytest.mark.parametrize("flag", [f"--{SCHEDULER}=false", f"--no{SCHEDULER}"])
def test_the_users_setting_wins(monkeypatch, flag):
    assert options_for("gpu", None, None)[SCHEDULER] is True
    assert options_for("gpu", None, {SCHEDULER: False})[SCHEDULER] is False
    monkeypatch.setenv("XLA_FLAGS", flag)
    assert SCHEDULER not in options_for("gpu", None, None)


def test_options_that_this_xla_does_not_know_are_left_out():
    assert not any("xla_tpu" in name for name in options_for("tpu", None, None))
