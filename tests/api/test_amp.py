"""`ap.amp` and loss scaling."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autopar as ap
from models.llama import Llama, LlamaConfig
from tests.oracle import (
    assert_same,
    gradient_step,
    mlp,
    mlp_loss,
    normal,
    parallel,
    relative_error,
    sgd_step,
)


def dtypes(fn, *args, of="dot_general"):
    """The dtype of the last operand of each such op, in order."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == of:
                yield eqn.invars[-1].aval.dtype.name
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fn)(*args)))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(ap.gather(tree))])


def llama():
    model = Llama(LlamaConfig(vocab_size=64, width=32, depth=2, heads=4, kv_heads=2, hidden=64))
    tokens = np.random.default_rng(0).integers(64, size=(8, 9), dtype=np.int32)

    def loss_fn(params, batch):
        logits = model.apply({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    return loss_fn, jax.jit(model.init)(jax.random.key(0), tokens)["params"], tokens


@pytest.mark.parametrize(
    ("dtype", "level", "rtol"),
    [("bfloat16", "o1", 2e-2), ("bfloat16", "o2", 2e-2), ("float16", "o1", 2e-3)],
)
@pytest.mark.wide(4)
def test_gradients_are_float32_and_within_rounding(dtype, level, rtol):
    loss_fn, *args = llama()
    mixed = ap.amp(loss_fn, dtype, level=level)
    assert set(dtypes(jax.grad(mixed), *args)) == {dtype}
    assert {*dtypes(mixed, *args, of="exp"), *dtypes(mixed, *args, of="rsqrt")} == {"float32"}
    found, expected = (jax.jit(gradient_step(fn))(*args) for fn in (mixed, loss_fn))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"float32"}
    assert 0 < relative_error(flat(found[1]), flat(expected[1])) < rtol


def test_the_result_is_shardable_and_keeps_its_names():
    loss_fn, *args = llama()
    options = {"cuts": ["layers_1"]}
    step = parallel(gradient_step(ap.amp(loss_fn)), 2, options=options, pp=2, dp=2, tp=2)
    ap.check(step, *args, rtol=2e-2)
    assert not step.plan(*args).fallbacks


def test_lists_take_primitives_and_scopes():
    loss_fn, *args = llama()
    assert dtypes(ap.amp(loss_fn, custom_black_list=["lm_head"]), *args)[-2:] == [
        "bfloat16",
        "float32",
    ]
    assert set(dtypes(ap.amp(loss_fn, custom_black_list="dot_general"), *args)) == {"float32"}
    assert set(dtypes(ap.amp(loss_fn, custom_white_list=["rsqrt"]), *args, of="rsqrt")) == {
        "bfloat16"
    }
    with pytest.raises(ap.StrategyError, match="Did you mean 'lm_head'"):
        dtypes(ap.amp(loss_fn, custom_black_list=["lmhead"]), *args)
    with pytest.raises(ap.StrategyError, match="'scan', which cannot run in 16 bits"):
        dtypes(ap.amp(loss_fn, custom_white_list=["scan"]), *args)


def test_o2_also_lowers_what_has_one_low_operand():
    found = [dtypes(ap.amp(mlp_loss, level=level), *mlp(1), of="tanh") for level in ("o1", "O2")]
    assert found == [["float32"], ["bfloat16"]]


def layer(x, w):
    return jax.nn.relu(x @ w)


@pytest.mark.parametrize(
    "apply",
    [
        lambda ws, x: jax.lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0],
        lambda ws, x: jax.lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, ws)[0],
        lambda ws, x: jax.checkpoint(layer)(jax.jit(layer)(x, ws[0]), ws[1]),
        lambda ws, x: jax.lax.cond(x.sum() > 0, lambda: x @ ws[0], lambda: 2 * x @ ws[1]),
        lambda ws, x: jax.vmap(layer, (None, 0))(x, ws),
    ],
    ids=["scan", "scan of checkpoint", "jit and checkpoint", "cond", "vmap"],
)
@pytest.mark.wide(2)
def test_matmuls_inside_calls_and_control_flow(apply):
    def loss_fn(ws, x):
        return (apply(ws, x) ** 2).mean()

    args, mixed = (normal(2, 16, 16) / 4, normal(8, 16)), ap.amp(loss_fn, "float16")
    assert set(dtypes(jax.grad(mixed), *args)) == {"float16"}
    assert relative_error(jax.grad(mixed)(*args), jax.grad(loss_fn)(*args)) < 2e-3


def test_a_while_loop_and_arguments_that_are_no_arrays():
    def power(w, x, *, times, label):
        return jax.lax.while_loop(lambda c: c[0] < times, lambda c: (c[0] + 1, c[1] @ w), (0, x))[
            1
        ], label

    w, x = normal(4, 4), normal(2, 4)
    found, label = ap.amp(power)(w, x, times=2, label="kept")
    assert label == "kept" and 0 < relative_error(found, x @ w @ w) < 2e-2


def test_a_custom_gradient_is_kept():
    @jax.custom_vjp
    def reverse(x):
        return x

    reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    grad = jax.grad(ap.amp(lambda w: reverse(np.ones((1, 2), "f") @ w).sum()))(jnp.ones((2, 1)))
    np.testing.assert_array_equal(grad, [[-1], [-1]])


@pytest.mark.parametrize("level", ["o1", "o2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_masks_and_angles_keep_their_digits(dtype, level):
    def fn(x, mask):
        scores, lowest = x @ x.T, jnp.finfo(jnp.float32).min
        chosen = jax.nn.softmax(jnp.where(mask, scores, lowest))
        added = jax.nn.softmax(scores + (1 - mask) * lowest)
        return chosen, added, jnp.arange(5000.0)[:, None] @ x[:1, :1]

    args = normal(4, 8), np.zeros((4, 4), np.float32)
    assert_same(ap.amp(fn, dtype, level=level)(*args), fn(*args), 1e-6)


@pytest.mark.parametrize("level", ["o1", "o2"])
def test_float16_loses_no_square_scalar_or_stored_mask(level):
    mask, x = jnp.full((4, 16), -1e9), normal(4, 16)

    def fn(w, tiny):
        h = x @ w
        return h * jax.lax.rsqrt((h * h).mean()), h * tiny, jax.nn.softmax(x @ (w / 1e3) + mask)

    args = normal(16, 16) * 100, np.float32(1e-9)
    assert_same(jax.jit(ap.amp(fn, "float16", level=level))(*args), jax.jit(fn)(*args), 2e-3)


def test_nnx_objects_are_updated_in_place():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    def loss_fn(model, x):
        return jnp.sin(model(x)).mean()

    models, x = [make(), make()], normal(16, 8)
    for _ in range(2):
        grads = [
            nnx.grad(fn)(m, x) for fn, m in zip((ap.amp(loss_fn), loss_fn), models, strict=True)
        ]
    assert relative_error(*map(flat, grads)) < 2e-2
    stats = [flat(nnx.state(model, nnx.BatchStat)) for model in models]
    assert relative_error(*stats) < 1e-3 and np.any(stats[0][:8] != 0)


def test_an_overflow_on_one_stage_skips_the_update_on_all():
    tx = ap.with_loss_scaling(
        optax.adam(0.1), init_loss_scaling=8, incr_every_n_steps=2, decr_ratio=0.5
    )

    def train(params, opt_state, spike, batch):
        def loss_fn(params):
            return ap.amp(mlp_loss, "float16")(params, batch) + spike * params[0]["b"].sum()

        grads = jax.grad(lambda params: loss_fn(params) * opt_state.scale)(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    (params, batch), step, scales = mlp(), parallel(train, 2, pp=4, dp=2), []
    opt_state = tx.init(params)
    for spike in [0, 0, 3e38, 3e38, 3e38, 0]:
        before = flat((params, opt_state.inner_state))
        params, opt_state = step(params, opt_state, np.float32(spike), batch)
        assert (flat((params, opt_state.inner_state)) == before).all() == bool(spike)
        scales.append(float(opt_state.scale))
    assert scales == [8, 16, 16, 8, 8, 8] and opt_state.skipped == 3
    assert params[0]["w"].sharding.device_set.isdisjoint(params[3]["w"].sharding.device_set)


def test_a_static_scale_stays_and_is_divided_out():
    tx = ap.with_loss_scaling(optax.sgd(1.0), init_loss_scaling=4, use_dynamic_loss_scaling=False)
    state = tx.init(jnp.zeros(1))
    for _ in range(3):
        _, state = tx.update(jnp.array([np.inf]), state)
    assert state.scale == 4 and tx.update(jnp.array([8.0]), state)[0] == -2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ap.Amp(dtype="float8"), "Unknown dtype 'float8'"),
        (lambda: ap.Amp(incr_ratio=3), 'incr_ratio needs dtype="float16"'),
        (lambda: ap.Amp(dtype=jnp.float16, decr_ratio=2), "between 0 and 1, but is 2"),
        (lambda: ap.Amp(custom_white_list=["exp"], custom_black_list=["exp"]), "Keep it in one"),
        (lambda: ap.GradientMerge(k_steps=0), "k_steps must be a positive integer"),
        (lambda: ap.amp(mlp_loss, "float16", init_loss_scaling=2), "ap.with_loss_scaling"),
        (lambda: ap.with_loss_scaling(optax.sgd(1), level="o2"), "See ap.amp"),
        (lambda: ap.parallelize(sgd_step, strategy={"amp": {}}), r"ap\.amp\(loss_fn"),
        (
            lambda: ap.parallelize(sgd_step, strategy={"gradient_merge": {"k_steps": 4}}),
            r"optax.MultiSteps\(tx, 4",
        ),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ap.AutoparError, match=message):
        make()
