"""Keeps a second run out of a run's folder."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from autopar.errors import CheckpointError

# A process never waits for a lock of its own, so those are listed here.
_held: set[Path] = set()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with this process, however it dies. A loader's workers do not inherit it."""
    path = folder / ".lock"
    if path in _held:
        raise _in_use(folder)
    descriptor = _lock(path)
    _held.add(path)
    try:
        yield
    finally:
        _held.discard(path)
        if descriptor is not None:
            with contextlib.suppress(OSError):
                path.unlink()
            os.close(descriptor)


def _lock(path: Path) -> int | None:
    """None if the folder is read-only, or its file system has no locks."""
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return None
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _in_use(path.parent) from None
            return None
        if os.fstat(descriptor).st_nlink:  # Otherwise its last holder has just removed it.
            return descriptor
        os.close(descriptor)


def _in_use(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"Another run is keeping its checkpoints in {folder}. Wait for it to end, or use another "
        "checkpoint_dir."
    )
