"""Input-output aliasing: guesses which output is the new value of which input.

New weights, for example, then get the layout of the old ones.
"""

import collections
from collections.abc import Mapping, Sequence

from autopar.ir.boundary import Leaf
from autopar.ir.dataflow import dependents
from autopar.ir.primitives import ANNOTATE
from autopar.ir.program import Program, Value
from autopar.tracing.trees import Path


def alias_outputs(
    program: Program, leaves: Sequence[Leaf], state: Mapping[int, Path], results: Sequence[Path]
) -> tuple[int | None, ...]:
    """For each output, the index of the input that it replaces, or `None`.

    `state` has the path of each input that could be replaced, and `results` that of each output.
    """
    annotated: set[Value] = set()
    if not program.has_gradient:
        # Without gradients, `f(x)` is not an update of a bare array x unless x is donated, and an
        # output that follows from an annotation keeps the annotation's layout.
        state = {i: path for i, path in state.items() if len(path) > 1 or leaves[i].donated}
        annotated = dependents(
            program, [op.outputs[0] for op in program.ops if op.name == ANNOTATE]
        )
    inputs = {i: (path, program.inputs[i]) for i, path in state.items()}
    found = _match_by_path(inputs, list(zip(results, program.outputs, strict=True)))
    outputs = zip(program.outputs, found, strict=True)
    return tuple(None if value in annotated else old for value, old in outputs)


def _match_by_path(
    inputs: Mapping[int, tuple[Path, Value]], outputs: Sequence[tuple[Path, Value]]
) -> tuple[int | None, ...]:
    """Matches outputs to inputs of the same shape and dtype, longest common path suffix first.

    So "result.0.dense.kernel" matches "params.dense.kernel". A wrong guess costs a transfer, but
    never changes a result.
    """
    aliases: list[int | None] = [None] * len(outputs)
    free = dict(inputs)
    for length in range(max((len(path) for path, _ in outputs), default=0), -1, -1):
        by_suffix = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
        for i, (path, value) in free.items():
            # With no key in common, only a bare array is taken to be replaced.
            if len(path) >= length and (length or len(path) == 1):
                by_suffix[path[len(path) - length :], value.shape, value.dtype].append(i)
        for j, (path, value) in enumerate(outputs):
            candidates = by_suffix[path[len(path) - length :], value.shape, value.dtype]
            if aliases[j] is None and len(path) >= length and candidates:
                aliases[j] = old = candidates.popleft()
                del free[old]
    return tuple(aliases)
