"""`export`: a step, or a generator, as a folder that runs without its source."""

import contextlib
import dataclasses
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from autopar.api.parallelize import Step, core_of, parallelize
from autopar.checkpoints.paths import PathLike
from autopar.errors import ArgumentError, ExportError, unknown_name
from autopar.ir.origin import line_of
from autopar.layout.mesh import ProcessMesh, make_mesh
from autopar.planner.search import plan_call
from autopar.report.plan import Plan
from autopar.rewrites.attention.kernels import portable
from autopar.rewrites.build import ATTENTION, TILE, Rewrite
from autopar.runtime.executable import Executable, Sizes
from autopar.serving import dimensions, from_plan
from autopar.serving.artifact import PLATFORMS, Writer, target_folder
from autopar.serving.dimensions import Buckets, Dimensions, Shape
from autopar.serving.generator import Generator
from autopar.serving.loaded import FUNCTION
from autopar.serving.quantize import Quantizer
from autopar.serving.statics import plain_fields, static_digest, static_fields, static_text
from autopar.serving.stored_generator import export_generator
from autopar.serving.symbols import BranchError, refusing_branches, symbols_for
from autopar.serving.treedef_json import outline
from autopar.step.compiled import CompiledStep
from autopar.tracing.call import Call
from autopar.tracing.function import Result, trace_call
from autopar.tracing.request import Request
from autopar.tracing.signature import Signature
from autopar.tracing.step import Tracer, trace_step, tracer


def export(
    step: Step | Generator | Callable[..., Any],
    *args: Any,
    path: PathLike,
    dynamic: Mapping[str, Any] | None = None,
    buckets: Mapping[str, Sequence[int]] | None = None,
    pad: str | Sequence[str] = (),
    pad_values: Mapping[str, Any] | None = None,
    weights: int | str | Sequence[int | str] = (),
    quantize: str | None = None,
    platforms: Sequence[str] = PLATFORMS,
    **kwargs: Any,
) -> None:
    """Saves a parallelized function as StableHLO, for `load_exported`. It needs no devices.

    Args:
        step: What `parallelize` gave, or a plain function, for one device. A `Generator` takes no
            arguments, and no options but `buckets` and `platforms`.
        args: Example arguments. Shapes are enough, but for the `weights`.
        path: The folder. An earlier artifact there is replaced once the new one is whole.
        dynamic: Glob patterns over leaf paths, each with names for the leading dimensions that may
            vary, as in `{"batch": "b, t"}`. `_` skips a dimension.
        buckets: The sizes for each name. A sharded export has a program for each combination. On
            one device the dimensions are symbolic, and the largest size is only a limit.
        pad: The names that are safe to pad: the function's other results must not depend on it.
        pad_values: Patterns, each with what to pad its leaves with. The default is 0.
        weights: The arguments to store, by name or position. Calls may then leave them out.
        quantize: `"int8"` stores the weights of matmuls as int8, with a scale for each channel.
        platforms: Those to lower for.
        kwargs: Example arguments by keyword.
    """
    folder, platforms = target_folder(path), _platforms(platforms)
    if isinstance(step, Generator):
        if args or kwargs or dynamic or pad or pad_values or weights != () or quantize:
            raise ArgumentError(
                "A Generator has its own weights and dimensions, so export takes only path, "
                "buckets and platforms with it. Give quantize to ap.Generator."
            )
        with portable():
            return export_generator(step, folder, buckets, platforms)
    if not isinstance(step, Step):
        step = parallelize(step, make_mesh(dp=1))
    with portable():
        core = core_of(step)
        if core.signature.flattening.filters:
            raise ExportError(
                "An artifact holds arrays alone, so a step with filter=True does not export. Split "
                "the model with eqx.partition, and close over its static part."
            )
        call = core.call(args, kwargs)
        example = _Example(call, dynamic, buckets, weights, len(core.bound))
        padded, fills = example.padding(pad, pad_values)
        stored = {i: call.leaves[i] for i in example.stored}
        example.quantizer = quantizer = Quantizer.of(quantize, stored, example.paths)
        request = core.request.as_single_program()
        mesh, result, executables, symbols = _programs(request, example, padded)
        _require_plain(result)
        trims = _trims(request, example, () if symbols else padded, result)
    if quantizer:
        stored |= quantizer.quantized
    with Writer(folder, mesh, platforms) as writer, portable():
        limits = Dimensions(bool(symbols), example.buckets, padded, fills, trims)
        content = {
            **example.described(core.signature, stored, writer),
            "result": outline(result.structure.tree.children()[0], result.paths, example.trees),
            "dimensions": dataclasses.asdict(limits),
            "scripts": [writer.executable(executable, symbols) for executable in executables],
        }
        writer.commit(FUNCTION, content)


def _platforms(given: Any) -> tuple[str, ...]:
    known, names = (*PLATFORMS, "rocm"), [given] if isinstance(given, str) else given
    for name in names or [""]:
        if name not in known:
            raise ExportError(unknown_name("platform", str(name), known))
    return tuple(dict.fromkeys(names))


class _Example:
    """The example call, with what the options say of its leaves."""

    quantizer: Quantizer | None = None

    def __init__(self, call: Call, dynamic: Any, buckets: Any, weights: Any, bound: int) -> None:
        self.call, self.paths = call, [call.path(i) for i in range(len(call.leaves))]
        own = [shape for shape, *_ in call.types]
        for path, shape in zip(self.paths, own, strict=True):
            if any(map(jax.export.is_symbolic_dim, shape)):
                raise ExportError(
                    f"{path} has the symbolic shape {shape}. Give an example with numbers, and "
                    f'dynamic={{"{path}": "{", ".join(map(str, shape))}"}}.'
                )
        self.shapes = dimensions.named_shapes({} if dynamic is None else dynamic, self.paths, own)
        self.names = dimensions.names_in(self.shapes)
        self.buckets = dimensions.read_buckets({} if buckets is None else buckets, self.names)
        names = [argument.name for argument in call.arguments]
        self.trees = dict(zip(names, call.structure.tree.children(), strict=True))
        given = weights if isinstance(weights, list | tuple | set) else [weights]
        self._weights = {*names[:bound], *(_argument(x, names[bound:]) for x in given)}
        self.stored = [i for i in range(len(own)) if call.owner(i).name in self._weights]
        call.with_data(self.stored)
        for i in self.stored:
            if self.shapes[i] != own[i]:
                raise ExportError(f"{self.paths[i]} is among the weights, so it cannot be dynamic.")

    def at(self, sizes: Mapping[str, Any]) -> Call:
        return self.call.resized({i: dimensions.at(x, sizes) for i, x in enumerate(self.shapes)})

    def tracer(self, sizes: Mapping[str, Any]) -> Tracer:
        return tracer(self.at(sizes), self.quantizer)

    def padding(self, pad: Any, values: Any) -> tuple[list[str], list[Any]]:
        padded = [x.strip() for x in pad.split(",")] if isinstance(pad, str) else pad
        if not isinstance(padded, list | tuple | set) or not isinstance(values, Mapping | None):
            raise ArgumentError(
                'pad must list names and pad_values map patterns to numbers, as in pad=["t"], '
                f'pad_values={{"batch.labels": -1}}, but they are {pad!r} and {values!r}.'
            )
        for name in padded:
            dimensions.require_known("pad", name, self.names)
        fills: dict[int, Any] = {}
        for pattern, value in (values or {}).items():
            leaves = dimensions.matching("pad_values", pattern, self.paths)
            leaves = [i for i in leaves if {*self.shapes[i]} & {*padded}]
            if not leaves or not isinstance(value, numbers.Real | np.bool_):
                raise ExportError(
                    f"pad_values[{pattern!r}] must be a number for leaves with a dimension that is "
                    f"in pad, but is {value!r}, and names {len(leaves)} such leaves."
                )
            for i in leaves:
                dtype = self.call.types[i][1]
                with np.errstate(invalid="ignore"):
                    is_lost = dtype.kind in "iub" and np.array(value).astype(dtype) != value
                if is_lost:
                    raise ExportError(
                        f"pad_values has {value} for {self.paths[i]}, which is {dtype}."
                    )
            fills = dict.fromkeys(leaves, np.asarray(value).item()) | fills
        return sorted(padded), [fills.get(i, 0) for i in range(len(self.paths))]

    def described(
        self, signature: Signature, stored: Mapping[int, Any], writer: Writer
    ) -> dict[str, Any]:
        """The arguments and their leaves, for the manifest."""
        call, arguments = self.call, []
        for argument, value in zip(call.arguments, call.static, strict=True):
            entry = {"name": argument.name, "is_stored": argument.name in self._weights}
            entry["position"] = signature.position(argument.name)
            if argument.is_static:
                entry |= {"static": static_text(value), "static_digest": static_digest(value)}
            given = call.given(argument.name)
            entry |= {"fields": plain_fields(given), "statics": static_fields(given)}
            arguments.append(entry)
        leaves = []
        for i, (path, shape) in enumerate(zip(self.paths, self.shapes, strict=True)):
            dtype = call.types[i][1]
            tensor, dtype = writer.tensor(path, stored[i]) if i in stored else (None, dtype)
            leaf = {"path": path, "argument": call.owner(i).name, "shape": shape}
            leaves.append(leaf | {"dtype": str(dtype), "tensor": tensor})
        return {"arguments": arguments, "leaves": leaves}


def _argument(given: Any, names: Sequence[str]) -> str:
    if type(given) is int and -len(names) <= given < len(names):
        return names[given]
    if not isinstance(given, str | int):
        raise ArgumentError(
            f"weights names the arguments to store, but has a {type(given).__name__}. If the "
            "function has an argument of that name, pass it by position."
        )
    if not isinstance(given, str) or given not in names:
        raise ArgumentError(f"weights: {unknown_name('argument', str(given), names)}")
    return given


# The mesh, the traced result, the executables, and the symbol for each name if one is symbolic.
_Programs = tuple[ProcessMesh, Result, list[Executable], Mapping[str, Any]]


def _programs(request: Request, example: _Example, padded: Sequence[str]) -> _Programs:
    """The executables of an export: a symbolic one, one for each bucket, or both.

    Tiling and attention kernels need concrete sizes. Where they apply, the buckets are planned
    too, and listed first, since the loader takes the first executable that fits a call's sizes.
    """
    symbolic = _symbolic(request, example)
    if not symbolic:
        _require_buckets(example)
        return _bucketed(example.buckets, _first_plan(request, example, example.buckets), example)
    own = dimensions.sizes_in(example.shapes, [x for x, *_ in example.call.types], example.paths)
    buckets = {name: example.buckets.get(name, [size]) for name, size in own.items()}
    first = _first_plan(request, example, buckets)
    _, traced, any_size, symbols = symbolic
    more = _rewrites_beyond(first.plan, traced)
    if not any(rewrite.bytes_saved or not example.names for rewrite in more):
        return symbolic
    mesh, result, executables, _ = planned = _bucketed(buckets, first, example)
    if all(name in padded and name in example.buckets for name in example.names):
        return planned
    warnings.warn(
        f"The export has tiles or fused attention only at the sizes {buckets}. At any other it "
        f"holds their values whole, as at {more[0].source}. To have them at every "
        f"size, give buckets for {', '.join(example.names)}, and name those in pad.",
        stacklevel=3,
    )
    return mesh, result, [*executables, *any_size], symbols


def _symbolic(request: Request, example: _Example) -> _Programs | None:
    """One executable for all sizes, on one device. `None` if each bucket needs its own."""
    if not from_plan.can_be_symbolic(request):
        return None
    try:
        limits = (f"{name} <= {sizes[-1]}" for name, sizes in example.buckets.items())
        symbols = symbols_for(example.names, limits) if example.names else {}
        with refusing_branches() if symbols else contextlib.nullcontext():
            step = example.tracer(symbols)(request)
    except Exception as error:
        if not example.names or isinstance(error, ExportError):
            raise
        if {*example.names} == {*example.buckets}:
            return None
        trace_step(request, example.call)  # An error that is not about the symbols comes from here.
        source = error.source if isinstance(error, BranchError) else line_of(error)
        raise ExportError(
            f"{source}: the function cannot be traced with {', '.join(example.names)} "
            f"symbolic: {str(error).splitlines()[0]} Give buckets for each name. The largest is "
            "then a limit, and if that is not enough, each gets its own program."
        ) from error
    return request.mesh, step.result, [from_plan.symbolic_executable(step, request.mesh)], symbols


def _rewrites_beyond(plan: Plan, traced: Result) -> list[Rewrite]:
    """The plan's tiles and fused attention, if the trace alone lacks any of them."""
    planned, own = ([r for r in x.rewrites if r.flag in (TILE, ATTENTION)] for x in (plan, traced))
    return planned if len(planned) > len(own) else []


def _require_buckets(example: _Example) -> None:
    if missing := [name for name in example.names if name not in example.buckets]:
        raise ExportError(
            f"Symbolic dimensions do not survive sharding, micro-batches or passes, so "
            f'{missing[0]} needs sizes, as in buckets={{"{missing[0]}": [8, 32]}}.'
        )


def _first_plan(request: Request, example: _Example, buckets: Buckets) -> CompiledStep:
    largest = dimensions.combinations(buckets)[0]
    with dimensions.naming_bucket(largest):
        planned = plan_call(request, example.tracer(largest))[0]
    planned.warn_of_host_memory("The export")
    return planned


def _bucketed(buckets: Buckets, first: CompiledStep, example: _Example) -> _Programs:
    largest, *others = dimensions.combinations(buckets)
    executables = [from_plan.planned_executable(first, largest)]
    for sizes in others:
        with dimensions.naming_bucket(sizes):
            planned = from_plan.plan_like(first, example.tracer(sizes))
        if planned.result.paths != first.result.paths:
            raise ExportError(f"The function returns other pytrees at {sizes} than at {largest}.")
        executables.append(from_plan.planned_executable(planned, sizes))
    return first.request.mesh, first.result, executables, {}


def _require_plain(result: Result) -> None:
    if result.structure.objects or len(result.paths) > result.structure.plain_count:
        raise ExportError(
            "The function updates or returns NNX objects, which a process without their classes "
            "cannot do. Pass and return their state from nnx.split, and use nnx.merge inside."
        )


def _trims(request: Request, example: _Example, padded: Sequence[str], result: Result) -> Any:
    """Finds the results' dimensions that hold padding, by tracing at a few smaller sizes."""

    def shapes_at(sizes: Sizes) -> list[Shape]:
        call = example.at(sizes)
        traced, _ = trace_call(request.fn, call, call.values(), request.mesh)
        return [value.shape for value in traced.program.outputs]

    if not padded:
        return [[] for _ in result.paths]
    largest = dimensions.combinations(example.buckets)[0]
    probes = [(largest, shapes_at(largest))]
    for name in padded:
        size, count = largest[name], len(probes)
        for other in {1, 2, size - 1, size // 2, example.buckets[name][0]} & {*range(1, size)}:
            # The function may need a multiple, or a least size.
            with contextlib.suppress(TypeError, ValueError, AssertionError, IndexError):
                probes.append(({**largest, name: other}, shapes_at({**largest, name: other})))
        if size > 1 and len(probes) == count:
            raise ExportError(f"The function fails with {name} below {size}. Leave it out of pad.")
    return dimensions.find_trims(probes, padded, [".".join(path) for path in result.paths])
