"""The layouts that are found for `tp` and `ep`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.planner import weights
from autopar.planner.solver import Problem, solve
from benchmarks.language_models import COLUMN, ROW, gpt2, llama, small_llama
from benchmarks.planner import MODELS
from models.llama import LlamaConfig
from tests import zoo
from tests.api.test_zoo import assert_matches
from tests.oracle import (
    assert_exact,
    gradient_step,
    matmul_flops,
    mlp,
    normal,
    parallel,
    sgd_step,
    traffic,
)


def sent(plan):
    return sum(found.bytes * found.times for found in plan.collectives)


def specs(plan):
    return {path: attr.spec for path, attr in plan.layouts.items()}


@pytest.mark.parametrize("hardware", [None, "h100"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.wide(6)
def test_it_finds_megatrons_layout(name, hardware):
    model = gpt2(256, 3, 1024, 128) if name == "gpt2" else small_llama(256, 3, 1024)
    megatron = model.shardings | ({"*.wte.embedding": ROW} if name == "gpt2" else {})
    mesh, types = ap.make_mesh(tp=4), model.types(8, 128)
    found, by_hand = (
        ap.parallelize(
            model.step, mesh, shardings=given, strategy={"auto": {"hardware": hardware}}
        ).plan(*types)
        for given in (None, megatron)
    )
    kernels = {path: spec for path, spec in specs(found).items() if path.endswith("kernel")}
    assert kernels.items() <= specs(by_hand).items() and {*kernels.values()} == {COLUMN, ROW}
    assert sent(found) <= sent(by_hand) and not found.warnings
    assert matmul_flops(found.program(0).jaxpr) <= matmul_flops(by_hand.program(0).jaxpr)


def test_cotangents_are_reduced_in_their_own_type():
    model = llama(LlamaConfig(256, 64, 1, 4, 2, 128, dtype=jnp.bfloat16))
    plan = parallel(model.step, 2, model.shardings, tp=2).plan(*model.types(2, 32))
    assert {found.bytes for found in plan.collectives if found.bytes > 1024} == {32 * 64 * 2}


def test_it_finds_expert_parallelism():
    model = MODELS["MoE"]()
    plan = model.parallel({"ep": 4}, None).plan(*model.args)
    split = {path.rsplit(".", 2)[-1]: spec for path, spec in specs(plan).items() if "ep" in spec}
    experts, examples = P("ep", None, None), P("ep", None)
    assert split == {"up": experts, "down": experts, "tokens": examples, "targets": examples}
    assert traffic(plan)["all_to_all", "ep"] >= 8 and not traffic(plan)["all_gather", "ep"]
    assert "ep splits only the batch" in parallel(sgd_step, ep=2).plan(*mlp()).warnings[0]


def cost(problem, chosen):
    own = sum(costs[i] for costs, i in zip(problem.own, chosen, strict=True))
    return own + sum(costs[chosen[u], chosen[v]] for (u, v), costs in problem.pairs.items())


def brute_force(problem):
    options = itertools.product(*(range(len(costs)) for costs in problem.own))
    return min(cost(problem, list(chosen)) for chosen in options)


@pytest.mark.parametrize("seed", range(12))
def test_the_solver_equals_brute_force_on_random_problems(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 6)
    own = [np.where(np.arange(n) * (rng.random(n) < 0.2), np.inf, rng.random(n)) for n in sizes]
    edges = [pair for pair in itertools.combinations(range(6), 2) if rng.random() < 0.7]
    problem = Problem(own, {(u, v): rng.random((sizes[u], sizes[v])) for u, v in edges})
    assert cost(problem, solve(problem)) == pytest.approx(brute_force(problem))


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_equals_brute_force_on_tiny_programs(seed, monkeypatch):
    widths, problems = np.random.default_rng(seed).choice([2, 6, 8, 64, 512], 4).tolist(), []
    params = {"first": normal(*widths[:2]), "second": normal(*widths[1:3])}
    fn = gradient_step(lambda p, x: (jnp.tanh(x @ p["first"]) @ p["second"]).std())
    monkeypatch.setattr(
        weights, "solve", lambda problem: problems.append(problem) or solve(problem)
    )
    parallel(fn, tp=4 if seed % 2 else 2).plan(params, normal(widths[3], widths[0]))
    assert problems and all(len(problem.own) == 7 for problem in problems)
    for problem in problems:
        assert cost(problem, solve(problem)) == pytest.approx(brute_force(problem))


def test_repeated_layers_share_their_variables(monkeypatch):
    sizes = []
    monkeypatch.setattr(weights, "solve", lambda p: sizes.append(len(p.own)) or solve(p))
    for depth in (2, 5):
        model = small_llama(64, depth, 64)
        parallel(model.step, tp=2).plan(*model.types(2, 8))
    assert len(set(sizes)) == 1


def test_what_the_user_said_holds():
    params, batch = mlp()
    plan = assert_exact(sgd_step, params, batch, shardings={"params.1.w": P("dp")}, dp=2, tp=2)
    assert specs(plan)["params.1.w"] == P("dp", None) and "tp" in specs(plan)["params.2.w"]
    given = {"params.0.w": P(None, "tp")}
    assert parallel(sgd_step, shardings=given, tp=2).plan(params, batch).choice.shardings == given
    off = ap.parallelize(sgd_step, ap.make_mesh(tp=2), strategy={"auto": {"enable": False}})
    assert not off.plan(params, batch).collectives


def test_patterns_name_just_their_leaves():
    params = {"a[1]": normal(8, 32), "a*": normal(32, 8), "b": [normal(8, 8), normal(8, 3)]}
    params = jax.tree.map(lambda w: w / 4, params)
    fn = gradient_step(lambda p, x: jnp.tanh(x @ p["a[1]"] @ p["a*"] @ p["b"][0] @ p["b"][1]).sum())
    found = specs(
        assert_exact(lambda params, batch: fn(params, batch), params, normal(64, 8), tp=4)
    )
    assert (found["params.a[1]"], found["params.a*"]) == (COLUMN, ROW)


def test_a_limit_makes_the_layouts_lean():
    model = small_llama(64, 1, 4096)
    types, mesh = model.types(2, 8), ap.make_mesh(tp=2)
    roomy = ap.parallelize(model.step, mesh).plan(*types)
    strategy = {"auto": {"memory_limit": 0.9 * roomy.peak_bytes}}
    lean = ap.parallelize(model.step, mesh, strategy=strategy).plan(*types)
    path = "params.params.embed.embedding"
    assert "tp" in specs(lean)[path] and "tp" not in specs(roomy)[path]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "linen_scan_remat" else pytest.mark.slow) for n in zoo.CASES],
)
def test_the_zoo(name):
    plan = assert_matches(name, dp=2, tp=2)
    assert any("tp" in spec for spec in jax.tree.leaves(specs(plan)))
