"""What `autopar.extend` offers: passes, rules and reshard functions."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.extend import (
    InsertionPoint,
    ReshardFunction,
    Rule,
    factors,
    program_text,
    register_rule,
    rewrite,
)
from autopar.resharding import search
from autopar.rules import registry
from tests.oracle import assert_same, normal, traffic

MESH = ap.make_mesh(tp=2)
X, W = normal(4, 6), normal(6, 6)


def model(x, w):
    return jnp.sin(x) @ w + 1


def with_pass(edit):
    return ap.parallelize(model, MESH, passes=[edit])


def test_a_point_steps_between_ops_and_not_past_the_ends():
    def inspect(program):
        point = InsertionPoint(program)
        assert [point.op.name, point.next().op.name, point.next().next().op.name] == [
            "sin",
            "dot_general",
            "add",
        ]
        assert point.next().previous() == point == InsertionPoint.at(program, program.ops[0])
        for step in point.previous, point.next().next().next:
            with pytest.raises(ap.ProgramError, match="the program has 3"):
                step()
        text = program_text(program)
        assert point.replace(jnp.cos) is not program and program_text(program) == text
        return point.erase(*point.op.inputs)

    assert_same(with_pass(inspect)(X, W), X @ W + 1)


def test_replace_keeps_the_name_and_line():
    def to_cosine(program):
        edited = InsertionPoint(program, 1).replace(lambda x, w: jnp.cos(x) @ w)
        assert {(op.source, op.struct_name) for op in edited.ops[1:3]} == {
            (program.ops[1].source, program.ops[1].struct_name)
        }
        return edited

    assert_same(with_pass(to_cosine)(X, W), jnp.cos(jnp.sin(X)) @ W + 1)


def test_a_pass_can_insert_an_annotation():
    def split_weight(program):
        point = InsertionPoint(program, 1)
        return point.insert(lambda w: ap.shard_tensor(w, MESH, P("tp")), point.op.inputs[1])

    step = with_pass(split_weight)
    ap.check(step, X, W)
    assert traffic(step.plan(X, W)) == {("all_reduce", "tp"): 1}


def test_rewrite_reaches_into_regions_and_check_sees_the_change():
    def swap(op, builder):
        return builder.call_all(jnp.cos, op.inputs) if op.name == "sin" else None

    step = ap.parallelize(lambda x: lax.map(jnp.sin, x), MESH, passes=[lambda p: rewrite(p, swap)])
    assert_same(step(X), jnp.cos(X))
    with pytest.raises(ap.MismatchError):
        ap.check(step, X)


@pytest.mark.parametrize(
    ("edit", "match"),
    [
        (lambda p: InsertionPoint(p).erase(), "dot_general uses operand 0 before it is defined"),
        (
            lambda p: InsertionPoint(p).replace(jnp.sum),
            r"py:\d+: What replaces sin must have the types",
        ),
        (lambda p: InsertionPoint(p).insert(jnp.cos, p.outputs[0]), "before it is defined"),
        (lambda p: p.replace(ops=p.ops[::-1]), "The pass <lambda> broke the program"),
        (lambda p: p.replace(outputs=()), "its outputs must have the types"),
        (lambda p: None, "must return a Program"),
    ],
)
def test_bad_edits(edit, match):
    with pytest.raises(ap.ProgramError, match=match):
        with_pass(edit).plan(X, W)


def test_a_registered_reshard_function_is_chosen_and_run(monkeypatch, request):
    monkeypatch.setattr(search, "_registry", list(search._registry))
    request.addfinalizer(search.find_moves.cache_clear)
    partial, whole = (
        ap.TensorDistAttr(MESH, [None, None], ["tp"]),
        ap.TensorDistAttr(MESH, [None, None]),
    )

    @ap.register_reshard_func
    class SwapAndAdd(ReshardFunction):
        name = "swap_and_add"

        def is_suitable(self, src, dst):
            return (src, dst) == (partial, whole)

        def cost(self, src, dst, shape):
            return shape[0] * shape[1]

        def lower(self, x, src, dst, shape):
            return x + lax.ppermute(x, "tp", [(0, 1), (1, 0)])

    assert ap.choose_reshard_func(partial, whole).name == "swap_and_add"
    step = ap.parallelize(
        model, MESH, shardings={"x": P(None, "tp"), "w": P("tp")}, batch_argnums=0
    )
    assert_same(step(X, W), jax.jit(model)(X, W))
    assert traffic(step.plan(X, W)) == {("swap_and_add", "tp"): 1}
    with pytest.raises(ap.ArgumentError, match="ReshardFunction"):
        ap.register_reshard_func(len)

    SwapAndAdd.lower = lambda self, x, src, dst, shape: x[:1]
    step = ap.parallelize(model, MESH, shardings={"w": P("tp")})
    with pytest.raises(ap.ProgramError, match="swap_and_add must give a piece of shape"):
        step(X, W)


def test_a_registered_rule_splits_a_primitive_that_ran_whole(monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    primitive = jax.extend.core.Primitive("my_softmax")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(jax.nn.softmax, multiple_results=False))

    def run():
        step = ap.parallelize(lambda x: primitive.bind(x), MESH, shardings={"x": P("tp")})
        assert_same(step(X), jax.nn.softmax(X))
        return [found.name for found in step.plan(X).fallbacks], traffic(step.plan(X))

    assert run() == (["my_softmax"], {("all_gather", "tp"): 1})

    @register_rule("my_softmax")
    def rule(op):
        dims = [*factors(op.inputs[0].shape[:-1]), None]
        return Rule([dims], [dims])

    assert run() == ([], {})
