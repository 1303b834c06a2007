"""Quantises the weights of an export or a generator, once, for all of its traces."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from autopar.errors import ExportError, unknown_name
from autopar.ir.edit import prune
from autopar.ir.origin import Role
from autopar.ir.trace import Traced
from autopar.passes.graph import is_usual_float
from autopar.passes.int8 import LARGEST, Dims, summed_dims, with_int8
from autopar.runtime.arrays import gather


class Quantizer:
    """A `Request.edit`. The first trace decides which weights are quantised, and along what.

    Attributes:
        quantized: The int8 values, by the number of their leaf. The trace captures their scales.
    """

    def __init__(self, weights: Mapping[int, Any]) -> None:
        self._weights = dict(weights)
        self._scales: dict[int, tuple[Dims, np.ndarray]] = {}
        self.quantized: dict[int, np.ndarray] = {}

    @staticmethod
    def of(option: Any, weights: Mapping[int, Any]) -> "Quantizer | None":
        if option not in (None, "int8"):
            raise ExportError(unknown_name("quantize", str(option), ["int8"]))
        return option and Quantizer(weights)

    def __call__(self, traced: Traced) -> Traced:
        program = prune(traced.program)
        if backward := [op for op in program.ops if op.role is Role.BACKWARD]:
            raise ExportError(
                f"{backward[0].source}: the function takes a gradient, but quantize is for "
                "inference. Leave it out, or export the model's forward pass."
            )
        if not self.quantized:
            leaves = {
                program.inputs[i]: i for i in self._weights if is_usual_float(program.inputs[i])
            }
            for weight, dims in summed_dims(program, leaves).items():
                i = leaves[weight]
                self.quantized[i], scales = _quantized(gather(self._weights[i]), dims)
                self._scales[i] = dims, scales
        if not self.quantized:
            raise ExportError(
                "quantize found no stored weight that a matmul reads. Name the arguments that hold "
                'them, as in weights="params".'
            )
        summed = {program.inputs[i]: dims for i, (dims, _) in self._scales.items()}
        captured = (*traced.captured, *(scales for _, scales in self._scales.values()))
        return dataclasses.replace(traced, program=with_int8(program, summed), captured=captured)


def _quantized(weight: Any, dims: Dims) -> tuple[np.ndarray, np.ndarray]:
    """A channel that is not finite keeps that in its scale."""
    weight = np.asarray(weight, np.float32)
    scales = np.abs(weight).max(dims, keepdims=True) / LARGEST
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.round(weight / scales)).clip(-LARGEST, LARGEST).astype(
            np.int8
        ), scales
