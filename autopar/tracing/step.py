"""Traces the user's function for one call, and describes its arguments and results."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.dtypes import float0

from autopar.errors import AutoparError, CouplingError, LayoutError, UnsupportedError
from autopar.ir import compat
from autopar.ir.boundary import Boundary, Leaf
from autopar.ir.dataflow import use_counts
from autopar.ir.edit import prune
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
from autopar.tracing.jit_options import spread
from autopar.tracing.request import Request
from autopar.tracing.shardings import arriving_split, as_sharding, given_constraint, match_shardings
from autopar.tracing.trees import Path, Structure
from autopar.tracing.types import Typing, auto_mesh, typed_mesh, typings


@dataclasses.dataclass(frozen=True)
class Result:
    """How to rebuild the user's return value from a program's outputs.

    Attributes:
        paths: The path of each output, including those for refs and effects, which come last.
        unchanged: For each array of the structure, the index of the argument leaf that it still is,
            or `None` if it is the next output. So NNX state that a step only reads is neither
            copied nor donated.
        rewrites: What a build strategy matched while the function ran.
        fetches_itself: Whether the function itself moves arguments from host memory to the device
            before it mixes them with others, as `jax.jit` demands. If not, the outputs that replace
            those arguments go back to host memory.
        changed: An NNX argument that the function changes and returns, as steps for `jax.jit` do,
            if the user did not say whether it is to change in place.
    """

    structure: Structure
    paths: tuple[Path, ...]
    unchanged: tuple[int | None, ...]
    rewrites: tuple[Rewrite, ...] = ()
    fetches_itself: bool = True
    changed: str = ""

    def leaves(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        """The arrays of the return value: the outputs, with the unchanged arguments among them."""
        fresh = iter(outputs)
        return [next(fresh) if i is None else arguments[i] for i in self.unchanged]


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A step as one device would run it.

    `retrace` traces it again at the size of one micro-batch, which `exact=False` needs. `refs` has
    the positions of the arguments' leaves that are a `jax.Ref`.
    """

    traced: Traced
    boundary: Boundary
    result: Result
    micro_batches: int
    replicas: int
    arguments: Structure
    retrace: Callable[[], "TracedStep"] | None = None
    refs: frozenset[int] = frozenset()

    @functools.cached_property
    def is_wide(self) -> bool:
        """Whether the program has 64-bit values."""
        return is_wide(self.traced.program)

    def require_pure(self, subject: str) -> None:
        """Raises if the function has refs or effects, which only a plain call of a step serves."""
        has_refs = self.refs or any(isinstance(x, jax.Ref) for x in self.traced.captured)
        if has_refs or self.traced.effects:
            what = "uses a jax.Ref" if has_refs else "prints, calls back or checks values"
            raise UnsupportedError(
                f"The function {what}, which {subject} cannot do. Pass and return those values."
            )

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

    asked = _in_shardings(request, call)
    shardings = [
        x or getattr(leaf, "sharding", None) for x, leaf in zip(asked, call.leaves, strict=True)
    ]
    arrived: dict[int, Constraint | None] = {}
    for i, value in enumerate(values):
        if call.owner(i).holds_examples and not constraints[i]:
            constraints[i] = arrived[i] = arriving_split(shardings[i], value.ndim, mesh)
        if is_micro and call.owner(i).holds_examples:
            values[i] = value.like((value.shape[0] // count, *value.shape[1:]))
    if known:
        traced, result = known.traced, known.result
    else:
        traced, result = trace_call(request.fn, call, values, mesh)
    unchanged, on_host = set(result.unchanged), set(call.on_host)
    read = use_counts(prune(traced.program)) if request.jit.keep_unused else {}
    leaves = []
    state: dict[int, Path] = {}
    for i, ((path, value), constraint) in enumerate(zip(arrays, constraints, strict=True)):
        owner, box = call.owner(i), None if asked[i] else call.paths.boxes[i]
        if owner.holds_examples:
            constraint = split_examples(constraint, value, mesh, axes)
        else:
            constraint = constraint or given_constraint(shardings[i], box, value.ndim)
            if i in traced.written or (i not in unchanged and i not in call.refs):
                state[i] = call.paths.arrays[i]
        # What the step gets of a ref is a copy.
        donated = i in traced.written if i in call.refs else owner.is_donated and i not in unchanged
        leaf = Leaf(path, owner.holds_examples, donated, constraint, is_on_host=i in on_host)
        if request.jit.keep_unused and value not in read:
            leaf = dataclasses.replace(leaf, is_everywhere=True)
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
    return TracedStep(
        traced, boundary, result, count, replicas, call.structure, retrace, frozenset(call.refs)
    )


def _in_shardings(request: Request, call: Call) -> list[Any]:
    names = [x.name for x in call.arguments if not x.is_static and not x.is_keyword]
    found = spread("in_shardings", request.jit.in_shardings, names, call.paths.arrays)
    return [
        as_sharding(x, request.mesh, call.path(i), call.types[i][0]) for i, x in enumerate(found)
    ]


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
            outputs, structure, _ = trees.flatten(returned, objects, True, call.flattening)
            changed = trees.changed_object(returned, objects, leaves)
        paths = trees.find_paths(returned, ["result"], structure, outputs, call.paths.objects)
        nnx_state = range(call.structure.plain_count, len(leaves))
        before = {(call.paths.arrays[i], id(leaves[i])): i for i in nnx_state}
        unchanged = [before.get((p, id(x))) for p, x in zip(paths.arrays, outputs, strict=True)]
        fresh = [i for i, same in enumerate(unchanged) if same is None]
        fresh_paths = tuple(paths.arrays[i] for i in fresh)
        result = Result(structure, fresh_paths, tuple(unchanged), tuple(rewrites))
        if changed is not None and call.flattening.mutates is None:
            result = dataclasses.replace(result, changed=".".join(call.paths.objects[changed]))
        results.append(result)
        return [outputs[i] for i in fresh]

    def traced_as(typing: Typing) -> Traced:
        # Without a mesh, Flax leaves its sharding metadata alone, as under `jax.jit`. So the step's
        # own axes are supplied only if the function fails for lack of a mesh.
        try:
            return trace(flat, values, typing.ambient, typing.types)
        except RuntimeError as error:
            if not compat.asks_for_mesh(error):
                raise
            return trace(flat, values, auto_mesh(dict.fromkeys(mesh.dim_names, 1)), typing.types)

    errors = []
    with _explaining_axes():
        for typing in typings(call, values, mesh):
            try:
                traced = traced_as(typing)
            except AutoparError:
                raise
            except Exception as error:  # JAX's errors of typing have no base class in common.
                errors.append((typing.is_on_host, error))
                continue
            fetches = typing.is_on_host or not call.on_host
            result = dataclasses.replace(results.pop(), fetches_itself=fetches)
            return _on_own_devices(traced, call, mesh), _with_hidden_outputs(result, traced, call)
        raise min(errors, key=lambda found: found[0])[1]


def _on_own_devices(traced: Traced, call: Call, mesh: ProcessMesh) -> Traced:
    """Puts the shardings of the types, which are abstract, on the script's own mesh."""
    own, types = typed_mesh(call, mesh), traced.shardings
    if not types:
        return traced

    def placed(x: Any) -> Any:
        return x.update(mesh=own) if x and own is not None and x.mesh == own.abstract_mesh else None

    outputs = [*map(placed, types.outputs)]
    outputs += [None] * (len(traced.program.outputs) - len(outputs))
    types = types._replace(inputs=[*map(placed, types.inputs)], outputs=outputs)
    return dataclasses.replace(traced, shardings=types)


def _with_hidden_outputs(result: Result, traced: Traced, call: Call) -> Result:
    """Adds the paths of the outputs that the caller does not get: for refs, and for effects."""
    known = call.paths.arrays
    paths = [
        *result.paths,
        *(
            known[i] if i < len(known) else ("<closed over>", str(i - len(known)))
            for i in traced.written
        ),
    ]
    paths += [("<printed>", str(j)) for j in range(len(traced.program.outputs) - len(paths))]
    return dataclasses.replace(result, paths=tuple(paths))


@contextlib.contextmanager
def _explaining_axes() -> Iterator[None]:
    """JAX checks the axes of constraints and collectives first. This converts its errors."""
    try:
        yield
    except Exception as error:
        if axis := compat.unbound_axis(error):
            raise UnsupportedError(
                f"{line_of(error)}: the step uses the axis {axis} of a pmap or shard_map around "
                "it. ap.parallelize takes the step of one device on the whole batch. Delete its "
                "pmean and psum of the loss and gradients, any axis_name, the replication of the "
                "state, and the batch's leading dimension of devices."
            ) from error
        if not compat.rejects_spec(error):
            raise
        raise LayoutError(f"{line_of(error)}: {error}") from error
