"""Folders on a file system or in a bucket, behind the few operations that both have."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from autopar.errors import ArgumentError, AutoparError, CheckpointError

PathLike = str | os.PathLike[str]
Place = Any
"""A `pathlib.Path`, or in a bucket an `etils.epath.Path`, which has most of its methods."""
_BUCKET = "gs://"


def as_folder(path: PathLike, error: type[AutoparError] = CheckpointError) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected the path of a folder, but got a {type(path).__name__}.")
    if "://" in os.fspath(path):
        bucket = f", or in a {_BUCKET} bucket" if error is CheckpointError else ""
        raise error(f"{path} is a URL. Use a folder on a local or shared file system{bucket}.")
    return Path(path).expanduser().resolve()


def as_place(path: PathLike) -> Place:
    """Like `as_folder`, but the folder may be in a bucket."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if text.startswith("gs:/") and not is_bucket(text):
        raise CheckpointError(
            f"{text} has lost a slash of {_BUCKET}, as in a pathlib.Path. Pass it as a string."
        )
    if not is_bucket(text):
        return as_folder(path)
    # Orbax reads a path as a glob and as a URL.
    if re.search(r"[*?\[\]#]|/\.\.(/|$)", text) or not text.removeprefix(_BUCKET).strip("/"):
        raise CheckpointError(f"{text} must name a bucket, and have no *, ?, [, ], # or .. in it.")
    from etils import epath

    return epath.Path(text)


def is_bucket(place: Place) -> bool:
    return os.fspath(place).startswith(_BUCKET)


def within(folder: Place, name: str) -> Place:
    """The place of a manifest's relative path, which may start with `../`."""
    return folder.parent / name[3:] if name.startswith("../") else folder / name


def refresh(place: Place) -> None:
    """gcsfs caches listings for ever, and does not see what TensorStore or another host wrote."""
    if is_bucket(place) and hasattr(place._backend, "fs"):  # TensorFlow's backend has no cache.
        place._backend.fs(place).invalidate_cache()


def entries(folder: Place) -> list[Place]:
    """What lies directly in a folder now, if that exists."""
    refresh(folder)
    if not is_bucket(folder):
        return sorted(folder.iterdir()) if folder.is_dir() else []
    try:
        return sorted({path for path in folder.iterdir() if path != folder})
    except FileNotFoundError:
        return []


def files_in(folder: Place) -> list[Place]:
    """The files in a folder, at any depth."""
    if not is_bucket(folder):
        return [path for path in folder.rglob("*") if path.is_file()]
    return [x for path in entries(folder) for x in (files_in(path) if path.is_dir() else [path])]


def size_of(file: Place) -> int:
    return file.stat().length if is_bucket(file) else file.stat().st_size


def delete(folder: Place) -> None:
    """Deletes a folder with all in it, if it exists."""
    if is_bucket(folder):
        refresh(folder)
        folder.rmtree(missing_ok=True)
    else:
        shutil.rmtree(folder, ignore_errors=True)
