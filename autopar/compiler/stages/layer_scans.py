"""Splits a `scan` over layers into one shorter scan per segment.

A scan over 8 layers with a cut in the middle becomes two scans of 4, the first passing its carry to
the second. Its backward scan is split at the same layers. Stacked results, such as residuals and
gradients, stay in one chunk per segment until some op needs the whole array.
"""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence

from autopar.compiler.stages.layer_stacks import Chunk, Chunked, Chunks, StackBuilder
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
    assigned: Mapping[Op, Sequence[int]],
    placement: Sequence[int],
) -> tuple[Program, dict[Op, int]]:
    """Splits every scan that a cut runs through. Returns the new program and its ops' segments.

    `assigned` has the segments of each forward op: one per trip for a scan over layers, and
    otherwise just one. `placement` has the stage of each segment.
    """
    if all(len(set(segments)) == 1 for segments in assigned.values()):
        return program, {op: segments[0] for op, segments in assigned.items()}
    splitter = _Splitter(program, weights, placement)
    for op in program.ops:
        splitter.add(op, assigned.get(op, ()))
    outputs = tuple(splitter.whole(value, None) for value in program.outputs)
    return program.replace(ops=tuple(splitter.builder.ops), outputs=outputs), splitter.segment_of


class _Splitter:
    """Rebuilds a program op by op, splitting scans and tracking which values are in chunks.

    Attributes:
        segment_of: The segment of each new forward op, and of each op that runs per chunk.
        chunked: The original values that now exist as one array per chunk.
        chunks_of: For each result of a split forward scan, the chunks of that scan.
        joined: A cache for `whole`, by value and by whether the user is in a loop.
        sliced: A cache for `_slices`.
    """

    def __init__(self, program: Program, weights: Collection[Value], placement: Sequence[int]):
        self.program, self.weights, self.builder = program, weights, Builder()
        self.stacks = StackBuilder(self.builder, placement)
        self.segment_of: dict[Op, int] = {}
        self.chunked: dict[Value, Chunked] = {}
        has_remat = any(op.regions and op.origin.is_recomputed for op in program.ops)
        self.duplicates = find_duplicates(program) if has_remat else {}
        self.chunks_of: dict[Value | None, Chunks] = {}
        self.joined: dict[tuple[Value, bool], Value] = {}
        self.sliced: dict[tuple[Value, int, Chunks], Sequence[Value]] = {}

    def add(self, op: Op, segments: Sequence[int]) -> None:
        """Appends `op`, split if it must be. `segments` is empty unless it is a forward op.

        A forward scan is split at its cuts, a recomputed scan like its original, and a backward
        scan like the residuals that it reads. Other ops run per chunk if they can, and else on
        whole operands.
        """
        stacked = op.inputs[op.carries.stop :] if op.name == "scan" and op.site.in_loop else ()
        residuals = [x for v in stacked if (x := self.chunked.get(v)) and x.dim == 0]
        original = self.duplicates.get(op.outputs[0]) if stacked else None
        if len(set(segments)) > 1:
            chunks = _chunks(segments[::-1] if op.params["reverse"] else segments)
            self.chunks_of.update(dict.fromkeys(op.outputs, chunks))
            self._split_scan(op, chunks, is_forward=True)
        elif original in self.chunks_of and not segments:  # A checkpoint recomputes a split scan.
            self._split_scan(op, self.chunks_of[original], is_forward=False)
        elif residuals and op.role is Role.BACKWARD:
            self._split_scan(op, residuals[0].chunks, is_forward=False)
        elif segments or not self._run_per_chunk(op):
            op = op.replace(inputs=tuple([self.whole(value, op) for value in op.inputs]))
            self.builder.add(op)
            if segments:
                self.segment_of[op] = segments[0]

    def whole(self, value: Value, user: Op | None) -> Value:
        """`value` as one array, for `user` to read. A `user` of None is the step's output.

        For a user in the same loop, the chunks are concatenated. For any other, they are joined on
        the whole mesh after the loop.
        """
        if value not in self.chunked:
            return value
        in_loop = user is not None and user.site.in_loop
        if (value, in_loop) not in self.joined:
            chunked, producer = self.chunked[value], self.program.producers[value]
            if user is not None and user.site.phase == producer.site.phase:
                found = self.stacks.concatenate(chunked.values, chunked.dim, user)
            else:
                found = self.stacks.join(chunked, producer.replace(site=producer.site.after_loop()))
            self.joined[value, in_loop] = found
        return self.joined[value, in_loop]

    def _slices(self, value: Value, dim: int, chunks: Chunks, user: Op) -> Sequence[Value]:
        """`value` as one array per chunk along `dim`.

        A stacked weight is distributed to the stages once, outside the loop. Any other value is
        sliced where `user` runs.
        """
        if (made := self.chunked.get(value)) and (made.dim, made.chunks) == (dim, chunks):
            return made.values
        if (value, dim, chunks) not in self.sliced:
            is_weight = value in self.weights and not is_key(value.dtype)
            cut = self.stacks.distribute if is_weight else self.stacks.slice
            producer = self.program.producers.get(value)
            site = producer.site.after_loop() if producer and is_weight else user.site
            like = user.replace(site=site.before_loop() if is_weight else site)
            self.sliced[value, dim, chunks] = cut(self.whole(value, user), dim, chunks, like)
        return self.sliced[value, dim, chunks]

    def _split_scan(self, op: Op, chunks: Chunks, is_forward: bool) -> None:
        """Appends one scan per chunk in place of `op`, each passing its carry to the next.

        Only forward scans get their segment here. `cut_backward` places the backward ones.
        """
        start, end = op.carries.start, op.carries.stop
        consts = [self.whole(value, op) for value in op.inputs[:start]]
        carries = [self.whole(value, op) for value in op.inputs[start:end]]
        xs = [self._slices(value, 0, chunks, op) for value in op.inputs[end:]]
        finals, ys = op.outputs[: end - start], op.outputs[end - start :]
        order = range(len(chunks))[:: -1 if op.params["reverse"] else 1]
        made = {}
        for i in order:
            inputs = [*consts, *carries, *(x[i] for x in xs)]
            carries = [value if i == order[-1] else value.like() for value in finals]
            made[i] = [value.like((chunks[i].size, *value.shape[1:])) for value in ys]
            params = {**op.params, "length": chunks[i].size}
            self.builder.add(clone(op, inputs, outputs=(*carries, *made[i]), params=params))
            if is_forward:
                self.segment_of[self.builder.ops[-1]] = chunks[i].segment
        for j, value in enumerate(ys):
            self.chunked[value] = Chunked(chunks, 0, [made[i][j] for i in range(len(chunks))])

    def _run_per_chunk(self, op: Op) -> bool:
        """Appends a copy of `op` for each chunk if it can, and returns whether it did.

        It can if its sharding rule shows that it treats the layers independently, as a cast or an
        accumulator of stacked gradients does. The chunks then stay on their own stages.
        """
        given = [(i, self.chunked[v]) for i, v in enumerate(op.inputs) if v in self.chunked]
        rule = rule_for(op) if given and op.site.in_loop and not primitives.has_matmul(op) else None
        if rule is None:
            return False
        factors, chunks = factor_map(rule), given[0][1].chunks
        choice = factors.project(given[0][0], Split(given[0][1].dim))
        entries = factors.entries(choice)
        if choice is None or factors.reduces(choice.factor) or not factors.can_pad(choice.factor):
            return False
        dims = [entry.dim if isinstance(entry, Split) else None for entry in entries]
        is_ready = functools.partial(self._is_ready, chunks)
        if not all(map(is_ready, op.inputs, dims)):
            return False
        operands = [
            [value] * len(chunks) if dim is None else self._slices(value, dim, chunks, op)
            for value, dim in zip(op.inputs, dims, strict=False)
        ]
        results = [
            Chunked(chunks, dim, [v.like(with_dim(v.shape, dim, chunk.size)) for chunk in chunks])
            for v, dim in zip(op.outputs, dims[len(op.inputs) :], strict=True)
            if dim is not None
        ]
        for i, chunk in enumerate(chunks):
            inputs, outputs = tuple(x[i] for x in operands), tuple(y.values[i] for y in results)
            shapes = ([value.shape for value in values] for values in (inputs, outputs))
            params = factors.resized(op.params, *shapes)
            self.builder.add(op.replace(inputs=inputs, outputs=outputs, params=params))
            self.segment_of[self.builder.ops[-1]] = chunk.segment
        self.chunked.update(zip(op.outputs, results, strict=True))
        return True

    def _is_ready(self, chunks: Chunks, value: Value, dim: int | None) -> bool:
        """Whether each chunk's job can get its slice of `value` without another stage's chunks."""
        if value in self.chunked:
            return (self.chunked[value].chunks, self.chunked[value].dim) == (chunks, dim)
        return isinstance(value, Constant) or (value in self.weights and dim is not None)


def _chunks(segments: Sequence[int]) -> Chunks:
    """Groups layers by segment: `[0, 0, 0, 1]` gives `Chunk(0, 3, 0)` and `Chunk(3, 1, 1)`."""
    chunks, start = [], 0
    for segment, run in itertools.groupby(segments):
        chunks.append(Chunk(start, len(list(run)), segment))
        start += chunks[-1].size
    return tuple(chunks)
