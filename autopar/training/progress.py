"""Shows how a run goes: a bar in a terminal or notebook, and plain lines in a log."""

import collections
import contextlib
import time
from collections.abc import Mapping
from typing import Any

import jax

from autopar.waiting import waiting

_REDRAW_SECONDS = 0.2
_RATES = {
    "examples_per_second": "{:,.1f} examples/s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.0%}",
}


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
        self._sums = collections.defaultdict[str, float](float)
        self._drawn, self._unlogged = 0.0, ""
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

    def advance(self, record: Mapping[str, Any]) -> None:
        """Shows a step's loss, and the mean speed of the steps that were timed."""
        now, step, sums = time.perf_counter(), record["step"], self._sums
        if "mfu" in record and "seconds" in record:
            sums["seconds"] += record["seconds"]
            for name in _RATES.keys() & record.keys():
                sums[name] += record[name] * record["seconds"]
        rates = (form.format(sums[k] / sums["seconds"]) for k, form in _RATES.items() if k in sums)
        text = ", ".join([f"loss {record['loss']:.4g}", *rates])
        if self._has_bar:
            self._bar.update(self._task, completed=step, description=text)
            if now - self._drawn > _REDRAW_SECONDS:
                self._draw()
            return
        self._unlogged = f"step {step}{f'/{self._last}' if self._last else ''}: {text}"
        if step % self._log_every == 0 or step == self._first + 1:
            self.say(self._unlogged)
            self._unlogged = ""

    def evaluated(self, step: int, values: Mapping[str, Any]) -> None:
        if self._unlogged:
            self.say(self._unlogged)
            self._unlogged = ""
        means = (f"{name} {x:.4g}" for name, x in values.items() if isinstance(x, float))
        self.say(f"step {step}: {', '.join(means)}")

    def _draw(self) -> None:
        self._drawn = time.perf_counter()
        if self._output:
            self._output.update(self._bar.make_tasks_table(self._bar.tasks))
        else:
            self._bar.refresh()
