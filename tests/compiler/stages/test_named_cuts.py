"""Cuts that the user names."""

import pytest

import autopar as ap
from tests import zoo
from tests.oracle import assert_exact, gradient_step, mlp, parallel, sgd_step, stages_of


def test_named_layers_go_round_the_stages():
    options = {"vpp_degree": 2, "vpp_seg_method": r"PARAMS_\d"}
    plan = assert_exact(sgd_step, *mlp(depth=10), micro=4, mode="VPP", options=options, pp=2)
    assert stages_of(plan, "params.{}.w", 10) == [(int(s),) for s in "0001110011"]


def plan_of(name, **options):
    case = zoo.CASES[name]()
    step = parallel(gradient_step(case.loss_fn), 2, options=options, pp=2)
    return step.plan(case.params, case.batch)


@pytest.mark.parametrize(
    ("name", "path", "options", "stages"),
    [
        ("nnx_gpt", "params.blocks.{}.ln_1.scale", {"cuts": ["blocks.3"]}, "0001"),
        ("nnx_gpt", "params.blocks.{}.ln_1.scale", {"vpp_seg_method": "block"}, "0011"),
        ("linen_llama", "params.layers_{}.attn_norm.scale", {"cuts": "/Llama/layers_1/"}, "0111"),
    ],
)
def test_one_activation_crosses_a_named_cut(name, path, options, stages):
    plan = plan_of(name, **options)
    assert stages_of(plan, path, 4) == [(int(s),) for s in stages]
    assert [c.bytes for c in plan.collectives if c.times == 2] == [4 * 16 * 32 * 4] * 2


@pytest.mark.parametrize(
    ("options", "length"), [({"cuts": ["layers_3"]}, 3), ({"vpp_seg_method": "Block"}, 2)]
)
def test_the_layers_of_a_scan_have_names(options, length):
    ops = plan_of("linen_scan_remat", **options).program(0).ops
    assert [op.params["length"] for op in ops if op.name == "scan"] == [length] * 2


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"vpp_seg_method": "Block"}, r"names 0 layers.*3 segments.*/params_0/, /params_1/"),
        ({"vpp_seg_method": "params_[01]"}, "names 2 layers"),
        ({"cuts": ["params_1"]}, "3 segments need 2"),
        ({"cuts": ["params_1", "head"]}, "'head', which names no op. The names are /params_0/"),
        ({"cuts": ["params_2", "params_1"]}, "before 'params_1' empty"),
        ({"cuts": ["params_0", "params_1"]}, "before 'params_0' empty"),
    ],
)
def test_bad_names(options, match):
    with pytest.raises(ap.StrategyError, match=match):
        parallel(sgd_step, 2, options=options, pp=3).plan(*mlp())


def test_a_pattern_for_layers_does_no_harm_on_one_stage():
    assert_exact(sgd_step, *mlp(), options={"vpp_seg_method": "params"}, dp=2)
