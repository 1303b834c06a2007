"""`Call`: the arguments of one call of a step, as flat arrays."""

import copy
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from autopar.errors import ArgumentError, UnsupportedError
from autopar.ir import compat, settings
from autopar.ir.program import PINNED, Value
from autopar.stored_array import StoredArray
from autopar.tracing import trees
from autopar.tracing.signature import Argument, Signature


class Call:
    """The arguments of a call, flattened. `tracks` is passed to `trees.flatten`.

    Attributes:
        static: For each argument, its value if it is static, and otherwise `None`.
        leaves: The arrays of the other arguments.
        refs: Those that are a `jax.Ref`, by position.
        types: For each leaf, its shape, dtype, weak type, and whether it is in pinned host memory.
    """

    def __init__(
        self,
        signature: Signature,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tracks: bool = False,
    ):
        self.arguments = signature.describe(len(args), kwargs)
        given = list(zip(self.arguments, (*args, *kwargs.values()), strict=True))
        self.static = tuple(value if argument.is_static else None for argument, value in given)
        self._tree = tuple(None if argument.is_static else value for argument, value in given)
        self.flattening = how = signature.flattening
        self.leaves, self.structure, self.objects = trees.flatten(self._tree, (), tracks, how)
        self._given = tuple(self.leaves)
        others = [i for i, x in enumerate(self.leaves) if not _is_plain_array(x.__class__)]
        self.refs = {i: self.leaves[i] for i in others if isinstance(self.leaves[i], jax.Ref)}
        self.types = tuple(map(self._type, range(len(self.leaves))))

    @property
    def key(self) -> Hashable:
        """The cache key: calls with equal keys share a plan."""
        for argument, value in zip(self.arguments, self.static, strict=True):
            try:
                hash(value)
            except TypeError:
                raise ArgumentError(
                    f"{argument.name} is static, so it must be hashable, but it is a "
                    f"{type(value).__name__}. Use a tuple or a frozen dataclass."
                ) from None
        static = tuple((type(value), value) for value in self.static)
        return self.arguments, static, self.structure, self.types, (*self.refs,), settings.current()

    def resized(self, shapes: Mapping[int, tuple[Any, ...]]) -> "Call":
        """A copy for planning, in which some leaves have other shapes, which may be symbolic."""
        call = copy.copy(self)
        call.types = tuple((shapes.get(i, old[0]), *old[1:]) for i, old in enumerate(self.types))
        return call

    def in_memories(self, is_on_host: Sequence[bool]) -> "Call":
        """A copy for planning, in which these leaves are in pinned host memory too."""
        call, pairs = copy.copy(self), zip(self.types, is_on_host, strict=False)
        call.types = tuple((*old[:3], old[3] or is_moved) for old, is_moved in pairs)
        return call

    def values(self) -> list[Value]:
        """A new IR value of each leaf's type."""
        return [Value(*leaf_type[:3]) for leaf_type in self.types]

    @property
    def on_host(self) -> list[int]:
        """The indices of the leaves that are in pinned host memory."""
        return [i for i, leaf_type in enumerate(self.types) if leaf_type[3]]

    @functools.cached_property
    def paths(self) -> trees.Paths:
        names = [argument.name for argument in self.arguments]
        return trees.find_paths(self._tree, names, self.structure, self._given)

    def path(self, leaf: int) -> str:
        return ".".join(self.paths.arrays[leaf])

    def given(self, name: str) -> Any:
        """The value of an argument, or `None` if it is static."""
        return self._tree[[argument.name for argument in self.arguments].index(name)]

    def owner(self, leaf: int) -> Argument:
        """The argument that an array belongs to."""
        return self.arguments[self.paths.owners[leaf] or 0]

    def with_data(self, among: Sequence[int] | None = None) -> "Call":
        """Returns this call, after checking that its leaves, or those `among`, hold data.

        Each ref among the `leaves` gives way to a copy of its contents.

        Call it before anything is donated, so that a rejected call deletes no array.
        """
        for i in range(len(self.leaves)) if among is None else among:
            leaf = self.leaves[i]
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise ArgumentError(
                    f"{self.path(i)} is a ShapeDtypeStruct. Those serve step.plan and "
                    "step.compile; running or placing needs arrays."
                )
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ArgumentError(
                    f"{self.path(i)} has been deleted, most likely by donation to an earlier call. "
                    "Pass what that call returned, or leave the argument out of donate_argnums. "
                    "An Engine donates unless it has donate=False."
                )
        if len({*map(id, self.refs.values())}) < len(self.refs):
            raise ArgumentError("One ref is passed twice. Pass it once.")
        for i, ref in self.refs.items():
            self.leaves[i] = contents_of(ref)
        return self

    def with_refs(self, leaves: Sequence[Any]) -> list[Any]:
        """`leaves`, with this call's refs in their places again."""
        return [self.refs.get(i, leaf) for i, leaf in enumerate(leaves)]

    def with_static(self, dynamic: Sequence[Any]) -> tuple[Any, ...]:
        """All the arguments in order: `dynamic`, with the static ones in place of its `None`s."""
        values = zip(self.arguments, self.static, dynamic, strict=True)
        return tuple(static if argument.is_static else value for argument, static, value in values)

    def _type(self, i: int) -> tuple[Any, ...]:
        leaf = self.leaves[i]
        if _is_plain_array(leaf.__class__) and isinstance(leaf.sharding, NamedSharding):
            aval = leaf.aval
            return aval.shape, aval.dtype, aval.weak_type, leaf.sharding.memory_kind == PINNED
        if isinstance(leaf, StoredArray):
            return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False, False
        if isinstance(leaf, jax.core.Tracer):
            raise UnsupportedError(
                f"{self.path(i)} is being traced by jax.jit, jax.grad or jax.vmap. Put "
                "ap.parallelize outermost, with those transformations inside it."
            )
        try:
            aval = jax.typeof(leaf)
        except (TypeError, OverflowError):
            raise ArgumentError(
                f"{self.path(i)} is a {type(leaf).__name__} that JAX cannot take as an array. "
                "Convert it, move it to a static argument, or give filter=True, as for Equinox."
            ) from None
        memory_kind = getattr(getattr(leaf, "sharding", None), "memory_kind", None)
        return aval.shape, aval.dtype, aval.weak_type, memory_kind == PINNED


@functools.cache
def _is_plain_array(kind: type) -> bool:
    """Asking each of hundreds of leaves with `isinstance` and `jax.typeof` would slow each step."""
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def contents_of(ref: Any) -> jax.Array:
    with compat.no_ambient_mesh():
        return ref[...]
