"""Interprets `Strategy.recompute`: which forward ops the backward pass may recompute."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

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


class _Level(NamedTuple):
    """What a level of `Recompute` allows beyond the cheap ops.

    Attributes:
        allows: Whether an op may be recomputed, given whether it is a matmul with weights.
        by_layer: Whether the activations between layers are kept, as checkpoints. Without them, a
            level that allows matmuls with weights could recompute the model from its input.
    """

    allows: Callable[[bool], bool]
    by_layer: bool


_LEVELS = {
    "attention": _Level(lambda has_weights: not has_weights, by_layer=False),
    "layers": _Level(lambda has_weights: True, by_layer=True),
    "auto": _Level(lambda has_weights: True, by_layer=True),
}
"""The levels that may recompute matmuls."""


class RematPolicy:
    """Says which forward ops may be recomputed. The min-cut then decides which of them are.

    The levels allow no ops ("none"), cheap ops such as norms and activations ("cheap"), also
    matmuls without weights ("attention"), or whole layers ("layers" and "auto"). If `checkpoints`
    names some layers, the level applies to those, and the rest of the model is at "cheap".

    Attributes:
        level: The name of the level.
        has_matmuls: Whether any matmul may be recomputed.
        shares: At the level "auto", how much each stage must give up. See `budget.py`.
    """

    def __init__(self, recompute: Recompute, shares: Sequence[float] = ()) -> None:
        self.level, self._skipped = level_of(recompute), recompute.no_recompute_segments
        self.shares = shares
        self.has_matmuls = any(shares) if self.level == "auto" else self.level in _LEVELS
        patterns = recompute.checkpoints if recompute.enable else ()
        self._patterns = [re.compile(pattern, re.IGNORECASE) for pattern in patterns]

    @staticmethod
    def leanest(recompute: Recompute) -> "RematPolicy":
        """The policy that may recompute all that its level allows, whatever the budget."""
        return RematPolicy(recompute, [1.0] if level_of(recompute) == "auto" else [])

    def check(self, program: Program) -> None:
        """Raises `StrategyError` if a pattern in `checkpoints` matches no forward op.

        A step without a gradient has no ops in the forward role, and is not checked.
        """
        found = dict.fromkeys(op.struct_name for op in program.walk() if op.role is Role.FORWARD)
        for pattern in self._patterns:
            if found and not any(layer_named(pattern, name) for name in found):
                raise StrategyError(
                    f"checkpoints has {pattern.pattern!r}, which names no op. {list_names(found)}"
                )

    def cheap(self, ops: Sequence[Op]) -> Forward:
        """Maps each result of `ops` to its op if that is cheap to recompute, and else to None.

        At the level "none", even cheap ops map to None in the layers that the level applies to.
        """
        return {
            value: op if is_cheap(op) and not (self.level == "none" and self._layer(op)) else None
            for op in ops
            for value in op.outputs
        }

    def recomputable(
        self, ops: Sequence[Op], needed: Collection[Value], carries: Sequence[Value] | None = None
    ) -> Forward:
        """Like `cheap`, but with every op that the level allows to be recomputed.

        Args:
            ops: The forward ops of a loop over micro-batches, or the body of a scan.
            needed: Their results that the backward pass reads. These guide the search for layers.
            carries: For a scan's body, its carry inputs, which count as activations.
        """
        forward = dict(self.cheap(ops))
        if not self.has_matmuls:
            return forward
        results = (value for op in ops if primitives.has_matmul(op) for value in op.outputs)
        activations = dependents(Program((), tuple(ops), ()), [*results, *(carries or ())])
        layers = self._layers(ops, needed, activations, carries is not None)
        level = _LEVELS[self.level]
        is_unrestricted = self.level == "auto" and not self._patterns and not self._skipped
        for op in ops:
            # An operand of a matmul that follows from no earlier matmul or carry counts as a
            # weight.
            has_weights = primitives.has_matmul(op) and not activations.issuperset(op.inputs)
            in_layer = op in layers and level.allows(has_weights)
            is_allowed = in_layer or (is_unrestricted and not has_weights)
            if is_allowed and not op.regions and op.name not in _NEVER_RECOMPUTED:
                forward.update(dict.fromkeys(op.outputs, op))
        if not level.by_layer:
            return forward
        # Activations that leave their layer are checkpoints, so recomputation stays in one layer.
        made_in = {value: layers[op] for op in layers for value in op.outputs}
        for op in ops:
            for value in op.inputs:
                if value in activations and value in made_in and made_in[value] != layers.get(op):
                    forward[value] = None
        return forward

    def _layer(self, op: Op) -> str | None:
        """The name of the layer in `checkpoints` that holds `op`, or None if there is none.

        Without `checkpoints`, every op is in one layer called "all".
        """
        if not self._patterns:
            return "all"
        return next(filter(None, (layer_named(p, op.struct_name) for p in self._patterns)), None)

    def _layers(
        self, ops: Sequence[Op], needed: Collection[Value], activations: set[Value], is_body: bool
    ) -> dict[Op, Hashable]:
        """Maps each op that the level applies to, to a key that identifies its layer.

        Layers are those that `checkpoints` names, or are found from the dataflow where they matter.
        Those in `no_recompute_segments` are left out. The body of a scan (`is_body`) is not
        searched for layers.
        """
        layers: dict[Op, Hashable] = {op: name for op in ops if (name := self._layer(op))}
        if is_body and layers and self._skipped and any(map(primitives.has_matmul, layers)):
            raise StrategyError(
                f"{ops[0].source}: this is in a scan, whose layers no_recompute_segments cannot "
                "tell apart. Leave it out."
            )
        if is_body:
            return layers
        if not self._patterns and (_LEVELS[self.level].by_layer or self._skipped):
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
    """Divides a forward pass into layers where few bytes cross, and numbers each op by its layer.

    With k layers, memory holds k boundary activations, plus the residuals of the one layer that is
    being recomputed. That is least for k = sqrt(all residual bytes / bytes at a boundary). The last
    layer is left out of the result, because the backward pass needs its residuals at once.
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
    # Aim for equal residual bytes per layer. Each boundary is the narrowest point within half a
    # layer of its target, or else the nearest point.
    shares = saved[points] * count / max(saved[-1], 1)
    starts = set()
    for target in range(1, count):
        distance = np.abs(shares - target)
        narrowest = np.lexsort((distance, widths[points], np.maximum(distance, 0.5)))[0]
        starts.add(path[points[narrowest]])
    numbers = itertools.accumulate(int(op in starts) for op in ops)
    return {op: number for op, number in zip(ops, numbers, strict=True) if number < len(starts)}
