"""A ResNet of basic blocks in Flax Linen."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class ResNetConfig:
    """The sizes of a ResNet. Variables and logits are float32 whatever the compute `dtype`."""

    stage_sizes: tuple[int, ...]  # Blocks per stage; ResNet-18 has (2, 2, 2, 2).
    width: int  # The first stage's channels, doubled by each later stage.
    classes: int
    momentum: float = 0.9  # The share of the running statistics that a step keeps.
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        # A list would make the model unhashable, and so unusable as a static argument.
        object.__setattr__(self, "stage_sizes", tuple(self.stage_sizes))
        if min(self.stage_sizes, default=0) < 1:
            raise ValueError(
                f"stage_sizes={self.stage_sizes} must list one or more sizes of at least 1."
            )
        for name in ("width", "classes"):
            if (size := getattr(self, name)) < 1:
                raise ValueError(f"{name}={size} must be at least 1.")
        if not 0 <= self.momentum <= 1:
            raise ValueError(f"momentum={self.momentum} must be between 0 and 1.")


def _conv(config: ResNetConfig, features: int, size: int, stride: int, name: str) -> nn.Conv:
    return nn.Conv(
        features,
        (size, size),
        strides=stride,
        padding=size // 2,
        use_bias=False,  # The batch norm that follows would cancel it.
        kernel_init=nn.initializers.he_normal(),
        dtype=config.dtype,
        name=name,
    )


def _norm(config: ResNetConfig, train: bool, name: str) -> nn.BatchNorm:
    return nn.BatchNorm(
        use_running_average=not train, momentum=config.momentum, dtype=config.dtype, name=name
    )


class Block(nn.Module):
    config: ResNetConfig
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        config = self.config
        y = _conv(config, self.features, 3, self.stride, "conv_1")(x)
        y = nn.relu(_norm(config, train, "norm_1")(y))
        y = _conv(config, self.features, 3, 1, "conv_2")(y)
        y = _norm(config, train, "norm_2")(y)
        if x.shape != y.shape:
            x = _conv(config, self.features, 1, self.stride, "shortcut_conv")(x)
            x = _norm(config, train, "shortcut_norm")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Maps images `[batch, rows, columns, channels]` to logits `[batch, classes]`."""

    config: ResNetConfig

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        config = self.config
        x = _conv(config, config.width, 7, 2, "stem_conv")(images)
        x = nn.relu(_norm(config, train, "stem_norm")(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        blocks = [
            (config.width * 2**stage, 2 if stage > 0 and i == 0 else 1)
            for stage, size in enumerate(config.stage_sizes)
            for i in range(size)
        ]
        for i, (features, stride) in enumerate(blocks):
            x = Block(config, features, stride, name=f"blocks_{i}")(x, train)
        head = nn.Dense(config.classes, dtype=config.dtype, name="head")
        return head(x.mean(axis=(-3, -2))).astype(jnp.float32)
