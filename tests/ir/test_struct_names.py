import sys

import jax
import jax.numpy as jnp
import pytest

import autopar as ap
from tests import zoo
from tests.oracle import gradient_step, mlp, mlp_apply, mlp_loss, normal, parallel

PARAMS, BATCH = mlp(depth=3)


def matmul_names(loss_fn, params=PARAMS, batch=BATCH, role="forward"):
    """As they stand after every pass, over both stages."""
    plan = parallel(gradient_step(loss_fn), 2, pp=2, dp=2).plan(params, batch)
    ops = [op for rank in (0, 2) for op in plan.program(rank).ops]
    assert all(op.struct_name.startswith("/") and op.struct_name.endswith("/") for op in ops)
    return [op.struct_name for op in ops if op.name == "dot_general" and op.role == role]


@ap.name_struct("Block")
def block(layer, x):
    with ap.name_struct("Attention"):
        return mlp_apply([layer], x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_repeats_are_numbered_afresh_in_each_trace(wrap):
    wrapped = wrap(block)

    def loss_fn(params, batch):
        x = batch["x"]
        with jax.named_scope("GPT"):
            for layer in params:
                x = wrapped(layer, x)
        return x.sum()

    expected = [f"/GPT/{name}/Attention/" for name in ("Block", "Block_1", "Block_2")]
    assert matmul_names(loss_fn) == matmul_names(loss_fn) == expected
    backward = matmul_names(loss_fn, role="backward")
    assert sorted(backward) == [expected[i] for i in (0, 1, 1, 2, 2)]


def test_repeats_are_counted_for_each_parent():
    scope = ap.name_struct("A")

    def loss_fn(params, batch):
        with scope:
            x = block(params[0], batch["x"])
        with scope, scope:
            return block(params[2], block(params[1], x)).sum()

    names = [name.removesuffix("/Attention/") for name in matmul_names(loss_fn)]
    assert names == ["/A/Block", "/A_1/A/Block", "/A_1/A/Block_1"]


@pytest.mark.parametrize("prefix", ["", " ", "a/b", None])
def test_a_bad_prefix(prefix):
    with pytest.raises(ap.AutoparError, match="not empty"):
        ap.name_struct(prefix)


def test_plain_pytrees_are_named_by_their_weights():
    assert matmul_names(mlp_loss) == [f"/params_{i}/" for i in range(3)]
    cast = lambda p, b: mlp_loss(jax.tree.map(lambda w: w.astype(jnp.bfloat16), p), b)  # noqa: E731
    assert matmul_names(cast) == [f"/params_{i}/" for i in range(3)]


def operation(fn, *args):
    """Runs `fn` in a scope of its own name, as torchax runs each op of PyTorch."""
    return jax.named_call(fn)(*args)


def test_torchaxs_scopes_give_way_to_the_weights(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchax", sys)

    def loss_fn(params, batch):
        x = batch["x"]
        for layer in params:
            x = operation(
                jnp.tanh, operation(jnp.add, operation(jnp.dot, x, layer["w"]), layer["b"])
            )
        return x.sum()

    assert matmul_names(loss_fn) == [f"/params_{i}/" for i in range(3)]
    plan = parallel(gradient_step(loss_fn), 2, options={"cuts": ["params.1"]}, pp=2).plan(
        PARAMS, BATCH
    )
    assert "params_1-2" in str(plan)


def test_scopes_around_several_lines_stay_even_if_most_have_no_matmul(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchax", sys)

    def loss_fn(params, batch):
        x = batch["x"]
        for layer in params:
            with jax.named_scope("Dense"):
                x = x @ layer["w"]
                x = x + layer["b"]
            x = operation(jnp.sin, operation(jnp.tanh, x))
        return x.sum()

    assert matmul_names(loss_fn) == ["/Dense/", "/Dense_1/", "/Dense_2/"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nnx_gpt", ["/params/blocks_3/attn/qkv/", "/params/blocks_3/attn/", "/params/wte/"]),
        ("equinox_transformer", ["/params/layers_2/attn/", "/params/layers_2/mlp/layers_1/"]),
        ("linen_llama", ["/Llama/layers_1/q_proj/", "/Llama/layers_1/", "/Llama/lm_head/"]),
        ("linen_remat", ["/LanguageModel/CheckpointBlock_3/attn/query/"]),
    ],
)
@pytest.mark.wide(4)
def test_frameworks(name, expected):
    case = zoo.CASES[name]()
    assert set(expected) <= set(matmul_names(case.loss_fn, case.params, case.batch))


def test_a_checkpoint_inside_scopes_has_the_same_names_in_backward():
    def loss_fn(params, batch):
        with ap.name_struct("GPT"):
            for w in params:
                with ap.name_struct("Block"):
                    batch = jax.checkpoint(lambda w, x: jnp.tanh(x @ w))(w, batch)
        return jnp.square(batch).sum()

    plan = parallel(gradient_step(loss_fn)).plan([normal(4, 4)] * 2, normal(4, 4))
    found = {op.struct_name for op in plan.program(0).ops if op.name == "dot_general"}
    assert found == {"/GPT/Block/", "/GPT/Block_1/"}
