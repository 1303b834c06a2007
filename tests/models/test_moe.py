import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.moe import Experts, MoE, MoEConfig

CONFIG = MoEConfig(vocab_size=16, width=8, depth=2, heads=2, hidden=12, experts=4)
TOKENS = np.random.default_rng(0).integers(16, size=(2, 8))


def random_like(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda s: rng.normal(0, 0.5, s.shape).astype(s.dtype), shapes)


def token_by_token(params, x, top_k, capacity):
    """The experts' output, the balance loss and the number of dropped choices."""
    experts = len(params["up"])
    output, losses, dropped = np.zeros_like(x), [], 0
    for b, sequence in enumerate(x):
        asked, total_probs = np.zeros(experts), np.zeros(experts)
        for t, token in enumerate(sequence):
            probs = np.exp(token @ params["router"]["kernel"])
            probs /= probs.sum()
            total_probs += probs
            choices = np.argsort(-probs)[:top_k]
            for e in choices:
                asked[e] += 1
                if asked[e] > capacity:
                    dropped += 1
                    continue
                h = token @ params["up"][e]
                h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
                gate = probs[e] / probs[choices].sum() if top_k > 1 else probs[e]
                output[b, t] += gate * h @ params["down"][e]
        losses.append(experts * (asked / asked.sum()) @ (total_probs / len(sequence)))
    return output, np.mean(losses), dropped


@pytest.mark.parametrize(
    ("top_k", "factor", "capacity", "drops"),
    [(1, 1.0, 2, True), (2, 0.6, 3, True), (2, 9, 8, False)],
)
def test_experts_match_a_loop_over_tokens(top_k, factor, capacity, drops):
    config = dataclasses.replace(CONFIG, top_k=top_k, capacity_factor=factor)
    layer = Experts(config)
    x = np.random.default_rng(1).normal(size=(3, 8, 8)).astype(np.float32)
    variables = random_like(jax.eval_shape(layer.init, jax.random.key(0), x))
    with jax.default_matmul_precision("highest"):
        output, loss = jax.jit(layer.apply)(variables, x)
    expected, expected_loss, dropped = token_by_token(variables["params"], x, top_k, capacity)
    assert config.capacity(8) == capacity
    assert (dropped > 0) == drops
    np.testing.assert_allclose(output, expected, atol=2e-5)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)


def test_logits_ignore_later_tokens_and_other_sequences_even_when_experts_overflow():
    model = MoE(dataclasses.replace(CONFIG, capacity_factor=0.5))
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), TOKENS))
    apply = jax.jit(model.apply)
    changed = (TOKENS + 1) % 16
    changed[1, :5] = TOKENS[1, :5]
    before, after = (np.asarray(apply(variables, tokens)[0]) for tokens in (TOKENS, changed))
    np.testing.assert_allclose(before[1, :5], after[1, :5], atol=1e-6)
    assert not np.allclose(before[1, 5], after[1, 5])


def test_a_top_1_router_learns_from_the_logits_in_bfloat16():
    model = MoE(dataclasses.replace(CONFIG, depth=1, top_k=1, dtype=jnp.bfloat16))
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), TOKENS))
    logits, loss = jax.eval_shape(model.apply, variables, TOKENS)
    assert (logits.shape, logits.dtype, loss.dtype) == ((2, 8, 16), jnp.float32, jnp.float32)
    grads = jax.jit(jax.grad(lambda v: model.apply(v, TOKENS)[0].var()))(variables)
    assert np.abs(grads["params"]["layers_0"]["experts"]["router"]["kernel"]).max() > 1e-4


@pytest.mark.parametrize(("name", "value"), [("top_k", 5), ("capacity_factor", 0), ("heads", 3)])
def test_bad_sizes_are_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}={value}"):
        dataclasses.replace(CONFIG, **{name: value})
