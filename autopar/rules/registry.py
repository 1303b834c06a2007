"""The rule of each primitive, by name."""

from collections.abc import Callable

from autopar.ir.program import Op
from autopar.rules.rule import Rule

RuleMaker = Callable[[Op], Rule | None]
_registry: dict[str, RuleMaker] = {}


def register_rule(*primitive_names: str) -> Callable[[RuleMaker], RuleMaker]:
    """Registers the decorated function, which may decline an op by returning `None`."""

    def register(make_rule: RuleMaker) -> RuleMaker:
        _registry.update(dict.fromkeys(primitive_names, make_rule))
        return make_rule

    return register


def rule_for(op: Op) -> Rule | None:
    """The rule of an op, or `None` if it can only run whole."""
    make_rule = _registry.get(op.name)
    return make_rule(op) if make_rule else None
