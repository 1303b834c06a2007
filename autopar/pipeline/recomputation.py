"""Places the ops that `jax.checkpoint` repeats, so that a cut may run through a checkpoint."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from autopar.ir import names
from autopar.ir.edit import clone
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site
from autopar.ir.twins import find_twins


class Recomputation:
    """The recomputed ops among those of the given loops. Each segment repeats only its own.

    Attributes:
        ops: Those that only the rest of their loop's backward pass reads.
        twins: The forward value that a recomputed one is equal to.
    """

    def __init__(self, program: Program, loops: Iterable[Sequence[Op]]) -> None:
        self.program, self.ops = program, set[Op]()
        tied = {op for ops in loops for op in ops if op.name not in names.MERGES}
        leaving = set(program.outputs)
        for op in reversed(program.ops):
            if op in tied and op.origin.is_recomputed and leaving.isdisjoint(op.outputs):
                self.ops.add(op)
            elif op not in tied or op.origin.is_recomputed:
                leaving.update(op.inputs)
        self.twins = find_twins(program) if self.ops else {}

    def copy_to_users(self, sites: Mapping[Op, Site]) -> tuple[Program, dict[Op, Site]]:
        """Recomputes in each user's job, starting from what the forward pass sent it."""
        if not self.ops:
            return self.program, dict(sites)
        producers = self.program.producers

        def source(value: Value, site: Site) -> Value:
            has_twin = value in self.twins and producers[value] in self.ops
            made = sites.get(producers[self.twins[value]]) if has_twin else None
            if made is None or made.phase != site.phase or made.is_backward:
                return value
            return value if made.segment == site.segment else self.twins[value]

        runs: dict[Op, set[Site]] = collections.defaultdict(set)
        for op in reversed(self.program.ops):
            for site in [sites[op]] if op in sites else runs.get(op, ()):
                for value in op.inputs:
                    if producers.get(source(value, site)) in self.ops:
                        runs[producers[value]].add(site)
        ops, placed, copies = [], {}, dict[tuple[Value, Site], Value]()
        for op in self.program.ops:
            if op not in sites and op not in self.ops:
                ops.append(op)
            for site in [sites[op]] if op in sites else sorted(runs.get(op, ())):
                inputs = tuple(copies.get((v, site)) or source(v, site) for v in op.inputs)
                ops.append(op.replace(inputs=inputs) if op in sites else clone(op, inputs))
                placed[ops[-1]] = site
                if op not in sites:
                    pairs = zip(op.outputs, ops[-1].outputs, strict=True)
                    copies.update(((value, site), copy) for value, copy in pairs)
        return self.program.replace(ops=tuple(ops)), placed
