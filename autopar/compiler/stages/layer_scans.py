"""Splits each scan over layers at its cuts, and its backward scan at the same ones."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence

from autopar.compiler.stages.layer_stacks import Part, Pieces, Stacks
from autopar.ir import primitives
from autopar.ir.edit import Builder, clone
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value, is_key
from autopar.ir.value_numbering import find_duplicates
from autopar.layout.placements import Split, with_dim
from autopar.rules.factor_map import factor_map
from autopar.rules.registry import rule_for


def split_scans(
    program: Program,
    weights: Collection[Value],
    trips: Mapping[Op, Sequence[int]],
    placement: Sequence[int],
) -> tuple[Program, dict[Op, int]]:
    """`trips` has the segments of each forward op. Gives those of the new program's ops."""
    if all(len(set(segments)) == 1 for segments in trips.values()):
        return program, {op: segments[0] for op, segments in trips.items()}
    splitter = _Splitter(program, weights, placement)
    for op in program.ops:
        splitter.add(op, trips.get(op, ()))
    outputs = tuple(splitter.whole(value, None) for value in program.outputs)
    return program.replace(ops=tuple(splitter.builder.ops), outputs=outputs), splitter.segment_of


class _Splitter:
    def __init__(self, program: Program, weights: Collection[Value], placement: Sequence[int]):
        self.program, self.weights, self.builder = program, weights, Builder()
        self.stacks = Stacks(self.builder, placement)
        self.segment_of: dict[Op, int] = {}
        self.pieces: dict[Value, Pieces] = {}  # The values that are made in pieces.
        is_repeated = any(op.regions and op.origin.is_recomputed for op in program.ops)
        self.duplicates = find_duplicates(program) if is_repeated else {}
        self.parts_of: dict[Value | None, tuple[Part, ...]] = {}
        self.joined: dict[tuple[Value, bool], Value] = {}
        self.sliced: dict[tuple[Value, int, tuple[Part, ...]], Sequence[Value]] = {}

    def add(self, op: Op, segments: Sequence[int]) -> None:
        stacked = op.inputs[op.carries.stop :] if op.name == "scan" and op.site.in_loop else ()
        residuals = [self.pieces[v] for v in stacked if v in self.pieces and not self.pieces[v].dim]
        original = self.duplicates.get(op.outputs[0]) if stacked else None
        if len(set(segments)) > 1:
            parts = _parts(segments[::-1] if op.params["reverse"] else segments)
            self.parts_of.update(dict.fromkeys(op.outputs, parts))
            self._split(op, parts, is_forward=True)
        elif original in self.parts_of and not segments:  # A checkpoint recomputes a split scan.
            self._split(op, self.parts_of[original], is_forward=False)
        elif residuals and op.role is Role.BACKWARD:
            self._split(op, residuals[0].parts, is_forward=False)
        elif segments or not self._follow(op):
            op = op.replace(inputs=tuple([self.whole(value, op) for value in op.inputs]))
            self.builder.add(op)
            if segments:
                self.segment_of[op] = segments[0]

    def whole(self, value: Value, user: Op | None) -> Value:
        if value not in self.pieces:
            return value
        in_loop = user is not None and user.site.in_loop
        if (value, in_loop) not in self.joined:
            pieces, made_by = self.pieces[value], self.program.producers[value]
            if user is not None and user.site.phase == made_by.site.phase:
                found = self.stacks.concatenate(pieces.values, pieces.dim, user)
            else:
                found = self.stacks.join(pieces, made_by.replace(site=made_by.site.after_loop()))
            self.joined[value, in_loop] = found
        return self.joined[value, in_loop]

    def _slices(self, value: Value, dim: int, parts: tuple[Part, ...], user: Op) -> Sequence[Value]:
        if (made := self.pieces.get(value)) and (made.dim, made.parts) == (dim, parts):
            return made.values
        if (value, dim, parts) not in self.sliced:
            is_weight = value in self.weights and not is_key(value.dtype)
            cut = self.stacks.deal if is_weight else self.stacks.slice
            producer = self.program.producers.get(value)
            site = producer.site.after_loop() if producer and is_weight else user.site
            like = user.replace(site=site.before_loop() if is_weight else site)
            self.sliced[value, dim, parts] = cut(self.whole(value, user), dim, parts, like)
        return self.sliced[value, dim, parts]

    def _split(self, op: Op, parts: tuple[Part, ...], is_forward: bool) -> None:
        start, end = op.carries.start, op.carries.stop
        consts = [self.whole(value, op) for value in op.inputs[:start]]
        carries = [self.whole(value, op) for value in op.inputs[start:end]]
        xs = [self._slices(value, 0, parts, op) for value in op.inputs[end:]]
        finals, ys = op.outputs[: end - start], op.outputs[end - start :]
        order = range(len(parts))[:: -1 if op.params["reverse"] else 1]
        made = {}
        for i in order:
            inputs = [*consts, *carries, *(pieces[i] for pieces in xs)]
            carries = [value if i == order[-1] else value.like() for value in finals]
            made[i] = [value.like((parts[i].size, *value.shape[1:])) for value in ys]
            params = {**op.params, "length": parts[i].size}
            self.builder.add(clone(op, inputs, outputs=(*carries, *made[i]), params=params))
            if is_forward:
                self.segment_of[self.builder.ops[-1]] = parts[i].segment
        for j, value in enumerate(ys):
            self.pieces[value] = Pieces(parts, 0, [made[i][j] for i in range(len(parts))])

    def _follow(self, op: Op) -> bool:
        """Runs an op on each piece, if it treats the layers apart, as an accumulator does."""
        given = [(i, self.pieces[v]) for i, v in enumerate(op.inputs) if v in self.pieces]
        rule = rule_for(op) if given and op.site.in_loop and not primitives.has_matmul(op) else None
        if rule is None:
            return False
        factors, parts = factor_map(rule), given[0][1].parts
        choice = factors.project(given[0][0], Split(given[0][1].dim))
        entries = factors.entries(choice)
        if choice is None or factors.reduces(choice.factor) or not factors.can_pad(choice.factor):
            return False
        dims = [entry.dim if isinstance(entry, Split) else None for entry in entries]
        is_ready = functools.partial(self._is_ready, parts)
        if not all(map(is_ready, op.inputs, dims)):
            return False
        operands = [
            [value] * len(parts) if dim is None else self._slices(value, dim, parts, op)
            for value, dim in zip(op.inputs, dims, strict=False)
        ]
        results = [
            Pieces(parts, dim, [v.like(with_dim(v.shape, dim, part.size)) for part in parts])
            for v, dim in zip(op.outputs, dims[len(op.inputs) :], strict=True)
            if dim is not None
        ]
        for i, part in enumerate(parts):
            inputs, outputs = tuple(x[i] for x in operands), tuple(y.values[i] for y in results)
            shapes = ([value.shape for value in values] for values in (inputs, outputs))
            params = factors.resized(op.params, *shapes)
            self.builder.add(op.replace(inputs=inputs, outputs=outputs, params=params))
            self.segment_of[self.builder.ops[-1]] = part.segment
        self.pieces.update(zip(op.outputs, results, strict=True))
        return True

    def _is_ready(self, parts: tuple[Part, ...], value: Value, dim: int | None) -> bool:
        """Whether each piece's own job can have its share of `value`."""
        if value in self.pieces:
            return (self.pieces[value].parts, self.pieces[value].dim) == (parts, dim)
        return isinstance(value, Constant) or (value in self.weights and dim is not None)


def _parts(segments: Sequence[int]) -> tuple[Part, ...]:
    parts, start = [], 0
    for segment, run in itertools.groupby(segments):
        parts.append(Part(start, len(list(run)), segment))
        start += parts[-1].size
    return tuple(parts)
