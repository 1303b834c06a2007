"""Shows how a run goes: a bar in a terminal or notebook, and plain lines in a log."""

import contextlib
import time
from typing import Any

import jax

from autopar.waiting import waiting

_REDRAW_SECONDS = 0.2


class Progress:
    """Only process 0 shows anything. `last` is the step at which the run ends, if that is known."""

    def __init__(self, first: int, last: int | None, log_every: int | None) -> None:
        from rich import progress
        from rich.console import Console

        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        self._is_shown = log_every is not None and jax.process_index() == 0
        can_redraw = self._console.is_interactive or self._console.is_jupyter
        self._has_bar = self._is_shown and can_redraw
        self._first, self._last, self._log_every = first, last, log_every or 1
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
        )
        self._task = self._bar.add_task("compiling", total=last, completed=first)
        self._since: float | None = None
        self._examples, self._drawn, self._unlogged = 0, 0.0, ""
        self._output: Any = None
        self._silence = contextlib.ExitStack()

    def __enter__(self) -> "Progress":
        if self._has_bar or not self._is_shown:  # The bar itself tells of compiling.
            self._silence.enter_context(waiting(None))
        if self._has_bar and self._console.is_jupyter:  # Rich's own live display needs ipywidgets.
            from IPython.display import display

            self._output = display(self._bar.make_tasks_table(self._bar.tasks), display_id=True)
        elif self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *error: Any) -> None:
        self._silence.close()
        if self._has_bar:
            self._draw()
            if self._bar.live.is_started:
                self._bar.stop()
        elif self._unlogged:
            self.say(self._unlogged)

    def say(self, text: str) -> None:
        if self._is_shown:
            self._console.print(text)

    def advance(self, step: int, loss: float, examples: int) -> None:
        """The throughput leaves out the first step, which compiles."""
        now, text = time.perf_counter(), f"loss {loss:.4g}"
        if self._since is None:
            self._since = now
        else:
            self._examples += examples
            text += f", {self._examples / (now - self._since):,.1f} examples/s"
        if self._has_bar:
            self._bar.update(self._task, completed=step, description=text)
            if now - self._drawn > _REDRAW_SECONDS:
                self._draw()
            return
        self._unlogged = f"step {step}{f'/{self._last}' if self._last else ''}: {text}"
        if step % self._log_every == 0 or step == self._first + 1:
            self.say(self._unlogged)
            self._unlogged = ""

    def _draw(self) -> None:
        self._drawn = time.perf_counter()
        if self._output:
            self._output.update(self._bar.make_tasks_table(self._bar.tasks))
        else:
            self._bar.refresh()
