"""One property for all rules: under any layouts of its operands, an op gives its whole result."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.rules.registry import rule_for
from tests.oracle import assert_same, normal, parallel, traffic
from tests.resharding.pieces import random_attr
from tests.rules.cases import CASES, Index

MESH = ap.make_mesh(x=2, y=3)


def operand(rng, spec):
    if isinstance(spec, Index):
        return rng.integers(spec.low, spec.high, spec.shape, np.int32)
    return rng.standard_normal(spec, np.float32)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 20), marks=pytest.mark.slow)], ids=str
)
def test_any_layout_gives_the_whole_result(name, seeds):
    fn, *specs = CASES[name]
    whole = jax.jit(fn)
    for seed in seeds:
        rng = np.random.default_rng([seed, *name.encode()])
        args = [operand(rng, spec) for spec in specs]
        shardings = {
            f"args.{i}": random_attr(rng, MESH, np.shape(arg), kinds=(), strided=False).spec
            for i, arg in enumerate(args)
            if i == 0 or rng.random() < 0.7
        }
        step = ap.parallelize(lambda *args: fn(*args), MESH, shardings=shardings)
        assert_same(step(*args), whole(*args))
        assert step.plan(*args).fallbacks == []


def test_a_minor_dimension_keeps_its_split_through_a_reshape():
    def fn(x):
        return (x.reshape(-1, 4) * 2).reshape(x.shape)

    assert not traffic(parallel(fn, shardings={"x": P(None, "tp")}, tp=2).plan(normal(3, 8, 4)))


def test_ops_share_a_rule_only_if_their_params_and_types_are_equal():
    def sums(x, y, short, complex_x):
        return x.sum(0), y.sum(0), x.sum(1), short.sum(0), x.max(0), complex_x.max(0)

    args = normal(4, 4), normal(4, 4), normal(2, 4), normal(4, 4).astype(np.complex64)
    ops = parallel(sums).plan(*args).program(0).ops
    rules = [rule_for(op) for op in ops if op.name.startswith("reduce_")]
    assert len(rules) == 6 and rules[0] is rules[1] and len({*rules}) == 5
