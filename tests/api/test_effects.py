"""Refs, prints, callbacks and runtime checks inside a step."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import assert_same, gradient_step, mlp, mlp_loss, normal, parallel

PARAMS, BATCH = mlp()
LAYOUTS = [
    {"fsdp": 4},
    {"pp": 2, "dp": 2, "micro": 2},
    {"pp": 2, "micro": 2, "options": {"executor": "single_program"}},
]


def refs(tree):
    return jax.tree.map(lambda x: jax.new_ref(jnp.array(x)), tree)


def read(tree):
    return jax.tree.map(lambda ref: ref[...], tree)


def update(params, batch):
    loss, grads = jax.value_and_grad(mlp_loss)(read(params), batch)
    jax.tree.map(lambda ref, g: jax.ref.addupdate(ref, ..., -0.1 * g), params, grads)
    return loss


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("is_closed_over", [False, True])
@pytest.mark.wide(2)
def test_state_in_refs(layout, is_closed_over):
    def trained(transform):
        state = refs(PARAMS)
        step = transform(lambda params, batch: update(params or state, batch))
        return [step(None if is_closed_over else state, BATCH) for _ in range(3)], read(state)

    assert_same(trained(lambda fn: parallel(fn, **layout)), trained(jax.jit))


def test_check_and_place_leave_refs_as_they_are():
    state, step = refs(PARAMS), parallel(update, 2, pp=2)
    assert max(ap.check(step, state, BATCH).values()) < 1e-5
    assert step.place(state, BATCH)[0][0]["w"] is state[0]["w"]
    assert_same(read(state), PARAMS, rtol=0)


def indexed(ref, other, batch, i):
    ref[1:3] += batch[:2]
    ref.at[0][1::2] = batch[0, :2]
    old = jax.ref.swap(ref, (jax.ds(i, 2), 3), batch[:2, 0])
    ref[jnp.array([3, 0]), :2] = other[:2, :2]
    return old, ref[i]


def scanned(ref, other, batch, i):
    def body(total, xs):
        row, x = xs
        row[...] += x * total
        ref[i] += row[...]
        return total + ref[...].sum() / 100, ref[0]

    return lax.scan(body, 1.0, (other, batch), reverse=True)


def branched(ref, other, batch, i):
    def write(which):
        which[i] = batch[0]
        return which[...].sum()

    return [
        lax.switch(i + n, [lambda: 0.0, lambda: write(ref), lambda: write(other)])
        for n in (-1, 0, 1)
    ]


def looped(ref, other, batch, i):
    def body(count):
        ref[...] += jnp.abs(batch) * other[0, 0] ** 2 + 1
        return count + 1

    return lax.while_loop(lambda _: ref[...].sum() < 100, body, i)


def copied(ref, other, batch, i):
    copies = [jax.new_ref(x) for x in (ref[...], batch)]
    for copy in copies:
        copy[i] += other[i]
    return read(copies)


def repeated(ref, other, batch, i):
    rows = jnp.array([1, 3, 1, 1])
    jax.ref.addupdate(ref, rows, batch)
    other[i + 9] = batch[0]
    return jax.grad(lambda w: (jax.new_ref(w)[rows] * batch).sum())(batch)


def mapped(ref, other, batch, i):
    def each(row, count):
        lax.fori_loop(0, count, lambda _, __: jax.ref.addupdate(row, ..., batch[0]), None)

    return jax.vmap(each)(ref, jnp.arange(4) * i)


def inside(ref, other, batch, i):
    def loss(w):
        total = jax.new_ref(jnp.zeros(4))
        lax.fori_loop(
            0, 4, lambda j, _: jax.ref.addupdate(total, ..., jnp.sin(w[j] * batch[j])), None
        )
        return (jax.freeze(total) ** 2).sum()

    return jax.value_and_grad(loss)(ref[...])


@pytest.mark.parametrize(
    "fn", [indexed, scanned, branched, looped, copied, repeated, mapped, inside]
)
def test_uses_of_refs(fn):
    def run(transform):
        state = refs([normal(4, 4, seed=1), normal(4, 4, seed=2)])
        return transform(fn)(*state, normal(4, 4), 1), read(state)

    found = run(lambda fn: parallel(fn, dp=2))
    # Under JAX 0.10, a jitted loop never ends if its predicate reads a ref that its body writes.
    with jax.disable_jit(fn is looped):
        assert_same(found, jax.tree.map(jnp.asarray, run(jax.jit)))


def noisy(heard):
    def say(name, *values):
        jax.debug.callback(
            lambda *xs: heard.append((name, *map(np.asarray, xs))), *values, ordered=True
        )

    def loss_fn(params, batch):
        x = batch["x"]
        say("start")
        for layer in params[:2]:
            x = jnp.tanh(x @ layer["w"])
            say("spread", x.std())

        def body(x, w):
            lax.cond(w.sum() > 0, lambda: say("row", x[-1]), lambda: say("other", w[0, 0], 7))
            return jnp.tanh(x @ w), None

        x, _ = lax.scan(body, x, jnp.stack([params[2]["w"], -params[2]["w"], params[3]["w"]]))
        say("whole", x)
        return (x**2).mean()

    def fn(params, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        lax.while_loop(lambda x: x < 40 * loss, lambda x: (say("trip", x), 3 * x)[1], loss)
        return loss, grads

    return fn


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.wide(4)
def test_callbacks_fire_once_in_order_with_one_devices_values(layout):
    ours, theirs = [], []
    for step in parallel(noisy(ours), **layout), jax.jit(noisy(theirs)):
        results = [step(PARAMS, BATCH) for _ in range(2)]
        jax.effects_barrier()
    assert_same(parallel(noisy([]), **layout)(PARAMS, BATCH), results[0])
    assert [x[0] for x in ours] == [x[0] for x in theirs] and len(ours) == 22
    assert_same([x[1:] for x in ours], [x[1:] for x in theirs])


def test_a_print_shows_once_and_check_prints_nothing(capsys):
    def fn(params, batch):
        loss, grads = jax.value_and_grad(mlp_loss)(params, batch)
        jax.debug.print("loss {:.3f} of {n}", loss, n=len(batch["x"]))
        return grads

    step = parallel(fn, 2, pp=2, dp=2)
    ap.check(step, PARAMS, BATCH), step(PARAMS, BATCH), jax.effects_barrier()
    assert capsys.readouterr().out == f"loss {mlp_loss(PARAMS, BATCH):.3f} of 16\n"


def test_a_long_while_says_that_it_dropped_prints():
    def fn(n):
        return lax.fori_loop(0, n, lambda i, _: jax.debug.callback(heard.append, i), None)

    heard = []
    with pytest.warns(UserWarning, match="made 1030 trips, but only the first 1024"):
        parallel(fn, dp=1)(1030), jax.effects_barrier()
    assert heard == [*range(1024)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_error_if_raises_at_its_line_and_couples_no_examples(layout):
    def loss_fn(params, batch):
        def each(x):
            x = jnp.tanh(x @ params[0]["w"])
            return eqx.error_if(x, jnp.isnan(x).any(), "not a number") @ params[1]["w"]

        return jax.vmap(each)(batch).mean()

    fn, x = gradient_step(loss_fn), BATCH["x"].copy()
    step = parallel(fn, **layout)
    assert_same(step(PARAMS, x), jax.jit(fn)(PARAMS, x))
    x[-1, 0] = np.nan
    with pytest.raises(eqx.EquinoxRuntimeError, match=r"test_effects.py:\d+: not a number$"):
        step(PARAMS, x)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_pure_callback_runs_whole(layout):
    def loss_fn(params, batch):
        ranks = jax.pure_callback(lambda y: np.sort(y, 0), batch["y"], batch["y"])
        return mlp_loss(params, batch | {"y": ranks})

    step = parallel(gradient_step(loss_fn), **layout)
    assert_same(step(PARAMS, BATCH), jax.jit(gradient_step(loss_fn))(PARAMS, BATCH))
    assert [x.name for x in step.plan(PARAMS, BATCH).fallbacks] == ["pure_callback"]


def test_what_cannot_be_served_is_refused(tmp_path):
    def printing(batch):
        jax.debug.print("here")
        return batch

    x, mesh, ref = normal(4), ap.make_mesh(dp=2), jax.new_ref(jnp.ones(4))
    mapped = jax.shard_map(printing, mesh=mesh.to_jax(), in_specs=P("dp"), out_specs=P("dp"))
    refusals = {
        "the packed step cannot": lambda: parallel(printing, dp=2).pack(x),
        "prints.*an export": lambda: ap.export(printing, x, path=tmp_path / "a"),
        "jax.Ref, which an export": lambda: ap.export(
            lambda x: x + ref[...], x, path=tmp_path / "b"
        ),
        r"effects.py:\d+: this shard_map prints": lambda: parallel(
            lambda batch: mapped(batch), dp=2
        )(x),
        "passed twice": lambda: parallel(lambda a, b: a[...] + b[...])(ref, ref),
    }
    for message, run in refusals.items():
        with pytest.raises(ap.AutoparError, match=message):
            run()
