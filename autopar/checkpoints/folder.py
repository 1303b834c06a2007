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

from autopar.checkpoints.manifests import Format, file_checksum
from autopar.checkpoints.meeting import Meeting
from autopar.errors import ArgumentError, AutoparError, CheckpointError


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not as they were saved."""


MANIFEST = "autopar.json"
CHECKPOINT = Format(
    name="autopar checkpoint",
    version=2,
    manifest=MANIFEST,
    noun="checkpoint",
    remedy="Copy it again, or move it away and use an earlier one.",
    error=CheckpointError,
    damage=DamagedCheckpointError,
)
PathLike = str | os.PathLike[str]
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
    """

    leaves: Mapping[str, str]
    files: Mapping[str, int]
    notes: Mapping[str, Any]
    checksums: Mapping[str, str]


def as_folder(path: PathLike, error: type[AutoparError] = CheckpointError) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected the path of a folder, but got a {type(path).__name__}.")
    if "://" in os.fspath(path):
        raise error(f"{path} is a URL. Use a folder on a local or shared file system.")
    return Path(path).expanduser().resolve()


def _beside(folder: Path, suffix: str) -> Path:
    name = os.fsencode(folder.name)
    stem = folder.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return folder.with_name(f".{stem}.{suffix}")


def staging_of(folder: Path) -> Path:
    return _beside(folder, "saving")


def _previous_of(folder: Path) -> Path:
    return _beside(folder, "previous")


def require_replaceable(folder: Path) -> None:
    is_taken = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    if is_taken and not (folder / MANIFEST).is_file():
        raise CheckpointError(
            f"{folder} exists and is no checkpoint, so it is left alone. Choose another path."
        )


def files_in(folder: Path) -> list[Path]:
    """The files in a folder, at any depth."""
    return [path for path in folder.rglob("*") if path.is_file()]


def flushed_checksums(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Flushes these files to the disk, and gives their checksums by their paths within `folder`."""

    def entry(path: Path) -> tuple[str, str]:
        _flush(path)
        return path.relative_to(folder).as_posix(), file_checksum(path)

    return dict(_in_threads(entry, paths))


def _in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(function, items))


def add_manifest(
    written: Path, leaves: Mapping[str, str], notes: Mapping[str, Any], checksums: Mapping[str, str]
) -> None:
    """Writes the manifest. `checksums` are those that the processes made of their own files."""
    paths = {path.relative_to(written).as_posix(): path for path in sorted(files_in(written))}
    for name in checksums.keys() - paths.keys():
        raise ValueError(f"process 0 does not see {name}, which another process wrote")
    others = flushed_checksums(written, (p for name, p in paths.items() if name not in checksums))
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    manifest = Manifest(leaves, sizes, notes, {**checksums, **others})
    text = CHECKPOINT.sealed(dataclasses.asdict(manifest))
    (written / MANIFEST).write_text(text, encoding="utf-8")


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


def remove(folder: Path) -> None:
    """Deletes a checkpoint. It is renamed first, so that a crash leaves no half under its name."""
    shutil.rmtree(staging := staging_of(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(staging))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def latest(folder: Path, manifest: str = MANIFEST) -> Path:
    """`folder`, or what it held before, if a crash came in the middle of replacing it."""
    previous = _previous_of(folder)
    return previous if not folder.exists() and (previous / manifest).is_file() else folder


def find(folder: Path) -> tuple[Path, Manifest]:
    """Where the checkpoint lies, and its manifest. Raises unless all of its files are as saved.

    With several processes, each checks a share of the files, and all raise alike.
    """
    meeting, folder, damage = Meeting(CheckpointError), latest(folder), None
    with meeting.failing_together(lambda error: f"{folder} cannot be read: {error}."):
        try:
            manifest = read_manifest(folder)
            for name, size in manifest.files.items():
                CHECKPOINT.require_file(folder, name, size)
            by_size = sorted(manifest.checksums.items(), key=lambda pair: manifest.files[pair[0]])
            own = by_size[jax.process_index() :: jax.process_count()]
            _in_threads(lambda pair: CHECKPOINT.require_checksum(folder, *pair), own)
        except DamagedCheckpointError as error:
            damage = str(error)
        damages = meeting.share(damage)
    if damages:
        raise DamagedCheckpointError(damages[0])
    return folder, manifest


def read_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise CheckpointError(f"There is no checkpoint folder at {folder}.")
    if not (folder / MANIFEST).is_file():
        inside = sorted(path.parent.name for path in folder.glob(f"[!.]*/{MANIFEST}"))
        hint = f" It holds checkpoints: name one, such as {inside[-1]}." if inside else ""
        raise DamagedCheckpointError(
            f"{folder} has no {MANIFEST}, so it is no whole checkpoint.{hint}"
        )
    content = CHECKPOINT.read(folder)
    if content["version"] == 1 and "sha256" not in content:
        content["checksums"] = {}
    else:
        CHECKPOINT.require_seal(folder, content)
    for field in (fields := Manifest.__dataclass_fields__):
        if not isinstance(content.get(field), dict):
            raise CHECKPOINT.damaged(folder, f"its {MANIFEST} has no {field}")
    if not all(type(size) is int for size in content["files"].values()):
        raise CHECKPOINT.damaged(folder, f"its {MANIFEST} has files without sizes")
    return Manifest(*(content[field] for field in fields))
