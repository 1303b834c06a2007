"""Constant folding with NumPy, for index arithmetic and for scalars such as a softmax's scale."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autopar.ir.program import Op


def fold(op: Op, operands: Sequence[np.ndarray]) -> np.ndarray:
    """Evaluates an op in `FOLDS`. A scalar, as operand or result, stands for a filled array."""
    is_filled = op.name in _SHAPE_OPS and not operands[0].ndim
    result = operands[0] if is_filled else FOLDS[op.name](op, *operands)
    return np.asarray(result).astype(op.outputs[0].dtype)


def _expand(op: Op, x: np.ndarray, dims: Sequence[int]) -> np.ndarray:
    """Places the dimensions of `x` at `dims` of the op's result, with size 1 elsewhere."""
    return np.expand_dims(x, [d for d in range(op.outputs[0].ndim) if d not in dims])


def _iota(op: Op) -> np.ndarray:
    dim = op.params["dimension"]
    return _expand(op, np.arange(op.outputs[0].shape[dim]), [dim])


def _reshape(op: Op, x: np.ndarray) -> np.ndarray:
    order = op.params["dimensions"] if op.name == "reshape" else None
    return x.transpose(order or range(x.ndim)).reshape(op.outputs[0].shape)


_SHAPE_OPS = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_COPIES = ("annotate", "convert_element_type", "copy", "identity", "pvary")
FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_COPIES, lambda _, x: x),
    "add": lambda _, x, y: x + y,
    "broadcast_in_dim": lambda op, x: _expand(op, x, op.params["broadcast_dimensions"]),
    "gt": lambda _, x, y: x > y,
    "iota": _iota,
    "lt": lambda _, x, y: x < y,
    "mul": lambda _, x, y: x * y,
    "reshape": _reshape,
    "select_n": lambda _, which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "sqrt": lambda _, x: np.sqrt(x),
    "squeeze": _reshape,
    "sub": lambda _, x, y: x - y,
    "transpose": lambda op, x: x.transpose(op.params["permutation"]),
}
