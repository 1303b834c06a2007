"""Plans a model's `decode` for prefill and for single tokens, with weights and cache in place."""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.api.parallelize import core_of, parallelize
from autopar.errors import GenerationError, StrategyError
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.program import Value
from autopar.layout.constraint import Constraint
from autopar.layout.mesh import SEQUENCE_AXIS, ProcessMesh, role_size
from autopar.options.strategy import Strategy
from autopar.planner.search import plan_call
from autopar.runtime.executable import Executable
from autopar.serving import from_plan
from autopar.serving.quantize import Quantizer
from autopar.step.compiled import CompiledStep
from autopar.tracing.batch import example_axes
from autopar.tracing.step import TracedStep, Tracer, tracer

BATCH, CHUNK, LENGTH = "batch", "chunk", "length"


class Decoder:
    """Makes a model's executables.

    Each takes the weights, the cache, the tokens and their starts. It gives the cache, and then
    the logits, unless it is for a chunk of the prompts.
    """

    def __init__(
        self,
        model: Any,
        params: Any,
        mesh: ProcessMesh,
        strategy: Strategy,
        shardings: Any,
        quantize: str | None,
        max_length: int,
    ) -> None:
        _check(model, mesh, strategy)
        # A plan is for one micro-batch. `generate` overlaps them.
        pipeline = dataclasses.replace(strategy.pipeline, enable=False, generation_batch_size=1)
        strategy = dataclasses.replace(strategy, pipeline=pipeline)
        # Two batch sizes show which dimension holds the rows. The model may refuse the length, too.
        narrow, wide = (model.cache_shapes(n, max_length) for n in (1, 2))
        self._caches = jax.tree.leaves(narrow), jax.tree.leaves(wide)
        if {type(leaf) for leaf in self._caches[0]} != {jax.ShapeDtypeStruct}:
            raise GenerationError(
                f"{type(model).__name__}.cache_shapes must return a pytree of "
                "jax.ShapeDtypeStruct. The cache starts as zeros."
            )
        _require_all_positions(model, max_length, narrow, wide)
        self._model, (params, run) = model, _as_function(model, params)

        def decode(params: Any, cache: Any, tokens: Any, start: Any) -> Any:
            return _checked(run(params, cache, tokens, start), cache, tokens)

        step = parallelize(
            decode,
            mesh,
            strategy=strategy,
            shardings=shardings,
            batch_argnames=("tokens", "start"),
            donate_argnames="cache",
        )
        self._core = core_of(step)
        call = self._core.call((params,), {}).with_data()
        self.paths = [call.path(i) for i in range(len(call.leaves))]
        self._params, self._weights = params, dict(enumerate(call.leaves))
        self._quantizer = Quantizer.of(quantize, self._weights, self.paths)
        self._request = self._core.request
        self._first: CompiledStep | None = None
        self.can_be_symbolic = from_plan.can_be_symbolic(self._request)

    @property
    def weights(self) -> dict[int, Any]:
        """The weights by leaf number, as int8 where a trace so far has quantized them."""
        return self._weights | (self._quantizer.quantized if self._quantizer else {})

    def executable(self, sizes: Mapping[str, Any]) -> Executable:
        """The executable for prefill if `sizes` has a chunk, and else for a single token."""
        if self.can_be_symbolic:
            step = self._tracer(sizes)(self._request)
            dropped = int(CHUNK in sizes)  # A chunk of the prompts needs no logits.
            executable = from_plan.symbolic_executable(step, self._request.mesh, dropped)
            known = {name: n for name, n in sizes.items() if isinstance(n, int)}
            return dataclasses.replace(executable, sizes=known)
        return from_plan.planned_executable(self.planned(sizes), sizes)

    def planned(self, sizes: Mapping[str, int]) -> CompiledStep:
        """The plan for these sizes. The first, for single tokens, fixes the weights' layouts."""
        if self._first is None:
            single = {name: sizes[name] for name in (BATCH, LENGTH)}
            self._first = plan_call(self._request, self._tracer(single))[0]
            cache = self._model.cache_shapes(sizes[BATCH], sizes[LENGTH])
            _warn_of_travel(self._first, jax.tree.leaves(cache))
            if CHUNK not in sizes:
                return self._first
        return from_plan.plan_like(self._first, self._tracer(sizes), int(CHUNK in sizes))

    def _with_cache(self, batch: Any, step: TracedStep) -> TracedStep:
        """Aliases each cache output to its input, and shards the cache's rows like the batch.

        The other dimensions stay open, so unless `shardings` says otherwise, propagation shards
        the cache's heads like those of the keys and values.
        """
        step = self._quantizer(step) if self._quantizer else step
        leaves, first, mesh = list(step.boundary.leaves), len(self._weights), self._request.mesh
        axes = example_axes([("", Value((batch,), np.int32))], mesh, 1) if mesh.size > 1 else ()
        for i, (a, b) in enumerate(zip(*self._caches, strict=True), first):
            rows = [d for d, n in enumerate(zip(a.shape, b.shape, strict=True)) if n == (1, 2)]
            constraint = leaves[i].constraint or Constraint(((),) * a.ndim)
            added = tuple(axis for axis in axes if axis not in constraint.axes)
            own = enumerate(constraint.dims_mapping)
            dims = tuple(added + names if rows == [d] else names for d, names in own)
            leaves[i] = dataclasses.replace(leaves[i], constraint=Constraint(dims, is_open=True))
        aliases = (*range(first, first + len(self._caches[0])), None)
        return dataclasses.replace(step, boundary=Boundary(tuple(leaves), aliases))

    def _tracer(self, sizes: Mapping[str, Any]) -> Tracer:
        cache = self._model.cache_shapes(sizes[BATCH], sizes[LENGTH])
        shapes = (sizes[BATCH], sizes.get(CHUNK, 1)), (sizes[BATCH],)
        tokens, start = (jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes)
        call = self._core.call((self._params, cache, tokens, start), {})
        return tracer(call, functools.partial(self._with_cache, sizes[BATCH]))


def _check(model: Any, mesh: ProcessMesh, strategy: Strategy) -> None:
    for method in ("decode", "cache_shapes"):
        if not callable(getattr(model, method, None)):
            raise GenerationError(
                f"A {type(model).__name__} has no method {method}. To generate, a model needs "
                "cache_shapes(batch_size, length) and decode(params, cache, tokens, start): see "
                "help(ap.Generator)."
            )
    pipeline = strategy.pipeline
    if pipeline.accumulate_steps > 1 or pipeline.micro_batch_size:
        raise StrategyError(
            "A Generator makes its own micro-batches. Use Pipeline(generation_batch_size=...), "
            "without accumulate_steps or micro_batch_size."
        )
    if role_size(mesh, SEQUENCE_AXIS) > 1:
        raise StrategyError(f"A Generator cannot split one token along cp. Use tp or pp in {mesh}.")


def _require_all_positions(model: Any, max_length: int, narrow: Any, wide: Any) -> None:
    """Refuses a cache without an entry for each position, as a ring buffer or recurrent state is.

    Prompts are padded, and in such a cache no later token would overwrite the padding.
    `narrow` and `wide` are the model's caches of `max_length` for one row and for two.
    """
    if max_length == 1:
        return
    others = [model.cache_shapes(1, max_length - 1)]
    try:
        others.append(model.cache_shapes(1, 4 * max_length + 4096))  # It may round lengths up.
    except Exception:  # It refuses what it cannot hold.
        return
    leaves = jax.tree.leaves_with_path(narrow), *map(jax.tree.leaves, (wide, *others))
    for (path, leaf), wider, *resized in zip(*leaves, strict=True):
        is_state = jnp.issubdtype(leaf.dtype, np.inexact) and leaf.shape != wider.shape
        if is_state and all(other.shape == leaf.shape for other in resized):
            raise GenerationError(
                f"cache{jax.tree_util.keystr(path)} of {type(model).__name__} keeps the shape "
                f"{leaf.shape} whatever the length, as a ring or a recurrent state does, so the "
                "padding of prompts would corrupt it. Give it a place for each position."
            )


def _warn_of_travel(planned: CompiledStep, cache: Sequence[jax.ShapeDtypeStruct]) -> None:
    """Warns if the plan sends an array with the type of a cache leaf between stages."""
    types = {(leaf.shape, leaf.dtype) for leaf in cache}
    sends = (op for op in planned.execution.program.ops if op.name == primitives.TRANSFER)
    if op := next((x for x in sends if (x.inputs[0].shape, x.inputs[0].dtype) in types), None):
        warnings.warn(
            f"{op.source}: a leaf of the cache, of shape {op.inputs[0].shape}, moves between "
            "stages for every token. Give each layer its own leaves.",
            stacklevel=2,
        )


def _as_function(model: Any, params: Any) -> tuple[Any, Any]:
    """The weights as a plain pytree, and `decode` as a function of them."""
    if params is not None:
        return params, model.decode
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
        graph, state = nnx.split(model)
        return jax.tree.map(lambda x: x, state), lambda p, *xs: nnx.merge(graph, p).decode(*xs)
    leaves, tree = jax.tree.flatten(model)
    if len(leaves) == 1 and leaves[0] is model:
        raise GenerationError(
            f"A {type(model).__name__} is no pytree, so it cannot hold its own weights. Pass them "
            "as params, which its decode then gets first."
        )
    others = [None if hasattr(leaf, "dtype") else leaf for leaf in leaves]

    def run(params: Any, *args: Any) -> Any:
        arrays = iter(jax.tree.leaves(params))
        whole = jax.tree.unflatten(tree, [next(arrays) if x is None else x for x in others])
        return whole.decode(*args)

    return jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else None, model), run


def _checked(returned: Any, cache: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    """Checks what `decode` returned. Gives the cache, and the logits of the last position."""

    def types(tree: Any) -> Any:
        return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]

    logits, new = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, ())
    if len(shape := getattr(logits, "shape", ())) != 3 or shape[:2] != tokens.shape:
        raise GenerationError(
            f"For tokens of shape {tokens.shape}, decode must return (logits, cache), with "
            f"logits of shape (batch, tokens, vocabulary). Its logits have shape {shape}."
        )
    if types(new) != types(cache):
        raise GenerationError(
            "decode must return a cache with the pytree, shapes and dtypes of cache_shapes, but "
            f"turns {types(cache)[1][:2]}... into {types(new)[1][:2]}..."
        )
    return new, logits[:, -1]
