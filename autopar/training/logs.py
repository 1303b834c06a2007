"""Writes a run's records to `autopar_metrics.jsonl`, and the same to TensorBoard's files."""

import concurrent.futures
import contextlib
import json
import math
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autopar.checkpoints import paths
from autopar.checkpoints.paths import Place

_LINES, _BOARD, _SUFFIX = "autopar_metrics.jsonl", "tensorboard", ".autopar"
_FLUSH_SECONDS, _UPLOAD_SECONDS = 1, 60


class RunLog:
    """The log of a run that goes on after step `first`.

    A run that was killed has logged steps past its last checkpoint, which will run again. So they
    are cut from the lines, and TensorBoard's file is made anew from the rest. A bucket's files
    cannot grow, so they are written locally and uploaded. A fault here only warns, since the
    run and its checkpoints matter more.
    """

    def __init__(self, folder: Place, first: int) -> None:
        self._folder, self._is_broken = folder, False
        self._open = contextlib.ExitStack()
        self._flushed = self._uploaded = time.monotonic()
        self._last: tuple[int, Mapping[str, Any]] = 0, {}
        with self._only_warning():
            self._start(first)

    def _start(self, first: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._local = self._folder
        if paths.is_bucket(self._folder):
            self._local = Path(self._open.enter_context(tempfile.TemporaryDirectory()))
            self._uploader = self._open.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        old = self._folder / _LINES
        text = old.read_bytes().decode("utf-8-sig", "replace") if old.exists() else ""
        for file in paths.entries(self._folder / _BOARD):
            if file.name.endswith(_SUFFIX):
                file.unlink()
        (self._local / _BOARD).mkdir(exist_ok=True)
        self._board = EventsWriter(str(self._local / _BOARD / "events"), _SUFFIX)
        self._open.callback(self._board.close)
        draft = self._local / f".{_LINES}"
        self._lines = self._open.enter_context(draft.open("wb"))
        for record in _records(text):
            if first > 0 and record["step"] <= first:  # A new run keeps none, not even step 0.
                self._append(record)
        self._lines.flush()
        draft.replace(self._local / _LINES)

    def write(self, record: Mapping[str, Any]) -> None:
        """Adds a record. One of the same step as the last, such as an evaluation, joins it."""
        if self._is_broken:
            return
        with self._only_warning():
            self._append({**record, "wall_time": time.time()})
            self._lines.flush()
            now = time.monotonic()
            if now - self._flushed > _FLUSH_SECONDS:
                self._board.flush()
                self._flushed = now
            if self._local is not self._folder and now - self._uploaded > _UPLOAD_SECONDS:
                self._start_upload()

    def flush(self) -> None:
        """Makes all the records so far outlast a kill."""
        if self._is_broken:
            return
        with self._only_warning():
            self._board.flush()
            if self._local is not self._folder:
                self._start_upload().result()

    def close(self) -> None:
        self.flush()
        with self._only_warning():
            self._open.close()

    def _append(self, record: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        numbers = {k: x for k, x in record.items() if isinstance(x, int | float | None)}
        event = Event(step=record["step"], wall_time=numbers.get("wall_time") or 0)
        offset, last = self._last
        if last.get("step") != record["step"]:
            offset, last = self._lines.tell(), {}
        for name in numbers.keys() - {"step", "wall_time", *last}:
            value = math.nan if numbers[name] is None else numbers[name]
            event.summary.value.add(tag=name, simple_value=value)
        self._board.write_event(event)
        # JSON has no NaN or infinity.
        new = {k: x if math.isfinite(x or 0) else None for k, x in numbers.items() if k not in last}
        line = {**last, **new}
        if last:  # The step has a line already, which the longer one overwrites.
            self._lines.seek(offset)
        self._lines.write(json.dumps(line).encode() + b"\n")
        self._last = offset, line

    def _start_upload(self) -> concurrent.futures.Future[None]:
        files = {x.relative_to(self._local): x.read_bytes() for x in paths.files_in(self._local)}

        def upload() -> None:
            for name, data in files.items():
                (self._folder / name).write_bytes(data)

        self._uploaded = time.monotonic()
        return self._uploader.submit(upload)

    @contextlib.contextmanager
    def _only_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._is_broken:
                warnings.warn(
                    f"The metrics cannot be written to {self._folder}: {error}. The run goes on, "
                    "and history.records will have them.",
                    stacklevel=1,
                )
            self._is_broken = True


def _records(text: str) -> Iterator[dict[str, Any]]:
    """The lines that are records. A kill may have cut the last one short."""
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and type(record.get("step")) is int:
                yield record
