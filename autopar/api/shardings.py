"""Reads the `shardings` argument: patterns over leaf paths, and their layouts."""

import difflib
import fnmatch
from collections.abc import Mapping, Sequence

from jax.sharding import PartitionSpec

from autopar.errors import ArgumentError, LayoutError
from autopar.ir.program import Value
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import PIPELINE_AXIS, ProcessMesh
from autopar.layout.placements import Placement, Shard

Sharding = PartitionSpec | Sequence[Placement]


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
            if any(axes is PartitionSpec.UNCONSTRAINED for axes in sharding):
                raise LayoutError("An argument's layout is whole: use None, or leave the leaf out.")
            attr = _attr(sharding, mesh, _least_ndim(sharding))
            if attr.partial:
                raise LayoutError("An argument holds whole values, so it cannot be Partial.")
            if any(PIPELINE_AXIS in axes for axes in attr.dims_mapping):
                raise LayoutError("pp holds stages, which get their weights without being told.")
        except LayoutError as error:
            raise LayoutError(f"shardings[{pattern!r}]: {error}") from None


def _least_ndim(sharding: Sharding) -> int:
    if isinstance(sharding, PartitionSpec):
        return len(sharding)
    return max((max(p.dim + 1, -p.dim) for p in sharding if isinstance(p, Shard)), default=0)


def _attr(sharding: Sharding, mesh: ProcessMesh, ndim: int) -> TensorDistAttr:
    if isinstance(sharding, PartitionSpec):
        return TensorDistAttr.from_spec(mesh, sharding, ndim)
    return TensorDistAttr.from_placements(mesh, sharding, ndim)


def match_shardings(
    arrays: Sequence[tuple[str, Value]], shardings: Mapping[str, Sharding], mesh: ProcessMesh
) -> list[TensorDistAttr | None]:
    """The layout that the first matching pattern gives each array."""
    pins: list[TensorDistAttr | None] = [None] * len(arrays)
    for pattern, sharding in shardings.items():
        named = [i for i, (path, _) in enumerate(arrays) if fnmatch.fnmatchcase(path, pattern)]
        fitting = [i for i in named if arrays[i][1].ndim >= _least_ndim(sharding)]
        if named and not fitting:
            path, value = arrays[named[0]]
            raise LayoutError(
                f"shardings[{pattern!r}] is for {_least_ndim(sharding)} dimensions, but the "
                f"leaves that it names have fewer: {path} has shape {value.shape}. Shorten it."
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
