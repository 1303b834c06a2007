"""Numbers as short text."""

import itertools
from collections.abc import Iterable


def seconds_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1000 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def ranges_text(numbers: Iterable[int], most: int = 4) -> str:
    """As in `0-3,8`. Past `most` ranges, those before the last are left out."""
    groups = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in run] for _, run in groups)
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ",".join(texts if len(texts) <= most else [*texts[: most - 2], "...", texts[-1]])
