import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from models.resnet import ResNet, ResNetConfig
from models.vit import ViT, ViTConfig

IMAGES = np.random.default_rng(0).normal(1, 1, (4, 16, 16, 3)).astype(np.float32)
VIT = ViTConfig(image_size=16, patch_size=8, width=8, depth=1, heads=2, classes=5)
RESNET = ResNetConfig(stage_sizes=(1, 1), width=4, classes=5)


def random_like(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda s: rng.normal(0, 0.3, s.shape).astype(s.dtype), shapes)


def test_vit_knows_where_a_patch_is_only_from_its_position_embedding():
    graph, shapes = nnx.split(nnx.eval_shape(lambda: ViT(VIT, rngs=nnx.Rngs(0))))
    model = nnx.merge(graph, random_like(shapes))
    apply = nnx.jit(lambda model, images: model(images))
    swapped = np.roll(IMAGES, VIT.patch_size, axis=1)
    assert np.abs(apply(model, IMAGES) - apply(model, swapped)).max() > 1e-4
    model.positions.set_value(np.zeros((5, 8), np.float32))
    np.testing.assert_allclose(apply(model, IMAGES), apply(model, swapped), atol=1e-6)


def test_vit_refuses_images_of_another_shape():
    with pytest.raises(ValueError, match=r"takes \(batch, 16, 16, 3\)"):
        nnx.eval_shape(lambda: ViT(VIT, rngs=nnx.Rngs(0))(IMAGES.transpose(0, 3, 1, 2)))


def test_resnet_tracks_batch_statistics_and_evaluates_with_them():
    model = ResNet(RESNET)
    shapes = jax.eval_shape(model.init, jax.random.key(0), IMAGES)
    old = jax.tree.map(lambda s: np.ones(s.shape, s.dtype), shapes["batch_stats"])
    variables = {"params": random_like(shapes["params"]), "batch_stats": old}
    train = jax.jit(
        lambda v: model.apply(
            v, IMAGES, train=True, mutable=["batch_stats"], capture_intermediates=True
        )
    )
    logits, updates = train(variables)
    new = updates["batch_stats"]
    stem = np.asarray(updates["intermediates"]["stem_conv"]["__call__"][0]).reshape(-1, 4)
    np.testing.assert_allclose(new["stem_norm"]["mean"], 0.9 + 0.1 * stem.mean(0), rtol=1e-5)
    np.testing.assert_allclose(new["stem_norm"]["var"], 0.9 + 0.1 * stem.var(0), rtol=1e-5)

    # Given this batch's own statistics, one image alone gets the logits it got in training.
    stats = jax.tree.map(lambda moved: (np.asarray(moved) - 0.9) / 0.1, new)
    alone = jax.jit(model.apply)({**variables, "batch_stats": stats}, IMAGES[:1])
    np.testing.assert_allclose(alone, logits[:1], atol=1e-4)


def test_logits_are_float32_in_bfloat16():
    vit = dataclasses.replace(VIT, dtype=jnp.bfloat16)
    resnet = ResNet(dataclasses.replace(RESNET, dtype=jnp.bfloat16))
    for logits in (
        nnx.eval_shape(lambda: ViT(vit, rngs=nnx.Rngs(0))(IMAGES)),
        jax.eval_shape(resnet.init_with_output, jax.random.key(0), IMAGES)[0],
    ):
        assert (logits.shape, logits.dtype) == ((4, 5), jnp.float32)


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [(VIT, "patch_size", 5), (VIT, "heads", 3), (VIT, "depth", 0), (RESNET, "stage_sizes", ())],
)
def test_bad_sizes_are_refused(config, name, value):
    with pytest.raises(ValueError, match=f"{name}="):
        dataclasses.replace(config, **{name: value})
