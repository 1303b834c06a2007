"""Runs an engine's functions on its mesh, over one placement of the weights."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np

from autopar.api.core import StepCore
from autopar.api.parallelize import Step, core_of, parallelize
from autopar.layout.constraint import Layout
from autopar.layout.mesh import require_devices
from autopar.options.choice import ON_STAGES
from autopar.options.strategy import Auto, Recompute, Strategy
from autopar.runtime.arrays import Placer
from autopar.step.compiled import CompiledStep
from autopar.tracing import trees
from autopar.training.prefetch import size_of
from autopar.training.state import TrainState

_MOST_FORWARD_STEPS = 4
_AFTER_DIFFERENTIATION = (
    "attention_kernel",
    "cache_runtime_context",
    "collective_matmul",
    "fuse_all_optimizer_ops",
    "fuse_dot_product_attention",
    "tile",
)


class EngineSteps:
    """An engine's parallelized steps. The first training plan fixes the mesh and layouts of all."""

    def __init__(self, step: Callable[..., Any], strategy: Strategy, donate: bool, **options: Any):
        off: dict[str, Any] = {"amp": None, "gradient_merge": None}
        if (build := strategy.build).enable:  # The step has applied the model's passes to its loss.
            off["build"] = {name: getattr(build, name) for name in _AFTER_DIFFERENTIATION}
        donated = (0, 1, 2) if donate else ()
        strategy = dataclasses.replace(strategy, **off)
        self.train: Step = parallelize(
            step, strategy=strategy, donate_argnums=donated, results=ON_STAGES, **options
        )
        self._core = core_of(self.train)
        self._first: CompiledStep | None = None
        self._usual_size = 0
        self._placers: dict[Hashable, Any] = {}
        self._forward: dict[Hashable, Step] = {}

    def planned(self, state: TrainState, batch: Any) -> CompiledStep:
        """The training step's plan and executor for this batch."""
        return self._training(batch).lower(*_arguments(state, batch))

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Any], jax.Array]:
        """The next state, the metrics and the gradient's norm."""
        self.settle_once(state, batch)
        params, model_state, opt_state, metrics, norm = self._training(batch)(
            *_arguments(state, batch)
        )
        changes = {"params": params, "model_state": model_state, "opt_state": opt_state}
        return dataclasses.replace(state, step=state.step + 1, **changes), metrics, norm

    def settle_once(self, state: TrainState, batch: Any) -> None:
        if self._first is None:
            self.settle_on(state, batch)

    def settle_on(self, state: TrainState, batch: Any) -> None:
        """Makes the first plan, and takes this batch's size as the usual one."""
        self._first, self._usual_size = self.planned(state, batch), size_of(batch)

    def place(self, state: TrainState, batch: Any) -> Any:
        """The batch on the devices that will read it."""
        leaves, tree = jax.tree.flatten(batch)
        key = tree, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if key not in self._placers:
            planned = self.planned(state, batch)
            end = len(jax.tree.leaves(_arguments(state, batch)))
            require_devices(planned.request.mesh)
            self._placers[key] = planned.inputs[end - len(leaves) : end]
        return jax.tree.unflatten(tree, map(Placer.place, self._placers[key], leaves))

    def forward(
        self, key: Hashable, fn: Callable[..., Any], state: TrainState
    ) -> Callable[..., Any]:
        """`fn` as a function of a batch and its number. `key` says which function it is."""
        key = key, self._first
        step = self._forward.pop(key, None) or self._forward_step(fn, state)
        self._forward = dict([*self._forward.items(), (key, step)][-_MOST_FORWARD_STEPS:])
        weights = state.params, state.model_state

        def run(batch: Any, number: int) -> Any:
            nonlocal weights
            rest = state._skeleton, state.key, np.uint32(number), batch
            if not number:  # Weights that are not in place yet move once.
                weights = step.place(*weights, *rest)[:2]
            return step(*weights, *rest)

        return run

    def _training(self, batch: Any) -> StepCore:
        return self._short if size_of(batch) < self._usual_size else self._core

    @functools.cached_property
    def _short(self) -> StepCore:
        """The training step for batches that are smaller than usual, such as an epoch's last."""
        assert self._first is not None
        request = dataclasses.replace(self._first.request, takes_any_size=True)
        return self._core.with_request(request)

    def _forward_step(self, fn: Callable[..., Any], state: TrainState) -> Step:
        base = self._first.request if self._first else self._core.request
        strategy = dataclasses.replace(base.strategy, recompute=Recompute(enable=None))
        if self._first:
            auto = Auto(enable=False, hardware=strategy.auto.hardware)
            strategy = dataclasses.replace(strategy, auto=auto)
        shardings = _on_model(base.shardings, state)
        request = dataclasses.replace(
            base, fn=fn, strategy=strategy, shardings=shardings, takes_any_size=not base.is_open
        )
        return Step(core_of(parallelize(fn)).with_request(request))


def _arguments(state: TrainState, batch: Any) -> tuple[Any, ...]:
    arrays = state.params, state.model_state, state.opt_state
    return *arrays, state._skeleton, state.key, np.uint32(state.step), batch


def _on_model(shardings: Mapping[str, Layout], state: TrainState) -> dict[str, Layout]:
    """The patterns that name an array of the model."""
    model = state.params, state.model_state
    leaves, structure, _ = trees.flatten(model)
    keys = trees.find_paths(model, ["params", "model_state"], structure, leaves).arrays
    paths = [".".join(path) for path in keys]
    return {p: x for p, x in shardings.items() if any(fnmatchcase(path, p) for path in paths)}
