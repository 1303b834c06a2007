"""A checkpoint's folder: its manifest, and replacing it in a way that survives a crash."""

import concurrent.futures
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from autopar.checkpoints import paths
from autopar.checkpoints.manifests import Format, file_checksum
from autopar.checkpoints.meeting import Meeting
from autopar.checkpoints.paths import Place
from autopar.errors import CheckpointError


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not as they were saved."""


MANIFEST = "autopar.json"
CHECKPOINT = Format(
    name="autopar checkpoint",
    version=3,
    manifest=MANIFEST,
    noun="checkpoint",
    remedy="Copy it again, or move it away and use an earlier one.",
    error=CheckpointError,
    damage=DamagedCheckpointError,
)
WRITER = {"written_by": "autopar"}
"""In Orbax's own metadata, so that a checkpoint without its manifest is not taken for Orbax's."""
# File systems take names of 255 bytes, and the hidden names beside a folder's are a little longer.
_LONGEST_NAME = 230


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds.

    Attributes:
        leaves: The type of each leaf, such as `float32[8,4]`, by its path.
        files: The size of each file, by its path within the folder.
        notes: What `Engine.fit` needs to find its place in the data.
        checksums: The SHA-256 of each file. Version 1 has none.
        data: The subfolder with Orbax's files, or "" if they lie beside the manifest.
        frozen: The path of the checkpoint that holds the leaves which a run never changes, or "".
            Its manifest is among `files`.
    """

    leaves: Mapping[str, str]
    files: Mapping[str, int]
    notes: Mapping[str, Any]
    checksums: Mapping[str, str]
    data: str = ""
    frozen: str = ""


def _beside(folder: Path, suffix: str) -> Path:
    name = os.fsencode(folder.name)
    stem = folder.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return folder.with_name(f".{stem}.{suffix}")


def staging_of(folder: Path) -> Path:
    return _beside(folder, "saving")


def _previous_of(folder: Path) -> Path:
    return _beside(folder, "previous")


def flushed_checksums(folder: Place, files: Iterable[Place]) -> dict[str, str]:
    """Flushes these files to the disk, and gives their checksums by their paths within `folder`."""

    def entry(path: Place) -> tuple[str, str]:
        if not paths.is_bucket(path):
            _flush(path)
        return _name_in(folder, path), file_checksum(path)

    return dict(_in_threads(entry, files))


def _name_in(folder: Place, path: Place) -> str:
    return "/".join(path.parts[len(folder.parts) :])


def _in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(function, items))


def manifest_text(root: Place, manifest: Manifest, frozen: Place | None) -> str:
    """Completes a manifest with the files under `root`.

    It comes with the checksums that the processes made of their own files. `frozen` is
    where that part was saved.
    """
    known = manifest.checksums
    found = {_name_in(root, path): path for path in sorted(paths.files_in(root / manifest.data))}
    for name in known.keys() - found.keys():
        raise ValueError(f"process 0 does not see {name}, which another process wrote")
    if frozen:  # That part's own manifest vouches for its files.
        found = {k: x for k, x in found.items() if not k.startswith(f"{manifest.frozen}/")}
        found[f"{manifest.frozen}/{MANIFEST}"] = frozen / MANIFEST
    others = [name for name in found if name not in known]
    sums = _in_threads(file_checksum, (found[name] for name in others))
    manifest = dataclasses.replace(
        manifest,
        files={name: paths.size_of(path) for name, path in found.items()},
        checksums={**known, **dict(zip(others, sums, strict=True))},
    )
    return CHECKPOINT.sealed(dataclasses.asdict(manifest))


def replace(written: Path, folder: Path, kind: Format) -> None:
    """Puts a whole folder in the place of another. After a crash, `latest` gives one of the two.

    What the user added to the old one, such as `.git`, moves to the new.
    """
    for path in (*written.rglob("*"), written):  # A folder's entries need a flush of their own.
        _flush(path)
    # No rename replaces a folder. Between these two, `latest` gives the previous one.
    if folder.exists():
        _drop_previous(folder, kind)  # A crash may have left one, with the user's files in it.
        folder.rename(_previous_of(folder))
    written.rename(folder)
    _flush(folder.parent)
    _drop_previous(folder, kind)


def _drop_previous(folder: Path, kind: Format) -> None:
    """Moves the user's files out of the folder that was replaced, and then deletes it."""
    previous = _previous_of(folder)
    if (previous / kind.manifest).is_file():  # Without one, its deletion had begun already.
        for name in kind.users_entries(previous):
            if not (folder / name).exists():
                (previous / name).rename(folder / name)
    shutil.rmtree(previous, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def latest(folder: Place, manifest: str = MANIFEST) -> Place:
    """`folder`, or what it held before, if a crash came in the middle of replacing it."""
    if paths.is_bucket(folder):
        return folder
    previous = _previous_of(folder)
    return previous if not folder.exists() and (previous / manifest).is_file() else folder


def find(folder: Place) -> tuple[Place, Manifest]:
    """Where the checkpoint lies, and its manifest. Raises unless all of its files are as saved.

    With several processes, each checks a share of the files, and all raise alike.
    """
    meeting, folder, damage = Meeting(CheckpointError), latest(folder), None
    with meeting.failing_together(lambda error: f"{folder} cannot be read: {error}."):
        try:
            manifest = read_manifest(folder)
            _require_files(folder, manifest)
        except DamagedCheckpointError as error:
            damage = str(error)
        damages = meeting.share(damage)
    if damages:
        raise DamagedCheckpointError(damages[0])
    return folder, manifest


def _require_files(folder: Place, manifest: Manifest) -> None:
    for name, size in manifest.files.items():
        CHECKPOINT.require_file(folder, name, size)
    by_size = sorted(manifest.checksums.items(), key=lambda pair: manifest.files[pair[0]])
    own = by_size[jax.process_index() :: jax.process_count()]
    _in_threads(lambda pair: CHECKPOINT.require_checksum(folder, *pair), own)
    if manifest.frozen:
        frozen = paths.within(folder, manifest.frozen)
        _require_files(frozen, read_manifest(frozen))


def trees_of(folder: Place, manifest: Manifest) -> list[Place]:
    """The folders in which Orbax finds a checkpoint's leaves."""
    if not manifest.frozen:
        return [folder / manifest.data]
    frozen = paths.within(folder, manifest.frozen)
    return [folder / manifest.data, frozen / read_manifest(frozen).data]


def read_manifest(folder: Place) -> Manifest:
    found = paths.entries(folder)
    if not found and not folder.is_dir():
        raise CheckpointError(f"There is no checkpoint folder at {folder}.")
    if folder / MANIFEST not in found:
        marks = MANIFEST, "_CHECKPOINT_METADATA"
        inside = [x.name for x in found if x.is_dir() and any((x / m).exists() for m in marks)]
        inside = [name for name in inside if not name.startswith((".", "data_", "frozen"))]
        hint = f" It holds checkpoints: name one, such as {inside[-1]}." if inside else ""
        raise DamagedCheckpointError(
            f"{folder} has no {MANIFEST}, so it is no whole checkpoint.{hint}"
        )
    content = CHECKPOINT.read(folder)
    if content["version"] == 1 and "sha256" not in content:
        content["checksums"] = {}
    else:
        CHECKPOINT.require_seal(folder, content)
    for field in ("leaves", "files", "notes", "checksums"):
        if not isinstance(content.get(field), dict):
            raise CHECKPOINT.damaged(folder, f"its {MANIFEST} has no {field}")
    if not all(type(size) is int for size in content["files"].values()):
        raise CHECKPOINT.damaged(folder, f"its {MANIFEST} has files without sizes")
    return Manifest(**{k: content[k] for k in Manifest.__dataclass_fields__ if k in content})
