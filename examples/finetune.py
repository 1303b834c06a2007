"""Fine-tunes a Llama, Mistral, Qwen or Gemma 3, and writes a model that `transformers` loads.

Stop it at any time. The same command goes on from the last checkpoint, under any --mesh.
"""

import argparse
import dataclasses
import itertools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import autopar as ap
from examples import documents
from examples.chat import Format
from examples.options import mesh_sizes
from examples.text import TextError
from models import hub, lora
from models.llama import Llama, open_llama, save_llama

_TEXT_LENGTH, _LONGEST = 64, 1024


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)

    def add(name: str, help: str, **options: Any) -> None:
        shown = " (default: %(default)s)" if "default" in options else ""
        parser.add_argument(name, help=help + shown, **options)

    add("text", 'plain text, or JSON Lines with "text" or chat "messages"', type=Path)
    add("out", "the folder for checkpoints/ and model/")
    add("--model", "a folder or a hub name", default="HuggingFaceTB/SmolLM2-135M")
    add("--lora", "train adapters, and leave the model frozen", action="store_true")
    add("--rank", "of the adapters (default: 8)", type=int)
    add("--layers", "that get adapters (default: q_proj,v_proj)", type=lambda x: x.split(","))
    add("--mesh", "axes and sizes, as in pp=2,fsdp=2", type=mesh_sizes, default="pp=2")
    add("--real-devices", "use this machine's GPUs or TPUs", action="store_true")
    add("--steps", "the step at which to end", type=int, default=100)
    add("--batch", "sequences per step", type=int, default=4)
    add("--length", "tokens per sequence (default: a row's most, up to 1024; text 64)", type=int)
    add("--learning-rate", "(default: 5e-5, or 1e-3 with --lora)", type=float)
    add("--save-every", "steps between checkpoints and evaluations", type=int, default=20)
    add("--checkpoints", "another folder for them, such as gs://bucket/run")
    add("--held-out", "the share of the data to evaluate on", type=float, default=0.05)
    add("--sample", "tokens to generate at the end", type=int, default=32)
    add("--bf16", "compute in bfloat16", action="store_true")
    args = parser.parse_args(argv)
    if any(
        x is not None and x < 1
        for x in (args.steps, args.batch, args.length, args.save_every, args.rank)
    ):
        parser.error("--steps, --batch, --length, --save-every and --rank must be at least 1")
    if not 0 <= args.held_out < 1 or args.sample < 0 or not (args.learning_rate or 0) >= 0:
        parser.error("--held-out must be below 1; it, --sample and --learning-rate at least 0")
    if not args.lora and (args.rank or args.layers):
        parser.error("--rank and --layers need --lora")
    if "://" in args.out:
        parser.error("out must be a local folder. Give a bucket as --checkpoints")
    args.out = Path(args.out).expanduser()
    return args


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The model, on weights that are its parameters, or with LoRA `{"base": ..., "lora": ...}`."""

    model: Llama

    @staticmethod
    def parts(weights: Any) -> tuple[Any, Any]:
        return weights.get("base", weights), weights.get("lora", {})

    def loss(self, weights: Any, batch: dict[str, jax.Array]) -> Any:
        params, adapters = self.parts(weights)
        with lora.adapted(adapters):
            logits = self.model.apply(
                {"params": params}, batch["tokens"], segments=batch["segments"]
            )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        counts = {"tokens": (batch["segments"] > 0).sum(), "targets": batch["counts"].sum()}
        return (losses * batch["counts"]).sum() / jnp.maximum(counts["targets"], 1), counts

    def cache_shapes(self, batch_size: int, length: int) -> Any:
        return self.model.cache_shapes(batch_size, length)

    def decode(self, weights: Any, cache: Any, tokens: jax.Array, start: jax.Array) -> Any:
        params, adapters = self.parts(weights)
        with lora.adapted(adapters):
            return self.model.decode(params, cache, tokens, start)


def finetune(args: argparse.Namespace) -> None:
    rows = documents.read_rows(args.text)
    if not args.real_devices:
        ap.simulate_devices(math.prod(args.mesh.values()))
    mesh, form = ap.make_mesh(**args.mesh), Format(args.model)
    found = documents.tokenize(args.text, rows, form)
    longest = max(len(document.tokens) - 1 for document in found) if rows[0][0] else _TEXT_LENGTH
    length = args.length or min(longest + -longest % 64, _LONGEST)
    train, held_out = documents.hold_out(found, length, args.held_out)
    packed = documents.pack(train, length)
    cut = sum(len(document.tokens) > length + 1 for document in found)
    say(
        f"{len(found):,} document(s), {cut:,} of them cut, give {len(packed['tokens']):,} "
        f"sequences of {length} tokens to train on. {len(held_out):,} piece(s) are held out."
    )

    model, folder, make_params = open_llama(
        args.model, param_dtype=None if args.lora else "float32"
    )
    if folder.resolve() == (args.out / "model").resolve():
        raise hub.CheckpointError(f"{folder} holds the original model. Write to another folder.")

    require_same_model(args.out, args.model)

    def make_weights(tensors: Any) -> Any:
        params, layers = make_params(tensors), args.layers or ["q_proj", "v_proj"]
        if not args.lora:
            return params
        return {
            "base": params,
            "lora": lora.init_lora(jax.random.key(0), params, args.rank or 8, layers),
        }

    rate = (1e-3 if args.lora else 5e-5) if args.learning_rate is None else args.learning_rate
    engine = ap.Engine(
        (tuned := Tuned(model)).loss,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)),
        mesh,
        ap.Strategy(pipeline=ap.Pipeline(micro_batch_size=1), amp=ap.Amp(enable=args.bf16)),
        trainable="lora" if args.lora else None,
    )
    batches = documents.shuffled_batches(packed, args.batch)
    state = engine.init(make_weights, first := next(batches), source=ap.open_safetensors(folder))
    evaluation = {
        "eval_batches": documents.padded_batches(documents.pack(held_out, length), args.batch),
        "eval_every": args.save_every,
        "eval_weight": "targets",
        "keep_best": True,
    }
    state, history = engine.fit(
        state,
        itertools.chain([first], batches),
        steps=args.steps,
        checkpoint_dir=args.checkpoints or args.out / "checkpoints",
        save_every=args.save_every,
        keep=2,
        log_every=5,
        **evaluation if held_out else {},
    )
    if history.interrupted:
        return

    save_llama(
        lora.merged(*tuned.parts(state.model)),
        args.out / "model",
        like=args.model,
        fetch=lambda leaf: leaf.fetch(ap.gather),
        write=jax.process_index() == 0,
    )
    say(f"Wrote {args.out / 'model'}, with the weights of step {state.step}")
    if args.sample and (prompt := (held_out or train)[0].prompt):
        generator = ap.Generator(tuned, state.model, mesh, max_length=len(prompt) + args.sample)
        (answer,) = ap.generate(generator, [prompt], stop_tokens=stop_tokens(args.model, form))
        say(f"A sample:\n{form.tokenizer.decode([*prompt, *answer])}")


def require_same_model(out: Path, model: str) -> None:
    """A checkpoint fits any model of the same shapes, and would get that one's tokenizer."""
    name, note = str(Path(model).resolve()) if Path(model).is_dir() else model, out / "model.txt"
    if note.exists() and (earlier := note.read_text("utf-8-sig").strip()) != name:
        raise hub.CheckpointError(
            f"The run in {out} began with {earlier}, not {name}. Use another folder, or if the "
            f"model has only moved, delete {note}."
        )
    if jax.process_index() == 0 and not note.exists():
        out.mkdir(parents=True, exist_ok=True)
        (draft := out / ".model.txt").write_text(f"{name}\n", "utf-8")
        draft.replace(note)


def stop_tokens(model: hub.Source, form: Format) -> list[int]:
    """A chat model may end its turn with another token than the tokenizer's last."""
    try:
        ids = hub.read_json(hub.find_file(model, "generation_config.json")).get("eos_token_id")
    except FileNotFoundError:
        ids = None
    return form.end if ids is None else ids if isinstance(ids, list) else [ids]


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack the sample's letters.
    try:
        finetune(parse_args(argv))
    except (TextError, hub.CheckpointError, lora.LayerError, ap.AutoparError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
