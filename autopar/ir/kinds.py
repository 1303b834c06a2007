"""`Kinds`: which values are batch data, parameters, optimizer state, activations or gradients.

The passes and the planner all ask this one analysis, so they agree on what a weight is.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from autopar.ir.dataflow import ancestors, dependents
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Program, Value, is_key


def is_weight(value: Value) -> bool:
    """Whether an input could be a weight: any float array, or a quantized one of integers.

    Integer arrays of at most 2 elements are taken for counters or raw PRNG keys.
    """
    if is_key(value.dtype):
        return False
    return jax.dtypes.issubdtype(value.dtype, np.inexact) or value.size > 2


@dataclasses.dataclass(frozen=True, eq=False)
class Kinds:
    """Classifies a program's values, given which of its inputs are the `batch`."""

    program: Program
    batch: Sequence[Value]

    @functools.cached_property
    def state(self) -> list[Value]:
        """The inputs that are not part of the batch."""
        batch = set(self.batch)
        return [value for value in self.program.inputs if value not in batch]

    @functools.cached_property
    def weights(self) -> list[Value]:
        """The state without counters and keys. A weight lives on the stages that read it."""
        return list(filter(is_weight, self.state))

    @functools.cached_property
    def parameters(self) -> set[Value]:
        """The state that the forward or backward pass depends on. The rest is optimizer state."""
        has_gradient = self.program.has_gradient
        model = ancestors(
            self.program.ops, lambda op: op.role is not Role.OTHER or not has_gradient
        )
        return {value for op in model for value in op.inputs}.intersection(self.state)

    @functools.cached_property
    def batch_dependent(self) -> set[Value]:
        """The batch and every value computed from it, such as activations and gradients."""
        return dependents(self.program, self.batch)

    @functools.cached_property
    def raw_data(self) -> set[Value]:
        """The values that depend on the batch but on no state, such as shifted tokens or masks."""
        return self.batch_dependent - dependents(self.program, self.state)

    @functools.cached_property
    def prepared_weights(self) -> set[Value]:
        """The weights, and values such as casts computed from them outside micro-batch loops."""
        in_loops = {value for op in self.program.ops if op.site.in_loop for value in op.outputs}
        return dependents(self.program, self.weights) - in_loops


def gradients(program: Program) -> list[Value]:
    """The results of backward ops that the rest of the step reads or returns."""
    read = {value for op in program.ops if op.role is not Role.BACKWARD for value in op.inputs}
    read.update(program.outputs)
    made = (value for op in program.ops if op.role is Role.BACKWARD for value in op.outputs)
    return list(dict.fromkeys(v for v in made if v in read and not isinstance(v, Constant)))
