"""The rule of each primitive, by name."""

import functools
from collections.abc import Callable
from typing import Any

from autopar.ir.program import Op, Value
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


def cached_rule(make_rule: RuleMaker) -> RuleMaker:
    """Makes one rule for all the ops with equal params and types, as in identical layers.

    They also share its `FactorMap`, and that map's caches. The params must be hashable, and
    `make_rule` may read only the op's name, params, shapes and dtypes.
    """

    @functools.lru_cache(maxsize=1024)
    def rule_of(name: str, params: Any, num_inputs: int, *types: Any) -> Rule | None:
        values = tuple(Value(shape, dtype) for shape, dtype in types)
        return make_rule(Op(name, values[:num_inputs], values[num_inputs:], dict(params)))

    @functools.wraps(make_rule)
    def cached(op: Op) -> Rule | None:
        types = [(value.shape, value.dtype) for value in op.inputs + op.outputs]
        return rule_of(op.name, tuple(op.params.items()), len(op.inputs), *types)

    return cached
