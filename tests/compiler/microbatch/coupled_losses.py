"""Losses whose examples interact between the model's forward pass and its backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.oracle import mlp, mlp_apply, normal

TOWER, BATCH = mlp(depth=6, batch=32)
PARAMS = {
    "tower": TOWER,
    "scale": np.float32(0.7),
    "head": normal(16, 8) / 4,
    "gate": normal(16, 4),
}
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def embed(params, x):
    return mlp_apply(params["tower"], x)


def unit(z):
    return z / jnp.linalg.norm(z, axis=-1, keepdims=True)


def two_towers(params, batch):
    left, right = params["tower"][:3], params["tower"][3:]
    return unit(mlp_apply(left, batch["x"])), unit(mlp_apply(right, batch["y"]))


def symmetric(logits):
    labels = jnp.arange(len(logits))
    return (cross_entropy(logits, labels).mean() + cross_entropy(logits.T, labels).mean()) / 2


def standardized(z):
    return (z - z.mean(0)) * lax.rsqrt(z.var(0) + 1e-3)


def errors(params, batch):
    return ((embed(params, batch["x"]) - batch["y"]) ** 2).sum(-1)


def clip(params, batch):
    a, b = two_towers(params, batch)
    return symmetric(jnp.exp(params["scale"]) * a @ b.T)


def siglip(params, batch):
    a, b = two_towers(params, batch)
    signs = 2 * jnp.eye(len(a)) - 1
    return -jax.nn.log_sigmoid(signs * (params["scale"] * (a @ b.T) - 1)).sum() / len(a)


def simclr(params, batch):
    z = unit(embed(params, jnp.concatenate([batch["x"], batch["y"]])))
    logits = jnp.where(jnp.eye(len(z), dtype=bool), -1e9, z @ z.T / 0.3)
    return cross_entropy(logits, jnp.roll(jnp.arange(len(z)), len(z) // 2)).mean()


def simcse(params, batch):
    def view(key):
        x = batch["x"]
        for layer, own in zip(params["tower"], jax.random.split(key, 6), strict=True):
            x = mlp_apply([layer], x) * jax.random.bernoulli(own, 0.9, x.shape)
        return unit(x)

    a, b = map(view, jax.random.split(jax.random.key(3)))
    return symmetric(a @ b.T * 3)


def frozen_keys(params, batch):
    a, b = two_towers(params, batch)
    return cross_entropy(a @ lax.stop_gradient(b).T, jnp.arange(len(a))).mean()


def barlow_twins(params, batch):
    a, b = (standardized(embed(params, batch[name])) for name in "xy")
    return ((a.T @ b / len(a) - jnp.eye(16)) ** 2).sum()


def vicreg(params, batch):
    a, b = two_towers(params, batch)
    spread = jax.nn.relu(1 - jnp.sqrt(a.var(0) + 1e-4)).mean()
    return ((a - b) ** 2).mean() + spread + (jnp.cov(b.T) ** 2).sum()


def rmse(params, batch):
    return jnp.sqrt(errors(params, batch).mean())


def dice(params, batch):
    found, wanted = jax.nn.sigmoid(embed(params, batch["x"])), batch["y"] > 0
    return 1 - 2 * (found * wanted).sum() / (found.sum() + wanted.sum())


def product_of_sums(params, batch):
    return errors(params, batch).mean() * jnp.abs(embed(params, batch["y"])).mean()


def hardest(params, batch):
    return lax.top_k(errors(params, batch), 5)[0].mean()


def hardest_rows(params, batch):
    z = embed(params, batch["x"])
    chosen = jnp.argsort(((z - batch["y"]) ** 2).sum(-1))[-5:]
    return ((z[chosen] @ params["head"]) ** 2).mean()


def _balanced_layer(gate, x, layer):
    shares = jax.nn.softmax(x @ gate)
    load = jax.nn.one_hot(shares.argmax(-1), 4).mean(0)
    return mlp_apply([layer], x) * (1 + shares[:, :1]), (load * shares.mean(0)).sum()


def balance(params, batch):
    x, total = batch["x"], 0
    for layer in params["tower"]:
        x, penalty = _balanced_layer(params["gate"], x, layer)
        total += penalty
    return ((x - batch["y"]) ** 2).mean() + total


def scanned_balance(params, batch, wrap=lambda layer: layer):
    stack = jax.tree.map(lambda *xs: jnp.stack(xs), *params["tower"])
    x, penalties = lax.scan(
        wrap(lambda x, w: _balanced_layer(params["gate"], x, w)), batch["x"], stack
    )
    return ((x - batch["y"]) ** 2).mean() + penalties.sum()


def checkpointed_balance(params, batch):
    return scanned_balance(params, batch, jax.checkpoint)


def contrast_in_each_layer(params, batch):
    def layer(x, w):
        x = mlp_apply([w], x)
        return x, symmetric(x[:, :2] @ x[:, 2:4].T)

    stack = jax.tree.map(lambda *xs: jnp.stack(xs), *params["tower"])
    return lax.scan(layer, batch["x"], stack)[1].sum()


def forces_and_energies(params, batch):
    forces = jax.grad(lambda x: embed(params, x).sum())(batch["x"])
    return jnp.sqrt((forces**2).mean()) + rmse(params, batch)


def projector(params, batch):
    z = jax.nn.relu(standardized(embed(params, batch["x"]))) @ params["head"]
    return jnp.sin(standardized(z) + batch["y"][:, :8]).mean()


def one_batch_norm(params, batch):
    h = standardized(mlp_apply(params["tower"][:2], batch["x"]))
    return ((mlp_apply(params["tower"][2:], h) - batch["y"]) ** 2).mean()


def sinkhorn(params, batch):
    logits = embed(params, batch["x"]) @ params["head"]

    def normalize(q, _):
        q = q / q.sum(0)
        return q / q.sum(1, keepdims=True), None

    targets = lax.scan(normalize, jnp.exp(lax.stop_gradient(logits)), length=3)[0]
    return optax.softmax_cross_entropy(logits * 2, targets).mean()


LOSSES = {
    fn.__name__: fn
    for fn in (
        *(clip, siglip, simclr, simcse, frozen_keys, barlow_twins, vicreg, rmse, dice),
        *(product_of_sums, hardest, hardest_rows, balance, scanned_balance, projector),
        *(
            one_batch_norm,
            sinkhorn,
            checkpointed_balance,
            contrast_in_each_layer,
            forces_and_energies,
        ),
    )
}
