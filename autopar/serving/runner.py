"""Runs an `Executable` for serving. Weights are placed once, and not again for each call."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from autopar.runtime.arrays import Placer, moved
from autopar.runtime.executable import RUN
from autopar.runtime.runner import Runner, perform
from autopar.serving.int8 import require_exact_int8_matmuls


class Resident:
    """The arrays that stay on the devices. Executables with the same layout share their memory."""

    def __init__(self) -> None:
        self._placed: dict[int, tuple[Any, jax.Array]] = {}

    def parts(self, source: Any, placer: Placer) -> Sequence[jax.Array]:
        _, array = self._placed.get(id(source), (source, source))
        if (parts := placer.split(array)) and id(source) not in self._placed:
            self._placed[id(source)] = source, placer.join(parts)
        return parts


class BoundRunner:
    """A runner with its `weights` and constants in place. A call takes the other leaves."""

    def __init__(self, runner: Runner, weights: Mapping[int, Any], resident: Resident) -> None:
        self._runner, own = runner, runner.executable
        if any(weight.dtype == np.int8 for weight in weights.values()):
            require_exact_int8_matmuls()
        types = ([own.buffers[i] for i in parts] for parts in own.arguments)
        self._inputs = [
            Placer([x.attr for x in xs], any(x.value.is_on_host for x in xs)) for xs in types
        ]
        self._outputs = [Placer([own.buffers[i].attr for i in parts]) for parts in own.results]
        count = len(own.arguments) - len(own.constants)
        self._start = start = runner.start.copy()
        for leaf, source in {**weights, **dict(enumerate(own.constants, count))}.items():
            parts = resident.parts(source, self._inputs[leaf])
            for i, part in zip(own.arguments[leaf], parts, strict=True):
                start[i] = part
        self._leaves = [leaf for leaf in range(count) if leaf not in weights]
        self._donated = {leaf for leaf in own.donated if own.arguments[leaf]}
        self._actions = []
        for action in runner.actions:  # Transfers that move only weights run once, here.
            kind, inputs, *_ = action.instruction
            if kind != RUN and all(start[i] is not None for i in inputs):
                perform([action._replace(frees=())], start)
            else:
                self._actions.append(action)

    def __call__(self, *given: Any) -> list[jax.Array]:
        own, slots, used_up = self._runner.executable, self._start.copy(), list[jax.Array]()
        for leaf, array in zip(self._leaves, given, strict=True):
            placer = self._inputs[leaf]
            if leaf in self._donated:
                used_up.append(array := placer.place(array))
            for i, part in zip(own.arguments[leaf], placer.split(array), strict=True):
                slots[i] = part
        perform(self._actions, slots)
        for array in used_up:  # Donating its parts does not mark the whole array as deleted.
            if not array.is_deleted():
                array.delete()
        results = map(Placer.join, self._outputs, self._runner.results(slots))
        return [moved(x, True) if j in own.on_host else x for j, x in enumerate(results)]
