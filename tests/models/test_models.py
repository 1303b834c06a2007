"""The models' numbers. expected.json names the library versions that produced it."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from models.gpt2 import GPT2, GPT2Config, load_gpt2
from models.hub import load_tokenizer
from models.llama import Llama, LlamaConfig, load_llama
from tests.models.checkpoints import TINY, TOKENS, VOCAB, gpt2, llama
from tests.models.record import PROMPT, PUBLISHED

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
GPT2_CONFIG = GPT2Config(vocab_size=VOCAB, max_length=8, width=12, depth=1, heads=3)
LLAMA_CONFIG = LlamaConfig(vocab_size=VOCAB, width=24, depth=1, heads=6, kv_heads=2, hidden=20)

call_gpt2 = nnx.jit(lambda model, tokens: model(tokens))
call_llama = jax.jit(Llama.apply, static_argnums=0)


def load(name, source, **options):
    """A function from tokens to logits."""
    if "gpt2" in name:
        return functools.partial(call_gpt2, load_gpt2(source, **options))
    model, params = load_llama(source, **options)
    return functools.partial(call_llama, model, {"params": params})


def assert_matches_transformers(name, folder):
    np.testing.assert_allclose(load(name, folder)(TOKENS)[:, -1], EXPECTED[name], atol=2e-5)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", TINY)
def test_tiny_checkpoint_matches_transformers(name, shards, tmp_path):
    assert_matches_transformers(name, TINY[name]().write(tmp_path, shards))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_checkpoint_matches_transformers(name):
    tokens = load_tokenizer(name).encode(PROMPT)
    assert tokens == EXPECTED[name]["tokens"]
    logits = load(name, name)(jnp.array([tokens]))[0]
    assert logits.argmax(-1).tolist() == EXPECTED[name]["predicted"]
    np.testing.assert_allclose(logits.max(-1), EXPECTED[name]["top"], atol=2e-3)


def test_gpt2_loads_without_prefix_and_with_redundant_tensors(tmp_path):
    checkpoint = gpt2()
    tensors = {k.removeprefix("transformer."): v for k, v in checkpoint.tensors.items()}
    tensors["h.0.attn.bias"] = np.tri(8, dtype=bool)[None, None]
    tensors["lm_head.weight"] = tensors["wte.weight"]
    checkpoint.tensors = tensors
    assert_matches_transformers("gpt2", checkpoint.write(tmp_path))


def test_llama_reads_theta_from_rope_parameters(tmp_path):
    checkpoint = llama()
    theta = checkpoint.config.pop("rope_theta")
    checkpoint.config["rope_parameters"] = {"rope_type": "default", "rope_theta": theta}
    assert_matches_transformers("llama", checkpoint.write(tmp_path))


@pytest.mark.parametrize("options", [{}, {"param_dtype": jnp.bfloat16}])
def test_llama_casts_bfloat16_files(options, tmp_path):
    checkpoint = llama()
    checkpoint.tensors = {k: v.astype(jnp.bfloat16) for k, v in checkpoint.tensors.items()}
    _, params = load_llama(checkpoint.write(tmp_path), **options)
    assert all(x.dtype == options.get("param_dtype", jnp.float32) for x in jax.tree.leaves(params))
    stored = checkpoint.tensors["lm_head.weight"]
    np.testing.assert_array_equal(params["lm_head"]["kernel"], stored.T)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_token_changes_only_later_logits_of_its_own_example(name, tmp_path):
    model = load(name, TINY[name]().write(tmp_path))
    edited = TOKENS.copy()
    edited[0, 3] += 1
    changed = np.any(np.asarray(model(TOKENS)) != np.asarray(model(edited)), axis=-1)
    np.testing.assert_array_equal(changed, [[0, 0, 0, 1, 1, 1], [0] * 6])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_bfloat16_compute_gives_nearby_float32_logits(name, tmp_path):
    logits = load(name, TINY[name]().write(tmp_path), dtype=jnp.bfloat16)(TOKENS)
    assert logits.dtype == jnp.float32
    assert 1e-4 < np.abs(np.asarray(logits)[:, -1] - EXPECTED[name]).max() < 0.2


def test_loaded_gpt2_drops_out_only_in_training(tmp_path):
    model = load_gpt2(gpt2().write(tmp_path), dropout=0.5)
    assert not np.allclose(call_gpt2(model, TOKENS), call_gpt2(model, TOKENS))
    model.eval()
    np.testing.assert_allclose(call_gpt2(model, TOKENS)[:, -1], EXPECTED["gpt2"], atol=2e-5)


def test_gpt2_initialisation_scales_residual_projections_by_depth():
    config = dataclasses.replace(GPT2_CONFIG, width=48, depth=2)
    model = GPT2(config, rngs=nnx.Rngs(0))
    block = model.blocks[1]
    layers = [block.attn.qkv, block.mlp.up, block.attn.proj, block.mlp.down]
    deviations = [np.std(np.asarray(layer.kernel[...])) for layer in layers]
    np.testing.assert_allclose(deviations, [0.02, 0.02, 0.01, 0.01], rtol=0.1)
    assert not jax.tree.leaves(nnx.state(model, nnx.Not(nnx.Param)))


def test_gpt2_refuses_more_tokens_than_positions(tmp_path):
    with pytest.raises(ValueError, match=r"length 9.*max_length=8"):
        load_gpt2(gpt2().write(tmp_path))(np.zeros((1, 9), int))


@pytest.mark.parametrize(
    ("config", "field", "value"),
    [
        (GPT2_CONFIG, "heads", 5),
        (GPT2_CONFIG, "heads", 0),
        (GPT2_CONFIG, "dropout", 1.0),
        (LLAMA_CONFIG, "width", 18),
        (LLAMA_CONFIG, "kv_heads", 4),
        (LLAMA_CONFIG, "depth", 0),
        (LLAMA_CONFIG, "head_width", 3),
        (LLAMA_CONFIG, "window", 0),
        (LLAMA_CONFIG, "biases", ("query",)),
        (LLAMA_CONFIG, "full_layers", (1,)),
    ],
)
def test_impossible_config_is_refused(config, field, value):
    with pytest.raises(ValueError, match=re.escape(f"{field}={value}")):
        dataclasses.replace(config, **{field: value})
