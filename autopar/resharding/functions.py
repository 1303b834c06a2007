"""`ReshardFunction`, and the built-in moves along the axes of one mesh: a collective at most."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from autopar.layout.attrs import entry_of, spans_of
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.placements import Partial, Shape, Split
from autopar.layout.topology import is_distributed
from autopar.resharding.shards import Axes, all_reduce, summed, with_wide_integers


class ReshardFunction(abc.ABC):
    """One move between two layouts. The search composes moves into any change of layout."""

    name: str

    @property
    def kind(self) -> str:
        """What `plan.collectives` calls this move."""
        return self.name

    @abc.abstractmethod
    def is_suitable(self, src: TensorDistAttr, dst: TensorDistAttr) -> bool:
        """Whether this move alone turns `src` into `dst`."""

    @abc.abstractmethod
    def cost(self, src: TensorDistAttr, dst: TensorDistAttr, shape: Shape) -> float:
        """The elements that the average device of `src` sends, for a tensor of this whole shape."""

    @abc.abstractmethod
    def lower(
        self, x: jax.Array, src: TensorDistAttr, dst: TensorDistAttr, shape: Shape
    ) -> jax.Array:
        """Turns this device's shard under `src` into its shard under `dst`.

        It runs in `shard_map` over the merge of the two meshes. Shards may end in padding.
        """


def changed_axes(src: TensorDistAttr, dst: TensorDistAttr) -> Axes:
    """The axes of one mesh that do something else in `dst` than in `src`."""
    return tuple(a for a in src.mesh.dim_names if entry_of(src, a) != entry_of(dst, a))


@dataclasses.dataclass(frozen=True)
class Run:
    """Axes that are neighbours on one dimension, and so can act as one.

    Attributes:
        blocks: How many separate stretches a shard has above these axes: 1 unless it is strided.
    """

    is_plain_data = True

    axes: Axes
    dim: int
    blocks: int
    count: int

    @staticmethod
    def of(attr: TensorDistAttr, axes: Axes) -> "Run | None":
        """The run that `axes` form in `attr`, or `None` unless they are adjacent on a dimension."""
        entry = entry_of(attr, axes[0])
        if not isinstance(entry, Split) or not set(axes) <= set(attr.dims_mapping[entry.dim]):
            return None
        on_dim, spans = attr.dims_mapping[entry.dim], spans_of(attr, entry.dim)
        positions = [i for i, axis in enumerate(on_dim) if axis in axes]
        if any(math.prod(spans[i]) != spans[j][0] for i, j in itertools.pairwise(positions)):
            return None
        first = positions[0]
        blocks = spans[first][0] // attr.mesh.axis_size(*on_dim[:first])
        ordered = tuple(on_dim[i] for i in positions)
        return Run(ordered, entry.dim, blocks, attr.mesh.axis_size(*axes))

    def scatter(self, x: jax.Array) -> jax.Array:
        """The shards that the devices get from `x`, stacked on a new first dimension."""
        head, size, tail = x.shape[: self.dim], x.shape[self.dim], x.shape[self.dim + 1 :]
        local = -(-size // self.count)
        if padding := local * self.count - size:
            x = jnp.pad(x, [(0, padding if d == self.dim else 0) for d in range(x.ndim)])
        x = x.reshape(*head, self.blocks, self.count, local // self.blocks, *tail)
        return jnp.moveaxis(x, self.dim + 1, 0).reshape(self.count, *head, local, *tail)

    def join(self, shards: jax.Array, size: int) -> jax.Array:
        """Undoes `scatter`, for a dimension that had `size`."""
        head, tail = shards.shape[1 : self.dim + 1], shards.shape[self.dim + 2 :]
        shards = shards.reshape(self.count, *head, self.blocks, -1, *tail)
        x = jnp.moveaxis(shards, 0, self.dim + 1).reshape(*head, -1, *tail)
        return lax.slice_in_dim(x, 0, size, axis=self.dim)


_Side = Run | Partial | None
"""What all the changed axes do on one side of a move: split, hold terms, or replicate."""


def _sides(src: TensorDistAttr, dst: TensorDistAttr) -> tuple[_Side, _Side] | None:
    """What the changed axes do in `src` and in `dst`, or `None` if they do not act as one."""
    axes = changed_axes(src, dst) if src.mesh == dst.mesh else ()
    if not axes:
        return None
    sides: list[_Side] = []
    for attr in (src, dst):
        entry, *others = {entry_of(attr, axis) for axis in axes}
        if not others and not isinstance(entry, Split):
            sides.append(entry)
        elif run := Run.of(attr, axes):
            sides.append(run)
    return (sides[0], sides[1]) if len(sides) == 2 else None


def _elements(attr: TensorDistAttr, shape: Shape) -> int:
    return math.prod(attr.local_shape(shape))


@dataclasses.dataclass(frozen=True)
class _AxisMove(ReshardFunction):
    """A move in which some axes, acting as one of n devices, all change in the same way.

    Attributes:
        accepts: Takes the two sides.
        sent: Takes n, and gives the multiple of the smaller shard that a device sends.
        move: Takes the shard, the axes, the two sides, and the shape of the new shard.
    """

    name: str
    collective: str | None
    accepts: Callable[[_Side, _Side], bool]
    sent: Callable[[int], float]
    move: Callable[..., jax.Array]

    @property
    def kind(self) -> str:
        return self.collective or self.name

    def is_suitable(self, src: TensorDistAttr, dst: TensorDistAttr) -> bool:
        sides = _sides(src, dst)
        return sides is not None and self.accepts(*sides)

    def cost(self, src: TensorDistAttr, dst: TensorDistAttr, shape: Shape) -> float:
        smaller = min(_elements(src, shape), _elements(dst, shape))
        return smaller * self.sent(src.mesh.axis_size(*changed_axes(src, dst)))

    def lower(
        self, x: jax.Array, src: TensorDistAttr, dst: TensorDistAttr, shape: Shape
    ) -> jax.Array:
        sides = _sides(src, dst)
        assert sides is not None
        axes, local = changed_axes(src, dst), dst.local_shape(shape)
        return with_wide_integers(lambda x: self.move(x, axes, *sides, local), x)


def _slice(x: jax.Array, axes: Axes, src: None, dst: Run, local: Shape) -> jax.Array:
    return lax.dynamic_index_in_dim(dst.scatter(x), lax.axis_index(dst.axes), keepdims=False)


def _gather(x: jax.Array, axes: Axes, src: Run, dst: None, local: Shape) -> jax.Array:
    return src.join(lax.all_gather(x, src.axes), local[src.dim])


def _exchange(x: jax.Array, axes: Axes, src: Run, dst: Run, local: Shape) -> jax.Array:
    return src.join(lax.all_to_all(dst.scatter(x), src.axes, 0, 0, tiled=True), local[src.dim])


def _reduce(x: jax.Array, axes: Axes, src: Partial, dst: None, local: Shape) -> jax.Array:
    return all_reduce(x, axes, src.reduce_type)


def _reduce_scatter(x: jax.Array, axes: Axes, src: Partial, dst: Run, local: Shape) -> jax.Array:
    # There is no reduce-scatter for max or min, but an all-to-all sends no more data.
    if src.reduce_type in ("max", "min"):
        return getattr(jnp, src.reduce_type)(lax.all_to_all(dst.scatter(x), dst.axes, 0, 0), 0)

    def add(x: jax.Array) -> jax.Array:
        # Gloo's reduce-scatter overwrites data that it is still sending.
        if is_distributed() and jax.default_backend() == "cpu":
            return lax.all_to_all(dst.scatter(x), dst.axes, 0, 0).sum(0, dtype=x.dtype)
        return lax.psum_scatter(dst.scatter(x), dst.axes)

    return summed(add, x, axes, src.reduce_type)


def _mask(x: jax.Array, axes: Axes, src: None, dst: Partial, local: Shape) -> jax.Array:
    """Makes a replicated value partial. For a sum, every device but the first holds zeros."""
    if dst.reduce_type != "sum":
        return x
    return jnp.where(lax.axis_index(axes) == 0, x, jnp.zeros_like(x))


def _between(src: type | None, dst: type | None) -> Callable[[_Side, _Side], bool]:
    return lambda a, b: isinstance(a, src or type(None)) and isinstance(b, dst or type(None))


def _can_exchange(src: _Side, dst: _Side) -> bool:
    both = isinstance(src, Run) and isinstance(dst, Run)
    return both and src.axes == dst.axes and src.dim != dst.dim  # type: ignore[union-attr]


ALONG_AXES: tuple[ReshardFunction, ...] = (
    _AxisMove("r_to_s", None, _between(None, Run), lambda n: 0, _slice),
    _AxisMove("s_to_r", "all_gather", _between(Run, None), lambda n: n - 1, _gather),
    _AxisMove("s_to_s", "all_to_all", _can_exchange, lambda n: (n - 1) / n, _exchange),
    _AxisMove("p_to_s", "reduce_scatter", _between(Partial, Run), lambda n: n - 1, _reduce_scatter),
    _AxisMove("p_to_r", "all_reduce", _between(Partial, None), lambda n: 2 * (n - 1) / n, _reduce),
    _AxisMove("r_to_p", None, _between(None, Partial), lambda n: 0, _mask),
)
