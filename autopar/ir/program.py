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


def is_key(dtype: Any) -> bool:
    """Whether a dtype is that of PRNG keys, which NumPy and most arithmetic do not know."""
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor at its whole shape. Values are equal only to themselves.

    Only the last pass makes values that are in the host's memory.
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
        """A new value of this type, or of this type at another shape."""
        return Value(self.shape if shape is None else shape, self.dtype, self.weak_type)

    def struct(self) -> jax.ShapeDtypeStruct:
        """This type, as JAX takes it for tracing."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Constant(Value):
    """A value known at trace time. No op defines it, and every device has it whole."""

    data: Any = None


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One operation: a JAX primitive with its own params, or one of `autopar.ir.names`.

    `scan`, `while` and `cond` hold `regions`, whose inputs each stand for the op's input at the
    same position. A loop's inputs are `num_consts` constants, `num_carry` carries, then a scan's
    stacked values; the outputs are the carries, then the rest. A `while` has a body and a
    predicate, in that order. A `cond` has its branches, and its last input chooses among them.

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
        """Whether it is part of the forward pass, of backward, or of neither."""
        return self.origin.role

    @property
    def struct_name(self) -> str:
        """Its place in the model, such as `/GPT/Block_3/`."""
        return self.origin.struct_name

    @property
    def source(self) -> str:
        """The user's line that made it."""
        return self.origin.source

    @property
    def dist(self) -> OpDistAttr:
        """The dist attr of an op that is known to have one."""
        assert self.dist_attr is not None, f"{self.name} has no dist attr yet"
        return self.dist_attr

    @property
    def carries(self) -> range:
        """The positions of a loop's carries among its inputs. They are its first outputs too."""
        first = self.params.get("num_consts", 0)
        return range(first, first + self.params.get("num_carry", 0))

    def inner_ops(self) -> list["Op"]:
        """The ops in its regions, at any depth."""
        return [op for region in self.regions for op in region.walk()]

    def operand_sites(self, site: Site) -> list[Site]:
        """Where each operand is read if the op runs at `site`: there, unless it has `sources`."""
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
    """Ops in an order in which each value is defined once, before its uses."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    input_attrs: tuple[TensorDistAttr, ...] = ()
    """Empty until layouts are chosen."""
    keep_alive: int = 0
    """How many of the last outputs are no results. They keep their ops until the stages are cut."""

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
        """Whether it has a backward pass."""
        return any(op.role is Role.BACKWARD for op in self.ops)

    def with_ops(self, ops: Iterable[Op]) -> "Program":
        """This program with other ops, or itself if they are its own."""
        ops = tuple(ops)
        return self if ops == self.ops else self.replace(ops=ops)

    def walk(self) -> Iterator[Op]:
        """Every op, those in regions too."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def replace(self, **changes: Any) -> "Program":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)
