"""Implements `Strategy.offload`: marks saved activations, and updates one weight after another.

`host_memory.py` then adds the copies back to the devices.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence

from autopar.compiler.remat.residuals import forward_and_needed, loops_with_backward
from autopar.cost.ops import local_bytes
from autopar.ir import primitives
from autopar.ir.dataflow import ancestors
from autopar.ir.edit import substitute
from autopar.ir.origin import Role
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


def weight_by_weight(program: Program, state: Collection[Value]) -> Program:
    """Reorders the ops that depend on `state`, so that each weight is updated before the next.

    An optimizer makes all the first moments and then all the second ones, and so would need all of
    its state on the device at once. Each update follows its gradient directly, which frees the
    gradient and lets the copies overlap the rest of the backward pass.
    """
    sources: dict[Value, tuple[Value, ...]] = {value: (value,) for value in state}
    for op in program.ops:
        found = tuple(dict.fromkeys(x for value in op.inputs for x in sources.get(value, ())))
        sources.update(dict.fromkeys(op.outputs, found) if found else {})
    earliest = _earliest(program, sources)
    results = [
        (earliest[program.producers[value]], sources[value])
        for value in program.outputs
        if value in sources and value in program.producers
    ]
    rank = {value: i for i, value in enumerate(_together(results))}

    def turn(op: Op) -> int:
        own = () if op.site.in_loop else sources.get(op.outputs[0], ())
        return max((rank.get(value, 0) for value in own), default=-1)

    # An array's turn starts when a result can be made from it, and after the turns before it.
    turns, starts = {op: turn(op) for op in program.ops}, [0] * (len(rank) + 1)
    for position, read in sorted(results, key=lambda result: -result[0]):
        for value in read:
            starts[rank[value]] = position
    for op in (op for op in program.ops if turns[op] >= 0):
        starts[turns[op]] = max(starts[turns[op]], earliest[op])
    starts = list(itertools.accumulate(starts, max))

    def place(op: Op) -> tuple[Phase, int, int]:
        return op.site.phase, earliest[op] if turns[op] < 0 else starts[turns[op]], turns[op]

    return program.with_ops(sorted(program.ops, key=place))


def _earliest(program: Program, updates: Collection[Value]) -> dict[Op, int]:
    """Each op's position, once the optimizer's ops have moved up to their last operand."""
    last = max((i for i, op in enumerate(program.ops) if op.role is Role.BACKWARD), default=None)
    tail = [op for op in program.ops[last + 1 :] if not op.site.in_loop] if last else []
    optimizer = ancestors(tail, lambda op: op.outputs[0] in updates)
    found: dict[Op, int] = {}
    for i, op in enumerate(program.ops):
        made = (found[program.producers[v]] for v in op.inputs if v in program.producers)
        found[op] = max(made, default=0) if op in optimizer else i
    return found


def _together(results: Sequence[tuple[int, Sequence[Value]]]) -> list[Value]:
    """Orders the state so that the arrays that one result reads are next to each other.

    Each result is given as its position and the arrays that it reads. Those that read few come
    first: a new weight joins its own moments, and only then a global norm joins all the weights.
    """
    group_of: dict[Value, tuple[int, tuple[Value, ...]]] = {}

    def joined(groups: Iterable[tuple[int, tuple[Value, ...]]]) -> tuple[Value, ...]:
        by_position = sorted(dict.fromkeys(groups), key=lambda group: group[0])
        return tuple(value for _, values in by_position for value in values)

    for position, read in sorted(results, key=lambda result: len(result[1])):
        values = joined(group_of.get(value, (position, (value,))) for value in read)
        group_of.update(dict.fromkeys(values, (position, values)))
    return list(joined(group_of.values()))
