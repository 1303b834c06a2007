"""Hands out the candidates that are worth planning in full, and learns from how they turn out."""

import collections
import functools
import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from autopar.cost.time import Estimate
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.planner.choice import Choice
from autopar.planner.space import Family, Space

_SIMULATED = 8
"""So many of the fastest by formula are ranked in the schedule simulator."""
_MOST_PER_MESH = 2
"""More of one mesh would crowd the other meshes out of the finals."""
_MOST_ERROR = 1.5
"""A larger error of an estimate is taken to be that of its mesh alone."""
_HOPELESS = 3
"""The time of a candidate that seems to need so many times the limit is not worth reckoning."""


class Candidate(NamedTuple):
    number: int
    choice: Choice
    estimate: Estimate


class Ranking:
    """All the candidates of a space, with their estimated times and peaks.

    Until a plan shows better, what they hold beside their arguments counts `optimism` times.
    """

    def __init__(self, space: Space, limit: float, optimism: float) -> None:
        self._space, self._rows = space, list[tuple[Family, int]]()
        seconds, held, peaks = [np.zeros(0)], [np.zeros(0)], [np.zeros(0)]
        for family in space.families():
            estimator = space.estimator(family, family.counts)
            memory = estimator.memory()
            held.append(memory["arguments"])
            peaks.append(sum(memory.values(), np.zeros(1)))
            is_hopeless = peaks[-1].min() > _HOPELESS * limit
            parts = (
                [np.full(len(family.counts), np.inf)] if is_hopeless else estimator.time().values()
            )
            seconds.append(sum(parts, np.zeros(1)))
            self._rows += [(family, count) for count in family.counts.tolist()]
        self._seconds, self._arguments, self._peaks = map(np.concatenate, (seconds, held, peaks))
        self._meshes = _numbered([tuple(family.setting.sizes.items()) for family, _ in self._rows])
        self._kinds = _numbered([_kind(family, count) for family, count in self._rows])
        self._is_open = np.ones(len(self._rows), bool)
        self._more_arguments = np.zeros(len(self._rows))
        self._placings = _numbered([(f.setting.fsdp_stage, id(f.pins)) for f, _ in self._rows])
        self._errors = np.full(len(self._rows), optimism)
        self._fitted: collections.Counter[int] = collections.Counter()
        self._candidate = functools.cache(self._estimated)

    def __len__(self) -> int:
        return len(self._rows)

    def fastest(self, limit: float) -> Candidate | None:
        """The fastest that should fit, of those not yet seen."""
        numbers = np.flatnonzero(self._is_open & (self._corrected <= limit))
        finalists = numbers[np.argsort(self._seconds[numbers], kind="stable")[:_SIMULATED]].tolist()
        return min(map(self._candidate, finalists), key=lambda c: c.estimate.seconds, default=None)

    def leanest(self) -> Candidate | None:
        peaks = np.where(self._is_open, self._corrected, np.inf)
        return self._candidate(int(peaks.argmin())) if self._is_open.any() else None

    def observe(self, candidate: Candidate, memory: Mapping[str, int], fits: bool) -> None:
        """Takes a finished plan's memory to show how far off the estimates of its like are."""
        number, work = candidate.number, self._peaks - self._arguments
        self._is_open[number] = False
        on_mesh, of_kind = (keys == keys[number] for keys in (self._meshes, self._kinds))
        placed_alike = on_mesh & (self._placings == self._placings[number])
        self._more_arguments[placed_alike] = memory["arguments"] - self._arguments[number]
        error = (sum(memory.values()) - memory["arguments"]) / max(work[number], 1)
        self._errors[of_kind] = min(error, _MOST_ERROR)
        self._errors[of_kind & on_mesh] = error
        self._fitted[self._meshes[number]] += fits
        if self._fitted[self._meshes[number]] >= _MOST_PER_MESH:
            self._is_open &= self._meshes != self._meshes[number]

    def refuse(self, candidate: Candidate, is_coupled: bool) -> None:
        """Drops a candidate that could not be planned, and those that would fail alike."""
        family, _ = self._rows[candidate.number]
        for number, (other, count) in enumerate(self._rows):
            is_alike = count > 1 if is_coupled else _segments(other) == _segments(family)
            self._is_open[number] &= not is_alike and number != candidate.number

    def others(self, limit: float, count: int) -> list[Candidate]:
        """The fastest of all if that does not fit; then the best of each mesh that was not seen."""
        order = np.argsort(self._seconds, kind="stable")
        fits, found = np.maximum(self._corrected, self._peaks) <= limit, dict[int, int]()
        for number in order[(fits & self._is_open)[order]].tolist():
            if self._meshes[number] not in self._fitted and len(found) < count:
                found.setdefault(self._meshes[number], number)
        too_large = [n for n in order[:1].tolist() if self._is_open[n] and self._peaks[n] > limit]
        return [self._candidate(number) for number in (*too_large, *found.values())]

    @property
    def _corrected(self) -> np.ndarray:
        work = self._peaks - self._arguments
        return self._arguments + self._more_arguments + work * self._errors

    def _estimated(self, number: int) -> Candidate:
        family, count = self._rows[number]
        estimator = self._space.estimator(family, np.array([count]))
        time = {part: float(np.sum(x)) for part, x in estimator.time(is_simulated=True).items()}
        memory = {part: int(x.sum()) for part, x in estimator.memory().items()}
        return Candidate(number, self._space.choice(family, count), Estimate(time, memory))


def _segments(family: Family) -> tuple[int, int]:
    return family.setting.sizes.get(PIPELINE_AXIS, 1), family.setting.degree


def _kind(family: Family, count: int) -> Hashable:
    """What most decides how far an estimate of memory is off."""
    setting = family.setting
    return (
        setting.fsdp_stage,
        setting.mode,
        family.recompute,
        count > 1,
        *(n > 1 for n in _segments(family)),
    )


def _numbered(keys: list[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    return np.array([numbers[key] for key in keys], int)
