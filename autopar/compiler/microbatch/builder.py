"""Rewrites ops to run on one micro-batch: the reshards and the partitioning of the time axis."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autopar.compiler.spmd.partial_sums import AxisLayout
from autopar.ir import primitives
from autopar.ir.edit import Builder, substitute
from autopar.ir.origin import Origin
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site
from autopar.layout.placements import SUM, Entry, Partial, Shape, Split, with_dim
from autopar.rules.factor_map import factor_map
from autopar.rules.registry import rule_for


@dataclasses.dataclass(frozen=True)
class MicroBatchAxis:
    """How each value of a program is divided among `count` micro-batches."""

    layout: AxisLayout
    count: int
    zeros: set[Value]

    def consumed(self, user: Op | Program) -> list[Entry]:
        return [self.layout.consumed.get((user, i)) for i in range(len(_operands(user)))]

    def produced(self, values: Sequence[Value]) -> list[Entry]:
        return [self.layout.produced.get(value) for value in values]

    def shard(self, value: Value) -> Value:
        """A new value with the type of one micro-batch's share of `value`."""
        entry = self.layout.produced.get(value)
        if not isinstance(entry, Split):
            return value.like()
        return value.like(with_dim(value.shape, entry.dim, value.shape[entry.dim] // self.count))

    def blocker(self, op: Op) -> Op | None:
        """The first op in `op`'s regions that needs, or leaves, other micro-batches' values."""
        for region in op.regions:
            for inner in self.blocked_ops(region):
                return self.blocker(inner) or inner
            # A masked loop leaves finished examples alone, so each micro-batch may stop early.
            stops_alone = op.params.get("masked") and region is op.regions[-1]
            if not stops_alone and self.incomplete_operands(region):
                return op
        return None

    def blocked_ops(self, region: Program) -> Iterator[Op]:
        """The ops of a region that are such obstacles, or hold one."""
        for op in region.ops:
            if self.blocker(op) or self.incomplete_operands(op):
                yield op

    def incomplete_operands(self, user: Op | Program) -> list[Value]:
        values = _operands(user)
        found = zip(values, self.produced(values), self.consumed(user), strict=True)
        return [value for value, produced, consumed in found if produced not in (None, consumed)]


def _operands(user: Op | Program) -> tuple[Value, ...]:
    return user.inputs if isinstance(user, Op) else user.outputs


@dataclasses.dataclass(frozen=True)
class LoopBuilder:
    """Builds the ops of one loop or region. `index` is the number of the micro-batch."""

    axis: MicroBatchAxis
    builder: Builder
    index: Value
    site: Site

    def add(self, op: Op, shards: Sequence[Value]) -> tuple[Value, ...]:
        """Adds `op` at the size of a micro-batch."""
        outputs = tuple(map(self.axis.shard, op.outputs))
        params = op.params
        if rule := rule_for(op):
            shapes = [[value.shape for value in values] for values in (shards, outputs)]
            params = factor_map(rule).resized(params, *shapes)
        op = op.replace(inputs=tuple(shards), outputs=outputs, params=params, site=self.site)
        if op.regions:
            regions = [self._region(region, op.origin) for region in op.regions]
            op = with_first_operand(op, self.index, regions)
        return self.builder.add(op)

    def divide(self, whole: Value, entry: Entry, origin: Origin, is_zero: bool) -> Value:
        """This micro-batch's share of a value that is the same for all: a slice, or a term."""
        if entry is None or (isinstance(entry, Partial) and (is_zero or entry != SUM)):
            return whole
        if isinstance(entry, Partial):
            return self.call(_only_in_first_micro_batch, [whole, self.index], origin, self.site)
        dim, outer, count = entry.dim, entry.outer, self.axis.count
        rest = whole.shape[dim] // (outer * count)
        stacked = with_dim(whole.shape, dim, outer, count, rest)

        def take(x: jax.Array, index: jax.Array) -> jax.Array:
            row = lax.dynamic_index_in_dim(x.reshape(stacked), index, dim + 1)
            return row.reshape(with_dim(whole.shape, dim, outer * rest))

        return self.call(take, [whole, self.index], origin, self.site)

    def merge(self, shard: Value, entry: Entry, whole: Value, origin: Origin) -> Value:
        """The whole value after the loop, from each micro-batch's share."""
        if not isinstance(entry, Split):
            kind = entry.reduce_type if entry else "last"
            op = Op(primitives.LOOP_REDUCE, (shard,), (whole.like(),), {"kind": kind})
            return self.builder.add(op.replace(origin=origin, site=self.site))[0]
        dim, outer, rest = entry.dim, entry.outer, shard.shape[entry.dim] // entry.outer
        rows = self._reshape(shard, with_dim(shard.shape, dim, outer, rest), origin, self.site)
        stack = shard.like(with_dim(shard.shape, dim, outer, self.axis.count, rest))
        params = {"dim": dim + 1}
        op = Op(primitives.LOOP_STACK, (rows,), (stack,), params, origin=origin, site=self.site)
        return self._reshape(self.builder.add(op)[0], whole.shape, origin, self.site.after_loop())

    def _reshape(self, value: Value, shape: Shape, origin: Origin, site: Site) -> Value:
        return self.call(lambda x: x.reshape(shape), [value], origin, site)

    def call(self, fn: Callable[..., Any], args: list[Value], origin: Origin, site: Site) -> Value:
        like = Op(primitives.IDENTITY, (), (), origin=origin, site=site)
        return self.builder.call(fn, args, like)

    def _region(self, region: Program, origin: Origin) -> Program:
        inner = LoopBuilder(self.axis, Builder(), self.index.like(), Site())
        env = {value: self.axis.shard(value) for value in region.inputs}

        def operand_shards(user: Op | Program, origin: Origin) -> list[Value]:
            values = _operands(user)
            found = zip(values, substitute(values, env), self.axis.consumed(user), strict=True)
            return [
                shard
                if self.axis.layout.produced.get(value)
                else inner.divide(shard, consumed, origin, value in self.axis.zeros)
                for value, shard, consumed in found
            ]

        for op in region.ops:
            results = inner.add(op, operand_shards(op, op.origin))
            env.update(zip(op.outputs, results, strict=True))
        outputs = tuple(operand_shards(region, origin))
        inputs = (inner.index, *substitute(region.inputs, env))
        return Program(inputs, tuple(inner.builder.ops), outputs)


def with_first_operand(op: Op, value: Value, regions: Sequence[Program]) -> Op:
    """A `scan`, `while` or `cond` with one more operand, for `regions` that take it first."""
    params = dict(op.params)
    if op.name != "cond":
        params["num_consts"] += 1
    return op.replace(inputs=(value, *op.inputs), params=params, regions=tuple(regions))


def _only_in_first_micro_batch(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.where(index == 0, x, jnp.zeros_like(x))
