"""Outlining: evaluates the identical layers of a program as calls of one jitted function.

JAX then traces and lowers one layer rather than all. XLA inlines the calls, so it optimizes the
same program as without them. Layers are found as runs of ops that repeat, whatever their names, so
the optimizer's updates of weights with equal shapes count too.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from autopar.ir.evaluate import (
    Apply,
    Signals,
    checkpoint_groups,
    fence_signals,
    read_values,
    run_ops,
)
from autopar.ir.fingerprint import op_signature
from autopar.ir.program import Constant, Op, Program, Value

# In ops. A call costs JAX about as much as tracing a few ops, so shorter blocks gain nothing.
_SHORTEST, _LONGEST = 16, 8192
# How many later copies of a block's first ops are tried as the start of the next layer.
_TRIES = 16
# The letters for an op that repeats nowhere, and for a checkpoint group's ops after its first.
_UNIQUE, _CONTINUED = "\0", "\1"


class _Block(NamedTuple):
    """Consecutive ops, with the values that they read from earlier ops and leave to later ones.

    Blocks with equal keys compute the same function of their inputs.
    """

    ops: Sequence[Op]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    key: Hashable


def evaluate_outlined(program: Program, args: Sequence[Any], apply: Apply) -> list[Any]:
    """Like `evaluate`, for a laid-out program."""
    signals, env = fence_signals(program), dict(zip(program.inputs, args, strict=True))
    blocks = list(_blocks(program, signals))
    counts = collections.Counter(block.key for block in blocks)
    functions: dict[Hashable, Callable[..., list[Any]]] = {}
    for block in blocks:
        if counts[block.key] == 1 or len(block.ops) < _SHORTEST:
            run_ops(block.ops, env, apply, signals)
            continue
        if block.key not in functions:
            functions[block.key] = _jitted(block, apply, signals)
        results = functions[block.key](*read_values(block.inputs, env))
        env.update(zip(block.outputs, results, strict=True))
    return read_values(program.outputs, env)


def _jitted(block: _Block, apply: Apply, signals: Signals) -> Callable[..., list[Any]]:
    def layer(*args: Any) -> list[Any]:
        env = dict(zip(block.inputs, args, strict=True))
        run_ops(block.ops, env, apply, signals)
        return read_values(block.outputs, env)

    return jax.jit(layer)


def _blocks(program: Program, signals: Signals) -> Iterator[_Block]:
    """Cuts the ops between layers, and around each op that repeats nowhere."""
    text = _spelled(program.ops)
    cuts = {0, len(text), *_layer_bounds(text)}
    bounds = [i for i, letter in enumerate(text) if letter != _CONTINUED] + [len(text)]
    for start, end in itertools.pairwise(bounds):
        if text[start] == _UNIQUE:
            cuts.update((start, end))

    reads = [(*op.inputs, *signals.get(op, ())) for op in program.ops]
    last_read = {value: i for i, values in enumerate(reads) for value in values}
    last_read.update(dict.fromkeys(program.outputs, len(text)))
    for start, end in itertools.pairwise(sorted(cuts.intersection(bounds))):
        ops = program.ops[start:end]
        made = dict.fromkeys(value for op in ops for value in op.outputs)
        used = dict.fromkeys(itertools.chain(*reads[start:end]))
        inputs = [value for value in used if value not in made and not isinstance(value, Constant)]
        outputs = [value for value in made if last_read.get(value, 0) >= end]
        numbers = {value: i for i, value in enumerate((*inputs, *made))}
        wiring = tuple(tuple(map(numbers.get, values)) for values in (*reads[start:end], outputs))
        key = start if text[start] == _UNIQUE else (text[start:end], wiring)
        yield _Block(ops, inputs, outputs, key)


def _spelled(ops: Sequence[Op]) -> str:
    """A letter for each op, the same for equal ops, so that `str`'s searches can find repeats.

    A checkpoint group shares one barrier, so it must stay whole. Its first letter stands for all
    of it. Ops on values in host memory count as unique, which keeps those values out of calls.
    """
    groups = list(checkpoint_groups(ops))
    numbers: dict[Hashable, int] = collections.defaultdict(itertools.count(2).__next__)
    found = [numbers[not group[0].origin.checkpoint, *map(op_signature, group)] for group in groups]
    counts, letters = collections.Counter(found), []
    for group, number in zip(groups, found, strict=True):
        uses_host = any(value.is_on_host for op in group for value in op.inputs + op.outputs)
        first = _UNIQUE if counts[number] == 1 or uses_host else chr(number)
        letters.append(first + _CONTINUED * (len(group) - 1))
    return "".join(letters)


def _layer_bounds(text: str) -> Iterator[int]:
    """Where each copy starts and ends, of the parts of `text` that occur several times in a row."""
    start = 0
    while start < len(text):
        if layer := _layer_at(text, start):
            yield start
            while text.startswith(layer, start):
                start += len(layer)
                yield start
        else:
            start += 1


def _layer_at(text: str, start: int) -> str | None:
    """The shortest part that begins at `start` and is directly followed by a copy of itself."""
    if text[start] == _CONTINUED:
        return None
    head, end = text[start : start + _SHORTEST], start + _SHORTEST - 1
    for _ in range(_TRIES):
        end = text.find(head, end + 1, start + _LONGEST)
        if end < 0:
            break
        if text.startswith(text[start:end], end):
            return text[start:end]
    return None
