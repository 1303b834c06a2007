"""What is handed to cuDNN and to splash attention, and the user's own calls of cuDNN."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.rewrites.attention import kernel_choice, kernels, libraries
from benchmarks import gpu_parts
from benchmarks.plain_llama import PlainLlama
from tests.oracle import assert_same, gradient_step, normal, relative_error
from tests.rewrites import cudnn_stand_in
from tests.rewrites.attentions import by_hand
from tests.rewrites.rewrites import assert_rewrites, flat, with_gradients

FLAG, LENGTH = "fuse_dot_product_attention", 256
HAS_CUDNN = kernel_choice.target_for(None).capability >= 8
LENGTHS = np.array([LENGTH, 100], np.int32)
REAL = np.arange(LENGTH) < LENGTHS[:, None]
DOCUMENTS = (np.arange(LENGTH) // np.array([[100], [37]])).astype(np.int32)


def arrays(dtype, width=64, kv_heads=4, length=LENGTH):
    heads = (4, kv_heads, kv_heads)
    return [jnp.asarray(normal(2, length, n, width, seed=i), dtype) for i, n in enumerate(heads)]


def masked(mask, change=lambda s: s):
    """`mask` takes how far each key lies before its query, and the further arguments."""

    def scores(s, *sides):
        is_open = mask(jnp.arange(s.shape[-2])[:, None] - jnp.arange(s.shape[-1]), *sides)
        return jnp.where(is_open, change(s.astype("float32") / 8), -1e30)

    def attention(q, k, v, *sides):
        return by_hand(scores, after=lambda p: p.astype(v.dtype))(q, k, v, *sides)

    return attention


def pairs(x, combine):
    return combine(x[:, None, :, None], x[:, None, None, :])


def stock(**options):
    def attention(q, k, v, lengths=None):
        return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, **options)

    return attention


@dataclasses.dataclass
class Case:
    """`cudnn` has the mask, the window and whether there is a bias; or why it is not used."""

    fn: object
    cudnn: object
    splash: object = True
    sides: tuple = ()
    shape: dict = dataclasses.field(default_factory=dict)


CHECKED = ("PADDING_CAUSAL", None, False)
ODD = {"splash": "multiples of 128", "shape": {"length": 255}}
CASES = {
    "causal": Case(masked(lambda d: d >= 0), ("CAUSAL", None, False)),
    "an added causal mask": Case(
        by_hand(lambda s: s / 8 + jnp.triu(jnp.full((LENGTH, LENGTH), -1e9, s.dtype), 1)),
        ("CAUSAL", None, False),
    ),
    "a causal mask the other way": Case(masked(lambda d: d <= 0), "does not take this mask"),
    "fewer queries than keys": Case(
        lambda q, k, v: stock()(q[:, :128], k, v), ("NO_MASK", None, False)
    ),
    "groups": Case(stock(), ("NO_MASK", None, False), shape={"kv_heads": 2}),
    "wide heads": Case(stock(is_causal=True), ("CAUSAL", None, False), shape={"width": 256}),
    "a window": Case(masked(lambda d: (d >= 0) & (d < 50)), ("CAUSAL", 50, False)),
    "a window on both sides": Case(masked(lambda d: abs(d) < 50), "does not take this mask"),
    "lengths": Case(stock(is_causal=True), CHECKED, sides=(LENGTHS,), shape={"kv_heads": 1}),
    "an empty example": Case(stock(), ("PADDING", None, False), sides=(LENGTHS * [0, 1],)),
    "padded queries": Case(
        masked(lambda d, real: (d >= 0) & pairs(real, jnp.logical_and)), CHECKED, sides=(REAL,)
    ),
    "positions": Case(
        masked(lambda d, at: pairs(at, jnp.greater_equal)),
        CHECKED,
        sides=(np.tile(np.arange(LENGTH, dtype="int32"), (2, 1)),),
    ),
    "documents": Case(
        masked(lambda d, ids: (d >= 0) & pairs(ids, jnp.equal)), None, sides=(DOCUMENTS,)
    ),
    "padding on the left": Case(
        masked(lambda d, real: (d >= 0) & real[:, None, None]), None, sides=(REAL[:, ::-1],)
    ),
    "a causal matrix": Case(masked(lambda d, m: m), CHECKED, sides=(np.tri(LENGTH, dtype=bool),)),
    "any matrix": Case(
        masked(lambda d, m: m), ("NO_MASK", None, True), None, (normal(LENGTH, LENGTH) > 0,)
    ),
    "odd and causal": Case(stock(is_causal=True), ("CAUSAL", None, False), **ODD),
    "odd with no mask": Case(stock(), ("PADDING", None, False), **ODD),
    "odd with a window": Case(masked(lambda d: (d >= 0) & (d < 50)), ("CAUSAL", 50, False), **ODD),
    "odd with lengths": Case(stock(is_causal=True), CHECKED, sides=(LENGTHS - 1,), **ODD),
    "odd with a matrix": Case(
        masked(lambda d, m: m), ("PADDING", None, True), sides=(normal(255, 255) > 0,), **ODD
    ),
    "three queries": Case(
        lambda q, k, v: stock()(q[:, :3], k, v), ("NO_MASK", None, False), "multiples of 128"
    ),
    "a cap": Case(masked(lambda d: d >= 0, lambda s: 2 * jnp.tanh(s / 2)), "no cap"),
    "a window with a hole": Case(
        masked(lambda d: (d >= 0) & ((d != 3) | (jnp.arange(LENGTH) != 2))), *["a matrix"] * 2
    ),
    "a weak mask": Case(
        by_hand(lambda s: jnp.where(jnp.tri(LENGTH, dtype=bool), s / 8, -5)), *["a matrix"] * 2
    ),
}


def run(case, dtype, rtol, **build):
    """Compares with one device, and gives what the plan says of the kernel."""
    args, whole = [*arrays(dtype, **case.shape), *case.sides], with_gradients(case.fn)
    step = ap.parallelize(whole, ap.make_mesh(dp=1), strategy={"build": {FLAG: True, **build}})
    found, wanted = step(*args), jax.jit(whole)(*args)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert relative_error(flat(ours), flat(theirs)) <= rtol
    (rewrite,) = step.plan(*args).rewrites
    return rewrite.what


@pytest.fixture
def branches(monkeypatch):
    """Which of the cases that a call checks for is taken. The last is the portable kernel."""
    taken, original = [], libraries.lax.switch

    def noting(index, options):
        jax.debug.callback(lambda i: taken.append(int(i) - len(options)), index)
        return original(index, options)

    monkeypatch.setattr(
        libraries, "lax", type("lax", (), {"switch": noting, "cummax": jax.lax.cummax})
    )
    return taken


@pytest.mark.one_device
@pytest.mark.parametrize("name", CASES)
@pytest.mark.wide(8)
def test_cudnn(name, monkeypatch, branches):
    """Without a GPU, plain ops stand in for the library behind JAX's wrapper."""
    if not HAS_CUDNN:
        cudnn_stand_in.install(monkeypatch)
    what, expected = run(CASES[name], "bfloat16", 2e-2), CASES[name].cudnn
    if isinstance(expected, str):
        assert "portable kernel" in what and expected in what
        return
    assert "with cudnn" in what
    assert (-1 in branches) == (expected is None)
    calls = [(half, *options) for half, _, *options in cudnn_stand_in.CALLS]
    for half in ("forward", "backward") if expected and not HAS_CUDNN else ():
        assert calls.count((half, *expected)) == 1


@pytest.fixture
def as_tpu(monkeypatch):
    monkeypatch.setattr(kernel_choice, "_local_target", lambda: kernel_choice.Target("tpu"))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.wide(8)
def test_splash_in_interpret_mode(name, monkeypatch, as_tpu, branches):
    monkeypatch.setattr(libraries, "_IS_INTERPRETED", True)
    what, expected = run(CASES[name], "float32", 1e-5), CASES[name].splash
    if isinstance(expected, str):
        assert "portable kernel" in what and expected in what
    else:
        assert "with splash" in what and (-1 in branches) == (expected is None)


@pytest.mark.parametrize("name", ["causal", "groups", "documents", "a cap"])
def test_splash_lowers_for_a_tpu_with_one_forward_kernel(name, as_tpu):
    case = CASES[name]
    fn = jax.jit(with_gradients(ap.apply_build_strategy(case.fn, {FLAG: True})))
    traced = fn.trace(*arrays("bfloat16", **case.shape), *case.sides)
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 3


def test_the_option_and_exports_keep_to_the_portable_kernel(monkeypatch):
    cudnn_stand_in.install(monkeypatch)
    what = run(CASES["causal"], "bfloat16", 2e-2, attention_kernel="portable")
    assert 'attention_kernel is "portable"' in what
    assert "only bfloat16 and float16" in run(CASES["causal"], "float32", 2e-2)
    with kernels.portable():
        run(CASES["a window"], "bfloat16", 2e-2)
    assert not cudnn_stand_in.CALLS


@pytest.mark.one_device
def test_a_function_that_is_built_before_its_gradient_gets_cudnn_too(monkeypatch):
    if not HAS_CUDNN:
        cudnn_stand_in.install(monkeypatch)
    args = arrays("bfloat16")
    built = assert_rewrites(CASES["causal"].fn, args, FLAG, ["attention"], 2e-2)
    assert "cudnn" in jax.jit(built).lower(*args).as_text() if HAS_CUDNN else cudnn_stand_in.CALLS


@pytest.mark.parametrize(
    ("hardware", "axes", "expected"),
    [
        ("h100", {"tp": 2}, "with cudnn (it has a causal mask)"),
        ("tpu-v5p", {"dp": 2}, "with splash (it has a causal mask)"),
        ("h100", {"cp": 2}, "with cudnn (it has a causal mask)"),
        ("h100", {"cp": 8}, "portable kernel in blocks of 2048 (the devices share the queries"),
    ],
)
def test_a_plan_for_other_hardware_names_its_kernel_and_still_runs_here(hardware, axes, expected):
    def loss_fn(p, batch):
        q = (batch * p).astype(batch.dtype)
        return (CASES["causal"].fn(q, batch, batch).astype("float32") ** 2).mean()

    fn, args = gradient_step(loss_fn), (jnp.ones(64) / 4, arrays("bfloat16")[0])
    strategy = {"build": {FLAG: True}, "auto": {"hardware": hardware, "fill_in": False}}
    step = ap.parallelize(fn, ap.make_mesh(**axes), strategy=strategy)
    assert expected in step.plan(*args).rewrites[0].what
    assert_same(step(*args), jax.jit(fn)(*args), 2e-2)


@pytest.mark.parametrize("position", [None, (3, 0), (3, 4), (515, 515), (598, 599)], ids=str)
def test_a_mask_with_one_wrong_position_is_not_taken_for_causal(position, monkeypatch):
    """Rows 3, 515 and 598 are not sampled, and 515 and 598 lie in the last, partial block."""
    cudnn_stand_in.install(monkeypatch)
    rows, keys = np.arange(600)[:, None], np.arange(600)
    row, key = position or (-1, -1)
    fn = masked(lambda back: (back >= 0) ^ (jnp.asarray(rows == row) & jnp.asarray(keys == key)))
    step = ap.parallelize(fn, ap.make_mesh(dp=1), strategy={"build": {FLAG: True}})
    (rewrite,) = step.plan(*arrays("bfloat16", length=600)).rewrites
    assert ("it has a causal mask" in rewrite.what) == (position is None)


@pytest.mark.parametrize(
    ("axes", "kv_heads", "local"),
    [({"dp": 2, "tp": 2}, 2, (2, 2)), ({"pp": 2, "fsdp": 2}, 4, (2, 4)), ({"tp": 4}, 1, (4, 1))],
    ids=str,
)
@pytest.mark.parametrize("has_bias", [False, True], ids=["lengths", "bias"])
@pytest.mark.wide(2)
def test_the_users_own_cudnn_call_is_split(axes, kv_heads, local, has_bias, monkeypatch):
    cudnn_stand_in.install(monkeypatch, is_chosen=False)

    def loss_fn(params, batch):
        x = batch["x"]
        for p in params:
            q, k, v = (jnp.einsum("btm,mhd->bthd", x, p[n]).astype("bfloat16") for n in "qkv")
            options = (
                {"bias": p["bias"].astype(q.dtype)}
                if has_bias
                else {"query_seq_lengths": batch["n"]}
            )
            out = jax.nn.dot_product_attention(
                q, k, v, is_causal=True, implementation="cudnn", **options
            )
            x = x + jnp.einsum("bthd,hdm->btm", out, p["o"])
        return (x**2).mean()

    shapes = {"q": (8, 4, 8), "k": (8, kv_heads, 8), "v": (8, kv_heads, 8), "o": (4, 8, 8)}
    shapes["bias"] = (1, 4, 6, 6)
    params = [{n: normal(*s, seed=ord(n[0]) + i) / 3 for n, s in shapes.items()} for i in range(2)]
    fn, args = gradient_step(loss_fn), (params, {"x": normal(8, 6, 8), "n": np.full(8, 6, "int32")})
    wanted, shardings = jax.jit(fn)(*args), {"*.q": P(None, "tp")} if "tp" in axes else None
    cudnn_stand_in.CALLS.clear()
    strategy = {"pipeline": {"accumulate_steps": 2}}
    step = ap.parallelize(fn, ap.make_mesh(**axes), strategy=strategy, shardings=shardings)
    assert_same(step(*args), wanted, 2e-2)
    assert {(shape[0], shape[2]) for _, shape, *_ in cudnn_stand_in.CALLS} == {local}
    assert not step.plan(*args).fallbacks


def test_the_gpu_benchmark_runs_at_a_small_size(monkeypatch, capsys):
    cudnn_stand_in.install(monkeypatch)
    for part in (gpu_parts.kernels, gpu_parts.step):
        part(PlainLlama(1, 16, 32, 2, 1, 64), 256)
    printed = capsys.readouterr().out
    assert "with cudnn" in printed and "cuDNN by hand" in printed and "jax.jit" in printed


def test_tiles_leave_a_kernels_queries_whole(monkeypatch, as_tpu):
    """A tile of the queries would be masked as if it began at position 0."""
    monkeypatch.setattr(libraries, "_IS_INTERPRETED", True)

    def loss_fn(params, batch):
        q, k, v = (jnp.einsum("btm,mhd->bthd", batch, params[name]) for name in "qkv")
        return (jax.nn.dot_product_attention(q, k, v, is_causal=True).sum(2) ** 2).mean()

    params = {n: normal(8, 2 if n == "q" else 1, 32, seed=ord(n)) / 5 for n in "qkv"}
    fn, args = gradient_step(loss_fn), (params, normal(1, 2048, 8))
    step = ap.parallelize(fn, ap.make_mesh(dp=1), strategy={"build": {"tile": True}})
    assert_same(step(*args), jax.jit(fn)(*args))
    assert "with splash" in step.plan(*args).rewrites[0].what
    boxes = [op for op in step.plan(*args)._execution.program.walk() if "box" in op.params]
    assert [op.inputs[0].shape[-2] for op in boxes] == [2048, 2048]
