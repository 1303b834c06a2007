"""Gives every op its layouts, and inserts a reshard where producer and consumer disagree."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autopar.compiler.spmd.layouts import Layouts
from autopar.compiler.spmd.weight_gathers import narrower_source
from autopar.ir import primitives
from autopar.ir.edit import clone, prune
from autopar.ir.origin import Origin
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.site import Phase, Site
from autopar.ir.stages import Stages
from autopar.layout.attrs import attr_of, entry_of, on_mesh, storable, with_entries
from autopar.layout.dist_attr import OpDistAttr, TensorDistAttr
from autopar.layout.mesh import merge_meshes, role_axes, stage_axis
from autopar.layout.placements import Split
from autopar.resharding.routing import SAME_STATUS
from autopar.resharding.search import Move, find_moves

# A weight's all-gather may start this many matmuls before its use, to overlap with them.
_PREFETCH = 3


class LayoutOptions(NamedTuple):
    """Settings for `distribute`.

    Attributes:
        fsdp_stage: The ZeRO stage, or 0 to leave the state as propagation shards it.
        micro_batches: The number of micro-batches in a step.
        regathers: Whether FSDP drops each gathered weight, and gathers it again for backward.
        in_branch: Whether each stage's ops will run in a branch that only its devices take.
        state_roles: The roles of the axes that shard the state.
    """

    fsdp_stage: int
    micro_batches: int
    regathers: bool
    in_branch: bool
    state_roles: tuple[str, ...]


def distribute(program: Program, stages: Stages, options: LayoutOptions) -> Program:
    """Chooses layouts on the stages' meshes, and returns the program with explicit reshards.

    Inputs and outputs get layouts that a `jax.Array` can have: not partial, strided or padded.
    Every output of `program` must be produced by an op.
    """
    meshes = stages.meshes
    layouts = Layouts(
        program, stages, options.fsdp_stage, options.micro_batches, options.state_roles
    )
    stage_of = {i: stage for port in stages.ports for i, stage in port.inputs.items()}
    input_attrs = [
        storable(layouts.produced(value, meshes[stage_of[i]]), value.shape)
        for i, value in enumerate(program.inputs)
    ]
    inserter = _Inserter(layouts, program, input_attrs, options)
    for op in program.ops:
        inserter.add(op, op.site)
    outputs = []
    for i, value in enumerate(program.outputs):
        op = program.producers[value]
        consumed = storable(layouts.consumed((program, i), meshes[op.site.stage]), value.shape)
        outputs.append(inserter.convert(value, consumed, op.origin, op.site))
    return inserter.finish(outputs)


class _Inserter:
    """Copies one program or region op by op, adding layouts and reshards.

    Attributes:
        attrs: The layout of each value so far.
        loop_of: The micro-batch loop of each value that is computed per micro-batch.
        partial_origin: For a partial value, the origin of the op that first made it partial.
            Reports show that source line for the reduction.
        scattered: The results of `_scatter_now`, by value and layout.
        fences: The results of `_fenced`, by value, site and role.
        widened: The results of `_widened_late`, by value, layout, site and role.
        made_by: The new op that gives each value.
        copies: The reshards so far and their sites, by source value, new layout and `job`.
    """

    def __init__(
        self,
        layouts: Layouts,
        program: Program,
        attrs: Sequence[TensorDistAttr],
        options: LayoutOptions,
    ) -> None:
        self.layouts, self.program, self.options = layouts, program, options
        self.ops: list[Op] = []
        self.attrs = dict(zip(program.inputs, attrs, strict=True))
        self.loop_of: dict[Value, Phase] = {}
        self.partial_origin: dict[Value, Origin] = {}
        self.scattered: dict[tuple[Value, TensorDistAttr], Value] = {}
        self.fences: dict[Hashable, Value] = {}
        self.widened: dict[Hashable, Value] = {}
        self.made_by: dict[Value, Op] = {}
        self.copies: dict[tuple[Value, TensorDistAttr, Hashable], list[tuple[Site, Value]]] = {}

    def finish(self, outputs: Sequence[Value]) -> Program:
        input_attrs = tuple(self.attrs[value] for value in self.program.inputs)
        program = Program(self.program.inputs, tuple(self.ops), tuple(outputs), input_attrs)
        return prune(program) if self.widened else program

    def add(self, op: Op, site: Site) -> None:
        """Appends `op` at `site`, after the reshards that its operands need."""
        if op.name == primitives.TRANSFER:
            self._transfer(op)
            return
        if op.name == primitives.RESTACK:
            self._restack(op)
            return
        layouts, mesh = self.layouts, self.layouts.meshes[site.stage]
        operands = tuple([layouts.consumed((op, i), mesh) for i in range(len(op.inputs))])
        inputs = tuple(
            [self.convert(v, a, op.origin, site) for v, a in zip(op.inputs, operands, strict=True)]
        )
        dist = OpDistAttr(mesh, operands, tuple([layouts.produced(v, mesh) for v in op.outputs]))
        regions = tuple(self._region(region, op.origin, site) for region in op.regions)
        self._append(op.replace(inputs=inputs, regions=regions, site=site, dist_attr=dist))
        if op.name in primitives.MERGES:  # A merge's result exists only after its loop.
            return
        state_axes = role_axes(mesh, *self.options.state_roles)
        for value, attr in zip(op.outputs, dist.results, strict=True):
            if any(axis in attr.partial for axis in state_axes):
                self._scatter_now(value, state_axes, op.origin, site)

    def _scatter_now(self, value: Value, axes: Sequence[str], origin: Origin, site: Site) -> None:
        """Reduce-scatters a partial sum, usually a gradient, over the state's `axes` at once.

        Reshards are normally placed at the consumer. Here that is the optimizer, so the unsharded
        gradient would stay in memory until then.
        """
        mesh = self.layouts.meshes[site.stage]
        for node in self.layouts.graph.neighbours[value]:
            for use in (u for u, v in zip(node.uses, node.operands, strict=True) if v is value):
                consumed = self.layouts.consumed(use, mesh)
                if any(isinstance(entry_of(consumed, axis), Split) for axis in axes):
                    self.scattered[value, consumed] = self.convert(value, consumed, origin, site)

    def _transfer(self, op: Op) -> None:
        """Turns a transfer between stages into a reshard between their meshes.

        Normally the shards are sent as they are. If the meshes have different axes, or the value is
        sent to a sharding constraint, a route to its first consumer's layout is searched for. Only
        the moves up to the one that crosses meshes are added here. Each consumer adds the rest.
        """
        layouts, to = self.layouts, op.params["to"]
        (value,), (result,) = op.inputs, op.outputs
        here, there = layouts.meshes[op.site.stage], layouts.meshes[to]
        user = next(node for node in layouts.graph.neighbours[result] if result in node.operands)
        is_constrained = user.op is not None and user.op.name == primitives.ANNOTATE
        sent = layouts.consumed((op, 0), here)
        move = Move(SAME_STATUS, sent, on_mesh(sent, there))
        axes_differ = (here.dim_names, here.shape) != (there.dim_names, there.shape)
        if here != there and (is_constrained or axes_differ):
            goal = layouts.consumed(user.uses[user.operands.index(result)], there)
            moves = find_moves(self.attrs[value], goal, value.shape, self.options.in_branch)
            move = next(move for move in moves if move.dst.mesh == there)
        ready = self.convert(value, move.src, op.origin, op.site)
        self._move(move, ready, result, op.origin, op.site, to=to)

    def _restack(self, op: Op) -> None:
        """Appends a `RESTACK`, which converts between a stack of layers and the stages' shares.

        On the whole mesh the stack is sharded over the pipeline axis, so the op itself moves no
        data.
        """
        layouts = self.layouts
        whole, sites = layouts.whole, op.operand_sites(op.site)
        assert whole is not None
        by_stage = {stage_axis(whole): Split(op.params["dim"])}

        def split(attr: TensorDistAttr) -> TensorDistAttr:
            return with_entries(attr, by_stage) if attr.mesh == whole else attr

        operands = tuple(
            split(layouts.consumed((op, i), layouts.meshes[site.stage]))
            for i, site in enumerate(sites)
        )
        inputs = tuple(
            self.convert(value, attr, op.origin, site)
            for value, attr, site in zip(op.inputs, operands, sites, strict=True)
        )
        result = split(layouts.produced(op.outputs[0], layouts.meshes[op.site.stage]))
        self._append(op.replace(inputs=inputs, dist_attr=OpDistAttr(whole, operands, (result,))))

    def _region(self, region: Program, origin: Origin, site: Site) -> Program:
        """Lays out the body of a scan, while or cond. `origin` and `site` are those of that op."""
        layouts, mesh = self.layouts, self.layouts.meshes[site.stage]
        site = Site(stage=site.stage)
        attrs = [layouts.produced(value, mesh) for value in region.inputs]
        inner = _Inserter(layouts, region, attrs, self.options._replace(regathers=False))
        for op in region.ops:
            inner.add(op, site)
        outputs = []
        for i, value in enumerate(region.outputs):
            made_by = region.producers[value].origin if value in region.producers else origin
            outputs.append(inner.convert(value, layouts.consumed((region, i), mesh), made_by, site))
        return inner.finish(outputs)

    def convert(self, value: Value, consumed: TensorDistAttr, origin: Origin, site: Site) -> Value:
        """Returns `value` in the layout `consumed` for an op at `site`, resharded if needed."""
        is_constant = isinstance(value, Constant)
        produced = attr_of(consumed.mesh, value.ndim) if is_constant else self.attrs[value]
        if produced is consumed or produced == consumed:
            return value
        if (value, consumed) in self.scattered:
            return self.scattered[value, consumed]
        if value in self.layouts.graph.zeros:  # Making new zeros needs no communication.
            dist = OpDistAttr(consumed.mesh, (), (consumed,))
            zeros = Op(primitives.FULL, (), (value.like(),), {"value": 0}, dist_attr=dist)
            return self._append(zeros.replace(origin=origin, site=site))
        moves = find_moves(produced, consumed, value.shape, self.options.in_branch)
        if value in self.partial_origin:
            origin = dataclasses.replace(self.partial_origin[value], checkpoint=origin.checkpoint)
        if axes := self._gathered_axes(value, consumed):
            if narrow := narrower_source(value, axes, self.made_by, self.attrs):
                return self.convert(
                    self._widened_late(narrow, origin, site), consumed, origin, site
                )
            # Each job gathers for itself, so that no gathered weight stays alive between jobs.
            if self.options.regathers:
                value = self._fenced(value, origin, site)
            return self._apply_moves(moves, value, origin, site, job=site)
        if site.in_loop and self.loop_of.get(value) != site.phase:
            # The value is the same for every micro-batch, so hoist the moves out of the loop, up to
            # the last one that communicates.
            sent = [i for i, m in enumerate(moves) if m.sent(value.shape)]
            once = sent[-1] + 1 if sent else 0
            value = self._apply_moves(moves[:once], value, origin, site.before_loop())
            moves = moves[once:]
        return self._apply_moves(moves, value, origin, site)

    def _gathered_axes(self, value: Value, consumed: TensorDistAttr) -> tuple[str, ...]:
        """The axes along which converting `value` to `consumed` is FSDP's gather of a weight."""
        produced = self.attrs.get(value)
        if produced is None or produced is consumed or value in self.layouts.kinds.batch_dependent:
            return ()
        return tuple(
            axis
            for axis in role_axes(produced.mesh, *self.options.state_roles)
            if isinstance(entry_of(produced, axis), Split) and not entry_of(consumed, axis)
        )

    def _widened_late(self, op: Op, origin: Origin, site: Site) -> Value:
        """Repeats `op` at `site`, on operands that are gathered to the layouts that it has."""
        key = op.outputs[0], op.dist.results[0], site, origin.role
        if key not in self.widened:
            pairs = zip(op.inputs, op.dist.operands, strict=True)
            inputs = [self.convert(value, attr, origin, site) for value, attr in pairs]
            self.widened[key] = self._append(clone(op, inputs, origin=origin, site=site))
        return self.widened[key]

    def _fenced(self, value: Value, origin: Origin, site: Site) -> Value:
        """Passes a weight's shard through a `FENCE`, one for each job and role (forward, backward).

        XLA can then neither merge the forward and backward all-gathers, nor start one long before
        it is needed. Either would keep the gathered weight in memory.
        """
        key, attr = (value, site, origin.role), self.attrs[value]
        if key not in self.fences:
            dist = OpDistAttr(attr.mesh, (attr,), (attr,))
            fence = Op(primitives.FENCE, (value,), (value.like(),), {"lag": _PREFETCH})
            self.fences[key] = self._append(fence.replace(origin=origin, site=site, dist_attr=dist))
        return self.fences[key]

    def _apply_moves(
        self, moves: Sequence[Move], value: Value, origin: Origin, site: Site, job: Hashable = None
    ) -> Value:
        """Applies each move to `value` in turn, reusing earlier reshards that `site` can read.

        With `job`, reshards are shared only among calls that pass the same `job`.
        """
        for move in moves:
            copies = self.copies.setdefault((value, move.dst, job), [])
            shared = next((copy for made_at, copy in copies if made_at.reaches(site)), None)
            if shared is None:
                shared = self._move(move, value, value.like(), origin, site)
                copies.append((site, shared))
            value = shared
        return value

    def _move(
        self, move: Move, value: Value, result: Value, origin: Origin, site: Site, **params: int
    ) -> Value:
        """Appends the op for one move: a transfer if `params` has a stage `to`, else a reshard."""
        dist = OpDistAttr(merge_meshes([move.src.mesh, move.dst.mesh]), (move.src,), (move.dst,))
        name = primitives.TRANSFER if params else primitives.RESHARD
        op = Op(name, (value,), (result,), {"func": move.func, **params}, dist_attr=dist)
        return self._append(op.replace(origin=origin, site=site))

    def _append(self, op: Op) -> Value:
        """Appends a laid-out op, updates the tables about its results, and returns the first."""
        self.ops.append(op)
        self.made_by[op.outputs[0]] = op
        self.attrs.update(zip(op.outputs, op.dist.results, strict=True))
        for value, attr in zip(op.outputs, op.dist.results, strict=True):
            if attr.partial:
                earlier = (self.partial_origin[v] for v in op.inputs if v in self.partial_origin)
                self.partial_origin[value] = next(earlier, op.origin)
        if op.site.in_loop and op.name not in primitives.MERGES:
            self.loop_of.update(dict.fromkeys(op.outputs, op.site.phase))
        return op.outputs[0]
