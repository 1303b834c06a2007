"""Gives each micro-batch its own random numbers, in a step that was traced for just one."""

import collections
from collections.abc import Collection, Sequence

import jax

from autopar.ir.dataflow import dependents
from autopar.ir.edit import Builder
from autopar.ir.program import Op, Program, Value, is_key
from autopar.pipeline.micro_batch import with_first_operand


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
