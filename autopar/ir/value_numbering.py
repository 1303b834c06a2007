"""Value numbering, as in CSE: finds values that equal ops compute from equal operands."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import TypeGuard

import jax
import numpy as np

from autopar.ir import primitives
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value, is_key
from autopar.ir.scans import ScanParts

Meaning = Callable[[Op], Hashable | None]
"""Returns a key that stands for an op's params when ops are compared, or `None` to use them all."""


def find_duplicates(program: Program) -> dict[Value, Value]:
    """Maps each duplicate value to the first equal value of its stage and phase.

    Backward ops are skipped, unless they recompute forward ones.
    """
    numbering = Numbering()
    first, duplicates = dict[Hashable, Value](), dict[Value, Value]()
    for op in program.ops:
        if op.role is not Role.BACKWARD or op.origin.is_recomputed:
            numbering.add(op, op.site.stage)
            for value in op.outputs:
                original = first.setdefault((numbering.of(value), op.site.phase), value)
                if original is not value:
                    duplicates[value] = original
    return duplicates


def first_equals(program: Program) -> dict[Value, Value]:
    """Maps each duplicate value to the first equal value, whatever their roles and sites."""
    numbering = Numbering()
    first, found = dict[int, Value](), dict[Value, Value]()
    for op in program.ops:
        numbering.add(op, 0)
        for value in (*op.inputs, *op.outputs):
            original = first.setdefault(numbering.of(value), value)
            if original is not value:
                found[value] = original
    return found


def later_equals(equals: Mapping[Value, Value]) -> collections.defaultdict[Value, list[Value]]:
    """Maps each first value to its duplicates, in program order. Other keys give an empty list."""
    found = collections.defaultdict(list)
    for value, first in equals.items():
        found[first].append(value)
    return found


def signatures(program: Program, meaning: Meaning) -> dict[Op, Hashable]:
    """Gives each op, at any depth, a key that it shares with its duplicates.

    Ops in two scans' bodies are duplicates only if the scans' own keys are equal too.
    """
    numbering = Numbering(meaning)
    for op in program.ops:
        numbering.add(op, 0)
    return {op: numbering.scans.get(op, numbering.of(op.outputs[0])) for op in program.walk()}


def _is_opaque(constant: Constant) -> bool:
    """Whether a constant's bytes cannot be read, so that it is compared by identity."""
    return is_key(constant.dtype) or isinstance(constant.data, jax.core.Tracer)


def _is_literal(value: Value, cast: Op) -> TypeGuard[Constant]:
    """Whether `value` is a scalar constant that already has the dtype that `cast` converts to."""
    return isinstance(value, Constant) and not value.ndim and value.dtype == cast.outputs[0].dtype


class Numbering:
    """Gives equal values equal numbers. Ops added with different scopes are never equal."""

    def __init__(self, meaning: Meaning = lambda _: None) -> None:
        self._meaning = meaning
        self._numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
        self._known: dict[Value, int] = {}
        self._depth = 0
        self.scans: dict[Op, Hashable] = {}

    def of(self, value: Value) -> int:
        """The number of `value`. Constants are numbered by their contents."""
        if isinstance(value, Constant) and not _is_opaque(value):
            data = np.asarray(value.data, value.dtype).tobytes()
            return self._numbers[value.shape, value.dtype, data]
        return self._known[value] if value in self._known else self._numbers[value]

    def add(self, op: Op, scope: Hashable) -> None:
        """Numbers the results of `op`. Ops must be added in program order."""
        if op.name == "scan":
            self._add_scan(op, scope)
        elif op.name == "convert_element_type" and _is_literal(source := op.inputs[0], op):
            # JAX may fold a literal's cast in one copy of an op but not in the other, so give the
            # cast the literal's number.
            (result,) = op.outputs
            self._known[result] = self.of(Constant((), result.dtype, data=source.data))
        elif op.name == primitives.OFFLOAD:
            self._known[op.outputs[0]] = self.of(op.inputs[0])
        elif not op.regions or self._meaning(op):
            params = self._meaning(op) or tuple(op.params.items())
            key = op.name, op.primitive, params, tuple(map(self.of, op.inputs)), scope
            with contextlib.suppress(TypeError):  # An unhashable param leaves the op unique.
                self._known.update({v: self._numbers[key, i] for i, v in enumerate(op.outputs)})

    def _add_scan(self, op: Op, scope: Hashable) -> None:
        """Two scans are equal if their carries start and update equally, whatever their `ys`."""
        scan, known, numbers = ScanParts.of(op), self._known, self._numbers
        self._depth += 1
        known.update({inner: self.of(outer) for outer, inner in scan.consts})
        known.update({v: numbers["x", self._depth, self.of(outer)] for outer, v in scan.xs})
        for i, (outer, inner) in enumerate(scan.inits):
            known[inner] = numbers["carry", self._depth, i, self.of(outer)]
        for inner_op in scan.ops:
            self.add(inner_op, scope)
        self._depth -= 1
        carries = tuple(self.of(pair.inner) for pair in (*scan.inits, *scan.finals))
        key = self.scans[op] = op.params["length"], op.params["reverse"], carries
        known.update({outer: numbers[key, i] for i, (outer, _) in enumerate(scan.finals)})
        known.update({outer: numbers[key, "y", self.of(inner)] for outer, inner in scan.ys})
