"""Reads plain text or JSON Lines as documents, and packs them into batches."""

import bisect
import contextlib
import itertools
import json
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from examples.chat import Format
from examples.text import TextError, decode_file

Batch = dict[str, np.ndarray]
_ROLES = ("system", "user", "assistant", "tool")
_PROMPT_TOKENS = 16


class Document(NamedTuple):
    """`counts` says of each token whether to learn it. `prompt` is a start to sample from."""

    tokens: np.ndarray
    counts: np.ndarray
    prompt: list[int]


def read_rows(path: Path) -> list[tuple[int, Any]]:
    """Each row's text or messages, with its line number. Plain text is one row, numbered 0."""
    text = decode_file(path)
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise TextError(f"{path} is empty.")
    suffix, are_rows = path.suffix.lower(), (_is_row(_parsed(line)) for _, line in lines)
    if suffix != ".txt" and isinstance(rows := _parsed(text), list) and any(map(_is_row, rows)):
        lines = [(n, json.dumps(row)) for n, row in enumerate(rows, 1)]  # Numbered by item.
    elif suffix not in (".jsonl", ".ndjson") and not (all if suffix == ".txt" else any)(are_rows):
        if text.lstrip().startswith(("{", "[")):
            warnings.warn(
                f'{path} has no rows of "text" or "messages": it counts as plain text.',
                stacklevel=1,
            )
        return [(0, unicodedata.normalize("NFC", "".join(f"{line}\n" for _, line in lines)))]
    found = []
    for number, line in lines:
        with _at_line(path, number):
            found.append((number, _content(line.lstrip("\ufeff"))))  # As `cat` leaves the marks.
    return found


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)


def _is_row(value: Any) -> bool:
    return isinstance(value, dict) and ("text" in value or "messages" in value)


@contextlib.contextmanager
def _at_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except TextError as error:
        raise TextError(f"{path}, line {number}: {error}") from None


def _content(line: str) -> Any:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise TextError(f"this is no JSON ({error.msg}: column {error.colno}).") from None
    if not _is_row(row):
        has = (
            f"has {', '.join(map(json.dumps, row)) or 'no key'}"
            if isinstance(row, dict)
            else "is no object"
        )
        raise TextError(f'a row needs "text" or "messages", but this one {has}.')
    if (messages := row.get("messages")) is None:
        return _string(row.get("text"), '"text"')
    if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
        raise TextError('"messages" must be a list of objects with "role" and "content".')
    for i, message in enumerate(messages, 1):
        if message.get("role") not in _ROLES:
            role = json.dumps(message.get("role"))
            raise TextError(f"message {i} has the role {role}, not one of {', '.join(_ROLES)}.")
        if message.get("weight", 1) not in (0, 1):
            raise TextError(f'the "weight" of message {i} must be 0, to leave it out, or 1.')
        if message.get("tool_calls"):
            raise TextError(f'message {i} has "tool_calls". Write the calls in its "content".')
        message["content"] = _string(message.get("content"), f'the "content" of message {i}')
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise TextError("the assistant answers no message, so there is nothing to learn.")
    return messages


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TextError(f"{name} must be a string, but is {json.dumps(value):.40}.")
    if any(0xD800 <= ord(c) < 0xE000 for c in value):
        raise TextError(f"{name} has half of a surrogate pair, as when an emoji is cut in two.")
    return unicodedata.normalize("NFC", value)


def tokenize(path: Path, rows: Sequence[tuple[int, Any]], form: Format) -> list[Document]:
    documents = []
    for number, content in rows:
        if isinstance(content, str):
            tokens = form.tokenizer.encode(content) + form.end
            counted, prompt = [range(len(tokens))], tokens[: min(len(tokens) // 2, _PROMPT_TOKENS)]
        else:
            with _at_line(path, number):
                tokens, counted = form.conversation(content)
                asked = next(i for i, x in enumerate(content) if i and x["role"] == "assistant")
                prompt = form.prompt(content[:asked])
        counts = np.zeros(len(tokens), bool)
        for span in counted:
            counts[span.start : span.stop] = True
        if counts[1:].any():
            documents.append(Document(np.array(tokens, np.int32), counts, prompt))
    if not documents:
        raise TextError(f"{path} has no tokens to learn.")
    return documents


def pieces(document: Document, length: int) -> list[Document]:
    """Parts that each fill at most one sequence. They overlap by a token, so no target is lost."""
    spans = (slice(i, i + length + 1) for i in range(0, len(document.tokens) - 1, length))
    parts = (Document(document.tokens[x], document.counts[x], document.prompt) for x in spans)
    return [part for part in parts if part.counts[1:].any()]


def hold_out(
    documents: Sequence[Document], length: int, share: float
) -> tuple[list[Document], list[Document]]:
    """The pieces to train on and to evaluate on: whole documents, or the end of the only one."""
    groups = [pieces(document, length) for document in documents]
    if len(groups) == 1:
        groups = [[piece] for piece in groups[0]]
    else:
        groups = [groups[i] for i in np.random.default_rng(0).permutation(len(groups))]
    cut = max(len(groups) - int(np.ceil(share * len(groups))), 1)
    return [x for group in groups[:cut] for x in group], [x for g in groups[cut:] for x in g]


def pack(documents: Sequence[Document], length: int) -> Batch:
    """Sequences of several documents each. The longest go first, each where it leaves least room.

    `segments` numbers a sequence's documents from 1, and is 0 at padding.
    """
    rows: list[list[Document]] = []
    rooms: list[tuple[int, int]] = []
    for document in sorted(documents, key=lambda x: -len(x.tokens)):
        size = len(document.tokens) - 1
        if (at := bisect.bisect_left(rooms, (size, 0))) < len(rooms):
            room, row = rooms.pop(at)
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(document)
        if room > size:
            bisect.insort(rooms, (room - size, row))
    names = "tokens", "targets", "segments", "counts"
    packed = {name: np.zeros((len(rows), length), np.int32) for name in names}
    for row, own in enumerate(rows):
        end = 0
        for segment, (tokens, counts, _) in enumerate(own, 1):
            start, end = end, end + len(tokens) - 1
            for name, values in zip(
                names, (tokens[:-1], tokens[1:], segment, counts[1:]), strict=True
            ):
                packed[name][row, start:end] = values
    return packed


def shuffled_batches(packed: Batch, size: int) -> Iterator[Batch]:
    """Batches without end, in a new order on each pass, and the same in every run."""
    random, count = np.random.default_rng(0), len(packed["tokens"])
    order = (row for _ in itertools.count() for row in random.permutation(count))
    while True:
        rows = list(itertools.islice(order, size))
        yield {name: values[rows] for name, values in packed.items()}


def padded_batches(packed: Batch, size: int) -> list[Batch]:
    """All the sequences once. Empty ones fill the last batch, so that one program serves all."""
    count = len(packed["tokens"])
    full = {name: np.pad(x, ((0, -count % size), (0, 0))) for name, x in packed.items()}
    return [{name: x[i : i + size] for name, x in full.items()} for i in range(0, count, size)]
