"""Trains a transformer on pp=2, dp=2 beside one device, in one process or several."""

import sys

import jax
import numpy as np
import optax

import autopar as ap
from models.llama import Llama, LlamaConfig
from tests.compiler.stages import test_layer_scans
from tests.oracle import assert_same, training

ap.simulate_devices(4)
model = Llama(
    LlamaConfig(
        vocab_size=64, width=16, depth=2, heads=2, kv_heads=1, hidden=24, tie_embeddings=True
    )
)
tx = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(optax.linear_schedule(1, 0, 9), 0.9))
tokens = np.random.default_rng(0).integers(0, 64, (8, 9))
options, axes = {"executor": sys.argv[1]}, {"dp": 2, "pp": 2}
mesh = ap.make_mesh(**axes)
if sys.argv[2:] == ["replicas-apart"]:
    mesh = ap.ProcessMesh([[0, 1], [2, 3]], ["dp", "pp"])


def loss_fn(params, batch):
    logits = model.apply(params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def create():
    params = model.init(jax.random.key(0), tokens)
    return params, tx.init(params)


fn = training(tx, loss_fn)
strategy = {"pipeline": {"accumulate_steps": 2, **options}}
step = ap.parallelize(fn, mesh, strategy=strategy, donate_argnums=(0, 1))
ours, theirs, reference = step.init(create, tokens), jax.jit(create)(), jax.jit(fn)
index, count = ap.batch_share(mesh)
for batch in (tokens, ap.global_batch(np.split(tokens, count)[index], mesh), tokens):
    *ours, loss = step(*ours, batch)
    *theirs, expected = reference(*theirs, tokens)
    np.testing.assert_allclose(float(loss), float(expected), rtol=1e-5)
assert_same(ap.gather(ours), theirs)
print(
    "share", index, count, "compiled", *sorted({name[:6] for name in step.compile(*ours, tokens)})
)
if sys.argv[1] == "jobs":
    assert step.profile(*ours, tokens).measured

# A scan over layers, a key, and `check`.
params, batch = test_layer_scans.problem(3)
keyed = ap.parallelize(
    lambda params, key, batch: (
        jax.grad(test_layer_scans.loss_fn)(params, batch),
        jax.random.split(key),
    ),
    mesh,
    strategy=strategy,
)
assert max(ap.check(keyed, params, jax.random.key(0), batch).values()) < 1e-5
print("done")
