"""One way of running the training step, and the check that all ways compute the same thing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from benchmarks.workload import Params

# Updates are recovered by subtracting float32 weights, which leaves noise of about 1e-5.
# A lost or misweighted micro-batch is wrong by 1e-1.
UPDATE_RTOL = 5e-4
LOSS_RTOL = 1e-5


@dataclass
class Contender:
    """A step that donates its state, with that state and a batch already on its devices."""

    name: str
    variant: str
    step: Callable[[Any, Any], tuple[Any, jax.Array]]
    state: Any
    batch: Any
    to_params: Callable[[Any], Params] = lambda state: state

    def __str__(self) -> str:
        return f"{self.name} ({self.variant})"

    def run(self) -> jax.Array:
        """Takes one step, waits for all of it, and returns the loss."""
        self.state, loss = jax.block_until_ready(self.step(self.state, self.batch))
        return loss

    def params(self) -> Params:
        """A copy of the weights, in the workload's own tree."""
        return self.to_params(jax.tree.map(np.array, self.state))


def check_first_step(contender: Contender, start: Params, want: Params, want_loss: float) -> None:
    """Runs a step from `start`, and raises unless it gives the wanted weights and loss."""
    loss = float(contender.run())
    if not abs(loss - want_loss) <= LOSS_RTOL * abs(want_loss):
        raise AssertionError(f"{contender} gives a loss of {loss}, not {want_loss}.")

    def check(path: Any, old: np.ndarray, new: np.ndarray, got: np.ndarray) -> None:
        # Measured against the update: against the weight, a wrong gradient would hardly show.
        error = np.linalg.norm(got - new) / np.linalg.norm(new - old)
        if not error <= UPDATE_RTOL:
            leaf = jax.tree_util.keystr(path, simple=True, separator=".")
            raise AssertionError(f"{contender} updates params.{leaf} wrongly, by {error:.1e}.")

    jax.tree.map_with_path(check, start, want, contender.params())
