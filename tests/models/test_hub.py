"""Finding and reading checkpoints, and refusing those that would give wrong numbers."""

import json

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest

from models.gpt2 import load_gpt2
from models.hub import CheckpointError, load_tokenizer
from models.llama import load_llama
from tests.models.checkpoints import TINY, gpt2, llama

LOADERS = {"gpt2": load_gpt2, "llama": load_llama, "tied_llama": load_llama}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Stands in for the hub, where "owner/tiny" holds the files in tmp_path."""

    def download(name, filename):
        if name != "owner/tiny" or not (tmp_path / filename).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def test_hub_name_finds_shards(tmp_path):
    llama().write(tmp_path, shards=2)
    _, params = load_llama("owner/tiny")
    assert set(params) == {"embed", "layers_0", "layers_1", "norm", "lm_head"}


def test_missing_source(tmp_path):
    with pytest.raises(FileNotFoundError, match="owner/typo is not a local folder"):
        load_gpt2("owner/typo")
    for folder in (tmp_path / "absent", str(tmp_path / "absent"), "./absent", "runs/3/absent"):
        with pytest.raises(FileNotFoundError, match="absent does not exist"):
            load_gpt2(folder)
    with pytest.raises(NotADirectoryError, match="Pass the folder"):
        load_gpt2(gpt2().write(tmp_path) / "model.safetensors")


@pytest.mark.parametrize(
    ("shards", "file"),
    [(1, "config.json"), (1, "model.safetensors"), (2, "model-1.safetensors")],
)
def test_missing_file(shards, file, tmp_path):
    (gpt2().write(tmp_path, shards) / file).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {file}"):
        load_gpt2(tmp_path)


@pytest.mark.parametrize(
    "file", ["config.json", "model.safetensors.index.json", "model-1.safetensors"]
)
def test_truncated_file(file, tmp_path):
    path = gpt2().write(tmp_path, shards=2) / file
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(CheckpointError, match=f"{file} is not"):
        load_gpt2(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {"model_type": "llama"}, "model_type='llama', but this loader reads 'gpt2'"),
        ("gpt2", {"n_head": None}, "n_head to a positive integer"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function='gelu'"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=False"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx=True"),
        ("gpt2", {"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ("gpt2", {"n_layer": 3}, r"lacks the tensor h\.2\."),
        ("gpt2", {"n_layer": 1}, r"no place for: h\.1\..* and 9 more"),
        ("gpt2", {"n_positions": 9}, r"wpe.weight .* shape \(8, 12\), .* implies \(9, 12\)"),
        ("llama", {"model_type": "mixtral"}, "model_type='mixtral'.* or 'mistral'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"attention_bias": True}, r"lacks the tensor .*_proj\.bias"),
        ("llama", {"head_dim": 8}, r"k_proj.* shape \(8, 24\), .* implies \(16, 24\)"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type='dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config="),
        ("llama", {"num_key_value_heads": 3}, r"k_proj.* shape \(8, 24\), .* implies \(12, 24\)"),
        ("llama", {"tie_word_embeddings": True}, "the two differ"),
        ("tied_llama", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_config_that_the_model_or_tensors_do_not_match(name, options, message, tmp_path):
    checkpoint = TINY[name]()
    checkpoint.config |= options
    with pytest.raises(CheckpointError, match=message):
        LOADERS[name](checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("transformer.ln_f.bias", np.zeros(12, np.int8), "has type I8"),
        ("ln_f.bias", np.zeros(12, np.float32), "ln_f.bias twice"),
        ("lm_head.weight", np.zeros((11, 12), np.float32), "the two differ"),
    ],
)
def test_unusable_tensor(name, tensor, message, tmp_path):
    checkpoint = gpt2()
    checkpoint.tensors[name] = tensor
    with pytest.raises(CheckpointError, match=message):
        load_gpt2(checkpoint.write(tmp_path))


def test_tokenizer_round_trips_and_ignores_saved_truncation(tmp_path):
    vocab = {"a": 0, "b": 1, "ab": 2, "c": 3}
    saved = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocab, "merges": [["a", "b"]]},
        "decoder": {"type": "Fuse"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("abcba") == [2, 3, 1, 0]
    assert tokenizer.decode(jnp.array([2, 3, 1, 0])) == "abcba"


def test_tokenizer_adds_its_start_token_unless_told_not_to(tmp_path):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(
        json.dumps(
            {"version": "1.0", "model": {"type": "BPE", "vocab": {"^": 0, "a": 1}, "merges": []}}
        )
    )
    template = [{"ids": [0]}, {"seq": "A"}]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template)
    tokenizer.save(tmp_path / "tokenizer.json")
    assert load_tokenizer(tmp_path).encode("aa") == [0, 1, 1]
    assert load_tokenizer(tmp_path).encode("aa", special=False) == [1, 1]


def test_damaged_tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match="not a valid tokenizer"):
        load_tokenizer(tmp_path)
