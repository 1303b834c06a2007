"""Runs the user's function under JAX's tracing, and notes how to rebuild what it returns."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autopar.errors import AutoparError, LayoutError, UnsupportedError
from autopar.ir import compat
from autopar.ir.origin import line_of
from autopar.ir.program import Value
from autopar.ir.trace import Traced, trace
from autopar.layout.mesh import ProcessMesh
from autopar.rewrites.build import Rewrite, reporting
from autopar.tracing import trees
from autopar.tracing.call import Call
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


def trace_call(
    fn: Callable[..., Any],
    call: Call,
    values: Sequence[Value],
    mesh: ProcessMesh,
    asked: Sequence[Any] = (),
) -> tuple[Traced, Result]:
    """Traces `fn` on the arguments of `call`, at the types of `values`, with `asked` shardings."""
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
        for typing in typings(call, values, mesh, asked):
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
