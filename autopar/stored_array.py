"""Arrays that stay in their files until each device reads its own shard."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from autopar.errors import ArgumentError

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {
    f"{k[0].upper()}{bits}": f"{k}{bits}" for k in ("int", "uint") for bits in (8, 16, 32, 64)
}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
STORABLE = tuple(_DTYPES.values())
_DTYPES |= {"F8_E8M0": "float8_e8m0fnu", "C64": "complex64"}
_DTYPES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclasses.dataclass(frozen=True, eq=False)
class StoredArray:
    """A tensor in a safetensors file. It comes from `open_safetensors`; indexing reads a part."""

    shape: tuple[int, ...]
    dtype: np.dtype
    _bytes: np.ndarray = dataclasses.field(repr=False)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(self._bytes.view(self.dtype).reshape(self.shape)[index])


def open_safetensors(path: str | os.PathLike[str]) -> dict[str, StoredArray]:
    """The tensors of a safetensors file, an index of shards or a folder, without reading them.

    A folder gives what its index names, or without one, all its files. Give the tensors to
    `step.init` or `step.place`, and each device reads only its own shards.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no safetensors file at {path}.")
    if path.is_dir():
        return _of_folder(path)
    return _of_index(path) if path.suffix == ".json" else _of_file(path)


def _of_folder(folder: Path) -> dict[str, StoredArray]:
    indexes = sorted(folder.glob(_INDEX)) or sorted(folder.glob("[!.]*.safetensors.index*.json"))
    if len(indexes) > 1:
        raise ArgumentError(
            f"{folder} has the indexes {', '.join(x.name for x in indexes)}. Pass the path of one."
        )
    for index in indexes:
        # Tools that join the shards into one file often leave their index behind.
        has_shards = any((folder / name).exists() for name in _weight_map(index).values())
        if has_shards or not (folder / _WHOLE).exists():
            return _of_index(index)
    files, arrays = sorted(folder.glob("[!.]*.safetensors")), dict[str, StoredArray]()
    if not files:
        raise FileNotFoundError(f"There is no safetensors file at {folder}.")
    _require_all_shards(files)
    for file in files:
        found = _of_file(file)
        for name in found.keys() & arrays.keys():
            raise ArgumentError(f"Two files in {folder} hold {name}. Pass just one of them.")
        arrays |= found
    return arrays


def _require_all_shards(files: list[Path]) -> None:
    """Names such as `model-00001-of-00003` tell how many there are. Some count from 0."""
    for file in files:
        if found := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\D.*)", file.name):
            stem, _, rest, count = found.groups()
            pattern = re.escape(stem) + r"\d+" + re.escape(rest)
            present = sum(bool(re.fullmatch(pattern, other.name)) for other in files)
            if present < int(count):
                raise FileNotFoundError(
                    f"{file.parent} has only {present} of the {int(count)} shards {stem}*{rest}. "
                    "Download the missing ones, or pass a single file."
                )


def _weight_map(index: Path) -> dict[str, str]:
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
        outside = [x for x in files.values() if Path(x).is_absolute() or ".." in Path(x).parts]
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(
            f'{index} must be JSON whose "weight_map" gives the file of each tensor: {error!r}.'
        ) from None
    if outside:
        raise ArgumentError(f"{index} points outside its folder, at {outside[0]!r}.")
    return files


def _of_index(index: Path) -> dict[str, StoredArray]:
    files, shards = _weight_map(index), {}
    for name in sorted({*files.values()}):
        if not (index.parent / name).is_file():
            raise FileNotFoundError(
                f"{index} names the shard {name}, which is missing. Download or copy it again."
            )
        shards[name] = _of_file(index.parent / name)
    arrays = {name: array for shard in shards.values() for name, array in shard.items()}
    for tensor, name in files.items():
        if tensor not in shards[name]:
            raise ArgumentError(
                f"{index} has {tensor} in {name}, which lacks it. Download or copy both again."
            )
        arrays[tensor] = shards[name][tensor]
    return arrays


def _of_file(file: Path) -> dict[str, StoredArray]:
    """safetensors checks the file. Its NumPy reader lacks FP8, so the bytes are mapped here."""
    import safetensors

    try:
        opened: Any = safetensors.safe_open(file, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ArgumentError(f"{file} is not a whole safetensors file: {error}") from None
    data, arrays = np.asarray(np.memmap(file, np.uint8, "r")), {}
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:end].tobytes())
    for name in list(opened.keys()):
        shape, dtype, span = (header[name][key] for key in ("shape", "dtype", "data_offsets"))
        if dtype not in _DTYPES:
            raise ArgumentError(f"{name} in {file} is {dtype}, not one of {', '.join(_DTYPES)}.")
        arrays[name] = StoredArray((*shape,), jnp.dtype(_DTYPES[dtype]), data[end:][slice(*span)])
    return arrays
