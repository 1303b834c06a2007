"""Places each op and value along the forward pass, so that a segment's share of a cost is a sum."""

from collections.abc import Iterable

import numpy as np

from autopar.ir.origin import Role
from autopar.ir.program import Op, Value
from autopar.pipeline.cuts import forward_lines
from autopar.pipeline.forward_line import narrow_points
from autopar.planner.survey import Survey

_Span = tuple[int, int]
"""Units of the forward line, from the first to before the last. A scan over layers has several."""


class Spans:
    """Backward ops lie with what they read of the forward pass, and the optimizer with its weights.

    Attributes:
        width: The bytes that cross a narrow cut, for the whole batch.
    """

    def __init__(self, survey: Survey) -> None:
        self.line = line = forward_lines(survey.program, survey.boundary)[1]
        self._units, self._of = max(len(line.units), 1), dict[Op | Value, _Span]()
        for i, (op, trip) in enumerate(line.units):
            if not trip:
                self._put(op, (i, i + (1 if trip is None else op.params["length"])))
        ops = survey.program.ops
        self._pull_back(op for op in ops if not op.site.in_loop or op in self._of)
        held = set(self._of)
        for op in (op for op in ops if op not in held):
            known = [value for value in op.inputs if value in self._of and value.size > 1]
            if forward := [self._of[value] for value in known if value in held]:
                self._put(op, max(forward))
            elif known:
                self._put(op, min(self._of[value] for value in known))
        self._pull_back(ops)
        self._points = narrow_points(line.widths, line.heavy)
        self.width = np.percentile(line.widths[self._points], 25) if len(self._points) else 0.0

    def _put(self, op: Op, span: _Span) -> None:
        inner = op.inner_ops()
        values = [v for o in (op, *inner) for r in o.regions for v in r.inputs]
        values += [value for o in (op, *inner) for value in o.outputs]
        self._of.update(dict.fromkeys([op, *inner, *values], span))
        last = span[0] if op.role is Role.BACKWARD else span[1] - 1
        self._of.update(dict.fromkeys(op.outputs[: len(op.carries)], (last, last + 1)))

    def _pull_back(self, ops: Iterable[Op]) -> None:
        """What has no place yet gets that of a user."""
        for op in reversed(list(ops)):
            if span := self._of.get(op) or self._of.get(op.outputs[0]):
                self._of.setdefault(op, span)
                self._of.update({value: span for value in op.inputs if value not in self._of})

    def of(self, things: Iterable[Op | Value]) -> np.ndarray:
        """The starts, and the ends, of their spans."""
        everywhere = 0, self._units
        return np.array([self._of.get(thing, everywhere) for thing in things], int).reshape(-1, 2).T

    def before(self, where: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """What lies before each unit, if each amount is spread evenly over its span."""
        (start, end), size = where, self._units + 1
        density = amounts / (end - start)
        change = np.bincount(start, density, size) - np.bincount(end, density, size)
        return np.concatenate([[0], np.cumsum(np.cumsum(change)[:-1])])

    def cuts(self, segments: int) -> np.ndarray:
        """The ends of even segments, at narrow places. The real cuts take longer to find."""
        points = self._points
        if segments == 1 or not len(points):
            return np.array([0, *[self._units] * segments])
        narrow = points[self.line.widths[points] <= 1.5 * self.width]
        points = narrow if len(narrow) >= 2 * segments else points
        distances = self.line.done[points] - np.arange(1, segments)[:, None] / segments
        return np.array([0, *points[np.abs(distances).argmin(axis=1)], self._units])
