"""Trains a real Llama on long windows of real text over two stages, with the rewrites on and off.

Every step has the same two windows. Each setting has a process of its own, whose peak
resident memory is reported.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from typing import Any

import jax
import optax

import autopar as ap
from benchmarks.report import describe_machine, show
from examples.text import Batches, builtin_text
from models.hub import load_tokenizer
from models.llama import load_llama

SETTINGS: dict[str, dict[str, Any]] = {"on": {}, "off": {"build": {"enable": False}}}


def run(args: argparse.Namespace) -> dict[str, Any]:
    ap.simulate_devices(2)
    (model, params), optimizer = load_llama(args.model), optax.adam(2e-5)
    tokens = load_tokenizer(args.model).encode(builtin_text())
    batch = next(iter(Batches(tokens, "The text", 2, args.length)))

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        logits = model.apply({"params": params}, batch["tokens"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    def train_step(params: Any, opt_state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    if args.only == "reference":  # The first loss, a sequence at a time.
        rows = [{name: x[i : i + 1] for name, x in batch.items()} for i in range(2)]
        return {"losses": [sum(float(jax.jit(loss_fn)(params, row)) for row in rows) / 2]}
    strategy = {"pipeline": {"accumulate_steps": 2}, **SETTINGS[args.only]}
    strategy |= {"recompute": {"level": args.recompute}}
    step = ap.parallelize(train_step, ap.make_mesh(pp=2), strategy=strategy, donate_argnums=(0, 1))
    state = params, optimizer.init(params)
    del params
    plan, losses, seconds = step.plan(*state, batch), [], []
    found = {"predicted": plan.peak_bytes, "rewrites": len(plan.rewrites)}
    if plan.peak_bytes > args.room:
        return found
    for _ in range(args.steps):
        start = time.perf_counter()
        *state, loss = jax.block_until_ready(step(*state, batch))
        losses.append(float(loss))
        seconds.append(time.perf_counter() - start)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return found | {"losses": losses, "rate": 2 * args.length / min(seconds), "resident": resident}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_text", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--recompute", default="cheap", help="the level, in both settings")
    parser.add_argument(
        "--room", type=float, default=11e9, help="skip a plan of more bytes a device"
    )
    parser.add_argument("--only", choices=("reference", *SETTINGS), help="print one run as JSON")
    if (args := parser.parse_args()).only:
        return print(json.dumps(run(args)))
    rows = []
    for name in ("reference", *SETTINGS):
        command = [sys.executable, "-m", "benchmarks.real_text", *sys.argv[1:], "--only", name]
        found = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        sizes = (found[key] / 1e9 if key in found else "" for key in ("predicted", "resident"))
        losses = " ".join(f"{loss:.6f}" for loss in found.get("losses", ())) or "does not fit"
        label = f"rewrites {name}" if name in SETTINGS else "jax.jit on one device"
        rows.append([label, losses, found.get("rate", ""), *sizes])
    headings = "step", "losses", "tokens/s", "predicted GB a device", "resident GB"
    show(f"{args.model}, 2 x {args.length:,} tokens. {describe_machine()}", headings, rows)


if __name__ == "__main__":
    main()
