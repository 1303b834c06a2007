"""Recomputes the least work that frees a given share of each stage's residuals.

`budget.py` defines the shares. The min-cut is given a price, in bytes, for each FLOP that it
recomputes. The lower a stage's price, the more it recomputes and the less it keeps, so bisection
finds the highest price that frees enough.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.compiler.remat import residuals
from autopar.compiler.remat.min_cut import Forward, is_cheap, minimum_cut, ops_between
from autopar.compiler.remat.policy import RematPolicy
from autopar.cost.seconds import work
from autopar.ir import primitives
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Phase

# The range of prices to search, as powers of 2, and the number of bisection steps.
_LOWEST, _HIGHEST, _BISECTIONS = -27.0, 5.0, 16
# Identical layers would all switch to remat at the same price. To break the tie, later ops cost up
# to this fraction more.
_TILT = 0.1
# Exempting matmuls one by one takes a min-cut each, so it is tried only in problems that recompute
# at most this many, such as a scan's body.
_FEW_MATMULS = 16


class _Problem(NamedTuple):
    """One min-cut problem: the forward ops of a loop over micro-batches, or a scan's body.

    Attributes:
        forward: The forward values, and the ops that may recompute them.
        needed: The values that the backward pass reads.
        stages: The stage of each value.
        times: How many copies of a kept value exist: a scan's length, or else 1.
        costs: The work to recompute each op that is not cheap.
    """

    forward: Forward
    needed: Sequence[Value]
    stages: Mapping[Value, int]
    times: int
    costs: Mapping[Op, float]

    def kept(self, prices: np.ndarray, exempt: Collection[Op]) -> set[Value]:
        """The values to keep, given log2 of each stage's price. `exempt` ops are not rerun."""

        def price(op: Op) -> float:
            cost = np.inf if op in exempt else self.costs.get(op, 0)
            return cost * 2 ** prices[self.stages[op.outputs[0]]]

        return minimum_cut(self.forward, self.needed, lambda value: value.nbytes, price)


def _problem(
    forward: Forward, needed: Sequence[Value], stages: Mapping[Value, int], times: int
) -> _Problem:
    """Builds a `_Problem`, working out the cost of each op that may be recomputed."""
    ops = [op for op in dict.fromkeys(forward.values()) if op and not is_cheap(op)]
    costs = {op: work(op) * (1 + _TILT * i / len(ops)) for i, op in enumerate(ops)}
    return _Problem(forward, needed, stages, times, costs)


def _scan_problem(cut: residuals.ScanCut) -> _Problem:
    stages = dict.fromkeys(cut.forward, cut.first.site.stage)
    return _problem(cut.forward, cut.needed, stages, cut.first.params["length"])


def _loop_problem(program: Program, phase: Phase, policy: RematPolicy) -> _Problem:
    ops, needed = residuals.forward_and_needed(program, phase)
    stages = {value: op.site.stage for op in ops for value in op.outputs}
    return _problem(policy.recomputable(ops, needed), needed, stages, 1)


def remat_to_shares(program: Program, policy: RematPolicy) -> Program:
    """Applies remat to all scans and loops, so that each stage frees its share of residuals.

    A stage's entry of `policy.shares` runs from 0, which recomputes no matmul, to 1, which
    recomputes whole layers.
    """
    scans = list(residuals.scan_cuts(program, policy))
    phases = residuals.loops_with_backward(program)
    problems = [*map(_scan_problem, scans), *(_loop_problem(program, p, policy) for p in phases)]
    # The extra share, 0, is for ops that run on the whole mesh rather than on one stage.
    prices, exempt = _find_prices(problems, np.array([*policy.shares, 0]))
    cuts = zip(scans, problems, strict=False)
    program = residuals.restacked(program, [(c, p.kept(prices, exempt)) for c, p in cuts])
    for phase in phases:
        # The program has been rewritten since `problems` was built, so build this one again.
        problem = _loop_problem(program, phase, policy)
        kept = problem.kept(prices, exempt)
        program = residuals.recomputed(program, phase, problem.forward, kept, is_fenced=True)
    return program


def _find_prices(problems: Sequence[_Problem], shares: np.ndarray) -> tuple[np.ndarray, set[Op]]:
    """Returns log2 of each stage's price, and the matmuls to exempt from recomputation.

    Residuals are freed in steps as the price falls, so the price that meets a stage's target may
    overshoot it. Matmuls are then exempted, costliest first, as long as every target is still met.
    """

    def kept_bytes(prices: np.ndarray, exempt: Collection[Op] = ()) -> np.ndarray:
        """The residual bytes that each stage keeps at these prices."""
        sums = np.zeros(len(shares))
        for problem in problems:
            for value in problem.kept(prices, exempt):
                sums[problem.stages[value]] += problem.times * value.nbytes
        return sums

    low, high = np.full(len(shares), _LOWEST), np.full(len(shares), _HIGHEST)
    most = kept_bytes(high)
    target = most - shares * (most - kept_bytes(low)) + 1
    low = np.where(shares > 0, low, high)
    for _ in range(_BISECTIONS):
        fits = kept_bytes(middle := (low + high) / 2) <= target
        low, high = np.where(fits, middle, low), np.where(fits, high, middle)
    exempt: set[Op] = set()
    for problem in problems:
        recomputed = ops_between(problem.forward, problem.kept(low, ()), problem.needed)
        matmuls = [op for op in problem.costs if op in recomputed and primitives.has_matmul(op)]
        if len(matmuls) > _FEW_MATMULS:
            continue
        for op in sorted(matmuls, key=problem.costs.__getitem__, reverse=True):
            if (kept_bytes(low, {*exempt, op}) <= target).all():
                exempt.add(op)
    return low, exempt
