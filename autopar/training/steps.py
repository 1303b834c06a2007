"""The one-device functions that `Engine` hands to `parallelize`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.api.amp import mixed, scaled
from autopar.api.build import built
from autopar.checkpoints.leaves import dotted
from autopar.errors import ArgumentError
from autopar.ir import compat
from autopar.options.strategy import Amp, GradientMerge, Strategy
from autopar.tracing import trees
from autopar.training.state import OVERWRITTEN, Collections, NnxSkeleton, Skeleton


class UsersFunction:
    """A function of the model and a batch, which gets `key` and `train` if it names them."""

    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise ArgumentError(f"{name} must be a function, but is {fn!r}.")
        signature = inspect.signature(fn)
        self._fn, self._extras = fn, {"key", "train"} & {*signature.parameters}
        try:
            signature.bind(None, None, **dict.fromkeys(self._extras))
        except TypeError:
            raise ArgumentError(
                f"{name} takes ({', '.join(signature.parameters)}), but it gets the model and the "
                "batch, then `key` and `train` if it has parameters of those names."
            ) from None

    def __call__(self, model: Any, batch: Any, key: jax.Array, train: bool) -> Any:
        extras = {"key": key, "train": train}
        return self._fn(model, batch, **{name: extras[name] for name in self._extras})


def full_optimizer(optimizer: Any, strategy: Strategy) -> Any:
    """Adds gradient merging and then loss scaling, so a batch that overflows is not merged."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ArgumentError(
            f"optimizer must be optax's, such as optax.adamw(1e-3), but is {optimizer!r:.80}."
        )
    optimizer = _taking_extras(optimizer)
    if (merge := strategy.gradient_merge).enable:
        optimizer = _merging(optimizer, merge)
    return scaled(optimizer, strategy.amp) if _has_loss_scaling(strategy.amp) else optimizer


def _taking_extras(optimizer: Any) -> Any:
    """The optimizer, taking any keywords. It gets those that its `update` has a place for."""
    import optax

    parameters = inspect.signature(optimizer.update).parameters
    has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    takes_all = has_kwargs and type(optimizer) is not optax.GradientTransformation

    def update(grads: Any, state: Any, params: Any = None, **extras: Any) -> Any:
        taken = {name: x for name, x in extras.items() if takes_all or name in parameters}
        return optimizer.update(grads, state, params, **taken)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _merging(optimizer: Any, merge: GradientMerge) -> Any:
    import optax

    steps = optax.MultiSteps(optimizer, merge.k_steps, merge.avg)

    def update(*args: Any, **kwargs: Any) -> Any:
        """optax clears the sums by multiplying by 0, which would keep a NaN for ever."""
        with jax.numpy_dtype_promotion("standard"):
            updates, state = steps.update(*args, **kwargs)
        sums = jax.tree.map(lambda x: jnp.where(state.mini_step, x, 0), state.acc_grads)
        return updates, state._replace(acc_grads=sums)

    return optax.GradientTransformationExtraArgs(steps.init, update)


def master_weights(params: Any, amp: Amp) -> Any:
    """Under AMP, the weights in at least float32. In 16 bits, most updates would round away."""
    if not amp.enable:
        return params
    return jax.tree.map(lambda x: x.astype(np.promote_types(x.dtype, "float32")), params)


def _has_loss_scaling(amp: Amp) -> bool:
    return bool(amp.enable) and amp.dtype == "float16"


def training_step(loss_fn: UsersFunction, optimizer: Any, strategy: Strategy) -> Callable[..., Any]:
    import optax

    amp, scales_loss = strategy.amp, _has_loss_scaling(strategy.amp)

    def train_step(
        params: Any,
        model_state: Any,
        opt_state: Any,
        skeleton: Skeleton,
        key: Any,
        step: Any,
        batch: Any,
    ) -> Any:
        def forward(params: Any, rest: Any, batch: Any, key: Any) -> Any:
            model = skeleton.join(params, rest)
            loss, aux = _loss_and_aux(loss_fn(model, batch, key, True))
            if isinstance(skeleton, Collections):
                skeleton.require_accounted(rest, aux)
            return loss, *skeleton.after(model, params, rest, aux)

        def objective(params: Any, fp8: Any) -> Any:
            run = built(mixed(forward, amp), strategy.build)
            loss, weights, rest, aux = run(params, _overwritten(model_state, fp8), batch, key)
            target = loss * opt_state.scale if scales_loss else loss
            return target, (weights, rest, _metrics(loss, aux))

        # Differentiate. The gradient of an FP8 layer's scales is their new value.
        key = jax.random.fold_in(key, step)
        fp8 = _fp8_scales(model_state, skeleton)
        gradient = jax.grad(objective, (0, 1), has_aux=True)
        (grads, new_fp8), (weights, rest, metrics) = gradient(params, fp8)
        if not isinstance(skeleton, NnxSkeleton):  # Only an NNX module can change its own weights.
            weights = params

        # Run the optimizer. For FP8 scales that are among the weights, it gets zero gradients.
        trained_fp8 = _fp8_scales(grads, skeleton)
        grads = _overwritten(grads, jax.tree.map(jnp.zeros_like, trained_fp8))
        extras = {"value": metrics["loss"]}
        if not scales_loss and not strategy.gradient_merge.enable:  # For line searches.
            extras |= {"grad": grads, "value_fn": lambda params: objective(params, fp8)[0]}
        update = jax.jit(lambda x: optimizer.update(x, opt_state, weights, **extras), inline=True)
        updates, stepped = update(grads)
        grad_norm = _norm_of_used(grads, update) / (opt_state.scale if scales_loss else 1)

        # Build the new state, with the old one's dtypes.
        rest = _overwritten(rest, new_fp8)
        if scales_loss:
            skipped = stepped.skipped - opt_state.skipped
            metrics |= {"loss_scale": opt_state.scale, "skipped": skipped}
            rest = _unless_skipped(skipped, rest, model_state)
            trained_fp8 = _unless_skipped(skipped, trained_fp8, _fp8_scales(params, skeleton))
        state = _overwritten(optax.apply_updates(weights, updates), trained_fp8), rest, stepped
        state = jax.tree.map(_typed_like, state, (params, model_state, opt_state))
        return *state, metrics, grad_norm

    return train_step


def _norm_of_used(grads: Any, update: Any) -> jax.Array:
    """The norm of the gradients that the optimizer reads. A frozen weight's is never computed."""
    is_used = compat.used_inputs(update.trace(grads).jaxpr)
    leaves = jax.tree.leaves(grads)
    used = [x for x, is_read in zip(leaves, is_used[-len(leaves) :], strict=True) if is_read]
    squares = [jnp.square(_magnitude(x).astype("float32")).sum() for x in used or leaves]
    return jnp.sqrt(functools.reduce(jnp.add, squares, jnp.float32(0)))


def _magnitude(x: jax.Array) -> jax.Array:
    return abs(x) if jnp.iscomplexobj(x) else x


def _fp8_scales(collections: Any, skeleton: Skeleton) -> dict[str, Any]:
    """The collection of Flax's FP8 layers, if it is among these. Its gradient is its new value."""
    is_linen = isinstance(skeleton, Collections) and isinstance(collections, Mapping)
    has_fp8 = is_linen and OVERWRITTEN in collections
    return {OVERWRITTEN: collections[OVERWRITTEN]} if has_fp8 else {}


def _overwritten(collections: Any, scales: Mapping[str, Any]) -> Any:
    return {**collections, **scales} if scales else collections


def _unless_skipped(skipped: jax.Array, new: Any, old: Any) -> Any:
    """The tree `new`, but with the floats of `old` if the step was skipped.

    An overflow must not reach the statistics, while random streams must still advance.
    """

    def pick(after: Any, before: Any) -> Any:
        is_statistic = after is not before and jnp.issubdtype(before.dtype, np.floating)
        return jnp.where(skipped, before, after) if is_statistic else after

    return jax.tree.map(pick, new, old)


def forward_step(fn: UsersFunction, strategy: Strategy, is_loss: bool) -> Callable[..., Any]:
    """Gives the scalar metrics of a loss function, or all that another function returns."""

    def forward_step(
        params: Any, model_state: Any, skeleton: Skeleton, key: Any, step: Any, batch: Any
    ) -> Any:
        def forward(params: Any, rest: Any, batch: Any, key: Any) -> Any:
            model = skeleton.join(params, rest)
            if isinstance(skeleton, NnxSkeleton):
                for node in trees.find_objects(model):
                    if hasattr(node, "eval"):
                        node.eval()
            result = fn(model, batch, key, False)
            if not is_loss:
                return result
            loss, aux = _loss_and_aux(result)
            return scalars(_metrics(loss, skeleton.after(model, params, rest, aux)[-1]))

        # Steps count up from 0, so no training step has this key.
        key = jax.random.fold_in(jax.random.fold_in(key, np.uint32(2**32 - 1)), step)
        run = built(mixed(forward, strategy.amp, is_whole_model=False), strategy.build)
        return run(params, model_state, batch, key)

    return forward_step


def scalars(metrics: Any) -> dict[str, Any]:
    """The single numbers among the metrics, by their dotted paths."""
    return {dotted(keys): x for keys, x in jax.tree.leaves_with_path(metrics) if np.ndim(x) == 0}


def settled(tree: Any) -> Any:
    """The tree without weak types. A step or a checkpoint would drop them, causing a new plan."""
    return jax.tree.map(lambda x: _typed_like(x, x), tree)


def _typed_like(new: Any, old: Any) -> Any:
    found, dtype = jax.typeof(new), jax.typeof(old).dtype
    differs = found.weak_type or found.dtype != dtype
    return jax.lax.convert_element_type(new, dtype) if differs else new


def _loss_and_aux(result: Any) -> tuple[Any, Any]:
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if getattr(loss, "shape", None) != () or not jnp.issubdtype(loss.dtype, np.floating):
        found = f"{loss.dtype}{list(loss.shape)}" if hasattr(loss, "shape") else type(loss).__name__
        raise ArgumentError(
            f"loss_fn must return a float scalar, or (loss, aux), but its loss is {found}."
        )
    return loss, aux


def _metrics(loss: Any, aux: Any) -> dict[str, Any]:
    if aux is None:
        return {"loss": loss}
    named = dict(aux) if isinstance(aux, Mapping) else {"aux": aux}
    for name in sorted({"loss", "step", "loss_scale", "skipped"} & {*named}):
        if named[name] is not loss:
            raise ArgumentError(
                f"aux has the entry {name!r}, which Engine reports itself. Rename it."
            )
    return {**named, "loss": loss}
