"""Each op gets the layout of Paddle's rule, or one that needs less communication."""

import collections
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import autopar as ap
from tests.oracle import paragraphs

MESH = ap.make_mesh(x=2, y=3)
KINDS = {"": "sum", "any": "max", "all": "min"}


def layer_norm(x, scale, bias):
    flat = x.reshape(len(x), -1)
    mean, variance = flat.mean(1), flat.var(1)
    out = (flat - mean[:, None]) * jax.lax.rsqrt(variance[:, None] + 1e-5) * scale + bias
    return out.reshape(x.shape), mean, variance


def sliced(x, axes, starts, ends, decrease_axis):
    for axis, start, end in zip(axes, starts, ends, strict=True):
        x = jax.lax.slice_in_dim(x, start, end, axis=axis)
    return x.squeeze(decrease_axis)


def equivalent(op, attrs, shape):
    """Paddle's op in JAX."""
    if op in ("sum", "mean", "max", "min", "prod", "all", "any"):
        return lambda x: getattr(jnp, op)(x, attrs["axis"], keepdims=attrs["keepdim"])
    if op in ("reshape", "flatten", "squeeze", "unsqueeze"):
        return lambda x: x.reshape(shape)
    special = {
        "matmul": lambda x, y: (
            (x.mT if attrs["trans_x"] else x) @ (y.mT if attrs["trans_y"] else y)
        ),
        "less_than": jnp.less,
        "transpose": lambda x: x.transpose(attrs["perm"]),
        "layer_norm": layer_norm,
        "embedding": lambda ids, table: table[ids],
        "concat": lambda *xs: jnp.concatenate(xs, **attrs),
        "stack": lambda *xs: jnp.stack(xs, **attrs),
        "split": lambda x: jnp.split(x, np.cumsum(attrs["sections"])[:-1], attrs["axis"]),
        "split_with_num": lambda x: jnp.split(x, attrs["num"], attrs["axis"]),
        "slice": lambda x: sliced(x, **attrs),
        "triu": jnp.triu,
    }
    return special.get(op) or (
        lambda *xs: (getattr(jnp, op, None) or getattr(jax.nn, op))(*xs, **attrs)
    )


def parse(text):
    dims, *pending = text.split("+")
    mapping = [tuple(axes.strip("()-")) for axes in re.findall(r"\(\w+\)|[xy-]", dims)]
    return ap.TensorDistAttr(MESH, mapping, {p[0]: KINDS.get(p[1:], p[1:]) for p in pending})


def sent(src, dst, struct):
    elements = ap.choose_reshard_func(src, dst, struct.shape).sent / MESH.size
    return elements * struct.dtype.itemsize


def compare(fn, structs, case):
    """Both sides pay for resharding the inputs, and for finishing the results' reductions."""
    given, inferred, outputs = ([parse(t) for t in part.split(",")] for part in case.split(">"))

    def placed(*xs):
        return fn(*(ap.shard_tensor(x, MESH, a.placements) for x, a in zip(xs, given, strict=True)))

    plan = ap.parallelize(placed, MESH).plan(*structs)
    finished = [ap.TensorDistAttr(MESH, attr.dims_mapping) for attr in outputs]
    results = jax.tree.leaves(jax.eval_shape(fn, *structs))
    theirs = sum(map(sent, given + outputs, inferred + finished, structs + results))
    ours = sum(collective.bytes for collective in plan.collectives)
    specs = [sharding.spec for sharding in jax.tree.leaves(plan.out_shardings)]
    if ours < int(theirs):
        return "less"
    is_same = ours <= np.ceil(theirs) and specs == [attr.spec for attr in finished]
    return "same" if is_same else f"{case}: {specs}, {ours} bytes against {theirs}"


def test_layouts():
    verdicts = collections.Counter()
    for header, cases in paragraphs(Path(__file__).with_name("paddle_layouts.txt")):
        op, attrs, shapes, shape = json.loads(header)
        first = {"embedding": np.int32, "where": bool, "all": bool, "any": bool}.get(op, np.float32)
        dtypes = [first, *[np.float32] * (len(shapes) - 1)]
        structs = list(map(jax.ShapeDtypeStruct, map(tuple, shapes), dtypes))
        for case in cases:
            verdict = compare(equivalent(op, attrs, shape), structs, case)
            verdicts[verdict if verdict in ("same", "less") else f"{op} {verdict}"] += 1
    assert dict(verdicts) == {"same": 363, "less": 3}
