"""The slots of a step's arguments and results. No rank holds another's weights."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autopar.ir.program import Value
from autopar.layout.attrs import on_mesh
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh
from autopar.lockstep.slots import Slot, Slots
from autopar.pipeline.boundary import Boundary
from autopar.pipeline.execution import Execution


class Member(NamedTuple):
    """One stage's part of one of the user's arrays."""

    leaf: int
    part: int
    value: Value


class Port(NamedTuple):
    """An input or output of the single program.

    Attributes:
        whole: The layout of an array that all ranks have, and that so has the slot to itself.
        unused: The ranks that have only padding in it.
    """

    slot: Slot
    members: Sequence[Member]
    whole: TensorDistAttr | None
    unused: Sequence[int]


class Ports:
    """The ports of a step. The first `donated` inputs give their memory to the first outputs.

    Attributes:
        successors: For an input's slot, that of the results that replace its arrays.
    """

    def __init__(
        self, execution: Execution, boundary: Boundary, mesh: ProcessMesh, slots: Slots
    ) -> None:
        self._mesh, self._slots, self._wholes = mesh, slots, dict[Slot, TensorDistAttr]()
        # Numbered in the order of their use, the weights of like stages get the same slots.
        jobs = sorted(execution.jobs, key=lambda job: not job.site.in_loop)
        leaf_of = {value: i for i, parts in enumerate(execution.arguments) for value in parts}
        used = [leaf_of[v] for job in jobs for op in job.ops for v in op.inputs if v in leaf_of]
        for i in dict.fromkeys([*used, *leaf_of.values()]):
            leaf = boundary.leaves[i]
            group = "in", leaf.path.split(".")[0], leaf.donated, i in boundary.replaces
            self._place(execution.arguments[i], group, i)
        self.successors: dict[Slot, Slot] = {}
        for j, (parts, old) in enumerate(zip(execution.results, boundary.replaces, strict=True)):
            if old is None:
                self._place(parts, "out", j)
            for new, value in zip(
                parts, () if old is None else execution.arguments[old], strict=False
            ):
                slot = self._slot(value)
                successor = dataclasses.replace(slot, purpose=("new", slot.purpose))
                slots.put([new], self.successors.setdefault(slot, successor))
                self._wholes |= {successor: self._wholes[slot]} if slot in self._wholes else {}

        inputs, outputs = self._ports(execution.arguments), self._ports(execution.results)
        donated = [s for s in self.successors if boundary.leaves[inputs[s].members[0].leaf].donated]
        self.donated = len(donated)
        self.inputs = [inputs[slot] for slot in dict.fromkeys([*donated, *inputs])]
        self.outputs = [
            outputs[s] for s in dict.fromkeys([*map(self.successors.get, donated), *outputs]) if s
        ]

    def _slot(self, value: Value) -> Slot:
        slot = self._slots.places[value].slot
        assert slot is not None
        return slot

    def _place(self, parts: Sequence[Value], group: Hashable, leaf: int) -> None:
        slots = self._slots
        staged = [value for value in parts if slots.rank(value) is not None]
        ranks = sorted({slots.rank(value) or 0 for value in staged})
        alike: dict[TensorDistAttr, list[Value]] = {}
        for value in parts:
            if len(ranks) == len(slots.ranks) or value not in staged:
                alike.setdefault(on_mesh(slots.attrs[value], self._mesh), []).append(value)
        for i, (attr, values) in enumerate(alike.items()):
            slots.put(values, slot := slots.new(values[0], (group, leaf, i), None))
            self._wholes[slot] = attr
        for rank in ranks if len(ranks) < len(slots.ranks) else ():
            values = [value for value in staged if slots.rank(value) == rank]
            slots.put(values, slots.new(values[0], group, rank))

    def _ports(self, leaves: Sequence[Sequence[Value]]) -> dict[Slot, Port]:
        members: dict[Slot, list[Member]] = {}
        for leaf, parts in enumerate(leaves):
            for part, value in enumerate(parts):
                members.setdefault(self._slot(value), []).append(Member(leaf, part, value))
        ports = {}
        for slot, found in members.items():
            unused = set(range(len(self._slots.ranks))) - {self._slots.rank(m.value) for m in found}
            whole = self._wholes.get(slot)
            ports[slot] = Port(slot, found, whole, [] if whole else sorted(unused))
        return ports
