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
    "scan": (with_vjp(rnn), (6, 6), (3, 4, 6)),
    "cond": (
        lambda x, w: lax.cond(x.sum() > 0, jnp.dot, lambda x, w: x * w[0], x, w),
        (4, 6),
        (6, 6),
    ),
    "while": (lambda x: lax.while_loop(lambda x: (x**2).sum() > 1, lambda x: x / 2, x), (5, 6)),
}
