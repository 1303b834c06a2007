"""Factor rules: one file for each family of primitives. Importing a file registers its rules."""

from autopar.rules import (
    batched,
    black_box,
    contraction,
    elementwise,
    indexing,
    random,
    reduction,
    shape,
)

__all__ = [
    "batched",
    "black_box",
    "contraction",
    "elementwise",
    "indexing",
    "random",
    "reduction",
    "shape",
]
