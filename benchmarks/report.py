"""What all the benchmarks print."""

import os
from collections.abc import Iterable, Sequence

import jax
from rich import box
from rich.console import Console
from rich.table import Table

console = Console(highlight=False, width=None if os.isatty(1) else 160)


def describe_machine() -> str:
    # A container may be held to fewer cores than the host has.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"JAX {jax.__version__}, {jax.devices()[0].device_kind} devices, {cores} CPU cores"


def show(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. Floats get two decimals."""
    table = Table(box=box.SIMPLE_HEAD)
    for i, heading in enumerate(headings):
        table.add_column(heading, justify="right" if i else "left")
    for row in rows:
        table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    console.print(title, table, markup=False)


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.1f}"
