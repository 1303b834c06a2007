"""Guesses which results replace which arguments, so that they can share a layout."""

import collections
from collections.abc import Mapping, Sequence

from autopar.api.trees import Path
from autopar.ir.program import Value


def pair_outputs(
    inputs: Mapping[int, tuple[Path, Value]], outputs: Sequence[tuple[Path, Value]]
) -> tuple[int | None, ...]:
    """The input that each output replaces: one of its type, whose path ends most like its own.

    A wrong guess costs a transfer, never a wrong number.
    """
    replaces: list[int | None] = [None] * len(outputs)
    free = dict(inputs)
    for length in range(max((len(path) for path, _ in outputs), default=0), -1, -1):
        waiting = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
        for i, (path, value) in free.items():
            # With no key in common, only a bare array is taken to be replaced.
            if len(path) >= length and (length or len(path) == 1):
                waiting[path[len(path) - length :], value.shape, value.dtype].append(i)
        for j, (path, value) in enumerate(outputs):
            candidates = waiting[path[len(path) - length :], value.shape, value.dtype]
            if replaces[j] is None and len(path) >= length and candidates:
                replaces[j] = old = candidates.popleft()
                del free[old]
    return tuple(replaces)
