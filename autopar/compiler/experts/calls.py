"""Replaces each routing's sort by custom calls that take the tokens in their own order."""

import functools
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp

from autopar.compiler.experts.labels import can_split, label_dims
from autopar.compiler.experts.routing import EXPERTS, ROWS, Experts
from autopar.compiler.experts.sorts import RAGGED_DOT, Routing, find_routings, is_uniform
from autopar.ir import primitives
from autopar.ir.custom_call import CustomCall, Exchange, custom_call_p
from autopar.ir.dataflow import backward_slice, free_values, use_counts
from autopar.ir.edit import Builder, prune
from autopar.ir.lookups import lookups_as_repeats
from autopar.ir.origin import Role
from autopar.ir.paired_scans import at_every_depth
from autopar.ir.program import Op, Program, Value
from autopar.ir.replace import Replacement, replaced
from autopar.layout.mesh import EXPERT_AXIS
from autopar.rewrites.uses import Uses


def unsort_experts(program: Program, recomputes: bool) -> Program:
    """Rewrites each dropless layer whose sort can be shown to have no other effect.

    With `recomputes`, the backward call repeats the experts' first matmuls. Under `ep` their
    results would otherwise travel to the tokens' devices and back.
    """
    if not any(op.name == RAGGED_DOT for op in program.walk()):
        return program
    return prune(at_every_depth(program, functools.partial(_unsorted, recomputes=recomputes)))


def _unsorted(program: Program, recomputes: bool) -> Program:
    if not any(op.name == RAGGED_DOT for op in program.ops):
        return program
    live = prune(program.with_ops(map(_without_sorted_hint, program.ops)))
    graph = Uses(live)
    routings = list(find_routings(graph))

    def rewritten(needed: Collection[Value]) -> Program | None:
        changes = [x for one in routings for x in _replacements(graph, one, recomputes, needed)]
        new, accepted = replaced(live, changes)
        return new if changes and len(accepted) == len(changes) else None

    # A first try shows which of the ragged dots' results are still read outside the calls.
    first = rewritten({dot.outputs[0] for one in routings for dot in one.dots})
    new = first and rewritten(use_counts(first))
    lengths = {one.sorts[0].inputs[0].size for one in routings}

    def looks_up_rows(op: Op) -> bool:
        return op.name != "tile" and op.inputs[1].size in lengths

    return lookups_as_repeats(new, looks_up_rows) if new else program


def _without_sorted_hint(op: Op) -> Op:
    """Indices that were sorted no longer are, and XLA may trust a promise that they are."""
    has_hint = op.params.get("indices_are_sorted")
    return op.replace(params={**op.params, "indices_are_sorted": False}) if has_hint else op


def _replacements(
    graph: Uses, routing: Routing, recomputes: bool, needed: Collection[Value]
) -> Iterator[Replacement]:
    """The sorts become identities, and the ragged dots of each pass one call."""
    for sort in routing.sorts:
        pairs = zip(sort.inputs, sort.outputs, strict=True)
        yield Replacement("", [sort], [_same(x, y, sort) for x, y in pairs])
    for value, fill in routing.fills.items():
        builder = Builder(op := graph.producers[value])
        if len(op.outputs) == 1:
            full = builder.call(functools.partial(jnp.full, value.shape, fill, value.dtype), [])
            yield Replacement("", [op], [*builder.ops, _same(full, value, op)])
    passes: dict[tuple[bool, bool], list[Op]] = {}
    for dot in (dot for dot in routing.dots if dot.outputs[0] in needed):
        passes.setdefault((dot.role is Role.BACKWARD, dot.origin.is_recomputed), []).append(dot)
    for dots in passes.values():
        sort = next(
            (x for x in reversed(routing.sorts) if x.role is dots[0].role), routing.sorts[0]
        )
        body = _body(graph, routing, dots, recomputes)
        exchange = Exchange(EXPERT_AXIS, ROWS, EXPERTS, laps=_laps(graph, sort.inputs[0]))
        yield Replacement("", dots, [_call(body, routing, sort.inputs[0], dots[0], exchange)])


def _laps(graph: Uses, chosen: Value) -> int:
    """How many times the rows run through the tokens.

    That is k if the top-k choices are flattened from `[k, tokens]`, and 1 if from `[tokens, k]`.
    """
    flatten = graph.producers.get(chosen)
    before = (
        graph.producers.get(flatten.inputs[0]) if flatten and flatten.name == "reshape" else None
    )
    return before.outputs[0].shape[0] if before and before.name == "transpose" else 1


def _same(value: Value, result: Value, like: Op) -> Op:
    return Op(primitives.IDENTITY, (value,), (result,), origin=like.origin, site=like.site)


def _body(graph: Uses, routing: Routing, dots: Sequence[Op], recomputes: bool) -> Program:
    """The `dots`, with the ops that lead to them from ragged dots, and the broadcasts they read."""
    own = {(dot.role, dot.origin.is_recomputed) for dot in dots}
    from_dots, row_ops = set[Value](), set[Op]()
    for op in graph.in_order({*routing.dots, *(graph.producers[v] for v in routing.rows)}):
        is_dot, is_rows = op in routing.dots, op.outputs[0] in routing.rows
        if is_dot:
            is_inside = recomputes or (op.role, op.origin.is_recomputed) in own
        else:
            is_inside = is_rows and not from_dots.isdisjoint(op.inputs)
        if is_inside:
            row_ops.add(op)
        if is_rows and (is_dot or is_inside):
            from_dots.update(op.outputs)

    def is_in_body(op: Op) -> bool:
        if op in routing.dots or op.outputs[0] in routing.rows:
            return op in row_ops
        has_rows = op.outputs[0].shape[:1] == dots[0].inputs[0].shape[:1]
        return has_rows and is_uniform(op.outputs[0], graph.producers)

    counts = Value(dots[0].inputs[2].shape, dots[0].inputs[2].dtype)
    results = tuple(dot.outputs[0] for dot in dots)
    ops = (
        op.replace(inputs=(*op.inputs[:2], counts)) if op in routing.dots else op
        for op in graph.in_order(backward_slice(graph.producers, results, is_in_body))
    )
    body = prune(Program((), tuple(ops), results))
    return body.replace(
        inputs=(*(value for value in free_values(body) if value is not counts), counts)
    )


def _call(body: Program, routing: Routing, chosen: Value, like: Op, exchange: Exchange) -> Op:
    """The custom call that runs `body`, given each row's `chosen` expert."""
    labels = label_dims(body, routing.rows)
    values = (*body.inputs, *(value for op in body.ops for value in op.outputs))
    others = {k for own in labels.values() for k in own} - {ROWS, EXPERTS}
    splits = frozenset({ROWS, *(k for k in others if can_split(body, labels, k))})
    operands = (*(labels[value] for value in body.inputs[:-1]), (ROWS,))
    fn = Experts(body, tuple(labels[value] for value in values))
    results = tuple(labels[value] for value in body.outputs)
    box = CustomCall(fn, operands, results, splits, exchange=exchange)
    inputs = (*body.inputs[:-1], chosen)
    call = Op(primitives.CUSTOM_CALL, inputs, body.outputs, {"box": box}, custom_call_p)
    return call.replace(origin=like.origin, site=like.site)
