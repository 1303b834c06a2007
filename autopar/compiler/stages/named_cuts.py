"""Cuts a forward pass where the user says, by struct names."""

import posixpath
import re
from collections.abc import Sequence

import numpy as np

from autopar.compiler.stages.cut_points import ForwardPass, Unit
from autopar.errors import StrategyError
from autopar.ir import primitives
from autopar.ir.struct_names import ROOT, layer_named, list_names


def cuts_between_layers(line: ForwardPass, pattern: str, segments: int) -> list[int]:
    """Shares the layers that `pattern` names out evenly. Earlier segments take what is left."""
    regex = re.compile(pattern, re.IGNORECASE)
    starts: dict[tuple[str, Unit | None], int] = {}
    for i, unit in enumerate(line.units):
        for name in unit_names(unit):
            if layer := layer_named(regex, name):
                starts.setdefault((layer, None if unit.trip is None else unit), i)
                break
    if len(starts) < segments:
        raise StrategyError(
            f"vpp_seg_method={pattern!r} names {len(starts)} layers, but each of the {segments} "
            f"segments needs one. {_existing(line)}"
        )
    groups = np.array_split(list(starts.values()), segments)
    return [_narrowest_before(line, int(group[0])) for group in groups[1:]]


def cuts_before(line: ForwardPass, cuts: Sequence[str], segments: int) -> list[int]:
    """A cut before the first op under each name. A name may leave out the start of the path."""
    if len(cuts) != segments - 1:
        raise StrategyError(
            f"cuts has {len(cuts)} names, but {segments} segments need {segments - 1}. There are "
            "pp times vpp_degree segments."
        )
    starts = []
    for cut in cuts:
        numbered = re.sub(r"\.(\d+)\b", r"_\1", cut)
        spellings = {cut, cut.replace(".", "/"), numbered.replace(".", "/")}
        paths = [f"/{spelling.strip('/')}/" for spelling in spellings]
        names = ((i, name) for i, unit in enumerate(line.units) for name in unit_names(unit))
        found = (i for i, name in names for path in paths if path in name)
        if (start := next(found, None)) is None:
            raise StrategyError(f"cuts has {cut!r}, which names no op. {_existing(line)}")
        starts.append(_narrowest_before(line, start))
    for cut, earlier, start in zip(cuts, [0, *starts], starts, strict=False):
        if start <= earlier:
            raise StrategyError(
                f"cuts={list(cuts)} leaves the segment before {cut!r} empty. Give the names in "
                f"the model's order. {_existing(line)}"
            )
    return starts


def unit_names(unit: Unit) -> list[str]:
    """A layer of a scan has the scan's name with its number, as well as those in the body."""
    op, trip = unit
    inner = list(dict.fromkeys(o.struct_name for o in op.inner_ops()))
    if trip is None:
        return [op.struct_name, *inner]
    below = (name.removeprefix(op.struct_name) for name in inner if name != op.struct_name)
    own = posixpath.commonpath([name.lstrip("/") for name in below] or [""]).split("/")[0]
    path = op.struct_name + own
    if path == ROOT:
        path = "/scan"
    index = op.params["length"] - 1 - trip if op.params["reverse"] else trip
    return [f"{path.rstrip('/')}_{index}/", *inner]


def _narrowest_before(line: ForwardPass, start: int) -> int:
    """A layer that is named after its weights begins before it first reads one, as a norm does."""
    earliest = start
    while earliest > 0:
        op = line.units[earliest - 1].op
        if primitives.has_matmul(op) or any(value in line.weights for value in op.inputs):
            break
        earliest -= 1
    return start - int(np.argmin(line.widths[earliest : start + 1][::-1]))


def _existing(line: ForwardPass) -> str:
    return list_names(unit_names(unit)[0] for unit in line.units)
