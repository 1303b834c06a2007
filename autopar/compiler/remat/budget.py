"""`Recompute(level="auto")`: plans a step again, repeating more or less, until it just fits."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from autopar.options.strategy import Strategy, hardware_for, memory_limit

# Predictions can be too low, so this share of the memory stays free where autopar sets the limit.
HEADROOM = 0.1
_MOST_TRIES = 4
# A stage that is within this share of its budget is left so.
_TOLERANCE = 0.03
# The least share above 0. It repeats no matmul, but has cheap ops repeated just before their use.
_LEAST_SHARE = 1e-15

Planned = TypeVar("Planned")


def budget_of(strategy: Strategy) -> float:
    given = [n for n in (strategy.recompute.budget, memory_limit(strategy)) if n]
    return min(given, default=hardware_for(strategy).memory_bytes * (1 - HEADROOM))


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
    for tries_left in reversed(range(_MOST_TRIES + 1)):
        if tries_left:
            stages = zip(seen, start, strict=True)
            shares = tuple(_next_share(own, size, budget) for own, (_, size) in stages)
        else:
            shares = tuple(_least_that_fits(own, budget) for own in seen)
        if shares not in tried:
            tried[shares] = plan(shares)
            for own, share, (peak, _) in zip(seen, shares, peaks(tried[shares]), strict=True):
                own[share] = peak

    def rank(shares: tuple[float, ...]) -> tuple[float, float]:
        return max(budget, *(peak for peak, _ in peaks(tried[shares]))), sum(shares)

    return tried[min(tried, key=rank)]


def _least_that_fits(seen: Mapping[float, int], budget: float) -> float:
    return min((share for share, peak in seen.items() if peak <= budget), default=1.0)


def _next_share(seen: Mapping[float, int], activations: int, budget: float) -> float:
    """The share to try for one stage, from its peak at those that were `seen`."""
    high, aim = _least_that_fits(seen, budget), budget * (1 - _TOLERANCE / 2)
    if high <= _LEAST_SHARE or (high in seen and seen[high] >= budget * (1 - _TOLERANCE)):
        return high
    # Any share above 0 also has cheap ops repeated late, so the peak falls by a step there.
    best, *others = sorted(seen, key=lambda share: (not share, abs(seen[share] - aim)))
    slope = (seen[best] - seen[others[0]]) / (others[0] - best) if others else 0.7 * activations
    low = max(share for share in seen if share < high)
    if slope > 0:
        guess = min(max(best + (seen[best] - aim) / slope, _LEAST_SHARE), 1.0)
    else:
        guess = _LEAST_SHARE if high in seen else high
    return guess if low < guess <= high and guess not in seen else (low + high) / 2
