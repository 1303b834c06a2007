"""`Rule`: a description, as data, of the ways in which an op can be split."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from autopar.ir.program import Op
from autopar.layout.placements import SUM, Entry, Partial, Shape, Split


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Factor:
    """One index of an op's loop nest, such as m, k or n of a matmul."""

    size: int


def factors(shape: Sequence[int]) -> list[Factor]:
    """A new factor for each dimension of `shape`."""
    return [Factor(size) for size in shape]


Dims = Sequence[Factor | tuple[Factor, ...] | None]
"""For each dimension of a tensor: its factor, its factors from major to minor, or `None`."""


class Choice(NamedTuple):
    """The factor that a mesh axis splits, and where: see `Split.outer`."""

    factor: Factor
    outer: int


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """The factors of an op's operands and results.

    Splitting a factor splits every dimension that has it, and the op then runs on the pieces. A
    dimension given as `None` stays whole.

    Attributes:
        linear_in: Sets of operands that may be partial sums together, leaving a partial sum.
        reduce: How the results combine when a factor that they lack is split: `"sum"`, `"max"`
            or `"min"`. With `None`, such factors stay whole.
        addends: Operands that are added to such a sum, and so must count once.
        whole: Factors that must not be split.
        resize: Takes the shapes of the operands' and results' pieces, and gives the params
            that change with them.
        positional: Factors whose pieces must know where they lie; `lower` handles them.
        lower: Runs the op in place of its primitive when a positional factor is split. It takes
            the op, which has its dist attr and resized params, and the operands' pieces.
    """

    operands: Sequence[Dims]
    results: Sequence[Dims]
    linear_in: Sequence[Collection[int]] = ()
    reduce: str | None = None
    addends: Collection[int] = ()
    whole: Collection[Factor] = ()
    resize: Callable[[Sequence[Shape], Sequence[Shape]], Mapping[str, Any]] | None = None
    positional: Collection[Factor] = ()
    lower: Callable[..., Any] | None = None

    @functools.cached_property
    def tensors(self) -> list[list[tuple[Factor, ...]]]:
        """The factors of each dimension of the operands, then of the results."""
        return [
            [(dim,) if isinstance(dim, Factor) else dim or () for dim in dims]
            for dims in (*self.operands, *self.results)
        ]

    @functools.cached_property
    def places(self) -> dict[Factor, dict[int, Split]]:
        """For each factor that can be split, where it starts in each tensor that has it."""
        places: dict[Factor, dict[int, Split]] = collections.defaultdict(dict)
        whole = set(self.whole)
        for index, dims in enumerate(self.tensors):
            for dim, parts in enumerate(dims):
                for i, factor in enumerate(parts):
                    if index in places[factor] or factor.size <= 1:
                        whole.add(factor)
                    places[factor][index] = Split(dim, math.prod(f.size for f in parts[:i]))
        for factor, where in places.items():
            results = sum(index >= len(self.operands) for index in where)
            if results != len(self.results) and (results or self.reduce is None):
                whole.add(factor)
        return {factor: where for factor, where in places.items() if factor not in whole}

    def reduces(self, factor: Factor) -> bool:
        """Whether splitting `factor` leaves partial results."""
        return len(self.operands) not in self.places[factor]

    def can_pad(self, factor: Factor) -> bool:
        """Whether `factor` has its dimensions to itself, so that padding lines up in all."""
        return all(len(self.tensors[i][at.dim]) == 1 for i, at in self.places[factor].items())

    def project(self, tensor: int, split: Split) -> Choice | None:
        """The choice under which a tensor, numbered as in `tensors`, would have `split`."""
        outer, parts = split.outer, self.tensors[tensor][split.dim]
        for factor in parts:
            if outer < factor.size or len(parts) == 1:
                return Choice(factor, outer) if factor in self.places else None
            if factor.size == 0 or outer % factor.size:
                return None
            outer //= factor.size
        return None

    def entries(self, choice: Choice | None) -> list[Entry]:
        """What an axis does with each operand and result, given its choice."""
        entries: list[Entry] = [None] * (len(self.operands) + len(self.results))
        if choice is None:
            return entries
        if self.reduces(choice.factor):
            assert self.reduce is not None
            entries[len(self.operands) :] = [Partial(self.reduce)] * len(self.results)
            for index in self.addends:
                entries[index] = SUM
        for index, start in self.places[choice.factor].items():
            entries[index] = Split(start.dim, start.outer * choice.outer)
        return entries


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


def resized(op: Op, operands: Sequence[Shape], results: Sequence[Shape]) -> Mapping[str, Any]:
    """The params with which `op` runs on pieces of these shapes."""
    rule = rule_for(op)
    return {**op.params, **rule.resize(operands, results)} if rule and rule.resize else op.params


def result_shape(param: str) -> Callable[[Sequence[Shape], Sequence[Shape]], dict[str, Shape]]:
    """A `resize` for ops with a param that is their result's shape."""
    return lambda operands, results: {param: results[0]}


def keeping(dims: Dims, touched: Collection[int]) -> list[Any]:
    """`dims`, with those in `touched` kept whole."""
    return [None if d in touched else factor for d, factor in enumerate(dims)]
