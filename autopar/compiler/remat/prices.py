"""Repeats the least work that spares each stage a given share of what it could do without.

The residual cut is given a price in bytes for each FLOP that is recomputed. The lower a stage's
price, the less it keeps, so bisection finds the highest one that will do.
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

# The prices to search, as powers of 2.
_LOWEST, _HIGHEST, _BISECTIONS = -27.0, 5.0, 16
# Equal layers would all give way at one price, so the later cost up to this much more.
_TILT = 0.1
# With no more matmuls than this, as in a scan's body, each gets a try at being kept after all.
_FEW_MATMULS = 16


class _Problem(NamedTuple):
    """A loop's forward ops or a scan's body, which runs so many `times`."""

    forward: Forward
    needed: Sequence[Value]
    stages: Mapping[Value, int]
    times: int
    costs: Mapping[Op, float]

    def kept(self, prices: np.ndarray, exempt: Collection[Op]) -> set[Value]:
        def price(op: Op) -> float:
            cost = np.inf if op in exempt else self.costs.get(op, 0)
            return cost * 2 ** prices[self.stages[op.outputs[0]]]

        return minimum_cut(self.forward, self.needed, lambda value: value.nbytes, price)


def _problem(
    forward: Forward, needed: Sequence[Value], stages: Mapping[Value, int], times: int
) -> _Problem:
    ops = [op for op in dict.fromkeys(forward.values()) if op and not is_cheap(op)]
    costs = {op: work(op) * (1 + _TILT * i / len(ops)) for i, op in enumerate(ops)}
    return _Problem(forward, needed, stages, times, costs)


def _scan_problem(cut: residuals.ScanCut) -> _Problem:
    stages = dict.fromkeys(cut.forward, cut.first.site.stage)
    return _problem(cut.forward, cut.needed, stages, cut.first.params["length"])


def _loop_problem(program: Program, phase: Phase, policy: RematPolicy) -> _Problem:
    ops, needed = residuals.forward_and_needed(program, phase)
    stages = {value: op.site.stage for op in ops for value in op.outputs}
    return _problem(policy.all(ops, needed), needed, stages, 1)


def remat_to_shares(program: Program, policy: RematPolicy) -> Program:
    """A stage's share runs from 0, which repeats no matmul, to 1, which repeats whole layers."""
    scans = list(residuals.scan_cuts(program, policy))
    phases = residuals.loops_with_backward(program)
    problems = [*map(_scan_problem, scans), *(_loop_problem(program, p, policy) for p in phases)]
    # The last share is for ops on the whole mesh.
    prices, exempt = _find_prices(problems, np.array([*policy.shares, 0]))
    cuts = zip(scans, problems, strict=False)
    program = residuals.restacked(program, [(c, p.kept(prices, exempt)) for c, p in cuts])
    for phase in phases:
        problem = _loop_problem(program, phase, policy)
        kept = problem.kept(prices, exempt)
        program = residuals.recomputed(program, phase, problem.forward, kept, is_fenced=True)
    return program


def _find_prices(problems: Sequence[_Problem], shares: np.ndarray) -> tuple[np.ndarray, set[Op]]:
    """Each stage's price, and the ops that need not be recomputed although they are worth that."""

    def kept_bytes(prices: np.ndarray, exempt: Collection[Op] = ()) -> np.ndarray:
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
