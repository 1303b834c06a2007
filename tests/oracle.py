"""Compares a parallel step with the same function under `jax.jit` on one device."""

import collections
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import autopar as ap
from autopar.ir import compat

ROOT = Path(__file__).parent.parent


def numbers(array):
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array)


def relative_error(found, expected):
    found, expected = (np.asarray(x).astype(np.complex128) for x in (found, expected))
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_replicas_agree(array, name=""):
    """JAX takes replication on trust here, and would read just one replica."""
    seen = {}
    for shard in array.addressable_shards:
        data = numbers(shard.data)
        np.testing.assert_array_equal(data, seen.setdefault(str(shard.index), data), err_msg=name)


def assert_same(found, expected, rtol=1e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    leaves = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    for (path, x), y in leaves:
        name = jax.tree_util.keystr(path)
        x, y = (np.asarray(leaf) if type(leaf) is int else leaf for leaf in (x, y))
        assert (x.shape, x.dtype) == (y.shape, y.dtype), name
        if isinstance(x, jax.Array):
            assert_replicas_agree(x, name)
        x, y = numbers(x), numbers(y)
        if not jnp.issubdtype(y.dtype, np.inexact):
            np.testing.assert_array_equal(x, y, err_msg=name)
            continue
        finite = np.isfinite(y)
        np.testing.assert_array_equal(x[~finite], y[~finite], err_msg=name)
        assert relative_error(x[finite], y[finite]) <= rtol, name


def parallel(fn, micro=1, shardings=None, donate=(), mode="1F1B", options=None, **axes):
    pipeline = ap.Pipeline(accumulate_steps=micro, schedule_mode=mode, **options or {})
    return ap.parallelize(
        fn,
        ap.make_mesh(**(axes or {"dp": 1})),
        strategy=ap.Strategy(pipeline=pipeline),
        shardings=shardings,
        donate_argnums=donate,
    )


def assert_exact(fn, *args, rtol=1e-5, **options):
    """Runs `fn` both ways, and returns the plan."""
    step = parallel(fn, **options)
    assert_same(step(*args), jax.jit(fn)(*args), rtol)
    return step.plan(*args)


def gradient_step(loss_fn, has_aux=False):
    def step(params, batch):
        return jax.value_and_grad(loss_fn, has_aux=has_aux)(params, batch)

    return step


def traffic(plan):
    """How often each kind of collective runs per step, along each set of axes."""
    counts = collections.Counter()
    for collective in plan.collectives:
        counts[collective.kind, *collective.axes] += collective.times
    return counts


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def mlp(depth=4, width=16, batch=16):
    """The parameters and batch for `mlp_loss`."""
    params = [
        {"w": normal(width, width, seed=i) / width**0.5, "b": normal(width, seed=i) / 10}
        for i in range(depth)
    ]
    return params, {"x": normal(batch, width, seed=90), "y": normal(batch, width, seed=91)}


def mlp_apply(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x


def mlp_loss(params, batch):
    return jnp.mean((mlp_apply(params, batch["x"]) - batch["y"]) ** 2)


def sgd_step(params, batch):
    loss, grads = jax.value_and_grad(mlp_loss)(params, batch)
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), loss


def scaling(factor):
    """Each call makes another primitive, with the same name."""
    primitive = Primitive("scale")
    primitive.def_abstract_eval(lambda x: x)
    ad.deflinear(primitive, lambda cotangent: [primitive.bind(cotangent)])
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x * factor, multiple_results=False))
    return primitive.bind


def run_script(source, timeout=240):
    """Runs Python in a fresh process, which a hang cannot take the suite down with."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done.stdout


def paragraphs(path):
    """The first line and the other words of each paragraph of a data file, after its header."""
    for paragraph in path.read_text().split("\n\n")[1:]:
        first, rest = paragraph.split("\n", 1)
        yield first, rest.split()


def matmul_flops(jaxpr):
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            summed = [eqn.invars[0].aval.shape[d] for d in eqn.params["dimension_numbers"][0][0]]
            total += 2 * eqn.outvars[0].aval.size * np.prod(summed)
        elif eqn.primitive.name in ("conv_general_dilated", "ragged_dot_general"):
            total += eqn.outvars[0].aval.size * eqn.invars[1].aval.size  # In proportion at least.
        params = compat.checkpoint_params(eqn.params)
        inner = sum(map(matmul_flops, jax.extend.core.jaxprs_in_params(params)))
        total += inner * eqn.params.get("length", 1)
    return total


def local_shapes(jaxpr):
    """The shape of every value that a device computes."""
    shapes = {var.aval.shape for eqn in jaxpr.eqns for var in eqn.outvars}
    inner = (j for eqn in jaxpr.eqns for j in jax.extend.core.jaxprs_in_params(eqn.params))
    return shapes.union(*map(local_shapes, inner))


def bytes_on(device, tree):
    shards = (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards)
    return sum(shard.data.nbytes for shard in shards if shard.device.id == device)


def total_flops(plan):
    """The matmul FLOPs of one micro-batch, on all the devices."""
    return sum(matmul_flops(plan.program(rank).jaxpr) for rank in plan.mesh.process_ids)


def training(tx, loss_fn=mlp_loss):
    def train(params, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return train


def stages_of(plan, pattern, count):
    return [plan.layouts[pattern.format(i)].mesh.process_ids for i in range(count)]


def micro_batches(batch, count, replicas=1):
    """Micro-batch j is the j-th slice of every replica's rows."""

    def take(x, j):
        return x.reshape(replicas, count, -1, *x.shape[1:])[:, j].reshape(-1, *x.shape[1:])

    return [jax.tree.map(lambda x, j=j: take(x, j), batch) for j in range(count)]


def plain_loop(fn, params, batch, count, replicas=1):
    """The mean of `fn` over the micro-batches."""
    results = [jax.jit(fn)(params, part) for part in micro_batches(batch, count, replicas)]
    return jax.tree.map(lambda *xs: sum(xs) / count, *results)
