"""Models that are each hard in their own way, against one device."""

import fnmatch
import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests import zoo
from tests.oracle import (
    assert_same,
    gradient_step,
    matmul_flops,
    parallel,
    plain_loop,
    relative_error,
)

COUPLED = ["clip", "moe_ragged", "moe_top2", "resnet_batchnorm"]
UNCOUPLED = [name for name in zoo.CASES if name not in COUPLED]
PLAIN_TRANSFORMERS = {name for name in zoo.CASES if name.startswith(("linen", "nnx", "equinox"))}
# The others differ little from one of these in how they are sharded, and wait for `make test-all`.
QUICK = {"clip", "control_flow", "lstm", "moe_ragged"}
SINGLE = {"dropout", "int_and_bool_carry", "linen_scan_remat"}
LONG = {"bf16_compute", "dot_product_attention", "l2_and_z_loss", "linen_llama", "t5", "unet"}

COLUMN, ROW, OUT_CHANNELS = P(None, "tp"), P("tp"), P(None, None, None, "tp")
MLP = {"*up": COLUMN, "*down": ROW}
ATTENTION = {"*.attn.out.kernel": ROW, "*.attn.*.kernel": COLUMN}
BLOCKS = ATTENTION | {"*Block_?.Dense_1.kernel": ROW, "*.Dense_0.kernel": COLUMN}
SHARDINGS = {
    "nnx_gpt": {
        "*.qkv.kernel": COLUMN,
        "*.fc.kernel": COLUMN,
        "*.proj.kernel": ROW,
        "*.wte.*": ROW,
    },
    "linen_llama": {
        "*.o_proj.*": ROW,
        "*.down_proj.*": ROW,
        "*_proj.*": COLUMN,
        "*.lm_head.*": COLUMN,
    },
    "linen_scan_remat": {f"params.layers{k[:-7]}.kernel": P(None, *v) for k, v in BLOCKS.items()}
    | {"params.Dense_0.kernel": COLUMN},
    **dict.fromkeys(["linen_remat", "bf16_compute", "masked_loss", "l2_and_z_loss"], BLOCKS),
    "t5": {"*_o.kernel": ROW, "*.Dense_1.kernel": ROW, "*.kernel": COLUMN, "*.shared.*": ROW},
    "dot_product_attention": MLP | {"*.q": COLUMN, "*.kv": COLUMN, "*.out": ROW, "*.head": COLUMN},
    "lstm": {"*.w[xh]": COLUMN, "*.head": COLUMN},
    "equinox_transformer": {
        "*.output_proj.weight": COLUMN,
        "*.mlp.layers.1.weight": COLUMN,
        "*_proj.weight": ROW,
        "*.mlp.layers.0.weight": ROW,
        "*.head.weight": ROW,
    },
    "moe_top2": {"*.up": ROW, "*.down": ROW},
    "moe_ragged": {"*.up": P(None, None, "tp"), "*.down": COLUMN},
    "resnet_batchnorm": {"*Conv_?.kernel": OUT_CHANNELS},
    "unet": {"*Conv*.kernel": OUT_CHANNELS},
    "clip": MLP,
    "lora": MLP | {"*.b": COLUMN},
    "dropout": {"*.Dense_[0246].kernel": COLUMN, "*.Dense_[1357].kernel": ROW},
    "custom_vjp": MLP,
    "int_and_bool_carry": MLP | {"*.head": COLUMN},
    "control_flow": MLP,
    "plain_mlp": {"params.[024].0": COLUMN, "params.[13].0": ROW},
}


def zoo_case(name):
    return pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)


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


def on_both_executors(names, quick_on_jobs, quick_on_single):
    quick = {"jobs": quick_on_jobs, "single_program": quick_on_single}
    cases = [
        pytest.param(name, executor, marks=() if name in quick[executor] else pytest.mark.slow)
        for name in names
        for executor in quick
    ]
    return pytest.mark.parametrize(("name", "executor"), cases)


@on_both_executors(UNCOUPLED, {*UNCOUPLED} - SINGLE - LONG, SINGLE)
@pytest.mark.wide(8)
def test_pipelined(name, executor):
    plan = assert_matches(name, micro=4, options={"executor": executor}, pp=2, dp=2)
    assert plan.fallbacks == [] and plan.warnings == []
    assert {c.kind for c in plan.collectives} == {"all_reduce", "send"}
    if name in PLAIN_TRANSFORMERS:
        assert sum(c.kind == "send" and c.times == 4 for c in plan.collectives) == 2


@on_both_executors(COUPLED, {"clip", "moe_ragged"}, {"moe_top2"})
@pytest.mark.wide(4)
def test_coupled_models_are_exact_or_refused_by_line_and_can_be_averaged(name, executor):
    fn, args, expected = problem(name)
    if name in ("clip", "moe_ragged"):
        assert_matches(name, micro=4, options={"executor": executor}, pp=2, dp=2)
    else:
        with pytest.raises(ap.CouplingError, match=r"zoo.py:\d+: .*chain.*exact=False"):
            parallel(fn, 2, pp=2).plan(*args)
    step = parallel(fn, 2, options={"exact": False, "executor": executor}, pp=2, dp=2)
    assert_same(step(*args), expected if name == "moe_ragged" else plain_loop(fn, *args, 2, 2))
    assert not step.plan(*args).exact


@pytest.mark.slow
@pytest.mark.parametrize("name", COUPLED)
def test_coupled_models_are_exact_in_one_micro_batch(name):
    assert_matches(name, pp=2, dp=2)


@pytest.mark.parametrize(("stages", "mode"), [(2, "ZBH1"), (4, "1F1B")])
@on_both_executors(UNCOUPLED, (), ())
def test_other_pipelines(name, executor, stages, mode):
    options = {"executor": executor}
    plan = assert_matches(name, micro=4, mode=mode, options=options, pp=stages, dp=stages // 2)
    if name in PLAIN_TRANSFORMERS:
        sends = sum(c.kind == "send" and c.times == 4 for c in plan.collectives)
        assert sends == 2 * (stages - 1)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["jobs", "single_program"])
@pytest.mark.parametrize("name", COUPLED)
def test_coupled_models_on_four_stages(name, executor):
    fn, args, expected = problem(name)
    step = parallel(fn, 4, options={"exact": False, "executor": executor}, pp=4, dp=2)
    assert_same(step(*args), expected if name == "moe_ragged" else plain_loop(fn, *args, 4, 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.CASES)
def test_data_parallel_does_no_more_work_than_jit(name):
    assert assert_matches(name, dp=4).fallbacks == []
    fn, args, _ = problem(name)
    mesh = ap.make_mesh(dp=4).to_jax()
    theirs = jax.jit(fn, in_shardings=(NamedSharding(mesh, P()), NamedSharding(mesh, P("dp"))))
    (ours,) = parallel(fn, dp=4).compile(*args).values()
    ratio = ours.cost_analysis()["flops"] / theirs.lower(*args).compile().cost_analysis()["flops"]
    print(f"{name}: {ratio:.2f} of the FLOPs of jax.jit")
    assert ratio <= 1.25


@pytest.mark.parametrize("name", [zoo_case(name) for name in zoo.CASES])
@pytest.mark.wide(4)
def test_fsdp(name):
    plan = assert_matches(name, fsdp=4)
    sizes = [leaf.size for leaf in jax.tree.leaves(problem(name)[1][0])]
    split = [not a.is_replicated for path, a in plan.layouts.items() if path.startswith("params")]
    assert plan.fallbacks == [] and np.dot(sizes, split) >= 0.95 * sum(sizes)


@pytest.mark.parametrize("name", [zoo_case(name) for name in zoo.CASES])
@pytest.mark.wide(4)
def test_tensor_parallel(name):
    plan = assert_matches(name, shardings=SHARDINGS[name], dp=2, tp=2)
    assert plan.fallbacks == []
    for pattern in SHARDINGS[name]:
        assert all(
            "tp" in str(plan.layouts[path]) for path in fnmatch.filter(plan.layouts, pattern)
        )
    fn, args, _ = problem(name)
    flops = [matmul_flops(p.program(0).jaxpr) for p in (plan, parallel(fn, dp=2).plan(*args))]
    assert flops[0] <= 0.62 * flops[1]
