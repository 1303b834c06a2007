"""`save` and `restore`."""

import concurrent.futures
import contextlib
import errno
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from autopar.checkpoints import folder as folders
from autopar.checkpoints.folder import PathLike
from autopar.checkpoints.leaves import Leaves, as_saved, is_empty, sharding_to_read, to_store
from autopar.checkpoints.meeting import Meeting
from autopar.errors import ArgumentError, CheckpointError
from autopar.ir import compat
from autopar.runtime.dispatch import wait_for_jobs

Saving = concurrent.futures.Future[None]
_finisher = concurrent.futures.ThreadPoolExecutor(1, "autopar-save")


def save(path: PathLike, tree: Any, *, wait: bool = True) -> Saving:
    """Writes `tree` to the folder `path`. A crash leaves the old checkpoint there, or the new.

    With several processes, all must call this together, and each writes its own shards.

    Args:
        path: A new folder, or a checkpoint to replace.
        tree: Arrays in any layout, numbers, strings and NNX objects.
        wait: With `False`, this returns once the data has left the devices, so that they can go on.

    Returns:
        A future. Its `result()` waits for the writing, and raises if that failed.
    """
    saving = start_saving(folders.as_folder(path), tree, {})
    if wait:
        saving.result()
    return saving


def start_saving(
    folder: Path, tree: Any, notes: Mapping[str, Any], then: Callable[[], None] | None = None
) -> Saving:
    """Copies the tree off the devices, and finishes the checkpoint in a background thread.

    `notes` go into the manifest. `then` runs in process 0, once the checkpoint is in place.
    """
    from autopar.checkpoints import orbax_io

    leaves, staging = Leaves(tree), folders.staging_of(folder)
    leaves.require_data()
    leaves.require_own_places()
    count = sum(not is_empty(leaf) for leaf in leaves.values)
    if not count:
        raise ArgumentError("The tree holds no data, so there is nothing to save.")
    is_first, types, written = jax.process_index() == 0, leaves.types, staging / "new"
    _wait_for_all()
    meeting, links = Meeting(CheckpointError), contextlib.ExitStack()

    @contextlib.contextmanager
    def saving() -> Iterator[None]:
        try:
            with meeting.failing_together(lambda error: _failure(folder, error)):
                yield
        except Exception:
            links.close()
            shutil.rmtree(staging, ignore_errors=True)
            raise

    with saving(), compat.no_ambient_mesh():
        stored = leaves.as_stored(list(map(to_store, leaves.values)))
        folders.require_replaceable(folder)
        if is_first:
            shutil.rmtree(staging, ignore_errors=True)
        meeting.share()
        meeting.require_shared(staging)
        plain = links.enter_context(orbax_io.plain_path(staging)) / written.name
        writer = orbax_io.make_writer(meeting.share)
        writer.save(plain, stored)

    def finish() -> None:
        with saving(), links:
            writer.close()
            parts = meeting.share(folders.flushed_checksums(written, orbax_io.own_files(written)))
            if is_first:
                orbax_io.require_complete(plain, count)
                checksums = {name: x for part in parts for name, x in part.items()}
                folders.add_manifest(written, types, notes, checksums)
                folders.replace(written, folder, folders.CHECKPOINT)
                shutil.rmtree(staging, ignore_errors=True)
                if then:
                    then()
            meeting.share()

    return _finisher.submit(finish)


def _failure(folder: Path, error: Exception) -> str:
    return f"Could not save {folder}: {_cause(error)}. Earlier checkpoints are unharmed."


def _cause(error: BaseException) -> str:
    """An error in one line. TensorStore buries the system's error number in a long message."""
    number = getattr(error, "errno", None)
    if found := re.search(r"OS error (\d+)|os_error_code='(\d+)'", str(error)):
        number = int(found[1] or found[2])
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full, or a limit on it was reached ({errno.errorcode[number]})"
    if number is None and error.__cause__:
        return _cause(error.__cause__)
    return re.split(r" \[[a-z_ ]+=|\n", str(error))[0].rstrip(".") or type(error).__name__


def _wait_for_all() -> None:
    """Waits for the last save and for queued jobs.

    One save at a time bounds the host's memory, and Orbax's barriers must not overtake jobs.
    """
    _finisher.submit(lambda: None).result()
    wait_for_jobs()


def restore(path: PathLike, like: Any = None) -> Any:
    """The tree that `save` wrote, whatever mesh it was on then.

    Args:
        path: The checkpoint's folder.
        like: A tree of the same paths, shapes and dtypes, whose layouts the result gets. Its leaves
            may be `ShapeDtypeStruct`s. It is not changed: NNX objects come back as new ones.
            Without it, the result is dicts and lists of NumPy arrays.
    """
    _wait_for_all()
    return read(*folders.find(folders.as_folder(path)), like)


def read(
    folder: Path, manifest: folders.Manifest, like: Any, before: Callable[[], None] | None = None
) -> Any:
    """Reads a verified checkpoint. `before` runs once it is known to fit `like`."""
    import orbax.checkpoint as ocp

    from autopar.checkpoints import orbax_io

    def wish(leaf: Any) -> Any:
        sharding = sharding_to_read(leaf)
        return ocp.ArrayRestoreArgs(sharding=sharding) if sharding else on_host(leaf)

    def on_host(leaf: Any) -> Any:
        is_text = isinstance(leaf, str | ocp.metadata.StringMetadata)
        return ocp.RestoreArgs(restore_type=str if is_text else np.ndarray)

    leaves = None if like is None else Leaves(like)
    if leaves:
        leaves.require_types(manifest.leaves, folder)
    if before:
        before()
    try:
        reader = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())
        with reader, orbax_io.readable(folder) as plain, compat.no_ambient_mesh():
            if leaves is None:
                wishes = jax.tree.map(on_host, reader.metadata(plain).item_metadata.tree)
                return as_saved(reader.restore(plain, restore_args=wishes), manifest.leaves)
            wishes = leaves.as_stored([None if is_empty(x) else wish(x) for x in leaves.values])
            found = reader.restore(plain, item=wishes, restore_args=wishes)
    except Exception as error:
        raise CheckpointError(
            f"The checkpoint {folder} cannot be read: {_cause(error)}."
        ) from error
    with compat.no_ambient_mesh():
        return leaves.rebuild(found)
