"""Sharding rules: for each primitive, a description of the ways in which it can be sharded.

An `Op` goes in and a `Rule` comes out. Like an einsum, a rule labels dimensions with factors: a
matmul is `(m, k), (k, n) -> (m, n)`. Sharding a factor shards every dimension that has it. Rules
only describe; the passes in `compiler/` do the sharding. An op without a rule runs unsharded.

To add a rule, register a function under the primitive's name, in the file of its family:

    @register_rule("transpose")
    def _transpose(op: Op) -> Rule:
        dims = factors(op.inputs[0].shape)
        return Rule([dims], [[dims[d] for d in op.params["permutation"]]], linear_in=[{0}])

The function may return `None` to leave an op unsharded. Add a case to `tests/rules/cases.py`. A new
file must be imported below, since importing it is what registers its rules. Users get the same
decorator from `autopar.extend`.

Files, in reading order:
    rule.py         `Rule` and `Factor`
    registry.py     `register_rule` and `rule_for`
    elementwise.py  elementwise ops, casts and iotas
    shape.py        transposes, reshapes, broadcasts, slices and concatenations
    reduction.py    reductions, cumulative ops, sorts and pooling
    contraction.py  matmuls and convolutions
    indexing.py     gathers and scatters
    batched.py      FFTs and linear algebra
    random.py       arrays of PRNG keys
    custom_call.py  functions that declare their own rule, as with `with_rule`
    factor_map.py   how passes read a rule: from a tensor's sharding to a factor, and back
"""

from autopar.rules import (  # noqa: F401
    batched,
    contraction,
    custom_call,
    elementwise,
    indexing,
    random,
    reduction,
    shape,
)
