"""Says on stderr what autopar is doing, once that has taken a few seconds."""

import contextlib
import contextvars
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS, _REDRAW_SECONDS, _LOG_SECONDS = 3.0, 1.0, 30.0


class _Status:
    """One line that is redrawn in a terminal or notebook. A log gets a new one now and then."""

    def __init__(self, task: str) -> None:
        self.task, self.detail, self.done = task, "", threading.Event()

    def show(self) -> None:
        start = time.monotonic()
        if self.done.wait(_QUIET_SECONDS) or sys.stderr is None:
            return
        redraws, width = sys.stderr.isatty() or "ipykernel" in sys.modules, 0
        while True:
            is_done, seconds = self.done.is_set(), f"{time.monotonic() - start:.0f} s"
            detail = f" ({self.detail})" * bool(self.detail)
            state = f" took {seconds}" if is_done else f"{detail}, {seconds}"
            text = f"autopar: {self.task}{state}"
            line = f"\r{text:{width}}" + "\n" * is_done if redraws else f"{text}\n"
            print(line, end="", file=sys.stderr, flush=True)
            if is_done:
                return
            width = len(text)
            self.done.wait(_REDRAW_SECONDS if redraws else _LOG_SECONDS)


_status = contextvars.ContextVar[_Status | None]("status", default=None)


@contextlib.contextmanager
def waiting(task: str | None) -> Iterator[None]:
    """Only the outermost task is shown, so `None` silences all that are within."""
    if _status.get() or os.environ.get("AUTOPAR_PROGRESS") == "0":
        yield
        return
    status = _Status(task or "")
    token = _status.set(status)
    thread = threading.Thread(target=status.show if task else None, daemon=True)
    thread.start()
    try:
        yield
    finally:
        _status.reset(token)
        status.done.set()
        thread.join()


def note(detail: str) -> None:
    """Says how far the task has come."""
    if status := _status.get():
        status.detail = detail


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For work that makes very many objects and little garbage: each collection walks them all."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
