"""The primitive that carries a `Pin` through JAX's transformations. It computes nothing."""

import dataclasses
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from autopar.layout.pin import Pin

annotate_p = Primitive("autopar_annotate")
annotate_p.def_impl(lambda x, *, pin: x)
annotate_p.def_abstract_eval(lambda x, *, pin: x)
mlir.register_lowering(annotate_p, lambda context, x, *, pin: [x])


def _jvp(primals: Any, tangents: Any, *, pin: Pin) -> tuple[Any, Any]:
    # Left free, a cotangent follows its activation, and a gradient can stay a partial sum.
    return annotate_p.bind(*primals, pin=pin), tangents[0]


def _vmap(args: Any, dims: Any, *, pin: Pin) -> tuple[Any, int]:
    (x,), (dim,) = args, dims
    mapping = (*pin.dims_mapping[:dim], (), *pin.dims_mapping[dim:])
    # The user could not name the mapped dimension, which is often the batch.
    return annotate_p.bind(x, pin=dataclasses.replace(pin, dims_mapping=mapping, is_open=True)), dim


ad.primitive_jvps[annotate_p] = _jvp
ad.primitive_transposes[annotate_p] = lambda cotangent, x, *, pin: [cotangent]
batching.primitive_batchers[annotate_p] = _vmap
