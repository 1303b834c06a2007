"""Makes a finished save the checkpoint of its folder atomically, so that a crash harms nothing.

A file system renames. A bucket cannot, so there a save gets a subfolder of its own, and the
manifest, which is written last and in one piece, says which subfolder counts.
"""

import dataclasses
import itertools
import os
import re
import shutil
from pathlib import Path

from autopar.checkpoints import folder as folders
from autopar.checkpoints import paths
from autopar.checkpoints.folder import CHECKPOINT, MANIFEST
from autopar.checkpoints.paths import Place
from autopar.errors import CheckpointError

_DATA = re.compile("data_[0-9a-f]{16}")
_DAMAGED = "autopar.damaged.json"


@dataclasses.dataclass(frozen=True)
class ByRename:
    """A save to a file system. `token` is 16 hexadecimal digits that no other save has."""

    folder: Path
    token: str

    @property
    def staging(self) -> Path:
        """The folder that holds all of the save until it is committed."""
        return folders.staging_of(self.folder)

    @property
    def root(self) -> Path:
        """The folder from which the manifest's paths start."""
        return self.staging / "new"

    data = ""  # The manifest's `data` field: the files lie in `root` itself, not in a subfolder.

    def require_replaceable(self) -> None:
        if self.folder.is_file() or paths.entries(self.folder):
            _require_checkpoint(self.folder)

    def with_frozen(self, frozen: Path) -> str:
        """Hard-links the frozen part in, so that the folder stands alone, and gives its path.

        On a file system without hard links, the path leads to where that part lies.
        """
        try:
            shutil.copytree(frozen, self.root / "frozen", copy_function=os.link)
        except OSError:
            paths.delete(self.root / "frozen")
            if frozen.parent == self.folder.parent:
                return f"../{frozen.name}"
            shutil.copytree(frozen, self.root / "frozen")
        return "frozen"

    def commit(self, manifest: str) -> None:
        (self.root / MANIFEST).write_text(manifest, encoding="utf-8")
        folders.replace(self.root, self.folder, CHECKPOINT)
        paths.delete(self.staging)

    def abandon(self) -> None:
        paths.delete(self.staging)


@dataclasses.dataclass(frozen=True)
class ByManifest:
    """A save to a bucket, with the members of `ByRename`."""

    folder: Place
    token: str

    @property
    def staging(self) -> Place:
        return self.folder / self.data

    @property
    def root(self) -> Place:
        return self.folder

    @property
    def data(self) -> str:
        return f"data_{self.token}"

    def require_replaceable(self) -> None:
        names = [path.name for path in paths.entries(self.folder)]
        if any(name != _DAMAGED and not _DATA.fullmatch(name) for name in names):
            _require_checkpoint(self.folder)

    def with_frozen(self, frozen: Place) -> str:
        return f"../{frozen.name}"

    def commit(self, manifest: str) -> None:
        (self.folder / MANIFEST).write_text(manifest)
        _sweep(self.folder, self.data)

    def abandon(self) -> None:
        """Leaves the data to the next save: after an error, the manifest may yet have arrived."""


def _require_checkpoint(folder: Place) -> None:
    if not (folder / MANIFEST).is_file():
        raise CheckpointError(
            f"{folder} exists and is no checkpoint, so it is left alone. Choose another path."
        )


def _sweep(folder: Place, keep: str | None = None) -> None:
    """Deletes the data of other saves in a bucket, unless one was set aside as damaged."""
    found = paths.entries(folder)
    if folder / _DAMAGED not in found:
        for path in found:
            if _DATA.fullmatch(path.name) and path.name != keep:
                paths.delete(path)


def is_committed(folder: Place) -> bool:
    """Whether a save finished here. On a file system, unfinished saves have another name."""
    return not paths.is_bucket(folder) or (folder / MANIFEST).exists()


def remove(folder: Place) -> None:
    """Deletes a checkpoint, finished or not. A crash midway leaves nothing that looks valid."""
    if paths.is_bucket(folder):
        (folder / MANIFEST).unlink(missing_ok=True)
        _sweep(folder)
    else:
        paths.delete(staging := folders.staging_of(folder))
        shutil.rmtree(folder.rename(staging))


def is_set_aside(folder: Place) -> bool:
    """Whether a folder in a bucket has a damaged checkpoint, whose manifest has another name."""
    return paths.is_bucket(folder) and (folder / _DAMAGED).exists()


def set_aside(folder: Place) -> str:
    """Keeps a damaged checkpoint from counting as one, and gives the name that it now has."""
    if paths.is_bucket(folder):
        (folder / _DAMAGED).write_bytes((folder / MANIFEST).read_bytes())
        (folder / MANIFEST).unlink()
        return f"{folder.name}/{_DAMAGED}"
    names = (f"{folder.name}.damaged{n or ''}" for n in itertools.count())
    aside = next(name for name in names if not folder.with_name(name).exists())
    return folder.rename(folder.with_name(aside)).name
