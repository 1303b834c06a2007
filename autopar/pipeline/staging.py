"""Puts each op on the stages that need it, with transfers where a value changes stage."""

import collections
import dataclasses
from collections.abc import Mapping

from autopar.ir import names
from autopar.ir.edit import clone, dependents
from autopar.ir.origin import Origin
from autopar.ir.program import Constant, Op, Program, Site, Value
from autopar.pipeline.boundary import Boundary
from autopar.pipeline.cuts import cut_loops
from autopar.pipeline.homes import Home, find_homes
from autopar.spmd.layouts import Port


@dataclasses.dataclass(frozen=True)
class Staged:
    """A program with an input and an output for each stage that holds one of the user's arrays."""

    program: Program
    ports: tuple[Port, ...]
    """One for each of the step's inputs, then one for each output that replaces none."""
    results: tuple[dict[int, int], ...]
    """For each of the step's outputs, the stage of each program output that holds it."""


def assign_stages(program: Program, boundary: Boundary, stages: int) -> Staged:
    """Cuts the loops, and places everything else by who needs it."""
    weights = boundary.weights(program)
    sites = cut_loops(program, weights, stages)
    program, homes = find_homes(program, weights, sites)
    last_phase = max((op.site.phase + op.site.in_loop for op in program.ops), default=0)
    demands = _Demands(program, sites, homes)
    output_stages = _demand_outputs(demands, boundary, stages, last_phase)

    copies = _Copies(demands)
    for op in program.ops:
        copies.add(op)
    results = [
        {copies.output(value, Site(last_phase, stage)): stage for stage in sorted(held)}
        for value, held in zip(program.outputs, output_stages, strict=True)
    ]
    replacing = {old: results[i] for i, old in enumerate(boundary.replaces)}
    ports = [
        Port(copies.positions[value], replacing.get(i, {}), leaf.pin, leaf.holds_examples)
        for i, (value, leaf) in enumerate(zip(program.inputs, boundary.leaves, strict=True))
    ]
    ports += [Port({}, results[i]) for i, old in enumerate(boundary.replaces) if old is None]
    staged = Program(tuple(copies.inputs), tuple(copies.ops), tuple(copies.outputs))
    return Staged(staged, tuple(ports), tuple(results))


def _demand_outputs(
    demands: "_Demands", boundary: Boundary, stages: int, phase: int
) -> list[set[int]]:
    """The stages of each output. One that replaces an input lives wherever that input does."""
    program = demands.program
    held, replaced = [], []
    for value, old in zip(program.outputs, boundary.replaces, strict=True):
        if old is None:
            held.append({max(demands.homes.get(value, {stages - 1}))})
            demands.need(value, Site(phase, min(held[-1])))
        else:
            held.append(demands.holders[program.inputs[old]])
            replaced.append((value, held[-1]))

    def settle() -> None:
        while True:  # Computing an output on a stage can bring further inputs there.
            before = sum(len(holders) for _, holders in replaced)
            for value, holders in replaced:
                for stage in list(holders):
                    demands.need(value, Site(phase, stage))
            if sum(len(holders) for _, holders in replaced) == before:
                return

    settle()
    for value, holders in replaced:
        if not holders:
            holders.add(max(demands.homes.get(value, {stages - 1})))
            demands.need(value, Site(phase, min(holders)))
    settle()
    for holders in demands.holders.values():
        holders.update(() if holders else {stages - 1})
    return held


class _Demands:
    """Works back from where values are needed to where, and how late, each op can run."""

    def __init__(self, program: Program, sites: Mapping[Op, Site], homes: Mapping[Value, Home]):
        self.program, self.sites, self.homes = program, sites, homes
        self.holders = {value: set(homes.get(value, ())) for value in program.inputs}
        self.runs: dict[Op, dict[tuple[int, int], Site]] = collections.defaultdict(dict)
        self.sends: dict[Value, dict[int, int]] = collections.defaultdict(dict)
        self._variable = dependents(program, program.inputs)

    def need(self, value: Value, site: Site) -> None:
        pending = [(value, site)]
        while pending:
            value, site = pending.pop()
            op = self.program.producers.get(value)
            if op is None:
                self.holders.get(value, set()).add(site.stage)
                continue
            at = self._site_for(op, site)
            if at.stage != site.stage:
                self.sends[value][site.stage] = at.stage
            key = _scope(op, at)
            if key not in self.runs[op] or at < self.runs[op][key]:
                self.runs[op][key] = at
                pending += [(operand, at) for operand in op.inputs]

    def _site_for(self, op: Op, user: Site) -> Site:
        if op in self.sites:
            return self.sites[op]
        if op.site.in_loop:
            return user if user.phase == op.site.phase else Site(op.site.phase, user.stage)
        if user.in_loop and self._is_free_to_repeat(op):
            return user
        home = self.homes.get(op.outputs[0], {user.stage})
        return Site(user.phase - user.in_loop, user.stage if user.stage in home else min(home))

    def _is_free_to_repeat(self, op: Op) -> bool:
        """Whether redoing `op` for each micro-batch is cheaper than keeping its result."""
        is_tiny = all(value.size <= 1 for value in (*op.inputs, *op.outputs))
        is_constant = op.outputs[0] not in self._variable
        return op.name in names.VIEWS or (op.name in names.CHEAP and (is_tiny or is_constant))


def _scope(op: Op, site: Site) -> tuple[int, int]:
    """Who shares a copy of `op`: a stage, or just one loop if the op was moved into it."""
    return site.stage, site.phase if site.in_loop and not op.site.in_loop else 0


class _Copies:
    """Builds the staged program."""

    def __init__(self, demands: _Demands) -> None:
        self.demands = demands
        self.inputs: list[Value] = []
        self.ops: list[Op] = []
        self.outputs: list[Value] = []
        self.positions: dict[Value, dict[int, int]] = collections.defaultdict(dict)
        self.copies: dict[tuple[Value, int, int], Value] = {}
        for value, holders in demands.holders.items():
            for stage in sorted(holders):
                self.positions[value][len(self.inputs)] = stage
                self.inputs.append(value.like())
                self.copies[value, stage, 0] = self.inputs[-1]

    def add(self, op: Op) -> None:
        runs = self.demands.runs.get(op, {})
        for scope, site in runs.items():
            self.ops.append(clone(op, [self._find(value, site) for value in op.inputs], site=site))
            for value, copy in zip(op.outputs, self.ops[-1].outputs, strict=True):
                self.copies[value, *scope] = copy
        for value in op.outputs:
            for to, stage in self.demands.sends.get(value, {}).items():
                site = runs[stage, 0]
                site = Site(site.phase + 1, stage) if op.name in names.MERGES else site
                sent = self._pass_on(names.TRANSFER, value, site, op.origin, to=to)
                self.copies[value, to, 0] = sent

    def output(self, value: Value, site: Site) -> int:
        """Adds an output and gives its position. It gets an op, and so a buffer, of its own."""
        op = self.demands.program.producers.get(value)
        origin = dataclasses.replace(op.origin, checkpoint=None) if op else Origin()
        self.outputs.append(self._pass_on(names.IDENTITY, value, site, origin))
        return len(self.outputs) - 1

    def _pass_on(self, name: str, value: Value, site: Site, origin: Origin, **params: int) -> Value:
        inputs, outputs = (self._find(value, site),), (value.like(),)
        self.ops.append(Op(name, inputs, outputs, params, origin=origin, site=site))
        return outputs[0]

    def _find(self, value: Value, site: Site) -> Value:
        if isinstance(value, Constant):
            return value
        in_this_loop = site.in_loop and self.copies.get((value, site.stage, site.phase))
        return in_this_loop or self.copies[value, site.stage, 0]
