"""Groups the ops of a laid-out program into job programs, each compiled once for one stage."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from autopar.ir import names
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.site import Site


@dataclasses.dataclass(frozen=True, eq=False)
class JobProgram:
    """What one stage runs between two transfers.

    Attributes:
        name: Such as `stage0.forward`, or `stage0.update2` for the stage's second of that kind.
            Those of the whole mesh begin with `stacks`.
        round: Outside the loops, the jobs of a round need nothing from each other.
        ops: All its ops, with the transfers that follow it and the micro-batch number.
        program: The part that is compiled. Its inputs and outputs are values of the whole program.
        donated: How many of its first inputs give their memory to its first outputs.
    """

    name: str
    site: Site
    round: int
    ops: tuple[Op, ...]
    program: Program
    donated: int = 0

    @functools.cached_property
    def transfers(self) -> list[Op]:
        return [op for op in self.ops if op.name in names.TRANSFERS]

    def label(self, micro_batch: int) -> str:
        """Its name in traces."""
        return f"{self.name} {micro_batch}" if self.site.in_loop else self.name


def make_jobs(program: Program, stages: int) -> list[JobProgram]:
    """The job programs, in an order in which they can run."""
    rounds = _rounds_left(program)
    groups = collections.defaultdict(list)
    for op in program.ops:
        groups[op.site, rounds[op]].append(op)
    exported = set(program.outputs)
    for ops in groups.values():
        made_here = {value for op in ops for value in op.outputs}
        for op in ops:
            exported.update(
                v for v in op.inputs if op.name in names.TRANSFERS or v not in made_here
            )

    jobs, seen = [], collections.Counter[str]()
    has_loop = any(site.in_loop for site, _ in groups)
    for key in sorted(groups, key=lambda key: _turn(*key)):
        site, ops = key[0], groups[key]
        compiled = _compiled_part(program, ops, exported)
        owner = f"stage{site.stage}" if site.stage < stages else "stacks"
        name = f"{owner}.{_kind_name(site, has_loop)}"
        seen[name] += bool(compiled.ops)
        name += str(seen[name]) if seen[name] > 1 else ""
        jobs.append(JobProgram(name, site, -key[1], tuple(ops), compiled))
    return jobs


def by_round(jobs: Iterable[JobProgram]) -> Iterator[tuple[tuple[int, int], list[JobProgram]]]:
    """Each phase and round with its jobs, which must be in the order of `make_jobs`."""
    groups = itertools.groupby(jobs, lambda job: (job.site.phase, job.round))
    return ((key, list(group)) for key, group in groups)


def _turn(site: Site, rounds_left: int) -> tuple[int, ...]:
    return site.phase, -rounds_left, site.kind, site.turn, site.stage


def _kind_name(site: Site, has_loop: bool) -> str:
    if site.in_loop:
        return site.kind.name.lower()
    return "update" if site.phase else "prepare" if has_loop else "step"


def _rounds_left(program: Program) -> dict[Op, int]:
    """How many rounds of transfers follow each op in its phase.

    An op outside the loops runs as late as it can, so that little is held between jobs.
    """
    rounds: dict[Op, int] = {}
    needed_with: dict[tuple[Value, int], int] = {}
    for op in reversed(program.ops):
        phase = op.site.phase
        waits = [needed_with[v, phase] for v in op.outputs if (v, phase) in needed_with]
        rounds[op] = (
            0 if op.site.in_loop or not waits else max(waits) + (op.name in names.TRANSFERS)
        )
        for value in op.inputs:
            needed_with[value, phase] = max(needed_with.get((value, phase), 0), rounds[op])
    return rounds


def _compiled_part(whole: Program, group: Sequence[Op], exported: set[Value]) -> Program:
    ops = tuple(op for op in group if op.name not in (*names.TRANSFERS, names.MICRO_BATCH))
    made = dict.fromkeys(value for op in ops for value in op.outputs)
    used = dict.fromkeys(value for op in ops for value in op.inputs)
    inputs = tuple(v for v in used if v not in made and not isinstance(v, Constant))
    outputs = tuple(value for value in made if value in exported)
    return Program(inputs, ops, outputs, tuple(whole.attrs[value] for value in inputs))
