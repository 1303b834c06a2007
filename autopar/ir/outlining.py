"""Outlining: evaluates the identical layers of a program as calls of one jitted function.

JAX then traces and lowers one layer rather than all. XLA inlines the calls, so it optimizes the
same program as without them.

A *block* is a run of consecutive ops. Each op is encoded as one character, so that string search
finds the blocks that repeat. Names play no part, and the optimizer's updates of the layers' weights
are found too.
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

# A call costs JAX about as much as tracing a few ops, so shorter blocks gain nothing.
_MIN_BLOCK_OPS = 16
# These two bound the search: the ops that it looks ahead, and the matches that it tries there.
_MAX_BLOCK_OPS = 8192
_MAX_CANDIDATES = 16
# The character of an op that repeats nowhere.
_UNIQUE = chr(0)
# The character of each op of a checkpoint group but the first.
_CONTINUED = chr(1)


class _OpBlock(NamedTuple):
    """Consecutive ops, with the values that they read from earlier ops and leave to later ones.

    Blocks with equal keys compute the same function of their inputs.
    """

    ops: Sequence[Op]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    key: Hashable


def evaluate_outlined(program: Program, args: Sequence[Any], apply: Apply) -> list[Any]:
    """Like `evaluate`, but traces each repeated block once. The program must be laid out."""
    signals = fence_signals(program)
    blocks = list(_blocks(program, signals))
    counts = collections.Counter(block.key for block in blocks)
    env = dict(zip(program.inputs, args, strict=True))
    functions: dict[Hashable, Callable[..., list[Any]]] = {}
    for block in blocks:
        if counts[block.key] == 1 or len(block.ops) < _MIN_BLOCK_OPS:
            run_ops(block.ops, env, apply, signals)
            continue
        if block.key not in functions:
            functions[block.key] = _jitted(block, apply, signals)
        results = functions[block.key](*read_values(block.inputs, env))
        env.update(zip(block.outputs, results, strict=True))
    return read_values(program.outputs, env)


def _jitted(block: _OpBlock, apply: Apply, signals: Signals) -> Callable[..., list[Any]]:
    def layer(*args: Any) -> list[Any]:
        env = dict(zip(block.inputs, args, strict=True))
        run_ops(block.ops, env, apply, signals)
        return read_values(block.outputs, env)

    return jax.jit(layer)


def _blocks(program: Program, signals: Signals) -> Iterator[_OpBlock]:
    """Divides all the ops into blocks."""
    text = _encode(program.ops)
    reads = [(*op.inputs, *signals.get(op, ())) for op in program.ops]
    last_read = {value: i for i, values in enumerate(reads) for value in values}
    last_read.update(dict.fromkeys(program.outputs, len(text)))
    for start, end in itertools.pairwise(_block_bounds(text)):
        ops = program.ops[start:end]
        made = dict.fromkeys(value for op in ops for value in op.outputs)
        used = dict.fromkeys(itertools.chain(*reads[start:end]))
        inputs = [value for value in used if value not in made and not isinstance(value, Constant)]
        outputs = [value for value in made if last_read.get(value, 0) >= end]
        # A constant has no number, since the character of its op already stands for its contents.
        numbers = {value: i for i, value in enumerate((*inputs, *made))}
        wiring = tuple(tuple(map(numbers.get, values)) for values in (*reads[start:end], outputs))
        # A unique op gets a key that no other block has.
        key = start if text[start] == _UNIQUE else (text[start:end], wiring)
        yield _OpBlock(ops, inputs, outputs, key)


def _encode(ops: Sequence[Op]) -> str:
    """A character for each op, which equal ops share.

    A checkpoint group has one barrier, so it must stay whole. Its first character stands for all of
    it. Ops on values in host memory count as unique, which keeps those values out of calls.
    """
    groups = list(checkpoint_groups(ops))
    new_codes = itertools.count(ord(_CONTINUED) + 1)
    code_of: dict[Hashable, int] = collections.defaultdict(new_codes.__next__)
    codes = [code_of[_group_signature(group)] for group in groups]
    counts = collections.Counter(codes)
    parts = []
    for group, code in zip(groups, codes, strict=True):
        uses_host = any(value.is_on_host for op in group for value in op.inputs + op.outputs)
        first = _UNIQUE if counts[code] == 1 or uses_host else chr(code)
        parts.append(first + _CONTINUED * (len(group) - 1))
    return "".join(parts)


def _group_signature(group: Sequence[Op]) -> Hashable:
    has_barrier = group[0].origin.checkpoint is not None
    return has_barrier, *map(op_signature, group)


def _block_bounds(text: str) -> list[int]:
    """Blocks end between repeats and around each unique op, but never inside a checkpoint group."""
    group_bounds = [i for i, character in enumerate(text) if character != _CONTINUED] + [len(text)]
    bounds = {0, len(text), *_repeat_bounds(text)}
    for start, end in itertools.pairwise(group_bounds):
        if text[start] == _UNIQUE:
            bounds.update((start, end))
    return sorted(bounds.intersection(group_bounds))


def _repeat_bounds(text: str) -> Iterator[int]:
    """Yields the boundaries of the substrings that repeat back to back."""
    start = 0
    while start < len(text):
        if repeat := _repeat_at(text, start):
            yield start
            while text.startswith(repeat, start):
                start += len(repeat)
                yield start
        else:
            start += 1


def _repeat_at(text: str, start: int) -> str | None:
    """The shortest substring at `start`, of at least `_MIN_BLOCK_OPS`, that repeats at its end."""
    if text[start] == _CONTINUED:
        return None
    head = text[start : start + _MIN_BLOCK_OPS]
    end = start + _MIN_BLOCK_OPS - 1
    for _ in range(_MAX_CANDIDATES):
        end = text.find(head, end + 1, start + _MAX_BLOCK_OPS)
        if end < 0:
            break
        if text.startswith(text[start:end], end):
            return text[start:end]
    return None
