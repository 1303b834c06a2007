"""Trains a GPT on 8 simulated devices, then on one, and shows that the losses agree.

By default the model is small, starts from random weights and learns the Python language reference
byte by byte, with no download.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P
from rich.console import Console

import autopar as ap
from examples.losses import compare, track
from examples.text import Batches, TextError, builtin_text, byte_tokens, read_text
from models.gpt2 import GPT2, GPT2Config, load_gpt2
from models.hub import CheckpointError, load_tokenizer

SEQUENCE_LENGTH = 64


def train_step(model: GPT2, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> jax.Array:
    """An ordinary NNX step: both runs use it as it stands."""

    def loss_fn(model: GPT2) -> jax.Array:
        logits = model(batch["tokens"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def parallel_step() -> Any:
    """All that autopar needs to be told, where `nnx.jit(train_step)` would stand."""
    return ap.parallelize(
        train_step,
        ap.make_mesh(pp=2, dp=2, tp=2),
        strategy=ap.Strategy(pipeline=ap.Pipeline(accumulate_steps=4)),
        shardings={
            "*.qkv.kernel": P(None, "tp"),
            "*.attn.proj.kernel": P("tp", None),
            "*.up.kernel": P(None, "tp"),
            "*.down.kernel": P("tp", None),
        },
        donate_argnums=(0, 1),
    )


@dataclass(frozen=True)
class Recipe:
    """What to train, and how. `make_model` gives the same weights each time it is called."""

    make_model: Callable[[], GPT2]
    encode: Callable[[str], list[int]]
    learning_rate: float
    batch_size: int
    steps: int

    def make_state(self) -> tuple[GPT2, nnx.Optimizer]:
        model = self.make_model()
        peak, warm_up = self.learning_rate, max(1, self.steps // 10)
        schedule = optax.warmup_cosine_decay_schedule(
            peak / 10, peak, warm_up, self.steps + 1, end_value=peak / 10
        )
        tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def from_scratch(steps: int | None) -> Recipe:
    config = GPT2Config(vocab_size=256, max_length=SEQUENCE_LENGTH, width=128, depth=4, heads=4)
    return Recipe(
        make_model=lambda: GPT2(config, rngs=nnx.Rngs(0)),
        encode=byte_tokens,
        learning_rate=1e-3,
        batch_size=16,
        steps=steps or 200,
    )


def fine_tuning(name: str, steps: int | None) -> Recipe:
    return Recipe(
        make_model=lambda: load_gpt2(name),
        encode=load_tokenizer(name).encode,
        learning_rate=5e-5,
        batch_size=8,
        steps=steps or 20,
    )


def train(step: Any, state: tuple[GPT2, nnx.Optimizer], batches: Batches) -> Iterator[float]:
    for batch in batches:
        yield float(step(*state, batch))


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    add = parser.add_argument
    add("--model", help="fine-tune a GPT-2: a folder, or a hub name like distilbert/distilgpt2")
    add("--text", type=Path, metavar="FILE", help="train on this UTF-8 or UTF-16 text")
    add("--steps", type=int, help="training steps (default: 200, or 20 with --model)")
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    ap.simulate_devices(8)
    console = Console(highlight=False, markup=False, soft_wrap=True)
    source = str(args.text or "the Python language reference")
    try:
        text = read_text(args.text) if args.text else builtin_text()
        recipe = fine_tuning(args.model, args.steps) if args.model else from_scratch(args.steps)
        state = recipe.make_state()
        length = min(SEQUENCE_LENGTH, state[0].config.max_length)
        batches = Batches(recipe.encode(text), source, recipe.batch_size, length)
    except (TextError, CheckpointError, OSError) as error:
        sys.exit(str(error))

    size = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(state[0], nnx.Param)))
    console.print(
        f"Training {args.model or 'a small GPT'} ({size / 1e6:.1f}M parameters) on {source}:\n"
        f"{recipe.steps} steps of {recipe.batch_size} sequences of {length} tokens.\n"
    )
    step = parallel_step()
    print(step.plan(*state, next(iter(batches))), end="\n\n", flush=True)

    def run(name: str, step: Any, state: tuple[GPT2, nnx.Optimizer]) -> list[float]:
        return track(console, name, islice(train(step, state, batches), recipe.steps), recipe.steps)

    parallel = run("8 devices", step, state)
    # The simulated devices and the single one share this machine's memory.
    del state
    single = run("one device", nnx.jit(train_step, donate_argnums=(0, 1)), recipe.make_state())
    compare(console, parallel, single)


if __name__ == "__main__":
    main()
