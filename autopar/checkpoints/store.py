"""`save`: the steps of writing a checkpoint, in order."""

import concurrent.futures
import contextlib
import errno
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from autopar.checkpoints import folder as folders
from autopar.checkpoints import paths
from autopar.checkpoints.commits import ByManifest, ByRename
from autopar.checkpoints.leaves import Leaves, is_empty, to_store
from autopar.checkpoints.meeting import Meeting
from autopar.checkpoints.paths import PathLike, Place
from autopar.errors import ArgumentError, CheckpointError
from autopar.ir import compat
from autopar.runtime.dispatch import wait_for_jobs

Saving = concurrent.futures.Future[None]
_finisher = concurrent.futures.ThreadPoolExecutor(1, "autopar-save")


def save(path: PathLike, tree: Any, *, wait: bool = True) -> Saving:
    """Writes `tree` to the folder `path`. A crash leaves the old checkpoint there, or the new.

    With several processes, all must call this together, and each writes its own shards.

    Args:
        path: A new folder, or a checkpoint to replace. It may be in a `gs://` bucket.
        tree: Arrays in any layout, numbers, strings and NNX objects.
        wait: With `False`, this returns once the data has left the devices, so that they can go on.

    Returns:
        A future. Its `result()` waits for the writing, and raises if that failed.
    """
    saving = start_saving(paths.as_place(path), tree, {})
    if wait:
        saving.result()
    return saving


class Frozen(NamedTuple):
    """A checkpoint that holds the leaves at `paths`, for later ones to share."""

    folder: Place
    paths: Collection[str]


def start_saving(
    folder: Place,
    tree: Any,
    notes: Mapping[str, Any],
    then: Callable[[], None] | None = None,
    *,
    only: Collection[str] | None = None,
    frozen: Frozen | None = None,
) -> Saving:
    """Copies the tree off the devices, and finishes the checkpoint in a background thread.

    `notes` go into the manifest. `then` runs in process 0, once the checkpoint is in place. With
    `only`, the checkpoint has just the leaves at those paths. Those of `frozen` are not written.
    """
    from autopar.checkpoints import orbax_io

    leaves, is_first = Leaves(tree), jax.process_index() == 0
    leaves.require_data()
    leaves.require_own_places()
    types = {path: text for path, text in leaves.types.items() if only is None or path in only}
    own = types.keys() - (frozen.paths if frozen else ())
    values = [
        x if path in own else None for path, x in zip(leaves.types, leaves.values, strict=True)
    ]
    count = sum(x is not None and not is_empty(x) for x in values)
    if not count:
        raise ArgumentError("The tree holds no data, so there is nothing to save.")
    wait_for_all()
    meeting, links = Meeting(CheckpointError), contextlib.ExitStack()
    draft = (ByManifest if paths.is_bucket(folder) else ByRename)(folder, meeting.token())
    written = draft.root / draft.data

    @contextlib.contextmanager
    def saving() -> Iterator[None]:
        try:
            with meeting.failing_together(lambda error: _failure(folder, error)):
                yield
        except Exception:
            links.close()
            draft.abandon()
            raise

    with saving(), compat.no_ambient_mesh():
        stored = leaves.as_stored([None if x is None else to_store(x) for x in values])
        draft.require_replaceable()
        if is_first:
            draft.abandon()  # A crash may have left a draft.
        meeting.share()
        meeting.require_shared(draft.staging)
        plain = links.enter_context(orbax_io.plain_path(written.parent)) / written.name
        writer = orbax_io.make_writer(meeting.share)
        writer.save(plain, stored, custom_metadata=folders.WRITER)

    def finish() -> None:
        with saving(), links:
            writer.close()
            files = orbax_io.own_files(written)
            parts = meeting.share(folders.flushed_checksums(draft.root, files))
            if is_first:
                orbax_io.require_complete(plain, count)
                checksums = {name: x for part in parts for name, x in part.items()}
                shared = draft.with_frozen(frozen.folder) if frozen else ""
                manifest = folders.Manifest(types, {}, notes, checksums, draft.data, shared)
                draft.commit(folders.manifest_text(draft.root, manifest, frozen and frozen.folder))
                if then:
                    then()
            meeting.share()

    return _finisher.submit(finish)


def _failure(folder: Place, error: Exception) -> str:
    return f"Could not save {folder}: {cause_of(error)}. Earlier checkpoints are unharmed."


def cause_of(error: BaseException) -> str:
    """An error in one line. TensorStore buries the system's error number in a long message."""
    number = getattr(error, "errno", None)
    if found := re.search(r"OS error (\d+)|os_error_code='(\d+)'", str(error)):
        number = int(found[1] or found[2])
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full, or a limit on it was reached ({errno.errorcode[number]})"
    if number is None and error.__cause__:
        return cause_of(error.__cause__)
    return re.split(r" \[[a-z_ ]+=|\n", str(error))[0].rstrip(".") or type(error).__name__


def wait_for_all() -> None:
    """Waits for the last save and for queued jobs.

    One save at a time bounds the host's memory, and Orbax's barriers must not overtake jobs.
    """
    _finisher.submit(lambda: None).result()
    wait_for_jobs()
