"""A dropless layer is split with no global sort, and under `ep` only its tokens move."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autopar as ap
from autopar.compiler.experts import routing
from models.moe import MoE, MoEConfig
from tests.compiler.experts import layers
from tests.compiler.experts.layers import EXPERTS, SPELLINGS, WIDTH, K, by_inverse, loss_of
from tests.oracle import assert_exact, assert_same, gradient_step, normal, parallel, traffic

EVEN = [layers.weights(0), layers.weights(1)]
SKEWED = [*map(layers.skewed, EVEN)]
X = normal(16, 6, WIDTH)


def assert_local(plan):
    """No sort, ragged dot or gather of tokens is left outside the experts' own calls."""
    assert not {"sort", "ragged_dot_general"} & {op.name for op in plan._execution.program.walk()}
    assert "interact" not in str(plan)
    assert not [x for x in plan.collectives if x.kind == "all_gather" and "fsdp" not in x.axes]


@pytest.mark.parametrize("layout", [{"pp": 2, "dp": 2, "micro": 2}, {"ep": 4}], ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.wide(8)
def test_each_spelling_is_split(name, layout):
    fn, step = (fn := gradient_step(loss_of(SPELLINGS[name]))), parallel(fn, **layout)
    for params in EVEN, SKEWED:
        assert_same(step(params, X), jax.jit(fn)(params, X))
    assert_local(step.plan(EVEN, X))


@pytest.mark.parametrize(
    "layout",
    [
        {"fsdp": 4, "micro": 2},
        {"ep": 2, "tp": 2, "fsdp": 2},
        {"pp": 2, "dp": 2, "ep": 2, "micro": 2},
        {"pp": 2, "ep": 4, "micro": 2, "options": {"executor": "single_program"}},
        {"pp": 2, "ep": 2, "micro": 4, "mode": "ZBH1"},
        {"cp": 2, "ep": 4},
        {"ep": 4, "dp": 2},
    ],
    ids=str,
)
@pytest.mark.wide(6)
def test_it_combines_with_the_other_axes(layout):
    fn = gradient_step(loss_of(by_inverse))
    shardings = {"*.up": jax.P("ep", None, "tp"), "*.gate": jax.P("ep", None, "tp")}
    shardings["*.down"] = jax.P("ep", "tp")
    step = parallel(fn, shardings=shardings if "tp" in layout else None, **layout)
    for params in EVEN, SKEWED:
        assert_same(step(params, X), jax.jit(fn)(params, X))
    plan = step.plan(EVEN, X)
    assert_local(plan)
    assert "ep" not in layout or plan.layouts["params.0.up"].dims_mapping[0][0] == "ep"


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable, "no checkpoint"])
@pytest.mark.wide(6)
def test_in_checkpoints_and_scans(policy, is_scanned):
    def wrap(layer):
        return layer if isinstance(policy, str) else jax.checkpoint(layer, policy=policy)

    params = jax.tree.map(lambda *xs: np.stack(xs), *SKEWED) if is_scanned else SKEWED
    fn = gradient_step(loss_of(layers.by_scatter_add, wrap, is_scanned))
    plan = assert_exact(fn, params, X, pp=2, ep=2, micro=2)
    assert_local(plan)
    assert traffic(plan)["all_to_all", "ep"]


def spoilt(change):
    """A layer in which the sort matters, so it must stay."""

    def layer(w, x):
        gates, chosen = layers.route(w, x)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=EXPERTS)
        parts = {"rows": x[order // K], "sizes": sizes, "back": jnp.argsort(order), "order": order}
        parts |= change(**parts)
        rows = layers.swiglu(w, parts["rows"], parts["sizes"])[parts["back"]]
        return (rows.reshape(len(x), K, -1) * gates[..., None]).sum(1)

    return layer


SPOILERS = {
    "a capacity": lambda sizes, **_: {"sizes": sizes.clip(0, 20)},
    "other sizes": lambda sizes, **_: {"sizes": sizes[::-1]},
    "the wrong way back": lambda order, **_: {"back": order},
    "a shifted way back": lambda back, **_: {"back": jnp.roll(back, 1) // 2},
    "neighbours": lambda rows, **_: {"rows": rows + jnp.roll(rows, 1, 0)},
    "positions": lambda rows, **_: {"rows": rows * jnp.linspace(0, 1, len(rows))[:, None]},
    "noise": lambda rows, **_: {"rows": rows * jax.random.uniform(jax.random.key(0), rows.shape)},
    "the first rows": lambda rows, back, **_: {"back": jnp.where(back < 50, back, 0)},
}


@pytest.mark.parametrize("name", SPOILERS)
@pytest.mark.wide(4)
def test_a_sort_that_matters_stays(name):
    plan = assert_exact(gradient_step(loss_of(spoilt(SPOILERS[name]))), EVEN[:1], X, dp=2)
    assert "sort" in {op.name for op in plan._execution.program.ops}
    assert any("sorts the whole batch" in text for text in plan.warnings)


def test_an_accelerator_sends_only_the_real_rows(monkeypatch):
    def emulated(x, out, offsets, sent, theirs, received, *, axis_name):
        """What `ragged_all_to_all` is documented to do, which XLA:CPU lacks."""
        me = lax.axis_index(axis_name)
        sources = zip(
            *(lax.all_gather(a, axis_name) for a in (x, offsets, sent, theirs)), strict=True
        )
        for source, (rows, starts, sizes, targets) in enumerate(sources):
            at = jnp.arange(len(out)) - targets[me]
            is_real = (at >= 0) & (at < sizes[me]) & (sizes[me] == received[source])
            out = jnp.where(is_real[:, None], rows[starts[me] + at], out)
        return out

    def ragged_on_cpu(*args, cpu, default, choose=lax.platform_dependent):
        return choose(*args, cpu=default if default.__name__ == "ragged" else cpu, default=default)

    def step():
        return ap.parallelize(fn, ap.make_mesh(ep=4), strategy={"auto": {"hardware": "h100"}})

    fn = gradient_step(loss_of(by_inverse))
    assert "ragged_all_to_all" in str(step().plan(EVEN, X).program(0).jaxpr)
    monkeypatch.setattr(lax, "ragged_all_to_all", emulated)
    monkeypatch.setattr(lax, "platform_dependent", ragged_on_cpu)
    for params in EVEN, SKEWED:
        assert_same(step()(params, X), jax.jit(fn)(params, X))


@pytest.mark.parametrize(("hardware", "is_ragged"), [("h100", False), ("tpu-v5p", True)])
def test_gpus_in_several_processes_pad_their_rows(monkeypatch, hardware, is_ragged):
    monkeypatch.setattr("autopar.compiler.exchanges.is_distributed", lambda: True)
    strategy = {"auto": {"hardware": hardware}}
    step = ap.parallelize(loss_of(by_inverse), ap.make_mesh(ep=4), strategy=strategy)
    assert ("ragged_all_to_all" in str(step.plan(EVEN, X).program(0).jaxpr)) == is_ragged


def test_the_model_with_a_shared_expert_and_a_balance_loss():
    model = MoE(MoEConfig(32, 16, 2, 2, 24, 4, dropless=True, shared_hidden=8))
    tokens = np.random.default_rng(0).integers(32, size=(8, 6))
    params = jax.tree.map(
        lambda w: 9 * w if w.ndim > 1 else w, model.init(jax.random.key(0), tokens)
    )

    def loss_fn(params, batch):
        logits, balance = model.apply(params, batch)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch).mean() + balance

    plan = assert_exact(gradient_step(loss_fn), params, tokens, pp=2, ep=2, micro=2)
    assert "Examples interact" in str(plan) and traffic(plan)["all_to_all", "ep"]


def test_the_tokens_move_and_the_experts_stay():
    model = MoE(MoEConfig(256, 1024, 2, 8, 2048, 64, dropless=True))
    tokens = jax.ShapeDtypeStruct((8, 512), np.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    fn = gradient_step(lambda params, batch: (model.apply(params, batch)[0] ** 2).mean())
    plan = parallel(fn, ep=8).plan(params, tokens)
    assert sum(x.bytes * x.times for x in plan.collectives) < 128 << 20


def test_no_lookup_still_promises_sorted_indices():
    def layer(w, x):
        experts = jnp.sort(layers.route(w, x)[1].ravel())
        shifts = w["shift"].at[experts].get(indices_are_sorted=True)
        return by_inverse(w, x) + (shifts**2).mean()

    plan = assert_exact(gradient_step(loss_of(layer)), EVEN, X, dp=2)
    assert_local(plan)
    assert not any(op.params.get("indices_are_sorted") for op in plan._execution.program.walk())


def test_an_export_that_is_planned_for_accelerators(tmp_path):
    fn, strategy = loss_of(by_inverse), {"auto": {"hardware": "h100"}}
    step = ap.parallelize(fn, ap.make_mesh(ep=4), strategy=strategy)
    ap.export(step, EVEN, X, path=tmp_path / "moe")
    assert_same(ap.load_exported(tmp_path / "moe")(SKEWED, X), jax.jit(fn)(SKEWED, X))


@pytest.mark.parametrize("name", ["by_inverse", "with_biases"])
def test_a_kernel_may_give_the_padding_to_the_last_expert(name, monkeypatch):
    """XLA tells cuDNN only where each group starts."""

    def bind(op, operands):
        if op.name == "ragged_dot_general":
            *arrays, sizes = operands
            (ragged,) = op.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
            operands = [*arrays, sizes.at[-1].add(arrays[0].shape[ragged] - sizes.sum())]
        return original(op, operands)

    original = routing.bind
    monkeypatch.setattr(routing, "bind", bind)
    assert_exact(gradient_step(loss_of(SPELLINGS[name])), EVEN, X, ep=4)


def test_a_constant_selector_past_the_last_case_takes_the_last():
    fn = loss_of(lambda w, x: by_inverse(w, x) * lax.select_n(jnp.int32(2), 1.0, 2.0))
    assert_exact(fn, EVEN[:1], X, ep=2)
