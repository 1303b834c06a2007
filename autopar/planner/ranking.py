"""Hands out the candidates that are worth planning in full, and learns from how they turn out."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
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
    can_remat: bool


class Ranking:
    """All the candidates of a space, with their estimated times and peaks.

    Until a plan shows better, what they hold beside their arguments counts `optimism` times.
    Times and peaks have a row for repeating no matmul and one for repeating whole layers. A
    candidate is taken to lie between them, where its peak just meets the `target`.
    """

    def __init__(self, space: Space, target: float, optimism: float) -> None:
        self._space, self.target = space, target
        self._rows: list[tuple[Family, int]] = []
        seconds, arguments, peaks = [np.zeros((2, 0))], [np.zeros(0)], [np.zeros((2, 0))]
        for family in space.families():
            estimators = space.estimators(family, family.counts)
            memories = [estimator.memory() for estimator in estimators]
            arguments.append(memories[0]["arguments"])
            peaks.append(_extremes(memories))
            if peaks[-1].min() > _HOPELESS * target:
                seconds.append(np.full(peaks[-1].shape, _NEVER))
            else:
                seconds.append(_extremes([estimator.time() for estimator in estimators]))
            self._rows += [(family, count) for count in family.counts.tolist()]
        self._times = np.concatenate(seconds, -1)
        self._arguments = np.concatenate(arguments, -1)
        self._peaks = np.concatenate(peaks, -1)
        self._meshes = _group_ids(tuple(family.setting.sizes.items()) for family, _ in self._rows)
        self._kinds = _group_ids(_error_kind(family, count) for family, count in self._rows)
        self._remains = np.ones(len(self._rows), bool)
        self._argument_errors = np.zeros(len(self._rows))
        layouts = ((f.setting.fsdp_stage, id(f.constraints)) for f, _ in self._rows)
        self._layouts = _group_ids(layouts)
        self._errors = np.full(self._peaks.shape, optimism)
        self._fitted: collections.Counter[int] = collections.Counter()
        self._parts = functools.cache(self._simulated)

    def __len__(self) -> int:
        return len(self._rows)

    def fastest(self) -> Candidate | None:
        """The fastest that should fit, of those not yet seen."""
        fits = self._corrected_peaks.min(0) <= self.target
        numbers = np.flatnonzero(self._remains & fits)
        finalists = numbers[np.argsort(self._seconds[numbers], kind="stable")[:_SIMULATED]].tolist()
        return min(map(self._candidate, finalists), key=lambda c: c.estimate.seconds, default=None)

    def leanest(self) -> Candidate | None:
        peaks = np.where(self._remains, self._corrected_peaks.min(0), np.inf)
        return self._candidate(int(peaks.argmin())) if self._remains.any() else None

    def observe(self, candidate: Candidate, memories: Sequence[Mapping[str, int]]) -> None:
        """Takes a finished plan's memory to show how far off the estimates of its like are.

        If it had to repeat matmuls, its memory without that comes first.
        """
        memory, fits = memories[0], sum(memories[-1].values()) <= self.target
        number, work = candidate.number, self._peaks - self._arguments
        self._remains[number] = False
        on_mesh, of_kind = (keys == keys[number] for keys in (self._meshes, self._kinds))
        same_layouts = on_mesh & (self._layouts == self._layouts[number])
        self._argument_errors[same_layouts] = memory["arguments"] - self._arguments[number]
        errors = (_extremes(memories) - memory["arguments"]) / np.maximum(work[:, number], 1)
        if fits:  # The plan may not have recomputed all that it could.
            errors[1] = errors.min()
        self._errors[:, of_kind] = np.minimum(errors, _MOST_ERROR)[:, None]
        self._errors[:, of_kind & on_mesh] = errors[:, None]
        self._fitted[self._meshes[number]] += fits
        if self._fitted[self._meshes[number]] >= _MOST_PER_MESH:
            self._remains &= self._meshes != self._meshes[number]

    def refuse(self, candidate: Candidate, is_coupled: bool) -> None:
        """Drops a candidate that could not be planned, and those that would fail alike."""
        family, _ = self._rows[candidate.number]
        for number, (other, count) in enumerate(self._rows):
            is_alike = (
                count > 1 if is_coupled else _pipeline_shape(other) == _pipeline_shape(family)
            )
            self._remains[number] &= not is_alike and number != candidate.number

    def others(self, count: int) -> list[Candidate]:
        """The fastest of all if that does not fit; then the best of each mesh that was not seen."""
        order, least = np.argsort(self._seconds, kind="stable"), self._peaks.min(0)
        fits = np.maximum(self._corrected_peaks.min(0), least) <= self.target
        found: dict[int, int] = {}
        for number in order[(fits & self._remains)[order]].tolist():
            if self._meshes[number] not in self._fitted and len(found) < count:
                found.setdefault(self._meshes[number], number)
        too_large = [n for n in order[:1].tolist() if self._remains[n] and least[n] > self.target]
        return [self._candidate(number) for number in (*too_large, *found.values())]

    @property
    def _corrected_peaks(self) -> np.ndarray:
        work = self._peaks - self._arguments
        return self._arguments + self._argument_errors + work * self._errors

    @property
    def _remat_shares(self) -> np.ndarray:
        """How far each candidate must go from repeating nothing towards repeating all."""
        most, least = self._corrected_peaks
        return np.clip((most - self.target) / np.maximum(most - least, 1), 0, 1) * (most > least)

    @property
    def _seconds(self) -> np.ndarray:
        return self._times[0] + self._remat_shares * (self._times[1] - self._times[0])

    def _candidate(self, number: int) -> Candidate:
        (family, count), share = self._rows[number], self._remat_shares[number]
        time, memory = (
            {part: float(np.sum(x + share * (ends[-1][part] - x))) for part, x in ends[0].items()}
            for ends in self._parts(number)
        )
        choice = self._space.choice(family, count, self.target if share else None)
        estimate = Estimate(time, {part: int(nbytes) for part, nbytes in memory.items()})
        return Candidate(number, choice, estimate, len(family.profiles) > 1)

    def _simulated(self, number: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        family, count = self._rows[number]
        estimators = self._space.estimators(family, np.array([count]))
        return [e.time(is_simulated=True) for e in estimators], [e.memory() for e in estimators]


def _extremes(parts: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """The sums of the first and of the last."""
    return np.array([sum(parts[i].values()) for i in (0, -1)], float)


def _pipeline_shape(family: Family) -> tuple[int, int]:
    return family.setting.sizes.get(PIPELINE_AXIS, 1), family.setting.degree


def _error_kind(family: Family, count: int) -> Hashable:
    """What most decides how far an estimate of memory is off."""
    setting = family.setting
    return setting.fsdp_stage, setting.mode, count > 1, *(n > 1 for n in _pipeline_shape(family))


def _group_ids(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    return np.array([numbers[key] for key in keys], int)
