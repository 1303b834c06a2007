"""Op placement: decides where the ops that the cuts leave open run, and which values are sent.

The cuts place the loop ops that are tied to a stage. The rest, such as the optimizer, masks and
learning-rate schedules, are placed in two sweeps:

1. `find_owners` goes forwards, and finds the owner stages of each value: those that may compute it.
   A weight's owners read it, and its optimizer ops follow it.
2. `OpPlacement` goes backwards from the outputs, and lists the copies of each op and the transfers
   that they need. A value without owners is computed wherever it is needed.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autopar.compiler.stages.backward import stages_reading
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.dataflow import dependents
from autopar.ir.edit import clone
from autopar.ir.kinds import Kinds
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import JobKind, Phase, Site

Owners = frozenset[int]
_ASSOCIATIVE = frozenset({"add", "add_any", "and", "max", "min", "or"})


def find_owners(
    program: Program, weights: Sequence[Value], sites: Mapping[Op, Site], fixed: Mapping[Op, int]
) -> tuple[Program, dict[Value, Owners]]:
    """Finds each value's owner stages. Returns the program, with sums regrouped, and the owners.

    A value without owners, such as the learning rate, is computed by every stage that needs it.
    `sites` has the loop ops that the cuts placed. `fixed` has the stages of ops outside the loops
    that are already decided: the user's moves, and `RESTACK` ops. See `_OwnerFinder.regroup` for
    the sums.
    """
    placed = {**{op: site.stage for op, site in sites.items()}, **fixed}
    readers = stages_reading(program, placed)
    finder = _OwnerFinder({w: frozenset(readers[w]) for w in weights if w in readers})
    unread = Kinds(program, ()).parameters.intersection(weights) - readers.keys()
    last = frozenset({max(placed.values(), default=0)})
    for op in program.ops:
        # A weight that no stage reads may still be in a penalty or a norm. One stage computes that,
        # or each would hold the weight and update it with its own rounding.
        is_loose = not unread.isdisjoint(op.inputs) and finder.owners.keys().isdisjoint(op.inputs)
        is_reduced = all(v.size <= 1 for v in op.outputs) and any(v.size > 1 for v in op.inputs)
        if is_loose and not is_reduced:
            unread.update(op.outputs)
        if op in placed:
            finder.add(op, frozenset({placed[op]}))
        elif op.site.in_loop:
            finder.add(op, None)
        elif is_loose and is_reduced:
            finder.add(op, last)
        elif not finder.regroup(op):
            finder.add(op, finder.owners_of(op))
    return program.replace(ops=tuple(finder.ops)), finder.owners


class _OwnerFinder:
    """Propagates owner stages from operands to results, while it rebuilds the list of ops.

    Attributes:
        weights: The inputs that have owners.
        subtotals: For a regrouped sum, by op name and result, its subtotal for each set of owners.
    """

    def __init__(self, owners: dict[Value, Owners]) -> None:
        self.owners = owners
        self.weights = frozenset(owners)
        self.ops: list[Op] = []
        self.subtotals: dict[tuple[str, Value], dict[Owners | None, Value]] = {}

    def add(self, op: Op, stages: Owners | None) -> Value:
        """Appends `op`, records `stages` as its results' owners if any, and returns the first."""
        self.ops.append(op)
        if stages:
            self.owners.update(dict.fromkeys(op.outputs, stages))
        return op.outputs[0]

    def owners_of(self, op: Op) -> Owners | None:
        """The owners of an op outside the loops. None or an empty set means any stage.

        They are the stages that own all its array operands. Scalar operands decide only if all the
        owned operands and the results are scalars, since a scalar is cheap to send.
        """
        is_scalar = all(value.size <= 1 for value in op.outputs)
        owned = [value for value in op.inputs if value in self.owners]
        if large := [self.owners[value] for value in owned if value.size > 1]:
            stages = frozenset.intersection(*large) or self._one_owner(owned)
        elif owned and is_scalar:
            stages = frozenset.intersection(*(self.owners[value] for value in owned))
        else:
            return None
        # One stage computes a scalar and sends it, so that a tied weight's norm is bitwise equal
        # on all its stages.
        return frozenset({min(stages)}) if stages and is_scalar else stages

    def _one_owner(self, values: Sequence[Value]) -> Owners:
        """The stage of an op whose array operands have no owner in common.

        This is where a tied weight's gradients are added up, so that one stage updates the weight
        and sends it to the others. If each made the update, XLA could round it differently on each,
        and the copies would drift apart. It is the first stage, whose gradient is ready last,
        unless the op reads a weight, which then need not be held there too.
        """
        large = [value for value in values if value.size > 1]
        deciding = self.weights.intersection(large) or large
        return frozenset({min(min(self.owners[value]) for value in deciding)})

    def regroup(self, op: Op) -> bool:
        """Reassociates a scalar sum across stages, so that each stage sends only one subtotal.

        A global norm adds one term per weight. With `a` terms on one stage and `b` terms on
        another, `a1 + b1 + a2 + b2` becomes `(a1 + a2) + (b1 + b2)`. The same goes for max, min,
        and, or. Returns whether `op` was such a sum, and so has been appended.
        """
        if op.name not in _ASSOCIATIVE or any(value.ndim for value in op.inputs):
            return False
        terms = [self.subtotals.get((op.name, v)) or {self.owners.get(v): v} for v in op.inputs]
        left, right = terms
        if len({*left, *right} - {None}) <= 1:
            return False
        subtotals = left | right
        for stages in right:
            if stages in left:
                subtotals[stages] = self.add(clone(op, [left[stages], right[stages]]), stages)
        *others, last = subtotals.values()
        total = functools.reduce(lambda a, b: self.add(clone(op, [a, b]), None), others)
        self.subtotals[op.name, self.add(op.replace(inputs=(total, last)), None)] = subtotals
        return True


class Scope(NamedTuple):
    """The users that share one copy of an op: a whole stage, or just one `loop` on it.

    `loop` is set only for an op from outside the loops that is recomputed inside that one.
    """

    stage: int
    loop: Phase | None = None


class OpPlacement:
    """The copies of ops and the transfers that the step's outputs need, found backwards from them.

    An op that no output needs gets no copy.

    Attributes:
        runs: For each op, the site of its copy in each scope.
        sends: For each value that changes stage, `{receiving stage: sending stage}`.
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
        self._input_dependent = dependents(program, program.inputs)
        self.output_stages = self._need_outputs(boundary)

    def _need_outputs(self, boundary: Boundary) -> list[set[int]]:
        """Requests every output on the stages that must hold it, and returns those stages.

        An output that aliases an input, such as an updated weight, lives wherever that input does.
        Any other lives on one stage, unless the boundary wants it on all.
        """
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
        self._need_aliased(replacing)
        for new, old in replacing:
            if not self.holders[old]:  # No stage reads this state, but one must hold it.
                self.holders[old].add(self._own_stage(new))
                self._need(new, Site(self.end, self._own_stage(new)))
        self._need_aliased(replacing)
        return stages

    def _own_stage(self, value: Value) -> int:
        """One stage to hold `value`: its last owner, or else the stage of the last segment."""
        return max(self._owners_of.get(value, {self._last}))

    def _need_aliased(self, replacing: list[tuple[Value, Value]]) -> None:
        """For each `(output, aliased input)`, requests the output on every stage with the input."""
        done: set[tuple[Value, int]] = set()
        # Computing an output on a stage can bring more inputs there, so repeat to a fixed point.
        while todo := [
            (v, s) for v, old in replacing for s in sorted(self.holders[old]) if (v, s) not in done
        ]:
            for value, stage in todo:
                self._need(value, Site(self.end, stage))
            done.update(todo)

    def _need(self, value: Value, site: Site) -> None:
        """Records that `value` is read at `site`, with all the ops and transfers that this takes.

        A scope has one copy of an op, which runs at the earliest site that needs it.
        """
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
        """Where `op` runs for a reader at the site `user`.

        An op that the cuts placed stays there. Any other loop op runs in its reader's job, or, for
        a reader outside its loop, in a forward job. An op outside the loops runs in its reader's
        job if it is cheap to recompute, and otherwise once per step on an owner, if possible the
        reader's own stage.
        """
        if op in self._sites:
            return self._sites[op]
        if op.site.in_loop and user.phase == op.site.phase:
            return user
        if op.site.in_loop:
            stage = user.stage if user.stage in self._placement else self._last
            return Site(op.site.phase, stage, JobKind.FORWARD, self._placement.index(stage))
        stages = self._owners_of.get(op.outputs[0], {user.stage})
        is_elsewhere = op.name == primitives.ANNOTATE and user.stage not in stages
        if user.in_loop and self._is_cheap_to_recompute(op) and not is_elsewhere:
            return user
        return user.before_loop().on_stage(user.stage if user.stage in stages else min(stages))

    def _is_cheap_to_recompute(self, op: Op) -> bool:
        """Whether recomputing `op` for each micro-batch is cheaper than keeping its result."""
        is_tiny = all(value.size <= 1 for value in (*op.inputs, *op.outputs))
        is_constant = op.outputs[0] not in self._input_dependent
        is_cheap = op.name in primitives.CHEAP and (is_tiny or is_constant)
        return op.name in primitives.VIEWS or is_cheap
