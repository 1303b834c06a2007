"""What users write in a model to place its tensors and to name its parts."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autopar.errors import ArgumentError, AutoparError, LayoutError, unknown_name
from autopar.ir import custom_call
from autopar.ir.annotation import annotate_p
from autopar.ir.custom_call import CustomCall, Labels
from autopar.ir.origin import users_line
from autopar.layout.attrs import padded_dims
from autopar.layout.constraint import Constraint, Layout, read_sharding
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh, as_mesh, require_devices
from autopar.runtime.arrays import sharding_of
from autopar.runtime.shards import put, unshared


def shard_tensor(x: Any, mesh: ProcessMesh | jax.sharding.Mesh, placements: Layout) -> Any:
    """`x`, with the same value, laid out on `mesh` by one placement per axis or a `PartitionSpec`.

    Inside a parallelized function this fixes a layout, and a sub-mesh also chooses a stage. Under
    plain `jax.jit` it does nothing. On an array it moves the data; a `jax.Array` holds whole
    values, so there its sizes must divide, and `Partial` is held as `Replicate`.

    >>> import numpy as np
    >>> from autopar import Shard, make_mesh
    >>> shard_tensor(np.ones((4, 6)), make_mesh(x=2), [Shard(1)]).addressable_shards[0].data.shape
    (4, 3)
    """
    try:
        shape = _shape_of(x)
        attr = read_sharding(_checked(placements), as_mesh(mesh), len(shape))
        # Under a trace even a constant gives a tracer, and the array's own devices must not count.
        marked = annotate_p.bind(x, constraint=Constraint.of(attr))
        return marked if isinstance(marked, jax.core.Tracer) else _moved(x, attr, shape)
    except AutoparError as error:
        raise type(error)(f"{users_line()}: {error}") from None


def reshard(x: Any, mesh: ProcessMesh | jax.sharding.Mesh, placements: Layout) -> Any:
    """`x` in another layout, or on another mesh. It does what `shard_tensor` does."""
    return shard_tensor(x, mesh, placements)


def _shape_of(x: Any) -> tuple[int, ...]:
    try:
        return jax.typeof(x).shape
    except TypeError:
        raise ArgumentError(
            f"Expected one array, but got a {type(x).__name__}. For a pytree, use jax.tree.map."
        ) from None


def _checked(placements: Any) -> Layout:
    if not isinstance(placements, jax.sharding.PartitionSpec | list | tuple):
        raise ArgumentError(
            f"Expected a list with a placement for each mesh axis, but got {placements!r}."
        )
    return placements


def _moved(x: Any, attr: TensorDistAttr, shape: tuple[int, ...]) -> jax.Array:
    for dim in padded_dims(attr, shape):
        raise LayoutError(
            f"Dimension {dim} of an array of shape {shape} cannot be split over "
            f"{attr.mesh.axis_size(*attr.dims_mapping[dim])} devices. Split another dimension, or "
            "do this inside the parallelized function, which pads."
        )
    require_devices(attr.mesh)
    return put(unshared(x), sharding_of(TensorDistAttr(attr.mesh, attr.dims_mapping)))


def name_struct(prefix: str) -> Any:
    """Names the ops traced within it, as a context manager or a decorator.

    Names nest, as in `/GPT/Block/`, and repeats under one parent become `Block_1`, `Block_2`.
    """
    if not isinstance(prefix, str) or not prefix.strip() or "/" in prefix:
        raise LayoutError(
            f"name_struct needs a name that is not empty and has no /, not {prefix!r}."
        )
    return _Scope(prefix)


class _Scope(contextlib.ContextDecorator):
    """Can be entered again and again, and within itself, unlike a `jax.named_scope`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._open: list[Any] = []

    def _recreate_cm(self) -> "_Scope":
        return _Scope(self._prefix)

    def __enter__(self) -> None:
        self._open.append(jax.named_scope(self._prefix))
        self._open[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)


def with_rule(fn: Callable[..., Any], rule: str, whole: str = "") -> Callable[..., Any]:
    """`fn`, declared to treat the positions along some dimensions independently.

    Under `parallelize` it is then traced at each device's own shapes, gradient included, so it
    must take its sizes from its arguments. Its backward pass runs it again.

    Args:
        fn: A function of arrays that returns an array or a tuple. Keywords pass through as static.
        rule: A label for each dimension, such as `"b t h d, b s h d, b s h d -> b t h d"`.
        whole: The labels that must not be split, such as `"t s d"`. Nor is one that a result
            lacks.

    >>> row_sums = with_rule(lambda x: x.sum(1), "rows columns -> rows")
    >>> row_sums(jnp.ones((2, 3))).tolist()
    [3.0, 3.0]
    """
    if rule.count("->") != 1:
        raise LayoutError(f"A rule has one arrow, as in 'b t d, d -> b t d', but this is {rule!r}.")
    operands, results = (
        tuple(tuple(t.split()) for t in side.split(",")) for side in rule.split("->")
    )
    labels = {label for tensor in operands for label in tensor}
    for label in set(whole.replace(",", " ").split()) - labels.union(*results):
        raise LayoutError(f"whole={whole!r}: {unknown_name('label', label, sorted(labels))}")
    splits = frozenset(labels.intersection(*results) - set(whole.replace(",", " ").split()))

    @functools.wraps(fn)
    def declared(*args: Any, **kwargs: Any) -> Any:
        arrays = [jnp.asarray(arg) for arg in args]
        sizes = _match(rule, "argument", operands, arrays, {})
        shapes, tree = jax.tree.flatten(jax.eval_shape(lambda *xs: fn(*xs, **kwargs), *arrays))
        _match(rule, "result", results, shapes, sizes)
        box = CustomCall(lambda *xs: jax.tree.leaves(fn(*xs, **kwargs)), operands, results, splits)
        return jax.tree.unflatten(tree, custom_call.call(box, *arrays))

    return declared


def _match(
    rule: str, what: str, labels: Labels, arrays: Sequence[Any], sizes: dict[str, int]
) -> dict[str, int]:
    shapes = [array.shape for array in arrays]
    if [len(shape) for shape in shapes] != [len(tensor) for tensor in labels]:
        raise LayoutError(
            f"{users_line()}: the rule {rule!r} does not fit {what}s of shapes {shapes}."
        )
    for i, (tensor, shape) in enumerate(zip(labels, shapes, strict=True)):
        for label, size in zip(tensor, shape, strict=True):
            if sizes.setdefault(label, size) != size:
                raise LayoutError(
                    f"{users_line()}: in the rule {rule!r}, {label} is {sizes[label]}, but {size} "
                    f"in {what} {i}. Give dimensions of different sizes different labels."
                )
    return sizes
