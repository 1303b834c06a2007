"""The largest sizes that autopar takes. They are far above any real run's, and catch slips."""

from autopar.errors import AutoparError

MOST_DEVICES = 2**21
MOST_SIMULATED_DEVICES = 2**12
MOST_STAGES = 2**10
MOST_SEGMENTS = 2**12
"""Stages times `vpp_degree`."""
MOST_JOBS = 2**20
"""Segments times micro-batches."""


def require_at_most(what: str, count: int, limit: int, error: type[AutoparError]) -> None:
    if count > limit:
        raise error(f"{what} is {count:,}, but the limit is {limit:,}. Use a smaller number.")
