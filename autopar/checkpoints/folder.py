"""A checkpoint's folder: its manifest, and replacing it in a way that survives a crash."""

import dataclasses
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autopar.checkpoints.manifests import Format
from autopar.errors import ArgumentError, AutoparError, CheckpointError

MANIFEST = "autopar.json"
CHECKPOINT = Format(
    name="autopar checkpoint",
    version=1,
    manifest=MANIFEST,
    noun="checkpoint",
    remedy="Copy it again, or move it away and use an earlier one.",
    error=CheckpointError,
)
PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds.

    Attributes:
        leaves: The type of each leaf, such as `float32[8,4]`, by its path.
        files: The size of each file, by its path within the folder.
        notes: What `Engine.fit` needs to find its place in the data.
    """

    leaves: Mapping[str, str]
    files: Mapping[str, int]
    notes: Mapping[str, Any]


def as_folder(path: PathLike, error: type[AutoparError] = CheckpointError) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected the path of a folder, but got a {type(path).__name__}.")
    if "://" in os.fspath(path):
        raise error(f"{path} is a URL. Use a folder on a local or shared file system.")
    return Path(path).expanduser().resolve()


def staging_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.saving")


def _previous_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.previous")


def require_replaceable(folder: Path) -> None:
    is_taken = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    if is_taken and not (folder / MANIFEST).is_file():
        raise CheckpointError(
            f"{folder} exists and is no checkpoint, so it is left alone. Choose another path."
        )


def commit(
    written: Path, folder: Path, leaves: Mapping[str, str], notes: Mapping[str, Any]
) -> None:
    """Adds the manifest to what Orbax has `written`, and puts that in the place of `folder`."""
    paths = sorted(path for path in written.rglob("*") if path.is_file())
    files = {path.relative_to(written).as_posix(): path.stat().st_size for path in paths}
    content = dataclasses.asdict(Manifest(leaves, files, notes))
    text = json.dumps(CHECKPOINT.header | content, indent=1)
    (written / MANIFEST).write_text(text + "\n", encoding="utf-8")
    replace(written, folder, CHECKPOINT)


def replace(written: Path, folder: Path, kind: Format) -> None:
    """Puts a whole folder in the place of another. After a crash, `latest` gives one of the two.

    What the user added to the old one, such as `.git`, moves to the new.
    """
    for path in (*(path for path in written.rglob("*") if path.is_file()), written):
        _flush(path)
    # No rename replaces a folder. Between these two, `latest` gives the previous one.
    previous = _previous_of(folder)
    if folder.exists():
        shutil.rmtree(previous, ignore_errors=True)
        folder.rename(previous)
    written.rename(folder)
    _flush(folder.parent)
    for name in kind.users_entries(previous) if previous.is_dir() else ():
        if not (folder / name).exists():
            (previous / name).rename(folder / name)
    shutil.rmtree(previous, ignore_errors=True)


def remove(folder: Path) -> None:
    """Renames it first, so that a crash leaves no half of a checkpoint under its name."""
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
    """Where the checkpoint lies, and its manifest. Raises unless all of its files are whole."""
    manifest = _read(folder := latest(folder))
    for name, size in manifest.files.items():
        CHECKPOINT.require_file(folder, name, size)
    return folder, manifest


def _read(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise CheckpointError(f"There is no checkpoint folder at {folder}.")
    if not (folder / MANIFEST).is_file():
        inside = sorted(path.parent.name for path in folder.glob(f"[!.]*/{MANIFEST}"))
        hint = f" It holds checkpoints: name one, such as {inside[-1]}." if inside else ""
        raise CheckpointError(f"{folder} has no {MANIFEST}, so it is no whole checkpoint.{hint}")
    content = CHECKPOINT.read(folder)
    for field in (fields := Manifest.__dataclass_fields__):
        if not isinstance(content.get(field), dict):
            raise CHECKPOINT.damaged(folder, f"its {MANIFEST} has no {field}")
    if not all(type(size) is int for size in content["files"].values()):
        raise CHECKPOINT.damaged(folder, f"its {MANIFEST} has files without sizes")
    return Manifest(*(content[field] for field in fields))
