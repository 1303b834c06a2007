"""Builds the laid-out `scan` ops that run a `TileLoop`. The loop's results are their carries."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.compiler.spmd.lower_gather import lone_index_in_range, unless_dropped, without_hints
from autopar.compiler.tiling import local_ops
from autopar.compiler.tiling.dims import OpDims, TileDim, shifts
from autopar.compiler.tiling.groups import TileLoop
from autopar.compiler.tiling.local_ops import Applied, TileRun
from autopar.ir import primitives
from autopar.ir.canonicalize import float32_params
from autopar.ir.edit import prune
from autopar.ir.origin import Origin
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.site import Site
from autopar.layout.attrs import attr_of, with_entries
from autopar.layout.dist_attr import OpDistAttr, TensorDistAttr
from autopar.layout.placements import Split
from autopar.resharding.shards import neutral
from autopar.rules.factor_map import factor_map
from autopar.rules.indexing import indexed_dims
from autopar.rules.registry import rule_for

_Mode = lax.GatherScatterMode


def runs_of(loop: TileLoop, size: int) -> Iterator[TileRun]:
    """Divides the tiled index into runs of equal tiles, each of at most `size` positions.

    A run ends wherever a tensor starts or stops, so each tensor covers all of a run or none of it.
    If `x[1:]` is tiled along with `x`, for example, position 0 is a run of its own.
    """
    tensors = [at for dims in loop.ops.values() for at in (*dims.operands, *dims.results) if at]
    ends = sorted({end for at in tensors for end in (at.start, at.stop)})
    for start, stop in itertools.pairwise(ends):
        length, most = stop - start, min(size, stop - start)
        # Prefer a size that divides the length, which saves compiling a scan for the remainder.
        even = next((n for n in range(most, most // 2, -1) if length % n == 0), most)
        count, rest = divmod(length, even)
        yield TileRun(start, even, count)
        if rest:
            yield TileRun(stop - rest, rest, 1)


class _Var(NamedTuple):
    """A value together with its layout."""

    value: Value
    attr: TensorDistAttr


class _Builder:
    """Collects new laid-out ops, which all run at one site."""

    def __init__(self, origin: Origin, site: Site) -> None:
        self.ops: list[Op] = []
        self._origin, self._site = origin, site

    def add(
        self, name: str, inputs: Sequence[_Var], outputs: Sequence[_Var], **fields: Any
    ) -> Sequence[_Var]:
        """Appends an op, and returns `outputs`. `fields` are further fields of the `Op`."""
        operands, results = (tuple(x.attr for x in side) for side in (inputs, outputs))
        op = Op(name, tuple(x.value for x in inputs), tuple(x.value for x in outputs))
        dist = OpDistAttr(results[0].mesh, operands, results)
        fields.setdefault("origin", self._origin)
        self.ops.append(op.replace(**fields, site=self._site, dist_attr=dist))
        return outputs

    def like(self, op: Op, inputs: Sequence[_Var], outputs: Sequence[_Var]) -> Sequence[_Var]:
        """Appends a copy of `op` with other operands and results."""
        fields = {"params": op.params, "primitive": op.primitive, "origin": op.origin}
        return self.add(op.name, inputs, outputs, **fields)

    def local(self, fn: Applied, inputs: Sequence[_Var], result: _Var) -> _Var:
        """Appends an op that calls `fn` on each device's shards."""
        return self.add(primitives.LOCAL, inputs, [result], params={"fn": fn})[0]

    def full(self, like: _Var, value: Any) -> _Var:
        """Appends an op that makes an array of `value`, with the type and layout of `like`."""
        return self.add(primitives.FULL, [], [_fresh(like)], params={"value": value})[0]


def scans_for(loop: TileLoop, size: int) -> list[Op]:
    """The ops that replace `loop`: its results' initial values, one scan per run, and final casts.

    `size` is the most positions in a tile. Floating-point sums are accumulated in at least float32.
    """
    origin = dataclasses.replace(loop.lead.origin, checkpoint=None)
    outer = _Builder(origin, loop.site)
    producers = {v: op for op in loop.own for v in op.outputs}
    totals: dict[Value, _Var] = {}
    for value, at in loop.results.items():
        op = producers[value]
        kind = None if at else loop.ops[op].reduce
        attr = op.dist.results[op.outputs.index(value)]
        is_narrow = jnp.issubdtype(value.dtype, np.floating) and value.dtype.itemsize < 4
        like = Value(value.shape, np.dtype("float32")) if is_narrow and kind == "sum" else value
        start = neutral(kind, value.dtype) if kind in ("max", "min") else 0
        totals[value] = outer.full(_Var(like, attr), start)
    for run in runs_of(loop, size):
        active = {v: x for v, x in totals.items() if run.lies_in(loop.ops[producers[v]].extent)}
        if active:
            totals |= _TileBody(loop, run, origin).scan(active, producers, outer)
    for value, total in totals.items():
        if total.value.dtype != value.dtype:
            outer.local(Applied(local_ops.cast, (value.dtype,)), [total], _Var(value, total.attr))
        else:
            outer.add(primitives.IDENTITY, [total], [_Var(value, total.attr)])
    return outer.ops


class _TileBody:
    """Builds the body of one run's scan: the loop's ops at the shapes of one tile."""

    def __init__(self, loop: TileLoop, run: TileRun, origin: Origin) -> None:
        self._loop, self._run = loop, run
        self._ops = _Builder(origin, Site(stage=loop.site.stage))
        self._trip = _Var(Value((), np.dtype("int32")), attr_of(loop.own[0].dist.mesh, 0))
        self._consts: dict[Value, _Var] = {}  # The body's input for each value from outside.
        self._tiles: dict[tuple[Value, TileDim | None], _Var] = {}
        for op, dims in loop.ops.items():
            if run.lies_in(dims.extent):
                self._add(op, dims)

    def scan(
        self, totals: dict[Value, _Var], producers: dict[Value, Op], outer: _Builder
    ) -> dict[Value, _Var]:
        """Appends the scan to `outer`, and returns the updated `totals`.

        `totals` has the running value of each result that this run contributes to, and `producers`
        the original op of each. Body ops that none of them needs are dropped.
        """
        carries = [*map(_fresh, totals.values())]
        finals = []
        for value, carry in zip(totals, carries, strict=True):
            if at := self._loop.results[value]:
                merge = Applied(local_ops.put, (at, self._run))
            else:
                merge = Applied(local_ops.combine, (self._loop.ops[producers[value]].reduce,))
            operands = [carry, self._tiles[value, at], self._trip]
            finals.append(self._ops.local(merge, operands, _fresh(carry)))
        body = prune(Program((), tuple(self._ops.ops), tuple(x.value for x in finals)))
        read = {value for op in body.ops for value in op.inputs}
        consts = {value: inner for value, inner in self._consts.items() if inner.value in read}
        inputs, attrs = zip(*consts.values(), *carries, self._trip, strict=True)
        trips = np.arange(self._run.count, dtype=np.int32)
        stack = _Var(Constant(trips.shape, trips.dtype, data=trips), attr_of(attrs[0].mesh, 1))
        params = {"length": len(trips), "reverse": False, "unroll": 1}
        results = outer.add(
            "scan",
            [*(_Var(v, inner.attr) for v, inner in consts.items()), *totals.values(), stack],
            [*map(_fresh, carries)],
            params=params | {"num_consts": len(consts), "num_carry": len(carries)},
            regions=(body.replace(inputs=inputs, input_attrs=attrs),),
        )
        return dict(zip(totals, results, strict=True))

    def _add(self, op: Op, dims: OpDims) -> None:
        """Appends the version of `op` that runs on one tile."""
        made = zip(op.outputs, op.dist.results, dims.results, strict=True)
        outputs = [self._tile_type(*result) for result in made]
        # XLA can add a matmul's tile to a float32 sum in the same kernel, if it is float32 too.
        total = Value(outputs[0].value.shape, np.dtype("float32"))
        if dims.reduce == "sum" and (wide := float32_params(op, total)):
            op, outputs = op.replace(params=wide), [_Var(total, outputs[0].attr)]
        read = list(zip(op.inputs, op.dist.operands, dims.operands, strict=True))
        first = dims.operands[0] if read else None
        if op.name == "pad" and first and not self._run.lies_in(first):
            shape = outputs[0].attr.local_shape(outputs[0].value.shape)
            fill = Applied(local_ops.fill, (shape,))
            self._ops.local(fill, [self._operand(*read[1])], outputs[0])
        elif op.name == primitives.FENCE:  # A tile is short-lived, so XLA may as well reuse it.
            self._ops.add(primitives.IDENTITY, [self._operand(*read[0])], outputs)
        else:
            inputs = [self._operand(*operand) for operand in read]
            params = _tile_params(op, dims, [x.value for x in inputs], [x.value for x in outputs])
            op = op.replace(params=params, origin=dataclasses.replace(op.origin, checkpoint=None))
            if first and first.dim in indexed_dims(op):
                self._look_up(op, first, inputs, outputs[0])
            else:
                self._ops.like(op, inputs, outputs)
        self._tiles.update(zip(zip(op.outputs, dims.results, strict=True), outputs, strict=True))

    def _look_up(self, op: Op, at: TileDim, inputs: Sequence[_Var], result: _Var) -> None:
        """Appends a gather or scatter whose table is tiled along the indexed dimension.

        As for a sharded table, a gather gives zeros for indices in other tiles, and a scatter drops
        their updates.
        """
        table, indices, *updates = inputs
        mode, is_gather = op.params["mode"], op.name == "gather"
        clips = mode != _Mode.FILL_OR_DROP if is_gather else mode == _Mode.CLIP
        relocate = Applied(local_ops.relocate, (at, self._run, clips))
        local = _Var(Value(indices.value.shape, np.dtype("int32")), indices.attr)
        self._ops.local(relocate, [indices, self._trip], local)
        if is_gather:
            (rows,) = self._ops.like(without_hints(op), [table, local], [_fresh(result)])
            window_dims = op.params["dimension_numbers"].offset_dims
            zeroing = Applied(local_ops.zero_others, (at, self._run, window_dims))
            self._ops.local(zeroing, [rows, indices, self._trip], result)
        else:
            dropping = without_hints(op, mode=_Mode.FILL_OR_DROP)
            inside = self._ops.local(Applied(lone_index_in_range), [local], _fresh(local))
            (scattered,) = self._ops.like(dropping, [table, inside, *updates], [_fresh(result)])
            self._ops.local(Applied(unless_dropped), [scattered, table, local], result)

    def _operand(self, value: Value, attr: TensorDistAttr, at: TileDim | None) -> _Var:
        """The body's variable for `value`: its tile, or with `at=None`, all of it.

        A value from outside the loop becomes a constant of the scan, and is sliced in the body.
        """
        if (value, at) in self._tiles:
            return self._tiles[value, at]
        whole = _Var(value, attr)
        if not isinstance(value, Constant):
            whole = self._consts.setdefault(value, _fresh(whole))
        if at:
            take = Applied(local_ops.take, (at, self._run))
            whole = self._ops.local(take, [whole, self._trip], self._tile_type(value, attr, at))
        self._tiles[value, at] = whole
        return whole

    def _tile_type(self, value: Value, attr: TensorDistAttr, at: TileDim | None) -> _Var:
        """A new variable for a tile of `value`. Its global shape covers one tile from each device.

        No op depends on the order of those tiles, so any strided sharding of the tiled dimension is
        replaced by a contiguous one.
        """
        if at is None:
            return _Var(value.like(), attr)
        shape, axes = list(value.shape), attr.dims_mapping[at.dim]
        shape[at.dim] = shape[at.dim] // at.length * self._run.size
        splits = {a: Split(at.dim, attr.mesh.axis_size(*axes[:i])) for i, a in enumerate(axes)}
        return _Var(value.like(tuple(shape)), with_entries(attr, splits))


def _fresh(like: _Var) -> _Var:
    """A new variable with the same type and layout."""
    return _Var(like.value.like(), like.attr)


def _tile_params(op: Op, dims: OpDims, inputs: Sequence[Value], outputs: Sequence[Value]) -> Any:
    """The params with which `op` runs on tiles of the shapes of `inputs` and `outputs`.

    A `slice` or `pad` becomes a no-op along the tiled index, since `TileDim.start` has the shift.
    """
    dim = dims.extent.dim
    if shifts(op, dim):
        plain: dict[str, Any] = {"start_indices": 0, "limit_indices": outputs[0].shape[dim]}
        if op.name == "pad":
            plain = {"padding_config": (0, 0, 0)}
        changed = {k: (*op.params[k][:dim], x, *op.params[k][dim + 1 :]) for k, x in plain.items()}
        return {**op.params, **changed}
    if op.name in (primitives.FULL, primitives.RESHARD) or (rule := rule_for(op)) is None:
        return op.params
    shapes = [v.shape for v in inputs], [v.shape for v in outputs]
    return factor_map(rule).resized(op.params, *shapes)
