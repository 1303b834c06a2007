"""Factor rules: one file for each family of primitives. Importing a file registers its rules."""

from autopar.rules import (
    batched,
    contraction,
    custom_call,
    elementwise,
    indexing,
    random,
    reduction,
    shape,
)

__all__ = [
    "batched",
    "contraction",
    "custom_call",
    "elementwise",
    "indexing",
    "random",
    "reduction",
    "shape",
]
