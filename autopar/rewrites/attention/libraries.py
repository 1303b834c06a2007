"""Hands attention to cuDNN or to the TPU's splash kernel, through JAX's public wrappers.

Each takes a few kinds of mask. One that depends on the batch is checked at each call, and the
portable kernel runs if it is of no such kind.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.ir import compat, cudnn
from autopar.ir.edit import prune
from autopar.ir.program import Program, Value
from autopar.rewrites import read, replay
from autopar.rewrites.attention.blockwise import Attention
from autopar.rewrites.attention.forms import Band, Rows, rows_of, shift_and_slope

CUDNN, SPLASH = "cudnn", "splash"
# Pallas can interpret a TPU's kernel on a CPU, slowly. The tests do that.
_IS_INTERPRETED = False
_KEPT = "attention_results"
# cuDNN errs in the difference of two numbers that are much larger than this.
_LOWEST_BIAS = -(2.0**41)


class _Case(NamedTuple):
    """A call that is right if `holds`. It takes and gives `[examples, heads, positions, width]`.

    `unseen` marks the keys that it leaves out.
    """

    holds: Any
    call: Callable[[Any, Any, Any], Any]
    unseen: Any = False


class _Heads:
    """Folds the batch dimensions into examples, along which masks may differ, and heads."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        _, k, v, *masks = arrays
        self.batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in arrays))
        dims = range(len(self.batch))
        own = [d for d in dims if max(k.shape[d], v.shape[d]) > 1]
        self._examples = [d for d in dims if any(x.shape[d] > 1 for x in masks)] or own[:-1]
        self._own = [*self._examples, *(d for d in own if d not in self._examples)]
        self._order = [*self._own, *(d for d in dims if d not in self._own)]

    def _folded(self, x: Any, dims: Sequence[int]) -> Any:
        batch = [size if d in dims else 1 for d, size in enumerate(self.batch)]
        x = jnp.broadcast_to(x, (*batch, *x.shape[-2:])).transpose(*self._order, -2, -1)
        return x.reshape(math.prod(batch[d] for d in self._examples), -1, *x.shape[-2:])

    def by_query(self, x: Any) -> Any:
        return self._folded(x, self._order)

    def by_key(self, x: Any) -> Any:
        return self._folded(x, self._own)

    def by_example(self, x: Any) -> Any:
        return self._folded(x, self._examples)

    def unfolded(self, x: Any) -> Any:
        x = x.reshape(*(self.batch[d] for d in self._order), *x.shape[-2:])
        return x.transpose(*np.argsort(self._order).tolist(), -2, -1)


class Library:
    """One attention's two halves, with the arrays and results of the portable kernel."""

    def __init__(self, attention: Attention, arrays: Sequence[Any]) -> None:
        self._attention, self._form, self._heads = attention, attention.form, _Heads(arrays)
        self._arrays, self._masks = arrays[:3], [*map(self._heads.by_example, arrays[3:])]
        self._lengths = arrays[0].shape[-2], arrays[1].shape[-2]
        self._rows: Rows | None = None
        if not self._form.is_certain:
            rows = rows_of(attention.before, self._form, self._masks, self._lengths[1])
            shape = (len(rows.first), 1, self._lengths[0], 1)
            self._rows = Rows(*(jnp.broadcast_to(x, shape) for x in rows))

    def forward(self, portable: Callable[[], list[Any]]) -> list[Any]:
        def run(case: _Case) -> list[Any]:
            program, kept = self._traced(case)
            wanted = prune(Program(program.inputs[1:], program.ops, (program.outputs[0], kept[1])))
            out, log_total = replay.run(wanted, self._arrays)
            largest = log_total[..., : self._lengths[0], None]
            total = jnp.ones_like(largest)
            if rows := self._rows:
                largest = jnp.where(rows.is_dead, rows.level, largest)
                total = jnp.where(rows.is_dead, self._lengths[1], total)
            return [out, self._heads.unfolded(largest), self._heads.unfolded(total)]

        return self._first_that_holds(run, portable)

    def backward(
        self, wanted: Sequence[int], given: Sequence[Any], portable: Callable[[], list[Any]]
    ) -> list[Any]:
        """`given` has the results of `forward`, and then the cotangent."""
        out, largest, total = map(self._heads.by_query, given[:3])
        log_total = largest + jnp.log(total)
        log_total = jnp.where(self._rows.is_dead, 0, log_total) if self._rows else log_total
        if self._attention.kernel.name == CUDNN:
            out, log_total = _to_even(out).swapaxes(1, 2), _to_even(log_total)

        def run(case: _Case) -> list[Any]:
            program, kept = self._traced(case)
            ops = tuple(op for op in program.ops if {*kept}.isdisjoint(op.outputs))
            gradients = tuple(program.outputs[1 + i] for i in wanted)
            rest = prune(Program((*program.inputs, *kept), ops, gradients))
            cotangent = given[3].astype(out.dtype)
            return replay.run(rest, [cotangent, *self._arrays, out, log_total[..., 0]])

        return self._first_that_holds(run, portable)

    def _first_that_holds(
        self, run: Callable[[_Case], list[Any]], portable: Callable[[], list[Any]]
    ) -> list[Any]:
        cases = [*(self._cudnn() if self._attention.kernel.name == CUDNN else self._splash())]
        if self._form.is_certain:
            return run(cases[0])
        branches: list[Any] = [*(functools.partial(run, case) for case in cases), portable]
        return lax.switch(jnp.array([*(case.holds for case in cases), True]).argmax(), branches)

    def _traced(self, case: _Case) -> tuple[Program, Sequence[Value]]:
        """The result and the gradients, from the cotangent and the arrays; and what is kept.

        The wrappers offer no backward half of its own, so it is cut out of their gradient.
        """

        def attend(q: Any, k: Any, v: Any) -> Any:
            q, k, v = self._heads.by_query(q), self._heads.by_key(k), self._heads.by_key(v)
            if not self._rows:
                return self._heads.unfolded(case.call(q, k, v))
            # Nothing is assumed of what a kernel writes in the places that it leaves out.
            is_dead, mean = self._rows.is_dead, v.mean(2, keepdims=True)
            q = jnp.where(is_dead, 0, q)
            out = case.call(q, *(jnp.where(case.unseen, 0, x) for x in (k, v)))
            mean = mean.repeat(q.shape[1] // v.shape[1], 1)
            return self._heads.unfolded(jnp.where(is_dead, mean, out))

        def both(cotangent: Any, *arrays: Any) -> list[Any]:
            out, pull_back = jax.vjp(attend, *arrays)
            return [out, *pull_back(cotangent)]

        q, _, v = self._arrays
        like = jax.ShapeDtypeStruct((*self._heads.batch, q.shape[-2], v.shape[-1]), v.dtype)
        program = read.read(jax.make_jaxpr(both)(like, *self._arrays))
        marked = (
            op
            for op in program.ops
            if op.name == cudnn.FORWARD or compat.checkpoint_name(op.params) == _KEPT
        )
        out, log_total = (value for op in marked for value in op.outputs)
        return program, (out, log_total)

    def _cudnn(self) -> Iterator[_Case]:
        (count, columns), band, rows = self._lengths, self._form.band, self._rows

        def call(q: Any, k: Any, v: Any, **options: Any) -> Any:
            if columns % 2 and not options.get("is_causal"):
                options.setdefault("key_value_seq_lengths", jnp.full(len(q), columns, "int32"))
            q, k, v = (_to_even(x).swapaxes(1, 2) for x in (q, k, v))
            out = jax.nn.dot_product_attention(
                q, k, v, scale=self._form.scale, implementation="cudnn", **options
            )
            return out.swapaxes(1, 2)[:, :, :count]

        if band and band_fits_cudnn(band, *self._lengths):
            window = None if band.left is None else band
            banded = functools.partial(call, is_causal=band.right == 0, local_window_size=window)
            if not rows:
                yield _Case(True, banded)
                return
            queries = (~rows.is_dead).sum(2, keepdims=True)
            keys = rows.last.max(2, keepdims=True) + 1
            first, last = band.span(at := jnp.arange(count)[:, None], columns)
            fits = rows.is_span & (rows.first == first) & (rows.last == jnp.minimum(last, keys - 1))
            lengths = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
            lengths = {name: n.reshape(-1).clip(1).astype("int32") for name, n in lengths.items()}
            holds = jnp.where(at < queries, fits, rows.is_dead).all()
            unseen = jnp.arange(columns)[:, None] >= keys
            yield _Case(holds, functools.partial(banded, **lengths), unseen)
        if rows and self._form.has_matrix:

            def biased(q: Any, k: Any, v: Any) -> Any:
                shift = shift_and_slope(self._attention.before, self._masks)[0]
                lowest = max(float(jnp.finfo(q.dtype).min) / 2, _LOWEST_BIAS)
                bias = jnp.where(rows.is_dead, 0, shift.clip(lowest))
                bias = jnp.broadcast_to(bias, (len(q), 1, count, columns))
                return call(q, k, v, bias=_to_even(_to_even(bias), 3).astype(q.dtype))

            yield _Case((rows.is_biased | rows.is_dead).all(), biased)

    def _splash(self) -> Iterator[_Case]:
        # Importing Pallas takes a second, which only those who use it should wait.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        form, block, rows = self._form, self._attention.kernel.block, self._rows
        assert form.band is not None
        shape, band = self._lengths, form.band
        mask = splash.FullMask(shape) if band == Band() else splash.LocalMask(shape, band, 0)
        names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
        holds, ids = _documents(rows, band, shape[1]) if rows else (True, None)

        def call(q: Any, k: Any, v: Any) -> Any:
            kernel = splash.make_splash_mha_single_device(
                splash.MultiHeadMask([mask] * q.shape[1]),
                block_sizes=splash.BlockSizes(**dict.fromkeys(names, block)),
                attn_logits_soft_cap=form.cap,
                residual_checkpoint_name=_KEPT,
                interpret=_IS_INTERPRETED,
            )
            scaled = (q.astype("float32") * form.scale).astype(q.dtype)
            return jax.vmap(kernel)(scaled, k, v, ids and splash.SegmentIds(*ids))

        yield _Case(holds, call)


def band_fits_cudnn(band: Band, rows: int, columns: int) -> bool:
    return band == Band() or (band.right == 0 and rows == columns)


def _to_even(x: Any, dim: int = 2) -> Any:
    """Pads the positions, since JAX's wrapper refuses to differentiate cuDNN at an odd length."""
    return jnp.pad(x, [(0, size % 2 * (d == dim)) for d, size in enumerate(x.shape)])


def _documents(rows: Rows, band: Band, columns: int) -> tuple[Any, tuple[Any, Any]]:
    """Whether each query sees the band within its document, and the ids of queries and keys.

    A document starts at a query that sees nothing before itself, and that position is its id.
    """
    per_query = rows.first, rows.last, rows.is_span, rows.is_dead
    first, last, is_span, is_dead = (x[:, 0, :, 0] for x in per_query)
    at, keys = jnp.arange(first.shape[1]), jnp.arange(columns)
    starts = lax.cummax(jnp.where(first == at, at, 0), 1)
    latest = jax.vmap(lambda start, last: jnp.full_like(last, -1).at[start].max(last)[start])
    ends = latest(starts, last)
    nearest = keys.clip(None, len(at) - 1)
    key_ids = jnp.where(keys <= ends[:, nearest], starts[:, nearest], -1)
    low, high = band.span(at, columns)
    fits = is_span & (first == jnp.maximum(low, starts)) & (last == jnp.minimum(high, ends))
    fits &= jnp.take_along_axis(key_ids, ends.clip(0), 1) == starts
    return (fits | is_dead).all(), (starts.astype("int32"), key_ids.astype("int32"))
