"""Traces the user's function for one call, and describes its arguments and results."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.dtypes import float0
from jax.sharding import AbstractMesh, AxisType

from autopar.errors import CouplingError, LayoutError, UnsupportedError
from autopar.ir import compat
from autopar.ir.boundary import Boundary, Leaf
from autopar.ir.origin import line_of
from autopar.ir.program import Value
from autopar.ir.settings import is_wide
from autopar.ir.trace import Traced, trace
from autopar.layout.constraint import Constraint
from autopar.layout.mesh import ProcessMesh
from autopar.rewrites.build import Rewrite, reporting
from autopar.tracing import trees
from autopar.tracing.aliasing import alias_outputs
from autopar.tracing.batch import (
    count_micro_batches,
    count_replicas,
    example_axes,
    fit_micro_batches,
    split_examples,
)
from autopar.tracing.call import Call
from autopar.tracing.request import Request
from autopar.tracing.shardings import arriving_split, given_constraint, match_shardings
from autopar.tracing.trees import Path, Structure


@dataclasses.dataclass(frozen=True)
class Result:
    """How to rebuild the user's return value from a program's outputs.

    Attributes:
        paths: The path of each output.
        unchanged: For each array of the structure, the index of the argument leaf that it still is,
            or `None` if it is the next output. So NNX state that a step only reads is neither
            copied nor donated.
        rewrites: What a build strategy matched while the function ran.
        fetches_itself: Whether the function itself moves arguments from host memory to the device
            before it mixes them with others, as `jax.jit` demands. If not, the outputs that replace
            those arguments go back to host memory.
    """

    structure: Structure
    paths: tuple[Path, ...]
    unchanged: tuple[int | None, ...]
    rewrites: tuple[Rewrite, ...] = ()
    fetches_itself: bool = True

    def leaves(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        """The arrays of the return value: the outputs, with the unchanged arguments among them."""
        fresh = iter(outputs)
        return [next(fresh) if i is None else arguments[i] for i in self.unchanged]


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A step as one device would run it.

    `retrace` traces it again at the size of one micro-batch, which `exact=False` needs.
    """

    traced: Traced
    boundary: Boundary
    result: Result
    micro_batches: int
    replicas: int
    arguments: Structure
    retrace: Callable[[], "TracedStep"] | None = None

    @functools.cached_property
    def is_wide(self) -> bool:
        """Whether the program has 64-bit values."""
        return is_wide(self.traced.program)

    def edited(self, edit: Callable[["TracedStep"], "TracedStep"]) -> "TracedStep":
        """The step after `edit`. The result of its `retrace` gets the same edit."""
        retrace = self.retrace
        return dataclasses.replace(edit(self), retrace=retrace and (lambda: retrace().edited(edit)))


Tracer = Callable[[Request], TracedStep]
"""Returns one call's traced step under any request, since the planner tries several."""


def tracer(call: Call, edit: Callable[[TracedStep], TracedStep] | None = None) -> Tracer:
    """A `Tracer` that runs the user's function only once, and applies `edit` to each step."""
    known = None

    def trace(request: Request) -> TracedStep:
        nonlocal known
        known = trace_step(request, call, known=known)
        return known.edited(edit) if edit else known

    return trace


def trace_step(
    request: Request, call: Call, is_micro: bool = False, known: TracedStep | None = None
) -> TracedStep:
    """Checks the arguments, traces the function, and describes its inputs and outputs.

    With `is_micro`, the trace is for one micro-batch. `known` is this call's step under another
    request, whose program is reused instead of tracing again.
    """
    mesh, values = request.mesh, call.values()
    arrays = [(call.path(i), value) for i, value in enumerate(values)]
    batch = [array for i, array in enumerate(arrays) if call.owner(i).holds_examples]
    counting = fit_micro_batches if request.takes_any_size else count_micro_batches
    count = counting(batch, mesh, request.strategy.pipeline)
    axes = example_axes(batch, mesh, count)
    constraints = match_shardings(arrays, request.shardings, mesh)

    arrived: dict[int, Constraint | None] = {}
    for i, value in enumerate(values):
        if call.owner(i).holds_examples and not constraints[i]:
            constraints[i] = arrived[i] = arriving_split(call.leaves[i], value.ndim, mesh)
        if is_micro and call.owner(i).holds_examples:
            values[i] = value.like((value.shape[0] // count, *value.shape[1:]))
    if known:
        traced, result = known.traced, known.result
    else:
        traced, result = trace_call(request.fn, call, values, mesh)
    unchanged, on_host = set(result.unchanged), set(call.on_host)
    leaves = []
    state: dict[int, Path] = {}
    for i, ((path, value), constraint) in enumerate(zip(arrays, constraints, strict=True)):
        owner, box = call.owner(i), call.paths.boxes[i]
        if owner.holds_examples:
            constraint = split_examples(constraint, value, mesh, axes)
        else:
            constraint = constraint or given_constraint(call.leaves[i], box, value.ndim)
            if i not in unchanged:
                state[i] = call.paths.arrays[i]
        donated = owner.is_donated and i not in unchanged
        leaf = Leaf(path, owner.holds_examples, donated, constraint, is_on_host=i in on_host)
        leaves.append(leaf)
    leaves += captured_leaves(traced.captured)
    for keys, value in zip(result.paths, traced.program.outputs, strict=True):
        if value.dtype == float0:
            raise UnsupportedError(
                f"{'.'.join(keys)} is the gradient of an integer, which holds no data. Leave it "
                "out of the result."
            )
    aliases = alias_outputs(traced.program, leaves, state, result.paths)
    host_outputs = traced.on_host
    if not result.fetches_itself:
        host_outputs |= {j for j, old in enumerate(aliases) if old in on_host}
    boundary = Boundary(tuple(leaves), aliases, on_host=host_outputs)
    retrace = functools.partial(_retrace, request, call, result)
    replicas = count_replicas(batch, mesh, count, axes, arrived.values())
    return TracedStep(traced, boundary, result, count, replicas, call.structure, retrace)


def captured_leaves(captured: Sequence[Any]) -> list[Leaf]:
    """The boundary's leaves for the arrays that the function closes over."""
    return [Leaf(f"<closed over>.{i}", is_captured=True) for i in range(len(captured))]


def _retrace(request: Request, call: Call, whole: Result) -> TracedStep:
    """Traces for one micro-batch. Raises unless the result has the same paths as the `whole`."""
    problem = "exact=False traces the step for one micro-batch, and there"
    try:
        step = trace_step(request, call, is_micro=True)
    except (TypeError, ValueError) as error:
        raise CouplingError(
            f"{line_of(error)}: {problem} it fails: {error} Take the batch size from the batch."
        ) from error
    if step.result.paths != whole.paths:
        raise CouplingError(f"{problem} it returns another pytree. Return arrays of examples.")
    return step


def trace_call(
    fn: Callable[..., Any], call: Call, values: Sequence[Value], mesh: ProcessMesh
) -> tuple[Traced, Result]:
    """Traces `fn` on the arguments of `call`, at the types of `values`."""
    results = []

    def flat(*leaves: Any) -> list[Any]:
        with trees.tracking_objects():
            dynamic, objects = call.structure.build(leaves, inner=True)
            given = list(zip(call.arguments, call.with_static(dynamic), strict=True))
            args = [value for argument, value in given if not argument.is_keyword]
            kwargs = {argument.name: value for argument, value in given if argument.is_keyword}
            with reporting() as rewrites:
                returned = (fn(*args, **kwargs),)
            outputs, structure, _ = trees.flatten(returned, objects, tracks=True)
        paths = trees.find_paths(returned, ["result"], structure, outputs, call.paths.objects)
        nnx_state = range(call.structure.plain_count, len(leaves))
        before = {(call.paths.arrays[i], id(leaves[i])): i for i in nnx_state}
        unchanged = [before.get((p, id(x))) for p, x in zip(paths.arrays, outputs, strict=True)]
        fresh = [i for i, same in enumerate(unchanged) if same is None]
        fresh_paths = tuple(paths.arrays[i] for i in fresh)
        results.append(Result(structure, fresh_paths, tuple(unchanged), tuple(rewrites)))
        return [outputs[i] for i in fresh]

    # An ambient mesh gets Auto axes, since Explicit ones would leak into the traced types. Without
    # a mesh, Flax leaves its sharding metadata alone, as under `jax.jit`. So the step's own axes
    # are supplied only if the function fails for lack of a mesh.
    ambient = jax.sharding.get_abstract_mesh()

    def traced_with(on_host: Sequence[int]) -> Traced:
        try:
            return trace(
                flat, values, None if ambient.empty else _auto_mesh(ambient.shape), on_host
            )
        except RuntimeError as error:
            if not compat.asks_for_mesh(error):
                raise
            return trace(flat, values, _auto_mesh(dict.fromkeys(mesh.dim_names, 1)), on_host)

    with _bad_specs_as_layout_errors():
        if call.on_host:
            # This fails if the function mixes host and device arrays. An error with another cause
            # is raised again by the trace below.
            with contextlib.suppress(TypeError, ValueError):
                return traced_with(call.on_host), results.pop()
        traced = traced_with(())
    return traced, dataclasses.replace(results.pop(), fetches_itself=not call.on_host)


@contextlib.contextmanager
def _bad_specs_as_layout_errors() -> Iterator[None]:
    """JAX checks a sharding constraint's axes before autopar does. This converts its error."""
    try:
        yield
    except Exception as error:
        if not compat.rejects_spec(error):
            raise
        raise LayoutError(f"{line_of(error)}: {error}") from error


def _auto_mesh(sizes: Mapping[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
