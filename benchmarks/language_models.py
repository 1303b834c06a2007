"""Training steps of the models in `models/`, with Megatron's column and row layouts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

from models.gpt2 import GPT2, GPT2Config
from models.llama import Llama, LlamaConfig

COLUMN, ROW = P(None, "tp"), P("tp", None)
OPTIMIZER = optax.adamw(1e-4)


class LanguageModel(NamedTuple):
    """`apply(params, tokens)` gives logits, and `shapes` are those of the params."""

    apply: Callable[[Any, Any], jax.Array]
    shapes: Any
    shardings: dict[str, P]
    vocabulary: int

    def loss(self, params: Any, batch: dict[str, Any]) -> jax.Array:
        logits = self.apply(params, batch["tokens"]).astype(np.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    def step(self, params: Any, opt_state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(self.loss)(params, batch)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    def types(self, examples: int, length: int) -> tuple[Any, Any, Any]:
        tokens = jax.ShapeDtypeStruct((examples, length), np.int32)
        state = jax.eval_shape(OPTIMIZER.init, self.shapes)
        return self.shapes, state, {"tokens": tokens, "targets": tokens}

    def arguments(self, examples: int, length: int) -> tuple[Any, Any, Any]:
        """NumPy arrays, so that no contender can donate another's."""
        rng, (params, state, batch) = np.random.default_rng(0), self.types(examples, length)
        return (
            jax.tree.map(lambda x: 0.02 * rng.standard_normal(x.shape, x.dtype), params),
            jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state),
            jax.tree.map(lambda x: rng.integers(0, self.vocabulary, x.shape, x.dtype), batch),
        )


def gpt2(width: int, depth: int, vocabulary: int, length: int) -> LanguageModel:
    config = GPT2Config(
        vocab_size=vocabulary, max_length=length, width=width, depth=depth, heads=width // 32
    )
    graph, shapes = nnx.split(nnx.eval_shape(lambda: GPT2(config, rngs=nnx.Rngs(0))))
    shardings = {"*.qkv.kernel": COLUMN, "*.attn.proj.kernel": ROW}
    shardings |= {"*.up.kernel": COLUMN, "*.down.kernel": ROW}
    return LanguageModel(lambda p, x: nnx.merge(graph, p)(x), shapes, shardings, vocabulary)


def llama(config: LlamaConfig) -> LanguageModel:
    model, tokens = Llama(config), np.zeros((1, 1), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
    shardings = {"*.o_proj.kernel": ROW, "*.down_proj.kernel": ROW, "*_proj.kernel": COLUMN}
    shardings |= {"*.lm_head.kernel": COLUMN, "*.embed.embedding": ROW}
    return LanguageModel(model.apply, shapes, shardings, config.vocab_size)


def small_llama(width: int, depth: int, vocabulary: int) -> LanguageModel:
    heads = width // 32
    sizes = {"width": width, "depth": depth, "heads": heads, "kv_heads": heads // 2}
    return llama(LlamaConfig(vocab_size=vocabulary, hidden=3 * width, **sizes))
