"""Writes a checkpoint in Hugging Face's layout, one shard at a time.

A save is first written whole into a hidden folder inside its destination. Only then does it take
the place of an earlier one, in an order in which a kill at any point leaves no mix of the two.
"""

import contextlib
import filecmp
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from models import hub

_CONFIG = "config.json"
_COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_STAGING = ".saving-"


def write_checkpoint(
    leaves: Mapping[str, Any],
    fetch: Callable[[str], np.ndarray],
    folder: hub.Source,
    like: hub.Config,
    *,
    max_shard_bytes: int,
    write: bool,
) -> None:
    """Write the tensor `fetch(name)` for each of `leaves`, with `like` and the files beside it.

    The leaves' shapes and dtypes decide the shards. Without `write`, the tensors are only fetched,
    in the same order, because a fetch may need every process.
    """
    folder = Path(folder).expanduser()
    if folder.resolve() == like.folder.resolve():
        raise hub.CheckpointError(f"{folder} holds the original model. Write to another folder.")
    shards = _shards(leaves, max_shard_bytes)
    if not write:
        for name in leaves:
            fetch(name)
        return
    staging = folder / f"{_STAGING}{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        _remove_unfinished(folder, staging)
        _write_all(shards, fetch, staging, like)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    _publish(staging, shards)


def _shards(leaves: Mapping[str, Any], max_bytes: int) -> dict[str, list[str]]:
    """The tensors in each file. One that is larger than `max_bytes` gets a file to itself."""
    if max_bytes < 1:
        raise ValueError(f"max_shard_bytes={max_bytes} must be at least 1.")
    groups: list[list[str]] = []
    free = 0
    for name, leaf in leaves.items():
        size = math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize
        if size > free:
            groups.append([])
            free = max_bytes
        groups[-1].append(name)
        free -= size
    if len(groups) == 1:
        return {hub.WEIGHTS: groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": x for i, x in enumerate(groups, 1)}


def _remove_unfinished(folder: Path, own: Path) -> None:
    """Free the space of killed saves. One that has its config is whole, and may be in use."""
    for staging in folder.glob(f"{_STAGING}*"):
        if staging != own and not (staging / _CONFIG).exists():
            shutil.rmtree(staging)


def _write_all(
    shards: dict[str, list[str]], fetch: Callable[[str], np.ndarray], to: Path, like: hub.Config
) -> None:
    from safetensors.numpy import save_file

    for name in _COMPANIONS:
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(hub.find_file(like.source, name), to / name)
    types: list[tuple[int, str]] = []
    for file, names in shards.items():
        # safetensors writes an array's memory as it lies, even that of a transposed view.
        tensors = {name: np.ascontiguousarray(fetch(name)) for name in names}
        save_file(tensors, to / file, metadata={"format": "pt"})
        types += [(tensor.nbytes, tensor.dtype.name) for tensor in tensors.values()]
        del tensors
    files = {name: file for file, names in shards.items() for name in names}
    metadata = {"total_size": sum(size for size, _ in types)}
    _write_json({"metadata": metadata, "weight_map": files}, to / hub.INDEX)
    _, dtype = max(types)
    dtypes = {name: dtype for name in ("dtype", "torch_dtype") if name in like.options}
    _write_json(like.options | dtypes, to / _CONFIG)
    for path in to.iterdir():
        with path.open("r+b") as opened:
            os.fsync(opened)


def _publish(staging: Path, shards: dict[str, list[str]]) -> None:
    """Put the whole save in `staging` in the place of what its parent holds."""
    folder = staging.parent
    stale = _weight_files(folder)
    # Weights cannot change in one step with a new config or tokenizer. The folder then has no
    # config until the end, so that nothing loads it.
    if not all(_is_same(staging / name, folder / name) for name in (_CONFIG, *_COMPANIONS)):
        (folder / _CONFIG).unlink(missing_ok=True)
    # Old and new shards have the same names, so readers are sent to `staging` while they change.
    index = hub.read_json(staging / hub.INDEX)
    detour = {name: f"{staging.name}/{file}" for name, file in index["weight_map"].items()}
    _write_json(index | {"weight_map": detour}, staging / "detour")
    (staging / "detour").replace(folder / hub.INDEX)
    for path in stale:
        path.unlink()
    for name in shards:
        _link(staging, name)
    if hub.WEIGHTS in shards:
        (folder / hub.INDEX).unlink()
    else:
        _link(staging, hub.INDEX)
    for name in (*_COMPANIONS, _CONFIG):
        if (staging / name).exists():
            _link(staging, name)
        else:
            (folder / name).unlink(missing_ok=True)
    for finished in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(finished)


def _weight_files(folder: Path) -> list[Path]:
    """The files of earlier saves: those with the usual names, and any that the index names."""
    named = []
    with contextlib.suppress(FileNotFoundError, hub.CheckpointError):
        named = hub.shard_names(folder / hub.INDEX)
    usual = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
    return [x for x in folder.glob("*.safetensors") if x.name in named or usual.fullmatch(x.name)]


def _is_same(a: Path, b: Path) -> bool:
    if a.exists() and b.exists():
        return filecmp.cmp(a, b, shallow=False)
    return a.exists() == b.exists()


def _link(staging: Path, name: str) -> None:
    """Give the parent folder a file of `staging` in one step, and leave `staging` whole."""
    link = staging / f"{name}.link"
    try:
        os.link(staging / name, link)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(staging / name, link)
    link.replace(staging.parent / name)


def _write_json(content: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(content, indent=2))
