"""The three usual spellings of a step, trained with tied weights, clipping and AdamW."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_replicas_agree, assert_same, normal, parallel

BATCHES = np.random.default_rng(0).integers(0, 20, (4, 8, 6))
SHARDINGS = {"*up*kernel": P(None, "tp"), "*down*kernel": P("tp", None)}


def optimizer():
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 3e-2, 2, 10)
    return optax.chain(optax.clip_by_global_norm(0.05), optax.adamw(schedule, weight_decay=0.1))


def xent(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, ::-1]).mean()


def everywhere(fn, donate):
    return parallel(fn, 2, SHARDINGS, donate, pp=2, dp=2, tp=2)


def test_plain_pytrees():
    tx = optimizer()

    def loss_fn(params, batch):
        x = params["embed"][batch]
        for p in params["blocks"]:
            x += jnp.tanh(x @ p["up_kernel"]) @ p["down_kernel"]
        return xent(x @ params["embed"].T, batch)

    def train(params, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    blocks = [
        {"up_kernel": normal(8, 16, seed=i) / 3, "down_kernel": normal(16, 8, seed=i) / 4}
        for i in range(4)
    ]
    params = {"embed": normal(20, 8), "blocks": blocks}
    step, ours, theirs = everywhere(train, (0, 1)), *[(params, tx.init(params))] * 2
    for batch in BATCHES:
        *theirs, expected = jax.jit(train)(*theirs, batch)
        *ours, loss = step(*ours, batch)
        assert_same((ours, loss), (theirs, expected))

    def devices(array):
        return {device.id for device in array.devices()}

    adam = ours[1][1][0]
    for tree in ours[0], adam.mu, adam.nu:
        assert devices(tree["blocks"][0]["up_kernel"]) == {0, 1, 2, 3}
        assert devices(tree["blocks"][3]["up_kernel"]) == {4, 5, 6, 7}
        assert tree["blocks"][3]["up_kernel"].addressable_shards[0].data.shape == (8, 8)
    assert devices(ours[0]["embed"]) == set(range(8))
    assert devices(adam.mu["embed"]) == devices(adam.nu["embed"]) == {0, 1, 2, 3}


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(20, 8)
        x = embed(tokens)
        for i in range(2):
            h = nn.Dropout(0.1, deterministic=False)(nn.Dense(16, name=f"up{i}")(x))
            x += nn.Dense(8, name=f"down{i}")(nn.gelu(h))
        return embed.attend(x)


def test_linen_train_state_compiles_once():
    traces = []

    def train(state, batch, key):
        traces.append(None)
        rngs = {"dropout": jax.random.fold_in(key, state.step)}
        loss, grads = jax.value_and_grad(
            lambda params: xent(state.apply_fn({"params": params}, batch, rngs=rngs), batch)
        )(state.params)
        return state.apply_gradients(grads=grads), loss

    model, key = LinenModel(), jax.random.key(1)
    params = ap.gather(model.init(key, BATCHES[0])["params"])
    ours = theirs = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer())
    step, plain = everywhere(train, 0), jax.jit(train)
    for batch in BATCHES:
        theirs, expected = plain(theirs, batch, key)
        ours, loss = step(ours, batch, key)
        assert_same((ours, loss), (theirs, expected))
    assert len(traces) == 2


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 8, rngs=rngs)
        self.head = self.embed
        self.up = nnx.List([nnx.Linear(8, 16, rngs=rngs) for _ in range(2)])
        self.down = nnx.List([nnx.Linear(16, 8, rngs=rngs) for _ in range(2)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.frozen = nnx.Variable(jnp.full(8, 0.5))

    def __call__(self, tokens):
        x = self.embed(tokens)
        for up, down in zip(self.up, self.down, strict=True):
            x += down(nnx.gelu(self.dropout(up(x)))) * self.frozen[...]
        return self.head.attend(x)


def nnx_objects():
    model = NnxModel(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optimizer(), wrt=nnx.Param), nnx.metrics.Average()


def nnx_step(model, opt, metric, batch):
    loss, grads = nnx.value_and_grad(lambda model: xent(model(batch), batch))(model)
    opt.update(model, grads)
    metric.update(values=loss)
    return loss


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_nnx_objects_are_updated_in_place(donate):
    ours, theirs = nnx_objects(), nnx_objects()
    step, plain, kernel = everywhere(nnx_step, donate), nnx.jit(nnx_step), ours[0].up[0].kernel
    for batch in BATCHES:
        assert_same(step(*ours, batch), plain(*theirs, batch))
    assert_same(nnx.state(ours), nnx.state(theirs))
    assert ours[0].up[0].kernel is kernel and ours[0].head is ours[0].embed
    assert ours[1].step[...] == len(BATCHES)
    assert_replicas_agree(ours[0].embed.embedding.get_value())


def test_nnx_state_that_is_only_read_is_not_copied():
    model = nnx_objects()[0]
    model.eval()
    step = parallel(lambda model, batch: model(batch), 2, pp=2)
    assert step.place(model, BATCHES[0])[0] is model
    before = model.up[1].kernel.get_value()
    assert_same(step(model, BATCHES[0]), nnx.jit(lambda m, b: m(b))(ap.gather(model), BATCHES[0]))
    assert model.up[1].kernel.get_value() is before
    assert (
        step.plan(model, BATCHES[0]).in_shardings[0]["up"][1]["kernel"].get_value()
        == before.sharding
    )


def test_nnx_objects_can_grow_and_be_returned():
    def fn(model, batch):
        model.seen = nnx.Variable(batch.sum())
        return {"same": model, "new": nnx.Linear(2, 2, rngs=nnx.Rngs(0))}

    model = nnx_objects()[0]
    result = parallel(fn, dp=2)(model, BATCHES[0])
    assert result["same"] is model and model.seen[...] == BATCHES[0].sum()
    assert_same(nnx.state(result["new"]), nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0))))


def test_planning_and_checking_leave_nnx_objects_alone():
    objects = nnx_objects()
    before, step = ap.gather(nnx.state(objects)), everywhere(nnx_step, (0, 1))
    assert "model.up.1.kernel" in step.plan(*objects, BATCHES[0]).layouts
    assert "gradient of model.up.1.kernel" in ap.check(step, *objects, BATCHES[0])
    assert_same(nnx.state(objects), before, rtol=0)
