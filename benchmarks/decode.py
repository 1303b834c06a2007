"""Times greedy generation beside a hand-written loop and `transformers`, and gives perplexities.

The times include the prompts. `transformers` and torch are optional.
"""

import argparse
import functools
import importlib.util
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import autopar as ap
from benchmarks.report import console, describe_machine, show
from benchmarks.timing import time_interleaved
from examples.serve import SHARDINGS
from examples.text import builtin_text
from models.hub import load_tokenizer
from models.llama import load_llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW = 32, 96
Generate = Callable[[np.ndarray], Any]


def by_hand(model: Any, params: Any) -> Generate:
    """One jitted call for each token, with the cache donated, and no wait until the end."""

    @functools.partial(jax.jit, donate_argnums=1)
    def step(params: Any, cache: Any, tokens: jax.Array, start: jax.Array) -> Any:
        logits, cache = model.decode(params, cache, tokens, start)
        return cache, logits[:, -1:].argmax(-1), start + tokens.shape[1]

    def generate(prompts: np.ndarray) -> Any:
        cache = jax.tree.map(jnp.zeros_like, model.cache_shapes(len(prompts), PROMPT + NEW))
        tokens, start, found = prompts, np.zeros(len(prompts), np.int32), []
        for _ in range(NEW):
            cache, tokens, start = step(params, cache, tokens, start)
            found.append(tokens)
        return np.concatenate(found, 1).tolist()

    return generate


def with_transformers(name: str) -> Generate:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def generate(prompts: np.ndarray) -> Any:
        ids = torch.tensor(prompts, dtype=torch.long)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
        return model.generate(ids, max_new_tokens=NEW, **options)[:, PROMPT:].tolist()

    return generate


def speeds(name: str, sequences: int, rounds: int) -> None:
    model, params = load_llama(name)

    def ours(is_loaded: bool = False, quantize: str | None = None, **axes: int) -> Generate:
        mesh, shardings = ap.make_mesh(**axes or {"dp": 1}), SHARDINGS if "tp" in axes else None
        each = max(sequences // axes["pp"], 1) if "pp" in axes else 1
        options = {
            "shardings": shardings,
            "strategy": {"pipeline": {"generation_batch_size": each}},
        }
        generator = ap.Generator(
            model, params, mesh, max_length=PROMPT + NEW, quantize=quantize, **options
        )
        if is_loaded:
            with tempfile.TemporaryDirectory() as folder:
                ap.export(generator, path=folder)
                generator = ap.load_exported(folder)
        return lambda prompts: ap.generate(generator, prompts, NEW)

    contenders = {
        "jax.jit by hand": by_hand(model, params),
        "one device": ours(),
        "one device, loaded": ours(True),
        "int8, loaded": ours(True, "int8"),
        "pp=2": ours(pp=2),
        "tp=3": ours(tp=3),
        "pp=2, tp=3": ours(pp=2, tp=3),
    }
    if importlib.util.find_spec("transformers"):
        contenders["transformers"] = with_transformers(name)
    prompts = np.random.default_rng(0).integers(100, 5000, (sequences, PROMPT), np.int32)
    answers = [generate(prompts) for generate in contenders.values()]
    runs = [functools.partial(generate, prompts) for generate in contenders.values()]
    timings = time_interleaved(runs, rounds, warms_up=False)
    rows = [
        (
            label,
            sequences * NEW / t.median * 1e3,
            timings[0].over(t),
            t.busy_cores,
            own == answers[0],
        )
        for label, t, own in zip(contenders, timings, answers, strict=True)
    ]
    headings = "contender", "tokens/s", "speed / by hand", "cores busy", "same tokens"
    show(f"{sequences} prompt(s) of {PROMPT} tokens, and {NEW} new ones", headings, rows)


def perplexity(name: str, precision: str, tokens: np.ndarray) -> tuple[object, ...]:
    dtype = "float32" if precision == "int8" else precision
    model, params = load_llama(name, dtype=dtype, param_dtype=dtype)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    with tempfile.TemporaryDirectory() as folder:
        quantize = "int8" if precision == "int8" else None
        ap.export(loss, params, tokens[:1], path=folder, weights="params", quantize=quantize)
        loaded, size = (
            ap.load_exported(folder),
            sum(x.stat().st_size for x in Path(folder).iterdir()),
        )
        return precision, math.exp(np.mean([loaded(row[None]) for row in tokens])), size // 10**6


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    parts = ["speed", "perplexity"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 8], help="(default: 1 8)")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each (default: 5)")
    args = parser.parse_args(argv)
    ap.simulate_devices(6)
    console.print(f"{MODEL}\n{describe_machine()}, {args.rounds} interleaved rounds\n")
    for sequences in args.sequences if "speed" in args.parts else ():
        speeds(MODEL, sequences, args.rounds)
    if "perplexity" in args.parts:
        ids = np.array(load_tokenizer(MODEL).encode(builtin_text()), np.int32)
        tokens = ids[: len(ids) // 513 * 513].reshape(-1, 513)[::10][:16]
        rows = [
            perplexity(MODEL, precision, tokens) for precision in ("float32", "bfloat16", "int8")
        ]
        title = "On 16 passages of 512 tokens from the Python language reference"
        show(title, ("weights", "perplexity", "artifact MB"), rows)


if __name__ == "__main__":
    main()
