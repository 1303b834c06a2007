"""`Executable`: a plan as a list of instructions, which steps run and exports store."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autopar.compiler.jobs.execution import Execution, JobCall
from autopar.compiler.jobs.liveness import Buffer
from autopar.compiler.jobs.programs import JobProgram
from autopar.ir import primitives
from autopar.ir.program import Value
from autopar.layout.dist_attr import TensorDistAttr
from autopar.runtime.arrays import sharding_of
from autopar.runtime.compile import buffer_type, jit_job

RUN, SEND, JOIN = "run", "send", "join"
Sizes = Mapping[str, int]
"""The size of each dynamic dimension, by its name."""


class BufferType(NamedTuple):
    """A value and its layout. In an export, a size that is text is symbolic."""

    value: Value
    attr: TensorDistAttr

    def struct(self, sizes: Mapping[Any, Any]) -> jax.ShapeDtypeStruct:
        value = self.value
        if sizes.keys().isdisjoint(value.shape):
            return buffer_type(value, self.attr)
        shape = [sizes.get(size, size) for size in value.shape]
        return jax.ShapeDtypeStruct(shape, value.dtype, sharding=sharding_of(self.attr))


class Instruction(NamedTuple):
    """Makes some buffers from others.

    `RUN` calls a function, whose first `donated` inputs give their memory to its first outputs.
    `SEND` copies each input to its output's devices. `JOIN` makes each output from the shards that
    the inputs have on its devices, uncopied, with zeros where they have none.

    An export stores the first five fields. `label` is for traces, and `call` is the job's.
    """

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    function: int = 0
    donated: int = 0
    label: str = "exported"
    call: JobCall | None = None

    @property
    def name(self) -> str:
        return self.call.job.name if self.call else f"function{self.function}"


@dataclasses.dataclass(eq=False)
class Executable:
    """Instructions over numbered buffers.

    Attributes:
        sizes: The bucket that it is for. A symbolic dimension is not among them.
        arguments: For each leaf and then each constant, its buffer on each stage that holds it.
        results: The same for the results.
        donated: The leaves that a call uses up.
        functions: Jobs, or functions of whole arrays that `jax.jit` can call.
        constants: The arrays that the user's function closes over.
        on_host: The results that end up in the host's memory.
        counters: The buffers that hold the number of a micro-batch, each with that number.
    """

    sizes: Sizes
    buffers: list[BufferType] = dataclasses.field(default_factory=list)
    arguments: Sequence[Sequence[int]] = ()
    results: Sequence[Sequence[int]] = ()
    donated: Sequence[int] = ()
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    functions: Sequence[Any] = ()
    constants: Sequence[Any] = ()
    on_host: Sequence[int] = ()
    counters: Mapping[int, int] = dataclasses.field(default_factory=dict)

    def jit(self, run: Instruction, has_flag: bool = False) -> Any:
        """The function of an instruction, with its layouts, and perhaps a flag to wait on."""
        function = self.functions[run.function]
        if isinstance(function, JobProgram):
            return jit_job(function, has_flag)
        ins = [sharding_of(self.buffers[i].attr) for i in run.inputs]
        outs = [sharding_of(self.buffers[i].attr) for i in run.outputs]

        def exported(*arrays: Any) -> list[Any]:
            return [*function(*arrays), *[np.True_] * has_flag]

        flag = sharding_of(TensorDistAttr(self.buffers[run.outputs[0]].attr.mesh, ()))
        return jax.jit(
            exported,
            in_shardings=ins,
            out_shardings=outs + [flag] * has_flag,
            donate_argnums=range(run.donated),
            keep_unused=True,
        )


class ExecutableBuilder:
    """Starts from an execution's arguments and results. Anything hashable can name a buffer."""

    def __init__(self, execution: Execution, sizes: Sizes) -> None:
        self.executable = own = Executable(sizes, on_host=sorted(execution.boundary.on_host))
        self._execution, self._numbers = execution, dict[Any, int]()
        own.arguments = [self.values(map(Buffer, parts)) for parts in execution.arguments]
        own.results = [self.values(map(Buffer, parts)) for parts in execution.results]
        own.donated = [i for i, leaf in enumerate(execution.boundary.leaves) if leaf.donated]

    def buffer(self, name: Hashable, value: Value, attr: TensorDistAttr) -> int:
        if name not in self._numbers:
            self._numbers[name] = len(self._numbers)
            self.executable.buffers.append(BufferType(value, attr))
        return self._numbers[name]

    def values(self, buffers: Iterable[Buffer]) -> tuple[int, ...]:
        attrs = self._execution.program.attrs
        return tuple(self.buffer(x, x.value, attrs[x.value]) for x in buffers)

    def with_jobs(self) -> Executable:
        """The executable that runs the execution's jobs and transfers."""
        own, execution = self.executable, self._execution
        own.functions = [job for job in execution.jobs if job.program.ops]
        numbers = {job: i for i, job in enumerate(own.functions)}
        for call in execution.instructions:
            inputs, outputs = self.values(call.inputs), self.values(call.outputs)
            job, label = call.job, call.job.label(call.micro_batch)
            if call.is_transfer:
                own.instructions += _transfers(call, inputs, outputs, f"{label} send")
            else:
                run = Instruction(RUN, inputs, outputs, numbers[job], job.donated, label, call)
                own.instructions.append(run)
        buffers = enumerate(self._numbers)
        own.counters = {i: x.micro_batch for i, x in buffers if x.value in execution.counters}
        return own


def _transfers(
    call: JobCall, inputs: Sequence[int], outputs: Sequence[int], label: str
) -> Iterator[Instruction]:
    """A `JOIN` for each restack, and one `SEND` for all the other transfers."""
    operands, sent = iter(inputs), dict[int, int]()
    for op, output in zip(call.job.transfers, outputs, strict=True):
        sources = tuple(next(operands) for _ in op.inputs)
        if op.name == primitives.RESTACK:
            yield Instruction(JOIN, sources, (output,), label=label, call=call)
        else:
            sent[output] = sources[0]
    if sent:
        yield Instruction(SEND, tuple(sent.values()), tuple(sent), label=label, call=call)
