"""Reads `Strategy.recompute`: which forward ops the backward pass may repeat."""

import itertools
import math
import re
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from autopar.compiler.remat.min_cut import Forward, is_cheap
from autopar.errors import StrategyError
from autopar.ir import primitives
from autopar.ir.dataflow import crossing_bytes, dependents, narrow_points
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value
from autopar.ir.struct_names import layer_named, list_names
from autopar.options.strategy import Recompute, level_of

_NEVER_RECOMPUTED = primitives.MERGES | primitives.TRANSFERS | {primitives.OFFLOAD}


class RematPolicy:
    """The setting of the residual cut.

    At the level `"auto"`, `shares` has how much each stage is to do without: see `budget.py`.
    """

    def __init__(self, recompute: Recompute, shares: Sequence[float] = ()) -> None:
        self.level, self._skipped = level_of(recompute), recompute.no_recompute_segments
        self.has_matmuls = self.level in ("attention", "layers") or any(shares)
        self.shares, self._whole_layers = shares, self.level in ("layers", "auto")
        patterns = recompute.checkpoints if recompute.enable else ()
        self._patterns = [re.compile(pattern, re.IGNORECASE) for pattern in patterns]

    @staticmethod
    def leanest(recompute: Recompute) -> "RematPolicy":
        """The policy that may recompute all that its level allows, whatever the budget."""
        return RematPolicy(recompute, [1.0] if level_of(recompute) == "auto" else [])

    def check(self, program: Program) -> None:
        """Raises unless each pattern names something, if there is a backward pass."""
        found = dict.fromkeys(op.struct_name for op in program.walk() if op.role is Role.FORWARD)
        for pattern in self._patterns:
            if found and not any(layer_named(pattern, name) for name in found):
                raise StrategyError(
                    f"checkpoints has {pattern.pattern!r}, which names no op. {list_names(found)}"
                )

    def cheap(self, ops: Sequence[Op]) -> Forward:
        """The results of forward ops, with those ops that are repeated at every level but none."""
        return {
            value: op if is_cheap(op) and not (self.level == "none" and self._layer(op)) else None
            for op in ops
            for value in op.outputs
        }

    def all(
        self, ops: Sequence[Op], needed: Collection[Value], carries: Sequence[Value] | None = None
    ) -> Forward:
        """The same with all that the level allows, for a pass or a scan's body with `carries`."""
        forward = dict(self.cheap(ops))
        if not self.has_matmuls:
            return forward
        results = (value for op in ops if primitives.has_matmul(op) for value in op.outputs)
        activations = dependents(Program((), tuple(ops), ()), [*results, *(carries or ())])
        layers = self._layers(ops, needed, activations, carries is not None)
        is_unrestricted = self.level == "auto" and not self._patterns and not self._skipped
        for op in ops:
            has_weights = primitives.has_matmul(op) and not activations.issuperset(op.inputs)
            by_layer = op in layers and (self._whole_layers or not has_weights)
            is_allowed = by_layer or (is_unrestricted and not has_weights)
            if is_allowed and not op.regions and op.name not in _NEVER_RECOMPUTED:
                forward.update(dict.fromkeys(op.outputs, op))
        if not self._whole_layers:
            return forward
        made_in = {value: layers[op] for op in layers for value in op.outputs}
        for op in ops:
            for value in op.inputs:
                if value in activations and value in made_in and made_in[value] != layers.get(op):
                    forward[value] = None
        return forward

    def _layer(self, op: Op) -> str | None:
        if not self._patterns:
            return "all"
        return next(filter(None, (layer_named(p, op.struct_name) for p in self._patterns)), None)

    def _layers(
        self, ops: Sequence[Op], needed: Collection[Value], activations: set[Value], is_body: bool
    ) -> dict[Op, Hashable]:
        layers: dict[Op, Hashable] = {op: name for op in ops if (name := self._layer(op))}
        if is_body and layers and self._skipped and any(map(primitives.has_matmul, layers)):
            raise StrategyError(
                f"{ops[0].source}: this is in a scan, whose layers no_recompute_segments cannot "
                "tell apart. Leave it out."
            )
        if is_body:
            return layers
        if not self._patterns and (self._whole_layers or self._skipped):
            layers = _find_layers(ops, set(needed), activations)
        order = list(dict.fromkeys(layers.values()))
        if beyond := [n for n in self._skipped if not 0 <= n < len(order)]:
            raise StrategyError(
                f"no_recompute_segments has {beyond[0]}, but the model has {len(order)} such "
                "layers, counted from 0. To say what a layer is, name it in checkpoints."
            )
        skipped = {order[n] for n in self._skipped}
        return {op: layer for op, layer in layers.items() if layer not in skipped}


def _find_layers(
    ops: Sequence[Op], needed: set[Value], activations: set[Value]
) -> dict[Op, Hashable]:
    """Divides a pass at narrow places. The last part is left out, as backward needs it at once.

    With k parts, k widths are kept and a k-th of the rest is live: k is the root of their ratio.
    """
    path = [op for op in ops if op.outputs[0] in activations and op.name not in primitives.MERGES]
    matmuls = [i for i, op in enumerate(path) if primitives.has_matmul(op)]
    if len(matmuls) < 2:
        return {}
    widths = crossing_bytes(path)
    points = narrow_points(widths, matmuls)
    sizes = [sum(v.nbytes for v in op.outputs if v in needed and not op.regions) for op in path]
    saved = np.cumsum([0.0, *sizes])
    count = max(2, round(math.sqrt(saved[-1] / max(np.percentile(widths[points], 25), 1))))
    shares = saved[points] * count / max(saved[-1], 1)
    starts = set()
    for target in range(1, count):
        distance = np.abs(shares - target)
        narrowest = np.lexsort((distance, widths[points], np.maximum(distance, 0.5)))[0]
        starts.add(path[points[narrowest]])
    numbers = itertools.accumulate(int(op in starts) for op in ops)
    return {op: number for op, number in zip(ops, numbers, strict=True) if number < len(starts)}
