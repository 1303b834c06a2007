"""Works out, for each array of a call, its layout, its part in the batch, and its successor."""

import collections
import difflib
import fnmatch
from collections.abc import Mapping, Sequence

from jax.sharding import PartitionSpec

from autopar.api.trees import Path
from autopar.errors import ArgumentError, BatchError, LayoutError, StrategyError
from autopar.ir.program import Value
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import BATCH_AXES, PIPELINE_AXIS, ProcessMesh
from autopar.layout.placements import Placement, Shard
from autopar.strategy import Pipeline, is_given

Sharding = PartitionSpec | Sequence[Placement]
_Arrays = Sequence[tuple[str, Value]]


def check_shardings(shardings: Mapping[str, Sharding], mesh: ProcessMesh) -> None:
    """Raises if a layout is impossible on the mesh, whatever leaf it meets."""
    if not isinstance(shardings, Mapping) or not all(isinstance(key, str) for key in shardings):
        raise ArgumentError(
            'shardings must map path patterns to layouts, as in {"*.up.kernel": P(None, "tp")}, '
            f"but is {shardings!r}."
        )
    for pattern, sharding in shardings.items():
        if not isinstance(sharding, PartitionSpec | list | tuple):
            raise ArgumentError(
                f"shardings[{pattern!r}] must be a PartitionSpec or a list of placements, but is "
                f"{sharding!r}."
            )
        try:
            attr = _attr(sharding, mesh, _rank(sharding))
            if attr.partial:
                raise LayoutError("An argument holds whole values, so it cannot be Partial.")
            if any(PIPELINE_AXIS in axes for axes in attr.dims_mapping):
                raise LayoutError("pp holds stages, which get their weights without being told.")
        except LayoutError as error:
            raise LayoutError(f"shardings[{pattern!r}]: {error}") from None


def _rank(sharding: Sharding) -> int:
    if isinstance(sharding, PartitionSpec):
        return len(sharding)
    return max((max(p.dim + 1, -p.dim) for p in sharding if isinstance(p, Shard)), default=0)


def _attr(sharding: Sharding, mesh: ProcessMesh, ndim: int) -> TensorDistAttr:
    if isinstance(sharding, PartitionSpec):
        return TensorDistAttr.from_spec(mesh, sharding, ndim)
    return TensorDistAttr.from_placements(mesh, sharding, ndim)


def match_shardings(
    arrays: _Arrays, shardings: Mapping[str, Sharding], mesh: ProcessMesh
) -> list[TensorDistAttr | None]:
    """The layout that the first matching pattern gives each array."""
    pins: list[TensorDistAttr | None] = [None] * len(arrays)
    for pattern, sharding in shardings.items():
        named = [i for i, (path, _) in enumerate(arrays) if fnmatch.fnmatchcase(path, pattern)]
        fitting = [i for i in named if arrays[i][1].ndim >= _rank(sharding)]
        if named and not fitting:
            path, value = arrays[named[0]]
            raise LayoutError(
                f"shardings[{pattern!r}] is for {_rank(sharding)} dimensions, but the leaves that "
                f"it names have fewer: {path} has shape {value.shape}. Shorten the spec."
            )
        if not named:
            raise LayoutError(
                f"The pattern {pattern!r} in shardings matches no leaf. The nearest paths are "
                f"{', '.join(_nearest(pattern, [path for path, _ in arrays]))}. A path starts "
                "with the argument's name, and * matches any text, dots included."
            )
        for i in fitting:
            pins[i] = pins[i] or _attr(sharding, mesh, arrays[i][1].ndim)
    return pins


def _nearest(pattern: str, paths: Sequence[str]) -> list[str]:
    text = pattern.replace("*", "")

    def likeness(path: str) -> float:
        compared = path[-len(text) :] if pattern.startswith("*") else path
        return difflib.SequenceMatcher(None, text, compared).ratio()

    return sorted(paths, key=likeness, reverse=True)[:3]


def split_examples(
    pin: TensorDistAttr | None, value: Value, mesh: ProcessMesh
) -> TensorDistAttr | None:
    """The layout of a batch leaf: the batch axes on dimension 0, and what `pin` asks besides."""
    dims = list(pin.dims_mapping) if pin else [()] * value.ndim
    taken = {axis for axes in dims for axis in axes}
    free = tuple(axis for axis in mesh.dim_names if axis in BATCH_AXES and axis not in taken)
    return TensorDistAttr(mesh, [(*free, *dims[0]), *dims[1:]]) if dims else pin


def count_micro_batches(batch: _Arrays, mesh: ProcessMesh, pipeline: Pipeline) -> int:
    """How many micro-batches a step has. Raises if the batch cannot be split as asked."""
    replicas = mesh.axis_size(*BATCH_AXES)
    if not splits_batch(mesh, pipeline):
        return 1
    path, size = _batch_size(batch)
    count, each = (pipeline.accumulate_steps, pipeline.micro_batch_size)
    if pipeline.enable is False:
        count, each = 1, None
    on_replicas = f" on {replicas} data-parallel replicas" if replicas > 1 else ""
    if each is not None:
        if size % (each * replicas):
            raise BatchError(
                f"{path} has {size} examples, which cannot be split into micro-batches of {each}"
                f"{on_replicas}. Use a batch that is a multiple of {each * replicas}."
            )
        if is_given(count) and count * each * replicas != size:
            raise StrategyError(
                f"accumulate_steps={count} and micro_batch_size={each}{on_replicas} make "
                f"{count * each * replicas} examples, but {path} has {size}. Give just one of them."
            )
        return size // (each * replicas)
    if size % (count * replicas):
        into = f"into {count} micro-batches{on_replicas}" if count > 1 else on_replicas.strip()
        fitting = [n for n in range(1, size + 1) if size % (n * replicas) == 0]
        other = (
            f", or accumulate_steps={min(fitting, key=lambda n: abs(n - count))}" if fitting else ""
        )
        raise BatchError(
            f"{path} has {size} examples, which cannot be split {into}. Use a batch that is a "
            f"multiple of {count * replicas}{other}."
        )
    return int(count)


def splits_batch(mesh: ProcessMesh, pipeline: Pipeline) -> bool:
    asked = pipeline.accumulate_steps > 1 or pipeline.micro_batch_size is not None
    return mesh.axis_size(*BATCH_AXES) > 1 or (asked and pipeline.enable is not False)


def _batch_size(batch: _Arrays) -> tuple[str, int]:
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
                f"All the leaves of a batch must agree. {remedy}"
            )
    if size == 0:
        raise BatchError(f"{first} has no examples. Pass a batch that is not empty.")
    return first, size


def pair_outputs(
    inputs: Mapping[int, tuple[Path, Value]], outputs: Sequence[tuple[Path, Value]]
) -> tuple[int | None, ...]:
    """The input that each output replaces: one of its type, whose path ends most like its own.

    A wrong guess costs a transfer, never a wrong number.
    """
    replaces: list[int | None] = [None] * len(outputs)
    free = dict(inputs)
    for length in range(max((len(path) for path, _ in outputs), default=0), -1, -1):
        waiting = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
        for i, (path, value) in free.items():
            # With no key in common, only a bare array is taken to be replaced.
            if len(path) >= length and (length or len(path) == 1):
                waiting[path[len(path) - length :], value.shape, value.dtype].append(i)
        for j, (path, value) in enumerate(outputs):
            candidates = waiting[path[len(path) - length :], value.shape, value.dtype]
            if replaces[j] is None and len(path) >= length and candidates:
                replaces[j] = old = candidates.popleft()
                del free[old]
    return tuple(replaces)
