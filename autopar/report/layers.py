"""Which of the model's layers each stage runs, by their struct names."""

import collections
import posixpath
import re
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.stages.cut_points import Unit
from autopar.compiler.stages.named_cuts import unit_names
from autopar.ir import primitives
from autopar.ir.origin import Origin, Role
from autopar.ir.program import Op
from autopar.report.units import ranges_text

_MOST_NAMES = 4


def stage_layers(execution: Execution) -> list[str]:
    """For each stage, text such as `embed, layers_0-19`."""
    ops = [
        op
        for op in execution.program.ops
        if (primitives.has_matmul(op) or _is_lookup(op)) and op.role is not Role.BACKWARD
        if not op.origin.is_recomputed
    ]
    ops = [op for op in ops if op.role is Role.FORWARD] or ops
    found = [(stage, name) for stage, name in _struct_names(ops) if name.strip("/")]
    layers = list(zip([stage for stage, _ in found], _layers([x for _, x in found]), strict=True))
    numbered = {kind for _, (kind, number) in layers if number is not None}
    by_stage: list[dict[str, list[int]]] = [{} for _ in execution.meshes]
    for stage, (kind, number) in layers:
        # The first of a scope's repeats has no number.
        by_stage[stage].setdefault(kind, []).extend([number or 0] * (kind in numbered))
    return list(map(_folded, by_stage))


def _is_lookup(op: Op) -> bool:
    """Whether it could be an embedding. A gather of integers, such as for a mask, is no layer."""
    return op.name == "gather" and jnp.issubdtype(op.outputs[0].dtype, jnp.inexact)


def _struct_names(ops: Sequence[Op]) -> Iterator[tuple[int, str]]:
    """The parts of a scan that was cut share an origin, and their trips count on."""
    scans = collections.defaultdict[Origin, dict[int, int]](dict)
    for op in (op for op in ops if op.name == "scan"):
        scans[op.origin][op.site.segment] = op.params["length"]
    for op in ops:
        if op.name != "scan" or len(lengths := scans[op.origin]) == 1:
            yield op.site.stage, max(unit_names(Unit(op, None))[:2], key=len)
            continue
        whole = op.replace(params={**op.params, "length": sum(lengths.values())})
        first = sum(length for segment, length in lengths.items() if segment < op.site.segment)
        for trip in range(first, first + op.params["length"]):
            yield op.site.stage, unit_names(Unit(whole, trip))[0]


def _layers(struct_names: Sequence[str]) -> list[tuple[str, int | None]]:
    """Each name up to its first number that varies, with that number; or else its first part."""
    names = [
        "/" + re.sub(r"(?<=.)[/.](\d+)(?=/)", r"_\1", name).lstrip("/") for name in struct_names
    ]
    root = posixpath.commonpath([posixpath.dirname(name.rstrip("/")) for name in names] or ["/"])
    names = [name.removeprefix(root).lstrip("/") for name in names]
    places = [list(re.finditer(r"_(\d+)(?=/)", name)) for name in names]
    numbers = collections.defaultdict(set)
    for name, found in zip(names, places, strict=True):
        for match in found:
            numbers[name[: match.start()]].add(match[1])
    # The first of a scope's repeats has no number.
    varying = {
        x for x, own in numbers.items() if len(own) > 1 or any(n.startswith(f"{x}/") for n in names)
    }
    layers: list[tuple[str, int | None]] = []
    for name, found in zip(names, places, strict=True):
        first = next((x for x in found if name[: x.start()] in varying), None)
        plain = next((x for x in sorted(varying) if name.startswith(f"{x}/")), None)
        if first and not (plain and len(plain) < first.start()):
            layers.append((name[: first.start()], int(first[1])))
        else:
            layers.append((plain or name.split("/")[0], None))
    return layers


def _folded(layers: dict[str, list[int]]) -> str:
    texts = [f"{kind}_{ranges_text(own)}" if own else kind for kind, own in layers.items()]
    return ", ".join(texts if len(texts) <= _MOST_NAMES else [*texts[:2], "...", texts[-1]])
