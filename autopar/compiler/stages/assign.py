"""The entry point of pipeline partitioning, and the builder of the staged program.

Each op is copied to the stages that need it, with a transfer wherever a value changes stage.
"""

import collections
import dataclasses
from collections.abc import Sequence

from autopar.compiler.stages.conds import split_conds
from autopar.compiler.stages.cuts import Segments, cut_forward, place_loops
from autopar.compiler.stages.manual import find_targets, place_by_hand, refuse_other_cuts
from autopar.compiler.stages.placement import OpPlacement, Scope, find_owners
from autopar.errors import StrategyError
from autopar.ir import primitives
from autopar.ir.boundary import Boundary, is_small
from autopar.ir.edit import clone
from autopar.ir.origin import Origin
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.site import Site
from autopar.ir.stages import Port, Stages
from autopar.layout.constraint import Constraint
from autopar.layout.mesh import ProcessMesh, stage_meshes
from autopar.options.strategy import Pipeline


def assign_stages(
    program: Program,
    boundary: Boundary,
    mesh: ProcessMesh,
    placement: Sequence[int],
    options: Pipeline,
) -> tuple[Program, Stages]:
    """Assigns every op to pipeline stages. Returns the staged program and its `Stages`.

    The loops over micro-batches are cut into segments first, by the user's moves to sub-meshes if
    there are any, and otherwise by `cut_forward`. Every other op then runs on the stages that own
    its operands or need its result.

    Args:
        program: The step, with its loops over micro-batches.
        boundary: What is known about the step's arguments and results.
        mesh: The whole mesh.
        placement: The stage of each segment, as the schedule asks. `Stages.placement` is the final
            one, which differs if the user's own placement of values or weights sets the segments.
        options: The user's pipeline options, which may name the cuts.
    """
    program = program.replace(outputs=program.results, keep_alive=0)
    meshes = stage_meshes(mesh)
    if len(meshes) > 1 or find_targets(program, mesh):
        program = split_conds(program)
    if targets := find_targets(program, mesh):
        refuse_other_cuts(targets, options)
        meshes, by_hand = place_by_hand(program, boundary, mesh, targets)
        cut = Segments(program, tuple(range(len(meshes))), by_hand)
    elif max(placement) + 1 != len(meshes):
        raise StrategyError(
            f"The schedule has {max(placement) + 1} ranks, but the mesh {mesh} has "
            f"pp={len(meshes)}. They must be equal."
        )
    else:
        cut = cut_forward(program, boundary, meshes, placement, options)
    fixed = {op: stage for op, stage in cut.segment_of.items() if not op.site.in_loop}
    program, sites = place_loops(cut, boundary)
    restacks = {op: op.site.stage for op in program.ops if op.name == primitives.RESTACK}
    weights = boundary.kinds(program).weights
    program, owners = find_owners(program, weights, sites, fixed | restacks)
    placed = OpPlacement(program, boundary, sites, owners, cut.placement)

    copies = _StagedBuilder(program, placed)
    outputs = [
        {copies.output(value, Site(placed.end, stage)): stage for stage in sorted(stages)}
        for value, stages in zip(program.outputs, placed.output_stages, strict=True)
    ]
    replacing = dict(zip(boundary.aliases, outputs, strict=True))
    arguments = [
        Port(copies.positions[value], replacing.get(i, {}), leaf.constraint, leaf.holds_examples)
        for i, (value, leaf) in enumerate(zip(program.inputs, boundary.leaves, strict=True))
    ]
    small = [j for j in boundary.everywhere if is_small(program.outputs[j])]
    replicated = {j: Constraint(((),) * program.outputs[j].ndim) for j in small}
    results = [
        Port({}, stages, replicated.get(j)) if old is None else arguments[old]
        for j, (old, stages) in enumerate(zip(boundary.aliases, outputs, strict=True))
    ]
    staged = Program(tuple(copies.inputs), tuple(copies.ops), tuple(copies.outputs))
    whole_mesh = mesh if restacks else None
    return staged, Stages(meshes, whole_mesh, cut.placement, tuple(arguments), tuple(results))


class _StagedBuilder:
    """Builds the staged program: the copies of ops and the transfers in an `OpPlacement`.

    Attributes:
        positions: For each original input, `{position among the new inputs: stage}`. An input that
            several stages hold, such as a tied weight, becomes one input per stage.
        copies: The new value that stands for an original value in a scope.
    """

    def __init__(self, program: Program, placed: OpPlacement) -> None:
        self.program, self.placed = program, placed
        self.inputs: list[Value] = []
        self.ops: list[Op] = []
        self.outputs: list[Value] = []
        self.positions: dict[Value, dict[int, int]] = collections.defaultdict(dict)
        self.copies: dict[tuple[Value, Scope], Value] = {}
        for value, holders in placed.holders.items():
            for stage in sorted(holders):
                self.positions[value][len(self.inputs)] = stage
                self.inputs.append(value.like())
                self.copies[value, Scope(stage)] = self.inputs[-1]
        for op in program.ops:
            self._add(op)

    def output(self, value: Value, site: Site) -> int:
        """Makes `value` an output at `site`, and returns its position among the outputs.

        It passes through an identity op, so that every output has a buffer of its own.
        """
        op = self.program.producers.get(value)
        origin = dataclasses.replace(op.origin, checkpoint=None) if op else Origin()
        self.outputs.append(self._pass_on(primitives.IDENTITY, value, site, origin))
        return len(self.outputs) - 1

    def _add(self, op: Op) -> None:
        """Appends the copies of `op`, then the transfers of its results to other stages."""
        runs = self.placed.runs.get(op, {})
        for scope, site in runs.items():
            inputs = map(self._find, op.inputs, op.operand_sites(site))
            self.ops.append(clone(op, list(inputs), site=site))
            for value, copy in zip(op.outputs, self.ops[-1].outputs, strict=True):
                self.copies[value, scope] = copy
        for value in op.outputs:
            for to, stage in self.placed.sends.get(value, {}).items():
                site = runs[Scope(stage)]
                site = site.after_loop() if op.name in primitives.MERGES else site
                sent = self._pass_on(primitives.TRANSFER, value, site, op.origin, to=to)
                self.copies[value, Scope(to)] = sent

    def _pass_on(self, name: str, value: Value, site: Site, origin: Origin, **params: int) -> Value:
        """Appends an identity or a transfer that reads `value` at `site`. Returns its result."""
        inputs, outputs = (self._find(value, site),), (value.like(),)
        self.ops.append(Op(name, inputs, outputs, params, origin=origin, site=site))
        return outputs[0]

    def _find(self, value: Value, site: Site) -> Value:
        """The copy of `value` to read at `site`: the loop's own if it has one, else the stage's."""
        if isinstance(value, Constant):
            return value
        in_this_loop = self.copies.get((value, Scope(site.stage, site.phase)))
        return in_this_loop or self.copies[value, Scope(site.stage)]
