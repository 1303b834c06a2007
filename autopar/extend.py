"""For those who add a pass, a rule or a reshard function. See docs/extending.md."""

from autopar.compiler.context import record_passes
from autopar.ir.edit import Builder, rewrite
from autopar.ir.insertion_point import InsertionPoint
from autopar.ir.origin import Role
from autopar.ir.printing import program_text
from autopar.ir.program import Constant, Op, Program, Value
from autopar.resharding.functions import ReshardFunction
from autopar.rules.registry import register_rule
from autopar.rules.rule import Factor, Rule, factors

__all__ = [
    "Builder",
    "Constant",
    "Factor",
    "InsertionPoint",
    "Op",
    "Program",
    "ReshardFunction",
    "Role",
    "Rule",
    "Value",
    "factors",
    "program_text",
    "record_passes",
    "register_rule",
    "rewrite",
]
