"""Reads training text and cuts it into batches."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


class TextError(ValueError):
    """Text that cannot be trained on. The message is one line, meant for the user."""


def builtin_text() -> str:
    """The Python language reference: about 500 KB of English that needs no download."""
    return "\n".join(topics.values())


def read_text(path: Path) -> str:
    """A file's text, the same whichever Unicode encoding, form and line ends it was saved with."""
    # Some editors save an accent apart from its letter, which would tokenize differently.
    return unicodedata.normalize("NFC", decode_file(path))


def decode_file(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TextError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TextError(
            f"{path} is not valid {error.encoding.upper()}: see byte "
            f"{error.object[error.start]:#04x} in line {line}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise TextError(f"{path} holds NUL bytes, so it is no text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def byte_tokens(text: str) -> list[int]:
    return list(text.encode())


class Batches:
    """Random windows of a text. Each iteration gives the same endless sequence of batches."""

    def __init__(self, tokens: Sequence[int], source: str, size: int, length: int) -> None:
        if len(tokens) <= length:
            raise TextError(
                f"{source} is too short: it has {len(tokens)} tokens, "
                f"and one training sequence needs {length + 1}."
            )
        self._windows = np.lib.stride_tricks.sliding_window_view(
            np.asarray(tokens, np.int32), length + 1
        )
        self._size = size

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        rng = np.random.default_rng(0)
        while True:
            rows = self._windows[rng.integers(len(self._windows), size=self._size)]
            yield {"tokens": rows[:, :-1], "targets": rows[:, 1:]}
