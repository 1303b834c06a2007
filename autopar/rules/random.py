"""Rules for arrays of PRNG keys. `ir/simplify.py` handles the draws from a single key."""

from autopar.ir import names
from autopar.ir.program import Op
from autopar.rules.elementwise import elementwise, leading_dims
from autopar.rules.registry import register_rule
from autopar.rules.rule import Rule


@register_rule("random_bits", "random_fold_in", "random_split")
def _per_key(op: Op) -> Rule | None:
    # The other generators draw for a whole array of keys from its first key.
    if not names.is_threefry(op.inputs[0]) and any(value.size > 1 for value in op.inputs):
        return None
    return elementwise(op) if op.name == "random_fold_in" else leading_dims(op)
