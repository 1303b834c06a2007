"""Factor rules: one file for each family of primitives. Importing a file registers its rules."""

from autopar.rules import (  # noqa: F401
    batched,
    contraction,
    custom_call,
    elementwise,
    indexing,
    random,
    reduction,
    shape,
)
