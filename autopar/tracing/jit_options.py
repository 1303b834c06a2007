"""The options that `parallelize` shares with `jax.jit`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from autopar.errors import ArgumentError, LayoutError, unknown_name
from autopar.tracing import trees
from autopar.tracing.shardings import nearest_paths
from autopar.tracing.trees import Path

_REMEDIES = {
    "device": "Give a mesh with that device.",
    "backend": "Choose the backend with JAX_PLATFORMS.",
    "inline": "A step is outermost, so there is nothing to inline it in. Leave it out.",
    "abstracted_axes": "Each set of shapes gets a plan. For symbolic sizes, see ap.export.",
    "donate": "Name the arguments to donate with donate_argnums or donate_argnames.",
    "static_broadcasted_argnums": "Use static_argnums.",
    "devices": "Give a mesh of those devices.",
    **dict.fromkeys(
        ("axis_name", "axis_size", "in_axes", "out_axes"),
        "The step is written for one device and the whole batch, with no axis to map. Leave it "
        "out, and give a mesh such as ap.make_mesh(dp=8).",
    ),
}


@dataclasses.dataclass(frozen=True)
class JitOptions:
    """As for `jax.jit`. The shardings are pytree prefixes, in which `None` leaves a layout open."""

    in_shardings: Any = None
    out_shardings: Any = None
    compiler_options: Mapping[str, Any] | None = None
    keep_unused: bool = False

    def __post_init__(self) -> None:
        for name in ("in_shardings", "out_shardings"):
            for leaf in jax.tree.leaves(getattr(self, name)):
                if not isinstance(leaf, Sharding | PartitionSpec):
                    raise ArgumentError(
                        f"{name} may hold shardings, PartitionSpecs and None, but holds {leaf!r}."
                    )
        if not isinstance(self.compiler_options, Mapping | None):
            raise ArgumentError(f"compiler_options must be a dict, not {self.compiler_options!r}.")

    @property
    def mesh(self) -> Any:
        """The largest mesh that the shardings name, if any."""
        leaves = jax.tree.leaves((self.in_shardings, self.out_shardings))
        meshes = [leaf.mesh for leaf in leaves if isinstance(leaf, NamedSharding)]
        return max(meshes, key=lambda mesh: mesh.size, default=None)


def refuse_others(given: Mapping[str, Any], known: Sequence[str]) -> None:
    """Raises for the options of `jax.jit` and its relatives that `parallelize` does not have."""
    for name in given:
        if name in _REMEDIES:
            raise ArgumentError(f"parallelize has no {name}. {_REMEDIES[name]}")
        raise ArgumentError(unknown_name("option", name, known))


def spread(option: str, prefix: Any, names: Sequence[str], paths: Sequence[Path]) -> list[Any]:
    """The sharding that a prefix gives the leaf at each path, or `None`.

    `prefix` has an entry for each of the `names`, with which the paths start. Going by paths lets
    Flax's boxes and NNX states stand in for the arrays and objects that they describe.
    """
    if prefix is None or isinstance(prefix, Sharding | PartitionSpec):
        prefix = [prefix] * len(names)
    if not isinstance(prefix, tuple | list) or len(prefix) != len(names):
        raise ArgumentError(
            f"{option} must have an entry for each positional argument that is not static: "
            f"{', '.join(names)}."
        )
    given = {
        (name, *path): jax.tree.leaves(node)[0]
        for name, entry in zip(names, prefix, strict=True)
        for path, node in trees.with_paths(entry, set())
    }
    starts = {path[:n] for path in paths for n in range(1, len(path) + 1)}
    for path in sorted(given.keys() - starts):
        if len(path) > 1 and path[:1] in starts:
            nearest = nearest_paths(".".join(path), [".".join(other) for other in paths])
            raise LayoutError(
                f"{option} has a sharding for {'.'.join(path)}, which holds no array. The nearest "
                f"paths are {', '.join(nearest)}."
            )
    return [next((given[p[:n]] for n in range(len(p) + 1) if p[:n] in given), None) for p in paths]
