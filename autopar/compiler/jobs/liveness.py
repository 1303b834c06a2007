"""Buffer liveness: which buffer holds each value, when it dies, and which result reuses it."""

import collections
import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from autopar.compiler.jobs.programs import JobProgram
from autopar.ir import primitives
from autopar.ir.program import Program, Value


class Buffer(NamedTuple):
    """Identifies an array at run time: a value, and the micro-batch that it belongs to.

    `micro_batch` is 0 for a value that exists once per step, such as a weight or an accumulator.
    """

    value: Value
    micro_batch: int = 0


class Buffers:
    """Maps values to buffers, and knows where each buffer is last read.

    An accumulator is updated in place, so its initial value and its total share one buffer.

    Args:
        program: The whole program.
        reads: For each job call or transfer in order, the values that it reads and its micro-batch.
        kept: The values never to free: they outlive the step, or the executor provides them.
    """

    def __init__(
        self, program: Program, reads: Iterable[tuple[Sequence[Value], int]], kept: set[Value]
    ) -> None:
        merges = [op for op in program.ops if op.name in primitives.MERGES]
        self._totals = {op.inputs[1]: op.outputs[0] for op in merges}
        self._varying = {v for op in program.ops if op.site.in_loop for v in op.outputs}
        self._varying.difference_update(self._totals.values())
        restacks = [op for op in program.ops if op.name == primitives.RESTACK]
        self._shared = {op.outputs[0]: op.inputs for op in restacks}
        # `restack` moves no data, so reading its result also counts as reading its operands.
        self._last_read = {
            buffer: i
            for i, (values, micro_batch) in enumerate(reads)
            for buffer in self.of(self._with_shared(values), micro_batch)
            if buffer.value not in kept
        }

    def _with_shared(self, values: Iterable[Value]) -> list[Value]:
        """Returns `values`, followed by the operands whose memory they share through `restack`."""
        found = list(values)
        if self._shared:
            for value in found:  # The list grows as it is walked, which follows chains of restacks.
                found += self._shared.get(value, ())
        return found

    def owned(self, dying: Collection[Value]) -> set[Value]:
        """The `dying` values that are safe to donate: all whose memory they share dies too."""
        return {value for value in dying if all(v in dying for v in self._with_shared([value]))}

    def of(self, values: Iterable[Value], micro_batch: int) -> tuple[Buffer, ...]:
        """The buffers that hold `values` while this micro-batch runs."""
        return tuple(
            Buffer(self._totals.get(v, v), micro_batch if v in self._varying else 0) for v in values
        )

    def dying(self, values: Iterable[Value], micro_batch: int, position: int) -> tuple[Buffer, ...]:
        """The buffers of `values` that are read for the last time at `position` in `reads`."""
        buffers = dict.fromkeys(self.of(self._with_shared(values), micro_batch))
        return tuple(buffer for buffer in buffers if self._last_read.get(buffer) == position)


def with_donations(
    job: JobProgram, dying: Collection[Value], aliases: Mapping[Value, Value]
) -> JobProgram:
    """Returns `job` with inputs donated to outputs, so that XLA can reuse their memory.

    An accumulator is always updated in place. An input that is `dying` goes to the output that
    replaces it according to `aliases`, such as a weight's new value, or else to any output of the
    same shape, dtype, memory kind and layout.
    """
    program, attrs = job.program, job.program.attrs
    outputs = set(program.outputs)

    def buffer_type(value: Value) -> Hashable:
        return value.shape, value.dtype, value.is_on_host, attrs[value]

    reused = {op.outputs[0]: op.inputs[1] for op in program.ops if op.name in primitives.MERGES}
    dying = [value for value in program.inputs if value in dying]
    for old in dying:
        if (new := aliases.get(old)) and new in outputs and new.is_on_host == old.is_on_host:
            reused[new] = old
    spare, taken = collections.defaultdict(list), set(reused.values())
    for value in dying:
        if value not in taken:
            spare[buffer_type(value)].append(value)
    for value in program.outputs:
        if value not in reused and (same := spare[buffer_type(value)]):
            reused[value] = same.pop(0)
    # JAX pairs donated inputs with outputs in order, so the pairs go first on both sides.
    inputs = tuple(dict.fromkeys([*reused.values(), *program.inputs]))
    results = tuple(dict.fromkeys([*reused, *program.outputs]))
    input_attrs = tuple(attrs[value] for value in inputs)
    ordered = program.replace(inputs=inputs, outputs=results, input_attrs=input_attrs)
    return dataclasses.replace(job, program=ordered, donated=len(reused))
