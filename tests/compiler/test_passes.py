"""The list of passes, and the programs between them."""

import pytest

import autopar as ap
from autopar.compiler import passes
from autopar.compiler.context import Pass
from autopar.extend import record_passes
from autopar.ir.verify import Form
from tests.oracle import mlp, parallel, sgd_step


def test_the_program_after_each_pass_is_recorded_in_order():
    with record_passes() as after:
        plan = parallel(sgd_step, 2, pp=2).plan(*mlp())
    listed = [x.name for x in (*passes.STAGING, *passes.LOWERING)]
    assert len({*listed}) == len(listed)
    assert list(after) == [name for name in listed if name in after]
    assert "average_micro_batches" not in after and after["host_memory"] is plan._execution.program
    transfers = {k for k, x in after.items() if any(op.name == "transfer" for op in x.ops)}
    assert "assign_stages" in transfers and "split_micro_batches" not in transfers


def test_a_pass_that_breaks_its_form_is_named_and_its_program_recorded(monkeypatch):
    early = Pass("early", Form.LAID_OUT, lambda c: c.program)
    monkeypatch.setattr("autopar.compiler.driver.STAGING", (*passes.STAGING, early))
    with record_passes() as after, pytest.raises(ap.ProgramError, match="has no dist") as caught:
        parallel(sgd_step, 2, pp=2).plan(*mlp())
    assert list(after)[-1] == "early" and "after the pass early" in caught.value.__notes__[0]


@pytest.mark.parametrize("hardware", [None, "h100"])
def test_gradients_are_transposed_only_for_a_cpu(hardware):
    strategy = {"pipeline": {"accumulate_steps": 2}, "auto": {"hardware": hardware}}
    with record_passes() as after:
        ap.parallelize(sgd_step, ap.make_mesh(dp=2), strategy=strategy).plan(*mlp())
    assert ("transpose_gradients" in after) == (hardware is None)
