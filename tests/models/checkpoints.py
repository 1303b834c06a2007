"""Tiny seeded checkpoints in Hugging Face's layout. Free of JAX, so record.py can use it too."""

import dataclasses
import json

import numpy as np
from safetensors.numpy import save_file

VOCAB = 11
TOKENS = np.array([[3, 1, 4, 1, 5, 9], [2, 7, 10, 8, 0, 8]])


@dataclasses.dataclass
class Checkpoint:
    config: dict
    tensors: dict

    def write(self, folder, shards=1):
        (folder / "config.json").write_text(json.dumps(self.config))
        if shards == 1:
            save_file(self.tensors, folder / "model.safetensors")
            return folder
        files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(self.tensors)}
        for file in set(files.values()):
            save_file({k: v for k, v in self.tensors.items() if files[k] == file}, folder / file)
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder


def _random(shapes):
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    random = np.random.RandomState(0)
    tensors = {}
    for name, shape in shapes.items():
        is_norm_scale = len(shape) == 1 and name.endswith("weight")
        tensors[name] = random.normal(float(is_norm_scale), 0.3, shape).astype(np.float32)
    return tensors


def gpt2():
    config = {
        "model_type": "gpt2",
        "vocab_size": VOCAB,
        "n_positions": 8,
        "n_embd": 12,
        "n_layer": 2,
        "n_head": 3,
        "n_inner": 20,
        "layer_norm_epsilon": 0.01,
    }
    block = {
        "ln_1": (12,),
        "attn.c_attn": (12, 36),
        "attn.c_proj": (12, 12),
        "ln_2": (12,),
        "mlp.c_fc": (12, 20),
        "mlp.c_proj": (20, 12),
    }
    layers = {f"h.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    shapes = {"wte.weight": (VOCAB, 12), "wpe.weight": (8, 12)}
    for name, shape in (layers | {"ln_f": (12,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return Checkpoint(config, _random({f"transformer.{k}": v for k, v in shapes.items()}))


def llama(tied=False):
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": 24,
        "intermediate_size": 20,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rms_norm_eps": 0.01,
        "rope_theta": 50.0,
        "tie_word_embeddings": tied,
    }
    layer = {
        "input_layernorm": (24,),
        "self_attn.q_proj": (24, 24),
        "self_attn.k_proj": (8, 24),
        "self_attn.v_proj": (8, 24),
        "self_attn.o_proj": (24, 24),
        "post_attention_layernorm": (24,),
        "mlp.gate_proj": (20, 24),
        "mlp.up_proj": (20, 24),
        "mlp.down_proj": (24, 20),
    }
    shapes = {f"model.layers.{i}.{k}.weight": v for i in range(2) for k, v in layer.items()}
    shapes |= {"model.embed_tokens.weight": (VOCAB, 24), "model.norm.weight": (24,)}
    if not tied:
        shapes["lm_head.weight"] = (VOCAB, 24)
    return Checkpoint(config, _random(shapes))


TINY = {"gpt2": gpt2, "llama": llama, "tied_llama": lambda: llama(tied=True)}

# Longer than every window and original context below. The rows are one document, three documents
# of which two share a number after padding, and one document before padding.
LONG_TOKENS = np.random.RandomState(1).randint(0, VOCAB, (3, 20))
SEGMENTS = np.array([[1] * 20, [0] * 3 + [5] * 9 + [2] + [5] * 7, [1] * 13 + [0] * 7])


def decoder(model_type, options, head_dim=8, biases=(), norms=(), tied=False):
    """Two layers. Options that are not given are left to the family's defaults."""
    config = {
        "model_type": model_type,
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 20,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    layer = {
        "input_layernorm": (32,),
        "post_attention_layernorm": (32,),
        "self_attn.q_proj": (4 * head_dim, 32),
        "self_attn.k_proj": (2 * head_dim, 32),
        "self_attn.v_proj": (2 * head_dim, 32),
        "self_attn.o_proj": (32, 4 * head_dim),
        "mlp.gate_proj": (20, 32),
        "mlp.up_proj": (20, 32),
        "mlp.down_proj": (32, 20),
    }
    layer |= {name: (head_dim if "self_attn" in name else 32,) for name in norms}
    own = {f"{name}.weight": shape for name, shape in layer.items()}
    for name, shape in layer.items():
        if name.rpartition(".")[2].removesuffix("_proj") in biases:
            own[f"{name}.bias"] = shape[:1]
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in own.items()}
    shapes |= {"model.embed_tokens.weight": (VOCAB, 32), "model.norm.weight": (32,)}
    if not tied:
        shapes["lm_head.weight"] = (VOCAB, 32)
    # Smaller matrices keep the softmax soft, so that every key counts.
    tensors = {k: v / 2 if v.ndim == 2 else v for k, v in _random(shapes).items()}
    return Checkpoint(config | options, tensors)


_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
# In 12 tokens the four features turn 1.9, 0.7, 0.27 and 0.1 times: kept, blended and slowed.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 1.5,
    "original_max_position_embeddings": 12,
}


def llama3():
    return decoder("llama", {"rope_theta": 50.0, "rope_scaling": LLAMA3_ROPE})


def biased_llama():
    options = {"attention_bias": True, "mlp_bias": True}
    options["rope_scaling"] = {"type": "linear", "factor": 3}
    return decoder("llama", options, biases=("q", "k", "v", "o", "gate", "up", "down"))


def mistral():
    return decoder("mistral", {"sliding_window": 5, "head_dim": 6}, head_dim=6)


def qwen2():
    options = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    return decoder("qwen2", options, biases=("q", "k", "v"))


def qwen3():
    options = {"head_dim": 12, "tie_word_embeddings": True, "rms_norm_eps": 0.01}
    options |= {"sliding_window": 4, "max_window_layers": 0}  # No use_sliding_window turns it on.
    return decoder("qwen3", options, head_dim=12, norms=_QK_NORMS, tied=True)


def gemma3():
    options = {"head_dim": 12, "query_pre_attn_scalar": 40, "rms_norm_eps": 0.01}
    options |= {"sliding_window": 5, "sliding_window_pattern": 2}
    options["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    norms = (*_QK_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    checkpoint = decoder("gemma3_text", options, head_dim=12, norms=norms, tied=True)
    checkpoint.tensors = {k: v - 1 if v.ndim == 1 else v for k, v in checkpoint.tensors.items()}
    return checkpoint


FAMILIES = {f.__name__: f for f in (llama3, biased_llama, mistral, qwen2, qwen3, gemma3)}
