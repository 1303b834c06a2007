"""Implements `Strategy.offload`: marks the saved activations that go to the host.

`host_memory.py` then adds the copies back to the devices.
"""

from collections.abc import Collection, Iterable

from autopar.compiler.remat.residuals import forward_and_needed, loops_with_backward
from autopar.cost.ops import local_bytes
from autopar.ir import primitives
from autopar.ir.edit import substitute
from autopar.ir.program import Op, Program, Value, is_key
from autopar.ir.site import Phase, Site
from autopar.layout.dist_attr import OpDistAttr, TensorDistAttr

# A value that is this many times smaller than its segment's largest is not worth two copies.
_NEGLIGIBLE = 256


def offload_activations(program: Program) -> Program:
    """Copies what the backward jobs read of the forward jobs to the host, as soon as it is made."""
    chosen = {v for phase in loops_with_backward(program) for v in _saved(program, phase)}
    forward_reads = {v for op in program.ops if not op.site.has_backward for v in op.inputs}
    ops, env = list[Op](), dict[Value, Value]()
    for op in program.ops:
        if op.site.has_backward and not env.keys().isdisjoint(op.inputs):
            op = op.replace(inputs=substitute(op.inputs, env))
        own = [value for value in op.outputs if value in chosen]
        stacks = {*op.outputs[len(op.carries) :]} - forward_reads if op.name == "scan" else set()
        ops.append(_stacking_on_host(op, stacks.intersection(own)) if stacks and own else op)
        for value in (value for value in own if value not in stacks):
            ops.append(_offload(value, program.attrs[value], op))
            env[value] = ops[-1].outputs[0]
    return program.with_ops(ops)


def _saved(program: Program, phase: Phase) -> Iterable[Value]:
    """A loop's saved values, but for those from its last matmul on, which are needed at once."""
    forward, needed = forward_and_needed(program, phase)
    matmuls = [i for i, op in enumerate(forward) if primitives.has_matmul(op)]
    if matmuls:
        last = matmuls[-1]  # A scan is included: backward reads its early layers much later.
        forward = forward[: last + 1] if forward[last].name == "scan" else forward[:last]
    own = {primitives.OFFLOAD, primitives.MICRO_BATCH, *primitives.TRANSFERS}
    made = {value for op in forward if op.name not in own for value in op.outputs}
    attrs = program.attrs
    sizes = {
        value: local_bytes(value, attrs[value])
        for value in made.intersection(needed)
        if value.ndim and not is_key(value.dtype) and not attrs[value].partial
    }
    least = max(sizes.values(), default=0) / _NEGLIGIBLE
    return (value for value, size in sizes.items() if size > least)


def _offload(value: Value, attr: TensorDistAttr, like: Op) -> Op:
    op = Op(primitives.OFFLOAD, (value,), (value.like(),), origin=like.origin, site=like.site)
    return op.replace(dist_attr=OpDistAttr(attr.mesh, (attr,), (attr,)))


def _stacking_on_host(scan: Op, stacks: Collection[Value]) -> Op:
    """A scan that offloads each iteration's part of these results."""
    (body,), added = scan.regions, list[Op]()
    outputs = list(body.outputs)
    for j, inner in enumerate(body.outputs):
        made = body.producers.get(inner)
        is_offloaded = made is not None and made.name == primitives.OFFLOAD
        if scan.outputs[j] in stacks and inner in body.attrs and inner.ndim and not is_offloaded:
            like = scan.replace(site=Site(stage=scan.site.stage))
            added.append(_offload(inner, body.attrs[inner], like))
            outputs[j] = added[-1].outputs[0]
    return scan.replace(regions=(body.replace(ops=(*body.ops, *added), outputs=(*outputs,)),))
