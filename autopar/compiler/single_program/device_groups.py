"""Runs a job on a stage that is not a slice of the mesh along `pp`, such as devices 0, 1 and 5.

No axis of the whole mesh names such a stage's devices. So the job is traced on the stage's own
axes, and each collective is then rewritten as one over the whole mesh, with `axis_index_groups`
that keep it within the stage.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.compiler.single_program.slots import JobBranch
from autopar.compiler.single_program.verify import refuse_in_branch
from autopar.compiler.spmd.lower import run_on_shards
from autopar.ir.evaluate import bind, evaluate
from autopar.ir.program import Op
from autopar.ir.trace import trace_on_axes
from autopar.layout.mesh import ProcessMesh

_REDUCTIONS = {"psum": lax.psum, "pmax": lax.pmax, "pmin": lax.pmin}
_EXCHANGES = {"all_gather", "all_to_all", "axis_index", "reduce_scatter"}


def lower_to_groups(branch: JobBranch, mesh: ProcessMesh) -> Callable[[Sequence[Any]], list[Any]]:
    """Returns a function from a device's input shards of `branch` to its output shards.

    Call `lower_to_groups` outside `shard_map`, since it traces on the stage's own axes, and call
    the function that it returns inside.
    """
    program, stage = branch.program, branch.stages[0]
    shards = [v.like(program.attrs[v].local_shape(v.shape)) for v in program.inputs]
    axes = list(zip(stage.dim_names, stage.shape, strict=True))
    local = trace_on_axes(lambda *xs: run_on_shards(program, xs), shards, axes)

    def apply(op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.name == "ppermute":
            refuse_in_branch(op.source, op.name, op.params["axis_name"])
        if op.name in _REDUCTIONS or op.name in _EXCHANGES:
            return _Groups(op, branch.stages, mesh).run(op, args)
        return bind(op, args, apply)

    return lambda given: evaluate(local, given, apply)


class _Groups:
    """The `axis_index_groups` over the whole mesh for one collective `op` of the given stages.

    Attributes:
        size: The number of devices in each group that really runs the collective.
        index_in_group: Each device's index within its group, by its position in the whole mesh.
        groups: The real groups, and then filler groups of all the other devices.
        are_equal: Whether the filler groups have `size` devices too. Otherwise each has one.
    """

    def __init__(self, op: Op, stages: Sequence[ProcessMesh], mesh: ProcessMesh) -> None:
        names = op.params.get("axis_name", op.params.get("axes"))
        dims = [stages[0].dim_names.index(n) for n in np.atleast_1d(names).tolist()]
        position = {device: i for i, device in enumerate(mesh.process_ids)}
        devices = [position[device] for stage in stages for device in stage.process_ids]
        grid = np.reshape(devices, (-1, *stages[0].shape))
        grid = np.moveaxis(grid, [d + 1 for d in dims], range(-len(dims), 0))
        rows = grid.reshape(-1, int(np.prod(grid.shape[-len(dims) :])))
        if own := op.params.get("axis_index_groups"):
            rows = rows[:, np.array(own)].reshape(-1, len(own[0]))
        self.axes, self.size = mesh.dim_names, rows.shape[1]
        self.index_in_group = np.zeros(mesh.size, np.int32)
        self.index_in_group[rows] = np.arange(self.size)
        # XLA wants every device in a group, even those that never take this branch.
        others = np.setdiff1d(np.arange(mesh.size), rows)
        self.are_equal = len(others) % self.size == 0
        filler = others.reshape(-1, self.size if self.are_equal else 1)
        self.groups = rows.tolist() + filler.tolist()

    def run(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        """Runs the collective `op` within these groups, and returns its results."""
        if op.name in _REDUCTIONS:
            return _REDUCTIONS[op.name](list(args), self.axes, axis_index_groups=self.groups)
        if op.name == "axis_index":
            return [self._index()]
        if self.are_equal:
            changes = {"axis_name": self.axes, "axis_index_groups": tuple(map(tuple, self.groups))}
            return bind(op.replace(params={**op.params, **changes}), args)
        return [self._emulate_with_psum(op, args[0]).reshape(op.outputs[0].shape)]

    def _emulate_with_psum(self, op: Op, x: jax.Array) -> jax.Array:
        """Runs a `reduce_scatter`, `all_gather` or `all_to_all` by means of a `psum`.

        Only reductions accept groups of unequal sizes. To gather, each device writes its shard into
        its own row of a blank array, and the group sums those arrays.
        """
        if op.name == "reduce_scatter":
            total = lax.psum(x, self.axes, axis_index_groups=self.groups)
            return self._own_share(total, op.params["scatter_dimension"])
        # The blank is -0.0, since x + -0.0 is always x, while -0.0 + 0.0 loses its sign.
        blank = jnp.full((self.size, *x.shape), -0.0).astype(x.dtype)
        placed = lax.dynamic_update_index_in_dim(blank, x, self._index(), 0)
        shards = lax.psum(placed, self.axes, axis_index_groups=self.groups).astype(x.dtype)
        if op.name == "all_gather":
            return jnp.moveaxis(shards, 0, op.params["all_gather_dimension"])
        shares = self._own_share(shards, op.params["split_axis"] + 1)
        return jnp.moveaxis(shares, 0, op.params["concat_axis"])

    def _own_share(self, x: jax.Array, dim: int) -> jax.Array:
        """This device's slice of `x`, when `dim` is divided evenly among its group."""
        size = x.shape[dim] // self.size
        return lax.dynamic_slice_in_dim(x, self._index() * size, size, dim)

    def _index(self) -> jax.Array:
        """This device's index within its group: `axis_index` on the stage's own axes."""
        return jnp.asarray(self.index_in_group)[lax.axis_index(self.axes)]
