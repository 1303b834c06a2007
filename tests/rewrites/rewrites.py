"""Checks a pass: what it matches, and that values and gradients stay."""

import jax
import jax.numpy as jnp
import numpy as np

import autopar as ap
from tests.oracle import normal, relative_error


def with_gradients(fn):
    def run(*args):
        def loss(floats):
            out = fn(*(floats.get(*pair) for pair in enumerate(args)))
            first = jax.tree.leaves(out)[0].astype("float32")
            return (first * normal(*first.shape, seed=77)).sum(), out

        is_float = [jnp.issubdtype(jax.tree.leaves(arg)[0].dtype, np.floating) for arg in args]
        return jax.grad(loss, has_aux=True)({i: arg for i, arg in enumerate(args) if is_float[i]})

    return run


def flat(tree):
    return np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)])


def types_of(tree):
    return [repr(jax.typeof(leaf)) for leaf in jax.tree.leaves(tree)]


def assert_rewrites(fn, args, flags, expected, rtol=1e-5):
    """Returns the rewritten function. `expected` has the start of each entry of its report."""
    strategy = {"fuse_dot_product_attention": False} | dict.fromkeys(flags.split(), True)
    built = ap.apply_build_strategy(fn, strategy)
    report = built.report(*args)
    assert len(report) == len(expected), list(map(str, report))
    assert all(r.what.startswith(start) for r, start in zip(report, expected, strict=True)), report
    assert ap.apply_build_strategy(built, strategy).report(*args) == report
    found, wanted = (jax.jit(with_gradients(f))(*args) for f in (built, fn))
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    assert types_of(found) == types_of(wanted)
    for ours, theirs in zip(
        (*found[0].values(), found[1]), (*wanted[0].values(), wanted[1]), strict=True
    ):
        assert relative_error(flat(ours), flat(theirs)) <= rtol
    return built


def residual_bytes(fn, *args):
    return sum(
        x.size * x.dtype.itemsize
        for x in jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(fn, *xs)[1], *args))
    )


def linen(module, *inputs, **options):
    """A Linen module as a function, and arguments for it with nothing at 0 or 1."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    seeds = iter(range(1000))

    def draw(path, x):
        noise = normal(*x.shape, seed=next(seeds)) * 0.3
        return 1 + noise**2 if path[-1].key in ("scale", "var") else noise

    return lambda v, *xs: module.apply(v, *xs, **options), (
        jax.tree.map_with_path(draw, shapes),
        *inputs,
    )
