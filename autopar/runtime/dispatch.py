"""Bounds the calls that are queued on simulated devices."""

import collections
from collections.abc import Callable, Sequence

import jax

# With many multi-device calls queued, the CPU runtime of JAX 0.10 deadlocks. The limit holds for
# the process, since all steps share the runtime's threads.
_CPU_JOBS_IN_FLIGHT = 16
_in_flight: collections.deque[jax.Array] = collections.deque()


def throttled(compiled: jax.stages.Compiled) -> Callable[..., Sequence[jax.Array]]:
    """An executable whose last output is a flag, as a function that waits when many are queued."""
    if jax.default_backend() != "cpu":
        return compiled

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        while len(_in_flight) >= _CPU_JOBS_IN_FLIGHT:
            _in_flight.popleft().block_until_ready()
        results = compiled(*arrays)
        _in_flight.append(results[-1])
        return results

    return run
