"""Estimates a candidate's step time and peak memory from its segments' costs.

The formulas are vectorized over the micro-batch count, so that thousands of candidates can be
ranked without building their schedules. A rank is one pipeline stage.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from autopar.compiler.remat.budget import room_to_keep, spare_for_weights
from autopar.compiler.spmd.collective_matmul import CHUNKS
from autopar.cost.memory import MEMORY_PARTS
from autopar.cost.time import (
    Link,
    exchange_seconds,
    exposed,
    host_seconds,
    hosts_that_meet,
    link_among,
    memory_seconds,
    roofline,
    time_parts,
)
from autopar.layout.mesh import BATCH_AXES, FSDP_AXIS, PIPELINE_AXIS, SEQUENCE_AXIS, TENSOR_AXIS
from autopar.options.hardware import slice_size
from autopar.options.strategy import Strategy, offloaded, overlaps_matmuls
from autopar.planner.op_costs import OpCosts
from autopar.planner.segment_costs import SegmentCosts
from autopar.schedules.meetings import timeline_across
from autopar.schedules.modes import AUTO, make_schedule
from autopar.schedules.schedule import (
    BACKWARD,
    FORWARD,
    INPUT_GRAD,
    WEIGHT_GRAD,
    Schedule,
    forward_only,
    peak_live,
)

_SPLIT_BACKWARD_MODES = ("ZBH1", "ZBVPP", AUTO)


class Setting(NamedTuple):
    """The part of a candidate that remains without its layouts, remat and micro-batch count.

    `sizes` has the mesh's axes in order, `mode` is the schedule, and `degree` is the number of
    segments on each rank.
    """

    sizes: Mapping[str, int]
    fsdp_stage: int
    mode: str | Schedule
    degree: int


@dataclasses.dataclass
class Estimator:
    """Time and memory of one setting, for each of the micro-batch `counts`.

    Its arrays have a row for each count, and a column for each segment or rank. `exchanges` says
    that the state goes from its stages to the whole mesh after each step, and back. `strategy` has
    the sections that the search leaves alone.
    """

    op_costs: OpCosts
    setting: Setting
    costs: SegmentCosts
    counts: np.ndarray
    exchanges: bool
    strategy: Strategy

    def __post_init__(self) -> None:
        sizes, self._hardware = self.setting.sizes, self.op_costs.hardware
        self._devices, self._ranks = math.prod(sizes.values()), sizes.get(PIPELINE_AXIS, 1)
        self._dp, self._fsdp = (sizes.get(axis, 1) for axis in BATCH_AXES)
        # `cp` shares a micro-batch's work as a replica would. Under FSDP it shards the state too.
        self._cp = sizes.get(SEQUENCE_AXIS, 1)
        if self.setting.fsdp_stage:
            self._fsdp *= self._cp
        else:
            self._dp *= self._cp
        self._fsdp_stage = self.setting.fsdp_stage if self._fsdp > 1 else 0
        self._count, self._offloaded = self.counts[:, None], offloaded(self.strategy)
        self._share = 1 / (self._dp * self._fsdp * self._count)

    def time(self, is_simulated: bool = False) -> dict[str, Any]:
        """The seconds of a step by part, as in `Estimate.time`.

        With `is_simulated`, the schedule simulator replaces the formula for the pipeline's length.
        It handles only a single count.
        """
        compute, traffic = self._job_seconds()
        once, once_traffic = self._once_per_step(compute[1])
        each, counts = self._by_rank((compute + traffic).sum(0)), self.counts
        is_split = self.setting.mode in _SPLIT_BACKWARD_MODES
        if is_simulated and self._ranks > 1:
            length = self._simulated_length((compute + traffic)[:, 0])
        else:
            slowest, others = each.max(-1), (each.sum(-1) - each.max(-1)) / self.setting.degree
            length = counts * slowest + others / (3 if is_split else 1)
            chain = each.sum(-1) + (counts - 1) * slowest / self.setting.degree - others
            length = np.maximum(length, chain)
        # A second forward pass is a pipeline of its own. Without it, the first one still drains.
        extra = self.op_costs.analysis.repeated * (counts > 1)
        forward = self._by_rank((compute + traffic)[0])
        repeated = extra * ~self._keeps_all if extra.any() else extra
        length = (
            length
            + repeated * counts * forward.max(-1)
            + extra * (forward.sum(-1) - forward.max(-1))
        )
        busy, waiting = [
            (counts * (jobs.sum((0, -1)) + repeated * jobs[0].sum(-1)) + outside.sum(-1))
            / self._ranks
            for jobs, outside in ((compute, once), (traffic, once_traffic))
        ]
        length = length + self._by_rank(once + once_traffic).max(-1)
        segments = self._ranks * self.setting.degree
        kinds = 5 if is_split else 4  # Jobs per segment, counting transfers.
        kinds += 2 * bool(extra.any())
        jobs = counts * (kinds * (segments - 1) + 1) + 2 * self._ranks * (counts * segments > 1)
        return time_parts(self._hardware, self._devices, self._ranks, busy, waiting, length, jobs)

    def memory(self) -> dict[str, np.ndarray]:
        """The peak bytes of the fullest rank by part, without weights that are kept gathered."""
        return self._peak

    @functools.cached_property
    def _peak(self) -> dict[str, np.ndarray]:
        live = in_flight(self.setting.mode, self._ranks, self.setting.degree, self._count)
        if self.op_costs.analysis.repeated:
            live = np.where(self._keeps_all[:, None], self._count, live)
        return self._memory(live)

    @functools.cached_property
    def _keeps_all(self) -> np.ndarray:
        """For each count, whether the activations of all a coupled pass's micro-batches fit."""
        return np.sum([*self._memory(self._count).values()], axis=0) <= room_to_keep(self.strategy)

    @functools.cached_property
    def _gathered_once(self) -> Any:
        """For each count, the share of the weights that FSDP stage 3 has room to keep gathered."""
        if self._fsdp_stage < 3:
            return 0.0
        spare = spare_for_weights(self.strategy, np.sum([*self._peak.values()], axis=0))
        needed = max(self._by_rank(self.costs.sizes["read"]).max(), 1)
        return np.clip(spare / needed, 0, 1)[:, None] * (self._count > 1)

    def _memory(self, live: np.ndarray) -> dict[str, np.ndarray]:
        """The same, if each rank holds the activations of `live` micro-batches."""
        sizes = {name: self._by_rank(nbytes) for name, nbytes in self.costs.sizes.items()}
        state, gradients, weights = map(self._fsdp_divisor, (1, 2, 3))
        activation, weight = self.costs.largest.reshape(2, -1, self._ranks).max(1)
        layers = np.maximum(sizes["kept"] / max(self.op_costs.spans.width, 1), 1)
        layer = sizes["recomputed"] / layers / 2  # About half of a layer's values are live at once.
        batch = self.op_costs.batch_bytes / self._dp / self._fsdp
        # A weight is held with its gradient, and FSDP stage 3 gathers some weights ahead.
        whole_weights = 6 if self._fsdp_stage == 3 else 2
        held_state = sizes["state"] / state * ("optimizer" not in self._offloaded)
        if "activations" in self._offloaded:  # About a layer's are on their way.
            live = 1 / layers
        parts = np.broadcast_arrays(
            sizes["weights"] / weights + held_state + batch,
            sizes["gradients"] / gradients + sizes["prepared"] / weights,
            sizes["kept"] * self._share * live,
            (2 * activation + layer) * self._share + weight * whole_weights,
        )
        fullest = np.sum(parts, axis=0).argmax(-1)
        named = zip(MEMORY_PARTS, parts, strict=True)
        return {name: part[np.arange(len(fullest)), fullest] for name, part in named}

    def _fsdp_divisor(self, stage: int) -> float:
        """The factor by which FSDP shrinks the arrays that it shards from FSDP stage `stage` on.

        Stage 1 shards the optimizer state, 2 also the gradients, and 3 also the weights.
        """
        return self.op_costs.fsdp_divisor(self._fsdp) if self._fsdp_stage >= stage else 1

    def _by_rank(self, amounts: np.ndarray) -> np.ndarray:
        """Sums amounts by segment into amounts by rank. Segment i runs on rank i % ranks."""
        return amounts.reshape(*amounts.shape[:-1], -1, self._ranks).sum(-2)

    def _link(self, axis: str, is_all_to_all: bool = False) -> Link:
        """The link along a mesh axis. Later axes vary faster, so they fill a slice first."""
        sizes = self.setting.sizes
        size, later = sizes.get(axis, 1), list(sizes.values())[[*sizes, axis].index(axis) + 1 :]
        nearby = max(slice_size(self._hardware) // math.prod(later), 1)
        if axis == PIPELINE_AXIS:
            return link_among(self._hardware, 2, 2 if nearby >= size else 1)
        return link_among(self._hardware, size, nearby, is_all_to_all)

    def _gather_seconds(self, axis: str, nbytes: np.ndarray) -> np.ndarray:
        """The seconds to all-gather, or to reduce-scatter, `nbytes` of weights along a batch axis.

        Along `fsdp` each leaf pays the latency. Along `dp`, XLA merges the leaves' collectives.
        """
        size = self.setting.sizes.get(axis, 1)
        count = self.costs.sizes["leaves"] * (axis == FSDP_AXIS)
        with_cp = self._cp if (axis == FSDP_AXIS) == bool(self.setting.fsdp_stage) else 1
        seconds = self._link(axis).seconds(nbytes / with_cp * (1 - 1 / size), count * (size > 1))
        return seconds + self._link(SEQUENCE_AXIS).seconds(
            nbytes * (1 - 1 / with_cp), count * (with_cp > 1)
        )

    def _job_seconds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each job's seconds of compute, and of communication that compute does not hide.

        Both have the shape (2, counts, segments), with the forward jobs before the backward ones.
        """
        costs, sizes = self.costs, self.costs.sizes
        compute = costs.compute[0][:, None] * self._share + costs.compute[1][:, None]
        traffic = costs.traffic[0][:, None] * self._share + costs.traffic[1][:, None]
        passes = 2 if self.op_costs.analysis.has_backward else 1
        reading = memory_seconds(self._hardware, sizes["read"])
        compute[:passes] = roofline(self._hardware, compute[:passes], reading)
        # Along `tp`, backward has the weights' gradients to run beside, and forward only chunks.
        if TENSOR_AXIS in self.setting.sizes:
            hidden = self._hardware.tensor_overlap * np.array([self._chunked_share, 1.0])
            traffic = exposed(hidden[:, None, None], traffic, compute / 2)
        if "activations" in self._offloaded:
            copies = host_seconds(self._hardware, sizes["kept"] * self._share)
            traffic[:passes] += exposed(bool(self._hardware.overlap), copies, compute[:passes])
        sums = sizes["gradients"] / self._fsdp_divisor(2)
        compute[1] += memory_seconds(self._hardware, 3 * sums) * (self._count > 1)
        if self._fsdp_stage >= 2:
            gather = self._gather_seconds(FSDP_AXIS, sizes["read"]) * (self._fsdp_stage == 3)
            gather = gather * (1 - self._gathered_once) + np.zeros_like(compute[0])
            scatter = self._gather_seconds(FSDP_AXIS, sizes["gradients"])
            both = np.array([gather, (gather + scatter) * (passes - 1)])
            traffic += exposed(self._hardware.overlap, both, compute)
        if self._cp > 1:  # Attention trades positions for heads.
            traded = sizes["attention"] * self._share * (1 - 1 / self._cp)
            traffic[:passes] += self._link(SEQUENCE_AXIS, True).seconds(
                traded, 4 * sizes["attentions"]
            )
        if self._ranks > 1:
            sent = self.op_costs.spans.width * self._share
            traffic[:passes] += self._link(PIPELINE_AXIS).seconds(sent)
        return compute, traffic

    @property
    def _chunked_share(self) -> float:
        """The share of the model axes' forward traffic that has a matmul to run beside."""
        return (CHUNKS - 1) / CHUNKS if overlaps_matmuls(self.strategy) else 0.0

    def _once_per_step(self, backward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The seconds of compute and of unhidden communication outside the micro-batch loops.

        These are mainly the optimizer update and the gradient reductions. The reductions overlap
        with the `backward` compute only if the whole step is one job.
        """
        sizes, (compute, traffic) = self.costs.sizes, self.costs.once
        shards = self._fsdp_divisor(1)
        reductions = 2 * self._gather_seconds(BATCH_AXES[0], sizes["gradients"] / shards)
        if self._fsdp_stage <= 1:
            reductions += self._gather_seconds(FSDP_AXIS, sizes["gradients"])
        if self._fsdp_stage <= 2:
            reductions += self._gather_seconds(FSDP_AXIS, sizes["weights"])
        is_one_job = (self._count == 1) & (self._ranks == 1)
        reductions = reductions * self.op_costs.analysis.has_backward
        unhidden = exposed(self._hardware.overlap, reductions, backward * is_one_job)
        unhidden = unhidden + self._gather_seconds(FSDP_AXIS, sizes["read"]) * self._gathered_once
        if "optimizer" in self._offloaded:
            unhidden = unhidden + 2 * host_seconds(self._hardware, sizes["state"] / shards)
        if self.exchanges and self._ranks > 1 and self.op_costs.analysis.has_backward:
            state = sizes["weights"] / self._fsdp_divisor(3) + sizes["state"] / shards
            leaves = sizes["leaves"].sum() * (
                1 + sizes["state"].sum() / max(sizes["weights"].sum(), 1)
            )
            link, parts = self._link(PIPELINE_AXIS), leaves * self._devices / self.setting.degree
            unhidden = unhidden + 2 * exchange_seconds(self._hardware, link, state, parts)
        return compute / shards, traffic + unhidden

    def _simulated_length(self, seconds: np.ndarray) -> float:
        """The schedule's simulated length, given each segment's forward and backward seconds."""
        schedule, count = self.setting.mode, int(self.counts[0])
        if not isinstance(schedule, Schedule):
            schedule = make_schedule(schedule, self._ranks, count, self.setting.degree)
        if not self.op_costs.analysis.has_backward:
            schedule = forward_only(schedule)
        (forward, backward), deferred = seconds, self.costs.weight_grads * self._share[0]
        by_kind = {FORWARD: forward, BACKWARD: backward, INPUT_GRAD: backward - deferred}
        table = {
            kind: times.tolist() for kind, times in (by_kind | {WEIGHT_GRAD: deferred}).items()
        }
        hosts = hosts_that_meet(
            self._hardware, range(0, self._devices, self._devices // self._ranks)
        )
        return timeline_across(schedule, lambda job: table[job.kind][job.segment], hosts).length


def in_flight(mode: str | Schedule, ranks: int, degree: int, count: Any) -> np.ndarray:
    """The most micro-batches whose activations each rank holds at once, averaged over its segments.

    This is `peak_live` in closed form, so that many counts can be filtered without building their
    schedules.
    """
    later = np.arange(ranks)[::-1]
    if isinstance(mode, Schedule):
        return np.array(peak_live(mode)) / degree
    if mode in _SPLIT_BACKWARD_MODES:  # Cotangents also stay until the weight gradients are done.
        return np.minimum(count, ranks) + 0.5 * np.minimum(count, ranks - later)
    lead = later * (1 if mode == "1F1B" else 2) + (degree - 1) * ranks
    return np.minimum(count, math.inf if mode == "FThenB" else (lead + 1) / degree)
