"""What the passes know about a step's arguments and results."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from autopar.ir.program import Program, Value, is_key
from autopar.layout.pin import Pin


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array among the arguments. `pin` is the layout that the user asked for."""

    path: str
    holds_examples: bool = False
    donated: bool = False
    pin: Pin | None = None


@dataclasses.dataclass(frozen=True)
class Boundary:
    """A leaf for each input of a program, and for each output the input that it replaces."""

    leaves: tuple[Leaf, ...]
    replaces: tuple[int | None, ...]

    def batch(self, program: Program) -> list[Value]:
        """The inputs that hold examples along dimension 0."""
        return [
            v for v, leaf in zip(program.inputs, self.leaves, strict=True) if leaf.holds_examples
        ]

    def data(self, program: Program) -> list[Value]:
        """What flows through the model: the batch, or else all that the step does not replace."""
        replaced = set(self.replaces)
        return self.batch(program) or [v for i, v in enumerate(program.inputs) if i not in replaced]

    def weights(self, program: Program) -> list[Value]:
        """The inputs that belong to the stages that read them, unlike counters and keys."""
        data = set(self.data(program))
        return [value for value in program.inputs if value not in data and _is_weight(value)]

    def weight_paths(self, program: Program) -> dict[Value, str]:
        """The path of each input that could be a weight: all that is not known to be the batch."""
        leaves = zip(program.inputs, self.leaves, strict=True)
        return {v: leaf.path for v, leaf in leaves if _is_weight(v) and not leaf.holds_examples}


def _is_weight(value: Value) -> bool:
    if is_key(value.dtype):
        return False
    return jnp.issubdtype(value.dtype, np.inexact) or value.size > 2  # A raw key has 2 elements.
