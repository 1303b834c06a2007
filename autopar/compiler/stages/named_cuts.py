"""Cuts a forward pass at the layers that the user names, in `cuts` or `vpp_seg_method`.

The names are matched against each op's `struct_name`, its path in the model, such as
`/GPT/Block_3/`. A cut is an index into `ForwardPass.units`.
"""

import posixpath
import re
from collections.abc import Sequence

import numpy as np

from autopar.compiler.stages.cut_points import ForwardPass, Unit
from autopar.errors import StrategyError
from autopar.ir import primitives
from autopar.ir.struct_names import ROOT, layer_named, list_names


def cuts_between_layers(forward: ForwardPass, pattern: str, segments: int) -> list[int]:
    """Cuts that divide the layers matching the regex `pattern` evenly among the segments.

    Earlier segments take the remainder: 7 layers in 3 segments are split 3, 2, 2.
    """
    regex = re.compile(pattern, re.IGNORECASE)
    starts: dict[tuple[str, Unit | None], int] = {}
    for i, unit in enumerate(forward.units):
        for name in unit_names(unit):
            if layer := layer_named(regex, name):
                starts.setdefault((layer, None if unit.trip is None else unit), i)
                break
    if len(starts) < segments:
        raise StrategyError(
            f"vpp_seg_method={pattern!r} names {len(starts)} layers, but each of the {segments} "
            f"segments needs one. {_known_names(forward)}"
        )
    groups = np.array_split(list(starts.values()), segments)
    return [_narrowest_before(forward, int(group[0])) for group in groups[1:]]


def cuts_before(forward: ForwardPass, cuts: Sequence[str], segments: int) -> list[int]:
    """One cut before the first op under each name in `cuts`.

    A name may leave out the start of the path, and may use dots: `layers.3` matches both
    `/GPT/layers/3/` and `/GPT/layers_3/`.
    """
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
        names = ((i, name) for i, unit in enumerate(forward.units) for name in unit_names(unit))
        found = (i for i, name in names for path in paths if path in name)
        if (start := next(found, None)) is None:
            raise StrategyError(f"cuts has {cut!r}, which names no op. {_known_names(forward)}")
        starts.append(_narrowest_before(forward, start))
    for cut, earlier, start in zip(cuts, [0, *starts], starts, strict=False):
        if start <= earlier:
            raise StrategyError(
                f"cuts={list(cuts)} leaves the segment before {cut!r} empty. Give the names in "
                f"the model's order. {_known_names(forward)}"
            )
    return starts


def unit_names(unit: Unit) -> list[str]:
    """The struct names that a unit answers to: its own first, then those of the ops inside it.

    A scan's body is traced once, so its layers have no names of their own. Each gets one with its
    index: layer 2 of a scan in `/GPT/` over `Block` is `/GPT/Block_2/`.
    """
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


def _narrowest_before(forward: ForwardPass, start: int) -> int:
    """Moves a cut back from `start` to where the fewest bytes cross, past no matmul or weight.

    A layer that is named after its weights really begins before it first reads one: a norm computes
    its mean and variance before it applies its scale.
    """
    earliest = start
    while earliest > 0:
        op = forward.units[earliest - 1].op
        if primitives.has_matmul(op) or any(value in forward.weights for value in op.inputs):
            break
        earliest -= 1
    return start - int(np.argmin(forward.widths[earliest : start + 1][::-1]))


def _known_names(forward: ForwardPass) -> str:
    """The sentence of an error message that lists the names the model has."""
    return list_names(unit_names(unit)[0] for unit in forward.units)
