"""Chooses what each stage keeps from forward to backward, and recomputes the rest."""

import collections
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from autopar.cost.ops import local_bytes
from autopar.ir import names
from autopar.ir.edit import clone, prune, substitute
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import JobKind
from autopar.resharding.search import Move

# Each kept array costs dispatch time and an allocation, whatever its size.
_ARRAY_OVERHEAD_BYTES = 1024
_SOURCE, _SINK, _UNLIMITED = 0, 1, 2**30


def fuse_jobs(program: Program, stages: Collection[int]) -> Program:
    """Moves the forward ops of `stages` into their backward jobs, where nothing need be kept."""
    backward = {op.site for op in program.ops if op.site.is_backward and op.site.stage in stages}
    fused = {site._replace(kind=JobKind.FORWARD): site for site in backward}
    ops = [op.replace(site=fused[op.site]) if op.site in fused else op for op in program.ops]
    return program.replace(ops=tuple(ops))


def choose_residuals(program: Program) -> Program:
    """Keeps the fewest bytes from which cheap ops can give all that the backward jobs read."""
    forward = {
        value: op
        for op in program.ops
        if op.site.in_loop and not op.site.is_backward and op.name not in names.MERGES
        for value in op.outputs
    }
    needed = [v for op in program.ops if op.site.is_backward for v in op.inputs if v in forward]
    if not needed:
        return program
    kept = _minimum_cut(program, forward, dict.fromkeys(needed))
    position = {op: i for i, op in enumerate(program.ops)}
    ops: list[Op] = []
    recomputed: dict[Value, Value] = {}
    for op in program.ops:
        if op.site.is_backward:
            # Recompute just before the first use, so that results are not held for long.
            missing, pending = set(), list(op.inputs)
            while pending:
                value = pending.pop()
                producer = forward.get(value)
                if producer and not (value in kept or value in recomputed or producer in missing):
                    missing.add(producer)
                    pending += producer.inputs
            for earlier in sorted(missing, key=position.__getitem__):
                ops.append(clone(earlier, substitute(earlier.inputs, recomputed), site=op.site))
                recomputed.update(zip(earlier.outputs, ops[-1].outputs, strict=True))
            op = op.replace(inputs=substitute(op.inputs, recomputed))
        ops.append(op)
    return prune(program.replace(ops=tuple(ops)))


def _is_cheap(op: Op) -> bool:
    if op.name == names.RESHARD:
        return not Move.of(op).sent(op.inputs[0].shape)
    return op.name in names.CHEAP


def _minimum_cut(
    program: Program, forward: Mapping[Value, Op], needed: Iterable[Value]
) -> set[Value]:
    """The values to keep. Weights are not among `forward`, so they cost nothing to read again."""
    from scipy import sparse

    # A value is an edge from node 2i to node 2i + 1, and cutting that edge keeps the value.
    node: dict[Value, int] = collections.defaultdict(lambda: 2 * len(node) + 2)
    links = {(node[value] + 1, _SINK) for value in needed}
    pending = list(node)
    while pending:
        value = pending.pop()
        if not _is_cheap(forward[value]):
            links.add((_SOURCE, node[value]))
            continue
        for operand in forward[value].inputs:
            if operand in forward:
                pending += [] if operand in node else [operand]
                links.add((node[operand] + 1, node[value]))
    sizes = np.array([local_bytes(v, program.attrs[v]) + _ARRAY_OVERHEAD_BYTES for v in node])
    units = np.ceil(sizes / max(1, 2 * sizes.sum() / _UNLIMITED))  # The solver counts in int32.
    edges = [*((n, n + 1) for n in node.values()), *links]
    capacities = np.concatenate([units, np.full(len(links), _UNLIMITED)]).astype(np.int32)
    count = 2 * len(node) + 2
    graph = sparse.csr_array((capacities, np.array(edges, np.int32).T), shape=(count, count))
    spare = (graph - sparse.csgraph.maximum_flow(graph, _SOURCE, _SINK).flow) > 0
    # Of all the minimum cuts, the one nearest the sink recomputes least.
    late = set(sparse.csgraph.breadth_first_order(spare.T, _SINK, return_predecessors=False))
    return {value for value, n in node.items() if n not in late and n + 1 in late}
