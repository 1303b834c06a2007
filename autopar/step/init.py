"""Creates a step's state directly in its layout: each stage computes only its own arrays."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from autopar.errors import ArgumentError
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.program import Op
from autopar.layout.attrs import attr_of, entries_of
from autopar.layout.constraint import Constraint
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import PIPELINE_AXIS, ProcessMesh, make_mesh, require_devices, stage_meshes
from autopar.options.strategy import Sharding, Strategy
from autopar.runtime.arrays import Placer, sharding_of, stand_in, with_sharding
from autopar.step.compiled import CompiledStep
from autopar.tracing.call import Call
from autopar.tracing.request import Request
from autopar.tracing.signature import Signature
from autopar.tracing.step import Result, TracedStep, trace_step


def create_state(
    make: Callable[..., Any],
    examples: tuple[Any, ...],
    source: Any,
    plan_for: Callable[[Any], tuple[Call, CompiledStep]],
) -> Any:
    """See `Step.init`. `plan_for` plans the step for the state, whose leaves are only shapes."""
    signature = Signature(make, batch=((), ()), static=((), ()), donate=((), ()))
    given = (source,) if source is not None else examples if signature.needs_arguments else ()
    # Without gradients every input would count as a weight for `fsdp` to split in its own way.
    strategy = Strategy(sharding=Sharding(enable=False))
    request = Request(make, make_mesh(one=1), strategy, {}, ())
    call = Call(signature, given, {})
    maker = trace_step(request, call)
    maker.require_pure("step.init")
    if call.objects:
        raise ArgumentError("make_args must create its NNX objects, and not be given them.")
    on_host, outputs = maker.boundary.on_host, maker.traced.program.outputs
    shapes = [stand_in(value.struct(), i in on_host) for i, value in enumerate(outputs)]
    (outline,), _ = maker.result.structure.build(shapes)
    step_call, planned = plan_for(outline)
    mesh = planned.request.mesh
    require_devices(mesh)

    found = dict(zip(map(id, step_call.leaves), planned.layouts, strict=False))
    pairs = zip(step_call.leaves, planned.execution.boundary.leaves, strict=False)
    offloaded = {id(given) for given, leaf in pairs if leaf.is_on_host}
    on_host |= {i for i, shape in enumerate(shapes) if id(shape) in offloaded}
    spare = stage_meshes(mesh)[-1]  # For what the step does not read.
    layouts = [found.get(id(shape)) or [attr_of(spare, shape.ndim)] for shape in shapes]
    parts: dict[tuple[int, TensorDistAttr], jax.Array] = {}
    every = [(i, attr) for i, attrs in enumerate(layouts) for attr in attrs]
    for stage in dict.fromkeys(attr.mesh for _, attr in every):
        wanted = [(i, attr) for i, attr in every if attr.mesh == stage]
        made = _create_on(stage, request, maker, call, wanted, on_host)
        parts.update(zip(wanted, made, strict=True))
    arrays = [
        Placer(attrs, i in on_host).join([parts[i, attr] for attr in attrs])
        for i, attrs in enumerate(layouts)
    ]
    return maker.result.structure.build(arrays)[0][0]


def _create_on(
    mesh: ProcessMesh,
    request: Request,
    maker: TracedStep,
    call: Call,
    wanted: Sequence[tuple[int, TensorDistAttr]],
    hosted: Collection[int],
) -> list[jax.Array]:
    # Stacks of layers are split over `pp`, which here is to be an axis like any other.
    axes = ["stacks" if axis == PIPELINE_AXIS else axis for axis in mesh.dim_names]
    mesh = ProcessMesh(np.reshape(mesh.process_ids, mesh.shape), axes)  # It has no given roles.
    program = maker.traced.program
    # The maker's own annotations would move values to other stages.
    ops = [
        op.replace(name=primitives.IDENTITY) if op.name == primitives.ANNOTATE else op
        for op in program.ops
    ]
    outputs = []
    for i, attr in wanted:
        params = {"constraint": Constraint.of(attr_of(mesh, attr.ndim, entries_of(attr)))}
        outputs.append(program.outputs[i].like())
        ops.append(Op(primitives.ANNOTATE, (program.outputs[i],), (outputs[-1],), params))
    program = program.replace(ops=tuple(ops), outputs=tuple(outputs))
    on_host = frozenset(j for j, (i, _) in enumerate(wanted) if i in hosted)
    aliases = (None,) * len(outputs)
    boundary = Boundary(maker.boundary.leaves, aliases, is_constrained=True, on_host=on_host)
    traced = dataclasses.replace(maker.traced, program=program)
    step = TracedStep(
        traced, boundary, Result(maker.result.structure, (), ()), 1, 1, call.structure
    )
    planned = CompiledStep(dataclasses.replace(request, mesh=mesh), step)
    call.with_data([i for i, attrs in enumerate(planned.layouts[: len(call.leaves)]) if attrs])
    arrays = planned.run(call.leaves)[0]
    return [
        with_sharding(arrays[j], sharding_of(attr, j in on_host))
        for j, (_, attr) in enumerate(wanted)
    ]
