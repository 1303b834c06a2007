"""What the pictures share."""

import functools
import io
from collections.abc import Sequence
from typing import Any

from autopar.errors import ArgumentError

# Light colours that stay apart without colour vision, under black labels.
PALETTE = "#77aadd", "#ee8866", "#eedd88", "#44bb99", "#dddddd", "#ffaabb", "#99ddff", "#bbcc33"
MOST_LABELS = 64
_WIDTH = 9.0


def require(function: str, given: Any, kind: Any, wanted: str) -> None:
    if not isinstance(given, kind):
        raise ArgumentError(f"{function} takes {wanted}, but got a {type(given).__name__}.")


def time_unit(seconds: float) -> tuple[float, str]:
    """The unit for a step of this length, and how many of it make a second."""
    return (1, "s") if seconds >= 1 else (1e3, "ms")


def add_legend(figure: Any, handles: Sequence[Any], labels: Sequence[str]) -> None:
    figure.legend(handles, labels, loc="outside upper right", ncols=5, frameon=False, fontsize=9)


def new_figure(height: float) -> Any:
    return _figure_class()(figsize=(_WIDTH, height), layout="constrained")


@functools.cache
def _figure_class() -> type:
    """Without pyplot, a figure needs no display and no closing, but must show itself."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:
            self.savefig(out := io.BytesIO(), format="png", dpi=90)
            return out.getvalue()

    return NotebookFigure
