"""Turns a call into an `Executable`: from its plan, or on one device from its symbolic trace."""

import dataclasses
from typing import Any

import jax

from autopar.compiler.jobs.liveness import Buffer
from autopar.compiler.single_program.arguments import SlotArray
from autopar.compiler.single_program.program import SingleProgram
from autopar.ir.edit import prune
from autopar.ir.evaluate import evaluate
from autopar.ir.program import Value
from autopar.layout.attrs import across_stages, attr_of
from autopar.layout.constraint import Constraint
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh
from autopar.options.strategy import memory_limit
from autopar.runtime.executable import (
    JOIN,
    RUN,
    SEND,
    BufferType,
    Executable,
    ExecutableBuilder,
    Instruction,
    Sizes,
)
from autopar.runtime.single_program import SingleProgramExecutor
from autopar.step.compiled import CompiledStep, check_memory
from autopar.tracing.batch import splits_batch
from autopar.tracing.request import Request
from autopar.tracing.step import TracedStep, Tracer
from autopar.waiting import waiting, without_collections


def plan_like(first: CompiledStep, trace: Tracer, dropped: int = 0) -> CompiledStep:
    """Plans a call at other shapes, so that its weights stay where `first` has them.

    The last `dropped` results take part in choosing the cuts, but are not computed.
    """
    with without_collections(), waiting("planning"):
        step = _without_last(trace(first.request), dropped)
        leaves = list(step.boundary.leaves)
        for i, (leaf, attrs) in enumerate(zip(leaves, first.layouts, strict=False)):
            if attrs and not leaf.holds_examples and not leaf.is_captured:
                constraint = Constraint.of(across_stages(attrs))
                leaves[i] = dataclasses.replace(leaf, constraint=constraint)
        boundary = dataclasses.replace(step.boundary, leaves=tuple(leaves))
        planned = CompiledStep(first.request, dataclasses.replace(step, boundary=boundary))
    check_memory(planned.plan)
    return planned


def _without_last(step: TracedStep, count: int) -> TracedStep:
    aliases = step.boundary.aliases[: len(step.boundary.aliases) - count]
    boundary = dataclasses.replace(step.boundary, aliases=aliases)
    traced = dataclasses.replace(step.traced, program=step.traced.program.replace(keep_alive=count))
    return dataclasses.replace(step, traced=traced, boundary=boundary)


def planned_executable(planned: CompiledStep, sizes: Sizes) -> Executable:
    """The executable of a single program, or of jobs that have one micro-batch."""
    builder = ExecutableBuilder(planned.execution, sizes)
    planned.lowered.step.require_pure("an export or a generator")
    builder.executable.constants = planned.closure
    return _with_single_program(builder, planned.single) if planned.single else builder.with_jobs()


def _with_single_program(builder: ExecutableBuilder, program: SingleProgram) -> Executable:
    """Joins the stages' arrays into the program's slots, runs it, and takes its results apart."""
    executor, own, ports = SingleProgramExecutor(program), builder.executable, program.slot_arrays

    def slot_and_members(side: str, port: SlotArray, like: Any) -> tuple[int, tuple[int, ...]]:
        members = builder.values(Buffer(member.value) for member in port.members)
        attr = TensorDistAttr.from_spec(program.mesh, like.sharding.spec, len(like.shape))
        return builder.buffer((side, port.slot), Value(like.shape, like.dtype), attr), members

    inputs = []
    for port, like in zip(ports.inputs, executor.input_types, strict=True):
        slot, members = slot_and_members("in", port, like)
        if port.whole and own.buffers[slot].attr == own.buffers[members[0]].attr:
            slot = members[0]
        elif port.whole and port.unused:
            own.instructions.append(Instruction(SEND, members[:1], (slot,)))
        else:
            own.instructions.append(Instruction(JOIN, members, (slot,)))
        inputs.append(slot)
    pairs = zip(ports.outputs, executor.output_types, strict=True)
    if outputs := dict(slot_and_members("out", port, like) for port, like in pairs):
        own.functions = [executor.traceable]
        own.instructions.append(Instruction(RUN, (*inputs,), (*outputs,), 0, ports.donated))
    own.instructions += [Instruction(JOIN, (slot,), members) for slot, members in outputs.items()]
    return own


def can_be_symbolic(request: Request) -> bool:
    """Symbolic sizes fail inside `shard_map`, so the plan must have nothing to add to the trace."""
    mesh, strategy = request.mesh, request.strategy
    asks_more = request.passes or strategy.recompute.enable or memory_limit(strategy)
    asks_more = asks_more or (strategy.build.enable and strategy.build.fuse_all_optimizer_ops)
    is_split = mesh.size > 1 or splits_batch(mesh, strategy.pipeline)
    return not (is_split or asks_more or request.is_open)


def symbolic_executable(step: TracedStep, mesh: ProcessMesh, dropped: int = 0) -> Executable:
    """The executable that runs a trace as it is, without its last `dropped` results."""
    step = _without_last(step, dropped)
    boundary, program = step.boundary, step.traced.program
    program = prune(program.replace(outputs=program.results, keep_alive=0))
    buffers = []
    for value in (*program.inputs, *program.outputs):
        shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
        buffers.append(BufferType(Value(shape, value.dtype), attr_of(mesh, value.ndim)))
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
    step.require_pure("an export or a generator")
    captured, on_host = step.traced.captured, sorted(boundary.on_host)
    return Executable({}, buffers, *ends, list(reused), run, [function], captured, on_host)
