"""An identity primitive that carries a sharding `Constraint` through JAX's transformations."""

import dataclasses
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from autopar.layout.constraint import Constraint

annotate_p = Primitive("autopar_annotate")
annotate_p.def_impl(lambda x, *, constraint: x)
annotate_p.def_abstract_eval(lambda x, *, constraint: x)
mlir.register_lowering(annotate_p, lambda context, x, *, constraint: [x])


def _jvp(primals: Any, tangents: Any, *, constraint: Constraint) -> tuple[Any, Any]:
    # The tangent gets no constraint. Propagation then lays a cotangent out like its activation, and
    # a gradient can stay a partial sum.
    return annotate_p.bind(*primals, constraint=constraint), tangents[0]


def _vmap(args: Any, dims: Any, *, constraint: Constraint) -> tuple[Any, int]:
    (x,), (dim,) = args, dims
    mapping = (*constraint.dims_mapping[:dim], (), *constraint.dims_mapping[dim:])
    # The user's constraint cannot mention the mapped dimension, which is often the batch. Opening
    # the constraint lets other axes still shard that dimension.
    mapped = dataclasses.replace(constraint, dims_mapping=mapping, is_open=True)
    return annotate_p.bind(x, constraint=mapped), dim


ad.primitive_jvps[annotate_p] = _jvp
ad.primitive_transposes[annotate_p] = lambda cotangent, x, *, constraint: [cotangent]
batching.primitive_batchers[annotate_p] = _vmap
