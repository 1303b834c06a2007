"""Checks batches, and reads them ahead of the steps."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from autopar.errors import ArgumentError, BatchError
from autopar.training.position import Fed

_AHEAD, _PATIENCE_SECONDS = 2, 0.2


def require_batches(batches: Any) -> None:
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, Mapping | np.ndarray | jax.Array | str):
        raise ArgumentError(
            f"Expected an iterable of batches, but got a {type(batches).__name__}. For a single "
            "batch, pass [batch]."
        )


def size_of(batch: Any) -> int:
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
    return next((shape[0] for shape in shapes if shape), 1)


def count_examples(batch: Any) -> int:
    """The batch's size. All the leaves must agree on it, since a mean is weighted by it."""
    leaves = jax.tree.leaves_with_path(batch)
    shapes = {f"batch{jax.tree_util.keystr(path)}": np.shape(leaf) for path, leaf in leaves}
    firsts = {shape[:1]: (path, shape) for path, shape in shapes.items()}
    if len(firsts) != 1 or () in firsts:
        found = " and ".join(f"{path} has shape {shape}" for path, shape in [*firsts.values()][:2])
        raise BatchError(
            f"The examples cannot be counted: {found or 'the batch is empty'}. Each leaf must be "
            "an array with a row for each example."
        )
    return next(iter(firsts))[0]


class ReadAhead:
    """Runs an iterator in a thread of its own, a few items ahead. Its errors come in their turn."""

    def __init__(self, items: Iterator[Fed]) -> None:
        self._queue: queue.SimpleQueue[Fed | BaseException | None] = queue.SimpleQueue()
        self._room, self._is_closed = threading.Semaphore(_AHEAD), False
        self._thread = threading.Thread(target=self._fill, args=(items,), daemon=True)
        self._thread.start()

    def _fill(self, items: Iterator[Fed]) -> None:
        try:
            while self._room.acquire() and not self._is_closed and (item := next(items, None)):
                self._queue.put(item)
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)

    def items(self, gives_up: Callable[[], bool] = bool) -> Iterator[Fed]:
        """`gives_up` is asked now and then while the loader stalls."""
        while True:
            try:
                item = self._queue.get(timeout=_PATIENCE_SECONDS)
            except queue.Empty:
                if gives_up():
                    return
                continue
            if item is None:
                return
            if isinstance(item, BaseException):
                raise item
            self._room.release()
            yield item

    def close(self) -> None:
        self._is_closed = True
        self._room.release()
        self._thread.join(1)  # A loader that hangs must not hold up the stop.
