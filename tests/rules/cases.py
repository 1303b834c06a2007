"""Functions that reach each rule, with the shapes of their operands. `Index` makes integers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Index(NamedTuple):
    shape: tuple
    low: int
    high: int


def with_vjp(fn):
    def both(x, *rest):
        out, pull_back = jax.vjp(lambda x: fn(x, *rest), x)
        return out, pull_back(jnp.cos(out))

    return both


def conv(x, w, groups=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, numbers, groups)


def pool(init, combine):
    return lambda x: lax.reduce_window(x, init, combine, (1, 2, 1), (1, 2, 1), "SAME")


def definite(a):
    return a @ a.mT + 3 * jnp.eye(a.shape[-1])


def key_of(seeds):
    return jax.vmap(jax.random.key)(seeds)


def rnn(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), jnp.zeros(xs.shape[1:]), xs)[1]


CASES = {
    "elementwise": (lambda x, y, z: jnp.where(x > 0, x * y, z) / 2, (6, 12), (6, 1), (12,)),
    "reduce": (lambda x: (x.sum(0), x.max(1), x.min(), x.prod(2), x.argmax(1)), (6, 5, 4)),
    "reduce_bool": (lambda x: ((x > 1).any(0), (x > -1).all(1), (x > 0).sum()), (5, 6)),
    "softmax": (with_vjp(jax.nn.log_softmax), (4, 7)),
    "dot": (lambda x, y: jnp.einsum("bmk,bkn->bnm", x, y), (4, 6, 5), (4, 5, 12)),
    "dot_chain": (lambda x, y, z: x @ y @ z + z[0], (4, 12), (12, 6), (6, 2)),
    "conv": (with_vjp(lambda w, x: conv(x, w)), (3, 3, 6, 4), (4, 6, 4, 6)),
    "conv_grouped": (with_vjp(lambda w, x: conv(x, w, 2)), (2, 2, 3, 4), (6, 4, 4, 6)),
    "pool": (with_vjp(lambda x: pool(-jnp.inf, lax.max)(x) + pool(0.0, lax.add)(x)), (4, 6, 6)),
    "reshape": (lambda x: (x.reshape(2, 36), x.reshape(-1), x.reshape(4, 3, 6)), (6, 12)),
    "reshape_odd": (lambda x: (x.reshape(4, 1, 30), x.T.reshape(12, 10)), (6, 5, 4)),
    "reshape_permuted": (lambda x: lax.reshape(x, (24, 2), (2, 0, 1)), (6, 2, 4)),
    "broadcast": (lambda x: jnp.broadcast_to(x[:, None], (6, 4, 2)) + jnp.arange(2), (6, 1)),
    "concatenate": (lambda x, y: (jnp.hstack([x, x]), jnp.hstack([x, y])), (4, 6), (4, 3)),
    "split": (lambda x: (jnp.split(x, 3, 1), jnp.split(x, [1], 0)), (6, 36)),
    "stack": (lambda x: (jnp.stack([x, -x], 1), jnp.unstack(x), jnp.tile(x, (2, 1))), (4, 6)),
    "slice": (with_vjp(lambda x: jnp.pad(x[1:5:2, :, ::-1], [(0, 0), (0, 0), (1, 2)])), (6, 4, 6)),
    "dynamic": (
        with_vjp(lambda x, i: lax.dynamic_slice(x, (i, i), (2, 6))),
        (6, 6),
        Index((), 0, 6),
    ),
    "scans": (lambda x: (x.cumsum(0), lax.cummax(x, 1), x.argsort(0), lax.top_k(x, 2)), (6, 4)),
    "embedding": (with_vjp(lambda t, i: t[i]), (7, 6), Index((4, 6), -7, 7)),
    "take_fill": (lambda t, i: jnp.take(t, i, 1), (4, 12), Index((6,), -20, 20)),
    "take_clip": (lambda t, i: jnp.take(t, i, 0, mode="clip"), (7, 4), Index((6,), -9, 9)),
    "along_axis": (
        with_vjp(lambda x, i: jnp.take_along_axis(x, i, 1)),
        (6, 7),
        Index((6, 2), 0, 7),
    ),
    "arange_index": (with_vjp(lambda x, i: x[jnp.arange(6), i]), (6, 12), Index((6,), 0, 12)),
    "two_indices": (with_vjp(lambda x, i: x[i, i[::-1]]), (6, 6, 4), Index((4,), 0, 6)),
    "scatter": (
        lambda x, u, i: (x.at[i].add(u), x.at[i].max(u, mode="clip"), x.at[i[0]].set(u[0])),
        (7, 4),
        (6, 4),
        Index((6,), -9, 9),
    ),
    "random": (
        lambda s: jax.vmap(lambda k: jax.random.bits(k, (4, 3)))(key_of(s)),
        Index((6,), 0, 99),
    ),
    "keys": (lambda s: jax.vmap(jax.random.split)(key_of(s)), Index((6,), 0, 99)),
    "bitcast": (lambda x: lax.bitcast_convert_type(x, jnp.uint8), (6, 4)),
    "depthwise": (with_vjp(lambda w, x: conv(x, w, 6)), (2, 2, 1, 12), (4, 4, 4, 6)),
    "conv_input": (with_vjp(lambda x, w: conv(x, w, 6)), (4, 4, 4, 12), (2, 2, 2, 6)),
    "fft": (with_vjp(lambda x: jnp.fft.irfft(jnp.fft.rfft2(x) * 2j)), (6, 4, 6)),
    "solve": (with_vjp(lambda a, b: jnp.linalg.solve(definite(a), b)), (6, 3, 3), (6, 3, 2)),
    "cholesky": (with_vjp(lambda a: jnp.linalg.cholesky(definite(a))), (2, 5, 3, 3)),
    "spectra": (
        lambda a: (
            jnp.linalg.qr(a),
            jnp.linalg.svd(a),
            jnp.linalg.eigh(definite(a)),
            jnp.linalg.det(a),
        ),
        (6, 4, 4),
    ),
    "banded": (
        lambda a, b: lax.linalg.tridiagonal_solve(0 * a, 9 + a, 0 * a, b),
        (6, 4),
        (6, 4, 2),
    ),
    "ragged": (
        lambda x, w, n: jax.vjp(lambda x, w: lax.ragged_dot(x, w, n), x, w)[1](
            lax.ragged_dot(x, w, n)
        ),
        (14, 6),
        (3, 6, 4),
        Index((3,), 1, 5),
    ),
    "ragged_strided": (
        lambda x, w, n: lax.ragged_dot(x.reshape(-1, 4), w, n),
        (3, 6, 4),
        (3, 4, 2),
        Index((3,), 3, 7),
    ),
    "attention": (
        with_vjp(lambda q, k: jax.nn.dot_product_attention(q, k, k, is_causal=True)),
        (2, 6, 12, 4),
        (2, 6, 6, 4),
    ),
    "by_function": (
        lambda x: (
            lax.reduce(x, 0.0, jnp.hypot, [1]),
            pool(0.0, jnp.hypot)(x),
            lax.approx_max_k(x, 2),
        ),
        (6, 4, 6),
    ),
    "gamma": (
        lambda s, a: jax.vmap(jax.random.gamma)(key_of(s), 1 + a**2),
        Index((6,), 0, 99),
        (6, 4),
    ),
    "poisson": (
        lambda s, a: jax.vmap(jax.random.poisson)(key_of(s), 30 * a**2),
        Index((6,), 0, 99),
        (6, 4),
    ),
    "scan": (with_vjp(rnn), (6, 6), (3, 4, 6)),
    "cond": (
        lambda x, w: lax.cond(x.sum() > 0, jnp.dot, lambda x, w: x * w[0], x, w),
        (4, 6),
        (6, 6),
    ),
    "while": (lambda x: lax.while_loop(lambda x: (x**2).sum() > 1, lambda x: x / 2, x), (5, 6)),
}
