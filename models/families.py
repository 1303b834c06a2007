"""Reads the config.json of Llama, Mistral, Qwen 2 and 3, and Gemma 3 as a `LlamaConfig`.

transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 has both under
`rope_parameters`. Either may leave out an option that has its family's default.
"""

import warnings
from typing import Any

from models import hub
from models.llama_config import ATTENTION_PROJECTIONS, MLP_PROJECTIONS, LlamaConfig, RopeScaling

_FULL, _WINDOWED = "full_attention", "sliding_attention"

_LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_QWEN = _LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# These replace absent options only. A null `sliding_window` means that there is no window.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {"intermediate_size": 14_336, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3_text": {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
}
_ROPE_OPTIONS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
)
_SHARED_WITH_VISION = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


def text_config(source: hub.Source) -> hub.Config:
    """The config.json of `source`. For a Gemma 3 that also sees, that of its text model alone."""
    stored = hub.Config(source, (*_DEFAULTS, "gemma3"))
    if stored.get("model_type") != "gemma3":
        return stored
    stored.require("text_config.model_type", "gemma3_text")
    shared = {name: stored.options[name] for name in _SHARED_WITH_VISION if name in stored.options}
    own = {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "tie_word_embeddings": stored.get("tie_word_embeddings", True),
    }
    return stored.with_options(stored.section("text_config") | shared | own)


def read_config(stored: hub.Config) -> LlamaConfig:
    """The model that a `text_config` describes."""
    family = stored.get("model_type")
    stored = stored.with_options(_DEFAULTS[family] | stored.options)
    _refuse_unimplemented(stored, family)
    width, heads = stored.size("hidden_size"), stored.size("num_attention_heads")
    options: dict[str, Any] = {
        "vocab_size": stored.size("vocab_size"),
        "width": width,
        "depth": stored.size("num_hidden_layers"),
        "heads": heads,
        "kv_heads": stored.size("num_key_value_heads", heads),
        "hidden": stored.size("intermediate_size"),
        "tie_embeddings": stored.get("tie_word_embeddings", False),
        "norm_eps": stored.get("rms_norm_eps", 1e-6),
        "biases": _biases(stored, family),
        "qk_norm": family in ("qwen3", "gemma3_text"),
    }
    if stored.get("head_dim") is not None and stored.size("head_dim") * heads != width:
        options["head_width"] = stored.size("head_dim")
    options |= _windows(stored, family)
    options |= _gemma(stored) if family == "gemma3_text" else _rope(stored, "rope_parameters", 1e4)
    try:
        return LlamaConfig(**options)
    except ValueError as error:
        raise hub.CheckpointError(f"In config.json of {stored.source}, {error}") from error


def _refuse_unimplemented(stored: hub.Config, family: str) -> None:
    if family == "gemma3_text":
        stored.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
        stored.require("attn_logit_softcapping", None)
        stored.require("final_logit_softcapping", None)
        stored.require("use_bidirectional_attention", False)
    else:
        stored.require("hidden_act", "silu", "swish")
    stored.require("is_causal", True)
    stored.require("partial_rotary_factor", 1.0)
    stored.require("per_layer_config", None, {})
    stored.require("rope_interleaved", False)
    # Dropout changes no logit outside training, so such a checkpoint is still of use.
    if rate := stored.get("attention_dropout"):
        message = f"{stored.source} sets attention_dropout={rate}, but this model has no dropout."
        warnings.warn(message, stacklevel=2)


def _biases(stored: hub.Config, family: str) -> tuple[str, ...]:
    if family == "qwen2":
        return ("q_proj", "k_proj", "v_proj")
    biases: tuple[str, ...] = ()
    if family != "mistral" and stored.get("attention_bias"):
        biases += ATTENTION_PROJECTIONS
    if family == "llama" and stored.get("mlp_bias"):
        biases += MLP_PROJECTIONS
    return biases


def _windows(stored: hub.Config, family: str) -> dict[str, Any]:
    """The options `window` and `full_layers`, unless no layer has a window."""
    if family == "llama":
        return {}
    is_on = stored.get("sliding_window") is not None
    if family in ("qwen2", "qwen3"):
        is_on = is_on and stored.get("use_sliding_window", False)
    depth = stored.size("num_hidden_layers")
    kinds = stored.get("layer_types")
    if kinds is None:
        kinds = [_usual_kind(stored, family, i) if is_on else _FULL for i in range(depth)]
    allowed = (_FULL, _WINDOWED) if is_on else (_FULL,)
    if not isinstance(kinds, list) or len(kinds) != depth or any(x not in allowed for x in kinds):
        raise hub.CheckpointError(
            f"{stored.source} sets layer_types={kinds!r}. With its sliding window "
            f"{'on' if is_on else 'off'}, each of its {depth} layers needs {' or '.join(allowed)}."
        )
    if _WINDOWED not in kinds:
        return {}
    full_layers = tuple(i for i, kind in enumerate(kinds) if kind == _FULL)
    return {"window": stored.size("sliding_window"), "full_layers": full_layers}


def _usual_kind(stored: hub.Config, family: str, layer: int) -> str:
    """A layer's kind of attention, in a config that has a window and no `layer_types`."""
    if family == "gemma3_text":
        return _WINDOWED if (layer + 1) % stored.size("sliding_window_pattern") else _FULL
    if family in ("qwen2", "qwen3") and layer < stored.get("max_window_layers", 0):
        return _FULL
    return _WINDOWED


def _gemma(stored: hub.Config) -> dict[str, Any]:
    """Gemma 3 has rotary positions of one kind for full attention, and another for windows."""
    stored.require_only("rope_parameters", _FULL, _WINDOWED)
    windowed = f"rope_parameters.{_WINDOWED}"
    _rope_type(stored, windowed, "default")
    theta = stored.number(f"{windowed}.rope_theta", stored.number("rope_local_base_freq", 1e4))
    return _rope(stored, f"rope_parameters.{_FULL}", 1e6) | {
        "window_rope_theta": theta,
        "score_width": stored.number("query_pre_attn_scalar"),
        "gemma": True,
    }


def _rope(stored: hub.Config, section: str, theta: float) -> dict[str, Any]:
    """The options `rope_theta` and `rope_scaling`. transformers 5 has them in `section`."""
    theta = stored.number(f"{section}.rope_theta", stored.number("rope_theta", theta))
    if stored.get("rope_scaling"):
        section = "rope_scaling"
        theta = stored.number("rope_scaling.rope_theta", theta)
    kind = _rope_type(stored, section, "default", "linear", "llama3")
    if kind == "default":
        return {"rope_theta": theta}
    factor = stored.number(f"{section}.factor")
    if kind == "linear":
        return {"rope_theta": theta, "rope_scaling": RopeScaling(factor)}
    length = stored.size(
        f"{section}.original_max_position_embeddings", stored.get("max_position_embeddings")
    )
    low, high = (stored.number(f"{section}.{end}_freq_factor") for end in ("low", "high"))
    if high <= low:
        raise hub.CheckpointError(
            f"config.json of {stored.source} must set {section}.high_freq_factor above "
            f"low_freq_factor={low}, not to {high}."
        )
    return {"rope_theta": theta, "rope_scaling": RopeScaling(factor, length, low, high)}


def _rope_type(stored: hub.Config, section: str, *implemented: str) -> str:
    option = f"{section}.rope_type" if stored.get(f"{section}.rope_type") else f"{section}.type"
    stored.require(option, *implemented)
    stored.require(f"{section}.partial_rotary_factor", 1.0)
    stored.require_only(section, *_ROPE_OPTIONS)
    return stored.get(option, "default")
