"""Losses with a large intermediate, spelled as people do, at any size."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.oracle import normal

xent = optax.softmax_cross_entropy_with_integer_labels


def arguments(examples=4, length=12, width=4, vocabulary=40):
    tokens = np.random.default_rng(0).integers(0, vocabulary, (examples, length), np.int32)
    params = {
        "mix": normal(width, width) / width**0.5,
        "head": normal(width, vocabulary, seed=1) / width**0.5,
        "other": normal(width, vocabulary, seed=2) / width**0.5,
    }
    mask = np.arange(length) < length - np.arange(examples)[:, None]
    return params, {"x": normal(examples, length, width), "y": tokens, "mask": mask}


def hidden(p, batch):
    return jnp.tanh(batch["x"] @ p["mix"])


def logits(p, batch):
    return hidden(p, batch) @ p["head"]


def plain(p, batch):
    return xent(logits(p, batch), batch["y"]).mean()


def capped_with_z_loss(p, batch):
    z = 30 * jnp.tanh(logits(p, batch) / 30)
    losses = xent(z, batch["y"]) + 1e-2 * jax.nn.logsumexp(z, -1) ** 2
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


def smoothed(p, batch):
    labels = optax.smooth_labels(jax.nn.one_hot(batch["y"], p["head"].shape[1]), 0.1)
    return optax.softmax_cross_entropy(logits(p, batch), labels).mean()


def shifted(p, batch):
    return xent(logits(p, batch)[:, :-1], batch["y"][:, 1:]).mean()


def shifted_and_flattened(p, batch):
    z = logits(p, batch)
    log_p = jax.nn.log_softmax(z[:, :-1].reshape(-1, z.shape[-1]))
    picked = log_p[jnp.arange(len(log_p)), batch["y"][:, 1:].reshape(-1)]
    return -picked.mean() + 1e-2 * (jax.nn.logsumexp(z, -1) ** 2).mean()


def flat_from_the_start(p, batch):
    h = hidden(p, batch)
    z = (h.reshape(-1, h.shape[-1]) @ p["head"]).reshape(*h.shape[:2], -1)
    return -jnp.take_along_axis(jax.nn.log_softmax(z), batch["y"][..., None], -1)[:, 2:].mean()


def distilled(p, batch):
    teacher = jax.lax.stop_gradient(jax.nn.softmax(batch["x"] @ p["other"]))
    return optax.losses.kl_divergence(jax.nn.log_softmax(logits(p, batch)), teacher).mean()


def tied(p, batch):
    table = p["head"].T
    h = jnp.tanh(table[jnp.roll(batch["y"], 1, 1)] @ p["mix"])
    return xent(h @ table.T + p["other"][0], batch["y"]).mean()


def with_accuracy(p, batch):
    z = logits(p, batch)
    hits = (z.argmax(-1) == batch["y"]).mean()
    return xent(z, batch["y"]).mean() * 2 + jax.lax.stop_gradient(hits + z.max() - z.min())


def sums_that_feed_a_loss(p, batch):
    likelihoods = -(xent(logits(p, batch), batch["y"]) * batch["mask"]).sum(1)
    return jax.nn.softplus(likelihoods / batch["y"].shape[1] + 3).mean()


def checkpointed(p, batch):
    return jax.checkpoint(plain)(p, batch)


def with_dropout(p, batch):
    z = logits(p, batch)
    return xent(z * jax.random.bernoulli(jax.random.key(0), 0.9, z.shape), batch["y"]).mean()


def sigmoid_attention(p, batch):
    h = hidden(p, batch)
    scores = jnp.einsum("btd,bsd->bts", h, batch["x"])
    weights = jax.nn.sigmoid(scores) * jnp.tri(h.shape[1]) / h.shape[1]
    return (jnp.tanh(jnp.einsum("bts,bsd->btd", weights, h) @ p["mix"]) ** 2).mean()


def pairwise_distances(p, batch):
    h = hidden(p, batch)
    distances = jnp.sqrt(((h[:, :, None] - batch["x"][:, None]) ** 2).sum(-1) + 1e-3)
    return jax.nn.logsumexp(-distances, -1).mean()


def contrastive(p, batch):
    z = jnp.einsum("btd,bsd->bts", hidden(p, batch), batch["x"])
    labels = jnp.broadcast_to(jnp.arange(z.shape[1]), z.shape[:2])
    return (xent(z, labels) + xent(z.swapaxes(1, 2), labels)).mean()


LOSSES = {
    fn.__name__: fn
    for fn in (
        plain,
        capped_with_z_loss,
        smoothed,
        shifted,
        shifted_and_flattened,
        flat_from_the_start,
        distilled,
        tied,
        with_accuracy,
        sums_that_feed_a_loss,
        checkpointed,
        with_dropout,
        sigmoid_attention,
        pairwise_distances,
        contrastive,
    )
}
