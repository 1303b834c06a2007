"""Fine-tunes a Llama on a text file, and writes a model that `transformers` loads.

Stop it at any time. The same command goes on from the last checkpoint, under any --mesh.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import optax

import autopar as ap
from examples.options import mesh_sizes
from examples.text import Batches, TextError, read_text
from models.hub import CheckpointError, load_tokenizer
from models.llama import load_llama, save_llama


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m examples.finetune",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("text", type=Path, help="UTF-8, or UTF-16 with a byte-order mark")
    add("out", type=Path, help="the folder for checkpoints/ and model/")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a hub name")
    add("--mesh", type=mesh_sizes, default="pp=2", help="axes and sizes, as in pp=2,fsdp=2")
    add("--real-devices", action="store_true", help="use this machine's GPUs or TPUs")
    add("--steps", type=int, default=100, help="the step at which to end")
    add("--batch", type=int, default=4, help="sequences per step")
    add("--length", type=int, default=64, help="tokens per sequence")
    add("--save-every", type=int, default=20, help="steps between checkpoints")
    add("--bf16", action="store_true", help="compute in bfloat16")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length, args.save_every) < 1:
        parser.error("--steps, --batch, --length and --save-every must be at least 1")
    return args


def finetune(args: argparse.Namespace) -> None:
    text = read_text(args.text)
    if not args.real_devices:
        ap.simulate_devices(math.prod(args.mesh.values()))
    tokens = load_tokenizer(args.model).encode(text)
    batches = Batches(tokens, str(args.text), args.batch, args.length)
    model, params = load_llama(args.model)

    def loss_fn(params: Any, batch: dict[str, jax.Array]) -> jax.Array:
        logits = model.apply({"params": params}, batch["tokens"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    engine = ap.Engine(
        loss_fn,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-5)),
        ap.make_mesh(**args.mesh),
        ap.Strategy(pipeline=ap.Pipeline(micro_batch_size=1), amp=ap.Amp(enable=args.bf16)),
    )
    state = engine.init(params, next(iter(batches)))
    del params
    state, history = engine.fit(
        state,
        batches,
        steps=args.steps,
        checkpoint_dir=args.out / "checkpoints",
        save_every=args.save_every,
        keep=2,
        log_every=5,
    )
    if history.interrupted:
        return
    params = ap.gather(state.params)
    if jax.process_index() == 0:
        save_llama(params, args.out / "model", like=args.model)
        print(f"Wrote {args.out / 'model'}")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        finetune(parse_args(argv))
    except (TextError, CheckpointError, ap.AutoparError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
