"""An exported function, in a process that has none of its source."""

import collections
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import ArgumentError, ExportError, unknown_name
from autopar.ir.program import is_key
from autopar.runtime.executable import Sizes
from autopar.runtime.runner import Runner
from autopar.runtime.shards import unshared
from autopar.serving import dimensions
from autopar.serving.artifact import Artifact, dtype_named
from autopar.serving.dimensions import Dimensions
from autopar.serving.runner import BoundRunner, Resident
from autopar.serving.statics import is_same, plain_fields, static_digest, static_fields, static_text
from autopar.serving.treedef_json import rebuild
from autopar.stored_array import StoredArray
from autopar.tracing import trees
from autopar.tracing.shardings import nearest_paths

FUNCTION = "function"


class _Order(NamedTuple):
    """How the arrays of a call line up with the exported leaves.

    Attributes:
        leaves: For each array of the call, the number of its exported leaf.
        trees: The pytrees of the arguments whose arrays came in the exported order.
    """

    leaves: Sequence[int]
    trees: Mapping[str, Any]


class LoadedFunction:
    """What `load_exported` gives for a function. It compiles once for each size or bucket.

    Attributes:
        mesh: The devices that it runs on.
    """

    def __init__(self, artifact: Artifact) -> None:
        manifest, self.mesh = artifact.manifest, artifact.mesh
        self._arguments = {argument["name"]: argument for argument in manifest["arguments"]}
        # After a parameter that the example left out, positions would be those of others.
        by_position = {x["position"]: name for name, x in self._arguments.items()}
        self._positional = [*itertools.takewhile(bool, map(by_position.get, itertools.count()))]
        self._leaves, self._result = manifest["leaves"], manifest["result"]
        self._paths, self._shapes = ([x[key] for x in self._leaves] for key in ("path", "shape"))
        self._dimensions = Dimensions(**manifest["dimensions"])
        self._stored = {
            i: artifact.tensor(leaf["tensor"], leaf["dtype"])
            for i, leaf in enumerate(self._leaves)
            if leaf["tensor"] is not None
        }
        self._executables = [artifact.executable(entry) for entry in manifest["scripts"]]
        self._orders: dict[Hashable, _Order] = {}
        self._runners: dict[Hashable, Runner] = {}
        self._bound: dict[Hashable, Callable[..., list[Any]]] = {}
        self._resident = Resident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the exported function's arguments. Stored and static ones may be left out."""
        given = self._by_name(args, kwargs)
        found, structure, _ = trees.flatten(tuple(given.values()))
        if (key := (tuple(given), structure)) not in self._orders:
            self._orders[key] = self._order(given, structure, found)
        order = self._orders[key]
        arrays = {i: self._checked(i, x) for i, x in zip(order.leaves, found, strict=True)}
        named, paths = [self._shapes[i] for i in arrays], [self._paths[i] for i in arrays]
        sizes = dimensions.sizes_in(named, [array.shape for array in arrays.values()], paths)
        bucket = self._dimensions.bucket_for(sizes)
        if bucket != sizes:
            for i, array in arrays.items():
                arrays[i] = self._dimensions.pad(i, array, dimensions.at(self._shapes[i], bucket))
        with jax.disable_jit(False):
            results = self._run(bucket, arrays)
        trimmed = [self._dimensions.trim(j, x, sizes, bucket) for j, x in enumerate(results)]
        return rebuild(self._result, trimmed, order.trees)

    def _run(self, sizes: Sizes, arrays: dict[int, Any]) -> list[jax.Array]:
        executable = next(s for s in self._executables if s.sizes.items() <= sizes.items())
        uses = collections.Counter(map(id, arrays.values()))
        for i in executable.donated:  # What is stored, or passed twice, must outlive the donation.
            if i not in arrays or uses[id(arrays[i])] > 1:
                arrays[i] = unshared(arrays.get(i, self._stored.get(i)))
        at = tuple(sorted(sizes.items()))
        if at not in self._runners:
            self._runners[at] = Runner(executable, sizes)
        if (key := (at, frozenset(arrays))) not in self._bound:
            weights = {i: stored for i, stored in self._stored.items() if i not in arrays}
            self._bound[key] = BoundRunner(self._runners[at], weights, self._resident)
        return self._bound[key](*(arrays[i] for i in sorted(arrays)))

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The call's arguments by name. Static ones are checked, and then left out."""
        for name in kwargs.keys() - self._arguments.keys():
            raise ArgumentError(unknown_name("argument", name, self._arguments))
        every = [name for name in self._positional if name and name not in kwargs]
        unstored = [name for name in every if not self._arguments[name]["is_stored"]]
        needed = [name for name in unstored if "static" not in self._arguments[name]]
        names = next((x for x in (needed, unstored, every) if len(x) == len(args)), None)
        if names is None:
            shorter = f", or just ({', '.join(needed)})" if needed != every else ""
            others = [name for name in self._arguments if name not in self._positional]
            hint = f" Give {', '.join(others)} by keyword." if others else ""
            raise ArgumentError(
                f"The exported function takes ({', '.join(every)}){shorter}, but got {len(args)} "
                f"positional argument(s).{hint}"
            )
        given = dict(zip(names, args, strict=True)) | dict(kwargs)
        for name, argument in self._arguments.items():
            if name not in given and not argument["is_stored"] and "static" not in argument:
                raise ArgumentError(f"The call lacks {name}, which the exported function takes.")
        for name in [name for name in given if "static" in self._arguments[name]]:
            argument, value = self._arguments[name], given.pop(name)
            own, text, digest = argument["static"], static_text(value), static_digest(value)
            if text != own or not is_same(argument.get("static_digest", digest), digest):
                other = f"not {text}" if text != own else "but holds something else now"
                raise ExportError(
                    f"{name} is static, and was exported as {own}, {other}. Export it again "
                    "for that value."
                )
        return given

    def _order(self, given: Mapping[str, Any], structure: Any, arrays: Sequence[Any]) -> _Order:
        """Leaves are matched by path, so plain dicts can stand in for the user's classes."""
        for name, value in given.items():
            argument = self._arguments[name]
            is_full = "statics" in argument
            exported = argument["statics" if is_full else "fields"]
            for kind, digest in (static_fields if is_full else plain_fields)(value).items():
                if not is_same(exported.get(kind, digest), digest):
                    raise ExportError(
                        f"A {kind} in {name} has other static fields than it was exported with. "
                        "Export it again for those, or to keep the exported ones, "
                        "pass its arrays in dicts."
                    )
        keys = trees.find_paths(tuple(given.values()), list(given), structure, arrays).arrays
        waiting: dict[str, list[int]] = collections.defaultdict(list)
        for i, leaf in enumerate(self._leaves):
            waiting[leaf["path"]] += [i] if leaf["argument"] in given else []
        leaves = []
        for path in map(".".join, keys):
            if not waiting[path]:
                raise ExportError(
                    f"The call has {path}, which the exported function lacks. Its nearest leaves "
                    f"are {', '.join(nearest_paths(path, self._paths))}."
                )
            leaves.append(waiting[path].pop(0))
        if missing := [path for path, left in waiting.items() if left]:
            raise ExportError(f"The call lacks {missing[0]}, which the exported function takes.")
        in_order: dict[str, Any] = {}
        for name, tree in zip(given, structure.tree.children(), strict=True):
            own = [i for i in leaves if self._leaves[i]["argument"] == name]
            if own == sorted(own) and len(own) == tree.num_leaves:
                in_order[name] = tree
        return _Order(leaves, in_order)

    def _checked(self, leaf: int, array: Any) -> Any:
        path, wanted = self._paths[leaf], dtype_named(self._leaves[leaf]["dtype"])
        if type(array) in (bool, int, float, complex):
            takes = not is_key(wanted) and jnp.result_type(array, wanted) == wanted
            array = np.asarray(array, wanted if takes else None)
        is_array = isinstance(array, jax.Array | np.ndarray | np.generic | StoredArray)
        if not is_array or isinstance(array, jax.core.Tracer):
            raise ArgumentError(
                f"{path} is a {type(array).__name__}. An exported function takes arrays, and "
                "cannot run under jax.jit, jax.grad or jax.vmap."
            )
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ArgumentError(f"{path} has been deleted. Pass what the earlier call returned.")
        dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
        if dtype != wanted:
            remedy = "Leave the stored argument out, or cast" if leaf in self._stored else "Cast"
            raise ExportError(f"{path} is {dtype}, but was exported as {wanted}. {remedy} it.")
        return array
