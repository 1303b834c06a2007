"""Groups the ops of a laid-out program into job programs, each compiled once for one stage."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from autopar.ir import names
from autopar.ir.program import Constant, Op, Program, Site, Value
from autopar.layout.dist_attr import OpDistAttr, attr_of
from autopar.resharding.shards import neutral


@dataclasses.dataclass(frozen=True, eq=False)
class JobProgram:
    """What one stage runs between two transfers.

    Attributes:
        ops: All its ops, with the transfers and the counters.
        program: The part that is compiled. Its inputs and outputs are values of the whole program.
        transfers: The reshards that send its results, or what its stage holds, to other stages.
        carries: For each result that builds up over the micro-batches, the input that it updates.
        counters: The inputs that are the number of the micro-batch.
    """

    site: Site
    ops: tuple[Op, ...]
    program: Program
    transfers: tuple[Op, ...]
    carries: Mapping[Value, Value]
    counters: frozenset[Value]


def is_transfer(op: Op) -> bool:
    """Whether the op moves a value from its own stage to another."""
    return op.name == names.RESHARD and "to" in op.params


def make_jobs(program: Program) -> list[JobProgram]:
    """The job programs, by phase, and within a phase in an order in which they can run."""
    program = program.replace(ops=tuple(_with_carries(program.ops)))
    rounds = _rounds_left(program)
    groups = collections.defaultdict(list)
    for op in program.ops:
        groups[op.site, rounds[op]].append(op)
    exported = set(program.outputs)
    for ops in groups.values():
        made_here = {value for op in ops if op.name != names.MICRO_BATCH for value in op.outputs}
        exported.update(v for op in ops for v in op.inputs if is_transfer(op) or v not in made_here)
    order = sorted(groups, key=lambda key: _turn(*key))
    return [_job(program, key[0], groups[key], exported) for key in order]


def _turn(site: Site, rounds_left: int) -> tuple[int, ...]:
    return site.phase, -rounds_left, site.backward, -site.stage if site.backward else site.stage


def _with_carries(ops: Sequence[Op]) -> Iterator[Op]:
    """Gives each merge the running value as an operand, and `collect` the micro-batch number."""
    for op in ops:
        if op.name not in names.MERGES:
            yield op
            continue
        (total,), (attr,), mesh = op.outputs, op.dist.results, op.dist.mesh
        kind = op.params.get("kind")
        start = {"value": neutral(kind, total.dtype) if kind in ("max", "min") else 0}
        before = Site(op.site.phase - 1, op.site.stage)
        extra = [(names.FULL, total.like(), attr, start, before)]
        if op.name == names.COLLECT:
            extra.append((names.MICRO_BATCH, names.counter(), attr_of(mesh, 0), {}, op.site))
        for name, value, layout, params, site in extra:
            dist = OpDistAttr(mesh, (), (layout,))
            yield Op(name, (), (value,), params, origin=op.origin, site=site, dist_attr=dist)
            dist = dataclasses.replace(op.dist, operands=(*op.dist.operands, layout))
            op = op.replace(inputs=(*op.inputs, value), dist_attr=dist)
        yield op


def _rounds_left(program: Program) -> dict[Op, int]:
    """Runs each op outside the loops as late as it can, so that little is held between jobs."""
    rounds: dict[Op, int] = {}
    needed_with: dict[tuple[Value, int], int] = {}
    for op in reversed(program.ops):
        phase = op.site.phase
        waits = [needed_with[v, phase] for v in op.outputs if (v, phase) in needed_with]
        rounds[op] = 0 if op.site.in_loop or not waits else max(waits) + is_transfer(op)
        for value in op.inputs:
            needed_with[value, phase] = max(needed_with.get((value, phase), 0), rounds[op])
    return rounds


def _job(whole: Program, site: Site, group: Sequence[Op], exported: set[Value]) -> JobProgram:
    ops = tuple(op for op in group if not is_transfer(op) and op.name != names.MICRO_BATCH)
    made = dict.fromkeys(value for op in ops for value in op.outputs)
    used = dict.fromkeys(value for op in ops for value in op.inputs)
    inputs = tuple(v for v in used if v not in made and not isinstance(v, Constant))
    outputs = tuple(value for value in made if value in exported)
    program = Program(inputs, ops, outputs, tuple(whole.attrs[value] for value in inputs))
    carries = {op.outputs[0]: op.inputs[1] for op in ops if op.name in names.MERGES}
    producers = whole.producers
    counters = {v for v in inputs if v in producers and producers[v].name == names.MICRO_BATCH}
    transfers = tuple(filter(is_transfer, group))
    return JobProgram(site, tuple(group), program, transfers, carries, frozenset(counters))
