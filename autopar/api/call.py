"""One call of a step: its arguments as flat arrays, and its function as a flat function."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax

from autopar.api import trees
from autopar.api.signature import Argument, Signature
from autopar.api.trees import Path, Structure
from autopar.errors import ArgumentError, UnsupportedError
from autopar.ir.program import Value

# These change what a function traces to, so `jax.jit` keys its cache by them too.
_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable")


class Call:
    """The arguments of a call, flattened. Create and use it within `trees.tracking_objects`."""

    def __init__(self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]):
        self.arguments = signature.describe(len(args), kwargs)
        given = list(zip(self.arguments, (*args, *kwargs.values()), strict=True))
        self.static = tuple(value if argument.is_static else None for argument, value in given)
        self._tree = tuple(None if argument.is_static else value for argument, value in given)
        self.leaves, self.structure, self.objects = trees.flatten(self._tree)
        self.types = tuple(self._type(i) for i in range(len(self.leaves)))

    @property
    def key(self) -> Hashable:
        """Calls with equal keys share a plan."""
        for argument, value in zip(self.arguments, self.static, strict=True):
            try:
                hash(value)
            except TypeError:
                raise ArgumentError(
                    f"{argument.name} is static, so it must be hashable, but it is a "
                    f"{type(value).__name__}. Use a tuple or a frozen dataclass."
                ) from None
        settings = tuple(getattr(jax.config, name) for name in _SETTINGS)
        static = tuple((type(value), value) for value in self.static)
        return self.arguments, static, self.structure, self.types, settings

    def values(self) -> list[Value]:
        return [Value(*leaf_type) for leaf_type in self.types]

    def owners(self) -> list[Argument]:
        """The argument that each array belongs to."""
        paths, _ = trees.leaf_paths(self._tree, self.structure, self.leaves)
        return [self.arguments[int(path[0])] for path in paths]

    def paths(self) -> tuple[list[Path], list[Path]]:
        """The paths of the arrays and of the NNX objects, each from its argument's name."""
        arrays, objects = (
            [(self.arguments[int(first)].name, *rest) for first, *rest in paths]
            for paths in trees.leaf_paths(self._tree, self.structure, self.leaves)
        )
        return arrays, objects

    def path(self, leaf: int) -> str:
        return ".".join(self.paths()[0][leaf])

    def require_data(self) -> None:
        """Raises unless each leaf has contents, before any of them is donated."""
        for i, leaf in enumerate(self.leaves):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise ArgumentError(
                    f"{self.path(i)} is a ShapeDtypeStruct. Those serve step.plan and "
                    "step.compile; running or placing needs arrays."
                )
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ArgumentError(
                    f"{self.path(i)} has been deleted, most likely by donation to an earlier call. "
                    "Pass what that call returned, or leave the argument out of donate_argnums."
                )

    def with_static(self, dynamic: Sequence[Any]) -> tuple[Any, ...]:
        """All the arguments in order, given the others with `None` for each static one."""
        values = zip(self.arguments, self.static, dynamic, strict=True)
        return tuple(static if argument.is_static else value for argument, static, value in values)

    def _type(self, i: int) -> tuple[Any, ...]:
        leaf = self.leaves[i]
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
                "Convert it, or name its argument in static_argnums."
            ) from None
        return aval.shape, aval.dtype, aval.weak_type


@dataclasses.dataclass(frozen=True)
class Result:
    """How a flat function's outputs become what the user's function returned.

    Attributes:
        paths: The path of each output.
        unchanged: For each array of the structure, the argument that it still is, or `None` if it
            is the next output. NNX state that a step only reads is neither copied nor donated.
    """

    structure: Structure
    paths: tuple[Path, ...]
    unchanged: tuple[int | None, ...]

    def leaves(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        fresh = iter(outputs)
        return [next(fresh) if i is None else arguments[i] for i in self.unchanged]


class FlatFunction:
    """The user's function over flat arrays. Tracing it sets `result`."""

    result: Result

    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        self.fn, self.call = fn, call

    def __call__(self, *leaves: Any) -> list[Any]:
        with trees.tracking_objects():
            dynamic, objects = self.call.structure.build(leaves, inner=True)
            given = list(zip(self.call.arguments, self.call.with_static(dynamic), strict=True))
            args = [value for argument, value in given if not argument.is_keyword]
            kwargs = {argument.name: value for argument, value in given if argument.is_keyword}
            returned = self.fn(*args, **kwargs)
            outputs, structure, _ = trees.flatten((returned,), objects)
        paths, _ = trees.leaf_paths((returned,), structure, outputs, self.call.paths()[1])
        state = {id(leaves[i]): i for i in range(self.call.structure.plain_count, len(leaves))}
        arguments = self.call.paths()[0]
        unchanged: list[int | None] = [None] * len(outputs)
        for i in range(structure.plain_count, len(outputs)):
            same = state.get(id(outputs[i]))
            unchanged[i] = same if same is not None and arguments[same] == paths[i] else None
        fresh = [i for i, same in enumerate(unchanged) if same is None]
        named = [("result", *p[1:]) if p[0] == "0" else p for p in paths]
        self.result = Result(structure, tuple(named[i] for i in fresh), tuple(unchanged))
        return [outputs[i] for i in fresh]
