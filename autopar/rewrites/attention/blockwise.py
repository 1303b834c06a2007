"""Attention a block of scores at a time, with a running softmax, so that no matrix is whole.

All arrays have one rank, with size 1 where they are shared. After the batch dimensions come
`[t, d]` for the queries, `[s, d]` for the keys, `[s, e]` for the values, and `[t, s]` for the
masks and biases.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autopar.rewrites.attention.forms import AttentionForm
from autopar.rewrites.formula import Formula

PORTABLE = "portable"
# On a CPU, a block of a few heads stays in the cache.
_BLOCK = 256
# The exponential of a score this far below its row's largest is 0 in float32.
_NEGLIGIBLE = 110.0


class Kernel(NamedTuple):
    """What computes an attention, in blocks of how many positions, and why.

    A library's kernel masks by position, so it is right only for the `rows` that it was chosen for.
    """

    name: str = PORTABLE
    block: int | None = None
    why: str = ""
    rows: int | None = None


@dataclasses.dataclass(frozen=True)
class Attention:
    """`after(softmax(before(q @ k.T))) @ v`. Both formulas take the masks too."""

    is_plain_data = True

    before: Formula
    after: Formula
    precisions: tuple[Any, Any]
    form: AttentionForm = dataclasses.field(default_factory=AttentionForm)
    kernel: Kernel = dataclasses.field(default_factory=Kernel)

    @property
    def block(self) -> int:
        return self.kernel.block or _BLOCK


def _as_is(x: Any) -> Any:
    return x


class _Blocks:
    """The operands, padded to whole blocks.

    `at` is a block's index along the queries and along the keys. An array's `axes` say for each of
    its last two dimensions whether it runs along the queries (0), the keys (1) or neither (`None`).
    `real` is a function with which backward sets the padded rows to zero.
    """

    def __init__(self, attention: Attention, q: Any, k: Any, v: Any, *masks: Any) -> None:
        self.attention, self.rows, self.columns = attention, q.shape[-2], k.shape[-2]
        lengths, arrays = (self.rows, self.columns), (q, k, v, *masks)
        self.counts = [-(-n // attention.block) for n in lengths]
        self.sizes = [-(-n // count) for n, count in zip(lengths, self.counts, strict=True)]
        self.batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in arrays))
        self.axes: list[Any] = [(0, None), (1, None), (1, None)]
        for x in masks:
            self.axes.append((0 if x.shape[-2] > 1 else None, 1 if x.shape[-1] > 1 else None))
        self.arrays = [self.padded(x, a, "edge") for x, a in zip(arrays, self.axes, strict=True)]
        self._can_skip = any(axes[1] for axes in self.axes[3:]) and self.counts[1] > 1
        if self._can_skip:
            floats = (lax.stop_gradient(x).astype("float32") for x in (q, k))
            norms = [jnp.linalg.norm(x, axis=-1).max() for x in floats]
            self._bound = (1.01 * norms[0] * norms[1]).reshape([1] * q.ndim)

    def padded(self, x: Any, axes: Any, mode: str) -> Any:
        widths = [
            0 if a is None else self.counts[a] * self.sizes[a] - n
            for a, n in zip(axes, x.shape[-2:], strict=True)
        ]
        if not any(widths):
            return x
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, w) for w in widths], mode)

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

    def scores(self, q: Any, k: Any, masks: Sequence[Any], at: Any, real: Any = _as_is) -> Any:
        raw = real(_matmul("...td,...sd->...ts", q, k, self.attention.precisions[0]))
        (scores,) = self.attention.before(raw, *masks)
        if self.columns % self.sizes[1]:
            keys = at[1] * self.sizes[1] + lax.broadcasted_iota(int, scores.shape, scores.ndim - 1)
            scores = jnp.where(keys < self.columns, scores, -jnp.inf)
        return scores

    def mixed(self, weights: Any, v: Any, masks: Sequence[Any], real: Any = _as_is) -> Any:
        (weights,) = self.attention.after(weights, *masks)
        weights = real(weights).astype(v.dtype)
        return _matmul("...ts,...se->...te", weights, v, self.attention.precisions[1])

    def last_seen(self, i: Any) -> Any:
        """The last block of keys that the last of these queries weighs most.

        From there backwards, a row meets its largest scores before the blocks that they outweigh.
        """
        if not self._can_skip:
            return self.counts[1] - 1
        row = (i + 1) * self.sizes[0] - 1
        masks = [
            x if axes[0] is None else lax.dynamic_index_in_dim(x, row, x.ndim - 2)
            for x, axes in zip(self.arrays[3:], self.axes[3:], strict=True)
        ]
        (shift,) = self.attention.before(jnp.zeros_like(self._bound), *masks)
        blocks = jnp.arange(self.counts[1] * self.sizes[1]) // self.sizes[1]
        return jnp.where(shift == shift.max(-1, keepdims=True), blocks, 0).max()

    def unless_masked(self, at: Any, largest: Any, work: Callable[[], Any], otherwise: Any) -> Any:
        """Skips a block in which no score could count beside its row's `largest`.

        A row that is all masked has a small `largest`, and so keeps the even weights that it has
        without fusion.
        """
        if not self._can_skip:
            return work()
        masks = self.operands(at)[3:]
        ends = (self.attention.before(sign * self._bound, *masks)[0] for sign in (-1, 1))
        highest = jnp.maximum(*ends).max(-1, keepdims=True)
        is_masked = (highest < largest - _NEGLIGIBLE) | (highest == -jnp.inf)
        return lax.cond(is_masked.all(), lambda: otherwise, work)


def _matmul(rule: str, x: Any, y: Any, precision: Any) -> Any:
    return jnp.einsum(rule, x, y, precision=precision, preferred_element_type=jnp.float32)


def _finite(largest: Any) -> Any:
    return jnp.where(largest == -jnp.inf, 0, largest)


def forward(attention: Attention, arrays: Sequence[Any]) -> list[Any]:
    """Gives the result, and each row's largest score and sum of exponentials.

    The two are not joined into a logsumexp, in which a large mask would round the sum away.
    """
    blocks, width = _Blocks(attention, *arrays), arrays[2].shape[-1]

    def empty(rows: int, dtype: Any) -> list[Any]:
        out = blocks.full(rows, width, 0, dtype)
        return [out, blocks.full(rows, 1, -jnp.inf), blocks.full(rows, 1, 0)]

    def add_block(i: Any, j: Any, running: list[Any]) -> list[Any]:
        out, largest, total = running

        def work() -> list[Any]:
            q, k, v, *masks = blocks.operands((i, j))
            scores = blocks.scores(q, k, masks, (i, j))
            now = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - _finite(now)), jnp.exp(largest - _finite(now))
            mixed = decay * out + blocks.mixed(weights, v, masks)
            return [mixed, now, decay * total + weights.sum(-1, keepdims=True)]

        return blocks.unless_masked((i, j), largest, work, running)

    def add_rows(i: Any, results: list[Any]) -> list[Any]:
        start = empty(blocks.sizes[0], "float32")
        last, count = blocks.last_seen(i), blocks.counts[1]
        out, largest, total = lax.fori_loop(
            0, count, lambda j, running: add_block(i, (last - j) % count, running), start
        )
        if attention.after.results != (-1,):  # It may set the NaN of an empty row to 0.
            total = jnp.where(total == 0, 1, total)
        found = zip(results, (out / total, largest, total), strict=True)
        return [blocks.put(whole, block, (0, None), (i, 0)) for whole, block in found]

    start = empty(blocks.counts[0] * blocks.sizes[0], arrays[2].dtype)
    return [x[..., : blocks.rows, :] for x in lax.fori_loop(0, blocks.counts[0], add_rows, start)]


def backward(attention: Attention, wanted: Sequence[int], given: Sequence[Any]) -> list[Any]:
    """Gives the gradients of the `wanted` arrays, from each block's scores computed again.

    `given` has the arrays, the results of `forward`, and the cotangent.
    """
    *arrays, out, largest, total, cotangent = given
    # The rows that pad an uneven split have zeros for both statistics. No real row does.
    blocks, is_padding = _Blocks(attention, *arrays), (total == 0) & (largest == 0)
    # Dividing this by each row's sum spares dividing every weight.
    cotangent = jnp.where(is_padding, 0, cotangent.astype("float32") / total)
    # Each weight's gradient has this subtracted: their mean under the softmax.
    mean = jnp.where(is_padding, 0, (cotangent * out).sum(-1, keepdims=True))
    by_row = [blocks.padded(x, (0, None), "edge") for x in (largest, is_padding)]
    by_row += [blocks.padded(x, (0, None), "constant") for x in (mean, cotangent)]

    def add_block(index: Any, sums: list[Any]) -> list[Any]:
        at = divmod(index, blocks.counts[1])
        largest, is_padding, mean, cotangent = (blocks.cut(x, (0, None), at) for x in by_row)
        parts = [blocks.cut(x, blocks.axes[i], at) for x, i in zip(sums, wanted, strict=True)]

        def real(x: Any) -> Any:
            return jnp.where(is_padding, 0, x)

        def weighed(*varied: Any) -> Any:
            given = {i: x if i < 3 else real(x) for i, x in zip(wanted, varied, strict=True)}
            q, k, v, *masks = (dict(enumerate(blocks.operands(at))) | given).values()
            weights = jnp.exp(blocks.scores(q, k, masks, at, real) - _finite(largest))
            return blocks.mixed(weights, v, masks, real), weights.sum(-1, keepdims=True)

        def work() -> list[Any]:
            _, pull_back = jax.vjp(weighed, *(blocks.operands(at)[i] for i in wanted))
            return [x + term for x, term in zip(parts, pull_back((cotangent, -mean)), strict=True)]

        found = zip(sums, blocks.unless_masked(at, largest, work, parts), wanted, strict=True)
        return [blocks.put(whole, block, blocks.axes[i], at) for whole, block, i in found]

    start = [jnp.zeros_like(blocks.arrays[i], "float32") for i in wanted]
    sums = lax.fori_loop(0, blocks.counts[0] * blocks.counts[1], add_block, start)
    return [
        x[..., : arrays[i].shape[-2], : arrays[i].shape[-1]].astype(arrays[i].dtype)
        for x, i in zip(sums, wanted, strict=True)
    ]
