"""Finds the values that are equal because equal ops make them from equal operands."""

import collections
import contextlib
import itertools
from collections.abc import Hashable
from typing import TypeGuard

import numpy as np

from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value, is_key
from autopar.ir.scans import ScanParts


def find_twins(program: Program) -> dict[Value, Value]:
    """For each forward or recomputed value that repeats an earlier one of its phase, that one."""
    numbering, first, twins = _Numbering(), dict[Hashable, Value](), dict[Value, Value]()
    for op in program.ops:
        if op.role is not Role.BACKWARD or op.origin.is_recomputed:
            numbering.add(op, op.site.stage)
            for value in op.outputs:
                original = first.setdefault((numbering.of(value), op.site.phase), value)
                twins |= {} if original is value else {value: original}
    return twins


def first_equals(program: Program) -> dict[Value, Value]:
    """For each value that repeats an earlier one, whatever their roles, the first such."""
    numbering, first, found = _Numbering(), dict[int, Value](), dict[Value, Value]()
    for op in program.ops:
        numbering.add(op, 0)
        for value in (*op.inputs, *op.outputs):
            original = first.setdefault(numbering.of(value), value)
            found |= {} if original is value else {value: original}
    return found


def _is_literal(value: Value, cast: Op) -> TypeGuard[Constant]:
    return isinstance(value, Constant) and not value.ndim and value.dtype == cast.outputs[0].dtype


class _Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
        self._known: dict[Value, int] = {}
        self._depth = 0

    def of(self, value: Value) -> int:
        if isinstance(value, Constant) and not is_key(value.dtype):
            data = np.asarray(value.data, value.dtype).tobytes()
            return self._numbers[value.shape, value.dtype, data]
        return self._known[value] if value in self._known else self._numbers[value]

    def add(self, op: Op, stage: int) -> None:
        if op.name == "scan":
            self._add_scan(op, stage)
        elif op.name == "convert_element_type" and _is_literal(source := op.inputs[0], op):
            # JAX folds the cast of a literal in one copy of an op, and not always in the other.
            (result,) = op.outputs
            self._known[result] = self.of(Constant((), result.dtype, data=source.data))
        elif not op.regions:
            key = op.name, tuple(op.params.items()), tuple(map(self.of, op.inputs)), stage
            with contextlib.suppress(TypeError):  # A param that cannot be compared.
                self._known.update({v: self._numbers[key, i] for i, v in enumerate(op.outputs)})

    def _add_scan(self, op: Op, stage: int) -> None:
        """Two scans whose carries start and step alike end alike, whatever else they stack."""
        scan, known, numbers = ScanParts.of(op), self._known, self._numbers
        self._depth += 1
        known.update({inner: self.of(outer) for outer, inner in scan.consts})
        known.update({v: numbers["x", self._depth, self.of(outer)] for outer, v in scan.xs})
        for i, (outer, inner) in enumerate(scan.inits):
            known[inner] = numbers["carry", self._depth, i, self.of(outer)]
        for inner_op in scan.ops:
            self.add(inner_op, stage)
        self._depth -= 1
        carries = tuple(self.of(pair.inner) for pair in (*scan.inits, *scan.finals))
        key = op.params["length"], op.params["reverse"], carries
        known.update({outer: numbers[key, i] for i, (outer, _) in enumerate(scan.finals)})
