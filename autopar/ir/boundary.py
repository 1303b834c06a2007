"""What the passes know about a step's arguments and results."""

import dataclasses

from autopar.ir.kinds import Kinds, is_weight
from autopar.ir.program import Program, Value, is_key
from autopar.layout.constraint import Constraint

_MAX_METRIC_SIZE = 64
"""The most elements of a result that counts as a metric."""


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array among the arguments. `pin` is the layout that the user asked for.

    With `is_everywhere`, every stage holds it, whether it reads it or not. One that
    `is_captured` is no argument, but closed over. One that `is_on_host` is in pinned memory there.
    """

    path: str
    holds_examples: bool = False
    donated: bool = False
    constraint: Constraint | None = None
    is_everywhere: bool = False
    is_captured: bool = False
    is_on_host: bool = False


@dataclasses.dataclass(frozen=True)
class Boundary:
    """A leaf for each input of a program, and for each output the input that it replaces.

    The other outputs that are `everywhere` end up on every stage, and the small ones whole.
    With `is_constrained`, each output has been given the layout that it must keep. The outputs
    `on_host` end up in the host's memory.
    """

    leaves: tuple[Leaf, ...]
    aliases: tuple[int | None, ...]
    everywhere: frozenset[int] = frozenset()
    is_constrained: bool = False
    on_host: frozenset[int] = frozenset()

    def shared(self, program: Program, with_arguments: bool) -> "Boundary":
        """The same with small results on every device, and perhaps all arguments but weights."""
        if self.is_constrained:
            return self
        leaves = self.leaves
        if with_arguments:
            leaves = tuple(
                dataclasses.replace(leaf, is_everywhere=leaf.holds_examples or _has_no_rows(v))
                for leaf, v in zip(leaves, program.inputs, strict=True)
            )
        everywhere = frozenset(
            j
            for j, (value, old) in enumerate(zip(program.results, self.aliases, strict=True))
            if old is None and (is_small(value) or (with_arguments and _has_no_rows(value)))
        )
        return dataclasses.replace(self, leaves=leaves, everywhere=everywhere)

    def batch(self, program: Program) -> list[Value]:
        """The inputs that hold examples along dimension 0."""
        leaves = zip(program.inputs, self.leaves, strict=True)
        return [value for value, leaf in leaves if leaf.holds_examples]

    def kinds(self, program: Program) -> Kinds:
        """Without a batch, all that the step does not replace counts as one."""
        replaced = set(self.aliases)
        others = [value for i, value in enumerate(program.inputs) if i not in replaced]
        return Kinds(program, self.batch(program) or others)

    def weight_paths(self, program: Program) -> dict[Value, str]:
        """The path of each input that could be a weight: all that is not known to be the batch."""
        leaves = zip(program.inputs, self.leaves, strict=True)
        return {v: leaf.path for v, leaf in leaves if is_weight(v) and not leaf.holds_examples}


def is_small(value: Value) -> bool:
    return value.size <= _MAX_METRIC_SIZE


def _has_no_rows(value: Value) -> bool:
    """Arrays of different stages share a slot along dimension 0, with zeros for padding."""
    return not value.ndim or not value.size or is_key(value.dtype)
