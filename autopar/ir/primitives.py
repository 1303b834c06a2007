"""The names of autopar's own ops, and the families of JAX primitives that passes tell apart."""

import numpy as np

from autopar.ir.program import Op, Value

ACCUMULATE = "accumulate"
"""`loop_reduce` in place: it takes a micro-batch's term and the running total."""
ANNOTATE = "annotate"
"""The identity, with a `pin` for its operand and result."""
CUSTOM_CALL = "with_rule"
COLLECT = "collect"
"""`loop_stack` in place: it takes a micro-batch's part, the stack so far, and the part's index."""
FENCE = "fence"
"""The identity, but only once the last matmul but `lag` has run. XLA can neither move what follows
to an earlier time, nor merge it with equal work that is behind another fence."""
FETCH = "fetch"
"""Copies a value from the host's memory to its device. The last pass adds these."""
FULL = "full"
"""A tensor whose every piece is filled with `value`, whatever its layout."""
IDENTITY = "identity"
LOCAL = "local"
"""Applies `fn` to each device's pieces as they are. It comes after layouts are chosen."""
LOOP_REDUCE = "loop_reduce"
"""Combines the micro-batches' values by `kind`: sum, max, min, or last if they are all equal."""
LOOP_STACK = "loop_stack"
"""Stacks the micro-batches' values along a new dimension `dim`."""
MICRO_BATCH = "micro_batch"
"""The number of the running micro-batch."""
OFFLOAD = "offload"
"""Copies a value to the host's memory."""
RESHARD = "reshard"
"""Changes a layout by the reshard function `func`."""
RESTACK = "restack"
"""Takes a stage's share along `dim` of a value on the whole mesh, or puts all the stages' shares
together. No data moves. Its operands are read on the stages `sources`."""
TRANSFER = "transfer"
"""Moves a value to stage `to`. Once layouts are chosen, it is a reshard between two meshes."""

RESHARDS = frozenset({RESHARD, TRANSFER})
TRANSFERS = frozenset({RESTACK, TRANSFER})
"""These run between jobs."""
MERGES = frozenset({LOOP_REDUCE, LOOP_STACK, ACCUMULATE, COLLECT})
"""These run in a loop, and their results exist only after it."""


def family(names: str) -> frozenset[str]:
    return frozenset(names.split())


ELEMENTWISE = family("""
    annotate abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt identity
    igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow real reduce_precision regularized_incomplete_beta rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt
    square sub tan tanh tanpi xor zeta
""")
VIEWS = family("annotate broadcast_in_dim copy identity reshape squeeze transpose")
"""XLA folds these into their users, so storing their results would only cost memory."""
SCATTERS = family("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
RESIZING = family("concatenate pad slice")
MATMULS = family("conv_general_dilated dot_general ragged_dot_general with_rule")
"""A black box counts as one, since people write kernels for the heavy parts."""
_OTHER_CHEAP = family("""
    bitcast_convert_type concatenate dynamic_slice full iota micro_batch pad reduce_and reduce_max
    reduce_min reduce_or reduce_sum rev slice split stack tile unstack
""")
CHEAP = ELEMENTWISE | VIEWS | _OTHER_CHEAP
"""These cost about as much to compute again as to store and read back."""


def has_matmul(op: Op) -> bool:
    """Whether the op is, or holds, a matmul or convolution."""
    return op.name in MATMULS or any(has_matmul(o) for region in op.regions for o in region.ops)


def is_threefry(key: Value) -> bool:
    """Whether these are keys of JAX's default generator, the only one whose draws can be split."""
    return str(key.dtype) == "key<fry>"


def counter() -> Value:
    """A result for a `MICRO_BATCH` op. Unsigned, so that indexing by it needs no wrap-around."""
    return Value((), np.dtype(np.uint32))
