"""`amp` and `with_loss_scaling`: mixed precision for a loss function and its optimizer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.api.build import rewritten
from autopar.errors import ArgumentError, require_function
from autopar.options.strategy import Amp
from autopar.rewrites.amp import run_mixed

_CASTING = ("level", "custom_white_list", "custom_black_list")
# Far beyond any useful scale, and far from the ends of float32.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-24, 2.0**100


def amp(fn: Callable[..., Any], dtype: Any = "bfloat16", **options: Any) -> Callable[..., Any]:
    """`fn` with its matmuls in 16 bits. Its arguments, results and gradients keep their dtypes.

    Args:
        fn: A function of pytrees and NNX objects, usually a loss. Differentiate the result.
        dtype: `"bfloat16"`, or `"float16"`, which needs `with_loss_scaling`.
        options: `level`, `custom_white_list` and `custom_black_list`, as in `Amp`.

    >>> import numpy as np
    >>> x = np.full((1, 2), 1.001, np.float32)
    >>> amp(lambda w: (x @ w).sum())(np.ones((2, 1), np.float32))
    Array(2., dtype=float32)
    """
    require_function(fn)
    if others := sorted({*options} & {*Amp.__dataclass_fields__} - {*_CASTING}):
        raise ArgumentError(
            f"ap.amp only casts, so it takes no {others[0]}. To scale the loss, wrap the optimizer "
            "in ap.with_loss_scaling."
        )
    return mixed(fn, Amp(dtype=dtype, **options))


def mixed(fn: Callable[..., Any], options: Amp, is_whole_model: bool = True) -> Callable[..., Any]:
    run = functools.partial(run_mixed, options=options, is_whole_model=is_whole_model)
    return rewritten(fn, run) if options.enable else fn


class LossScaleState(NamedTuple):
    """The state of `with_loss_scaling`.

    Attributes:
        scale: What to multiply the loss by.
        streak: The steps since the last overflow, or below zero, the overflows in a row.
        skipped: How many steps changed nothing, because they overflowed.
        inner_state: That of the wrapped optimizer.
    """

    scale: jax.Array
    streak: jax.Array
    skipped: jax.Array
    inner_state: Any


def with_loss_scaling(optimizer: Any, **options: Any) -> Any:
    """An optax optimizer for the gradients of `loss * opt_state.scale`, as float16 needs.

    It divides them by the scale. If any is not finite, no weight or statistic changes, on any
    stage, and `opt_state.skipped` goes up by one.

    Args:
        optimizer: An optax optimizer.
        options: The fields of `Amp` from `init_loss_scaling` on.
    """
    if others := sorted({*options} & {"enable", "dtype", *_CASTING}):
        raise ArgumentError(f"with_loss_scaling takes no {others[0]}. See ap.amp for the casts.")
    return scaled(optimizer, Amp(dtype="float16", **options))


def scaled(optimizer: Any, options: Amp) -> Any:
    import optax

    inner = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> LossScaleState:
        scale = jnp.asarray(options.init_loss_scaling, jnp.float32)
        streak, skipped = jnp.zeros((), "int32"), jnp.zeros((), "int32")
        return LossScaleState(scale, streak, skipped, inner.init(params))

    def update(grads: Any, state: LossScaleState, params: Any = None, **extra: Any) -> Any:
        grads = jax.tree.map(lambda g: _unscaled(g, state.scale), grads)
        flags = (jnp.isfinite(g).all() for g in jax.tree.leaves(grads))
        finite = functools.reduce(jnp.logical_and, flags, jnp.array(True))
        updates, stepped = inner.update(grads, state.inner_state, params, **extra)
        updates = jax.tree.map(lambda u: jnp.where(finite, u, 0), updates)
        kept = jax.tree.map(functools.partial(jnp.where, finite), stepped, state.inner_state)
        scale, streak = _adjusted(state, finite, options)
        skipped = state.skipped + (~finite).astype("int32")
        return updates, LossScaleState(scale, streak, skipped, kept)

    return optax.GradientTransformationExtraArgs(init, update)


def _unscaled(gradient: jax.Array, scale: jax.Array) -> jax.Array:
    wide = np.promote_types(gradient.dtype, scale.dtype)
    return (gradient.astype(wide) / scale.astype(wide)).astype(gradient.dtype)


def _adjusted(state: LossScaleState, finite: jax.Array, options: Amp) -> tuple[Any, Any]:
    if not options.use_dynamic_loss_scaling:
        return state.scale, state.streak
    streak = jnp.where(finite, jnp.maximum(state.streak, 0) + 1, jnp.minimum(state.streak, 0) - 1)
    grows = streak >= options.incr_every_n_steps
    shrinks = -streak >= options.decr_every_n_nan_or_inf
    ratio = jnp.where(grows, options.incr_ratio, jnp.where(shrinks, options.decr_ratio, 1))
    scale = jnp.clip(state.scale * ratio, _SMALLEST_SCALE, _LARGEST_SCALE)
    return scale, jnp.where(grows | shrinks, 0, streak)
