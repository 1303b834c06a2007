"""Sums up or collects the results of a forward step over all the batches."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from autopar.errors import ArgumentError, BatchError, unknown_name
from autopar.runtime.arrays import gather
from autopar.training import prefetch
from autopar.training.position import Position, read
from autopar.training.state import TrainState

Forward = Callable[[Any, int], Any]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The evaluations of one `fit`. `score` names the metric to keep lowest, or computes it."""

    run: Callable[[TrainState], dict[str, Any]]
    every: int | None
    last: int | None
    score: str | Callable[[dict[str, Any]], Any] | None

    def is_due(self, step: int) -> bool:
        return step == self.last or (self.every is not None and step % self.every == 0)

    @property
    def name(self) -> str:
        """A resumed run compares its scores only with those of the same name."""
        if isinstance(self.score, str):
            return self.score
        code = getattr(self.score, "__code__", None)  # All lambdas have one name.
        constants = [x for x in code.co_consts if isinstance(x, str | float | int)] if code else []
        return f"{getattr(self.score, '__name__', '')}{constants}"

    def __call__(self, state: TrainState) -> tuple[dict[str, Any], float | None]:
        """The metrics, under names that start with `eval/`, and the score."""
        values, score = self.run(state), self.score
        if isinstance(score, str) and score not in values:
            raise ArgumentError(f"keep_best: {unknown_name('metric', score, values)}")
        named = {f"eval/{name}": value for name, value in values.items()}
        if score is None:
            return named, None
        return named, float(values[score] if isinstance(score, str) else score(values))


def average(forward: Forward, batches: Iterable[Any], weight: str | None) -> dict[str, Any]:
    """The weighted mean of each float metric, and the sum of each other one."""
    sums, total = collections.defaultdict[str, Any](int), 0.0
    for size, metrics in _results(forward, batches):
        values = {name: number(scalar) for name, scalar in metrics.items()}
        if weight is not None and weight not in values:
            raise ArgumentError(f"weight: {unknown_name('scalar of aux', weight, values)}")
        share = size if weight is None else values[weight]
        means = {name for name, value in values.items() if type(value) is float and name != weight}
        for name, value in values.items():
            weighted = value * share if share else 0.0  # With nothing to count, a mean is 0 / 0.
            sums[name] += weighted if name in means else value
        total += share
    if not total:
        raise BatchError(f"{weight or 'The number of examples'} is 0 in every batch.")
    return {name: value / total if name in means else value for name, value in sums.items()}


def number(scalar: jax.Array) -> Any:
    """A scalar result as a Python number. Every process holds a copy."""
    return scalar.addressable_shards[0].data.item()


def collect(forward: Forward, batches: Iterable[Any]) -> Any:
    """The results of all the examples, in order, as NumPy arrays."""
    found = []
    for size, result in _results(forward, batches):
        for path, leaf in jax.tree.leaves_with_path(result):
            if leaf.shape[:1] != (size,):
                raise BatchError(
                    f"result{jax.tree_util.keystr(path)} has shape {leaf.shape} for a batch of "
                    f"{size}. predict needs a row for each example; evaluate gives means."
                )
        found.append(gather(result))
    return jax.tree.map_with_path(_joined, *found)


def _joined(path: Any, *parts: np.ndarray) -> np.ndarray:
    if len(shapes := sorted({part.shape[1:] for part in parts})) > 1:
        raise BatchError(
            f"The rows of result{jax.tree_util.keystr(path)} have the shapes {shapes[0]} and "
            f"{shapes[1]} in different batches. Pad them alike, or call predict for each batch."
        )
    return np.concatenate(parts)


def _results(forward: Forward, batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Each batch's size and result, once the next batch is under way."""
    prefetch.require_batches(batches)
    pending: list[tuple[int, Any]] = []
    with contextlib.closing(prefetch.ReadAhead(read(batches, Position(), 1))) as reader:
        for i, (batch, _) in enumerate(reader.items()):
            earlier, pending = pending, [(prefetch.count_examples(batch), forward(batch, i))]
            yield from earlier
    yield from pending
