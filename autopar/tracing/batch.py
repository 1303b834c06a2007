"""Checks that the batch divides into micro-batches and replicas, and chooses its sharding."""

import dataclasses
from collections.abc import Iterable, Sequence

from autopar.errors import BatchError, StrategyError
from autopar.ir.program import Value
from autopar.layout.constraint import Constraint
from autopar.layout.mesh import (
    BATCH_AXES,
    EXPERT_AXIS,
    SEQUENCE_AXIS,
    ProcessMesh,
    role_axes,
    role_size,
)
from autopar.limits import MOST_JOBS
from autopar.options.strategy import Pipeline

_Arrays = Sequence[tuple[str, Value]]


def example_axes(batch: _Arrays, mesh: ProcessMesh, micro_batches: int) -> tuple[str, ...]:
    """The mesh axes that shard the batch's dimension 0: `dp`, `fsdp`, and `ep` if it divides."""
    shares = micro_batches * role_size(mesh, *BATCH_AXES, EXPERT_AXIS)
    divides = all(value.ndim and value.shape[0] % shares == 0 for _, value in batch)
    return role_axes(mesh, *BATCH_AXES, *[EXPERT_AXIS] * divides)


def count_replicas(
    batch: _Arrays,
    mesh: ProcessMesh,
    micro_batches: int,
    axes: Sequence[str],
    arrived: Iterable[Constraint | None],
) -> int:
    """How many devices share a micro-batch: along `axes`, and those on which it arrived split."""
    own = {axis for constraint in arrived if constraint for axis in constraint.dims_mapping[0]}
    most = mesh.axis_size(*axes, *own)
    divides = own and all(
        value.ndim and value.shape[0] % (micro_batches * most) == 0 for _, value in batch
    )
    return most if divides else mesh.axis_size(*axes)


def split_examples(
    constraint: Constraint | None, value: Value, mesh: ProcessMesh, axes: Sequence[str]
) -> Constraint:
    """The sharding of a batch leaf: `axes` on dimension 0 and `cp` on 1, added to `constraint`.

    An axis that the constraint already names stays there, and a dimension of size 0 or 1 gets none.
    """
    constraint = constraint or Constraint(((),) * value.ndim, is_open=True)
    by_role = [axes, role_axes(mesh, SEQUENCE_AXIS), *[[]] * value.ndim]
    dims = tuple(
        (*(axis for axis in added if axis not in constraint.axes and size not in (0, 1)), *asked)
        for added, asked, size in zip(by_role, constraint.dims_mapping, value.shape, strict=False)
    )
    return dataclasses.replace(constraint, dims_mapping=dims)


def count_micro_batches(batch: _Arrays, mesh: ProcessMesh, pipeline: Pipeline) -> int:
    """The number of micro-batches that `pipeline` asks for. Raises if the batch does not divide."""
    replicas = role_size(mesh, *BATCH_AXES)
    if not splits_batch(mesh, pipeline):
        return 1
    is_whole = not _asks_for_micro_batches(pipeline)
    if is_whole and len({value.shape[0] for _, value in batch if value.ndim}) > 1:
        for array in batch:  # Such as a packed graph's nodes and edges, which are padded to divide.
            _batch_size([array])
        return 1
    path, size = _batch_size(batch)
    count, each = pipeline.accumulate_steps, pipeline.micro_batch_size
    if pipeline.enable is False:
        count, each = 1, None
    on_replicas = f" on {replicas} data-parallel replicas" if replicas > 1 else ""
    if each is not None:
        if size % (each * replicas):
            raise BatchError(
                f"{path} has {size} examples, which cannot be split into micro-batches of {each}"
                f"{on_replicas}. Use a batch that is a multiple of {each * replicas}."
            )
        if count > 1 and count * each * replicas != size:
            raise StrategyError(
                f"accumulate_steps={count} and micro_batch_size={each}{on_replicas} make "
                f"{count * each * replicas} examples, but {path} has {size}. Give just one of them."
            )
        return size // (each * replicas)
    if size % (count * replicas):
        into = f"into {count} micro-batches{on_replicas}" if count > 1 else on_replicas.strip()
        fitting = [n for n in range(1, min(size, MOST_JOBS) + 1) if size % (n * replicas) == 0]
        nearest = min(fitting, key=lambda n: abs(n - count), default=None)
        other = f", or accumulate_steps={nearest}" if nearest else ""
        raise BatchError(
            f"{path} has {size} examples, which cannot be split {into}. Use a batch that is a "
            f"multiple of {count * replicas}{other}."
        )
    return int(count)


def fit_micro_batches(batch: _Arrays, mesh: ProcessMesh, pipeline: Pipeline) -> int:
    """The largest micro-batch count, up to the one asked for, that divides the batch; or else 1."""
    if not splits_batch(mesh, pipeline) or pipeline.enable is False:
        return 1
    (_, size), replicas = _batch_size(batch), role_size(mesh, *BATCH_AXES)
    each, mode = pipeline.micro_batch_size, pipeline.schedule_mode
    most = -(-size // (each * replicas)) if each else pipeline.accumulate_steps
    for count in range(min(most, size // replicas, MOST_JOBS), 1, -1):
        suits_schedule = isinstance(mode, str) or count == mode.micro_batches
        if size % (count * replicas) == 0 and suits_schedule:
            return count
    return 1


def splits_batch(mesh: ProcessMesh, pipeline: Pipeline) -> bool:
    """Whether the batch is divided at all, among replicas or into micro-batches."""
    return role_size(mesh, *BATCH_AXES) > 1 or _asks_for_micro_batches(pipeline)


def _asks_for_micro_batches(pipeline: Pipeline) -> bool:
    asked = pipeline.accumulate_steps > 1 or pipeline.micro_batch_size is not None
    return asked and pipeline.enable is not False


def _batch_size(batch: _Arrays) -> tuple[str, int]:
    """The first leaf's path, for errors, and the batch size. Raises unless all leaves agree."""
    if not batch:
        raise BatchError("The batch holds no arrays, so there is nothing to split.")
    remedy = "Pass what does not hold examples as another argument."
    for path, value in batch:
        if value.ndim == 0:
            raise BatchError(f"{path} is a scalar, with no dimension 0 to split. {remedy}")
    first, size = batch[0][0], batch[0][1].shape[0]
    for path, value in batch:
        if value.shape[0] != size:
            raise BatchError(
                f"{path} has {value.shape[0]} examples along dimension 0, but {first} has {size}. "
                f"With micro-batches, all the leaves of a batch must agree. {remedy}"
            )
    if size == 0:
        raise BatchError(f"{first} has no examples. Pass a batch that is not empty.")
    return first, size
