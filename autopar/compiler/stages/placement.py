"""Decides which stages own the ops outside the loops: the optimizer follows its weights."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autopar.compiler.stages.backward import stages_reading
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.dataflow import dependents
from autopar.ir.edit import clone
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import JobKind, Phase, Site

Owners = frozenset[int]
_ASSOCIATIVE = frozenset({"add", "add_any", "and", "max", "min", "or"})


def find_owners(
    program: Program, weights: Sequence[Value], sites: Mapping[Op, Site], anchors: Mapping[Op, int]
) -> tuple[Program, dict[Value, Owners]]:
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
            finder.add(op, finder.owners_of(op))
    return program.replace(ops=tuple(finder.ops)), finder.owners


class _Finder:
    def __init__(self, owners: dict[Value, Owners]) -> None:
        self.owners = owners
        self.ops: list[Op] = []
        self.results: dict[Value, Sequence[Value]] = {}  # All those of the value's op.
        self.spans: dict[Value, Owners] = {}  # The homes that `_meeting` narrowed.
        self.subtotals: dict[tuple[str, Value], dict[Owners | None, Value]] = {}

    def add(self, op: Op, home: Owners | None) -> Value:
        self.ops.append(op)
        self.results.update(dict.fromkeys(op.outputs, op.outputs))
        if home:
            self.owners.update(dict.fromkeys(op.outputs, home))
        return op.outputs[0]

    def owners_of(self, op: Op) -> Owners | None:
        is_scalar = all(value.size <= 1 for value in op.outputs)
        homed = [value for value in op.inputs if value in self.owners]
        if large := [self.owners[value] for value in homed if value.size > 1]:
            home = frozenset.intersection(*large) or self._meeting(homed)
        elif homed and is_scalar:
            home = frozenset.intersection(*(self.owners[value] for value in homed))
        else:
            return None
        # Computed once, a tied weight's norm is the same to the last bit on all its stages.
        return frozenset({min(home)}) if home and is_scalar else home

    def _meeting(self, values: Sequence[Value]) -> Owners:
        """All the stages of a tied weight add its gradients.

        Each term is made once and sent, or XLA could fuse it differently on each stage, and the
        copies of the weight would drift apart.
        """
        large = [value for value in values if value.size > 1]
        home = frozenset().union(*(self.spans.get(value, self.owners[value]) for value in large))
        for value in filter(self.results.__contains__, large):
            self.spans.setdefault(value, self.owners[value])
            first = frozenset({min(self.owners[value])})
            self.owners.update(dict.fromkeys(self.results[value], first))
        return home

    def regroup(self, op: Op) -> bool:
        """Adds a scalar sum as a sum of subtotals, so that each stage sends one number."""
        if op.name not in _ASSOCIATIVE or any(value.ndim for value in op.inputs):
            return False
        terms = [self.subtotals.get((op.name, v)) or {self.owners.get(v): v} for v in op.inputs]
        left, right = terms
        if len({*left, *right} - {None}) <= 1:
            return False
        subtotals = left | right
        for home in right:
            if home in left:
                subtotals[home] = self.add(clone(op, [left[home], right[home]]), home)
        *others, last = subtotals.values()
        total = functools.reduce(lambda a, b: self.add(clone(op, [a, b]), None), others)
        self.subtotals[op.name, self.add(op.replace(inputs=(total, last)), None)] = subtotals
        return True


class Scope(NamedTuple):
    """Who shares one copy of an op: a stage, or just its `loop` if the op was moved into one."""

    stage: int
    loop: Phase | None = None


class Demands:
    """The copies of each op that the step's outputs need.

    Attributes:
        runs: For each op, the site of its copy in each scope.
        sends: For each value that changes stage, the stage that each receiver gets it from.
        holders: For each input, the stages that hold it.
        output_stages: For each output, the stages that hold it.
        end: The phase in which the step's outputs are made.
    """

    def __init__(
        self,
        program: Program,
        boundary: Boundary,
        sites: Mapping[Op, Site],
        owners: Mapping[Value, Owners],
        placement: Sequence[int],
    ) -> None:
        self.runs: dict[Op, dict[Scope, Site]] = collections.defaultdict(dict)
        self.sends: dict[Value, dict[int, int]] = collections.defaultdict(dict)
        self.holders = {value: set(owners.get(value, ())) for value in program.inputs}
        self.end = max((op.site.after_loop().phase for op in program.ops), default=Phase())
        self._program, self._sites, self._owners_of = program, sites, owners
        self._placement, self._last = placement, placement[-1]
        self._variable = dependents(program, program.inputs)
        self.output_stages = self._need_outputs(boundary)

    def _need_outputs(self, boundary: Boundary) -> list[set[int]]:
        """An output that replaces an input lives wherever that input does."""
        inputs, every = self._program.inputs, set(self._placement)
        replacing: list[tuple[Value, Value]] = []
        stages: list[set[int]] = []
        for j, (new, alias) in enumerate(zip(self._program.outputs, boundary.aliases, strict=True)):
            if alias is None:
                stages.append(every if j in boundary.everywhere else {self._own_stage(new)})
                for stage in sorted(stages[-1]):
                    self._need(new, Site(self.end, stage))
            else:
                replacing.append((new, inputs[alias]))
                stages.append(self.holders[inputs[alias]])  # The same set, which still grows below.
        for value, leaf in zip(inputs, boundary.leaves, strict=True):
            if leaf.is_everywhere:
                self.holders[value] |= every
        self._follow_inputs(replacing)
        for new, old in replacing:
            if not self.holders[old]:  # State that nothing else reads.
                self.holders[old].add(self._own_stage(new))
                self._need(new, Site(self.end, self._own_stage(new)))
        self._follow_inputs(replacing)
        return stages

    def _own_stage(self, value: Value) -> int:
        return max(self._owners_of.get(value, {self._last}))

    def _follow_inputs(self, replacing: list[tuple[Value, Value]]) -> None:
        done: set[tuple[Value, int]] = set()
        # Computing an output on a stage can bring further inputs there.
        while todo := [
            (v, s) for v, old in replacing for s in sorted(self.holders[old]) if (v, s) not in done
        ]:
            for value, stage in todo:
                self._need(value, Site(self.end, stage))
            done.update(todo)

    def _need(self, value: Value, site: Site) -> None:
        pending = [(value, site)]
        while pending:
            value, site = pending.pop()
            op = self._program.producers.get(value)
            if op is None:
                self.holders.get(value, set()).add(site.stage)
                continue
            at = self._site_for(op, site)
            if at.stage != site.stage:
                self.sends[value][site.stage] = at.stage
            scope = Scope(at.stage, at.phase if at.in_loop and not op.site.in_loop else None)
            if scope not in self.runs[op] or at < self.runs[op][scope]:
                self.runs[op][scope] = at
                pending += zip(op.inputs, op.operand_sites(at), strict=True)

    def _site_for(self, op: Op, user: Site) -> Site:
        if op in self._sites:
            return self._sites[op]
        if op.site.in_loop and user.phase == op.site.phase:
            return user
        if op.site.in_loop:
            stage = user.stage if user.stage in self._placement else self._last
            return Site(op.site.phase, stage, JobKind.FORWARD, self._placement.index(stage))
        home = self._owners_of.get(op.outputs[0], {user.stage})
        is_elsewhere = op.name == primitives.ANNOTATE and user.stage not in home
        if user.in_loop and self._is_free_to_repeat(op) and not is_elsewhere:
            return user
        return user.before_loop().on_stage(user.stage if user.stage in home else min(home))

    def _is_free_to_repeat(self, op: Op) -> bool:
        """Whether redoing `op` for each micro-batch is cheaper than keeping its result."""
        is_tiny = all(value.size <= 1 for value in (*op.inputs, *op.outputs))
        is_constant = op.outputs[0] not in self._variable
        is_cheap = op.name in primitives.CHEAP and (is_tiny or is_constant)
        return op.name in primitives.VIEWS or is_cheap
