"""The sizes of the decoder, and the options by which its families differ."""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_SIZES = ("vocab_size", "width", "depth", "heads", "kv_heads", "hidden")


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Stretches rotary positions over a longer context, by dividing frequencies by `factor`.

    Attributes:
        factor: How much slower the features turn.
        original_length: The context in pretraining. Without it, all features are slowed alike.
        low_turns: A feature that turns fewer times in `original_length` is slowed in full.
        high_turns: One that turns more often is left alone. Those between are blended.
    """

    factor: float
    original_length: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        if self.factor <= 0:
            raise ValueError(f"factor={self.factor} must be positive.")
        if self.high_turns <= self.low_turns:
            raise ValueError(
                f"high_turns={self.high_turns} must be more than low_turns={self.low_turns}."
            )


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    """The sizes of a Llama. Logits are float32 whatever the compute `dtype`.

    The options after `param_dtype` make it a Llama 3.1, a Mistral, a Qwen or a Gemma 3.

    Attributes:
        head_width: The features in a head, if not `width / heads`.
        rope_scaling: How rotary positions are stretched.
        biases: The projections that have a bias, such as `"q_proj"`.
        qk_norm: Whether each head's queries and keys are normalized before they are rotated.
        window: How many tokens a query sees, itself included.
        full_layers: The layers that see all earlier tokens despite `window`.
        window_rope_theta: If set, layers with a window rotate by this, and without scaling.
        score_width: Scores are divided by the square root of this, by default `head_dim`.
        gemma: Whether it has Gemma's four changes: tanh GELU in place of SiLU, embeddings
            multiplied by `sqrt(width)`, norms that scale by one plus their weight, and a norm on
            the result of each attention and MLP.
    """

    vocab_size: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    hidden: int
    tie_embeddings: bool = False
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    dtype: DTypeLike = jnp.float32
    param_dtype: DTypeLike = jnp.float32
    _: dataclasses.KW_ONLY
    head_width: int | None = None
    rope_scaling: RopeScaling | None = None
    biases: tuple[str, ...] = ()
    qk_norm: bool = False
    window: int | None = None
    full_layers: tuple[int, ...] = ()
    window_rope_theta: float | None = None
    score_width: float | None = None
    gemma: bool = False

    def __post_init__(self) -> None:
        for name in (*_SIZES, "head_width", "window", "score_width"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise ValueError(f"{name}={size} must be at least 1.")
        reason = "because each head's features are rotated in pairs."
        if self.head_width is None and self.width % (2 * self.heads):
            raise ValueError(
                f"width={self.width} must be a multiple of twice heads={self.heads}, {reason}"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_width={self.head_width} must be even, {reason}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads={self.heads} must be a multiple of kv_heads={self.kv_heads}.")
        projections = (*ATTENTION_PROJECTIONS, *MLP_PROJECTIONS)
        if not set(self.biases) <= set(projections):
            raise ValueError(f"biases={self.biases} must be among {', '.join(projections)}.")
        if not set(self.full_layers) <= set(range(self.depth)):
            raise ValueError(f"full_layers={self.full_layers} must be from 0 to {self.depth - 1}.")

    @property
    def head_dim(self) -> int:
        return self.head_width or self.width // self.heads
