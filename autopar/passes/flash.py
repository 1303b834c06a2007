"""Chooses cuDNN's flash attention where it computes just what the model does."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.ir import compat
from autopar.ir.edit import prune
from autopar.ir.program import Constant, Program, Value
from autopar.passes import functions
from autopar.passes.blockwise import Attention, blockwise, boxed, labels_of
from autopar.passes.formula import Formula
from autopar.passes.graph import Graph

# A mask at least this far down counts as minus infinity, where each row has an open position.
_MASKED, _ROWS_AT_ONCE = -1e4, 256


_is_portable = contextvars.ContextVar("is_portable", default=False)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """What is traced and lowered within this runs on any platform, whatever this machine has."""
    token = _is_portable.set(True)
    try:
        yield
    finally:
        _is_portable.reset(token)


def implementation(dtype: Any) -> Any:
    """What `jax.nn.dot_product_attention` should use on this machine, if anything."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    is_ampere = str(capability).split(".")[0].isdigit() and float(capability) >= 8
    return "cudnn" if is_ampere and dtype.itemsize == 2 and not _is_portable.get() else None


@dataclasses.dataclass(frozen=True)
class Plain:
    """Attention with a scale, and with a causal mask or none."""

    is_plain_data = True

    attention: Attention
    scale: float
    is_causal: bool

    def __call__(self, q: Any, k: Any, v: Any, *sides: Any) -> list[Any]:
        if self.is_causal and q.shape[-2] != k.shape[-2]:  # This device has some of the queries.
            return [blockwise(self.attention, q, k, v, *sides)]
        # Where queries share their keys they count as heads, and elsewhere as examples.
        order = sorted(range(q.ndim - 2), key=lambda d: k.shape[d] == 1)
        examples = math.prod(k.shape[:-2])

        def by_head(x: Any) -> Any:
            return x.transpose(*order, -2, -1).reshape(examples, -1, *x.shape[-2:]).swapaxes(1, 2)

        options = {
            "scale": self.scale,
            "is_causal": self.is_causal,
            "implementation": implementation(q.dtype),
        }
        out = jax.nn.dot_product_attention(*map(by_head, (q, k, v)), **options).swapaxes(1, 2)
        out = out.reshape(*(q.shape[d] for d in order), *q.shape[-2:])
        return [out.transpose(*np.argsort(order).tolist(), -2, -1)]


def attend(attention: Attention, plain: Plain | None, arrays: Sequence[Any]) -> jax.Array:
    axes = frozenset().union(*map(compat.varying_axes, arrays))
    q, k, v, *sides = arrays = [compat.varying(x, axes) for x in arrays]
    fits = q.dtype == k.dtype == v.dtype and k.shape == v.shape and not axes
    fits &= q.shape[-1] in range(8, 129, 8) and all(
        a == b or b == 1 for a, b in zip(q.shape[:-2], k.shape, strict=False)
    )
    if (
        plain
        and fits
        and implementation(q.dtype)
        and (not plain.is_causal or q.shape[-2] == k.shape[-2])
    ):
        labels, batch = labels_of(arrays)
        # A padded query would be all masked, and put NaN into the keys' gradients.
        return boxed(plain, labels, ((*batch, "t", "e"),), "de", arrays, pads="b")[0]
    return blockwise(attention, q, k, v, *sides)


def plain_form(
    graph: Graph,
    attention: Attention,
    sides: Sequence[Any],
    counting: Collection[Value],
    t: str,
    s: str,
) -> Plain | None:
    """Works out the masks, where they are known now, to see whether they are causal."""
    steps = [step for step in attention.before.steps if step.dtype]
    is_simple = attention.after.results == (-1,) and {x.primitive.name for x in steps} <= {
        "add",
        "div",
        "mul",
        "select_n",
    }
    if (
        not is_simple
        or not implementation(jnp.dtype("bfloat16"))
        or any({*labels} - {None, t, s} for _, labels in sides)
    ):
        return None
    with jax.ensure_compile_time_eval():
        known = [
            np.arange(v.shape[0], dtype=v.dtype) if v in counting else _known(graph, v)
            for v, _ in sides
        ]
        if any(x is None for x in known):
            return None
        grids = [_as_grid(x, labels, t, s) for x, (_, labels) in zip(known, sides, strict=True)]
        found = _scale_and_causality(attention.before, grids)
    return found and Plain(attention, *found)


def _known(graph: Graph, value: Value) -> Any:
    program = prune(Program((), graph.ops, (value,)))
    sources = {value, *(v for op in program.ops for v in op.inputs)} - {*program.producers}
    if all(isinstance(v, Constant) and not isinstance(v.data, jax.core.Tracer) for v in sources):
        found = functions.run(program, [])[0]
        return None if isinstance(found, jax.core.Tracer) else np.asarray(found)
    return None


def _as_grid(x: Any, labels: Sequence[Any], t: str, s: str) -> np.ndarray:
    sizes = dict(zip(labels, x.shape, strict=True))
    x = x.squeeze()
    return (x.T if [k for k in labels if k] == [s, t] else x).reshape(
        sizes.get(t, 1), sizes.get(s, 1)
    )


def _scale_and_causality(before: Formula, grids: Sequence[np.ndarray]) -> tuple[float, bool] | None:
    """Each score's change is affine, so its values at 0 and 1 say all."""
    rows, kinds = max((grid.shape[0] for grid in grids), default=1), {False, True}
    scale = None
    for start in range(0, rows, _ROWS_AT_ONCE):
        part = [x[start : start + _ROWS_AT_ONCE] if len(x) > 1 else x for x in grids]
        shift, one = (np.asarray(before(np.full((1, 1), n, np.float32), *part)[0]) for n in (0, 1))
        scale = float(one[0, 0]) if scale is None else scale
        is_open, is_shut = (shift == 0) & (one == scale), (shift <= _MASKED) & (one <= _MASKED)
        causal = np.tri(len(is_open), is_open.shape[1], start, dtype=bool)
        kinds -= set() if is_open.all() else {False}
        is_square = is_open.shape[1] == rows > 1
        kinds -= set() if is_square and np.where(causal, is_open, is_shut).all() else {True}
    return (scale, min(kinds)) if kinds and scale and scale > 0 else None
