"""Describes attention's masks and scale in the terms that library kernels take.

A position is open if its score is just scaled, and perhaps capped. It is shut if its score is
replaced by, or lost in, a large negative number. The formula is run to see which is which, so it
does not matter how a mask is written.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.ir import compat
from autopar.rewrites.formula import Formula

# -1e4 is a common mask, and bfloat16 rounds it up a little.
_SHUT = -9e3
_SAMPLED_ROWS, _ROWS_AT_ONCE, _MOST_GUESSES = 32, 512, 64
_AFFINE = frozenset({"add", "div", "mul", "neg", "select_n", "sub"})


class Band(NamedTuple):
    """How many keys before and after its own position a query sees. `None` is all of them."""

    left: int | None = None
    right: int | None = None

    def span(self, rows: Any, columns: int) -> tuple[Any, Any]:
        """The first and the last key of each of these rows."""
        first = rows * 0 if self.left is None else (rows - self.left).clip(0)
        last = rows * 0 + columns if self.right is None else rows + self.right
        return first, last.clip(None, columns - 1)

    def __str__(self) -> str:
        if self.left is None and not self.right:
            return "no mask" if self.right is None else "a causal mask"
        return "a window"


@dataclasses.dataclass(frozen=True)
class AttentionForm:
    """What is known of one attention before it runs.

    Attributes:
        shares: From the first query to the last, the share of the keys that are not shut.
        unfit: Why no library kernel can compute it, if that is so.
        band: What the mask is, or is expected to be apart from padding and documents.
        is_certain: Whether the mask was seen to be just `band`. If not, each call checks it.
        has_matrix: Whether a mask is a whole matrix, so that a bias would cost no more.
    """

    is_plain_data = True

    shares: tuple[float, ...] = (1.0,)
    unfit: str | None = None
    scale: float = 1.0
    cap: float | None = None
    band: Band | None = None
    is_certain: bool = False
    has_matrix: bool = False


class Rows(NamedTuple):
    """What each query sees. Each array is `[..., t, 1]`.

    Attributes:
        is_span: Whether the keys from `first` to `last` are open, and all others shut.
        is_biased: Whether some key is not shut, and each such score is just scaled and shifted.
        is_dead: Whether all its scores are replaced by one `level`, so that it takes the mean.
        seen: How many keys are not shut.
    """

    first: Any
    last: Any
    is_span: Any
    is_biased: Any
    is_dead: Any
    level: Any
    seen: Any


def rows_of(before: Formula, form: AttentionForm, masks: Sequence[Any], columns: int) -> Rows:
    """What each query sees."""
    found = _map_rows(lambda _, cut: _summary(before, form.scale, form.cap, cut, columns), masks)

    def joined(x: Any) -> Any:
        return jnp.moveaxis(x, 0, -3).reshape(*x.shape[1:-2], -1, 1)[..., : _row_count(masks), :]

    return Rows(*map(joined, found))


def _row_count(masks: Sequence[Any]) -> int:
    return max([1, *(x.shape[-2] for x in masks)])


def _map_rows(fn: Callable[[Any, list[Any]], Any], masks: Sequence[Any]) -> Any:
    """Calls `fn(row_indices, mask_rows)` on each block of rows, so that no mask is built whole."""
    rows = _row_count(masks)
    size = min(rows, _ROWS_AT_ONCE)

    def block(start: Any) -> Any:
        at = (start + jnp.arange(size)).clip(None, rows - 1)
        return fn(at, [jnp.take(x, at, -2) if x.shape[-2] > 1 else x for x in masks])

    return lax.map(block, jnp.arange(0, rows, size))


def shift_and_slope(before: Formula, masks: Sequence[Any]) -> tuple[Any, Any]:
    """What a score of 0 becomes, and how fast that grows with the score."""
    zero, exact = jnp.zeros([1] * max([2, *(x.ndim for x in masks)])), before.unrounded()
    score, tangent = zero.astype("float32"), jnp.ones_like(zero, "float32")
    return jax.jvp(lambda x: exact(x, *masks)[0], [score], [tangent])


class _Positions(NamedTuple):
    """What the formula does to the score at each position."""

    is_open: Any
    is_shut: Any
    is_scaled: Any
    shift: Any
    slope: Any


def _classify(
    before: Formula, scale: Any, cap: Any, masks: Sequence[Any], columns: int
) -> _Positions:
    shape = (*jnp.broadcast_shapes((1, 1), *(x.shape for x in masks))[:-1], columns)
    shift, slope = (jnp.broadcast_to(x, shape) for x in shift_and_slope(before, masks))
    is_shut, is_scaled = shift <= _SHUT, abs(slope - scale) <= 1e-5 * scale
    is_open = is_scaled & (shift == 0)
    if cap is not None:
        for point in (0.5, -2.0):
            score = jnp.full([1] * len(shape), point * cap / scale, "float32")
            is_open &= abs(before.unrounded()(score, *masks)[0] / cap - np.tanh(point)) < 1e-5
    return _Positions(is_open, is_shut, is_scaled, shift, slope)


def _summary(before: Formula, scale: Any, cap: Any, masks: Sequence[Any], columns: int) -> Rows:
    is_open, is_shut, is_scaled, shift, slope = _classify(before, scale, cap, masks, columns)
    keys, along = jnp.arange(columns), dict[str, Any](axis=-1, keepdims=True)
    first = jnp.where(is_open, keys, columns).min(**along)
    last = jnp.where(is_open, keys, -1).max(**along)
    seen, level = (~is_shut).sum(**along), shift.max(**along)
    is_span = (seen == last - first + 1) & (is_open | is_shut).all(**along)
    is_biased = (seen > 0) & (is_scaled | is_shut).all(**along)
    is_level = (slope == 0).all(**along) & (shift.min(**along) == level) & jnp.isfinite(level)
    return Rows(first, last, is_span, is_biased, is_level & (seen == 0), level, seen)


class Mask(NamedTuple):
    """A mask's shape in the kernel's layout, and its entries if they are known now."""

    shape: tuple[Any, ...]
    dtype: Any
    data: np.ndarray | None


def form_of(
    formulas: tuple[Formula, Formula],
    masks: Sequence[Mask],
    lengths: tuple[int, int],
    unfit: str | None,
) -> AttentionForm:
    """Describes the attention. Unknown masks are tried with the contents that hide the least."""
    keys = tuple(
        (x.shape[-2:], np.dtype(x.dtype), None if x.data is None else x.data.tobytes())
        for x in masks
    )
    with compat.right_now():
        return _form_of(formulas[0], keys, lengths, unfit or _unfit(*formulas, masks))


def _unfit(before: Formula, after: Formula, masks: Sequence[Mask]) -> str | None:
    links = [step for step in map(before.steps.__getitem__, before.needed()) if step.dtype]
    others = [step.primitive.name for step in links if step.primitive.name not in _AFFINE]
    if after.results != (-1,):
        return "the weights are changed after the softmax, as by dropout"
    if others not in ([], ["tanh"]):
        return "the scores are clipped"
    scalings = (step for step in links if step.primitive.name in ("div", "mul"))
    factors = [masks[-2 - i] for step in scalings for i in step.operands if i < -1]
    is_learned = any(x.data is None and x.shape[-1] == 1 for x in factors)
    return "the scale is not one constant" if is_learned else None


@functools.lru_cache(maxsize=64)
def _form_of(
    before: Formula, masks: Any, lengths: tuple[int, int], unfit: str | None
) -> AttentionForm:
    (rows, columns), is_known = lengths, all(data is not None for *_, data in masks)
    at = np.unique(np.linspace(0, rows - 1, _SAMPLED_ROWS).round().astype(int))
    has_matrix = any(data is None and min(shape) > 1 for shape, _, data in masks)
    has_cap = any(step.dtype and step.primitive.name == "tanh" for step in before.steps)
    choices = [_contents(shape, dtype, data, at, columns) for shape, dtype, data in masks]
    form = AttentionForm(unfit=unfit, has_matrix=has_matrix)
    for i, guess in enumerate(itertools.islice(itertools.product(*choices), _MOST_GUESSES)):
        scale, cap, found = jax.device_get(_sample(before, has_cap, columns, guess))
        found = Rows(*(np.broadcast_to(x[:, 0], at.shape) for x in found))
        band, shares = _band(found, at, columns), tuple((found.seen / columns).tolist())
        if (band or not i or sum(shares) > sum(form.shares)) and scale > 0:
            cap = float(cap) if has_cap else None
            form = AttentionForm(shares, unfit, float(scale), cap, band, has_matrix=has_matrix)
        if form.band:
            break
    if has_matrix and rows == columns and form.band == Band():  # Most such masks are causal.
        form = dataclasses.replace(form, band=Band(right=0))
    if is_known and form.band and not unfit:
        whole = [np.frombuffer(data, dtype).reshape(shape) for shape, dtype, data in masks]
        is_certain = bool(_is_band(before, form, columns, whole))
        band = form.band if is_certain else None
        form = dataclasses.replace(form, band=band, is_certain=is_certain)
    if not (unfit or form.band or has_matrix):
        return dataclasses.replace(form, unfit="its bias or mask would have to become a matrix")
    return form


def _contents(
    shape: Any, dtype: Any, data: bytes | None, at: np.ndarray, columns: int
) -> list[Any]:
    """The sampled rows of a mask. If it is unknown: positions, ones, zeros and full lengths."""
    cut = (len(at) if shape[0] > 1 else 1, shape[1])
    if data is not None:
        return [np.frombuffer(data, dtype).reshape(shape)[at if shape[0] > 1 else [0]]]
    numbers = (1, 0) if dtype == np.bool_ else (1, 0, columns)
    fills = [np.full(cut, n).astype(dtype) for n in numbers]
    if dtype != np.bool_ and min(shape) == 1 < max(shape):
        positions = at if shape[0] > 1 else np.arange(columns)
        return [positions.reshape(cut).astype(dtype), *fills]
    return fills


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sample(before: Formula, has_cap: bool, columns: int, masks: Sequence[Any]) -> Any:
    shift, slope = jnp.broadcast_arrays(*shift_and_slope(before, masks))
    huge = before.unrounded()(jnp.full((1, 1), 1e30, "float32"), *masks)[0]
    scale, cap = jnp.where(shift > _SHUT, slope, 0).max(), huge.max()
    return scale, cap, _summary(before, scale, cap if has_cap else None, masks, columns)


def _band(found: Rows, at: np.ndarray, columns: int) -> Band | None:
    left = int((at - found.first).max()) if found.first.any() else None
    right = int((found.last - at).max()) if (found.last < columns - 1).any() else None
    first, last = (band := Band(left, right)).span(at, columns)
    fits = (found.is_span & (found.first == first) & (found.last == last)).all()
    return band if fits and band != (0, 0) and min(left or 0, right or 0) >= 0 else None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _is_band(before: Formula, form: AttentionForm, columns: int, masks: Sequence[Any]) -> Any:
    """Whether every row is open inside `form.band` and shut outside it. `_band` only samples."""

    def fits(at: Any, cut: Sequence[Any]) -> Any:
        assert form.band is not None
        is_open, is_shut, *_ = _classify(before, form.scale, form.cap, cut, columns)
        (first, last), keys = form.band.span(at[:, None], columns), jnp.arange(columns)
        return jnp.where((first <= keys) & (keys <= last), is_open, is_shut).all()

    return _map_rows(fits, masks).all()
