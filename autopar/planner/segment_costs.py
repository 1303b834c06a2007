"""Shares a step's costs out among segments, under given layouts and recomputation."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.compiler.spmd.partial_sums import AxisLayout
from autopar.cost.time import link_among
from autopar.ir.program import Value
from autopar.layout.placements import Entry, Split
from autopar.options.strategy import Recompute
from autopar.planner.analysis import sent_share, sharded_values
from autopar.planner.op_costs import OpCosts, can_shard


class AxisEffects:
    """What an axis's layout does to the ops of a step, whatever the axis's size.

    Attributes:
        splits_work: For each op, whether it runs on pieces.
        splits_result: Whether its result is in pieces.
        reshards: For each change of layout, the ops that need it, by position, and the bytes.
    """

    def __init__(self, op_costs: OpCosts, layout: AxisLayout) -> None:
        self.sharded = sharded_values(layout)
        self.splits_result = op_costs.produces(self.sharded)
        self.splits_work = self.splits_result.copy()
        self.reshards: dict[tuple[Entry, Entry, bool], list[tuple[int, int]]] = {}
        self.gathered, seen = set[Value](), set()
        for position, op in enumerate(op_costs.ops):
            for i, value in enumerate(op.inputs):
                produced, consumed = layout.produced.get(value), layout.consumed.get((op, i))
                self.splits_work[position] |= isinstance(consumed, Split)
                if produced and produced != consumed and (value, consumed) not in seen:
                    seen.add((value, consumed))
                    if consumed is None:
                        self.gathered.add(value)
                    key = produced, consumed, value in op_costs.analysis.by_example
                    self.reshards.setdefault(key, []).append((position, value.nbytes))


@dataclasses.dataclass(frozen=True)
class SegmentCosts:
    """A device's costs if its replica had the whole batch. The last dimension is the segments.

    Attributes:
        compute: Seconds, by what shrinks with a micro-batch and what does not; then by pass.
        traffic: The same for the collectives of the model's axes.
        weight_grads: The seconds of backward that a schedule can put off.
        once: The seconds outside the loops, of compute and of the model's axes' collectives.
        sizes: The bytes that are `kept` for backward or `recomputed` there; those of the `weights`,
            the other `state`, the `gradients`, the weights as the loop `read`s them, and of those
            the ones `prepared` before it; and the number of `leaves`.
        largest: The bytes of the largest activation, and of the largest weight.
    """

    compute: np.ndarray
    traffic: np.ndarray
    weight_grads: np.ndarray
    once: np.ndarray
    sizes: Mapping[str, np.ndarray]
    largest: np.ndarray


class ModelAxis(NamedTuple):
    size: int
    effects: AxisEffects


class CostProfile:
    """The costs under one set of model axes and one setting of recomputation, for any cuts."""

    def __init__(self, op_costs: OpCosts, axes: Sequence[ModelAxis], recompute: Recompute) -> None:
        self._op_costs, self._axes = op_costs, axes
        kept, recomputed = op_costs.residuals(recompute)
        is_recomputed = np.array([op in recomputed for op in op_costs.ops], bool)
        passes = [op_costs.in_loop & ~op_costs.is_backward, op_costs.in_loop & op_costs.is_backward]
        self._passes = np.array([passes[0], passes[1] | is_recomputed])
        shards = self._divisor([a.effects.splits_result for a in axes])
        stored = op_costs.stored / shards
        matmuls = op_costs.matmuls / self._divisor([a.effects.splits_work for a in axes])
        moved, makes = op_costs.memory / shards, op_costs.makes_examples
        shrinking = matmuls * (makes | op_costs.reads_examples) + moved * makes
        whole = matmuls + moved + op_costs.launch
        sent, fixed, once = self._traffic()
        self._sums = {
            "compute": self._by_pass(shrinking, whole - shrinking),
            "traffic": self._by_pass(sent, fixed),
            "weight_grads": self._before(matmuls * (passes[1] & ~makes)),
            "once": np.array([self._before(whole * ~op_costs.in_loop), self._before(once)]),
        }
        groups: dict[str, Mapping[Value, float]] = {**op_costs.groups, "kept": kept}
        self._sizes = {kind: self._bytes_before(values, kind) for kind, values in groups.items()}
        self._sizes["recomputed"] = self._before(stored * (is_recomputed & ~op_costs.is_tiled))
        read = op_costs.groups["read"]
        where = op_costs.spans.of(read)
        self._sizes["leaves"] = op_costs.spans.before(where, np.ones(len(read)))
        activations = stored * (makes & op_costs.in_loop & ~op_costs.is_tiled)
        layers = where[1] - where[0]
        self._largest = [(op_costs.where, activations), (where, self._local_bytes(read) / layers)]
        self.costs = functools.cache(self._costs)

    def _costs(self, segments: int) -> SegmentCosts:
        cuts = self._op_costs.spans.cuts(segments)
        sums, sizes = (
            {name: np.diff(before[..., cuts]) for name, before in found.items()}
            for found in (self._sums, self._sizes)
        )
        largest = np.zeros((2, segments))
        for row, ((start, end), nbytes) in zip(largest, self._largest, strict=True):
            for unit in (start, (start + end) // 2, end - 1):
                np.maximum.at(row, np.searchsorted(cuts[1:-1], unit, side="right"), nbytes)
        return SegmentCosts(**sums, sizes=sizes, largest=largest)

    def _divisor(self, are_split: Sequence[Sequence[bool] | np.ndarray]) -> np.ndarray:
        sizes = (np.where(split, a.size, 1) for a, split in zip(self._axes, are_split, strict=True))
        return np.prod(list(sizes), axis=0)

    def _before(self, amounts: np.ndarray) -> np.ndarray:
        return self._op_costs.spans.before(self._op_costs.where, amounts * self._op_costs.times)

    def _by_pass(self, *kinds: np.ndarray) -> np.ndarray:
        return np.array([[self._before(x * mask) for mask in self._passes] for x in kinds])

    def _local_bytes(self, values: Mapping[Value, float], kind: str = "") -> np.ndarray:
        """An activation that is gathered is kept so."""
        are_split = []
        for size, effects in self._axes:
            sharded = effects.sharded.intersection(values)
            if kind == "kept":
                sharded -= effects.gathered
            elif kind in ("weights", "state"):
                sharded = {value for value in sharded if can_shard(value, size)}
            are_split.append([value in sharded for value in values])
        nbytes = np.array([value.nbytes * count for value, count in values.items()])
        return nbytes / self._divisor(are_split)

    def _bytes_before(self, values: Mapping[Value, float], kind: str) -> np.ndarray:
        spans = self._op_costs.spans
        return spans.before(spans.of(values), self._local_bytes(values, kind))

    def _traffic(self) -> np.ndarray:
        """Each op's seconds: that shrink with a micro-batch, that do not, and once per step."""
        hardware, found = self._op_costs.hardware, np.zeros((3, len(self._op_costs.ops)))
        for size, effects in self._axes:
            link = link_among(hardware, size, min(size, hardware.devices_per_host))
            for (produced, consumed, shrinks), reshards in effects.reshards.items():
                positions, nbytes = np.array(reshards).T
                seconds = link.seconds(nbytes * sent_share(produced, consumed, size), 0)
                in_loop = shrinks & self._op_costs.in_loop[positions]
                np.add.at(found[0], positions, seconds * in_loop)
                np.add.at(found[1], positions, link.latency * in_loop)
                np.add.at(found[2], positions, (seconds + link.latency) * ~in_loop)
        return found
