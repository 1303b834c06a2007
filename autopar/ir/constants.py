"""Computes, while planning, the values that depend on no input, such as fixed indices."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from autopar.ir import compat
from autopar.ir.dataflow import backward_slice
from autopar.ir.edit import prune
from autopar.ir.evaluate import evaluate
from autopar.ir.fingerprint import fingerprint
from autopar.ir.program import Constant, Op, Program, Value

T = TypeVar("T")
_MOST_REMEMBERED = 256


def constant_producers(program: Program) -> dict[Value, Op]:
    """Maps each value that is computed from constants alone to its op."""
    found: dict[Value, Op] = {}
    for op in program.ops:
        if all(isinstance(value, Constant) or value in found for value in op.inputs):
            found.update(dict.fromkeys(op.outputs, op))
    return found


def formula(producers: Mapping[Value, Op], inputs: Sequence[Value], result: Value) -> Program:
    """The ops that compute `result` from `inputs`, as a program."""
    stops = set(inputs)
    ops = backward_slice(producers, [result], lambda op: stops.isdisjoint(op.outputs))
    return prune(Program(tuple(inputs), tuple(ops), (result,)))


def at_once(program: Program) -> Callable[..., np.ndarray]:
    """A function that computes the one result of `program` now, whatever is being traced."""
    compiled = jax.jit(lambda *xs: evaluate(program, xs)[0])

    def run(*args: np.ndarray) -> np.ndarray:
        with compat.right_now():
            return np.asarray(compiled(*args))

    return run


def remembered(fn: Callable[..., T]) -> Callable[..., T]:
    """Caches `fn(program, ...)` by the program's contents, since layers repeat their formulas."""
    cache = collections.OrderedDict[Any, T]()

    def cached(program: Program, *args: Any) -> T:
        key = fingerprint(program), args
        if key not in cache:
            cache[key] = fn(program, *args)
            if len(cache) > _MOST_REMEMBERED:
                cache.popitem(last=False)
        return cache[key]

    return cached
