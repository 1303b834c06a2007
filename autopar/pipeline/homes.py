"""Decides which stages own the ops outside the loops: the optimizer follows its weights."""

import functools
from collections.abc import Mapping, Sequence

from autopar.ir.edit import clone
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site
from autopar.pipeline.mirror import stages_reading

Home = frozenset[int]
_ASSOCIATIVE = frozenset({"add", "add_any", "and", "max", "min", "or"})


def find_homes(
    program: Program, weights: Sequence[Value], sites: Mapping[Op, Site], anchors: Mapping[Op, int]
) -> tuple[Program, dict[Value, Home]]:
    """The stages that may compute each value, and the program with its scalar sums regrouped.

    A value without a home, such as the learning rate, is computed by every stage that needs it.
    `anchors` has the stages of the ops outside the loops that the user placed.
    """
    placed = {**{op: site.stage for op, site in sites.items()}, **anchors}
    readers = stages_reading(program, placed)
    finder = _Finder({w: frozenset(readers[w]) for w in weights if w in readers})
    for op in program.ops:
        if op in placed:
            finder.add(op, frozenset({placed[op]}))
        elif op.site.in_loop:
            finder.add(op, None)
        elif not finder.regroup(op):
            finder.add(op, finder.home_of(op))
    return program.replace(ops=tuple(finder.ops)), finder.homes


class _Finder:
    def __init__(self, homes: dict[Value, Home]) -> None:
        self.homes = homes
        self.ops: list[Op] = []
        self.results: dict[Value, Sequence[Value]] = {}  # All those of the value's op.
        self.spans: dict[Value, Home] = {}  # The homes that `_meeting` narrowed.
        self.subtotals: dict[tuple[str, Value], dict[Home | None, Value]] = {}

    def add(self, op: Op, home: Home | None) -> Value:
        self.ops.append(op)
        self.results.update(dict.fromkeys(op.outputs, op.outputs))
        if home:
            self.homes.update(dict.fromkeys(op.outputs, home))
        return op.outputs[0]

    def home_of(self, op: Op) -> Home | None:
        is_scalar = all(value.size <= 1 for value in op.outputs)
        homed = [value for value in op.inputs if value in self.homes]
        if large := [self.homes[value] for value in homed if value.size > 1]:
            home = frozenset.intersection(*large) or self._meeting(homed)
        elif homed and is_scalar:
            home = frozenset.intersection(*(self.homes[value] for value in homed))
        else:
            return None
        # Computed once, a tied weight's norm is the same to the last bit on all its stages.
        return frozenset({min(home)}) if home and is_scalar else home or None

    def _meeting(self, values: Sequence[Value]) -> Home:
        """All the stages of a tied weight add its gradients.

        Each term is made once and sent, or XLA could fuse it differently on each stage, and the
        copies of the weight would drift apart.
        """
        large = [value for value in values if value.size > 1]
        home = frozenset().union(*(self.spans.get(value, self.homes[value]) for value in large))
        for value in filter(self.results.__contains__, large):
            self.spans.setdefault(value, self.homes[value])
            self.homes.update(
                dict.fromkeys(self.results[value], frozenset({min(self.homes[value])}))
            )
        return home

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
