"""The parts of random models. Each maps `[batch, time, width]` to the same with any width."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import autopar as ap

WIDTHS = (4, 6, 8, 12)
LAYERS, HEAVY, COUPLING = {}, set(), set()


class Scope:
    """What a layer can ask for. Its choices repeat in every trace, since they follow the seed."""

    def __init__(self, seed, params=None, key=None, mesh=None):
        self.mesh = mesh
        self.rng, self.params, self.key = np.random.default_rng(seed), params, key
        self.shapes, self.earlier, self.penalties, self.metrics = {}, [], [], []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape):
        """Without `params` it only notes the shape. Now and then it is an earlier one, tied."""
        alike = [name for name, own in self.shapes.items() if own == shape]
        name = self.pick(*alike) if alike and self.rng.random() < 0.1 else f"w{len(self.shapes)}"
        self.shapes[name] = shape
        return self.params[name] if self.params else jnp.zeros(shape)

    def new_key(self):
        return jax.random.fold_in(self.key, int(self.rng.integers(1000)))

    def activation(self):
        return self.pick(jnp.tanh, jax.nn.gelu, jax.nn.silu, jax.nn.relu, jnp.sin, jax.nn.softplus)


def layer(has_matmul=False, couples=False):
    """A heavy layer has a matmul that can start a stage. A coupling one mixes the examples."""

    def register(fn):
        LAYERS[fn.__name__] = fn
        HEAVY.update([fn.__name__] * has_matmul)
        COUPLING.update([fn.__name__] * couples)
        return fn

    return register


def project(s, x, width=None):
    return x @ s.weight(x.shape[-1], width or s.pick(*WIDTHS))


@layer(has_matmul=True)
def dense(s, x):
    y = project(s, x)
    return s.activation()(y + s.weight(y.shape[-1]))


@layer(has_matmul=True)
def transposed(s, x):
    return jnp.einsum("btd,ed->tbe", x, s.weight(s.pick(*WIDTHS), x.shape[-1])).swapaxes(0, 1)


@layer(has_matmul=True)
def gated(s, x):
    a, b = jnp.split(project(s, x, 2 * s.pick(*WIDTHS)), 2, -1)
    return x + project(s, s.activation()(a) * b, x.shape[-1])


@layer(has_matmul=True)
def attention(s, x):
    heads, is_causal = s.pick(1, 2, 3, 4), s.pick(True, False)
    q, k, v = jnp.moveaxis(project(s, x, 6 * heads).reshape(*x.shape[:2], 3, heads, 2), 2, 0)
    mask = jnp.tri(x.shape[1], dtype=bool) if is_causal else None
    shares = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k), where=mask)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(*x.shape[:2], -1)
    return x + project(s, mixed, x.shape[-1])


@layer(has_matmul=True)
def fusable_attention(s, x):
    heads, length, at = s.pick(1, 2, 3, 4), x.shape[1], jnp.arange(x.shape[1])
    shared, groups = s.pick(1, heads), (at // 2)[None] * (x[:, :1, 0] > 0)
    bias, reach, key = s.weight(heads, 1, length), s.pick(2, length), s.new_key()
    change = s.pick(lambda z: z, lambda z: z / 2 + bias, lambda z: 2 * jnp.tanh(z / 2))
    has_documents, has_dropout = s.pick(True, False), s.pick(True, False, False)

    def mix(q, k, v):
        is_open = (at[:, None] >= at) & (at[:, None] < at + reach)
        is_open &= groups[:, None, :, None] == groups[:, None, None] if has_documents else True
        k, v = (a.repeat(heads // shared, 2) for a in (k, v))
        shares = jax.nn.softmax(
            jnp.where(is_open, change(jnp.einsum("bqhd,bkhd->bhqk", q, k)), -1e30)
        )
        shares *= jax.random.bernoulli(key, 0.8, shares.shape) if has_dropout else 1
        return jnp.einsum("bhqk,bkhd->bqhd", shares, v)

    def twice(q, k, v):
        return lax.scan(lambda q, _: (jnp.tanh(mix(q, k, v)), None), q, length=2)[0]

    q, k, v = (project(s, x, 2 * n).reshape(*x.shape[:2], n, 2) for n in (heads, shared, shared))
    mixed = s.pick(mix, mix, jax.checkpoint(mix), twice)(q, k, v)
    return x + project(s, mixed.reshape(*x.shape[:2], -1), x.shape[-1])


@layer(has_matmul=True)
def flattened(s, x):
    if s.pick(True, False):
        return jnp.tanh(project(s, x.reshape(-1, x.shape[-1]))).reshape(*x.shape[:2], -1)
    y = jnp.tanh(project(s, x.swapaxes(0, 1).reshape(-1, x.shape[-1])))
    return y.reshape(x.shape[1], len(x), -1).swapaxes(0, 1)


@layer(has_matmul=True)
def over_time(s, x):
    return x + jnp.tanh(project(s, x.swapaxes(1, 2), x.shape[1])).swapaxes(1, 2)


@layer(has_matmul=True)
def convolution(s, x):
    groups = s.pick(1, 2, x.shape[-1])
    groups = groups if x.shape[-1] % groups == 0 else 1
    kernel = s.weight(s.pick(1, 3), x.shape[-1] // groups, groups * s.pick(1, 2))
    options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": groups}
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", None, (s.pick(1, 2),), **options)


@layer(has_matmul=True)
def experts(s, x):
    count, width = s.pick(2, 4), x.shape[-1]
    shares, chosen = lax.top_k(jax.nn.softmax(project(s, x, count)), s.pick(1, 2))
    gates = (jax.nn.one_hot(chosen, count) * shares[..., None]).sum(-2)
    hidden = jnp.tanh(jnp.einsum("bte,btd,edh->ebth", gates, x, s.weight(count, width, 4)))
    s.penalties.append((gates**2).mean())
    return x + jnp.einsum("ebth,ehd->btd", hidden, s.weight(count, 4, width))


@layer(has_matmul=True)
def scanned_layers(s, x):
    depth, width, act = s.pick(2, 3, 4), x.shape[-1], s.activation()
    keys, drops = jax.random.split(s.new_key(), depth), s.pick(True, False)

    def body(x, own):
        w, b, key = own
        y = act(x @ w + b)
        y = y * jax.random.bernoulli(key, 0.8, y.shape) if drops else y
        return x + y / 2, (y**2).mean()

    stacks = s.weight(depth, width, width), s.weight(depth, width), keys
    body, options = s.pick(body, jax.checkpoint(body)), {"reverse": s.pick(False, False, True)}
    x, sizes = lax.scan(body, x, stacks, **options)
    s.penalties += [sizes.sum()] * s.pick(0, 1)
    return x


@layer(has_matmul=True)
def scanned_statistics(s, x):
    """Ops that are not linear, on a sum whose terms are large, exact and cancel."""
    depth, width = s.pick(2, 3), x.shape[-1]
    signs = 4096.0 * (jnp.arange(len(x), dtype=x.dtype) - (len(x) - 1) / 2)[:, None, None]
    change = s.pick(
        lambda total, zero: total.astype("float16").astype(total.dtype),
        lambda total, zero: lax.reduce_precision(total, 8, 2),
        lambda total, zero: total / zero,
        lambda total, zero: total * (1 / zero),
    )

    def statistic(y, w):
        return change((jnp.isfinite(y) + signs).sum(), 0 * w[0, 0] ** 2)

    def branching(y, w):
        return lax.cond(w[0, 0] > 0, statistic, lambda y, w: lax.stop_gradient(y).max(), y, w)

    def body(carry, w):
        y = jnp.tanh(carry[0] @ w)
        found = measure(*lax.stop_gradient((y, w)))
        return (y, jnp.maximum(carry[1], lax.stop_gradient(y).max())), found

    measure = s.pick(statistic, branching)
    (x, largest), found = lax.scan(body, (x, -jnp.ones((), x.dtype)), s.weight(depth, width, width))
    s.metrics += [found, largest]
    return x


@layer(has_matmul=True)
def recurrent(s, x):
    w, inputs = s.weight(4, 4), project(s, x, 4).swapaxes(0, 1)
    step = lambda h, x: (jnp.tanh(h @ w + x),) * 2  # noqa: E731
    return lax.scan(step, jnp.zeros((len(x), 4)), inputs)[1].swapaxes(0, 1)


@layer(has_matmul=True)
def loop(s, x):
    w = s.weight(x.shape[-1], x.shape[-1])
    return lax.fori_loop(0, 2, lambda i, x: jnp.tanh(x @ w + i), project(s, x, x.shape[-1]))


@layer(has_matmul=True)
def branch(s, x):
    x, w = project(s, x, 4), s.weight(4, 4)
    return lax.cond(w[0, 0] > 0, lambda: jnp.tanh(x @ w), lambda: x * w[1])


@layer(has_matmul=True)
def wrapped(s, x):
    w, act = s.weight(x.shape[-1], s.pick(*WIDTHS)), s.activation()
    return s.pick(jax.jit, jax.checkpoint, jax.vmap)(lambda x: act(x @ w))(x)


@layer(has_matmul=True)
def skip(s, x):
    return jnp.tanh(project(s, jnp.concatenate([x, s.pick(*s.earlier)], -1)))


@layer(has_matmul=True)
def image(s, x):
    kernel, numbers = s.weight(2, 2, 1, 2), ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x[..., None], kernel, (1, 2), "SAME", dimension_numbers=numbers)
    y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 1), (1, 1, 1, 1), "SAME")
    return lax.conv_transpose(y, s.weight(1, 2, 2, 1), (1, 2), "SAME")[..., 0]


@layer(has_matmul=True)
def inner_derivative(s, x):
    w, x = s.weight(4, 4), project(s, x, 4)
    energy = lambda x: jnp.tanh(x @ w)  # noqa: E731
    if s.pick(True, False):
        return x + jax.jvp(energy, [x], [jnp.sin(x)])[1]
    return x - jax.grad(lambda x: energy(x).sum())(x)


@layer(has_matmul=True)
def nested(s, x):
    ws, x = s.weight(2, 2, 4, 4), project(s, x, 4)
    inner = lambda x, w: (lax.cond(w[0, 0] > 0, jnp.tanh, jnp.sin, x @ w), None)  # noqa: E731
    return lax.scan(lambda x, ws: lax.scan(inner, x, ws), x, ws)[0]


@layer(has_matmul=True)
def solved(s, x):
    y = project(s, x, 4)
    gram = jnp.einsum("btd,bte->bde", y, y) / 4 + jnp.eye(4)
    return s.pick(jnp.linalg.solve, lambda a, b: jnp.linalg.cholesky(a) @ b / 2)(gram, y.mT).mT


@layer(has_matmul=True)
def quantised(s, x):
    codes, y = s.weight(6, 4), project(s, x, 4)
    nearest = codes[(y @ codes.T + jnp.arange(6) * 1e-3).argmax(-1)]
    s.penalties.append(((lax.stop_gradient(y) - nearest) ** 2).mean())
    return y + lax.stop_gradient(nearest - y) / 2


@layer(has_matmul=True)
def duplicates(s, x):
    """Both views go through one matmul, as in guided diffusion."""
    a, b = jnp.split(jnp.tanh(project(s, jnp.concatenate([x, jnp.sin(x)]))), 2)
    return a - b / 2


@layer()
def per_example(s, x):
    def place_reductions(row):
        halve = lambda scale: scale / 2  # noqa: E731
        top = lax.stop_gradient(jnp.abs(row).max())
        return row * lax.while_loop(lambda scale: scale * top > 1.234, halve, 1.0)

    segments = np.arange(x.shape[1]) // 2
    return jax.vmap(
        s.pick(
            place_reductions,
            lambda row: lax.cond(row[0, 0] > 0.123, jnp.sin, jnp.tanh, row),
            lambda row: jax.ops.segment_sum(row, segments, len(row))[segments],
            lambda row: lax.map(jnp.sin, row),
            lambda row: jnp.tril(row) + jnp.diag(row[:1, :1]),
        )
    )(x)


@layer()
def pinned(s, x):
    """Any layout at all, on an axis that the mesh has."""
    if not (axes := [axis for axis in s.mesh.dim_names if axis != "pp"]):
        return x
    spec = jax.P(*[None] * s.pick(0, 1, 2), s.pick(*axes))
    return ap.reshard(x, s.mesh, spec)


@layer()
def norm(s, x):
    centred = x - x.mean(-1, keepdims=True) * s.pick(0, 1)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 0.1) * s.weight(x.shape[-1])


@layer()
def noise(s, x):
    key = s.new_key()
    return s.pick(
        lambda: jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x / 0.7, 0),
        lambda: x * jax.random.bernoulli(key, 0.8, (len(x), 1, 1)),
        lambda: x + jax.random.normal(key, x.shape[1:]),
        lambda: x + jax.vmap(jax.random.uniform)(jax.random.split(key, len(x)))[:, None, None],
    )()


@layer()
def rearranged(s, x):
    axis = s.pick(1, 2)
    widths = [(int(d == axis), 0) for d in range(3)]
    return s.pick(
        lambda: jnp.flip(x, axis),
        lambda: jnp.roll(x, 1, axis),
        lambda: jnp.cumsum(x, axis) / 2,
        lambda: jnp.sort(x + jnp.sin(jnp.arange(x[0].size) * 1.7).reshape(x.shape[1:]), axis),
        lambda: lax.slice_in_dim(jnp.pad(x, widths), 0, x.shape[axis], axis=axis),
        lambda: jnp.fft.fft(x, axis=axis).real / 2,
        lambda: jax.nn.softmax(x, axis) * 3,
        lambda: lax.associative_scan(jnp.add, x, axis=axis) / 2,
        lambda: x - x.mean(axis, keepdims=True) / 2,
        lambda: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "SAME") / 2,
        lambda: jnp.repeat(x, 2, axis=2)[..., 1:-1],
    )()


@layer()
def indexed(s, x):
    rows, (_, length, width) = jnp.arange(len(x)), x.shape
    at = (jnp.arange(len(x)) * 3 + 1) % length
    return s.pick(
        lambda: x + x[rows, at][:, None],
        lambda: x.at[rows, at].add(s.weight(width)),
        lambda: x.at[:, 0].set(s.weight(width)),
        lambda: x + jnp.take_along_axis(x, at[:, None, None], 1),
        lambda: x + jax.vmap(lambda row, i: lax.dynamic_slice_in_dim(row, i, 1))(x, at),
        lambda: x + rows[:, None, None] / len(x),
        lambda: x + s.weight(length, width),
        lambda: x[:, np.arange(length) // 2],
    )()


@jax.custom_vjp
def _clipped_gradient(x):
    return x


_clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.tanh(g * 3) / 3,))


@layer()
def own_gradient(s, x):
    return s.pick(_clipped_gradient, lambda x: x + lax.stop_gradient(jnp.sin(x) - x / 2))(x)


@layer(couples=True)
def across_examples(s, x):
    return s.pick(
        lambda: (x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 0.1),
        lambda: x + jnp.roll(x, 1, 0),
        lambda: x + x[::-1] / 2,
        lambda: x / (1 + jnp.abs(x).max()),
        lambda: jnp.cumsum(x, 0) / len(x),
        lambda: x + x[0],
        lambda: x + x[jax.random.permutation(s.new_key(), len(x))],
    )()
