"""Checkpoints and tokenizers in Hugging Face's layout, from the hub or in a local folder."""

import copy
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Source = str | os.PathLike[str]
"""A local folder, or a hub name such as "distilbert/distilgpt2". A folder that exists wins."""

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Narrower types are quantized, and mean nothing without their scales.
_FLOAT_TYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_ROWS_COMPARED = 4096


class CheckpointError(ValueError):
    """A checkpoint is damaged, or describes a model other than the one asked for."""


def find_file(source: Source, filename: str) -> Path:
    """The local path of one of a checkpoint's files, downloaded if `source` is a hub name."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / filename).is_file():
            raise FileNotFoundError(f"The folder {source} has no {filename}.")
        return folder / filename
    if folder.exists():
        raise NotADirectoryError(f"{source} is a file. Pass the folder that holds the checkpoint.")
    # A mistyped path should fail here and not be sent to the hub as a name.
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"The folder {source} does not exist.")
    return _download(source, filename)


def _download(name: str, filename: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, filename))
    except errors.RemoteEntryNotFoundError as error:
        raise FileNotFoundError(f"The hub has no {filename} for {name}.") from error
    except (
        errors.HFValidationError,
        errors.LocalEntryNotFoundError,
        errors.RepositoryNotFoundError,
    ) as error:
        raise FileNotFoundError(
            f"{name} is not a local folder, and its {filename} could not be fetched from the hub. "
            "Check the name, the connection and, for a gated model, your login."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return content


class Config:
    """A checkpoint's config.json. A null option counts as absent.

    Attributes:
        source: The hub name or folder that it came from.
        folder: The local folder of the checkpoint's files.
        options: The file's content.
    """

    def __init__(self, source: Source, model_type: str | tuple[str, ...]) -> None:
        model_types = (model_type,) if isinstance(model_type, str) else model_type
        path = find_file(source, "config.json")
        self.source = source
        self.folder = path.parent
        self.options = read_json(path)
        if (found := self.get("model_type")) not in model_types:
            raise CheckpointError(
                f"{source} has model_type={found!r}, but this loader reads "
                f"{' or '.join(map(repr, model_types))}."
            )
        self.require("quantization_config", None)

    def with_options(self, options: dict[str, Any]) -> "Config":
        """A copy that has `options` in place of its own."""
        config = copy.copy(self)
        config.options = options
        return config

    def get(self, option: str, default: Any = None) -> Any:
        """The value of `option`, in which dots descend into nested objects."""
        value: Any = self.options
        for key in option.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return default if value is None else value

    def size(self, option: str, default: int | None = None) -> int:
        value = self.get(option, default)
        if type(value) is not int or value < 1:
            raise CheckpointError(
                f"config.json of {self.source} must set {option} to a positive integer, "
                f"not {value!r}."
            )
        return value

    def number(self, option: str, default: float | None = None) -> float:
        value = self.get(option, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise CheckpointError(
                f"config.json of {self.source} must set {option} to a positive number, "
                f"not {value!r}."
            )
        return float(value)

    def section(self, option: str) -> dict[str, Any]:
        value = self.get(option, {})
        if not isinstance(value, dict):
            raise CheckpointError(
                f"config.json of {self.source} must set {option} to an object, not {value!r}."
            )
        return value

    def require_only(self, section: str, *known: str) -> None:
        """Refuse the checkpoint if the object `section` sets an option outside `known`."""
        for option in self.section(section):
            if option not in known:
                self.require(f"{section}.{option}", None)

    def require(self, option: str, *implemented: Any) -> None:
        """Refuse the checkpoint if it sets `option` to a value outside `implemented`."""
        value = self.get(option)
        if value is not None and value not in implemented:
            raise CheckpointError(
                f"{self.source} sets {option}={value!r}, which this model does not implement. "
                f"It supports only {' or '.join(map(repr, implemented))}."
            )


class Weights(Mapping[str, np.ndarray]):
    """A checkpoint's tensors, each read on demand so that only one is held twice at a time.

    As a mapping it has the names in the files. Its methods take names without `prefix`, since
    checkpoints saved without a head lack it. Of several prefixes, the first that fits is dropped.
    """

    def __init__(self, source: Source, prefix: str | tuple[str, ...]) -> None:
        from safetensors import SafetensorError, safe_open

        prefixes = (prefix,) if isinstance(prefix, str) else prefix
        self._source = source
        self._files: dict[str, Any] = {}
        self._stored_names: dict[str, str] = {}
        for path in _weight_files(source):
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise CheckpointError(f"{path} is not a valid safetensors file: {error}") from error
            for stored_name in list(file.keys()):
                name = stored_name.removeprefix(next(filter(stored_name.startswith, prefixes), ""))
                if name in self._stored_names:
                    raise CheckpointError(f"{source} holds the tensor {name} twice.")
                self._stored_names[name] = stored_name
                self._files[stored_name] = file
        self._unused = set(self._stored_names)

    def __getitem__(self, stored_name: str) -> np.ndarray:
        return self._files[stored_name].get_tensor(stored_name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def find(self, name: str, shape: tuple[int, ...]) -> tuple[str, np.dtype]:
        """The stored name and dtype of the tensor `name`, which must have `shape`. Reads none."""
        header = self._header(name)
        if (found := tuple(header.get_shape())) != shape:
            raise CheckpointError(
                f"The tensor {name} in {self._source} has shape {found}, "
                f"but config.json implies {shape}."
            )
        return self._stored_names[name], np.dtype(_FLOAT_TYPES[header.get_dtype()])

    def take(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        """The tensor `name`, which must have the shape of `like`, cast to its dtype."""
        stored_name, _ = self.find(name, like.shape)
        return jnp.asarray(self[stored_name].astype(like.dtype, copy=False))

    def check_tied(self, head: str, embedding: str) -> None:
        """Accept a stored `head` only if it is a copy of the embedding that replaces it."""
        if head in self._stored_names and not _equal(self._header(head), self._header(embedding)):
            raise CheckpointError(
                f"config.json of {self._source} ties {head} to {embedding}, but the two differ."
            )

    def check_all_used(self, buffers: tuple[str, ...], parts: tuple[str, ...] = ()) -> None:
        """Refuse leftover tensors, unless their names end in `buffers` or start with `parts`."""
        left = sorted(x for x in self._unused if not (x.endswith(buffers) or x.startswith(parts)))
        if left:
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise CheckpointError(
                f"{self._source} holds tensors that the model in its config.json has no place "
                f"for: {', '.join(left[:3])}{more}."
            )

    def _header(self, name: str) -> Any:
        """The tensor's shape and type, as an object that reads only what is sliced from it."""
        if name not in self._stored_names:
            raise CheckpointError(f"{self._source} lacks the tensor {name}.")
        stored_name = self._stored_names[name]
        header = self._files[stored_name].get_slice(stored_name)
        if (dtype := header.get_dtype()) not in _FLOAT_TYPES:
            raise CheckpointError(
                f"The tensor {name} in {self._source} has type {dtype}. "
                f"Use a checkpoint stored as one of {', '.join(_FLOAT_TYPES)}."
            )
        self._unused.discard(name)
        return header


def _equal(a: Any, b: Any) -> bool:
    """Compares two stored matrices, holding only some of their rows at a time."""
    if a.get_shape() != b.get_shape():
        return False
    rows = a.get_shape()[0]
    spans = (slice(i, min(i + _ROWS_COMPARED, rows)) for i in range(0, rows, _ROWS_COMPARED))
    return all(np.array_equal(a[span], b[span]) for span in spans)


def _weight_files(source: Source) -> list[Path]:
    try:
        return [find_file(source, WEIGHTS)]
    except FileNotFoundError as error:
        try:
            index = find_file(source, INDEX)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{error} No {INDEX} was found either; only safetensors weights can be loaded."
            ) from error
    return [find_file(source, shard) for shard in shard_names(index)]


def shard_names(index: Path) -> list[str]:
    """The files that a model.safetensors.index.json names."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f"{index} has no weight_map.")
    return sorted(set(shards.values()))


class Tokenizer:
    """Converts between text and token ids."""

    def __init__(self, path: Path) -> None:
        import tokenizers

        try:
            self._compiled = tokenizers.Tokenizer.from_file(str(path)).compile()
        except ValueError as error:
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error

    def encode(self, text: str, special: bool = True) -> list[int]:
        """The ids of all of `text`. With `special`, any start token that the tokenizer adds too."""
        # A saved tokenizer can carry the padding and truncation of the run that saved it.
        found = self._compiled.encode(
            text, add_special_tokens=special, padding=None, truncation=None
        )
        return list(found.ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of a list or 1-D array of ids, special tokens included."""
        return self._compiled.decode([int(i) for i in ids], skip_special_tokens=False)


def load_tokenizer(name_or_folder: Source) -> Tokenizer:
    """Load the tokenizer.json of a hub model or a local folder."""
    return Tokenizer(find_file(name_or_folder, "tokenizer.json"))
