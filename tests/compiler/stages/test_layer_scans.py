"""A scan over layers is split among the stages."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import (
    assert_exact,
    assert_same,
    bytes_on,
    gradient_step,
    local_shapes,
    mlp,
    mlp_apply,
    normal,
    parallel,
    training,
)


def problem(depth, batch=16):
    layers, data = mlp(depth, batch=batch)
    stack = jax.tree.map(lambda *xs: jnp.stack(xs), *layers)
    return ap.gather({"layers": stack, "head": normal(16, 4) / 4}), data


def loss_fn(params, batch, wrap=lambda fn: fn, reverse=False):
    def block(x, layer_and_key):
        layer, key = layer_and_key
        x = x + mlp_apply([layer], x) * jax.random.bernoulli(key, 0.8, x.shape) * (batch["y"] > -1)
        return x, jnp.square(x).mean()

    keys = jax.random.split(jax.random.key(0), len(params["layers"]["w"]))
    x, penalties = lax.scan(wrap(block), batch["x"], (params["layers"], keys), reverse=reverse)
    return jnp.mean((x @ params["head"]) ** 2) + 0.01 * penalties.sum()


ADAM = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.01, 0, 9)))


def train(tx, depth, micro=2, loss=loss_fn, **options):
    """Checks two training steps against one device. Returns the state and the plan."""
    fn, (params, batch) = training(tx, loss), problem(depth)
    step = parallel(fn, micro, donate=(0, 1), **options)
    ours = theirs = params, ap.gather(tx.init(params))
    for _ in range(2):
        ours, theirs = step(*ours[:2], batch), jax.jit(fn)(*theirs[:2], batch)
        assert_same(ours, theirs)
    return ours[:2], step.plan(*ours[:2], batch)


@pytest.mark.parametrize("micro", [1, 4])
@pytest.mark.wide(2)
def test_even_cuts_leave_each_layer_where_it_is_stored(micro):
    (params, opt_state), plan = train(ADAM, 8, micro, pp=4)
    stacks = [leaf for leaf in jax.tree.leaves((params, opt_state)) if leaf.shape[:1] == (8,)]
    assert len(stacks) == 6 and all(leaf.sharding.spec[0] == "pp" for leaf in stacks)
    assert not any(
        shape[:1] == (8,) and len(shape) == 3 for shape in local_shapes(plan.program(1).jaxpr)
    )
    assert {c.kind for c in plan.collectives if c.bytes > 8} == {"send"}
    assert max(c.bytes for c in plan.collectives) == 16 // micro * 16 * 4


@pytest.mark.parametrize(
    ("depth", "options"),
    [(7, {"pp": 4}), (8, {"pp": 2, "mode": "ZBVPP", "options": {"vpp_degree": 2}})],
)
@pytest.mark.wide(2)
def test_other_cuts_exchange_the_stack_once_per_step(depth, options):
    (params, _), plan = train(ADAM, depth, **options)
    assert bytes_on(0, params["layers"]) * options["pp"] == sum(
        leaf.nbytes for leaf in jax.tree.leaves(params["layers"])
    )
    once = [c.kind for c in plan.collectives if c.times == 1 and c.bytes > 32]
    assert once == ["all_to_all"] * 4
    small = parallel(gradient_step(loss_fn), 2, **options).plan(*problem(depth, batch=2))
    assert "bytes of their weights per step" in " ".join(small.warnings)


@pytest.mark.parametrize(
    ("tx", "depth"),
    [(optax.lamb(1e-2), 4), (optax.adafactor(1e-2, min_dim_size_to_factor=8), 5)],
    ids=["lamb", "adafactor"],
)
@pytest.mark.wide(2)
def test_with_remat_fsdp_tp_and_optimizers_that_see_whole_leaves(tx, depth):
    loss = functools.partial(loss_fn, wrap=jax.checkpoint)
    shardings = {"params.layers.w": P(None, None, "tp")}
    (params, _), _ = train(tx, depth, loss=loss, shardings=shardings, pp=2, fsdp=2, tp=2)
    assert 8 * bytes_on(0, params["layers"]["w"]) == params["layers"]["w"].nbytes


def test_in_reverse_and_without_donation():
    fn, (params, batch) = gradient_step(functools.partial(loss_fn, reverse=True)), problem(4)
    assert_exact(fn, params, batch, micro=2, pp=2, dp=2)
    step = parallel(gradient_step(loss_fn), pp=2)
    params, _ = step.place(params, batch)
    assert_same(step(params, batch), step(params, batch))


def test_nnx_layers_with_dropout():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.dropout = nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def create():
        model = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 4))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def step(model, optimizer, batch):
        forward = nnx.scan(
            nnx.remat(lambda x, block: x + block.dropout(jnp.tanh(block.linear(x)))),
            in_axes=(nnx.Carry, 0),
            out_axes=nnx.Carry,
        )
        loss, grads = nnx.value_and_grad(lambda m: jnp.square(forward(batch, m)).mean())(model)
        optimizer.update(model, grads)
        return loss

    ours, theirs, batch = create(), create(), normal(8, 16)
    steps = parallel(step, 2, pp=2, dp=2), nnx.jit(step)
    for _ in range(2):
        assert_same(steps[0](*ours, batch), steps[1](*theirs, batch))
    assert_same(nnx.state(ours[0]), nnx.state(theirs[0]))
    assert ours[0].linear.kernel[...].addressable_shards[0].data.shape == (2, 16, 16)


def test_a_cast_in_the_body_stacks_no_copy_of_the_weights():
    def loss(stack, batch):
        def block(x, w):
            return jnp.tanh(x @ w.astype(jnp.bfloat16)), None

        return lax.scan(block, batch.astype(jnp.bfloat16), stack)[0].astype(float).sum()

    executables = parallel(gradient_step(loss), 2, pp=2).compile(normal(4, 16, 16), normal(4, 16))
    assert max(x.size for x in executables["stage0.forward"].out_info) == 2 * 2 * 16


def test_a_checkpoint_around_the_whole_scan():
    fn, args = gradient_step(jax.checkpoint(loss_fn)), problem(8)
    plan = assert_exact(fn, *args, micro=2, pp=4)
    for rank in range(4):
        lengths = [op.params["length"] for op in plan.program(rank).ops if op.name == "scan"]
        assert set(lengths) == {2} and len(lengths) == 3
    assert max(c.bytes for c in plan.collectives) == 8 * 16 * 4


def test_stacks_are_born_on_their_stages():
    def create():
        params = jax.tree.map(lambda x: jax.random.normal(jax.random.key(0), x.shape), shapes)
        return params, ADAM.init(params)

    shapes, batch = problem(4)
    state = parallel(training(ADAM, loss_fn), 2, pp=2, fsdp=2).init(create, batch)
    assert_same(state, jax.jit(create)())
    assert state[0]["layers"]["w"].sharding.spec == P("pp", "fsdp", None)


BODIES = {
    "exp": lambda x, w: x @ jnp.exp(w) / 16,
    "normalised": lambda x, w: x @ (w / jnp.linalg.norm(w, axis=0)),
    "merged adapter": lambda x, w: x @ (w + w[:, :2] @ w[:2]),
    "row": lambda x, w: x @ w + w[0],
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.wide(2)
def test_work_on_a_weight_in_the_body(name):
    def loss(params, batch):
        def block(carry, w):
            return (jnp.tanh(BODIES[name](carry[0], w)), carry[1] + jnp.square(w).sum()), None

        x, penalty = lax.scan(block, (batch["x"], 0.0), params["layers"]["w"])[0]
        return jnp.square(x).mean() + 0.01 * penalty

    assert_exact(gradient_step(loss), *problem(4), micro=2, pp=2, dp=2)


def test_layers_that_a_loop_looks_up():
    def loss(params, batch):
        stack = params["layers"]["w"]
        return lax.fori_loop(0, 4, lambda i, x: jnp.tanh(x @ stack[i]), batch["x"]).sum()

    assert_exact(gradient_step(loss), *problem(4), micro=2, dp=2)


def test_metrics_of_each_layer():
    def loss(params, batch):
        def block(x, layer):
            x = mlp_apply([layer], x)
            return x, (x.max(), jnp.linalg.norm(x), x.std(), x.mean(0))

        x, metrics = lax.scan(block, batch["x"], params["layers"])
        return jnp.square(x).mean(), metrics

    plan = assert_exact(gradient_step(loss, has_aux=True), *problem(4), micro=2, pp=2, dp=2)
    assert plan.layouts["params.layers.w"].spec[0] == "pp"
