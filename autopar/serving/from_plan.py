"""Turns a call into a `Script`: by its plan, or on one device, with symbolic sizes."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.single_program.program import SingleProgram
from autopar.ir import primitives
from autopar.ir.edit import prune
from autopar.ir.evaluate import evaluate
from autopar.ir.program import Value
from autopar.layout.attrs import across_stages, attr_of
from autopar.layout.constraint import Constraint
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh
from autopar.options.strategy import memory_limit
from autopar.runtime.compile import buffer_type, jit_job
from autopar.runtime.executable import JOIN, RUN, SEND, BufferType, Instruction, Script, Sizes
from autopar.runtime.single_program import SingleProgramExecutor
from autopar.step.compiled import CompiledStep, check_memory
from autopar.tracing.batch import splits_batch
from autopar.tracing.request import Request
from autopar.tracing.step import TracedStep, Tracer
from autopar.waiting import waiting, without_collections


def plan_like(first: CompiledStep, trace: Tracer, dropped: int = 0) -> CompiledStep:
    """Plans a call at other shapes, so that its weights stay where `first` has them.

    The last `dropped` results count for the cuts, and are then not computed.
    """
    with without_collections(), waiting("planning"):
        step = _without_last(trace(first.request), dropped)
        leaves = list(step.boundary.leaves)
        for i, (leaf, attrs) in enumerate(zip(leaves, first.layouts, strict=False)):
            if attrs and not leaf.holds_examples and not leaf.is_captured:
                leaves[i] = dataclasses.replace(
                    leaf, constraint=Constraint.of(across_stages(attrs))
                )
        boundary = dataclasses.replace(step.boundary, leaves=tuple(leaves))
        planned = CompiledStep(first.request, dataclasses.replace(step, boundary=boundary))
    check_memory(planned.plan)
    return planned


def _without_last(step: TracedStep, count: int) -> TracedStep:
    aliases = step.boundary.aliases[: len(step.boundary.aliases) - count]
    boundary = dataclasses.replace(step.boundary, aliases=aliases)
    traced = dataclasses.replace(step.traced, program=step.traced.program.replace(keep_alive=count))
    return dataclasses.replace(step, traced=traced, boundary=boundary)


class _Writer:
    """Gathers a script. Anything hashable can name a buffer."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.buffers: list[BufferType] = []
        self.instructions: list[Instruction] = []
        self.functions: list[Callable[..., Any]] = []

    def buffer(self, name: Hashable, like: Any, mesh: ProcessMesh) -> int:
        if name not in self.numbers:
            self.numbers[name] = len(self.buffers)
            attr = TensorDistAttr.from_spec(mesh, like.sharding.spec, len(like.shape))
            self.buffers.append(BufferType(like.shape, like.dtype, attr))
        return self.numbers[name]

    def values(self, values: Iterable[Value], attrs: Mapping[Value, Any]) -> tuple[int, ...]:
        return tuple(self.buffer(v, buffer_type(v, attrs[v]), attrs[v].mesh) for v in values)

    def add(self, kind: str, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        self.instructions.append(Instruction(kind, tuple(inputs), tuple(outputs)))

    def run(self, fn: Any, inputs: Iterable[int], outputs: Iterable[int], donated: int) -> None:
        number = len(self.functions)
        self.instructions.append(Instruction(RUN, (*inputs,), (*outputs,), number, donated))
        self.functions.append(fn)


def planned_script(planned: CompiledStep, sizes: Sizes) -> Script:
    """The script of a single program, or of jobs that have one micro-batch."""
    writer, execution = _Writer(), planned.execution
    arguments, results = (
        [writer.values(parts, execution.program.attrs) for parts in side]
        for side in (execution.arguments, execution.results)
    )
    if planned.single:
        _add_single_program(writer, planned.single)
    else:
        _add_jobs(writer, execution)
    donated = [i for i, leaf in enumerate(execution.boundary.leaves) if leaf.donated]
    body = (
        writer.instructions,
        writer.functions,
        planned.closure,
        sorted(execution.boundary.on_host),
    )
    return Script(sizes, writer.buffers, arguments, results, donated, *body)


def _add_jobs(writer: _Writer, execution: Execution) -> None:
    assert execution.micro_batches == 1 and not execution.counters
    for step in execution.instructions:
        inputs, outputs = (
            writer.values((buffer.value for buffer in side), execution.program.attrs)
            for side in (step.inputs, step.outputs)
        )
        if not step.is_transfer:
            jitted = jit_job(step.job)
            writer.run(lambda *xs, fn=jitted: fn(*xs)[:-1], inputs, outputs, step.job.donated)
            continue
        operands, sent = iter(inputs), list[tuple[int, int]]()
        for op, output in zip(step.job.transfers, outputs, strict=True):
            sources = [next(operands) for _ in op.inputs]
            if op.name == primitives.RESTACK:
                writer.add(JOIN, sources, [output])
            else:
                sent.append((sources[0], output))
        if sent:
            writer.add(SEND, *zip(*sent, strict=True))


def _add_single_program(writer: _Writer, program: SingleProgram) -> None:
    executor, attrs, ports = (
        SingleProgramExecutor(program),
        program.execution.program.attrs,
        program.ports,
    )
    inputs, outputs, after = [], [], []
    for port, like in zip(ports.inputs, executor.input_types, strict=True):
        members = writer.values((member.value for member in port.members), attrs)
        slot = writer.buffer(("in", port.slot), like, program.mesh)
        if writer.buffers[slot] == writer.buffers[members[0]]:
            slot = members[0]
        elif port.whole and port.unused:
            writer.add(SEND, members[:1], [slot])
        else:
            writer.add(JOIN, members, [slot])
        inputs.append(slot)
    for port, like in zip(ports.outputs, executor.output_types, strict=True):
        outputs.append(writer.buffer(("out", port.slot), like, program.mesh))
        after.append(writer.values((member.value for member in port.members), attrs))
    if outputs:
        writer.run(executor.traceable, inputs, outputs, ports.donated)
    for slot, members in zip(outputs, after, strict=True):
        writer.add(JOIN, [slot], members)


def can_be_symbolic(request: Request) -> bool:
    """Symbolic sizes fail inside `shard_map`, so the plan must have nothing to add to the trace."""
    mesh, strategy = request.mesh, request.strategy
    asks_more = request.passes or strategy.recompute.enable or memory_limit(strategy)
    asks_more = asks_more or (strategy.build.enable and strategy.build.fuse_all_optimizer_ops)
    is_split = mesh.size > 1 or splits_batch(mesh, strategy.pipeline)
    return not (is_split or asks_more or request.is_open)


def symbolic_script(step: TracedStep, mesh: ProcessMesh, dropped: int = 0) -> Script:
    """The script that runs a trace as it is, without its last `dropped` results."""
    step = _without_last(step, dropped)
    boundary, program = step.boundary, step.traced.program
    program = prune(program.replace(outputs=program.results, keep_alive=0))
    buffers = [
        BufferType(
            tuple(n if isinstance(n, int) else str(n) for n in v.shape),
            v.dtype,
            attr_of(mesh, v.ndim),
        )
        for v in (*program.inputs, *program.outputs)
    ]
    count = len(program.inputs)
    reused = {
        old: count + j
        for j, old in enumerate(boundary.aliases)
        if old is not None and boundary.leaves[old].donated
    }
    inputs = tuple(dict.fromkeys([*reused, *range(count)]))
    outputs = tuple(dict.fromkeys([*reused.values(), *range(count, len(buffers))]))

    def function(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(inputs, arrays, strict=True))
        results = evaluate(program, [given[i] for i in range(count)])
        return [results[i - count] for i in outputs]

    ends = [(i,) for i in range(count)], [(i,) for i in range(count, len(buffers))]
    run = [Instruction(RUN, inputs, outputs, 0, len(reused))] if outputs else []
    captured, on_host = step.traced.captured, sorted(boundary.on_host)
    return Script({}, buffers, *ends, list(reused), run, [function], captured, on_host)
