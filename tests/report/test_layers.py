"""Which ops count as layers in a plan's table of stages."""

import re

import jax
import numpy as np

from tests.oracle import gradient_step, normal, parallel


def test_an_embedding_is_a_layer_and_a_lookup_of_integers_is_not():
    def loss_fn(params, batch):
        with jax.named_scope("shuffle"):
            batch = batch[:, np.array([2, 0, 1])]
        with jax.named_scope("embed"):
            x = params[0][batch]
        with jax.named_scope("head"):
            return (x @ params[1]).sum()

    plan = parallel(gradient_step(loss_fn)).plan([normal(8, 8)] * 2, np.ones((4, 3), np.int32))
    assert re.search(r"B +embed, head$", str(plan), re.M)
