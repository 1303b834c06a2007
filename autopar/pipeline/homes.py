"""Decides which stages own the ops outside the loops: the optimizer follows its weights."""

import functools
from collections.abc import Mapping, Sequence

from autopar.ir.edit import clone
from autopar.ir.program import Op, Program, Site, Value
from autopar.pipeline.cuts import stages_reading

Home = frozenset[int]
_ASSOCIATIVE = frozenset({"add", "add_any", "and", "max", "min", "or"})


def find_homes(
    program: Program, weights: Sequence[Value], sites: Mapping[Op, Site]
) -> tuple[Program, dict[Value, Home]]:
    """The stages that may compute each value, and the program with its scalar sums regrouped.

    A value without a home, such as the learning rate, is computed by every stage that needs it.
    """
    readers = stages_reading(program, {op: site.stage for op, site in sites.items()})
    finder = _Finder({w: frozenset(readers[w]) for w in weights if w in readers})
    for op in program.ops:
        if op in sites:
            finder.add(op, frozenset({sites[op].stage}))
        elif op.site.in_loop:
            finder.add(op, None)
        elif not finder.regroup(op):
            finder.add(op, finder.home_of(op))
    return program.replace(ops=tuple(finder.ops)), finder.homes


class _Finder:
    def __init__(self, homes: dict[Value, Home]) -> None:
        self.homes = homes
        self.ops: list[Op] = []
        self.subtotals: dict[tuple[str, Value], dict[Home | None, Value]] = {}

    def add(self, op: Op, home: Home | None) -> Value:
        self.ops.append(op)
        if home:
            self.homes.update(dict.fromkeys(op.outputs, home))
        return op.outputs[0]

    def home_of(self, op: Op) -> Home | None:
        is_scalar = all(value.size <= 1 for value in op.outputs)
        homed = [value for value in op.inputs if value in self.homes]
        if large := [self.homes[value] for value in homed if value.size > 1]:
            home = frozenset.intersection(*large) or frozenset.union(*large)
        elif homed and is_scalar:
            home = frozenset.intersection(*(self.homes[value] for value in homed))
        else:
            return None
        # Computed once, a tied weight's norm is the same to the last bit on all its stages.
        return frozenset({min(home)}) if home and is_scalar else home or None

    def regroup(self, op: Op) -> bool:
        """Adds a scalar sum as a sum of subtotals, so that each stage sends one number."""
        if op.name not in _ASSOCIATIVE or any(value.ndim for value in op.inputs):
            return False
        left, right = (
            self.subtotals.get((op.name, v)) or {self.homes.get(v): v} for v in op.inputs
        )
        if len({*left, *right} - {None}) <= 1:
            return False
        subtotals = dict(left)
        for home, term in right.items():
            subtotals[home] = (
                self.add(clone(op, [left[home], term]), home) if home in left else term
            )
        *others, last = subtotals.values()
        total = functools.reduce(lambda a, b: self.add(clone(op, [a, b]), None), others)
        self.subtotals[op.name, self.add(op.replace(inputs=(total, last)), None)] = subtotals
        return True
