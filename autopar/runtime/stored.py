"""Arrays that stay in their files until each device reads its own piece."""

import dataclasses
import os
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
STORABLE = tuple(_DTYPES.values())


@dataclasses.dataclass(frozen=True, eq=False)
class StoredArray:
    """A tensor in a safetensors file. It comes from `open_safetensors`; indexing reads a part."""

    shape: tuple[int, ...]
    dtype: np.dtype
    _file: Any = dataclasses.field(repr=False)
    _name: str

    def __getitem__(self, index: Any) -> np.ndarray:
        if not self.shape or 0 in self.shape:  # safetensors cannot slice these.
            return self._file.get_tensor(self._name)[index]
        return self._file.get_slice(self._name)[index]


def open_safetensors(path: str | os.PathLike[str]) -> dict[str, StoredArray]:
    """The tensors of a safetensors file, or of all those in a folder, without reading them.

    Give them to `step.init` or `step.place`, and each device reads only its own pieces.
    """
    import safetensors

    path, arrays = Path(path), dict[str, StoredArray]()
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files or not path.exists():
        raise FileNotFoundError(f"There is no safetensors file at {path}.")
    for file in files:
        try:
            opened: Any = safetensors.safe_open(file, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ArgumentError(f"{file} is not a whole safetensors file: {error}") from None
        for name in list(opened.keys()):
            shape, dtype = opened.get_slice(name).get_shape(), opened.get_slice(name).get_dtype()
            if name in arrays:
                raise ArgumentError(f"Two files in {path} hold {name}. Pass just one of them.")
            if dtype not in _DTYPES:
                raise ArgumentError(
                    f"{name} in {file} is {dtype}, not one of {', '.join(_DTYPES)}."
                )
            arrays[name] = StoredArray(tuple(shape), jnp.dtype(_DTYPES[dtype]), opened, name)
    return arrays
