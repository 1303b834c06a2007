"""`Program`, `Op` and `Value`: an immutable, flattened view of a jaxpr."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive

from autopar.ir.origin import Origin, Role
from autopar.ir.site import Site
from autopar.layout.dist_attr import OpDistAttr, TensorDistAttr
from autopar.layout.placements import Shape

PINNED = "pinned_host"
"""JAX's memory kind for arrays that are offloaded to the host."""


@functools.cache
def is_key(dtype: Any) -> bool:
    """Whether `dtype` is a PRNG key type, which NumPy and most arithmetic do not support."""
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor in a program, like a jaxpr's `Var`. `shape` is the global shape, not a shard's.

    Values compare by identity. Only the last pass creates values with `is_on_host`, which live in
    host memory.
    """

    shape: Shape
    dtype: Any
    weak_type: bool = False
    is_on_host: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the whole tensor."""
        return self.size * self.dtype.itemsize

    def like(self, shape: Shape | None = None) -> "Value":
        """Returns a new value of the same type, optionally with another shape."""
        return Value(self.shape if shape is None else shape, self.dtype, self.weak_type)

    def struct(self) -> jax.ShapeDtypeStruct:
        """The value's type as a `ShapeDtypeStruct`, for tracing."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Constant(Value):
    """A value known at trace time. No op defines it, and it is replicated on every device."""

    data: Any = None


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One operation: a JAX primitive with its params, or an op of `autopar.ir.primitives`.

    `scan`, `while` and `cond` hold their bodies as `regions`. A region's input i corresponds to the
    op's input i.

    A loop's inputs are `num_consts` constants, then `num_carry` carries, then a scan's `xs`. Its
    outputs are the final carries, then a scan's `ys`. A `while` has two regions: the body, then the
    predicate. A `cond` has one region per branch, and its last input is the branch index.

    `origin` and `site` are internal. `dist_attr` is `None` until layouts are chosen.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    primitive: Primitive | None = None
    regions: tuple["Program", ...] = ()
    origin: Origin = dataclasses.field(default_factory=Origin)
    site: Site = dataclasses.field(default_factory=Site)
    dist_attr: OpDistAttr | None = None

    @property
    def role(self) -> Role:
        """Whether the op belongs to the forward pass, the backward pass, or neither."""
        return self.origin.role

    @property
    def struct_name(self) -> str:
        """The op's path in the model, such as `/GPT/Block_3/`."""
        return self.origin.struct_name

    @property
    def source(self) -> str:
        """The line of the user's code that created the op, as `file:line`."""
        return self.origin.source

    @property
    def dist(self) -> OpDistAttr:
        """`dist_attr`, asserting that layouts have been chosen."""
        assert self.dist_attr is not None, f"{self.name} has no dist attr yet"
        return self.dist_attr

    @property
    def carries(self) -> range:
        """The positions of a loop's carries among its inputs. Among its outputs they are first."""
        first = self.params.get("num_consts", 0)
        return range(first, first + self.params.get("num_carry", 0))

    def inner_ops(self) -> list["Op"]:
        """The ops inside this op's regions, at any depth."""
        return [op for region in self.regions for op in region.walk()]

    def operand_sites(self, site: Site) -> list[Site]:
        """The site at which each operand is read, if the op runs at `site`.

        That is `site` itself, except for a `RESTACK`, which reads from the stages in `sources`.
        """
        if self.primitive is None and "sources" in self.params:
            return [site.on_stage(stage) for stage in self.params["sources"]]
        return [site] * len(self.inputs)

    def replace(self, **changes: Any) -> "Op":
        """A copy with some fields changed."""
        fields = list(_fields_of(self))  # Twice as fast as `dataclasses.replace`.
        for name, value in changes.items():
            fields[_POSITIONS[name]] = value
        return Op(*fields)


_POSITIONS = {field.name: i for i, field in enumerate(dataclasses.fields(Op))}
_fields_of = operator.attrgetter(*_POSITIONS)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A list of ops in SSA form: each value is defined once, before its uses."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    input_attrs: tuple[TensorDistAttr, ...] = ()
    """The layout of each input. Empty until layouts are chosen."""
    keep_alive: int = 0
    """How many trailing outputs are not results of the step, such as a loss that it discards.

    They protect their ops from dead-code elimination until the model is cut into stages.
    """

    @property
    def results(self) -> tuple[Value, ...]:
        """The outputs that the step returns."""
        return self.outputs[: len(self.outputs) - self.keep_alive]

    @functools.cached_property
    def producers(self) -> Mapping[Value, Op]:
        """The op that defines each value."""
        return {value: op for op in self.ops for value in op.outputs}

    @functools.cached_property
    def attrs(self) -> Mapping[Value, TensorDistAttr]:
        """The layout of each value, once layouts are chosen."""
        attrs = dict(zip(self.inputs, self.input_attrs, strict=False))
        for op in self.ops:
            if op.dist_attr:
                attrs.update(zip(op.outputs, op.dist_attr.results, strict=True))
        return attrs

    @functools.cached_property
    def has_gradient(self) -> bool:
        """Whether the program has a backward pass."""
        return any(op.role is Role.BACKWARD for op in self.ops)

    def with_ops(self, ops: Iterable[Op]) -> "Program":
        """Returns a copy with these ops, or `self` if the ops are unchanged."""
        ops = tuple(ops)
        return self if ops == self.ops else self.replace(ops=ops)

    def walk(self) -> Iterator[Op]:
        """Yields every op, including those inside regions."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def replace(self, **changes: Any) -> "Program":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)
