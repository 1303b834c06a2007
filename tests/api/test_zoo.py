"""Models that are each hard in their own way, against one device."""

import functools

import jax
import numpy as np
import pytest

import autopar as ap
from tests import zoo
from tests.oracle import assert_same, gradient_step, parallel, relative_error

COUPLED = ["clip", "moe_ragged", "moe_top2", "resnet_batchnorm"]
UNCOUPLED = [name for name in zoo.CASES if name not in COUPLED]


@functools.cache
def problem(name):
    case = zoo.CASES[name]()
    fn = gradient_step(case.loss_fn, case.has_aux)
    return fn, (case.params, case.batch), jax.jit(fn)(case.params, case.batch)


def assert_matches(name, **options):
    fn, args, expected = problem(name)
    step = parallel(fn, **options)
    found = step(*args)
    if name == "bf16_compute":
        flat = [
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(t[1])]) for t in (found, expected)
        ]
        assert relative_error(*flat) <= 2e-2
        assert_same(found[0], expected[0], rtol=2e-2)
    else:
        assert_same(found, expected)
    return step.plan(*args)


@pytest.mark.parametrize("name", UNCOUPLED)
def test_pipelined(name):
    plan = assert_matches(name, micro=2, pp=2, dp=2)
    assert plan.fallbacks == [] and "Warning" not in str(plan)
    assert {c.kind for c in plan.collectives} == {"all_reduce", "send"}


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_models_are_refused_by_line_but_exact_in_one_micro_batch(name):
    fn, args, _ = problem(name)
    with pytest.raises(ap.CouplingError, match=r"zoo.py:\d+: .*accumulate_steps=1"):
        parallel(fn, 2, pp=2).plan(*args)
    assert_matches(name, pp=2, dp=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in UNCOUPLED if name != "linen_scan_remat"])
@pytest.mark.parametrize("mode", ["1F1B", "FThenB"])
def test_four_stages(name, mode):
    assert_matches(name, micro=4, mode=mode, pp=4, dp=2)
