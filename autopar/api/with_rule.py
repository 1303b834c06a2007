"""`with_rule`: tells autopar how a function splits that it cannot see into."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autopar.errors import LayoutError, unknown_name
from autopar.ir import black_box
from autopar.ir.black_box import BlackBox, Labels
from autopar.ir.origin import users_line


def with_rule(fn: Callable[..., Any], rule: str, whole: str = "") -> Callable[..., Any]:
    """`fn`, declared to treat the positions along some dimensions independently.

    Under `parallelize` it is then traced at each device's own shapes, gradient included, so it
    must take its sizes from its arguments. Its backward pass runs it again.

    Args:
        fn: A function of arrays that returns an array or a tuple. Keywords pass through as static.
        rule: A label for each dimension, such as `"b t h d, b s h d, b s h d -> b t h d"`.
        whole: The labels that must not be split, such as `"t s d"`. Nor is one that a result
            lacks.

    >>> row_sums = with_rule(lambda x: x.sum(1), "rows columns -> rows")
    >>> row_sums(jnp.ones((2, 3))).tolist()
    [3.0, 3.0]
    """
    if rule.count("->") != 1:
        raise LayoutError(f"A rule has one arrow, as in 'b t d, d -> b t d', but this is {rule!r}.")
    operands, results = (
        tuple(tuple(t.split()) for t in side.split(",")) for side in rule.split("->")
    )
    labels = {label for tensor in operands for label in tensor}
    for label in set(whole.replace(",", " ").split()) - labels.union(*results):
        raise LayoutError(f"whole={whole!r}: {unknown_name('label', label, sorted(labels))}")
    splits = frozenset(labels.intersection(*results) - set(whole.replace(",", " ").split()))

    @functools.wraps(fn)
    def declared(*args: Any, **kwargs: Any) -> Any:
        arrays = [jnp.asarray(arg) for arg in args]
        sizes = _match(rule, "argument", operands, arrays, {})
        shapes, tree = jax.tree.flatten(jax.eval_shape(lambda *xs: fn(*xs, **kwargs), *arrays))
        _match(rule, "result", results, shapes, sizes)
        box = BlackBox(lambda *xs: jax.tree.leaves(fn(*xs, **kwargs)), operands, results, splits)
        return jax.tree.unflatten(tree, black_box.call(box, *arrays))

    return declared


def _match(
    rule: str, what: str, labels: Labels, arrays: Sequence[Any], sizes: dict[str, int]
) -> dict[str, int]:
    shapes = [array.shape for array in arrays]
    if [len(shape) for shape in shapes] != [len(tensor) for tensor in labels]:
        raise LayoutError(
            f"{users_line()}: the rule {rule!r} does not fit {what}s of shapes {shapes}."
        )
    for i, (tensor, shape) in enumerate(zip(labels, shapes, strict=True)):
        for label, size in zip(tensor, shape, strict=True):
            if sizes.setdefault(label, size) != size:
                raise LayoutError(
                    f"{users_line()}: in the rule {rule!r}, {label} is {sizes[label]}, but {size} "
                    f"in {what} {i}. Give dimensions of different sizes different labels."
                )
    return sizes
