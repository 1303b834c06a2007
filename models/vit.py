"""A vision transformer in Flax NNX."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

_INIT = nnx.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class ViTConfig:
    """The sizes of a ViT. Parameters and logits are float32 whatever the compute `dtype`."""

    image_size: int
    patch_size: int
    width: int
    depth: int
    heads: int
    classes: int
    channels: int = 3
    hidden: int | None = None  # The MLP's width; None means 4 * width.
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if name != "dtype" and size is not None and size < 1:
                raise ValueError(f"{name}={size} must be at least 1.")
        if self.image_size % self.patch_size:
            raise ValueError(
                f"image_size={self.image_size} must be a multiple of patch_size={self.patch_size}."
            )
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}.")

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2


class MLP(nnx.Module):
    def __init__(self, config: ViTConfig, rngs: nnx.Rngs) -> None:
        hidden = config.hidden or 4 * config.width
        self.up = nnx.Linear(config.width, hidden, dtype=config.dtype, rngs=rngs)
        self.down = nnx.Linear(hidden, config.width, dtype=config.dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.gelu(self.up(x)))


class Block(nnx.Module):
    def __init__(self, config: ViTConfig, rngs: nnx.Rngs) -> None:
        self.attn_norm = nnx.LayerNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(
            config.heads, config.width, decode=False, dtype=config.dtype, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.mlp = MLP(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class ViT(nnx.Module):
    """Maps images `[batch, image_size, image_size, channels]` to logits `[batch, classes]`."""

    def __init__(self, config: ViTConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        patch = (config.patch_size, config.patch_size)
        self.embed = nnx.Conv(
            config.channels,
            config.width,
            patch,
            strides=patch,
            padding="VALID",
            dtype=config.dtype,
            rngs=rngs,
        )
        self.class_token = nnx.Param(_INIT(rngs.params(), (config.width,)))
        self.positions = nnx.Param(_INIT(rngs.params(), (1 + config.patches, config.width)))
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.depth)])
        self.norm = nnx.LayerNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.head = nnx.Linear(config.width, config.classes, dtype=config.dtype, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        config = self.config
        size = config.image_size
        if images.shape[1:] != (size, size, config.channels):
            raise ValueError(
                f"images has shape {images.shape}, but the model takes "
                f"(batch, {size}, {size}, {config.channels})."
            )
        batch = images.shape[0]
        patches = self.embed(images).reshape(batch, config.patches, config.width)
        class_token = jnp.broadcast_to(self.class_token[...], (batch, 1, config.width))
        x = jnp.concatenate([class_token, patches], axis=1) + self.positions[...]
        x = x.astype(config.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, 0])).astype(jnp.float32)
