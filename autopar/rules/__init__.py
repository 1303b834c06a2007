"""Factor rules: one file for each family of primitives. Importing a file registers its rules."""

from autopar.rules import contraction, elementwise, indexing, random, reduction, shape

__all__ = ["contraction", "elementwise", "indexing", "random", "reduction", "shape"]
