"""Trains any causal language model of `transformers` for a few steps, through torchax.

torchax runs the PyTorch module as a JAX function, and autopar splits that like any other.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
import torch
import torchax
import transformers

import autopar as ap
from examples.options import mesh_sizes

Params = dict[str, jax.Array]


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m examples.torch_model",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a hub name")
    add("--mesh", type=mesh_sizes, default="pp=2", help="axes and sizes, as in pp=2,fsdp=2")
    add("--real-devices", action="store_true", help="use this machine's GPUs or TPUs")
    add("--steps", type=int, default=5, help="updates, all on one batch of Python's manual")
    add("--batch", type=int, default=4, help="sequences per step")
    add("--length", type=int, default=32, help="tokens per sequence")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")
    return args


def load(name_or_folder: str) -> tuple[Callable[[Params, jax.Array], jax.Array], Params]:
    """A JAX function from weights and a batch of tokens to the loss, and those weights."""
    # torchax lacks the grouped matmul with which a mixture of experts runs by default.
    module = transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder, dtype=torch.float32, experts_implementation="batched_mm"
    )
    arrays, forward = torchax.extract_jax(module)
    # Buffers, such as the rotary frequencies, are not trained.
    trained = dict(module.named_parameters(remove_duplicate=False))
    params = {name: arrays.pop(name) for name in trained if name in arrays}

    def loss_fn(params: Params, batch: jax.Array) -> jax.Array:
        options = {"use_cache": False, "return_dict": False}
        logits, *_ = forward(params | arrays, (batch[:, :-1],), options)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    return loss_fn, params


def train(args: argparse.Namespace) -> None:
    if not args.real_devices:
        ap.simulate_devices(math.prod(args.mesh.values()))
    loss_fn, params = load(args.model)
    tokens = transformers.AutoTokenizer.from_pretrained(args.model).encode(topics["execmodel"])
    batch = np.resize(np.int32(tokens), (args.batch, args.length + 1))
    optimizer = optax.adamw(5e-5)

    @functools.partial(
        ap.parallelize,
        mesh=ap.make_mesh(**args.mesh),
        strategy=ap.Strategy(pipeline=ap.Pipeline(micro_batch_size=1)),
    )
    def step(params: Params, opt_state: Any, batch: jax.Array) -> tuple[Params, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    params, opt_state = step.init(lambda x: (x, optimizer.init(x)), batch, source=params)
    print(step.plan(params, opt_state, batch))
    for i in range(args.steps):
        params, opt_state, loss = step(params, opt_state, batch)
        print(f"step {i + 1}  loss {float(loss):.4f}")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        train(parse_args(argv))
    except (ap.AutoparError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
