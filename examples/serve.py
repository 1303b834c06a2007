"""Exports a Llama for a mesh, or answers a prompt from what was exported.

Exporting needs no devices, and answering none of the model's code.
"""

import argparse
import contextlib
import json
import math
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from jax.sharding import PartitionSpec as P

import autopar as ap
from examples.options import mesh_sizes
from models.hub import CheckpointError, Tokenizer, find_file, load_tokenizer

COLUMN, ROW = P(None, "tp"), P("tp", None)
SHARDINGS = {"*.[do]*_proj.kernel": ROW, "*.kernel": COLUMN, "*.embedding": ROW}
CHAT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.serve", description=__doc__)
    commands, shown = parser.add_subparsers(required=True), argparse.ArgumentDefaultsHelpFormatter
    command = commands.add_parser("export", formatter_class=shown, help="write the artifact")
    command.set_defaults(run=export)
    add = command.add_argument
    add("folder", type=Path, help="for artifact/ and the tokenizer")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name")
    add("--mesh", type=mesh_sizes, default="tp=1", help="axes and sizes, as in pp=2,tp=3")
    add("--precision", choices=["float32", "bfloat16", "int8"], default="float32", help="weights")
    add("--max-length", type=int, default=256, help="tokens of a prompt and its answer")
    command = commands.add_parser("ask", formatter_class=shown, help="answer from the artifact")
    command.set_defaults(run=ask)
    add = command.add_argument
    add("folder", type=Path, help="what export was given")
    add("prompt")
    add("--tokens", type=int, default=64, help="the most to add")
    add("--temperature", type=float, help="without it, the best token is taken")
    add("--real-devices", action="store_true", help="use this machine's GPUs or TPUs")
    return parser.parse_args(argv)


def export(args: argparse.Namespace) -> None:
    from models.llama import load_llama

    dtype = "bfloat16" if args.precision == "bfloat16" else "float32"
    model, params = load_llama(args.model, dtype=dtype, param_dtype=dtype)
    tokenizer = find_file(args.model, "tokenizer.json")
    generator = ap.Generator(
        model,
        params,
        ap.make_mesh(**args.mesh),
        max_length=args.max_length,
        shardings=SHARDINGS if "tp" in args.mesh else None,
        quantize="int8" if args.precision == "int8" else None,
    )
    ap.export(generator, path=args.folder / "artifact")
    shutil.copyfile(tokenizer, args.folder / tokenizer.name)
    print(f"Wrote {args.folder}")


def as_chat(tokenizer: Tokenizer, prompt: str) -> tuple[list[int], list[int]]:
    """The prompt's tokens, and those that end the answer. A model without ChatML just goes on."""
    end = tokenizer.encode("<|im_end|>")
    return (
        (tokenizer.encode(CHAT.format(prompt)), end)
        if len(end) == 1
        else (tokenizer.encode(prompt), [])
    )


def ask(args: argparse.Namespace) -> None:
    tokenizer, artifact = load_tokenizer(args.folder), args.folder / "artifact"
    if not args.real_devices:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Loading will say why.
            mesh = dict(json.loads((artifact / "manifest.json").read_bytes())["mesh"])
            ap.simulate_devices(math.prod(mesh.values()))
    (prompt, stops), generator = as_chat(tokenizer, args.prompt), ap.load_exported(artifact)
    options = {"temperature": args.temperature, "stop_tokens": stops, "stream": True}
    answer, shown = [], 0
    for _, token in ap.generate(generator, [prompt], args.tokens, **options):
        answer += [token] * (token not in stops)
        text = tokenizer.decode(answer).rstrip("\ufffd")  # A character may span two tokens.
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    try:
        args.run(args)
    except (CheckpointError, ap.AutoparError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
