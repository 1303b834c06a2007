"""Compiles each task as one `shard_map` over its stage's devices, with every axis manual."""

import concurrent.futures
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from autopar.ir import compat
from autopar.ir.program import Value
from autopar.layout.dist_attr import TensorDistAttr
from autopar.pipeline.execution import Task
from autopar.runtime.arrays import jax_mesh
from autopar.spmd.partition import run_on_pieces


@functools.cache
def buffer_sharding(attr: TensorDistAttr) -> NamedSharding:
    """How pieces pass between jobs: side by side, and partial terms on a new first dimension."""
    dims = [tuple(attr.partial)] * bool(attr.partial) + list(attr.dims_mapping)
    spec = PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in dims))
    return NamedSharding(jax_mesh(attr.mesh), spec)


def _buffer_type(value: Value, attr: TensorDistAttr) -> jax.ShapeDtypeStruct:
    count = attr.mesh.axis_size
    pieces = zip(attr.local_shape(value.shape), attr.dims_mapping, strict=True)
    shape = [count(*attr.partial)] * bool(attr.partial) + [n * count(*axes) for n, axes in pieces]
    return jax.ShapeDtypeStruct(
        shape, value.dtype, weak_type=value.weak_type, sharding=buffer_sharding(attr)
    )


def compile_tasks(tasks: Sequence[Task]) -> dict[Task, jax.stages.Compiled]:
    """Each executable returns its task's outputs, then a scalar that can be waited on."""
    # XLA releases the interpreter lock, so one task compiles while the next is being traced.
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool, compat.no_ambient_mesh():
        futures = {task: pool.submit(_lower(task).compile) for task in tasks}
        return {task: future.result() for task, future in futures.items()}


def _lower(task: Task) -> jax.stages.Lowered:
    program = task.program
    mesh = jax_mesh(program.ops[0].dist.mesh)
    input_attrs, output_attrs = program.input_attrs, [program.attrs[v] for v in program.outputs]

    def job(*buffers: Any) -> tuple[Any, ...]:
        pieces = [x[0] if a.partial else x for x, a in zip(buffers, input_attrs, strict=True)]
        results = zip(run_on_pieces(program, pieces), output_attrs, strict=True)
        return *(jax.numpy.expand_dims(x, 0) if a.partial else x for x, a in results), np.bool_(
            True
        )

    job.__name__ = task.name.replace(".", "_")
    ins = tuple(map(buffer_sharding, input_attrs))
    outs = (*map(buffer_sharding, output_attrs), NamedSharding(mesh, PartitionSpec()))
    # The primitives were traced outside `shard_map`, so they carry no types for it to check.
    mapped = jax.shard_map(
        job,
        mesh=mesh,
        in_specs=tuple(sharding.spec for sharding in ins),
        out_specs=tuple(sharding.spec for sharding in outs),
        check_vma=False,
    )
    jitted = jax.jit(
        mapped,
        in_shardings=ins,
        out_shardings=outs,
        donate_argnums=range(task.donated),
        keep_unused=True,
    )
    return jitted.lower(*map(_buffer_type, program.inputs, input_attrs))
