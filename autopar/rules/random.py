"""Rules for arrays of PRNG keys. `ir/canonicalize.py` handles the draws from a single key."""

from autopar.ir import primitives
from autopar.ir.program import Op
from autopar.rules.elementwise import elementwise, leading_dims
from autopar.rules.registry import register_rule
from autopar.rules.rule import Rule, factors


@register_rule("random_bits", "random_fold_in", "random_split")
def _per_key(op: Op) -> Rule | None:
    # The other generators draw for a whole array of keys from its first key.
    if not primitives.is_threefry(op.inputs[0]) and any(value.size > 1 for value in op.inputs):
        return None
    return elementwise(op) if op.name == "random_fold_in" else leading_dims(op)


@register_rule("random_gamma", "random_poisson")
def _by_rejection(op: Op) -> Rule | None:
    """Rejection samplers draw all of a key's elements together, so only the keys can shard."""
    if not primitives.is_threefry(op.inputs[0]):
        return None
    keys = factors(op.inputs[0].shape)
    dims = [*keys, *[None] * (op.outputs[0].ndim - len(keys))]
    # Padding could be a parameter for which no draw is ever accepted.
    return Rule([keys, dims], [dims], can_pad=False) if op.inputs[1].ndim == len(dims) else None
