"""The whole step as one `shard_map`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import extend
from autopar.resharding import search
from tests.compiler.jobs import test_orders
from tests.compiler.microbatch import test_split
from tests.compiler.stages import test_layer_scans, test_manual
from tests.oracle import (
    assert_exact,
    assert_same,
    bytes_on,
    gradient_step,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    parallel,
    scaling,
    sgd_step,
    traffic,
    training,
)

SINGLE = {"executor": "single_program"}
TX = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(0.1, 0, 9), 0.9))


def single(fn, micro=1, options=None, **more):
    return parallel(fn, micro, options=SINGLE | (options or {}), **more)


def unlike_stages():
    """A tied weight, a skip, a scalar weight, dropout, and values that are not floats."""

    def loss_fn(params, batch):
        x = first = jnp.tanh(batch["x"] @ params["tied"])
        is_large, keys = first > 0.1, jax.random.split(jax.random.key(first[0, 0].size), 2)
        for layer in params["layers"]:
            x = mlp_apply([layer], x) * jax.random.bernoulli(keys[0], 0.9, x.shape)
        x = jnp.where(is_large, x, first) @ params["tied"].T * params["scale"]
        return jnp.mean((x - batch["y"]) ** 2)

    params = {"layers": mlp(6, 24)[0], "tied": normal(16, 24) / 4, "scale": normal()}
    return training(TX, loss_fn), params, mlp(batch=24)[1]


@pytest.mark.parametrize(
    ("mode", "micro"),
    [
        *[("1F1B", 3), ("VPP", 3), ("ZBH1", 3), ("DualPipeV", 4), ("ZBVPP", 1)],
        *(pytest.param(m, 6, marks=pytest.mark.slow) for m in test_orders.DEGREES),
        pytest.param("1F1B", 1, marks=pytest.mark.slow),
    ],
)
@pytest.mark.wide(6)
def test_unlike_stages_train_on_every_schedule(mode, micro):
    fn, params, batch = unlike_stages()
    axes = {"pp": 2, "fsdp": 2, "tp": 2} if "V" in mode else {"pp": 4, "dp": 2}
    shardings = {"*.w": P(None, "tp")} if "tp" in axes else None
    step = single(
        fn, micro, donate=(0, 1), shardings=shardings, **test_orders.ordered(mode), **axes
    )
    ours = theirs = params, ap.gather(TX.init(params))
    for _ in range(3):
        ours, theirs = step(*ours[:2], batch), jax.jit(fn)(*theirs[:2], batch)
        assert_same(ours, theirs)
    assert list(step.compile(*ours[:2], batch)) == ["single_program"]


@pytest.mark.parametrize("depth", [4, 5])
def test_a_scan_over_layers(depth):
    test_layer_scans.train(TX, depth, options=SINGLE, pp=2, dp=2)


@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.wide(2)
def test_two_loops_and_per_example_results(micro):
    for name in ("gan that shares its fakes", "evaluated_after_the_update"):
        assert_exact(test_split.STEPS[name], *mlp(), micro=micro, options=SINGLE, pp=2, dp=2)


def test_without_stages():
    assert_exact(sgd_step, *mlp(), micro=2, options=SINGLE, dp=2)
    assert_exact(sgd_step, *mlp(), options=SINGLE, fsdp=2)


def through(*stages):
    """A loss that runs each layer on its own `(mesh, spec)`, and ends with a `while_loop`."""

    def loss_fn(params, batch):
        x = batch["x"]
        for layer, (mesh, spec) in zip(params, stages, strict=False):
            x = ap.reshard(mlp_apply([layer], ap.reshard(x, mesh, spec)), mesh, P(*spec[::-1]))
        halved = lax.while_loop(lambda y: y.max() > 0.3, lambda y: y / 2, lax.stop_gradient(x[:1]))
        return ((x - batch["y"]) ** 2).mean() + 0 * halved.sum()

    return loss_fn


def test_slices_by_hand_in_another_order():
    first, second = test_manual.MESH
    loss_fn = through((second, P("dp", "tp")), (first, P("tp", "dp")), (second, P()))
    assert_exact(gradient_step(loss_fn), *mlp(), micro=2, options=SINGLE, pp=2, dp=2, tp=2)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))]
)
@pytest.mark.wide(2)
def test_stages_on_any_devices(seed):
    rng, stages = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 5)):
        shape = [(1,), (2,), (3,), (5,), (2, 2), (2, 3), (4, 2)][rng.integers(7)]
        names = ["a", "b"][: len(shape)]
        mesh = ap.ProcessMesh(rng.permutation(8)[: np.prod(shape)].reshape(shape), names)
        stages.append((mesh, P(*rng.permutation([*names, None][:2]))))
    fn, (params, batch) = training(TX, through(*stages)), mlp(len(stages), 12, 24)
    mode = rng.choice(["1F1B", "ZBH1", "FThenB"])
    step = single(fn, int(rng.integers(1, 4)), donate=(0, 1), mode=mode, pp=2, tp=4)
    ours = theirs = params, ap.gather(TX.init(params))
    for _ in range(2):
        ours, theirs = step(*ours[:2], batch), jax.jit(fn)(*theirs[:2], batch)
        assert_same(ours, theirs)
    packed = jax.jit(step.packed)(*step.pack(*ours[:2], batch))
    assert_same(step.unpack(packed), jax.jit(fn)(*theirs[:2], batch))


def test_like_stages_by_hand_share_their_branches():
    stages = [(ap.ProcessMesh([i, 7 - i], ["a"]), P("a", None)) for i in range(4)]
    plan = assert_exact(gradient_step(through(*stages)), *mlp(), micro=4, options=SINGLE, all=8)
    assert "5 branches" in str(plan)


def test_a_device_holds_its_own_weights_and_the_plan_reports_the_padding():
    layers, batch = mlp(depth=8)
    params = {"layers": layers, "head": normal(16, 3)}
    fn = gradient_step(lambda p, b: (mlp_apply(p["layers"], b["x"]) @ p["head"]).mean())
    step = single(fn, 2, pp=4)
    assert bytes_on(0, step.pack(params, batch)[0]) == (2 * (16 * 16 + 16) + 16 * 3) * 4
    plan = step.plan(params, batch)
    assert (plan.executor, plan.padding_bytes) == ("single_program", 16 * 3 * 4)
    assert "192 B of padding" in str(plan)


def compiled(depth, stages, micro, mode="1F1B"):
    step = single(sgd_step, micro, donate=0, mode=mode, pp=stages)
    args = mlp(depth, 64, 32 * micro)
    return step.compile(*args)["single_program"], step.plan(*args)


def test_neither_the_program_nor_its_memory_grows_with_the_micro_batches():
    (few, _), (many, _) = compiled(8, 4, 8), compiled(8, 4, 64)
    lines = [len(found.as_text().splitlines()) for found in (few, many)]
    sizes = [found.memory_analysis().temp_size_in_bytes for found in (few, many)]
    assert lines[1] <= 1.02 * lines[0] and sizes[1] <= 1.1 * sizes[0]
    assert compiled(8, 4, 64, "FThenB")[0].memory_analysis().temp_size_in_bytes > 4 * sizes[1]


def by_name(params, batch):
    def loss_fn(params):
        return mlp_loss([params[f"layers_{i}"] for i in range(len(params))], batch)

    return jax.tree.map(jnp.subtract, params, jax.grad(loss_fn)(params))


def test_like_stages_share_their_branches_and_idle_ticks_have_none():
    for stages in (4, 8):
        layers, batch = mlp(depth=3 * stages)
        named = {f"layers_{i}": layer for i, layer in enumerate(layers)}  # 10 sorts before 9.
        plan = single(by_name, 8, pp=stages).plan(named, batch)
        assert re.search(r"\d+ ticks, 5 branches", str(plan))
        (loop,) = plan._lowered.single.loops
        taken = sum((loop.table[..., loop.columns[c]] > 0).sum() for c, _ in loop.switches)
        assert taken == 8 * (2 * stages - 1)


def test_stages_share_no_branch_if_their_primitives_only_have_the_same_name():
    scalings = [scaling(factor) for factor in (1.0, 2.0, 3.0, 0.5)]

    def loss_fn(params, batch):
        pairs = zip(scalings, params, strict=True)
        return mlp_loss([layer | {"w": scale(layer["w"])} for scale, layer in pairs], batch)

    step = gradient_step(loss_fn)
    assert_same(single(step, 2, pp=4)(*mlp()), jax.jit(step)(*mlp()))


def swapped(params, batch):
    mesh = ap.make_mesh(pp=2, a=2, b=2)
    x = ap.reshard(mlp_apply(params[:1], batch["x"]), mesh, P("a", "b"))
    return mlp_apply(params[1:], ap.reshard(x, mesh, P("b", "a"))).mean()


def test_no_permute_stands_in_a_branch():
    fn, axes = gradient_step(swapped), {"pp": 2, "a": 2, "b": 2}
    assert traffic(parallel(fn, 2, **axes).plan(*mlp()))["permute", "a", "b"]
    assert not traffic(assert_exact(fn, *mlp(), micro=2, options=SINGLE, **axes))[
        "permute", "a", "b"
    ]


def test_the_verifier_finds_a_users_permute(monkeypatch, request):
    monkeypatch.setattr(search, "_registry", list(search._registry))
    request.addfinalizer(search.find_moves.cache_clear)

    @ap.register_reshard_func
    class SwapAndAdd(extend.ReshardFunction):
        name = "swap_and_add"

        def is_suitable(self, src, dst):
            return src.partial and not dst.partial and src.dims_mapping == dst.dims_mapping

        def cost(self, src, dst, shape):
            return 1

        def lower(self, x, src, dst, shape):
            return x + lax.ppermute(x, "dp", [(0, 1), (1, 0)])

    with pytest.raises(ap.ProgramError, match=r"test_single_program.py:\d+: ppermute.*branch"):
        single(gradient_step(mlp_loss), 2, pp=2, dp=2).compile(*mlp())
