"""Hands out the candidates that are worth planning in full, and learns from how they turn out."""

import collections
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autopar.cost.time import Estimate
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.options.choice import Choice
from autopar.planner.space import Family, Space

_SIMULATED = 8
"""So many of the fastest by formula are ranked in the schedule simulator."""
_MOST_PER_MESH = 2
"""More of one mesh would crowd the other meshes out of the finals."""
_MOST_ERROR = 1.5
"""A larger error of an estimate is taken to be that of its mesh alone."""
_HOPELESS = 3
"""The time of a candidate that seems to need so many times the limit is not worth reckoning."""
_NEVER = 1e30


class Candidate(NamedTuple):
    number: int
    choice: Choice
    estimate: Estimate
    can_repeat: bool


class Ranking:
    """All the candidates of a space, with their estimated times and peaks.

    Until a plan shows better, what they hold beside their arguments counts `optimism` times.
    Times and peaks have a row for repeating no matmul and one for repeating whole layers. A
    candidate is taken to lie between them, where its peak just meets the `target`.
    """

    def __init__(self, space: Space, target: float, optimism: float) -> None:
        self._space, self._target, self._rows = space, target, list[tuple[Family, int]]()
        seconds, held, peaks = [np.zeros((2, 0))], [np.zeros(0)], [np.zeros((2, 0))]
        for family in space.families():
            estimators = space.estimators(family, family.counts)
            memories = [estimator.memory() for estimator in estimators]
            held.append(memories[0]["arguments"])
            peaks.append(_ends(memories))
            is_hopeless = peaks[-1].min() > _HOPELESS * target
            seconds.append(
                np.full(peaks[-1].shape, _NEVER)
                if is_hopeless
                else _ends([e.time() for e in estimators])
            )
            self._rows += [(family, count) for count in family.counts.tolist()]
        self._times, self._arguments, self._peaks = (
            np.concatenate(x, -1) for x in (seconds, held, peaks)
        )
        self._meshes = _numbered([tuple(family.setting.sizes.items()) for family, _ in self._rows])
        self._kinds = _numbered([_kind(family, count) for family, count in self._rows])
        self._is_open = np.ones(len(self._rows), bool)
        self._more_arguments = np.zeros(len(self._rows))
        self._placings = _numbered(
            [(f.setting.fsdp_stage, id(f.constraints)) for f, _ in self._rows]
        )
        self._errors = np.full(self._peaks.shape, optimism)
        self._fitted: collections.Counter[int] = collections.Counter()
        self._parts = functools.cache(self._simulated)

    def __len__(self) -> int:
        return len(self._rows)

    def fastest(self) -> Candidate | None:
        """The fastest that should fit, of those not yet seen."""
        numbers = np.flatnonzero(self._is_open & (self._corrected.min(0) <= self._target))
        finalists = numbers[np.argsort(self._seconds[numbers], kind="stable")[:_SIMULATED]].tolist()
        return min(map(self._candidate, finalists), key=lambda c: c.estimate.seconds, default=None)

    def leanest(self) -> Candidate | None:
        peaks = np.where(self._is_open, self._corrected.min(0), np.inf)
        return self._candidate(int(peaks.argmin())) if self._is_open.any() else None

    def observe(self, candidate: Candidate, memories: Sequence[Mapping[str, int]]) -> None:
        """Takes a finished plan's memory to show how far off the estimates of its like are.

        If it had to repeat matmuls, its memory without that comes first.
        """
        memory, fits = memories[0], sum(memories[-1].values()) <= self._target
        number, work = candidate.number, self._peaks - self._arguments
        self._is_open[number] = False
        on_mesh, of_kind = (keys == keys[number] for keys in (self._meshes, self._kinds))
        placed_alike = on_mesh & (self._placings == self._placings[number])
        self._more_arguments[placed_alike] = memory["arguments"] - self._arguments[number]
        errors = (_ends(memories) - memory["arguments"]) / np.maximum(work[:, number], 1)
        errors[1] = errors.min() if fits else errors[1]  # It may not have repeated all it could.
        self._errors[:, of_kind] = np.minimum(errors, _MOST_ERROR)[:, None]
        self._errors[:, of_kind & on_mesh] = errors[:, None]
        self._fitted[self._meshes[number]] += fits
        if self._fitted[self._meshes[number]] >= _MOST_PER_MESH:
            self._is_open &= self._meshes != self._meshes[number]

    def refuse(self, candidate: Candidate, is_coupled: bool) -> None:
        """Drops a candidate that could not be planned, and those that would fail alike."""
        family, _ = self._rows[candidate.number]
        for number, (other, count) in enumerate(self._rows):
            is_alike = count > 1 if is_coupled else _segments(other) == _segments(family)
            self._is_open[number] &= not is_alike and number != candidate.number

    def others(self, count: int) -> list[Candidate]:
        """The fastest of all if that does not fit; then the best of each mesh that was not seen."""
        order, least = np.argsort(self._seconds, kind="stable"), self._peaks.min(0)
        fits, found = np.maximum(self._corrected.min(0), least) <= self._target, dict[int, int]()
        for number in order[(fits & self._is_open)[order]].tolist():
            if self._meshes[number] not in self._fitted and len(found) < count:
                found.setdefault(self._meshes[number], number)
        too_large = [n for n in order[:1].tolist() if self._is_open[n] and least[n] > self._target]
        return [self._candidate(number) for number in (*too_large, *found.values())]

    @property
    def _corrected(self) -> np.ndarray:
        work = self._peaks - self._arguments
        return self._arguments + self._more_arguments + work * self._errors

    @property
    def _shares(self) -> np.ndarray:
        """How far each candidate must go from repeating nothing towards repeating all."""
        most, least = self._corrected
        return np.clip((most - self._target) / np.maximum(most - least, 1), 0, 1) * (most > least)

    @property
    def _seconds(self) -> np.ndarray:
        return self._times[0] + self._shares * (self._times[1] - self._times[0])

    def _candidate(self, number: int) -> Candidate:
        (family, count), share = self._rows[number], self._shares[number]
        time, memory = (
            {part: float(np.sum(x + share * (ends[-1][part] - x))) for part, x in ends[0].items()}
            for ends in self._parts(number)
        )
        choice = self._space.choice(family, count, self._target if share else None)
        estimate = Estimate(time, {part: int(nbytes) for part, nbytes in memory.items()})
        return Candidate(number, choice, estimate, len(family.segments) > 1)

    def _simulated(self, number: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        family, count = self._rows[number]
        estimators = self._space.estimators(family, np.array([count]))
        return [e.time(is_simulated=True) for e in estimators], [e.memory() for e in estimators]


def _ends(parts: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """The sums of the first and of the last."""
    return np.array([sum(parts[i].values()) for i in (0, -1)], float)


def _segments(family: Family) -> tuple[int, int]:
    return family.setting.sizes.get(PIPELINE_AXIS, 1), family.setting.degree


def _kind(family: Family, count: int) -> Hashable:
    """What most decides how far an estimate of memory is off."""
    setting = family.setting
    return (
        setting.fsdp_stage,
        setting.mode,
        count > 1,
        *(n > 1 for n in _segments(family)),
    )


def _numbered(keys: list[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    return np.array([numbers[key] for key in keys], int)
