"""Shows the losses of a run as they come, and compares those of two runs."""

import sys
import time
from collections.abc import Iterable, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table

# The runs add in different orders, and training compounds that rounding: to about 1e-6 after
# 200 steps.
TOLERANCE = 1e-4


def milestones(steps: int, count: int) -> list[int]:
    """The first step and up to `count` evenly spaced ones, ending with the last. From 1."""
    return sorted({1, *(max(1, steps * part // count) for part in range(1, count + 1))})


def track(console: Console, name: str, losses: Iterable[float], steps: int) -> list[float]:
    """Collects `losses`, with a progress bar on a terminal and plain lines in a log."""
    bar = Progress(
        TextColumn(name),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        disable=not console.is_interactive,
    )
    logged = milestones(steps, 5) if bar.disable else []
    collected = []
    start = time.perf_counter()
    with bar:
        task = bar.add_task("compiling", total=steps)
        for step, loss in enumerate(losses, 1):
            bar.update(task, advance=1, description=f"loss {loss:.3f}")
            if step in logged:
                seconds = time.perf_counter() - start
                console.print(f"{name}: step {step}/{steps}, loss {loss:.3f}, {seconds:.0f} s")
            collected.append(loss)
    return collected


def compare(console: Console, parallel: Sequence[float], single: Sequence[float]) -> None:
    """Prints the losses side by side, and exits with an error if they part ways."""
    differences = np.abs(np.subtract(parallel, single)) / np.abs(single)
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("step", "loss, 8 devices", "loss, one device", "relative difference"):
        table.add_column(heading, justify="right")
    for step in milestones(len(single), 10):
        i = step - 1
        table.add_row(str(step), f"{parallel[i]:.6f}", f"{single[i]:.6f}", f"{differences[i]:.1e}")
    console.print(table)
    # Written so that a NaN fails too.
    apart = np.flatnonzero(~(differences <= TOLERANCE))
    if apart.size:
        i = apart[0]
        sys.exit(
            f"The runs part ways at step {i + 1}: the loss is {parallel[i]:.6f} on 8 devices "
            f"and {single[i]:.6f} on one, more than {TOLERANCE:.0e} apart."
        )
    console.print(f"The losses agree at every step, to {differences.max():.1e} or better.")
