"""The dynamic dimensions of an export: their names, their buckets, and their padding."""

import contextlib
import dataclasses
import fnmatch
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import ArgumentError, BatchError, ExportError, require_count, unknown_name
from autopar.ir.program import is_key
from autopar.runtime.executable import Sizes
from autopar.tracing.shardings import nearest_paths

Shape = Sequence[Any]
"""Numbers, and the names of dynamic dimensions."""
Buckets = Mapping[str, Sequence[int]]
_MOST_BUCKETS = 64


def matching(option: str, pattern: str, paths: Sequence[str]) -> list[int]:
    """The leaves that a pattern names, or that lie below what it names."""
    found = [
        i
        for i, path in enumerate(paths)
        if any(fnmatch.fnmatchcase(path, text) for text in (str(pattern), f"{pattern}.*"))
    ]
    if not found:
        raise ExportError(
            f"The pattern {pattern!r} in {option} matches no leaf. The nearest paths are "
            f"{', '.join(nearest_paths(str(pattern), paths))}."
        )
    return found


def named_shapes(dynamic: Any, paths: Sequence[str], shapes: Sequence[Shape]) -> list[Shape]:
    """The shape of each leaf, with the names that the first matching pattern gives."""
    if not isinstance(dynamic, Mapping):
        raise ArgumentError(
            'dynamic must map paths to names of dimensions, as in {"batch.tokens": "b, t"}, but '
            f"is {dynamic!r}."
        )
    named: dict[int, Shape] = {}
    for pattern, spec in dynamic.items():
        names, leaves = _names(pattern, spec), matching("dynamic", pattern, paths)
        if len(names) > max(len(shapes[i]) for i in leaves):
            raise ExportError(
                f"dynamic[{pattern!r}] is for {len(names)} dimensions, but {paths[leaves[0]]} has "
                f"shape {shapes[leaves[0]]}. Shorten it."
            )
        for i in leaves:
            pairs = zip(itertools.chain(names, itertools.repeat(None)), shapes[i], strict=False)
            named.setdefault(i, tuple(name or size for name, size in pairs))
    found = [named.get(i, shape) for i, shape in enumerate(shapes)]
    sizes_in(found, shapes, paths)
    return found


def _names(pattern: str, spec: Any) -> list[str | None]:
    """The names of the leading dimensions, with `None` for each fixed one.

    `spec` is text, a sequence such as `jax.export.symbolic_shape` gives, or a dict by dimension.
    """
    parts = spec.strip("() ").removesuffix("...").split(",") if isinstance(spec, str) else spec
    if isinstance(spec, Mapping) and {*map(type, spec)} == {int} and min(spec) >= 0:
        parts = [spec.get(dim) for dim in range(max(spec) + 1)]
    if isinstance(parts, list | tuple):
        names = [re.sub(r"^(_|None|\d*)$", "", str(part).strip()) or None for part in parts]
        while names and not names[-1]:
            names.pop()
        if names and all(name.isidentifier() and name.isascii() for name in names if name):
            return names
    raise ExportError(
        f'dynamic[{pattern!r}] must name leading dimensions, as "b, t" or "_, t" do, but '
        f"is {spec!r}."
    )


def names_in(shapes: Iterable[Shape]) -> list[str]:
    return list(dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, str)))


def sizes_in(named: Sequence[Shape], shapes: Sequence[Shape], paths: Sequence[str]) -> Sizes:
    """The size that each name has in these shapes. Raises unless they fit the named ones."""
    sizes: dict[str, tuple[int, str]] = {}
    for wanted, shape, path in zip(named, shapes, paths, strict=True):
        fixed = (a == b or isinstance(a, str) for a, b in zip(wanted, shape, strict=False))
        if len(wanted) != len(shape) or not all(fixed):
            raise ExportError(
                f"{path} has shape {tuple(shape)}, but was exported with "
                f"({', '.join(map(str, wanted))}). Name what may vary in ap.export's dynamic."
            )
        for name, size in zip(wanted, shape, strict=True):
            if isinstance(name, str) and size != sizes.setdefault(name, (size, path))[0]:
                raise ExportError(
                    f"The dimension {name} is {size} in {path}, but {sizes[name][0]} in "
                    f"{sizes[name][1]}. Dimensions of one name must agree."
                )
            if isinstance(name, str) and not size:
                raise ExportError(
                    f"{path} has shape {tuple(shape)}, but {name} must be at least 1."
                )
    return {name: size for name, (size, _) in sizes.items()}


def at(shape: Shape, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
    """The shape with each name replaced by its size."""
    return tuple(sizes.get(size, size) for size in shape)


def read_buckets(given: Any, names: Sequence[str]) -> Buckets:
    """The sizes for each name, in order. A lone name may have a plain list."""
    if isinstance(given, list | tuple | set | range) and len(names) == 1:
        given = {names[0]: given}
    if not isinstance(given, Mapping):
        raise ArgumentError(
            'buckets must map the names in dynamic to sizes, as in {"t": [128, 512]}, but is '
            f"{given!r}."
        )
    buckets = {}
    for name, sizes in given.items():
        require_known("buckets", name, names)
        is_collection = isinstance(sizes, list | tuple | set | range | np.ndarray)
        sizes = list(sizes) if is_collection else [sizes]
        for size in sizes or [sizes]:
            require_count(f"Each size in buckets[{name!r}]", size, ExportError)
        buckets[name] = sorted({*map(int, sizes)})
    if (count := math.prod(map(len, buckets.values()))) > _MOST_BUCKETS:
        raise ExportError(
            f"The buckets make {count} combinations, and each is a program. The limit is "
            f"{_MOST_BUCKETS}: name fewer sizes."
        )
    return buckets


def require_known(option: str, name: Any, names: Sequence[str]) -> None:
    if not names:
        raise ExportError(f'{option} needs dynamic, as in dynamic={{"batch": "{name}"}}.')
    if name not in names:
        raise ExportError(f"{option}: {unknown_name('dimension', str(name), names)}")


@contextlib.contextmanager
def naming_bucket(sizes: Sizes) -> Iterator[None]:
    """Adds the bucket's sizes to the message of a `BatchError`."""
    try:
        yield
    except BatchError as error:
        raise BatchError(f"In the bucket {dict(sizes)}: {error}" if sizes else str(error)) from None


def combinations(buckets: Buckets) -> list[Sizes]:
    """Every choice of one size for each name. The largest comes first."""
    products = itertools.product(*(sizes[::-1] for sizes in buckets.values()))
    return [dict(zip(buckets, sizes, strict=True)) for sizes in products]


@dataclasses.dataclass(frozen=True)
class Dimensions:
    """What the manifest records of the dynamic dimensions, to pad calls and trim their results.

    Attributes:
        buckets: The sizes for each name. With `is_symbolic`, only the largest counts, as a limit.
        padded: The names that may be padded.
        fills: What each leaf is padded with.
        trims: For each result, its dimensions that hold padding, each with the name it grows with.
    """

    is_symbolic: bool
    buckets: Buckets
    padded: Sequence[str]
    fills: Sequence[Any]
    trims: Sequence[Sequence[tuple[int, str]]]

    def bucket_for(self, sizes: Sizes) -> Sizes:
        """The sizes at which a call runs."""
        chosen = dict(sizes)
        for name, options in self.buckets.items():
            if (size := sizes[name]) > options[-1]:
                raise ExportError(
                    f"The dimension {name} is {size}, beyond the largest bucket of {options[-1]}. "
                    "Split the call, or export with a larger bucket."
                )
            if not self.is_symbolic and size not in options:
                if name not in self.padded:
                    raise ExportError(
                        f"The dimension {name} is {size}, but its buckets are {list(options)}, and "
                        "it was not declared safe to pad. Use one of those, or export with "
                        f'pad=["{name}"].'
                    )
                chosen[name] = min(n for n in options if n > size)
        return chosen

    def pad(self, leaf: int, array: Any, shape: Shape) -> Any:
        if tuple(shape) == np.shape(array):
            return array
        pairs = list(zip(shape, array.shape, strict=True))
        if is_key(array.dtype):  # A key cannot be made from a fill value, so the keys repeat.
            return array[np.ix_(*(np.arange(size) % own for size, own in pairs))]
        widths = [(0, size - own) for size, own in pairs]
        pad: Any = jnp.pad if isinstance(array, jax.Array) else np.pad
        return pad(array, widths, constant_values=self.fills[leaf])

    def trim(self, result: int, array: jax.Array, sizes: Sizes, bucket: Sizes) -> jax.Array:
        for dim, name in self.trims[result]:
            if excess := bucket[name] - sizes[name]:
                array = jax.lax.slice_in_dim(array, 0, max(array.shape[dim] - excess, 0), axis=dim)
        return array


def find_trims(
    probes: Sequence[tuple[Sizes, Sequence[Shape]]], padded: Sequence[str], paths: Sequence[str]
) -> list[list[tuple[int, str]]]:
    """Which dimensions of the results grow with a padded one, from their shapes at several sizes.

    Each probe differs from the first in one name. Padding can be cut off only at the end.
    """
    (base, shapes), trims = probes[0], list[list[tuple[int, str]]]()
    for j, shape in enumerate(shapes):
        trims.append([])
        for dim, name in itertools.product(range(len(shape)), padded):
            steps = [(s[name] - base[name], x[j]) for s, x in probes if s[name] != base[name]]
            sizes = [new[dim] if len(new) == len(shape) else None for _, new in steps]
            if all(size == shape[dim] for size in sizes):
                continue
            follows = sizes == [max(shape[dim] + step, 0) for step, _ in steps]
            if not follows or any(d == dim for d, _ in trims[-1]):
                raise ExportError(
                    f"Dimension {dim} of {paths[j]} does not grow one for one with {name}, so its "
                    f"padding could not be cut off. Keep {name} as a dimension of its own in the "
                    "result, or leave it out of pad."
                )
            trims[-1].append((dim, name))
    return trims
