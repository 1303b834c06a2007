"""The passes over dense layers, norms and convolutions."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

import autopar as ap
from models.resnet import Block, ResNetConfig
from tests.oracle import assert_same, normal
from tests.rewrites.rewrites import assert_rewrites, linen, residual_bytes, with_gradients

X, Y, W, B = normal(4, 8, 8), normal(4, 8, 8, seed=1), normal(8, 8) / 3, normal(8)
IMAGES = normal(8, 6, 6, 4)
GEMM, ADD_ACT, AUTO = "fuse_gemm_epilogue", "fuse_elewise_add_act_ops", "enable_auto_fusion"
BN_FLAGS = "fuse_bn_act_ops fuse_bn_add_act_ops"


def compact(fn):
    return type("Layer", (nn.Module,), {"__call__": nn.compact(lambda self, *xs: fn(*xs))})()


def layer(fn, *inputs, **options):
    return linen(compact(fn), *inputs, **options)


def gated(x, flip=1):
    gate, value = jnp.split(nn.Dense(16)(x), 2, -1)[::flip]
    return nn.silu(gate) * value


def norm(x):
    return nn.BatchNorm(use_running_average=False)(x)


def block(features=4, stride=1, train=True):
    return training(lambda x: Block(ResNetConfig((1,), 4, 2), features, stride)(x, train))


def training(fn):
    return layer(fn, IMAGES, mutable=["batch_stats"])


def nnx_case():
    graph, state = nnx.split(
        nnx.Sequential(
            nnx.LayerNorm(8, rngs=nnx.Rngs(0)), nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.gelu
        )
    )
    return lambda state, x, y: nnx.merge(graph, state)(x + y), (state, X, Y)


def with_sum(h, normalise):
    return normalise(h) * h


FIRING = {
    "dense and gelu": (
        lambda: layer(lambda x: nn.gelu(nn.Dense(8)(x)), X),
        GEMM,
        ["matmul, bias and gelu_tanh"],
    ),
    "nnx": (nnx_case, f"{GEMM} {ADD_ACT}", ["matmul, bias", "add and layer norm"]),
    "bias and exact gelu": (
        lambda: layer(lambda x: nn.gelu(nn.Dense(8)(x), False), X),
        ADD_ACT,
        ["add and gelu"],
    ),
    "swiglu": (lambda: layer(gated, X), ADD_ACT, ["add and swiglu"]),
    "layer norm": (
        lambda: layer(lambda x, y: with_sum(x + y, nn.LayerNorm()), X, Y),
        ADD_ACT,
        ["add and layer"],
    ),
    "norm of two axes": (
        lambda: layer(
            lambda x, y: nn.LayerNorm(reduction_axes=(1, 2), use_bias=False)(x + y), X, Y
        ),
        ADD_ACT,
        ["add and layer"],
    ),
    "rms norm": (
        lambda: layer(lambda x, y: nn.RMSNorm()(x + y) + x, X, Y),
        ADD_ACT,
        ["add and RMS"],
    ),
    "equinox norm": (
        lambda: (lambda x, y: jax.vmap(eqx.nn.LayerNorm(8))(x + y), (X[0], Y[0])),
        ADD_ACT,
        ["add and layer"],
    ),
    "chain": (
        lambda: layer(lambda x: nn.gelu(nn.Dense(8)(x)) * x, X),
        AUTO,
        ["10 elementwise ops"],
    ),
    "bn and relu": (
        lambda: training(lambda x: nn.relu(norm(x))),
        BN_FLAGS,
        ["batch norm and relu"],
    ),
    "basic block": (block, BN_FLAGS, ["batch norm and relu", "batch norm, add and relu"]),
    "residual unit": (block, "fuse_resunit", ["a residual unit"]),
    "convolved shortcut": (lambda: block(8, 2), f"fuse_resunit {BN_FLAGS}", ["a residual unit"]),
    "depthwise": (
        lambda: layer(lambda x: nn.Conv(4, (3, 3), feature_group_count=4)(nn.relu(x)), IMAGES),
        "fuse_relu_depthwise_conv",
        ["relu and depthwise"],
    ),
}


@pytest.mark.parametrize("name", FIRING)
@pytest.mark.wide(4)
def test_it_fires_and_keeps_less_for_the_backward_pass(name):
    make, flags, expected = FIRING[name]
    fn, args = make()
    assert residual_bytes(assert_rewrites(fn, args, flags, expected), *args) < residual_bytes(
        fn, *args
    )


def test_bfloat16_layers():
    def fn(x, y):
        return nn.relu(nn.Dense(8, dtype=x.dtype)(nn.LayerNorm(dtype=x.dtype)(x + y)))

    inputs = X.astype(jnp.bfloat16), Y.astype(jnp.bfloat16)
    assert_rewrites(*layer(fn, *inputs), ADD_ACT, ["add and layer", "add and relu"], 2e-2)


def test_float32_maths_after_a_16_bit_add_keeps_its_digits():
    x, y = (jnp.asarray(np.round(v * 8), "float16") for v in (X, Y))
    cases = (
        layer(lambda x, y: nn.LayerNorm()(x + y), x, y),
        (lambda x, y: nn.silu((x + y).astype("float32")), (x, y)),
    )
    for fn, args in cases:
        built = ap.apply_build_strategy(fn, {ADD_ACT: True})
        assert built.report(*args)
        assert_same(built(*args), fn(*args))


def test_sibling_matmuls_become_one():
    def projections(x):
        return nn.DenseGeneral((2, 4))(x) * nn.DenseGeneral((2, 4))(x) + nn.DenseGeneral((2, 4))(x)

    fn, args = layer(projections, X)
    built = assert_rewrites(fn, args, GEMM, ["3 matmuls of one input"])
    assert str(jax.make_jaxpr(built)(*args)).count("dot_general") == 1


@pytest.mark.parametrize("flag", [*BN_FLAGS.split(), "fuse_resunit"])
def test_stored_statistics_fold_into_the_convolution(flag):
    assert_rewrites(*block(8, 2, train=False), flag, ["a stored batch norm, folded"] * 3)


@jax.custom_jvp
def relu(x):
    return jnp.maximum(x, 0)


relu.defjvps(lambda dx, out, x: dx)


def crossed_norm(x, y):
    h = x[0] + y[0]
    centred = h - h.mean(-1)
    return centred * jax.lax.rsqrt((centred**2).mean(-1) + 1e-5)


def near_gelu(h):
    return h * (0.5 * (1 + jnp.tanh(0.7978846 * (h + 0.045 * h**3))))


def unbiased_norm(h):
    return (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True, ddof=1) + 1e-5)


NEAR_MISSES = {
    "a matmul that is used again": (lambda: (lambda x: nn.relu((h := x @ W) + B) + h, (X,)), GEMM),
    "siblings with few rows": (lambda: (lambda x: (x @ W) * (x @ W.T), (X[0, :2],)), GEMM),
    "a weight made by its sibling": (lambda: (lambda x: x @ (x @ W), (X[0],)), GEMM),
    "siblings of a rounded input": (
        lambda: (lambda x: x @ W - x.astype("float16").astype("float32") @ W, (X,)),
        GEMM,
    ),
    "an integer kernel": (
        lambda: (
            lambda x: (
                (
                    jax.lax.conv(x, x[:6], (1, 1), "SAME", preferred_element_type=np.float32)
                    - B[:6, None, None]
                )
                * B[:6, None, None]
            ),
            (IMAGES.astype("int8"),),
        ),
        BN_FLAGS,
    ),
    "a sum that is used again": (lambda: (lambda x: with_sum(x + B, nn.relu), (X,)), ADD_ACT),
    "a relu with another derivative": (
        lambda: (lambda x: relu(x @ W + B), (X,)),
        f"{GEMM} {ADD_ACT}",
    ),
    "a maximum, whose gradient at 0 differs": (
        lambda: (lambda x: jnp.maximum(x + B, 0), (X,)),
        ADD_ACT,
    ),
    "nearly gelu": (lambda: (lambda x: near_gelu(x + B), (X,)), ADD_ACT),
    "a gate on the second half": (lambda: layer(lambda x: gated(x, -1), X), ADD_ACT),
    "statistics on the wrong axis": (lambda: (crossed_norm, (X, Y)), ADD_ACT),
    "an unbiased variance": (lambda: (lambda x, y: unbiased_norm(x + y), (X, Y)), ADD_ACT),
    "a linear chain": (lambda: (lambda x, y: 2 * (x + y) - x, (X, Y)), AUTO),
    "a layer norm": (lambda: layer(lambda x: nn.relu(nn.LayerNorm()(x)), IMAGES), BN_FLAGS),
    "a norm that is used again": (lambda: training(lambda x: with_sum(norm(x), nn.relu)), BN_FLAGS),
    "an add that is used again": (
        lambda: training(lambda x: with_sum(norm(x) + x, nn.relu)),
        BN_FLAGS,
    ),
    "a unit without a convolution": (
        lambda: training(lambda x: nn.relu(norm(x) + x)),
        "fuse_resunit",
    ),
    "a convolution that is used again": (
        lambda: layer(lambda x: with_sum(nn.Conv(4, (1, 1))(x), nn.BatchNorm(True)), IMAGES),
        BN_FLAGS,
    ),
    "a dense convolution": (
        lambda: layer(lambda x: nn.Conv(4, (3, 3))(nn.relu(x)), IMAGES),
        "fuse_relu_depthwise_conv",
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_it_declines(name):
    make, flags = NEAR_MISSES[name]
    fn, args = make()
    assert not ap.apply_build_strategy(fn, dict.fromkeys(flags.split(), True)).report(*args)


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.wide(2)
def test_sync_batch_norm_gives_the_whole_batchs_statistics(where, is_fast):
    def net(x):
        return nn.LayerNorm()(nn.relu(nn.BatchNorm(False, use_fast_variance=is_fast)(x)))

    whole, args = training(net)
    strategy = {"sync_batch_norm": is_fast or "dp", "fuse_bn_act_ops": True}

    def part(variables, x):
        y, stats = whole(variables, x)
        return y, jax.lax.pmean(stats, "dp")

    def mapped(fn):
        return jax.shard_map(
            fn, mesh=ap.make_mesh(dp=4).to_jax(), in_specs=(P(), P("dp")), out_specs=(P("dp"), P())
        )

    built = ap.apply_build_strategy(mapped(part), strategy)
    assert [found.flag for found in built.report(*args)][-2:] == [*strategy]
    assert ap.apply_build_strategy(built, strategy).report(*args) == built.report(*args)
    built = built if where == "outside" else mapped(ap.apply_build_strategy(part, strategy))
    assert_same(jax.jit(with_gradients(built))(*args), jax.jit(with_gradients(whole))(*args), 2e-5)
    assert not np.allclose(jax.jit(mapped(part))(*args)[0], whole(*args)[0], atol=1e-2)


def test_sync_batch_norm_needs_its_axis():
    fn, args = training(norm)
    with pytest.raises(ap.StrategyError, match=r"test_layers.py:\d+: sync_batch_norm='dp'"):
        ap.apply_build_strategy(fn, {"sync_batch_norm": "dp"})(*args)


def test_a_batch_norm_that_cannot_be_synchronised_is_refused():
    fn, args = training(lambda x: nn.BatchNorm(False)(x, mask=x > -1))
    mesh = ap.make_mesh(dp=2).to_jax()
    mapped = jax.shard_map(
        lambda *xs: fn(*xs)[0], mesh=mesh, in_specs=(P(), P("dp")), out_specs=P("dp")
    )
    with pytest.raises(ap.StrategyError, match=r"test_layers.py:\d+: this mean over the batch"):
        ap.apply_build_strategy(mapped, {"sync_batch_norm": True})(*args)
