"""Quantises the weights of an export or a generator, once, for all of its traces."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autopar.errors import ExportError, unknown_name
from autopar.ir.edit import prune
from autopar.ir.origin import Role
from autopar.ir.program import Program
from autopar.rewrites.uses import is_usual_float
from autopar.runtime.arrays import gather
from autopar.serving.int8 import LARGEST, Dims, summed_dims, with_int8
from autopar.tracing.step import TracedStep, captured_leaves

_MOST_LEFT = 0.4  # An embedding that is only looked up can be a third of a small model.


class Quantizer:
    """Edits a `TracedStep`. The first step decides which weights are quantised, and how.

    Attributes:
        quantized: The int8 values, by the number of their leaf. The trace captures their scales.
    """

    def __init__(self, weights: Mapping[int, Any], paths: Sequence[str]) -> None:
        self._weights, self._paths = dict(weights), paths
        self._scales: dict[int, tuple[Dims, np.ndarray]] = {}
        self.quantized: dict[int, np.ndarray] = {}

    @staticmethod
    def of(option: Any, weights: Mapping[int, Any], paths: Sequence[str]) -> "Quantizer | None":
        if option not in (None, "int8"):
            raise ExportError(unknown_name("quantize", str(option), ["int8"]))
        return option and Quantizer(weights, paths)

    def __call__(self, step: TracedStep) -> TracedStep:
        program = prune(step.traced.program)
        if backward := [op for op in program.ops if op.role is Role.BACKWARD]:
            raise ExportError(
                f"{backward[0].source}: the function takes a gradient, but quantize is for "
                "inference. Leave it out, or export the model's forward pass."
            )
        if not self.quantized:
            self._choose(program)
        summed = {program.inputs[i]: dims for i, (dims, _) in self._scales.items()}
        captured = (*step.traced.captured, *(scales for _, scales in self._scales.values()))
        program = with_int8(program, summed)
        traced = dataclasses.replace(step.traced, program=program, captured=captured)
        leaves = (*step.boundary.leaves, *captured_leaves(captured)[len(step.traced.captured) :])
        aliases = tuple(None if old in self.quantized else old for old in step.boundary.aliases)
        boundary = dataclasses.replace(step.boundary, leaves=leaves, aliases=aliases)
        return dataclasses.replace(step, traced=traced, boundary=boundary)

    def _choose(self, program: Program) -> None:
        leaves = {program.inputs[i]: i for i in self._weights if is_usual_float(program.inputs[i])}
        for weight, dims in summed_dims(program, leaves).items():
            i = leaves[weight]
            self.quantized[i], scales = _quantized(gather(self._weights[i]), dims)
            self._scales[i] = dims, scales
        left = {i: w.nbytes for w, i in leaves.items() if i not in self.quantized and w.ndim > 1}
        how = "A matmul must read a weight whole: as it is, cast, transposed, or as a scan's stack."
        if not self.quantized:
            remedy = how if self._weights else 'Name their arguments, as in weights="params".'
            raise ExportError(f"quantize found no stored weight that a matmul reads. {remedy}")
        if (share := sum(left.values()) / sum(w.nbytes for w in leaves)) > _MOST_LEFT:
            largest = self._paths[max(left, key=left.__getitem__)]
            message = f"{share:.0%} of the weights, such as {largest}, are not quantised. {how}"
            warnings.warn(message, stacklevel=2)


def _quantized(weight: Any, dims: Dims) -> tuple[np.ndarray, np.ndarray]:
    """The int8 values and their scales. A channel's NaN or infinity is kept in its scale."""
    weight = np.asarray(weight, np.float32)
    scales = np.abs(weight).max(dims, keepdims=True) / LARGEST
    with np.errstate(all="ignore"):
        values = np.nan_to_num(np.round(weight / scales))
    return values.clip(-LARGEST, LARGEST).astype(np.int8), scales
