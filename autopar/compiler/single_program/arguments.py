"""Packs a step's arguments and results into slots, the inputs and outputs of the single program.

An input of `shard_map` has a shard on every device, but no rank should hold another's weights. So
arrays of one type from different stages share a slot: it may hold layer 0's weight on rank 0 and
layer 4's on rank 1. A rank with nothing to put in a slot holds padding.
"""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.single_program.slots import Slot, Slots
from autopar.ir.program import Value
from autopar.layout.attrs import attr_of, on_mesh
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh


class Member(NamedTuple):
    """One stage's copy of one of the user's arrays.

    Attributes:
        leaf: The array's index among the flattened arguments or results.
        part: The copy's index among those of the array. A tied weight has one on each of its
            stages.
        value: The copy's value in the staged program.
    """

    leaf: int
    part: int
    value: Value


class SlotArray(NamedTuple):
    """An input or output of the single program: a slot, and the user's arrays in it.

    Attributes:
        whole: If the slot holds one ordinary array that all stages have, its layout on the whole
            mesh.
        unused: The ranks that have no member. They hold padding, or a copy of a `whole` array.
    """

    slot: Slot
    members: Sequence[Member]
    whole: TensorDistAttr | None
    unused: Sequence[int]


class SlotArrays:
    """The inputs and outputs of the single program. Creating this assigns their slots in `slots`.

    Attributes:
        inputs: The program's inputs, the donated ones first.
        outputs: Its outputs, starting with those that reuse the donated inputs' memory, in order.
        donated: The number of inputs that are donated to an output.
        successors: For an input's slot, the slot of the results that alias its arrays.
    """

    def __init__(self, execution: Execution, mesh: ProcessMesh, slots: Slots) -> None:
        boundary = execution.boundary
        self._mesh, self._slots = mesh, slots
        self._wholes: dict[Slot, TensorDistAttr] = {}
        # Slots are numbered in the order of first use, so that identical stages get the same slots
        # for their weights and can share a branch.
        jobs = sorted(execution.jobs, key=lambda job: not job.site.in_loop)
        leaf_of = {value: i for i, parts in enumerate(execution.arguments) for value in parts}
        used = [leaf_of[v] for job in jobs for op in job.ops for v in op.inputs if v in leaf_of]
        for i in dict.fromkeys([*used, *leaf_of.values()]):
            leaf = boundary.leaves[i]
            group = "in", leaf.path.split(".")[0], leaf.donated, i in boundary.aliases
            self._place(execution.arguments[i], group, i, leaf.is_everywhere)
        self.successors: dict[Slot, Slot] = {}
        for j, (parts, old) in enumerate(zip(execution.results, boundary.aliases, strict=True)):
            if old is None:
                self._place(parts, "out", j, j in boundary.everywhere)
                continue
            for new, value in zip(parts, execution.arguments[old], strict=False):
                slot = self._slot(value)
                successor = dataclasses.replace(slot, purpose=("new", slot.purpose))
                slots.put([new], self.successors.setdefault(slot, successor))
                if slot in self._wholes:
                    self._wholes[successor] = self._wholes[slot]

        inputs, outputs = self._by_slot(execution.arguments), self._by_slot(execution.results)
        donated = [s for s in self.successors if boundary.leaves[inputs[s].members[0].leaf].donated]
        self.donated = len(donated)
        self.inputs = [inputs[slot] for slot in dict.fromkeys([*donated, *inputs])]
        reused = [self.successors[slot] for slot in donated]
        self.outputs = [outputs[slot] for slot in dict.fromkeys([*reused, *outputs])]

    def _slot(self, value: Value) -> Slot:
        slot = self._slots.places[value].slot
        assert slot is not None
        return slot

    def _place(self, parts: Sequence[Value], group: Hashable, leaf: int, is_shared: bool) -> None:
        """Assigns slots to `parts`, the stages' copies of the user's array number `leaf`.

        Copies that form an ordinary array on the whole mesh get a slot to themselves. Each other
        copy takes its ranks' next slot in `group`, and so shares only with arrays of that group.
        `is_shared` says that the array must be on every stage.
        """
        slots = self._slots
        by_stage: dict[Hashable, list[Value]] = collections.defaultdict(list)
        by_layout: dict[TensorDistAttr, list[Value]] = collections.defaultdict(list)
        for value in parts:
            if whole := self._whole_layout(value, parts, is_shared):
                by_layout[whole].append(value)
            else:
                by_stage[slots.attrs[value].mesh if slots.are_slices else value].append(value)
        for i, (attr, values) in enumerate(by_layout.items()):
            slots.put(values, slot := slots.new(values[0], (group, leaf, i), None))
            self._wholes[slot] = attr
        for values in by_stage.values():
            slots.put(values, slots.new(values[0], group, *slots.ranks_of(values[0])))

    def _whole_layout(
        self, value: Value, parts: Sequence[Value], is_shared: bool
    ) -> TensorDistAttr | None:
        """The layout on the whole mesh, if `value` is part of an ordinary array there, else None.

        If stages are slices along `pp`, that is a stack of layers or an array that every stage
        holds. Otherwise it is an array that `is_shared` and replicated.
        """
        slots, attr = self._slots, self._slots.attrs[value]
        if not slots.are_slices:
            is_whole = is_shared and attr.is_replicated
            return attr_of(self._mesh, value.ndim) if is_whole else None
        staged = {ranks for part in parts if len(ranks := slots.ranks_of(part)) == 1}
        is_whole = attr.mesh == self._mesh or len(staged) == len(slots.ranks)
        return on_mesh(attr, self._mesh) if is_whole else None

    def _by_slot(self, leaves: Sequence[Sequence[Value]]) -> dict[Slot, SlotArray]:
        """Groups the copies of the arguments, or of the results, into one `SlotArray` per slot."""
        members: dict[Slot, list[Member]] = {}
        for leaf, parts in enumerate(leaves):
            for part, value in enumerate(parts):
                members.setdefault(self._slot(value), []).append(Member(leaf, part, value))
        ports = {}
        for slot, found in members.items():
            used = {rank for member in found for rank in self._slots.ranks_of(member.value)}
            unused = [rank for rank in range(len(self._slots.ranks)) if rank not in used]
            ports[slot] = SlotArray(slot, found, self._wholes.get(slot), unused)
        return ports
