"""The rule of a custom call, built from the labels that it declares."""

from autopar.ir.custom_call import CustomCall
from autopar.ir.primitives import CUSTOM_CALL
from autopar.ir.program import Op
from autopar.rules.registry import register_rule
from autopar.rules.rule import Factor, Rule


@register_rule(CUSTOM_CALL)
def _declared(op: Op) -> Rule:
    box: CustomCall = op.params["box"]
    sizes = box.sizes([value.shape for value in (*op.inputs, *op.outputs)])
    named = {label: Factor(sizes[label]) for label in box.splits}
    operands, results = (
        [[*map(named.get, labels)] for labels in side] for side in (box.operands, box.results)
    )
    return Rule(operands, results, reduce="sum", can_pad=[named[k] for k in box.pads])
