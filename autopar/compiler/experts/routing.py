"""Runs the experts' ops on one device's tokens: sorts them, or sends them to their experts.

Under `ep`, the tokens go in rounds. In each, a device sends every other one a fixed number of rows,
a little more than an even share. Rounds go on until the fullest expert has had all of its tokens,
so none is dropped, and memory does not depend on how evenly they are routed.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from autopar.compiler.experts.sorts import RAGGED_DOT
from autopar.ir.custom_call import Labels, Work
from autopar.ir.evaluate import bind, evaluate
from autopar.ir.program import Op, Program, Value
from autopar.rewrites.attention.kernels import is_portable
from autopar.rules.factor_map import factor_map
from autopar.rules.registry import rule_for

ROWS, EXPERTS = "rows", "experts"
# A round holds this many times an even share, so that nearly even routing takes one round.
_SLACK = 1.25


def capacity(rows: int, devices: int) -> int:
    """How many of a device's `rows` may go to each device in one round."""
    return min(rows, math.ceil(_SLACK * rows / devices))


@dataclasses.dataclass(frozen=True)
class Experts:
    """A function of some arrays and of each row's expert, which comes last.

    Attributes:
        body: The ops on sorted rows. Its last input is the number of rows for each expert.
        labels: Those of the body's inputs, and then of each op's results.
        axes: The mesh axes that split the experts.
        is_ragged: Whether to send only the real rows, by `ragged_all_to_all`. XLA:CPU has none.
    """

    is_plain_data = True

    body: Program
    labels: Labels
    axes: tuple[str, ...] = ()
    is_ragged: bool = False

    @functools.cached_property
    def labelled(self) -> dict[Value, tuple[str, ...]]:
        values = (*self.body.inputs, *(value for op in self.body.ops for value in op.outputs))
        return dict(zip(values, self.labels, strict=True))

    def _has_rows(self, value: Value) -> bool:
        return self.labelled.get(value, ())[:1] == (ROWS,)

    def _shape(self, value: Value, sizes: Mapping[str, int]) -> tuple[int, ...]:
        labels = self.labelled.get(value)
        return tuple(map(sizes.get, labels, value.shape)) if labels else value.shape

    def __call__(self, *given: Any) -> list[Any]:
        *arrays, chosen = given
        return (self._in_rounds if self.axes else self._here)(arrays, chosen)

    def _sizes(self, arrays: Sequence[Any]) -> dict[str, int]:
        pairs = zip(self.body.inputs, arrays, strict=False)
        sizes = {k: n for v, x in pairs for k, n in zip(self.labelled[v], x.shape, strict=True)}
        whole = self.body.inputs[-1].size
        return sizes | {EXPERTS: whole // (lax.axis_size(self.axes) if self.axes else 1)}

    def _here(self, arrays: Sequence[Any], chosen: Any) -> list[Any]:
        """Runs the body on rows whose experts are on this device. Other rows give zeros."""
        sizes, order = self._sizes(arrays), jnp.argsort(chosen)
        counts = jnp.bincount(chosen, length=sizes[EXPERTS]).astype(self.body.inputs[-1].dtype)

        def resized(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
            rule = rule_for(op)
            assert rule is not None
            shapes = [jnp.shape(x) for x in operands], [self._shape(v, sizes) for v in op.outputs]
            local = op.replace(params=factor_map(rule).resized(op.params, *shapes))
            if not self.axes or op.name != RAGGED_DOT:
                return bind(local, operands)
            # cuDNN gets only each group's start, so it would count a round's padding as rows of
            # the last expert. Zero it in the result if that has rows, and else in the operands.
            if self._has_rows(op.outputs[0]):
                return without_padding(op.outputs, bind(local, operands))
            return bind(local, [*without_padding(op.inputs[:2], operands[:2]), operands[2]])

        def without_padding(values: Sequence[Value], xs: Sequence[Any]) -> list[Any]:
            dims = (self.labelled[value].index(ROWS) for value in values)
            return [_zero_from(counts.sum(), x, dim) for x, dim in zip(xs, dims, strict=True)]

        pairs = zip(self.body.inputs, arrays, strict=False)
        operands = [x[order] if self._has_rows(value) else x for value, x in pairs]
        results = evaluate(self.body, [*operands, counts], resized)
        back = _inverse(order)
        pairs = zip(self.body.outputs, results, strict=True)
        return [y[back] if self._has_rows(value) else y for value, y in pairs]

    def _in_rounds(self, arrays: Sequence[Any], chosen: Any) -> list[Any]:
        devices, each = lax.axis_size(self.axes), self._sizes(arrays)[EXPERTS]
        most, chosen = capacity(len(chosen), devices), chosen.astype("int32").clip(0)
        owner, order = chosen // each, jnp.argsort(chosen)
        counts = jnp.bincount(owner, length=devices).astype("int32")
        starts = jnp.cumsum(counts) - counts
        place = _inverse(order) - starts[owner]  # Among the rows for the same device.

        def one_round(number: Any, totals: Sequence[Any] | None) -> list[Any]:
            places = number * most + jnp.arange(most, dtype="int32")
            rows, is_real = order[(starts[:, None] + places).ravel()], places < counts[:, None]
            local = jnp.where(is_real, (chosen[rows] % each).reshape(is_real.shape), each)
            local = lax.all_to_all(local, self.axes, 0, 0)
            sent, received = is_real.sum(1), (local < each).sum(1)
            pairs = zip(self.body.inputs, arrays, strict=False)
            operands = [
                self._send(x[rows], sent, received) if self._has_rows(v) else x for v, x in pairs
            ]
            results = self._here(operands, local.ravel())
            is_now = (place // most == number) & (owner < devices)  # The rows of this round.
            slots = owner * most + place % most  # Where each lies in the exchanged blocks.
            for j, value in enumerate(self.body.outputs):
                if self._has_rows(value):
                    back = self._send(results[j], received, sent)[slots]
                    is_new = jnp.expand_dims(is_now, range(1, back.ndim))
                    results[j] = jnp.where(
                        is_new, back, totals[j] if totals else jnp.zeros_like(back)
                    )
                elif totals:
                    results[j] += totals[j]
            return results

        rounds = lax.pmax(-(-counts.max() // most), self.axes)
        return lax.fori_loop(jnp.int32(1), rounds, one_round, one_round(0, None))

    def _send(self, x: Any, sent: Any, received: Any) -> Any:
        """Exchanges equal blocks of rows, of which the first `sent` for each device are real."""

        def padded(x: Any) -> Any:
            return lax.all_to_all(x, self.axes, 0, 0, tiled=True)

        def ragged(x: Any) -> Any:
            offsets = jnp.arange(len(sent), dtype="int32") * (len(x) // len(sent))
            theirs = jnp.full_like(offsets, offsets[lax.axis_index(self.axes)])
            sizes = sent.astype("int32"), theirs, received.astype("int32")
            return lax.ragged_all_to_all(x, jnp.zeros_like(x), offsets, *sizes, axis_name=self.axes)

        if not self.is_ragged or is_portable():  # An export cannot hold `ragged_all_to_all`.
            return padded(x)
        return lax.platform_dependent(x, cpu=padded, default=ragged)

    def row_bytes(self, sizes: Mapping[str, int]) -> list[int]:
        """The bytes of one row of each operand and result that holds tokens."""
        ends = filter(self._has_rows, (*self.body.inputs, *self.body.outputs))
        return [math.prod(self._shape(v, sizes)[1:]) * v.dtype.itemsize for v in ends]

    def work(self, sizes: Mapping[str, int], whole: Mapping[str, int]) -> Work:
        """The work of one device if the routing is even."""
        devices, rows = whole[EXPERTS] // sizes[EXPERTS], sizes[ROWS]
        held = devices * capacity(rows, devices)
        flops, inner, ends = 0, 0, self.row_bytes(sizes)
        for op in (op for op in self.body.ops if op.name == RAGGED_DOT):
            (result,) = op.outputs
            weights = op.inputs[1] if self._has_rows(result) else result
            flops += 2 * rows * math.prod(self._shape(weights, sizes)) // sizes[EXPERTS]
            if self._has_rows(result):
                inner += math.prod(self._shape(result, sizes)[1:]) * result.dtype.itemsize
        each = rows // devices if self.is_ragged else capacity(rows, devices)
        # Besides the operands and results, each row's expert travels, as an int32 of 4 bytes.
        sends = tuple(("all_to_all", (devices - 1) * each * n) for n in (*ends, 4) if self.axes)
        copies = sum(ends) * (2 if devices > 1 else 1)
        return Work(1.0, 2 * held * (2 * inner + copies), held * (inner + copies), flops, sends)


def _zero_from(start: Any, x: Any, dim: int) -> Any:
    return jnp.where(lax.broadcasted_iota(start.dtype, x.shape, dim) < start, x, jnp.zeros_like(x))


def _inverse(order: Any) -> Any:
    return (
        jnp.zeros_like(order)
        .at[order]
        .set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
    )
