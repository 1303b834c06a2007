"""`InsertionPoint`: edits a program one op at a time, for passes that make few changes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from autopar.errors import ProgramError
from autopar.ir.edit import Builder, require_same_types, rewrite, substitute
from autopar.ir.program import Op, Program, Value
from autopar.ir.verify import verify


@dataclasses.dataclass(frozen=True)
class InsertionPoint:
    """The position just before one op of a program. Each edit returns a new, verified program.

    Every edit copies the list of ops, so use `rewrite` for a pass that changes many.
    """

    program: Program
    index: int = 0

    def __post_init__(self) -> None:
        count = len(self.program.ops)
        if not 0 <= self.index < count:
            raise ProgramError(f"There is no op at position {self.index}: the program has {count}.")

    @classmethod
    def at(cls, program: Program, op: Op) -> "InsertionPoint":
        """The point before `op`."""
        if op not in program.ops:
            raise ProgramError(
                f"{op.source}: this {op.name} is not an op of the program. An edit makes new ops, "
                "so look for it again in the program that the edit gave."
            )
        return cls(program, program.ops.index(op))

    @property
    def op(self) -> Op:
        """The op after this point."""
        return self.program.ops[self.index]

    def next(self) -> "InsertionPoint":
        """The point one op later."""
        return InsertionPoint(self.program, self.index + 1)

    def previous(self) -> "InsertionPoint":
        """The point one op earlier."""
        return InsertionPoint(self.program, self.index - 1)

    def insert(self, fn: Callable[..., Any], *values: Value) -> Program:
        """Applies a JAX function to `values` here. Later uses of them get its results instead."""
        if len(set(values)) < len(values):
            raise ProgramError("insert takes each value once, since one result stands in for it.")
        builder = Builder(self.op)
        results = builder.call_all(fn, values)
        require_same_types(results, values, f"The function inserted before {self.op.name}")
        env = dict(zip(values, results, strict=True))
        before, after = self.program.ops[: self.index], self.program.ops[self.index :]
        rewired = (op.replace(inputs=substitute(op.inputs, env)) for op in after)
        ops = (*before, *builder.ops, *rewired)
        return verify(self.program.replace(ops=ops, outputs=substitute(self.program.outputs, env)))

    def replace(self, fn: Callable[..., Any]) -> Program:
        """Replaces the op by a JAX function of its operands."""
        return self._edit(lambda builder: builder.call_all(fn, self.op.inputs))

    def erase(self, *replacements: Value) -> Program:
        """Removes the op. If its results are used, pass `replacements` for them."""
        return self._edit(lambda builder: replacements or self.op.outputs)

    def _edit(self, build: Callable[[Builder], Sequence[Value]]) -> Program:
        def rewriter(op: Op, builder: Builder) -> Sequence[Value] | None:
            return build(builder) if op is self.op else None

        return verify(rewrite(self.program, rewriter, regions=False))
