"""Gives the low-rank factors of a weight their gradients without making the weight's own.

For `x @ (W + A @ B)`, JAX makes `G = x.T @ dy`, as large as `W`, and then `G @ B.T` and `A.T @ G`.
If nothing else reads `G`, those become `x.T @ (dy @ B.T)` and `(x @ A).T @ dy`. So no device
computes, accumulates or reduces `G`.

The pass follows `G` through casts, transposes, scalings and sums, and out of a scan over layers.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from autopar.ir import primitives
from autopar.ir.dataflow import dependents
from autopar.ir.edit import Builder, prune
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value
from autopar.ir.replace import has_effects
from autopar.ir.scans import Pair, ScanParts, stacked, without_unused_stacks

Labels = tuple[int, ...]
_LAYER = -1
"""The label of the dimension that a scan stacks."""


@dataclasses.dataclass(frozen=True)
class _Term:
    """A matmul's result, rearranged and scaled. Dimensions have labels, as in `einsum`.

    Attributes:
        sides: The labels of the matmul's two operands.
        dims: The labels that each dimension merges.
        scales: Scalars, each with `"mul"` or `"div"`.
        scan: The scan in whose body the matmul is, if the term is stacked.
    """

    matmul: Op
    sides: tuple[Labels, Labels]
    dims: tuple[Labels, ...]
    scales: tuple[tuple[str, Value], ...] = ()
    scan: Op | None = None

    def size(self, labels: Iterable[int]) -> int:
        shapes = (n for value in self.matmul.inputs for n in value.shape)
        sizes = dict(zip(self.sides[0] + self.sides[1], shapes, strict=True))
        sizes[_LAYER] = self.scan.params["length"] if self.scan else 1
        return math.prod(sizes[label] for label in labels)

    def own(self, side: int) -> set[int]:
        """The labels that only this operand has."""
        return set(self.sides[side]) - set(self.sides[1 - side])


Terms = Mapping[Value, Sequence[_Term]]


def factor_gradients(program: Program, batch: Iterable[Value]) -> Program:
    """Reorders the matmuls that make the gradients of low-rank factors. `batch` holds examples."""
    data = dependents(program, batch)
    ops = [_in_regions(op, data) if op.regions else op for op in program.ops]
    program = program.with_ops(ops)
    terms = _terms(program, data)
    found = {op: i for op in ops if (i := _gradient_operand(op, terms, data)) is not None}
    readers = _sole_readers(program, terms, found)
    return _reordered(program, terms, readers) if readers else program


def _in_regions(op: Op, data: Collection[Value]) -> Op:
    if op.role is not Role.BACKWARD:
        return op
    regions = tuple(factor_gradients(region, _data_in(op, region, data)) for region in op.regions)
    return op if regions == op.regions else op.replace(regions=regions)


def _data_in(op: Op, region: Program, data: Collection[Value]) -> list[Value]:
    """The inputs of a region that may depend on the batch."""
    pairs = enumerate(zip(op.inputs, region.inputs, strict=False))
    return [inner for i, (outer, inner) in pairs if outer in data or i in op.carries]


def _terms(program: Program, data: Collection[Value]) -> Terms:
    """The values that are sums of products of activations, as the gradients of weights are."""
    found: dict[Value, Sequence[_Term]] = {}
    for op in program.ops:
        if op.role is not Role.BACKWARD:
            continue
        if op.name == "dot_general" and all(value in data for value in op.inputs):
            if all(jnp.issubdtype(value.dtype, jnp.floating) for value in op.inputs):
                found[op.outputs[0]] = [_product(op)]
        elif op.name == "scan":
            found |= _stacked_terms(op, data)
        elif any(value in found for value in op.inputs) and (after := _through(op, found)):
            found[op.outputs[0]] = after
    return found


def _product(op: Op) -> _Term:
    (summed, batch), (lhs, rhs) = op.params["dimension_numbers"], op.inputs
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    left, right = (*range(lhs.ndim),), tuple(shared.get(d, lhs.ndim + d) for d in range(rhs.ndim))
    free = [label for label in left + right if label not in shared.values()]
    return _Term(op, (left, right), tuple((label,) for label in (*batch[0], *free)))


def _stacked_terms(op: Op, data: Collection[Value]) -> Terms:
    (body,) = op.regions
    inner = _terms(body, dependents(body, _data_in(op, body, data)))

    def is_plain(term: _Term) -> bool:
        return not term.scan and all(isinstance(value, Constant) for _, value in term.scales)

    return {
        y.outer: [dataclasses.replace(t, dims=((_LAYER,), *t.dims), scan=op) for t in terms]
        for y in ScanParts.of(op).ys
        if (terms := inner.get(y.inner)) and all(map(is_plain, terms))
    }


def _through(op: Op, found: Terms) -> Sequence[_Term]:
    """The terms of an op's result, if it only rearranges, scales or adds terms."""
    if op.name in ("add", "add_any"):
        if not all(value in found and value.shape == op.outputs[0].shape for value in op.inputs):
            return ()
        return [term for value in op.inputs for term in found[value]]
    is_scalar_first = op.name == "mul" and not op.inputs[0].ndim
    first, *rest = op.inputs[::-1] if is_scalar_first else op.inputs
    terms, result = found.get(first, ()), op.outputs[0]
    if op.name in ("mul", "div") and not rest[0].ndim:
        return [dataclasses.replace(t, scales=(*t.scales, (op.name, rest[0]))) for t in terms]
    if op.name == "transpose":
        order = op.params["permutation"]
        return [dataclasses.replace(t, dims=tuple(t.dims[d] for d in order)) for t in terms]
    if op.name == "reshape" and op.params.get("dimensions") is None:
        merged = [_merged(term, result.shape) for term in terms]
        return [term for term in merged if term] if all(merged) else ()
    if op.name == "convert_element_type" and jnp.issubdtype(result.dtype, jnp.floating):
        # A cast to fewer bits than the activations have is a rounding that the user asked for.
        bits = max(value.dtype.itemsize for term in terms for value in term.matmul.inputs)
        return terms if result.dtype.itemsize >= bits else ()
    return terms if op.name == primitives.IDENTITY else ()


def _merged(term: _Term, shape: Sequence[int]) -> _Term | None:
    """The term after a reshape, unless that splits one of the matmul's dimensions."""
    left, dims = [label for labels in term.dims for label in labels], []
    for size in shape:
        count = next((n for n in range(1, len(left) + 1) if term.size(left[:n]) == size), None)
        if count is None:
            return None
        dims.append(tuple(left[:count]))
        del left[:count]
    return None if left else dataclasses.replace(term, dims=tuple(dims))


def _gradient_operand(op: Op, terms: Terms, data: Collection[Value]) -> int | None:
    """The position of a weight's gradient, if `op` multiplies it by a factor of low rank."""
    if op.name != "dot_general" or op.role is not Role.BACKWARD:
        return None
    i = int(op.inputs[1] in terms)
    factor, (summed, batch) = op.inputs[1 - i], op.params["dimension_numbers"]
    if op.inputs[i] not in terms or factor in data:
        return None
    paired = (*summed[1 - i], *batch[1 - i])
    rank = math.prod(n for d, n in enumerate(factor.shape) if d not in paired)
    for term in terms[op.inputs[i]]:
        rows, columns = term.size(term.own(0)), term.size(term.own(1))
        labels = {label for d in summed[i] for label in term.dims[d]}
        if not labels or not (labels <= term.own(0) or labels <= term.own(1)):
            return None
        if any(label in term.own(0) | term.own(1) for d in batch[i] for label in term.dims[d]):
            return None  # The factor differs along the weight, as a mask does.
        if term.scan and (_LAYER,) not in [term.dims[d] for d in batch[i]]:
            return None
        if 2 * rank * (rows + columns) > rows * columns:  # Two factors would need more FLOPs.
            return None
    return i


def _sole_readers(program: Program, terms: Terms, readers: Mapping[Op, int]) -> Mapping[Op, int]:
    """The `readers` that can be reordered. Each maps to the position of its operand `G`.

    Nothing else may need `G`. If a scan makes `G`, the factor must exist before that scan.
    """
    position = {op: n for n, op in enumerate(program.ops)}

    def is_in_time(factor: Value, term: _Term) -> bool:
        made = program.producers.get(factor)
        return not (term.scan and made) or position[made] < position[term.scan]

    while readers:
        read = set(program.outputs)
        for op in reversed(program.ops):
            if op in readers:
                read.add(op.inputs[1 - readers[op]])
                read.update(x for term in terms[op.inputs[readers[op]]] for _, x in term.scales)
            elif not read.isdisjoint(op.outputs) or has_effects(op):
                read.update(op.inputs)
        needed = {term.matmul for value in read & terms.keys() for term in terms[value]}
        left = {
            op: i
            for op, i in readers.items()
            if all(
                term.matmul not in needed and is_in_time(op.inputs[1 - i], term)
                for term in terms[op.inputs[i]]
            )
        }
        if len(left) == len(readers):
            break
        readers = left
    return readers


def _reordered(program: Program, terms: Terms, readers: Mapping[Op, int]) -> Program:
    """Makes each reader's result from its terms. A stacked term is made in its scan's body."""
    scans: dict[Op, ScanParts] = {}
    new: dict[Op, list[Op]] = {}
    for op, i in readers.items():
        builder, parts = Builder(op), []
        for term in terms[op.inputs[i]]:
            contraction, factor = _Contraction(op, i, term), op.inputs[1 - i]
            if term.scan:
                scan = scans.get(term.scan) or ScanParts.of(term.scan)
                before, body = Builder(op), Builder(term.matmul)
                stack = before.call(contraction.unmerged, [factor])
                layers = Pair(stack, stack.like(stack.shape[1:]))
                inner = body.call(contraction.multiply, [*term.matmul.inputs, layers.inner])
                result = stacked(inner, term.scan)
                new.setdefault(term.scan, []).extend(before.ops)
                scans[term.scan] = dataclasses.replace(
                    scan, xs=[*scan.xs, layers], ops=[*scan.ops, *body.ops], ys=[*scan.ys, result]
                )
                part = result.outer
            else:
                factor = builder.call(contraction.unmerged, [factor])
                part = builder.call(contraction.multiply, [*term.matmul.inputs, factor])
            parts.append(builder.call(contraction.finish, [part, *(x for _, x in term.scales)]))
        total = builder.call(lambda *xs: functools.reduce(jnp.add, xs), parts)
        new[op] = [*builder.ops, Op(primitives.IDENTITY, (total,), op.outputs, origin=op.origin)]
    for op, scan in scans.items():
        new[op].append(scan.build(op))
    program = program.with_ops(x for op in program.ops for x in new.get(op, [op]))
    return without_unused_stacks(program) if scans else prune(program, keep=has_effects)


class _Contraction:
    """The matmul `op` with `term` as its operand `i`, as JAX functions in three steps.

    Between the steps each label has a dimension of its own, and that of the layers is first.
    """

    def __init__(self, op: Op, i: int, term: _Term) -> None:
        (summed, batch), factor = op.params["dimension_numbers"], op.inputs[1 - i]
        paired = dict(zip((*summed[1 - i], *batch[1 - i]), (*summed[i], *batch[i]), strict=True))
        first = 1 + max(term.sides[0] + term.sides[1])
        ranks = {first + d: n for d, n in enumerate(factor.shape) if d not in paired}
        dims = (term.dims[paired[d]] if d in paired else [first + d] for d in range(factor.ndim))
        free = [x for d, labels in enumerate(term.dims) if d not in paired.values() for x in labels]
        self._op, self._term = op, term
        self._factor = [label for labels in dims for label in labels]
        self._shape = [ranks[x] if x in ranks else term.size([x]) for x in self._factor]
        self._result = [label for d in batch[i] for label in term.dims[d]]
        self._result += [*ranks, *free] if i else [*free, *ranks]
        # Which operand of the term's matmul, 0 or 1, the factor contracts with.
        self._near = int(not {x for d in summed[i] for x in term.dims[d]} <= term.own(0))

    def unmerged(self, factor: Any) -> Any:
        factor = factor.reshape(self._shape)
        return jnp.moveaxis(factor, self._factor.index(_LAYER), 0) if self._term.scan else factor

    def multiply(self, x: Any, y: Any, factor: Any) -> Any:
        """Multiplies the factor by the operand that it contracts with, and then by the other."""
        own, result = ([x for x in xs if x != _LAYER] for xs in (self._factor, self._result))
        near, far = self._term.sides[self._near], self._term.sides[1 - self._near]
        between = [label for label in dict.fromkeys([*near, *own]) if label in (*far, *result)]
        dtype = max(self._op.outputs[0].dtype, x.dtype, y.dtype, key=lambda t: t.itemsize)
        x, y, factor = (a.astype(dtype) for a in (*((y, x) if self._near else (x, y)), factor))
        precision = self._term.matmul.params["precision"] or self._op.params["precision"]
        narrow = jnp.einsum(x, near, factor, own, between, precision=precision)
        return jnp.einsum(y, far, narrow, between, result, precision=precision)

    def finish(self, product: Any, *scales: Any) -> Any:
        for (name, _), scale in zip(self._term.scales, scales, strict=True):
            scale = scale.astype(product.dtype)
            product = product * scale if name == "mul" else product / scale
        if self._term.scan:
            product = jnp.moveaxis(product, 0, self._result.index(_LAYER))
        return product.reshape(self._op.outputs[0].shape).astype(self._op.outputs[0].dtype)
