"""A plan as one screen of text."""

import io
from collections.abc import Sequence
from typing import NamedTuple

_MOST_ROWS, _MOST_RANKS, _MOST_JOBS = 8, 4, 16


Row = Sequence[str]


class Table(NamedTuple):
    """`source` is the attribute of `Plan` that has what the rows fold, if one has."""

    title: str
    source: str
    header: Row
    rows: Sequence[Row]


class Content(NamedTuple):
    title: str
    warnings: Sequence[str]
    summary: Sequence[str]
    tables: Sequence[Table]
    schedule: Sequence[Row]


def as_text(content: Content) -> str:
    ranks = [
        f"rank {rank}: {' '.join(jobs[:_MOST_JOBS])}{' ...' * (len(jobs) > _MOST_JOBS)}"
        for rank, jobs in enumerate(content.schedule)
    ]
    sections = [
        [content.title, *(f"Warning: {text}" for text in content.warnings), *content.summary],
        *map(_table, content.tables),
        ranks if len(ranks) <= _MOST_RANKS else [ranks[0], "...", ranks[-1]],
    ]
    return "\n\n".join("\n".join(map(_printable, lines)) for lines in sections if lines)


def _printable(text: str) -> str:
    """A name from the user's code must not move the cursor."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _table(table: Table) -> list[str]:
    rows, left = table.rows, len(table.rows) - _MOST_ROWS
    if left <= 1:
        return _columns(table.header, rows)
    if not table.source:  # The last stage has the loss, and is seldom like the others.
        return _columns(table.header, [*rows[: _MOST_ROWS - 1], ["..."], rows[-1]])
    return [
        *_columns(table.header, rows[:_MOST_ROWS]),
        f"... and {left} more in plan.{table.source}",
    ]


def _columns(header: Row, rows: Sequence[Row]) -> list[str]:
    import rich.console
    import rich.table

    table, out = rich.table.Table(*header, box=None, pad_edge=False), io.StringIO()
    for row in rows:
        table.add_row(*map(_printable, row))
    rich.console.Console(
        file=out, width=1000, markup=False, emoji=False, force_jupyter=False, color_system=None
    ).print(table)
    return [line.rstrip() for line in out.getvalue().splitlines()]
