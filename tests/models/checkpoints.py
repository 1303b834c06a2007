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
