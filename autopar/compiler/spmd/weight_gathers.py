"""Makes FSDP's all-gathers send less: in a weight's narrowest form, and once for a whole step."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence

from autopar.cost.ops import local_bytes
from autopar.ir import primitives
from autopar.ir.edit import prune, substitute
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import Site
from autopar.layout.attrs import attr_of, entries_of, entry_of, fits, with_entries
from autopar.layout.dist_attr import OpDistAttr, TensorDistAttr
from autopar.layout.placements import Split

_REPEATABLE = (primitives.ELEMENTWISE | primitives.VIEWS) - {primitives.ANNOTATE}
_LONGEST_CHAIN = 8
# A matmul that sums no more terms than this costs little beside the one that uses its result.
_LOW_RANK = 128


def narrower_source(
    value: Value,
    axes: Sequence[str],
    made_by: Mapping[Value, Op],
    attrs: Mapping[Value, TensorDistAttr],
) -> Op | None:
    """The op that makes `value`, replicated along `axes`, if gathering its operands sends less.

    That is so for a cast to a wider dtype, and for the ops that dequantize a weight or add
    a low-rank product to it.
    """

    @functools.cache
    def whole(value: Value) -> Op | None:
        op = made_by.get(value)
        if op is None or not (op.name in _REPEATABLE or _is_low_rank(op)):
            return None
        sides = op.dist.operands, op.dist.results
        operands, results = ([with_entries(a, dict.fromkeys(axes)) for a in side] for side in sides)
        pairs = zip((*op.inputs, *op.outputs), (*operands, *results), strict=True)
        if any(a.partial for side in sides for a in side) or not all(
            fits(attr, v.shape) for v, attr in pairs
        ):
            return None
        return op.replace(dist_attr=OpDistAttr(op.dist.mesh, (*operands,), (*results,)))

    @functools.cache
    def least_bytes(value: Value, steps: int) -> int:
        if value not in attrs or not any(entry_of(attrs[value], axis) for axis in axes):
            return 0
        if not steps or (op := whole(value)) is None:
            return value.nbytes
        return min(value.nbytes, sum(least_bytes(v, steps - 1) for v in op.inputs))

    return whole(value) if least_bytes(value, _LONGEST_CHAIN) < value.nbytes else None


def _is_low_rank(op: Op) -> bool:
    if op.name != "dot_general":
        return False
    (summed, _), _ = op.params["dimension_numbers"]
    return math.prod(op.inputs[0].shape[d] for d in summed) <= _LOW_RANK


def gather_once(program: Program, spare: Sequence[float]) -> Program:
    """Moves the gathers of weights before their loops, as far as each stage has `spare` bytes.

    A scan that gathers one layer at a time gets its whole stack gathered.
    """
    return _Hoister(program, list(spare)).run()


def _is_gather(op: Op) -> bool:
    return op.name == primitives.RESHARD and op.params["func"].kind == "all_gather"


def _stacked(attr: TensorDistAttr) -> TensorDistAttr:
    """The layout of a stack of values that each have `attr`."""
    shifted = (Split(e.dim + 1, e.outer) if isinstance(e, Split) else e for e in entries_of(attr))
    return attr_of(attr.mesh, attr.ndim + 1, tuple(shifted))


def _chain(op: Op, program: Program) -> tuple[Value, list[Op]]:
    """The source of a gather, and the casts, transposes and reshards from there to it."""
    chain, names = [op], ("convert_element_type", "transpose", primitives.RESHARD, primitives.FENCE)
    while (made := program.producers.get(op.inputs[0])) and made.name in names:
        if made.site.phase != op.site.phase:
            break
        chain.append(op := made)
    return op.inputs[0], [step for step in reversed(chain) if step.name != primitives.FENCE]


class _Hoister:
    def __init__(self, program: Program, spare: list[float]) -> None:
        self._program, self._spare, self._ops = program, spare, list[Op]()
        self._hoisted: dict[Hashable, Value] = {}

    def run(self) -> Program:
        env: dict[Value, Value] = {}
        for op in self._program.ops:
            if op.site.in_loop and _is_gather(op):
                if whole := self._hoist(*_chain(op, self._program), op.site, is_stack=False):
                    env[op.outputs[0]] = whole
            elif op.site.in_loop and op.name == "scan":
                op = self._with_whole_stacks(op)
            is_changed = not env.keys().isdisjoint(op.inputs)
            self._ops.append(op.replace(inputs=substitute(op.inputs, env)) if is_changed else op)
        return prune(self._program.with_ops(self._ops)) if self._hoisted else self._program

    def _hoist(self, value: Value, chain: Sequence[Op], site: Site, is_stack: bool) -> Value | None:
        """Applies `chain` to `value` before the loop, if it exists by then and there is room."""
        made, key = self._program.producers.get(value), _meaning(value, chain, site)
        if key in self._hoisted:
            return self._hoisted[key]
        count = value.shape[0] if is_stack else 1
        nbytes = count * local_bytes(chain[-1].outputs[0], chain[-1].dist.results[0])
        is_fixed = not value.is_on_host and not (made and made.site.in_loop)
        if not is_fixed or nbytes > self._spare[site.stage]:
            return None
        self._spare[site.stage] -= nbytes
        for op in chain:
            op = _on_stack(op, count) if is_stack else op.replace(outputs=(op.outputs[0].like(),))
            origin = dataclasses.replace(op.origin, checkpoint=None)
            self._ops.append(op.replace(inputs=(value,), site=site.before_loop(), origin=origin))
            (value,) = op.outputs
        self._hoisted[key] = value
        return value

    def _with_whole_stacks(self, scan: Op) -> Op:
        (body,), first = scan.regions, scan.carries.stop
        stacks = dict(zip(body.inputs[first:], scan.inputs[first:], strict=True))
        found: dict[Op, Value] = {}
        for op in filter(_is_gather, body.ops):
            source, chain = _chain(op, body)
            outer = self._program.attrs.get(stacks.get(source, source))
            is_stack = source in stacks and outer == _stacked(body.attrs[source])
            if is_stack and (whole := self._hoist(stacks[source], chain, scan.site, is_stack=True)):
                found[op] = whole
        if not found:
            return scan
        attrs = tuple(op.dist.results[0] for op in found)
        body = Program(
            (*body.inputs, *(op.outputs[0] for op in found)),
            tuple(op for op in body.ops if op not in found),
            body.outputs,
            (*body.input_attrs, *attrs),
        )
        dist = dataclasses.replace(scan.dist, operands=(*scan.dist.operands, *map(_stacked, attrs)))
        inputs = (*scan.inputs, *found.values())
        return scan.replace(inputs=inputs, regions=(prune(body),), dist_attr=dist)


def _meaning(source: Value, chain: Sequence[Op], site: Site) -> Hashable:
    """A key that is equal for gathers that give the same, as those of forward and backward do."""
    steps = ((op.outputs[0].dtype, op.dist.results, op.params.get("permutation")) for op in chain)
    return source, site.before_loop(), *steps


def _on_stack(op: Op, count: int) -> Op:
    """An op of one operand, for `count` operands that are stacked."""
    params, (result,) = dict(op.params), op.outputs
    if op.name == "transpose":
        params["permutation"] = (0, *(dim + 1 for dim in params["permutation"]))
    dist = OpDistAttr(
        op.dist.mesh, *((_stacked(x[0]),) for x in (op.dist.operands, op.dist.results))
    )
    return op.replace(outputs=(result.like((count, *result.shape)),), params=params, dist_attr=dist)
