"""Reads the data from a given place, and knows its place after each batch."""

import dataclasses
import itertools
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autopar.checkpoints.leaves import host_data
from autopar.errors import BatchError
from autopar.training.loader_state import restore, state_of


@dataclasses.dataclass(frozen=True)
class Position:
    """A place in the data: after `batch` batches of the pass number `epoch`.

    Attributes:
        iterator: The iterator's state there, if it has one.
        digest: A checksum of the batch before, to notice data that comes in another order.
        loader: The loader's state one batch earlier, if that was in this pass and has changed.
        before_pass: The loader's state before this pass began, if it has one.
    """

    epoch: int = 0
    batch: int = 0
    iterator: Any = None
    digest: int | None = None
    loader: Any = None
    before_pass: Any = None


class Fed(NamedTuple):
    """A batch, and the position in the data just after it."""

    batch: Any
    position: Position

    def position_to_save(self) -> Position:
        return dataclasses.replace(self.position, digest=_digest(self.batch))


def as_arrays(batch: Any) -> Any:
    """Copies what is on the host, since a loader may fill the same buffer again."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x).copy(), batch)


def read(
    batches: Iterable[Any], start: Position, epochs: int | None, is_saved: bool = False
) -> Iterator[Fed]:
    """The batches from `start` on. Without `epochs`, as many passes as the data allows.

    Only with `is_saved` do the positions hold the states of the loader and its iterator.
    """
    state = state_of if is_saved else lambda *_: None
    for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
        if epoch == start.epoch and start.batch:
            iterator, count, before_pass = _resumed(batches, start), start.batch, start.before_pass
        else:
            before_pass = None if isinstance(batches, Iterator) else state(batches)
            iterator, count = iter(batches), 0
        earlier = None if iterator is batches or not count else state(batches)
        for batch in iterator:
            count += 1
            now = None if iterator is batches else state(batches)
            loader = None if earlier == now else earlier
            position = Position(epoch, count, state(iterator, True), None, loader, before_pass)
            earlier = now
            yield Fed(as_arrays(batch), position)
        if not count and not epoch:
            raise BatchError("There are no batches. An iterator that was used before is empty.")
        if not count or iterator is batches:
            return


def rereads(batches: Iterable[Any], start: Position) -> bool:
    """Whether resuming reads all the earlier passes, since each may change the next one's order."""
    has_state = start.iterator or start.loader or start.before_pass
    return bool(start.epoch) and not has_state and not isinstance(batches, Sequence)


def _resumed(batches: Iterable[Any], start: Position) -> Iterator[Any]:
    """An iterator at `start`. The loader's later passes will be those of an unbroken run too."""
    # Without the iterator's state, the loader's own may lead straight to the position.
    if not start.iterator and (placed := _set_to_place(batches, start)) is not None:
        return placed

    # Take the loader to the start of this pass: by its state, or else through the earlier passes.
    if not restore(batches, start.before_pass) and not isinstance(batches, Iterator):
        for _ in range(start.epoch):
            iterator = iter(batches)
            if rereads(batches, start):
                for _ in iterator:
                    pass

    # Take an iterator to the position in this pass: by its state, or else by reading up to there.
    iterator = iter(batches)
    if restore(iterator, start.iterator):
        return iterator
    if (first := next(iterator, None)) is None and start.before_pass:
        iterator = iter(batches)  # Its state stood at the end of the pass before.
        first = next(iterator, None)
    _read_up_to(itertools.chain([first], iterator), start)
    return iterator


def _set_to_place(batches: Iterable[Any], start: Position) -> Iterator[Any] | None:
    """An iterator at `start` from the loader's own state, or `None` if that does not lead there.

    The state is from one batch earlier, and may be just a seed or an epoch. So this reads one
    batch, and compares it with the last one before the checkpoint.
    """
    if not restore(batches, start.loader):
        return None
    batch = next(iterator := iter(batches), None)
    return iterator if batch is not None and _is_last_saved(batch, start) else None


def _read_up_to(iterator: Iterator[Any], start: Position) -> None:
    for count in range(start.batch):
        if (batch := next(iterator, None)) is None:
            raise BatchError(
                f"The checkpoint was saved after batch {start.batch} of its epoch, but the data "
                f"has only {count}. Pass the same data from its start, or use another folder."
            )
    if not _is_last_saved(batch, start):
        warnings.warn(
            f"Batch {start.batch} is not what it was when the checkpoint was saved, so this run "
            "will differ from an unbroken one. Seed the shuffling, and pass all the data.",
            stacklevel=1,
        )


def _is_last_saved(batch: Any, start: Position) -> bool:
    """Whether the batch has the saved checksum. Version 1's covers only arrays on the host."""
    leaves = jax.tree.leaves(as_arrays(batch))
    on_host = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
    return start.digest in (None, _digest(leaves), _digest(on_host))


def _digest(batch: Any) -> int:
    """The batch's checksum. Of an array that spans processes, only distinct local shards count."""
    total = 0
    for leaf in jax.tree.leaves(batch):
        parts = [leaf]
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            parts = [*{str(shard.index): shard.data for shard in leaf.addressable_shards}.values()]
        for part in parts:
            total = zlib.crc32(host_data(part).tobytes(), total)
    return total
