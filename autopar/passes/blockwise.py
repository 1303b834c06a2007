"""Attention a block of scores at a time, with a running softmax, so that no matrix is whole.

All arrays have one rank, with size 1 where they are shared. After the batch dimensions come
`[t, d]` for the queries, `[s, d]` for the keys, `[s, e]` for the values, and `[t, s]` for the
sides, which are the masks and biases.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from autopar.ir import black_box
from autopar.ir.black_box import BlackBox, Labels
from autopar.passes.formula import Formula

_BLOCK = 256
# The exponential of a score this far below its row's largest is 0 in float32.
_NEGLIGIBLE = 110.0


@dataclasses.dataclass(frozen=True)
class Attention:
    """`after(softmax(before(q @ k.T))) @ v`. Both formulas take the sides too."""

    is_plain_data = True

    before: Formula
    after: Formula
    precisions: tuple[Any, Any]


def labels_of(arrays: Sequence[Any]) -> tuple[Labels, tuple[str, ...]]:
    """The labels of the operands' dimensions, and of the batch dimensions."""
    batch = tuple(f"b{d}" for d in range(arrays[0].ndim - 2))
    ends = itertools.chain(["td", "sd", "se"], itertools.repeat("ts"))
    return tuple(
        tuple("one" if size == 1 else k for k, size in zip((*batch, *end), x.shape, strict=True))
        for x, end in zip(arrays, ends, strict=False)
    ), batch


def boxed(
    fn: Any,
    operands: Labels,
    results: Labels,
    matmuls: str,
    arrays: Sequence[Any],
    pads: str = "bt",
) -> list[Any]:
    """Calls `fn` as one op that `parallelize` may split by batch, head and query.

    Labels that start with one of `pads` may be split unevenly.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # These are one device's pieces already.
        return fn(*arrays)
    splits = frozenset(k for labels in operands for k in labels if k[0] in "bt")
    uneven = frozenset(k for k in splits if k[0] in pads)
    return black_box.call(BlackBox(fn, operands, results, splits, tuple(matmuls), uneven), *arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def blockwise(attention: Attention, *arrays: Any) -> jax.Array:
    return forward(attention, arrays)[0]


def _result_labels(batch: Sequence[str]) -> Labels:
    return (*batch, "t", "e"), (*batch, "t", "one"), (*batch, "t", "one")


def forward(attention: Attention, arrays: Sequence[Any]) -> list[Any]:
    """One op that gives the result, and then the rows' statistics."""
    labels, batch = labels_of(arrays)
    return boxed(_Forward(attention), labels, _result_labels(batch), "de", arrays)


def backward(
    attention: Attention,
    wanted: tuple[int, ...],
    arrays: Sequence[Any],
    results: Sequence[Any],
    cotangent: Any,
) -> list[Any]:
    """One op that gives the gradients of the `wanted` arrays, from the `results` of `forward`."""
    labels, batch = labels_of(arrays)
    operands = (*labels, *_result_labels(batch), _result_labels(batch)[0])
    given, gradients = [*arrays, *results, cotangent], tuple(labels[i] for i in wanted)
    return boxed(_Backward(attention, wanted), operands, gradients, "ddeee", given)


def _forward_rule(attention: Attention, *primals: Any) -> Any:
    arrays = [primal.value for primal in primals]
    results = forward(attention, arrays)
    # Only the tree's structure is static in the backward rule.
    return results[0], (arrays, results, {i: None for i, p in enumerate(primals) if p.perturbed})


def _backward_rule(attention: Attention, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    arrays, results, perturbed = residuals
    wanted = tuple(i for i in sorted(perturbed) if jnp.issubdtype(arrays[i].dtype, jnp.floating))
    if isinstance(cotangent, SymbolicZero):
        return (None,) * len(arrays)
    found = backward(attention, wanted, arrays, results, cotangent)
    return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(arrays))))


blockwise.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


class _Blocks:
    """The operands, padded to whole blocks."""

    def __init__(self, attention: Attention, q: Any, k: Any, v: Any, *sides: Any) -> None:
        self.attention, self.rows, self.columns = attention, q.shape[-2], k.shape[-2]
        self.counts = [-(-length // _BLOCK) for length in (self.rows, self.columns)]
        self.sizes = [
            -(-n // count) for n, count in zip((self.rows, self.columns), self.counts, strict=True)
        ]
        self.batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, *sides)))
        self.axes: list[Any] = [(0, None), (1, None), (1, None)]
        self.axes += [
            (0 if x.shape[-2] > 1 else None, 1 if x.shape[-1] > 1 else None) for x in sides
        ]
        self.arrays = [
            self.padded(x, a, "edge") for x, a in zip((q, k, v, *sides), self.axes, strict=True)
        ]
        self._can_skip = any(axes[1] for axes in self.axes[3:]) and self.counts[1] > 1
        if self._can_skip:
            norms = [
                jnp.linalg.norm(lax.stop_gradient(x).astype("float32"), axis=-1).max()
                for x in (q, k)
            ]
            self._bound = (1.01 * norms[0] * norms[1]).reshape([1] * q.ndim)

    def padded(self, x: Any, axes: Any, mode: str) -> Any:
        widths = [
            0 if a is None else self.counts[a] * self.sizes[a] - n
            for a, n in zip(axes, x.shape[-2:], strict=True)
        ]
        return (
            jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, w) for w in widths], mode)
            if any(widths)
            else x
        )

    def _starts(self, x: Any, axes: Any, at: Any) -> list[Any]:
        return [0] * (x.ndim - 2) + [0 if a is None else at[a] * self.sizes[a] for a in axes]

    def cut(self, x: Any, axes: Any, at: Any) -> Any:
        sizes = [n if a is None else self.sizes[a] for a, n in zip(axes, x.shape[-2:], strict=True)]
        return lax.dynamic_slice(x, self._starts(x, axes, at), (*x.shape[:-2], *sizes))

    def put(self, x: Any, block: Any, axes: Any, at: Any) -> Any:
        return lax.dynamic_update_slice(x, block.astype(x.dtype), self._starts(x, axes, at))

    def operands(self, at: Any) -> list[Any]:
        return [self.cut(x, axes, at) for x, axes in zip(self.arrays, self.axes, strict=True)]

    def full(self, rows: int, width: int, value: float, dtype: Any = "float32") -> Any:
        return jnp.full_like(self.arrays[0], value, dtype, (*self.batch, rows, width))

    def scores(
        self,
        q: Any,
        k: Any,
        sides: Sequence[Any],
        at: Any,
        real: Callable[[Any], Any] = lambda x: x,
    ) -> Any:
        raw = real(_matmul("...td,...sd->...ts", q, k, self.attention.precisions[0]))
        (scores,) = self.attention.before(raw, *sides)
        if self.columns % self.sizes[1]:
            is_real = (
                at[1] * self.sizes[1] + lax.broadcasted_iota(int, scores.shape, scores.ndim - 1)
                < self.columns
            )
            scores = jnp.where(is_real, scores, -jnp.inf)
        return scores

    def mixed(
        self, weights: Any, v: Any, sides: Sequence[Any], real: Callable[[Any], Any] = lambda x: x
    ) -> Any:
        (weights,) = self.attention.after(weights, *sides)
        return _matmul(
            "...ts,...se->...te", real(weights).astype(v.dtype), v, self.attention.precisions[1]
        )

    def unless_masked(self, at: Any, largest: Any, work: Callable[[], Any], otherwise: Any) -> Any:
        """Skips a block in which no score could count beside its row's `largest`.

        A row that is all masked has a small `largest`, and so keeps the even weights that it has
        without fusion.
        """
        if not self._can_skip:
            return work()
        sides = self.operands(at)[3:]
        ends = (self.attention.before(sign * self._bound, *sides)[0] for sign in (-1, 1))
        highest = jnp.maximum(*ends).max(-1, keepdims=True)
        is_masked = (highest < largest - _NEGLIGIBLE) | (highest == -jnp.inf)
        return lax.cond(is_masked.all(), lambda: otherwise, work)


def _matmul(rule: str, x: Any, y: Any, precision: Any) -> Any:
    return jnp.einsum(rule, x, y, precision=precision, preferred_element_type=jnp.float32)


def _finite(largest: Any) -> Any:
    return jnp.where(largest == -jnp.inf, 0, largest)


@dataclasses.dataclass(frozen=True)
class _Forward:
    """Gives the result, and each row's largest score and sum, which are apart for masks' sake."""

    is_plain_data = True
    attention: Attention

    def __call__(self, *arrays: Any) -> list[Any]:
        blocks, width = _Blocks(self.attention, *arrays), arrays[2].shape[-1]

        def empty(rows: int, dtype: Any) -> list[Any]:
            return [
                blocks.full(rows, width, 0, dtype),
                blocks.full(rows, 1, -jnp.inf),
                blocks.full(rows, 1, 0),
            ]

        def add_block(i: Any, j: Any, running: list[Any]) -> list[Any]:
            out, largest, total = running

            def work() -> list[Any]:
                q, k, v, *sides = blocks.operands((i, j))
                scores = blocks.scores(q, k, sides, (i, j))
                now = jnp.maximum(largest, scores.max(-1, keepdims=True))
                weights, decay = jnp.exp(scores - _finite(now)), jnp.exp(largest - _finite(now))
                return [
                    decay * out + blocks.mixed(weights, v, sides),
                    now,
                    decay * total + weights.sum(-1, keepdims=True),
                ]

            return blocks.unless_masked((i, j), largest, work, running)

        def add_rows(i: Any, results: list[Any]) -> list[Any]:
            start = empty(blocks.sizes[0], "float32")
            out, largest, total = lax.fori_loop(
                0, blocks.counts[1], functools.partial(add_block, i), start
            )
            if self.attention.after.results != (-1,):  # It may set the NaN of an empty row to 0.
                total = jnp.where(total == 0, 1, total)
            found = zip(results, (out / total, largest, total), strict=True)
            return [blocks.put(whole, block, (0, None), (i, 0)) for whole, block in found]

        start = empty(blocks.counts[0] * blocks.sizes[0], arrays[2].dtype)
        return [
            x[..., : blocks.rows, :] for x in lax.fori_loop(0, blocks.counts[0], add_rows, start)
        ]


@dataclasses.dataclass(frozen=True)
class _Backward:
    """Gives the gradients of the `wanted` operands, from each block's scores computed again."""

    is_plain_data = True
    attention: Attention
    wanted: tuple[int, ...]

    def __call__(self, *given: Any) -> list[Any]:
        *arrays, out, largest, total, cotangent = given
        blocks, cotangent = _Blocks(self.attention, *arrays), cotangent.astype("float32")
        # Each weight's gradient has this subtracted: their mean under the softmax.
        mean = (cotangent * out).sum(-1, keepdims=True)
        by_row = [blocks.padded(x, (0, None), "edge") for x in (largest, total)]
        by_row += [blocks.padded(x, (0, None), "constant") for x in (mean, cotangent)]

        def add_block(index: Any, sums: list[Any]) -> list[Any]:
            at = divmod(index, blocks.counts[1])
            largest, total, mean, cotangent = (blocks.cut(x, (0, None), at) for x in by_row)
            parts = [
                blocks.cut(x, blocks.axes[i], at) for x, i in zip(sums, self.wanted, strict=True)
            ]

            def real(x: Any) -> Any:
                """Drops an uneven split's padding: it comes as zeros, as no real row does."""
                return jnp.where((total == 0) & (largest == 0), 0, x)

            def weighed(*wanted: Any) -> Any:
                given = {
                    i: x if i < 3 else real(x) for i, x in zip(self.wanted, wanted, strict=True)
                }
                q, k, v, *sides = (dict(enumerate(blocks.operands(at))) | given).values()
                weights = jnp.exp(blocks.scores(q, k, sides, at, real) - _finite(largest)) / total
                return blocks.mixed(weights, v, sides, real), weights.sum(-1, keepdims=True)

            def work() -> list[Any]:
                _, pull_back = jax.vjp(weighed, *(blocks.operands(at)[i] for i in self.wanted))
                return [
                    x + term for x, term in zip(parts, pull_back((cotangent, -mean)), strict=True)
                ]

            found = zip(
                sums, blocks.unless_masked(at, largest, work, parts), self.wanted, strict=True
            )
            return [blocks.put(whole, block, blocks.axes[i], at) for whole, block, i in found]

        start = [jnp.zeros_like(blocks.arrays[i], "float32") for i in self.wanted]
        sums = lax.fori_loop(0, blocks.counts[0] * blocks.counts[1], add_block, start)
        return [
            x[..., : arrays[i].shape[-2], : arrays[i].shape[-1]].astype(arrays[i].dtype)
            for x, i in zip(sums, self.wanted, strict=True)
        ]
