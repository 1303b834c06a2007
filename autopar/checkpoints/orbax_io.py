"""Orbax, set up for any path, and for arrays that lie on the stage of a single process."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from autopar.checkpoints.meeting import TIMEOUT_SECONDS
from autopar.checkpoints.paths import Place, files_in, is_bucket, refresh
from autopar.layout.topology import is_distributed

_INDEX, _OF_PROCESS = "manifest.ocdbt", "ocdbt.process_"


class _OnStage:
    """An array that Orbax does not see as a `jax.Array`.

    Orbax refuses an array that one process holds whole, taking it for that process's private copy.
    A stage's array is known to all processes, and the others just have no shard of it to write.
    """

    def __init__(self, array: jax.Array) -> None:
        self._array = array

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)


class _StageArrays(ocp.type_handlers.ArrayHandler):
    async def serialize(self, values: Sequence[Any], infos: Any, args: Any = None) -> Any:
        values = [_OnStage(x) if is_distributed() and x.is_fully_addressable else x for x in values]
        return await super().serialize(values, infos, args)


def make_writer(barrier: Callable[[], object]) -> ocp.AsyncCheckpointer:
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, _StageArrays()),
        (np.ndarray, ocp.type_handlers.NumpyHandler()),
        (str, ocp.type_handlers.StringHandler()),
    )
    options = ocp.AsyncOptions(
        TIMEOUT_SECONDS, lambda **_: barrier(), create_directories_asynchronously=False
    )
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
    return ocp.AsyncCheckpointer(handler, async_options=options)


@contextlib.contextmanager
def plain_path(folder: Place) -> Iterator[Place]:
    """A link to `folder`. Orbax reads a path as a glob and as a URL, so `[` or `%` would harm."""
    if is_bucket(folder):
        yield folder
        return
    # Schedulers name the temporary folder of a job in an array like `job[3]`.
    is_plain = re.fullmatch(r"[\w./-]+", tempfile.gettempdir(), re.ASCII)
    parent = None if is_plain else "/tmp"
    with tempfile.TemporaryDirectory(prefix="autopar-", dir=parent) as scratch:
        (link := Path(scratch, "folder")).symlink_to(folder)
        yield link


@contextlib.contextmanager
def readable(folder: Place) -> Iterator[epath.Path]:
    """A plain path at which Orbax can read the checkpoint.

    Version 1 lacks the index over the processes' files if its path had brackets. The index is
    then made beside links to those files.
    """
    with plain_path(folder) as link:
        if (folder / _INDEX).exists() or not (folder / f"{_OF_PROCESS}0").exists():
            yield epath.Path(link)
            return
        (whole := link.with_name("indexed")).mkdir()
        for entry in folder.iterdir():
            (whole / entry.name).symlink_to(entry)
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            handler.finalize(epath.Path(whole))
        yield epath.Path(whole)


def own_files(folder: Place) -> list[Place]:
    """The files with the shards that this process wrote."""
    return files_in(folder / f"{_OF_PROCESS}{ocp.multihost.process_index()}")


def require_complete(folder: Place, count: int) -> None:
    """Raises unless the checkpoint opens, with `count` leaves and every chunk of each array."""
    refresh(folder)
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        leaves = jax.tree.leaves(handler.metadata(epath.Path(folder)).tree)
    if len(leaves) != count:
        raise ValueError(f"it came out with {len(leaves)} of its {count} leaves")
    base = f"{folder}/" if is_bucket(folder) else {"driver": "file", "path": f"{folder}/"}
    spec = {"driver": "ocdbt", "base": base}
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 1 << 26}})
    arrays = {
        leaf.name: tensorstore.open(
            {"driver": "zarr", "kvstore": {**spec, "path": leaf.name}}, context=context
        )
        for leaf in leaves
        if not isinstance(leaf, ocp.metadata.StringMetadata)
    }
    checks = {n: x.result().storage_statistics(query_fully_stored=True) for n, x in arrays.items()}
    for name, check in checks.items():
        if not check.result().fully_stored:
            raise ValueError(f"it came out without a part of {name}")
