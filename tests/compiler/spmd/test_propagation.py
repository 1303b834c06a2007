import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

from tests.oracle import (
    assert_exact,
    assert_same,
    gradient_step,
    mlp,
    mlp_apply,
    normal,
    parallel,
    sgd_step,
    traffic,
)

X, UP, DOWN, BIAS = normal(8, 6), normal(6, 12), normal(12, 6), normal(12)


def test_one_pattern_lays_out_a_whole_block():
    def block(x, up, bias, down):
        return jnp.tanh(x @ up + bias) @ down + 1

    plan = assert_exact(block, X, UP, BIAS, DOWN, shardings={"up": P(None, "tp")}, tp=2)
    assert [str(attr) for attr in plan.layouts.values()] == ["[-, -]", "[-, tp]", "[tp]", "[tp, -]"]
    assert traffic(plan) == {("all_reduce", "tp"): 1}


def test_partial_sums_are_added_before_they_are_reduced():
    def fn(h, down):
        return (h @ down).T * 2 - (jnp.sin(h) @ down).T

    plan = assert_exact(fn, X @ UP, DOWN, shardings={"down": P("tp")}, tp=4)
    assert traffic(plan) == {("all_reduce", "tp"): 1}


def test_a_partial_sum_is_reduced_before_it_is_rounded():
    def fn(batch):
        return batch.sum().astype(jnp.bfloat16)

    assert_exact(fn, np.array([1000.25, -1000], np.float32), rtol=0, dp=2)


def test_a_scan_reduces_its_weight_gradient_once():
    def loss(w, batch):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), batch, length=5)[0].sum()

    plan = assert_exact(gradient_step(loss), normal(6, 6) / 2, X, dp=4)
    assert traffic(plan) == {("all_reduce", "dp"): 2}


def test_a_split_vocabulary_that_does_not_divide_is_never_gathered():
    def loss(table, batch):
        logits = jnp.tanh(table[batch]) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[::-1]).mean()

    tokens, shardings = np.array([0, 10, 3, 7, 9, 1]), {"params": P("tp")}
    plan = assert_exact(gradient_step(loss), normal(11, 8), tokens, shardings=shardings, tp=4)
    assert plan.layouts["params"].spec == P(None, "tp")
    assert not traffic(plan)["all_gather", "tp"]


def test_a_constant_is_not_split_just_to_be_gathered():
    def fn(x):
        ones = jnp.ones(x.shape)
        return x * ones, jnp.sort(ones, axis=0)

    assert not traffic(assert_exact(fn, X, shardings={"x": P("tp")}, tp=2))


def test_an_op_without_a_rule_runs_whole_and_the_split_resumes():
    flip = Primitive("flip_rows")
    flip.def_abstract_eval(lambda x: x)
    mlir.register_lowering(flip, mlir.lower_fun(lambda x: x[::-1], multiple_results=False))

    plan = assert_exact(lambda w, batch: flip.bind(batch) @ w, UP, X, dp=2)
    (fallback,) = plan.fallbacks
    assert fallback.name == "flip_rows" and "test_propagation.py:" in fallback.source
    assert plan.out_shardings.spec == P("dp", None) and "flip_rows has no rule" in str(plan)


def test_the_compiler_adds_no_collectives_of_its_own():
    step, args = parallel(sgd_step, 4, dp=2), mlp()
    texts = {name: compiled.as_text() for name, compiled in step.compile(*args).items()}
    for name, text in texts.items():
        assert ("all-reduce" in text) == (name == "stage0.update")
        assert not any(kind in text for kind in ("all-gather", "all-to-all", "collective-permute"))
    assert traffic(step.plan(*args)) == {("all_reduce", "dp"): len(jax.tree.leaves(args[0])) + 1}


def test_a_partial_sum_is_reduced_before_it_is_divided_by_zero():
    batch = np.array([1, 0], np.float32)
    assert_exact(lambda d, batch: jnp.minimum(batch.sum() / d, 5), 0.0, batch, dp=2)


@pytest.mark.parametrize("axes", [{"dp": 2}, {"fsdp": 2}, {"dp": 2, "fsdp": 2}], ids=str)
def test_an_open_constraint_wins_the_dimension_that_the_batch_reached_first(axes):
    def loss_fn(params, batch):
        h = mlp_apply(params[:2], batch["x"])
        h = lax.with_sharding_constraint(h, P("tp", P.UNCONSTRAINED))
        return jnp.mean(mlp_apply(params[2:], h) ** 2)

    step, args = parallel(gradient_step(loss_fn), tp=2, **axes), mlp()
    plain = gradient_step(lambda params, batch: jnp.mean(mlp_apply(params, batch["x"]) ** 2))
    assert_same(step(*args), jax.jit(plain)(*args))
    constrained = [op for op in step.plan(*args).program(0).ops if op.name == "annotate"]
    assert constrained and all(op.dist.results[0].dims_mapping[0][0] == "tp" for op in constrained)


@pytest.mark.filterwarnings("ignore:.*matmuls stay whole")
def test_a_weight_keeps_its_own_axis_on_the_dimension_that_fsdp_reached_first():
    def loss_fn(w, batch, pin=lambda x: x):
        return jnp.mean(jnp.tanh(pin(batch) @ w) ** 2)

    def pinned(w, batch):
        return loss_fn(w, batch, lambda x: lax.with_sharding_constraint(x, P(None, "fsdp")))

    args = normal(8, 3), normal(4, 8)
    step = parallel(gradient_step(pinned), shardings={"params": P("tp")}, tp=2, fsdp=2)
    assert_same(step(*args), jax.jit(gradient_step(loss_fn))(*args))
    assert step.place(*args)[0].sharding.spec[0] == ("tp", "fsdp")
