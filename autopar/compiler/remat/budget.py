"""`Recompute(level="auto")`: plans a step again, repeating more or less, until it just fits."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from autopar.options.strategy import Strategy, hardware_for, memory_limit

# Predictions can be too low, so this share of the memory stays free where autopar sets the limit.
HEADROOM = 0.1
_MOST_TRIES = 4
# A stage that is within this share of its budget is left so.
_CLOSE = 0.03
# The least share above 0. It repeats no matmul, but has cheap ops repeated just before their use.
_LEAST = 1e-15

Planned = TypeVar("Planned")


def budget_of(strategy: Strategy) -> float:
    own = hardware_for(strategy).memory_bytes * (1 - HEADROOM)
    given = [n for n in (strategy.recompute.budget, memory_limit(strategy)) if n]
    return min(given, default=own)


def fitted(
    first: Planned,
    plan: Callable[[Sequence[float]], Planned],
    peaks: Callable[[Planned], Sequence[tuple[int, int]]],
    budget: float,
) -> Planned:
    """The plan that repeats least and fits, or else the leanest.

    Args:
        first: The plan that repeats no matmul.
        plan: Plans with each stage doing without a share of what it could do without.
        peaks: For each stage, its peak, and how much of that is activations and temporaries.
        budget: The bytes that a device may hold.
    """
    start = peaks(first)
    seen = [{0.0: peak} for peak, _ in start]
    tried = {(0.0,) * len(start): first}
    for left in reversed(range(_MOST_TRIES + 1)):
        stages = zip(seen, start, strict=True)
        shares = tuple(
            _next(own, part, budget) if left else _safe(own, budget) for own, (_, part) in stages
        )
        if shares not in tried:
            tried[shares] = plan(shares)
            for own, share, (peak, _) in zip(seen, shares, peaks(tried[shares]), strict=True):
                own[share] = peak

    def rank(shares: tuple[float, ...]) -> tuple[float, float]:
        return max(budget, *(peak for peak, _ in peaks(tried[shares]))), sum(shares)

    return tried[min(tried, key=rank)]


def _safe(seen: Mapping[float, int], budget: float) -> float:
    return min((share for share, peak in seen.items() if peak <= budget), default=1.0)


def _next(seen: Mapping[float, int], part: int, budget: float) -> float:
    """The share to try for one stage, from its peak at those that were `seen`."""
    high, aim = _safe(seen, budget), budget * (1 - _CLOSE / 2)
    if high <= _LEAST or (high in seen and seen[high] >= budget * (1 - _CLOSE)):
        return high
    # Any share above 0 also has cheap ops repeated late, so the peak falls by a step there.
    a, *others = sorted(seen, key=lambda share: (not share, abs(seen[share] - aim)))
    slope = (seen[a] - seen[others[0]]) / (others[0] - a) if others else 0.7 * part
    low = max(share for share in seen if share < high)
    if slope > 0:
        guess = min(max(a + (seen[a] - aim) / slope, _LEAST), 1.0)
    else:
        guess = _LEAST if high in seen else high
    return guess if low < guess <= high and guess not in seen else (low + high) / 2
