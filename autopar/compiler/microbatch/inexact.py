"""What `exact=False` does: runs a step that was traced for one micro-batch, and averages.

The two traces of a step need not have the same ops, so only their shapes are compared.
"""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from autopar.compiler.microbatch.builder import LoopBuilder, MicroBatchAxis, with_first_operand
from autopar.compiler.spmd.partial_sums import AxisLayout
from autopar.errors import CouplingError
from autopar.ir import primitives
from autopar.ir.boundary import Boundary
from autopar.ir.dataflow import ancestors, dependents, zero_values
from autopar.ir.edit import Builder, prune, substitute
from autopar.ir.origin import Origin, Role
from autopar.ir.program import Op, Program, Value, is_key
from autopar.ir.site import Phase, Site
from autopar.layout.placements import SUM, Partial, Split

_PICKS = {
    "concatenate",
    "dynamic_slice",
    "dynamic_update_slice",
    "gather",
    "scatter",
    "slice",
    "top_k",
}
_REDUCTIONS = {"reduce_sum": "sum", "dot_general": "sum", "reduce_max": "max", "reduce_or": "max"}
_REDUCTIONS |= {"reduce_min": "min", "reduce_and": "min"}


def average_micro_batches(
    micro: Program, whole: Program, boundary: Boundary, count: int, replicas: int
) -> Program:
    """The step for the whole batch, from its traces at the two sizes."""
    batch = [i for i, leaf in enumerate(boundary.leaves) if leaf.holds_examples]
    pairs = zip(micro.results, whole.results, strict=True)
    grown = [j for j, (small, large) in enumerate(pairs) if small.shape != large.shape]
    builder, site = Builder(), Site(Phase(0, is_loop=True))
    (index,) = builder.add(Op(primitives.MICRO_BATCH, (), (primitives.counter(),), site=site))
    loop = LoopBuilder(MicroBatchAxis(AxisLayout({}, {}), count, set()), builder, index, site)

    micro = vary_draws(micro, whole, batch, index)
    body = _LoopBody(micro, [index, *(micro.inputs[i] for i in batch)], grown)
    body.check_against(_LoopBody(whole, [whole.inputs[i] for i in batch], grown))
    inputs = tuple(whole.inputs[i] if i in batch else v for i, v in enumerate(micro.inputs))
    first = next(iter(body.ordered), Op(primitives.IDENTITY, (), ())).origin
    inside = {
        micro.inputs[i]: loop.divide(inputs[i], Split(0, replicas), first, False) for i in batch
    }

    @functools.cache
    def after(value: Value) -> Value:
        return _merged(loop, inside.get(value, value), micro) if value in body.values else value

    for op in micro.ops:
        if op in body.ops:
            builder.add(op.replace(inputs=substitute(op.inputs, inside), site=site))
        else:
            when = Site(Phase(op.outputs[0] in body.varying))
            builder.add(op.replace(inputs=tuple(map(after, op.inputs)), site=when))
    outputs = [
        _joined(loop, inside.get(v, v), whole.outputs[j], replicas, micro)
        if j in grown
        else after(v)
        for j, v in enumerate(micro.outputs)
    ]
    return prune(micro.replace(inputs=inputs, ops=tuple(builder.ops), outputs=tuple(outputs)))


class _LoopBody:
    """The ops that run for each micro-batch. `grown` has the outputs that hold examples."""

    def __init__(self, program: Program, roots: Sequence[Value], grown: Collection[int]) -> None:
        self.program, self.varying = program, dependents(program, roots)
        candidates = [op for op in program.ops if op.outputs[0] in self.varying]
        gradients = [v for op in candidates if op.role is Role.BACKWARD for v in op.outputs]
        self.updated = dependents(program, gradients)
        seeds = self._seeds(candidates, roots, {program.outputs[j] for j in grown})
        self.ops = ancestors(candidates, seeds.__contains__)
        # Summed after the loop, the terms of a tied weight's gradient need not cross the stages.
        read = {program.outputs[j] for j in grown}
        for op in reversed(candidates):
            if op.name in ("add_any", "transpose") and op.role is Role.BACKWARD:
                self.ops -= {op} if read.isdisjoint(op.outputs) else set()
            read.update(op.inputs if op in self.ops else ())
        self.ordered = [op for op in candidates if op in self.ops]
        self.values = {*roots, *(value for op in self.ops for value in op.outputs)}
        outside = [v for op in candidates if op not in self.ops for v in op.inputs]
        outside += [v for j, v in enumerate(program.outputs) if j not in grown]
        self.leaving = [value for value in dict.fromkeys(outside) if value in self.values]

    def _seeds(self, ops: Sequence[Op], roots: Sequence[Value], grown: set[Value]) -> set[Op]:
        """What is differentiated, and what else reads more than averages and sums of counts."""
        seeds, arrays, counts = set(), set(roots), set[Value]()
        for op in ops:
            reads_array, reads_count = (not kind.isdisjoint(op.inputs) for kind in (arrays, counts))
            is_metric = op.outputs[0] not in self.updated and (reads_array or reads_count)
            is_metric &= reads_array or op.name != "add"
            if op.role is not Role.OTHER or is_metric or not grown.isdisjoint(op.outputs):
                seeds.add(op)
                arrays.update(value for value in op.outputs if value.ndim)
            if op in seeds or reads_count:
                counts.update(v for v in op.outputs if jnp.issubdtype(v.dtype, np.integer))
        return seeds

    def check_against(self, whole: "_LoopBody") -> None:
        for op in self.ordered:
            is_model = op.role is Role.FORWARD or (
                op.role is Role.OTHER and primitives.has_matmul(op)
            )
            if is_model and op.outputs[0] in self.updated:
                _refuse(op.source, "this runs the model again, on the result of a gradient")
        # A shape that the whole batch's trace lacks has the batch size in it.
        theirs = collections.Counter(value.shape for value in whole._averaged())
        ours = collections.Counter(value.shape for value in self._averaged())
        for value, source in self._averaged().items():
            if value.ndim and ours[value.shape] > theirs[value.shape]:
                _refuse(source, "this takes single examples, which a mean would blend")

    def _averaged(self) -> dict[Value, str]:
        """What leaves the loop, and what that is picked from, as a queue's new entries are."""
        found = {value: _origin(value, self.program).source for value in self.leaving}
        reaches = set(found)
        for op in reversed(self.ordered):
            if op.role is Role.BACKWARD or reaches.isdisjoint(op.outputs):
                continue
            if op.name in _PICKS:
                found.update((value, op.source) for value in op.inputs if value in self.varying)
            if (
                op.name in _PICKS
                or op.name in primitives.ELEMENTWISE
                or op.name in primitives.VIEWS
            ):
                reaches.update(op.inputs)
        return found


def _merged(loop: LoopBuilder, value: Value, program: Program) -> Value:
    """A float's mean over the micro-batches, or an integer's own reduction."""
    origin, count = _origin(value, program), loop.axis.count
    if jnp.issubdtype(value.dtype, np.inexact):
        like = Op(primitives.IDENTITY, (), (), origin=origin, site=loop.site)
        wide = jnp.promote_types(value.dtype if value.dtype.itemsize > 2 else "float32", "float32")
        term = loop.builder.call(lambda x: x.astype(wide), [value], like)
        total, like = loop.merge(term, SUM, term, origin), like.replace(site=loop.site.after_loop())
        return loop.builder.call(lambda x: (x / count).astype(value.dtype), [total], like)
    if (kind := _reduction(value, program)) is None:
        _refuse(origin.source, f"this {value.dtype} is no sum, max or min, and has no mean")
    return loop.merge(value, Partial(kind), value, origin)


def _reduction(value: Value, program: Program) -> str | None:
    op = program.producers.get(value)
    if op is None or op.name in _REDUCTIONS:
        return _REDUCTIONS[op.name] if op else None
    if op.name == "scatter-add":
        return "sum" if op.inputs[0] in zero_values(program) else None
    kinds = {_reduction(operand, program) for operand in op.inputs}
    keeps = op.name in primitives.VIEWS or (op.name == "add" and kinds == {"sum"})
    keeps |= op.name == "convert_element_type" and value.dtype != bool != op.inputs[0].dtype
    return kinds.pop() if keeps else None


def _joined(
    loop: LoopBuilder, piece: Value, whole: Value, replicas: int, program: Program
) -> Value:
    """Per-example results, along the one dimension that grows with the batch."""
    origin, sizes = _origin(piece, program), list(zip(piece.shape, whole.shape, strict=False))
    dim, *others = [d for d, (small, large) in enumerate(sizes) if small != large] or [0]
    fits = piece.ndim == whole.ndim and not others and piece.shape[dim] % replicas == 0
    if not fits or piece.shape[dim] * loop.axis.count != whole.shape[dim]:
        _refuse(
            origin.source,
            f"this result has the shape {piece.shape} for a micro-batch, and no joining of those "
            f"gives the whole batch's {whole.shape}",
        )
    return loop.merge(piece, Split(dim, replicas), whole, origin)


def _origin(value: Value, program: Program) -> Origin:
    return program.producers[value].origin if value in program.producers else Origin()


def _refuse(source: str, problem: str) -> NoReturn:
    raise CouplingError(
        f"{source}: {problem}, so exact=False cannot average this step over micro-batches. Use "
        "accumulate_steps=1, which is exact on any mesh."
    )


def vary_draws(micro: Program, whole: Program, batch: Sequence[int], index: Value) -> Program:
    """Folds `index` into the key of each draw whose shape is another for the whole batch."""
    ours, theirs = _draws(micro), _draws(whole)
    of_batch = dependents(micro, [micro.inputs[i] for i in batch])
    varied = set()
    for place, ops in ours.items():
        # If the traces differ in the number of draws, those are made example by example.
        others = theirs[place] if len(theirs[place]) == len(ops) else [None] * len(ops)
        for op, other in zip(ops, others, strict=True):
            is_same = other is not None and other.outputs[0].shape == op.outputs[0].shape
            if not is_same and op.inputs[0] not in of_batch:
                varied.add(op)
    return _folded(micro, varied, index)


def _draws(program: Program) -> dict[tuple[str, str], list[Op]]:
    found = collections.defaultdict(list)
    for op in program.walk():
        is_draw = op.name.startswith("random_") and op.name not in ("random_clone", "random_unwrap")
        if is_draw and is_key(op.inputs[0].dtype):
            found[op.name, op.source].append(op)
    return found


def _folded(program: Program, varied: Collection[Op], index: Value) -> Program:
    builder = Builder()
    for op in program.ops:
        if op in varied:
            op = op.replace(
                inputs=(builder.call(_fold_in, [op.inputs[0], index], op), *op.inputs[1:])
            )
        elif any(inner in varied for inner in op.inner_ops()):
            pairs = [(region, index.like()) for region in op.regions]
            regions = [_folded(r, varied, i).replace(inputs=(i, *r.inputs)) for r, i in pairs]
            op = with_first_operand(op, index, regions)
        builder.add(op)
    return program.replace(ops=tuple(builder.ops))


def _fold_in(keys: jax.Array, index: jax.Array) -> jax.Array:
    fold = jax.random.fold_in
    for _ in keys.shape:
        fold = jax.vmap(fold, (0, None))
    return fold(keys, index)
