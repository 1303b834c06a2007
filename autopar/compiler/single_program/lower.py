"""Lowers a `SingleProgram` to the JAX function that each device runs inside `shard_map`.

The function keeps a dict from each slot to this device's array. Work outside the loops becomes a
`lax.switch` on the rank, a channel becomes a `ppermute`, and a loop becomes a `lax.scan`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.compiler.single_program.device_groups import lower_to_groups
from autopar.compiler.single_program.program import SingleProgram, Switch
from autopar.compiler.single_program.slots import JobBranch, Place, Slot
from autopar.compiler.single_program.tick_table import Channel, TickLoop
from autopar.compiler.spmd.lower import run_on_shards
from autopar.ir import compat
from autopar.ir.program import is_key
from autopar.layout.mesh import ProcessMesh
from autopar.resharding.routing import send_shards

_Arrays = dict[Slot, Any]
_Row = Callable[[int], Any] | None
"""Looks up a column of the tick table for this rank and tick. None outside the loops."""


class Body:
    """The function that each device runs. Create it outside `shard_map`, and call it inside."""

    def __init__(self, program: SingleProgram) -> None:
        self._program, self._mesh = program, program.mesh
        branches = (branch for branch in program.branches if branch.stages)
        self._grouped = {b.program: lower_to_groups(b, program.mesh) for b in branches}

    def __call__(self, inputs: Sequence[jax.Array], tables: Sequence[jax.Array]) -> list[jax.Array]:
        """Computes this device's outputs from its inputs and its rank's part of each tick table."""
        ports, rows = self._program.slot_arrays, iter(tables)
        arrays: _Arrays = {port.slot: x for port, x in zip(ports.inputs, inputs, strict=True)}
        # A rank with only padding in an aliased slot writes no result, so it returns that padding.
        padded = (p.slot for p in ports.inputs if p.unused and p.slot in ports.successors)
        arrays |= {ports.successors[slot]: arrays[slot] for slot in padded}
        for part in self._program.parts:
            if isinstance(part, TickLoop):
                arrays |= self._run_loop(part, arrays, next(rows)[0])
            elif isinstance(part, Channel):
                _write(part.target, _send(part, arrays, None, self._mesh), arrays, None)
            else:
                self._run_switch(part, arrays)
        outputs = [(arrays[port.slot], port.members[0].value.weak_type) for port in ports.outputs]
        return [compat.weakly_typed(x) if is_weak and not x.ndim else x for x, is_weak in outputs]

    def _run_switch(self, switch: Switch, arrays: _Arrays) -> None:
        """Runs each rank's branch of `switch`, and stores the results in `arrays`.

        All cases of `lax.switch` must return the same types, so each returns every slot that any
        branch writes: unchanged, or zeros if the slot is new. If all ranks share one branch, no
        switch is needed.
        """
        if set(switch.numbers) == {1}:
            self._call(switch.branches[0], arrays, None)
            return
        written = _written(switch.branches)

        def case(branch: JobBranch | None) -> list[Any]:
            after = self._call(branch, dict(arrays), None) if branch else arrays
            return [after[s] if s in after else jnp.zeros(s.shape, s.dtype) for s in written]

        taken, numbers = np.unique(switch.numbers, return_inverse=True)
        number = jnp.asarray(numbers)[lax.axis_index(self._program.rank_axes)]
        cases = [functools.partial(case, (None, *switch.branches)[i]) for i in taken]
        arrays.update(zip(written, lax.switch(number, cases), strict=True))

    def _run_loop(self, loop: TickLoop, arrays: _Arrays, rows: jax.Array) -> _Arrays:
        """Scans over `rows`, this rank's table row for each tick. Returns the carried slots."""
        rings = {ring: jnp.zeros((n, *ring.shape), ring.dtype) for ring, n in loop.depths.items()}
        written = _written([branch for _, branches in loop.switches for branch in branches])
        carried = list(dict.fromkeys([*rings, *written]))

        def tick(carry: list[jax.Array], entries: jax.Array) -> tuple[list[jax.Array], None]:
            now, scalars = arrays | dict(zip(carried, carry, strict=True)), list(entries)

            def row(column: int) -> jax.Array:
                return scalars[loop.columns[column]]

            # Send the previous tick's results first. If the permutes came last, XLA could start one
            # between two jobs of this tick, and make the ranks wait for each other there.
            for channel in loop.channels:
                _write(channel.target, _send(channel, now, row, self._mesh), now, row)
            self._run_jobs(loop, now, row)
            return [now[slot] for slot in carried], None

        final, _ = lax.scan(tick, [rings[s] if s in rings else arrays[s] for s in carried], rows)
        return dict(zip(carried, final, strict=True))

    def _run_jobs(self, loop: TickLoop, arrays: _Arrays, row: Callable[[int], Any]) -> None:
        """Runs the branches that the table selects for this tick, and updates `arrays`.

        XLA updates buffers in place only in the last case of a switch, so each branch gets a switch
        of its own, between skipping and running it. `taken` counts the branches that ran. The test
        on it never stops a job that is due, but makes each switch depend on the one before. Without
        that order, XLA would still copy the buffers.
        """

        def case(branch: JobBranch, runs: bool, taken: Any) -> tuple[Any, list[Any]]:
            after = self._call(branch, dict(arrays), row) if runs else arrays
            return taken + runs, [after[slot] for slot in _written([branch])]

        taken = jnp.zeros((), np.int32)
        for column, branches in loop.switches:
            for number, branch in enumerate(branches, 1):
                is_due = (row(column) == number) & (taken < len(loop.switches))
                cases = [functools.partial(case, branch, runs) for runs in (False, True)]
                taken, results = lax.switch(is_due.astype(np.int32), cases, taken)
                arrays.update(zip(_written([branch]), results, strict=True))

    def _call(self, branch: JobBranch, arrays: _Arrays, row: _Row) -> _Arrays:
        """Runs a branch's job on the slots that it reads. Stores its results in `arrays`."""
        run = self._grouped.get(branch.program) or functools.partial(run_on_shards, branch.program)
        # Identical stages share a branch, so the scope names only the kind of job.
        ops = branch.program.ops
        name = ops[0].site.scheduled_kind.name.lower() if ops and ops[0].site.in_loop else "once"
        with jax.named_scope(name):
            results = run([_read(place, arrays, row) for place in branch.reads])
        for place, x in zip(branch.writes, results, strict=True):
            _write(place, x, arrays, row)
        return arrays


def _written(branches: Sequence[JobBranch]) -> list[Slot]:
    """The slots that any of `branches` writes, each once and in a fixed order."""
    return list(dict.fromkeys(p.slot for branch in branches for p in branch.writes if p.slot))


def _position(place: Place, row: _Row) -> Any:
    """The index into a place's ring in this tick, or None if its slot is not a ring."""
    return row(place.column) if row and place.column is not None else place.position


def _read(place: Place, arrays: _Arrays, row: _Row) -> Any:
    """The value at `place`: a whole slot, one entry of a ring, or the micro-batch's number."""
    position = _position(place, row)
    if place.slot is None:  # The table's entry is itself the value.
        return position
    x = arrays[place.slot]
    return x if position is None else lax.dynamic_index_in_dim(x, position, keepdims=False)


def _write(place: Place, x: Any, arrays: _Arrays, row: _Row) -> None:
    """Stores `x` at `place` in `arrays`: as the whole slot, or as one entry of a ring."""
    assert place.slot is not None
    x = x if is_key(place.slot.dtype) else jnp.asarray(x, place.slot.dtype)
    if (position := _position(place, row)) is not None:
        x = lax.dynamic_update_index_in_dim(arrays[place.slot], x, position, 0)
    arrays[place.slot] = x


def _send(channel: Channel, arrays: _Arrays, row: _Row, mesh: ProcessMesh) -> Any:
    """Runs a channel's permute, and returns the shard that this device has afterwards."""
    x = _read(channel.source, arrays, row)
    is_empty = not math.prod(x.shape)  # Collectives refuse empty arrays.
    return x if is_empty else send_shards(x, channel.senders, mesh, channel.has_stayers)
