"""Elementwise ops as data, to run at other shapes than they were traced at."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autopar.ir.program import Op


class Term(NamedTuple):
    """One step of a formula.

    `operands` number the formula's inputs from -1 down, and its earlier steps from 0 up.
    `result` says which of the primitive's results it is.
    """

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    operands: tuple[int, ...]
    dtype: str | None = None
    result: int = 0

    @staticmethod
    def of(op: Op, operands: Sequence[int], dtype: str | None = None) -> "Term":
        """With a `dtype`, it computes in float32, and rounds its result as that dtype would."""
        return Term(op.primitive, tuple(op.params.items()), tuple(operands), dtype)


@dataclasses.dataclass(frozen=True)
class Formula:
    """Elementwise ops as hashable data, which can run at any shape."""

    is_plain_data = True

    steps: tuple[Term, ...]
    results: tuple[int, ...]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = {-1 - i: x for i, x in enumerate(inputs)}
        made: dict[Any, Any] = {}
        for i in self.needed():
            primitive, params, operands, dtype, result = self.steps[i]
            args = [jnp.asarray(values[j]) for j in operands]
            args = [x.astype("float32") if dtype and is_float(x) else x for x in args]
            if (key := (primitive, params, operands, dtype)) not in made:
                made[key] = primitive.bind(*jnp.broadcast_arrays(*args), **dict(params))
            values[i] = made[key][result] if primitive.multiple_results else made[key]
            if dtype and (limits := jnp.finfo(dtype)).bits < 32:  # XLA may drop a pair of casts.
                values[i] = lax.reduce_precision(values[i], limits.nexp, limits.nmant)
        return [values[i] for i in self.results]

    def unrounded(self) -> "Formula":
        """The same, in float32 throughout."""
        steps = (step._replace(dtype=step.dtype and "float32") for step in self.steps)
        return Formula(tuple(steps), self.results)

    def needed(self) -> list[int]:
        """The steps from which its results are computed."""
        needed = {*self.results}
        for i in reversed(range(len(self.steps))):
            if i in needed:
                needed.update(self.steps[i].operands)
        return sorted(i for i in needed if i >= 0)


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
