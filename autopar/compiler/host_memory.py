"""Marks the values that lie in the host's memory, and fetches them where they are read.

This is the last pass, so all the others see only values on devices.

Left alone, XLA starts every fetch at once and ends every offload last, which saves no memory. So
barriers tie each copy to the `_LAG` matmuls or copies next to it.
"""

import collections
import dataclasses
from collections.abc import Collection, Sequence

from autopar.compiler.update_order import weight_by_weight
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.edit import rewrite
from autopar.ir.kinds import Kinds
from autopar.ir.origin import Origin
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site
from autopar.ir.stages import Stages
from autopar.layout.dist_attr import OpDistAttr

# A copy may overlap this many matmuls, or outside the loops, this many other copies.
_LAG = 2
# The offloads that one weight's update may make: the weight and Adam's two moments.
_COPIES_OF_A_WEIGHT = 3


def keep_on_host(program: Program, stages: Stages, boundary: Boundary) -> Program:
    """Keeps on the host the arguments and results that `boundary` marks, and offloaded values."""
    arguments = zip(stages.arguments, boundary.leaves, strict=True)
    inputs = {i for port, leaf in arguments if leaf.is_on_host for i in port.inputs}
    results = (port for j, port in enumerate(stages.results) if j in boundary.on_host)
    outputs = {i for port in results for i in port.outputs}
    if not (inputs or outputs or has_offloads(program)):
        return program
    if state := {program.inputs[i] for i in inputs}:
        program = weight_by_weight(program, state - Kinds(program, ()).parameters)
    placer = _Placer(program, inputs, {program.outputs[i] for i in outputs})
    return placer.finish([i in outputs for i in range(len(program.outputs))])


def has_offloads(program: Program) -> bool:
    return any(op.name == primitives.OFFLOAD for op in program.walk())


def without_offloads(program: Program) -> Program:
    """The single program keeps all its values on the devices."""
    if not has_offloads(program):
        return program
    return rewrite(program, lambda op, _: op.inputs if op.name == primitives.OFFLOAD else None)


def _on_host(value: Value) -> Value:
    return dataclasses.replace(value.like(), is_on_host=True)


class _Placer:
    """Rebuilds one program or region, with a `fetch` before each read of a value on the host.

    `inputs` are the positions of the inputs that are on the host. The values `leaving` are
    offloaded as soon as they are made.

    Attributes:
        _marks: For each job, the results of its matmuls and offloads so far.
        _pending: For each job, the offloads that nothing waits for yet, with their `_marks` index.
    """

    def __init__(
        self, program: Program, inputs: Collection[int], leaving: Collection[Value] = ()
    ) -> None:
        self._program, self._ops = program, list[Op]()
        self._hosted = {v: _on_host(v) for i, v in enumerate(program.inputs) if i in inputs}
        self._fetched: dict[tuple[Value, Site], Value] = {}
        self._copies: dict[Value, Value] = {}
        self._attrs = dict(program.attrs) | {x: program.attrs[v] for v, x in self._hosted.items()}
        self._marks: dict[Site, list[Value]] = collections.defaultdict(list)
        self._pending: dict[Site, list[tuple[int, Value]]] = collections.defaultdict(list)
        for op in program.ops:
            self._add(op)
            for value in (v for v in op.outputs if v in leaving and v not in self._hosted):
                if op.name not in primitives.TRANSFERS | primitives.MERGES:
                    self._copies[value] = self._offload(value, op.site)

    def finish(self, on_host: Sequence[bool | None], site: Site | None = None) -> Program:
        """The new program. For each output, `on_host` is True, False, or None to leave it be."""
        program, outputs = self._program, []
        for value, is_wanted in zip(program.outputs, on_host, strict=True):
            at = site or program.producers[value].site
            if is_wanted is False:
                outputs.append(self._on_device(value, at, Origin()))
            elif is_wanted and value not in self._hosted:
                outputs.append(self._copies.get(value) or self._offload(value, at))
            else:
                outputs.append(self._hosted.get(value, value))
        inputs = tuple(self._hosted.get(value, value) for value in program.inputs)
        return program.replace(inputs=inputs, ops=tuple(self._ops), outputs=tuple(outputs))

    def _add(self, op: Op) -> None:
        """Adds `op` with its operands fetched, except for those that may stay on the host."""
        stay = {i for i in self._may_stay(op) if op.inputs[i] in self._hosted}
        sites = op.operand_sites(op.site)
        inputs = tuple(
            self._hosted[value] if i in stay else self._on_device(value, sites[i], op.origin)
            for i, value in enumerate(op.inputs)
        )
        if inputs and primitives.has_matmul(op) and inputs[0] in self._attrs:
            inputs = (self._after_offloads(inputs[0], op), *inputs[1:])
        regions = op.regions
        is_hosted = [op.name == primitives.OFFLOAD or bool(stay)] * len(op.outputs)
        if regions:
            regions = tuple(self._region(op, region, stay) for region in regions)
            is_hosted = [value.is_on_host for value in regions[0].outputs]
        self._hosted |= {v: _on_host(v) for v, x in zip(op.outputs, is_hosted, strict=True) if x}
        outputs = tuple(self._hosted.get(value, value) for value in op.outputs)
        self._append(op.replace(inputs=inputs, outputs=outputs, regions=regions))

    def _append(self, op: Op) -> Value:
        self._ops.append(op)
        self._attrs.update(zip(op.outputs, op.dist.results, strict=True))
        marks = self._marks[op.site]
        if op.name == primitives.OFFLOAD:
            self._pending[op.site].append((len(marks), op.outputs[0]))
        if primitives.has_matmul(op) or (op.name == primitives.OFFLOAD and not op.site.in_loop):
            marks.append(op.outputs[0])
        return op.outputs[0]

    def _after_offloads(self, value: Value, matmul: Op) -> Value:
        """A matmul's operand, once the offloads that began `_LAG` matmuls before it have ended."""
        pending, latest = self._pending[matmul.site], len(self._marks[matmul.site]) - _LAG
        due = [copy for place, copy in pending if place <= latest]
        del pending[: len(due)]
        return self._after(value, due, matmul.site)

    def _after(self, value: Value, signals: Sequence[Value], site: Site) -> Value:
        """`value`, for ops that must not start before the `signals` exist."""
        if not signals:
            return value
        inputs, result = (value, *signals), dataclasses.replace(value)
        dist = OpDistAttr(
            self._attrs[value].mesh, (*map(self._attrs.__getitem__, inputs),), (self._attrs[value],)
        )
        return self._append(Op(primitives.AFTER, inputs, (result,), site=site, dist_attr=dist))

    def _may_stay(self, op: Op) -> Sequence[int]:
        """The operands that need no fetch: a scan's stacks, and what a restack only renames.

        A scan's body then fetches one layer at a time.
        """
        if op.name == "scan":
            return range(op.carries.stop, len(op.inputs))
        return [0] if op.name == primitives.RESTACK and len(op.inputs) == 1 else []

    @staticmethod
    def _region(op: Op, region: Program, stay: Collection[int]) -> Program:
        """A region returns its results on the device, except for what a scan stacks."""
        fixed = len(op.carries) if op.name == "scan" else len(region.outputs)
        on_host = [False if j < fixed else None for j in range(len(region.outputs))]
        return _Placer(region, stay).finish(on_host, Site(stage=op.site.stage))

    def _on_device(self, value: Value, site: Site, origin: Origin) -> Value:
        """`value` for a reader at `site`. Each job fetches its own copy, once."""
        if value not in self._hosted:
            return value
        if (value, site) not in self._fetched:
            # A weight's copies do not wait for each other, so a fetch waits for several of them.
            marks = self._marks[site][:-_LAG][-_COPIES_OF_A_WEIGHT:]
            signals = [mark for mark in marks if mark.is_on_host or mark is marks[-1]]
            source = self._after(self._hosted[value], signals, site)
            self._fetched[value, site] = self._move(
                primitives.FETCH, source, value.like(), site, origin
            )
        return self._fetched[value, site]

    def _offload(self, value: Value, site: Site) -> Value:
        return self._move(primitives.OFFLOAD, value, _on_host(value), site, Origin())

    def _move(self, name: str, source: Value, result: Value, site: Site, origin: Origin) -> Value:
        attr = self._attrs[source]
        dist = OpDistAttr(attr.mesh, (attr,), (attr,))
        return self._append(
            Op(name, (source,), (result,), origin=origin, site=site, dist_attr=dist)
        )
