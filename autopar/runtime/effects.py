"""What a call does on the host after its jobs: it writes refs, and fires prints and checks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from autopar.ir import compat, effects
from autopar.ir.effects import Effect
from autopar.ir.program import is_key
from autopar.layout.topology import is_distributed
from autopar.runtime.arrays import gather
from autopar.runtime.exchange import exchange


def write_refs(refs: Sequence[Any], contents: Sequence[jax.Array]) -> None:
    """A ref has one sharding for life, so the contents move to that."""
    moved = exchange(contents, [ref.sharding for ref in refs])
    with compat.no_ambient_mesh():
        for ref, array in zip(refs, moved, strict=True):
            ref[...] = array


class Effects:
    """Fires one plan's effects, in order. With several processes, the first one prints."""

    def __init__(self, own: Sequence[Effect]) -> None:
        self._own, self._has_checks = own, effects.has_checks(own)
        self._later = jax.jit(functools.partial(jax.debug.callback, self._fire, ordered=True))

    def __call__(self, values: Sequence[jax.Array]) -> None:
        """Waits for the step only if it may have to raise. Else `jax.effects_barrier` does."""
        with compat.no_ambient_mesh():
            if self._has_checks or is_distributed():
                jax.effects_barrier()
                self._fire(*gather(list(values)))
            else:
                first = make_single_device_sharding(jax.local_devices()[0])
                self._later(*exchange(values, [first] * len(values)))

    def _fire(self, *values: Any) -> None:
        arrays = [x if is_key(x.dtype) else np.asarray(x) for x in values]
        effects.fire(self._own, arrays, checks_only=jax.process_index() > 0)
