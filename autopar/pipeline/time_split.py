"""Splits a step in time: a loop over micro-batches, and what runs once before and after it.

Micro-batching is one more mesh axis, propagated by the same rules. Only its reshards differ: the
micro-batches' values can be merged once the loop is over, but not while it runs.
"""

from collections.abc import Sequence

from autopar.errors import CouplingError
from autopar.ir import names
from autopar.ir.edit import Builder, dependents, prune
from autopar.ir.origin import Origin, Role
from autopar.ir.program import Op, Program, Site, Value
from autopar.layout.placements import Entry, Partial, Split
from autopar.pipeline.micro_batch import Loop, TimeAxis
from autopar.rules.rule import rule_for
from autopar.spmd.graph import Graph
from autopar.spmd.partial import settle
from autopar.spmd.propagate import Axis, propagate


def split_in_time(program: Program, batch: Sequence[Value], count: int, replicas: int) -> Program:
    """Gives each op its phase. Micro-batch j is the j-th slice of every replica's rows."""
    graph = Graph(program)
    seeds = {graph.link([], [value]): Split(0, replicas) for value in batch}
    choices = propagate(graph, Axis(None, count), batch=seeds, pinned={}, taken={})
    # Accumulators are merged once stages are known, or a tied gradient would cross every cut.
    splitter = _Splitter(TimeAxis(settle(graph, choices, regions_only=True), count, graph.zeros))
    for op in program.ops:
        splitter.add(op)
    outputs = tuple(splitter.whole(value) for value in program.outputs)
    return prune(program.replace(ops=tuple(splitter.builder.ops), outputs=outputs))


def mark_single_pass(program: Program, data: Sequence[Value]) -> Program:
    """Puts the model's ops in a loop that runs once. Nothing is split, so nothing is refused."""
    flowing = dependents(program, data)
    candidates = [op for op in program.ops if not flowing.isdisjoint(op.inputs)]
    differentiated = any(op.role is Role.BACKWARD for op in candidates)
    body, needed = set(), set[Value]()
    for op in reversed(candidates):
        if not differentiated or op.role is not Role.OTHER or not needed.isdisjoint(op.outputs):
            body.add(op)
            needed.update(op.inputs)
    after = dependents(program, [value for op in body for value in op.outputs])
    phases = [1 if op in body else 2 if op.outputs[0] in after else 0 for op in program.ops]
    ops = (op.replace(site=Site(phase)) for op, phase in zip(program.ops, phases, strict=True))
    return program.replace(ops=tuple(ops))


class _Splitter:
    """Adds each op to a loop, or whole, or both ways; pruning later keeps what is used.

    From the first matmul on, values exist only inside their loop. Work before that, such as the
    token count that divides the loss, is cheap enough to be done on the whole batch as well.
    """

    def __init__(self, time: TimeAxis) -> None:
        self.time, self.builder = time, Builder()
        self.loops: dict[int, Loop] = {}
        self.pieces: dict[tuple[Value, int, Entry], Value] = {}
        self.confined: dict[Value, int] = {}  # The loop outside which a value must be merged.
        self.merged: dict[Value, Value] = {}
        self.producers: dict[Value, Op] = {}
        self.waits: dict[Value, tuple[int, Op]] = {}  # How many loops it awaits, and for which op.
        self.coupled: dict[Value, str] = {}  # Computed from merged activations, and why.

    def add(self, op: Op) -> None:
        self.producers.update(dict.fromkeys(op.outputs, op))
        wanted, made = self.time.wanted(op), self.time.made(op.outputs)
        loops = {self.confined[v] for v in op.inputs if v in self.confined}
        earliest = max((self.waits[v][0] for v in op.inputs if v in self.waits), default=0)
        loop = min(loops, default=earliest)
        can_loop = (
            max({earliest, *loops}) == loop
            and not any(value in self.coupled for value in op.inputs)
            and all(self._offers(v, entry) for v, entry in zip(op.inputs, wanted, strict=True))
            and not self.time.obstacle(op)
        )
        if can_loop and (loops or (any(wanted + made) and names.is_heavy(op))):
            self._add_to_loop(op, loop)
            self.confined.update(dict.fromkeys(op.outputs, loop))
            return
        self._add_whole(op)
        if can_loop and any(isinstance(entry, Split) for entry in made):
            self._add_to_loop(op, loop)

    def whole(self, value: Value) -> Value:
        if value not in self.confined:
            return value
        if value not in self.merged:
            loop, entry = self.confined[value], self.time.layout.made.get(value)
            piece, origin = self.pieces[value, loop, entry], self.producers[value].origin
            self.merged[value] = self.loops[loop].merge(piece, entry, value, origin)
        return self.merged[value]

    def _offers(self, value: Value, wanted: Entry) -> bool:
        return value not in self.confined or self.time.layout.made.get(value) in (None, wanted)

    def _add_to_loop(self, op: Op, loop: int) -> None:
        if loop not in self.loops:
            site = Site(2 * loop + 1)
            counter = Op(names.MICRO_BATCH, (), (names.counter(),), site=site)
            self.loops[loop] = Loop(self.time, self.builder, self.builder.add(counter)[0], site)
        operands = zip(op.inputs, self.time.wanted(op), strict=True)
        results = self.loops[loop].add(
            op, [self._piece(v, loop, e, op.origin) for v, e in operands]
        )
        for value, entry, piece in zip(
            op.outputs, self.time.made(op.outputs), results, strict=True
        ):
            self.pieces[value, loop, entry] = piece

    def _piece(self, value: Value, loop: int, entry: Entry, origin: Origin) -> Value:
        if (value, loop, entry) not in self.pieces:
            whole = self.pieces.get((value, loop, None), value)
            is_zero = value in self.time.zeros
            self.pieces[value, loop, entry] = self.loops[loop].divide(whole, entry, origin, is_zero)
        return self.pieces[value, loop, entry]

    def _add_whole(self, op: Op) -> None:
        waits = [self.waits[v] for v in op.inputs if v in self.waits]
        waits += [
            (self.confined[v] + 1, self.producers[v])
            for v in op.inputs
            if v in self.confined and not self._is_activation(v)
        ]
        reason = next((self.coupled[v] for v in op.inputs if v in self.coupled), None)
        if activations := [v for v in op.inputs if self._is_activation(v)]:
            loop = max(self.confined[v] for v in activations)
            reason = reason or self._why_whole(op, [by for loops, by in waits if loops > loop])
            waits.append((loop + 1, op))
        if reason and names.is_heavy(op):
            raise CouplingError(
                f"{reason} Splitting the step into {self.time.count} micro-batches would change "
                "its numbers. Use accumulate_steps=1, which is exact on any mesh, or keep the "
                "examples apart until the loss is summed."
            )
        if waits:
            self.waits.update(dict.fromkeys(op.outputs, max(waits, key=lambda wait: wait[0])))
        if reason:  # A scalar holds no examples: a logged statistic may steer the optimizer.
            self.coupled.update((value, reason) for value in op.outputs if value.size > 1)
        phase = 2 * max((loops for loops, _ in waits), default=0)
        self.builder.add(op.replace(inputs=tuple(map(self.whole, op.inputs)), site=Site(phase)))

    def _is_activation(self, value: Value) -> bool:
        return value in self.confined and isinstance(self.time.layout.made.get(value), Split)

    def _why_whole(self, op: Op, awaited: list[Op]) -> str:
        if awaited:
            return (
                f"{awaited[0].source}: {awaited[0].name} combines the whole batch, and its result "
                f"goes back into each example at {op.source} ({op.name})."
            )
        op = self.time.obstacle(op) or op
        if not op.regions and rule_for(op) is None:
            return f"{op.source}: autopar has no rule that says how {op.name} can be split."
        if any(isinstance(entry, Partial) for entry in self.time.made(op.inputs)):
            return f"{op.source}: {op.name} needs a reduction over the whole batch."
        return f"{op.source}: {op.name} mixes different examples."
