"""GPipe written by hand with `shard_map`: the usual way to pipeline a model in JAX.

Stage weights are stacked, a `scan` runs the ticks, `ppermute` passes activations on, and
`jax.grad` derives the backward pipeline from outside.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.contender import Contender
from benchmarks.workload import Batch, Params, Workload, forward, sgd, squared_error

NAME = "shard_map GPipe"

Stage = Callable[[Params, jax.Array, jax.Array], jax.Array]


def _always(params: Params, x: jax.Array, busy: jax.Array) -> jax.Array:
    return forward(params, x)


def _when_busy(params: Params, x: jax.Array, busy: jax.Array) -> jax.Array:
    # An accelerator loses nothing by computing in the bubble, but a simulated device takes
    # a core from a stage that has real work.
    return jax.lax.cond(busy, forward, lambda _, x: x, params, x)


# Under `scan`, remat needs no guard against common subexpression elimination.
_remat = partial(jax.checkpoint, prevent_cse=False)
_keep_matmuls = partial(_remat, policy=jax.checkpoint_policies.dots_saveable)

VARIANTS: dict[str, Stage] = {
    "no remat": _always,
    "full remat": _remat(_always),
    "remat but for matmuls": _keep_matmuls(_always),
    # Skipping without remat is far slower: `cond` saves the weights again at every tick.
    "full remat, idle ticks skipped": _remat(_when_busy),
    "remat but for matmuls, idle ticks skipped": _keep_matmuls(_when_busy),
}


def contenders(workload: Workload, stages: int) -> list[Contender]:
    mesh = Mesh(np.array(jax.devices()[:stages]), ("pp",))
    return [
        Contender(
            NAME,
            variant,
            _make_step(stage, mesh),
            jax.device_put(_stack(workload.params(), stages), NamedSharding(mesh, P("pp"))),
            jax.device_put(workload.split(workload.batch()), NamedSharding(mesh, P())),
            partial(_unstack, stages=stages),
        )
        for variant, stage in VARIANTS.items()
    ]


def _make_step(stage: Stage, mesh: Mesh) -> Callable[[Params, Batch], tuple[Params, jax.Array]]:
    last = mesh.size - 1
    to_next = [(rank, rank + 1) for rank in range(last)]

    @jax.shard_map(mesh=mesh, in_specs=(P("pp"), P()), out_specs=P())
    def loss_fn(stacked: Params, batch: Batch) -> jax.Array:
        params = jax.tree.map(lambda leaf: leaf[0], stacked)
        rank = jax.lax.axis_index("pp")
        count = len(batch["inputs"])

        def tick(received: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
            fed = batch["inputs"][jnp.minimum(time, count - 1)]
            busy = (rank <= time) & (time < rank + count)
            outputs = stage(params, jnp.where(rank == 0, fed, received), busy)
            return jax.lax.ppermute(outputs, "pp", to_next), outputs

        empty = jax.lax.pcast(jnp.zeros_like(batch["inputs"][0]), "pp", to="varying")
        _, outputs = jax.lax.scan(tick, empty, jnp.arange(count + last))
        loss = squared_error(outputs[last:], batch["targets"])
        return jax.lax.psum(jnp.where(rank == last, loss, 0), "pp")

    def step(stacked: Params, batch: Batch) -> tuple[Params, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(stacked, batch)
        return sgd(stacked, grads), loss

    return jax.jit(step, donate_argnums=0)


def _stack(params: Params, stages: int) -> Params:
    """One stage's blocks, each leaf with a leading dimension of stages."""
    depth = len(params) // stages
    return [jax.tree.map(lambda *leaves: np.stack(leaves), *params[i::depth]) for i in range(depth)]


def _unstack(stacked: Params, stages: int) -> Params:
    return [jax.tree.map(itemgetter(rank), block) for rank in range(stages) for block in stacked]
