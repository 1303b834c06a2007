"""How far an array on a mesh is from the one that is expected."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.ir.program import is_key
from autopar.layout.mesh import is_distributed
from autopar.runtime.shards import from_all_processes


class Distance(NamedTuple):
    """The L2 norms of a difference and of the expected array, and its number of elements."""

    error: float
    norm: float
    size: int

    @staticmethod
    def total(parts: Sequence["Distance"]) -> "Distance":
        error, norm = math.hypot(*(p.error for p in parts)), math.hypot(*(p.norm for p in parts))
        return Distance(error, norm, sum(part.size for part in parts))

    @property
    def relative(self) -> float:
        return self.error and (self.error / self.norm if self.norm else math.inf)

    def is_noise_beside(self, tree: "Distance", rtol: float) -> bool:
        """Whether both arrays are zero to within the rounding of the tree's typical entry."""
        typical = tree.norm * math.sqrt(self.size / max(tree.size, 1))
        return max(self.error, self.norm) <= rtol * typical


def distance(array: jax.Array, expected: Any) -> Distance:
    """Measures the worst replica. Integers must be equal, and so must NaNs and infinities."""
    expected = _numbers(expected)
    squares = np.zeros(len(array.sharding.device_set))  # By replica.
    for shard in array.addressable_shards:
        squares[shard.replica_id] += _error(_numbers(shard.data), expected[shard.index]) ** 2
    if is_distributed():  # As bytes, since JAX would round them to float32.
        squares = from_all_processes(squares.view(np.uint8)).view(np.float64).sum(0)
    error = math.sqrt(squares.max())
    return Distance(error, _norm(expected[np.isfinite(expected)]), expected.size)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(found, expected) else math.inf
    differs = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    error = _norm(found[differs] - expected[differs])
    return math.inf if math.isnan(error) else error


def _numbers(array: Any) -> np.ndarray:
    if is_key(array.dtype):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    is_narrow = jnp.issubdtype(array.dtype, np.floating) and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_narrow else array


def _norm(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(np.abs(array), dtype=np.float64).sum()))
