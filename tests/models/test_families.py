"""Llama 3, Mistral, Qwen and Gemma 3: their configs, and their logits against transformers'."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models import families, hub
from models.llama import Llama, load_llama, open_llama, save_llama
from models.llama_config import RopeScaling
from tests.models.checkpoints import (
    FAMILIES,
    LLAMA3_ROPE,
    LONG_TOKENS,
    SEGMENTS,
    Checkpoint,
    gemma3,
)
from tests.models.record import sampled
from tests.oracle import assert_same

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
FULL, WINDOWED = "full_attention", "sliding_attention"

call = jax.jit(Llama.apply, static_argnums=0)
decode = jax.jit(Llama.decode, static_argnums=0)


def config_of(options, folder):
    (folder / "config.json").write_text(json.dumps(options))
    return families.read_config(families.text_config(folder))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.wide(2)
def test_padded_and_packed_documents_match_transformers(name, tmp_path):
    model, params = load_llama(FAMILIES[name]().write(tmp_path))
    logits = np.asarray(call(model, {"params": params}, LONG_TOKENS, segments=SEGMENTS))
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(sampled(logits[SEGMENTS != 0]), EXPECTED[name], atol=2e-5)
    whole = call(model, {"params": params}, LONG_TOKENS[0])
    np.testing.assert_allclose(whole, logits[0], atol=2e-5)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.wide(2)
def test_decoding_matches_the_whole_forward_pass(name, tmp_path):
    model, params = load_llama(FAMILIES[name]().write(tmp_path))
    expected = np.asarray(call(model, {"params": params}, LONG_TOKENS[0]))
    cache = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model.cache_shapes(1, 24))
    for start, end in [(0, 7), (7, 14), *((i, i + 1) for i in range(14, 20))]:
        logits, cache = decode(model, params, cache, LONG_TOKENS[:1, start:end], np.array([start]))
        np.testing.assert_allclose(logits[0], expected[start:end], atol=2e-5)


def test_gemma_in_bfloat16_keeps_its_stored_weights(tmp_path):
    checkpoint = gemma3()
    checkpoint.tensors = {k: v.astype(jnp.bfloat16) for k, v in checkpoint.tensors.items()}
    model, params = load_llama(checkpoint.write(tmp_path), dtype=jnp.bfloat16, param_dtype=None)
    assert model.config.param_dtype == jnp.bfloat16
    assert_same(params["norm"]["scale"], checkpoint.tensors["model.norm.weight"], 0)
    logits = np.asarray(call(model, {"params": params}, LONG_TOKENS, segments=SEGMENTS))
    assert 1e-4 < np.abs(sampled(logits[SEGMENTS != 0]) - EXPECTED["gemma3"]).max() < 0.2


def test_segments_that_do_not_fit(tmp_path):
    model, params = load_llama(gemma3().write(tmp_path))
    with pytest.raises(ValueError, match=r"segments has shape \(20,\), but tokens has \(3, 20\)"):
        call(model, {"params": params}, LONG_TOKENS, segments=SEGMENTS[0])
    cache = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model.cache_shapes(3, 20))
    with pytest.raises(ValueError, match="cannot take segments"):
        call(model, {"params": params}, LONG_TOKENS, cache, np.zeros(3, int), segments=SEGMENTS)


def test_opening_reads_no_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(hub.Weights, "__getitem__", None)
    assert open_llama(gemma3().write(tmp_path, shards=2))[1] == tmp_path


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_gemma_that_also_sees_loads_and_saves_its_text_model(prefix, tmp_path):
    text = gemma3()
    tensors = {prefix + k.removeprefix("model."): v for k, v in text.tensors.items()}
    tensors["vision_tower.post_layernorm.weight"] = np.ones(4, np.float32)
    tensors["model.multi_modal_projector.mm_soft_emb_norm.weight"] = np.ones(4, np.float32)
    options = {"model_type": "gemma3", "text_config": text.config, "eos_token_id": [1, 6]}
    model, params = load_llama(Checkpoint(options, tensors).write(tmp_path))
    save_llama(params, tmp_path / "saved", like=tmp_path)
    saved = json.loads((tmp_path / "saved/config.json").read_text())
    assert (saved["model_type"], saved["eos_token_id"]) == ("gemma3_text", [1, 6])
    for folder in (tmp_path / "saved", text.write(tmp_path)):
        expected_model, expected = load_llama(folder)
        assert model.config == expected_model.config
        assert_same(params, expected, 0)


@pytest.mark.parametrize(
    ("name", "dropped", "added"),
    [
        (
            "llama3",
            ["rope_theta", "rope_scaling"],
            {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 50.0}},
        ),
        ("qwen2", ["max_window_layers"], {"layer_types": [FULL, WINDOWED]}),
        (
            "gemma3",
            ["rope_scaling", "sliding_window_pattern"],
            {
                "layer_types": [WINDOWED, FULL],
                "rope_parameters": {
                    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                    WINDOWED: {"rope_type": "default", "rope_theta": 1e4},
                },
            },
        ),
    ],
)
def test_transformers_5_spells_the_same_config(name, dropped, added, tmp_path):
    old = FAMILIES[name]().config
    new = {k: v for k, v in old.items() if k not in dropped} | added
    assert config_of(new, tmp_path) == config_of(old, tmp_path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model_type": "llama"}, {"kv_heads": 32, "window": None, "tie_embeddings": False}),
        ({"model_type": "mistral"}, {"kv_heads": 8, "window": 4096, "full_layers": ()}),
        ({"model_type": "mistral", "sliding_window": None}, {"window": None}),
        ({"model_type": "qwen2", "use_sliding_window": True}, {"full_layers": (*range(28),)}),
        ({"model_type": "qwen3", "hidden_size": 1024}, {"head_width": 128, "window": None}),
        (
            {"model_type": "gemma3", "text_config": {"num_hidden_layers": 12}},
            {"head_width": 256, "score_width": 256, "window": 4096, "full_layers": (5, 11)},
        ),
        (
            {"model_type": "gemma3_text", "rope_theta": 7, "rope_local_base_freq": 5},
            {"rope_theta": 7, "window_rope_theta": 5, "tie_embeddings": True},
        ),
    ],
)
def test_absent_options_take_the_familys_defaults(options, expected, tmp_path):
    assert expected.items() <= dataclasses.asdict(config_of(options, tmp_path)).items()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama3", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor to a positive"),
        ("llama3", {"rope_scaling": LLAMA3_ROPE | {"low_freq_factor": 2}}, "high_freq_factor"),
        ("llama3", {"rope_scaling": "linear"}, "rope_scaling to an object"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama3", {"num_key_value_heads": 3}, "multiple of kv_heads=3"),
        ("mistral", {"is_causal": False}, "is_causal=False"),
        ("mistral", {"sliding_window": 0}, "sliding_window to a positive integer"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling.type='yarn'"),
        ("qwen2", {"rope_parameters": {"mrope_section": [2, 2]}}, "rope_parameters.mrope_section"),
        ("qwen2", {"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ("qwen2", {"layer_types": [FULL]}, "each of its 2 layers"),
        ("qwen3", {"layer_types": [FULL, WINDOWED]}, "sliding window off"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation='gelu'"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"rope_parameters": {WINDOWED: LLAMA3_ROPE}}, f"{WINDOWED}.rope_type='llama3'"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters.rope_theta=5"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, options, message, tmp_path):
    with pytest.raises(hub.CheckpointError, match=message):
        config_of(FAMILIES[name]().config | options, tmp_path)


def test_dropout_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match=r"attention_dropout=0\.1"):
        config_of({"model_type": "llama", "attention_dropout": 0.1}, tmp_path)


@pytest.mark.parametrize("options", [{"factor": 0}, {"factor": 2, "high_turns": 1}])
def test_impossible_scaling_is_refused(options):
    with pytest.raises(ValueError, match="must be"):
        RopeScaling(**options)
