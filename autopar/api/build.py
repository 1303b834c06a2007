"""`apply_build_strategy`, and how `parallelize` takes a build strategy."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from autopar.errors import require_function
from autopar.options.strategy import BuildStrategy
from autopar.rewrites.build import Rewrite, reporting, run_built
from autopar.runtime.compile import keep_compiled_programs
from autopar.tracing import trees

_originals = weakref.WeakKeyDictionary[Any, tuple[Callable[..., Any], BuildStrategy]]()


def apply_build_strategy(
    fn: Callable[..., Any], build_strategy: BuildStrategy | Mapping[str, Any] | None = None
) -> Any:
    """`fn` after the strategy's passes: still differentiable, and still shardable.

    The result's `report(*args)` lists what the passes match for such arguments, and runs nothing.

    >>> import numpy as np
    >>> layer = lambda x, w, b: jax.nn.gelu(x @ w + b)
    >>> built = apply_build_strategy(layer, BuildStrategy(fuse_gemm_epilogue=True))
    >>> [found.what for found in built.report(np.ones((2, 3)), np.ones((3, 4)), np.ones(4))]
    ['matmul, bias and gelu_tanh']
    """
    require_function(fn)
    build = BuildStrategy._coerce(build_strategy)
    inner = built(fn, build, is_under_parallelize=False)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return inner(*args, **kwargs)

    wrapped.report = functools.partial(_report, inner)  # type: ignore[attr-defined]
    _originals[wrapped] = fn, build
    return wrapped


def _report(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Rewrite]:
    leaves, structure, _ = trees.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "dtype")}

    def call(arrays: dict[int, Any]) -> None:
        (args, kwargs), _ = structure.build([arrays.get(*pair) for pair in enumerate(leaves)])
        fn(*args, **kwargs)

    with reporting() as found:
        jax.eval_shape(call, arrays)
    return found


def built(
    fn: Callable[..., Any], build: BuildStrategy, is_under_parallelize: bool = True
) -> Callable[..., Any]:
    if not build.enable:
        return fn
    if build.cache_runtime_context:
        keep_compiled_programs(build.cache_runtime_context)
    run = functools.partial(run_built, build=build, is_under_parallelize=is_under_parallelize)
    return rewritten(fn, run)


def for_parallelize(
    fn: Callable[..., Any], build: BuildStrategy
) -> tuple[Callable[..., Any], BuildStrategy]:
    """The function to trace, and the strategy for the passes after it.

    A step that `apply_build_strategy` gave is unwrapped: flat buffers would join the stages.
    """
    if known := next((pair for key, pair in _originals.items() if key is fn), None):
        fn, own = for_parallelize(*known)
        if own.enable and own.fuse_all_optimizer_ops:
            later = build if build.enable else own
            return built(fn, build), dataclasses.replace(later, fuse_all_optimizer_ops=True)
    return built(fn, build), build


def rewritten(
    fn: Callable[..., Any], run: Callable[[Any, Sequence[Any]], Sequence[Any]]
) -> Callable[..., Any]:
    """`run` takes the jaxpr and its arrays. Leaves that are no arrays pass around it."""

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        made: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            (args, kwargs), objects = structure.build(_refill(leaves, arrays), inner=True)
            made[:] = trees.flatten((fn(*args, **kwargs),), objects, tracks=True)
            return list(filter(_is_array, made[0]))

        with trees.tracking_objects():
            leaves, structure, _ = trees.flatten((args, kwargs), tracks=True)
            arrays = list(filter(_is_array, leaves))
            jaxpr = jax.make_jaxpr(flat)(*arrays)
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                results = run(jaxpr, arrays)
            return made[1].build(_refill(made[0], results), inner=False)[0][0]

    return wrapped


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _refill(leaves: list[Any], arrays: Any) -> list[Any]:
    fresh = iter(arrays)
    return [next(fresh) if _is_array(leaf) else leaf for leaf in leaves]
