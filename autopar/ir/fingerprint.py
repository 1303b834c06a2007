"""Hashes a program, so that identical programs are recognised across stages and processes."""

import collections
import dataclasses
import enum
import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from autopar.ir import compat, primitives
from autopar.ir.program import Constant, Op, Program, Value, is_key
from autopar.layout.attrs import entries_of

_dtype_name = functools.cache(str)
_Scalar = str | int | float | complex | np.generic | np.dtype | enum.Enum | None


def fingerprint(program: Program, across_processes: bool = False) -> str:
    """A hash of the program's ops, types and layouts, ignoring devices, sites and source lines.

    A primitive or an opaque param, such as a function, is hashed by identity. With
    `across_processes`, where identities mean nothing, only its name or type is hashed.
    """
    text = "\n".join(_lines(program, across_processes))
    return hashlib.sha256(text.encode()).hexdigest()


def op_signature(op: Op) -> Hashable:
    """A key that two laid-out ops share only if they compute the same function of their operands.

    Constant operands are part of the function. As in `fingerprint`, sites and source lines are not.
    """
    tensors = [
        (v.shape, v.dtype, v.weak_type, _digest(v) if isinstance(v, Constant) else None)
        for v in op.inputs + op.outputs
    ]
    regions = map(fingerprint, op.regions)
    return _operation(op, False), op.dist_attr, len(op.inputs), *tensors, *regions


def _digest(constant: Constant) -> bytes:
    data = constant.data
    if is_key(constant.dtype):
        with compat.right_now():
            data = jax.random.key_data(data)
    return hashlib.sha256(np.asarray(data).tobytes()).digest()


def _operation(op: Op, across_processes: bool) -> Hashable:
    """What an op does, apart from its operands, types and regions."""
    # A sharding constraint's params are skipped, since the layouts already reflect them.
    given = {} if op.name == primitives.ANNOTATE else op.params
    params = sorted([(key, _param(value, across_processes)) for key, value in given.items()])
    draws = any(is_key(v.dtype) for v in op.inputs) and op.origin.threefry_partitionable
    func = op.params["func"].name if op.name in primitives.RESHARDS else None
    primitive = None if across_processes else id(op.primitive)  # Two may have the same name.
    return op.name, primitive, func, draws, *params


def _lines(program: Program, across_processes: bool) -> Iterator[str]:
    """Yields the text to hash: a line per op, with values numbered in order of appearance."""
    numbers: dict[Any, int] = collections.defaultdict(itertools.count().__next__)

    def name(value: Value) -> Any:
        if isinstance(value, Constant):
            return value.shape, _dtype_name(value.dtype), _digest(value)
        attr = program.attrs.get(value)
        layout = attr and (attr.mesh.shape, entries_of(attr))
        return numbers[value], value.shape, _dtype_name(value.dtype), layout

    yield str([name(value) for value in program.inputs])
    for op in program.ops:
        barrier = op.origin.checkpoint and numbers[op.origin.checkpoint]
        yield str((_operation(op, across_processes), barrier, [*map(name, op.inputs + op.outputs)]))
        for region in op.regions:
            yield from _lines(region, across_processes)
    yield str([name(value) for value in program.outputs])


def _param(value: Any, across_processes: bool) -> str:
    """The text that stands for one param in the hash."""
    if isinstance(value, frozenset):
        value = sorted(value, key=str)
    if isinstance(value, tuple | list):
        return str([_param(part, across_processes) for part in value])
    if isinstance(value, _Scalar) or type(value).__name__.endswith("DimensionNumbers"):
        return repr(value)
    if isinstance(value, Program):
        return fingerprint(value, across_processes)
    if isinstance(value, np.ndarray):
        return str((value.shape, value.dtype, value.tobytes()))
    # A dataclass sets `is_plain_data` if its fields fully determine its behaviour.
    if getattr(value, "is_plain_data", False):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return type(value).__name__ + _param(fields, across_processes)
    # Other objects cannot be hashed by `repr`, which may omit data, such as a jaxpr's constants.
    return type(value).__name__ if across_processes else str(id(value))
