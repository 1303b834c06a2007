"""A plan as HTML for notebooks: every row, with no script, in the page's own colours."""

from collections.abc import Iterable, Sequence
from html import escape

from autopar.report.text import Content, Row

_MOST_OPEN_ROWS, _MOST_JOBS = 16, 64
_WARNING = "border-left:4px solid #e69f00;padding:2px 8px;margin:6px 0"
_CELL = "text-align:left;padding:2px 10px;font-family:monospace"


def as_html(content: Content) -> str:
    parts = [
        f"<p><b>{escape(content.title)}</b></p>",
        *(f'<p style="{_WARNING}"><b>Warning:</b> {escape(x)}</p>' for x in content.warnings),
        f"<p>{'<br>'.join(map(escape, content.summary))}</p>",
        *(
            _table(x.title, x.header, x.rows, len(x.rows) <= _MOST_OPEN_ROWS)
            for x in content.tables
        ),
    ]
    if ranks := [
        (str(rank), " ".join(jobs[:_MOST_JOBS]) + " ..." * (len(jobs) > _MOST_JOBS))
        for rank, jobs in enumerate(content.schedule)
    ]:
        parts.append(_table("Schedule", ("rank", "jobs"), ranks, False))
    return "\n".join(["<div>", *parts, "</div>"])


def _table(title: str, header: Row, rows: Sequence[Row], is_open: bool) -> str:
    lines = [_row("th", header), *(_row("td", row) for row in rows)]
    opening = f"<details{' open' * is_open}><summary>{title} ({len(rows)})</summary><table>"
    return "\n".join([opening, *lines, "</table></details>"])


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="{_CELL}">{escape(x)}</{tag}>' for x in cells) + "</tr>"
