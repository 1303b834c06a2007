"""Attention under `cp` and `tp`: even work, real kernels, and only the keys that are needed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autopar as ap
from autopar.cost.ops import local_shapes, matmul_flops
from autopar.rewrites.attention import blockwise
from autopar.rewrites.attention.kernels import is_half
from tests.oracle import assert_same, bytes_on, gradient_step, normal, training

WIDTH, HEAD, LENGTH = 16, 4, 64
AT = np.arange(LENGTH)
BATCH = {"x": normal(2, LENGTH, WIDTH), "documents": np.stack([AT // 23, AT // 40])}
MASKS = {
    "causal": lambda at, documents: at[:, None] >= at,
    "window": lambda at, documents: (at[:, None] >= at) & (at[:, None] - at < 6),
    "documents": lambda at, ids: (
        (at[:, None] >= at) & (ids[:, None, :, None] == ids[:, None, None])
    ),
}
REPEATS = {
    "repeat": lambda x, n: jnp.repeat(x, n, 2),
    "broadcast": lambda x, n: jnp.broadcast_to(x[:, :, :, None], (*x.shape[:3], n, HEAD)).reshape(
        *x.shape[:2], -1, HEAD
    ),
    "lookup": lambda x, n: x[:, :, jnp.arange(n * x.shape[2]) // n],
    "take": lambda x, n: jnp.take(x, np.repeat(np.arange(x.shape[2]), n), 2),
    "tile": lambda x, n: jnp.tile(x, (1, 1, n, 1)),
    "groups": None,
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "_BLOCK", 8)


def weights(heads, key_heads):
    shapes = {"q": (WIDTH, heads * HEAD), "o": (heads * HEAD, WIDTH)}
    shapes |= dict.fromkeys("kv", (WIDTH, key_heads * HEAD))
    return [{k: normal(*x, seed=n + ord(k)) / 4 for k, x in shapes.items()} for n in (0, 50)]


def loss_of(mask="causal", repeat="repeat", is_scanned=False):
    def layer(x, w, documents):
        q, k, v = ((x @ w[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
        is_open = MASKS[mask](jnp.arange(x.shape[1]), documents)
        if repeat == "groups":
            q = q.reshape(*k.shape[:3], -1, HEAD)
            scores = jnp.where(is_open, jnp.einsum("btgrd,bsgd->bgrts", q, k), -1e30)
            mixed = jnp.einsum("bgrts,bsgd->btgrd", jax.nn.softmax(scores), v)
        else:
            k, v = (REPEATS[repeat](a, q.shape[2] // a.shape[2]) for a in (k, v))
            scores = jnp.where(is_open, jnp.einsum("bthd,bshd->bhts", q, k), -1e30)
            mixed = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)
        return x + mixed.reshape(*x.shape[:2], -1) @ w["o"]

    def loss_fn(params, batch):
        x = batch["x"]
        if is_scanned:
            stack = jax.tree.map(lambda *xs: jnp.stack(xs), *params)
            x = lax.scan(lambda x, w: (layer(x, w, batch["documents"]), None), x, stack)[0]
        for w in () if is_scanned else params:
            x = layer(x, w, batch["documents"])
        return (x**2).mean()

    return loss_fn


def step_of(fn, shardings=None, sections=(), **axes):
    strategy = {"build": {"fuse_dot_product_attention": True}, **dict(sections)}
    return ap.parallelize(fn, ap.make_mesh(**axes), strategy=strategy, shardings=shardings)


def checked(loss_fn, params, **options):
    fn = gradient_step(loss_fn)
    step = step_of(fn, **options)
    assert_same(step(params, BATCH), jax.jit(fn)(params, BATCH))
    return step.plan(params, BATCH)


def halves(plan):
    found = list(filter(is_half, plan._execution.program.walk()))
    assert found
    return found


def sent(plan, *kinds):
    return sum(x.bytes * x.times for x in plan.collectives if x.kind in kinds and "cp" in x.axes)


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("mask", ["causal", "documents"])
@pytest.mark.wide(4)
def test_each_device_takes_whole_heads(mask, is_scanned):
    plan = checked(loss_of(mask, is_scanned=is_scanned), weights(8, 4), cp=4)
    for op in halves(plan):
        (q, k, *_), _ = local_shapes(op)
        assert q[-2] == k[-2] == LENGTH and np.prod(q) * 4 == op.inputs[0].size
    assert sent(plan, "all_gather", "reduce_scatter") <= 8 * BATCH["documents"].size * 4


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("repeat", REPEATS)
@pytest.mark.wide(8)
def test_keys_and_values_travel_before_they_are_repeated(repeat, key_heads):
    plan = checked(loss_of(repeat=repeat), weights(16, key_heads), cp=4)
    head = 2 * LENGTH * HEAD * 4  # The bytes of one head, for the whole sequence.
    # Two layers each trade q, k, v and the result, and then their gradients. A device needs one
    # key head, or all if the model tiles them.
    needed = 4 * key_heads if repeat == "tile" and key_heads == 2 else 4
    least = 2 * 2 * (2 * 16 + 2 * needed) * head * 3 / 16
    assert sent(plan, "all_to_all", "all_gather", "reduce_scatter") <= least


@pytest.mark.parametrize("repeat", ["repeat", "groups"])
@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize("axes", [{"tp": 8}, {"tp": 4, "cp": 2}], ids=str)
@pytest.mark.wide(6)
def test_fewer_key_heads_than_devices(repeat, key_heads, axes):
    shardings = {"*.o": jax.P("tp"), "*.[qkv]": jax.P(None, "tp")}
    plan = checked(loss_of(repeat=repeat), weights(16, key_heads), shardings=shardings, **axes)
    assert all(np.prod(local_shapes(op)[0][0]) * 8 == op.inputs[0].size for op in halves(plan))


@pytest.mark.parametrize("executor", ["jobs", "single_program"])
@pytest.mark.wide(2)
def test_a_window_moves_only_its_halo(executor):
    sections = {"pipeline": {"accumulate_steps": 2, "executor": executor}}
    plan = checked(loss_of("window"), weights(8, 2), sections=sections, pp=2, cp=4)
    assert not sent(plan, "all_to_all", "reduce_scatter")
    if executor == "jobs":  # Keys and values, again for backward, and their gradients.
        halo = 2 * 5 * 2 * HEAD * 4
        permutes = [x for x in plan.collectives if x.kind == "permute" and x.bytes > 5 * 4]
        assert sum(x.bytes * x.times for x in permutes) == 2 * 6 * halo
        assert not sent(plan, "all_gather")


def test_where_the_heads_do_not_divide_each_device_takes_stripes():
    plan = checked(loss_of("documents"), weights(3, 3), cp=4)
    for op in halves(plan):
        rows = np.arange(LENGTH).reshape(op.params["box"].fn.stripes, 4, -1)
        seen = (rows + 1).sum((0, 2))
        assert seen.max() < 1.1 * seen.mean()


@pytest.mark.parametrize("mask", ["causal", "window"])
@pytest.mark.wide(2)
def test_on_h100s_each_device_has_cudnn_and_an_even_share(mask):
    def plan(cp):
        params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights(8, 2))
        batch = {
            "x": jax.ShapeDtypeStruct((1, 2**15, WIDTH), jnp.bfloat16),
            "documents": np.ones((1, 1)),
        }
        fn = gradient_step(loss_of(mask))
        return step_of(fn, sections={"auto": {"hardware": "h100"}}, cp=cp).plan(params, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "HEAD", 8)
        one, many = plan(1), plan(8)
    assert {op.params["box"].fn.attention.kernel.name for op in halves(many)} == {"cudnn"}
    assert 8 * sum(map(matmul_flops, halves(many))) < 1.1 * sum(map(matmul_flops, halves(one)))


@pytest.mark.parametrize("axes", [{"cp": 4}, {"fsdp": 2, "cp": 2}], ids=str)
@pytest.mark.wide(2)
def test_the_state_is_split_over_cp_as_over_fsdp(axes):
    tx, params = optax.sgd(0.1, momentum=0.9), weights(8, 4)
    fn, args = training(tx, loss_of()), (params, tx.init(params), BATCH)
    found = step_of(fn, sections={"sharding": {"stage": 3}}, **axes)(*args)
    assert_same(found, jax.jit(fn)(*args))
    assert 4 * bytes_on(0, found[:2]) == sum(x.nbytes for x in jax.tree.leaves(found[:2]))


@pytest.mark.parametrize("is_before", [False, True])
def test_a_rounding_of_repeated_keys_is_kept(is_before, monkeypatch):
    def rounded(x):
        return x.astype("bfloat16").astype(x.dtype)

    def repeat(x, n):
        return rounded(x).repeat(n, 2) if is_before else rounded(x.repeat(n, 2))

    monkeypatch.setitem(REPEATS, "rounded", repeat)
    fn, params = loss_of(repeat="rounded"), weights(8, 2)[:1]
    assert_same(step_of(fn, cp=4)(params, BATCH), jax.jit(fn)(params, BATCH), rtol=1e-6)
