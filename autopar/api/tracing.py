"""Traces the user's function for one call, and describes its arguments and results."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.dtypes import float0

from autopar.api import trees
from autopar.api.batch import count_micro_batches, split_examples
from autopar.api.call import Call
from autopar.api.pairing import pair_outputs
from autopar.api.shardings import Sharding, match_shardings
from autopar.api.trees import Path, Structure
from autopar.errors import UnsupportedError
from autopar.ir.trace import Traced, trace
from autopar.layout.mesh import ProcessMesh
from autopar.pipeline.boundary import Boundary, Leaf
from autopar.strategy import Strategy


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user gave `parallelize`."""

    fn: Callable[..., Any]
    mesh: ProcessMesh
    strategy: Strategy
    shardings: Mapping[str, Sharding]


@dataclasses.dataclass(frozen=True)
class Result:
    """How a program's outputs become what the user's function returned.

    Attributes:
        paths: The path of each output.
        unchanged: For each array of the structure, the argument that it still is, or `None` if it
            is the next output. NNX state that a step only reads is neither copied nor donated.
    """

    structure: Structure
    paths: tuple[Path, ...]
    unchanged: tuple[int | None, ...]

    def leaves(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        fresh = iter(outputs)
        return [next(fresh) if i is None else arguments[i] for i in self.unchanged]


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A step as one device would run it."""

    traced: Traced
    boundary: Boundary
    result: Result
    micro_batches: int


def trace_step(request: Request, call: Call) -> TracedStep:
    """Checks the arguments, then traces the function."""
    mesh, values = request.mesh, call.values()
    arrays = [(call.path(i), value) for i, value in enumerate(values)]
    batch = [array for i, array in enumerate(arrays) if call.owner(i).holds_examples]
    count = count_micro_batches(batch, mesh, request.strategy.pipeline)
    pins = match_shardings(arrays, request.shardings, mesh)

    traced, result = _trace_call(request.fn, call)
    unchanged = set(result.unchanged)
    leaves, state = [], {}
    for i, ((path, value), pin) in enumerate(zip(arrays, pins, strict=True)):
        owner = call.owner(i)
        if owner.holds_examples:
            pin = split_examples(pin, value, mesh)
        elif i not in unchanged:
            state[i] = call.paths.arrays[i], value
        leaves.append(
            Leaf(path, owner.holds_examples, owner.is_donated and i not in unchanged, pin)
        )
    leaves += [Leaf(f"<closed over>.{i}") for i in range(len(traced.captured))]
    outputs = list(zip(result.paths, traced.program.outputs, strict=True))
    for keys, value in outputs:
        if value.dtype == float0:
            raise UnsupportedError(
                f"{'.'.join(keys)} is the gradient of an integer, which holds no data. Leave it "
                "out of the result."
            )
    return TracedStep(traced, Boundary(tuple(leaves), pair_outputs(state, outputs)), result, count)


def _trace_call(fn: Callable[..., Any], call: Call) -> tuple[Traced, Result]:
    results = []

    def flat(*leaves: Any) -> list[Any]:
        with trees.tracking_objects():
            dynamic, objects = call.structure.build(leaves, inner=True)
            given = list(zip(call.arguments, call.with_static(dynamic), strict=True))
            args = [value for argument, value in given if not argument.is_keyword]
            kwargs = {argument.name: value for argument, value in given if argument.is_keyword}
            returned = (fn(*args, **kwargs),)
            outputs, structure, _ = trees.flatten(returned, objects)
        paths = trees.find_paths(returned, ["result"], structure, outputs, call.paths.objects)
        nnx_state = range(call.structure.plain_count, len(leaves))
        before = {(call.paths.arrays[i], id(leaves[i])): i for i in nnx_state}
        unchanged = [before.get((p, id(x))) for p, x in zip(paths.arrays, outputs, strict=True)]
        fresh = [i for i, same in enumerate(unchanged) if same is None]
        results.append(Result(structure, tuple(paths.arrays[i] for i in fresh), tuple(unchanged)))
        return [outputs[i] for i in fresh]

    traced = trace(flat, call.values())
    return traced, results.pop()
