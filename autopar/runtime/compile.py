"""Compiles each job as one `shard_map` over its stage's devices, with every axis manual."""

import concurrent.futures
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from autopar.compiler.jobs.programs import JobProgram
from autopar.compiler.spmd.lower import run_on_shards
from autopar.errors import StrategyError
from autopar.ir import compat
from autopar.ir.program import Value
from autopar.layout.attrs import attr_of
from autopar.layout.dist_attr import TensorDistAttr
from autopar.rewrites.attention.kernels import is_portable
from autopar.runtime.arrays import sharding_of
from autopar.runtime.collective_order import with_ordered_collectives
from autopar.waiting import note, waiting, without_collections

T = TypeVar("T")


def buffer_type(value: Value, attr: TensorDistAttr) -> jax.ShapeDtypeStruct:
    """The array that holds a value between jobs, with its padding and its partial terms."""
    count = attr.mesh.axis_size
    shards = zip(attr.local_shape(value.shape), attr.dims_mapping, strict=True)
    shape = [count(*attr.partial)] * bool(attr.partial) + [n * count(*axes) for n, axes in shards]
    return jax.ShapeDtypeStruct(
        shape, value.dtype, weak_type=value.weak_type, sharding=sharding_of(attr, value.is_on_host)
    )


def compile_all(
    programs: Sequence[T],
    lower: Callable[[T], jax.stages.Lowered],
    options: Callable[[T], dict[str, Any]],
) -> dict[T, jax.stages.Compiled]:
    """XLA releases the interpreter lock, so one compiles while the next is being lowered."""
    futures, compiled = dict[T, Any](), dict[T, jax.stages.Compiled]()
    with (
        waiting("compiling"),
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
        compat.no_ambient_mesh(),
        without_collections(),
    ):
        for program in programs:
            note(f"lowering {len(futures) + 1} of {len(programs)}")
            futures[program] = pool.submit(lower(program).compile, options(program) or None)
        for program, future in futures.items():
            note(f"program {len(compiled) + 1} of {len(programs)}")
            compiled[program] = future.result()
    return compiled


def jit_job(job: JobProgram, has_flag: bool) -> Any:
    """A function from the job's buffers to its outputs, and perhaps a flag to wait on."""
    program = job.program
    input_attrs, output_attrs = program.input_attrs, [program.attrs[v] for v in program.outputs]
    flag = sharding_of(attr_of(program.ops[0].dist.mesh, 0))

    def run(*buffers: Any) -> tuple[Any, ...]:
        shards = [x[0] if a.partial else x for x, a in zip(buffers, input_attrs, strict=True)]
        results = zip(run_on_shards(program, shards), output_attrs, strict=True)
        outputs = [jnp.expand_dims(x, 0) if a.partial else x for x, a in results]
        return *outputs, *[np.True_] * has_flag

    run.__name__ = job.name.replace(".", "_")
    ins, outs = (
        [sharding_of(program.attrs[v], v.is_on_host) for v in side]
        for side in (program.inputs, program.outputs)
    )
    return jit_on_shards(run, ins, outs + [flag] * has_flag, job.donated)


def jit_on_shards(
    run: Callable[..., Any], ins: Sequence[Any], outs: Sequence[Any], donated: int = 0
) -> Any:
    """`run` as a function of each device's shards, which donates its first inputs."""
    if outs[0].mesh.size > 1 and (is_portable() or jax.devices()[0].platform == "cpu"):
        run = with_ordered_collectives(run)
    # The primitives were traced outside `shard_map`, so they carry no types for it to check.
    mapped = jax.shard_map(
        run,
        mesh=outs[0].mesh,
        in_specs=tuple(sharding.spec for sharding in ins),
        out_specs=tuple(sharding.spec for sharding in outs),
        check_vma=False,
    )
    return jax.jit(
        mapped,
        in_shardings=tuple(ins),
        out_shardings=tuple(outs),
        donate_argnums=range(donated),
        keep_unused=True,
    )


def keep_compiled_programs(where: bool | str | os.PathLike[str]) -> None:
    """This holds for the whole process, since JAX has one cache."""
    current = jax.config.values["jax_compilation_cache_dir"]
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "autopar")
    folder = os.path.expanduser(current or default if isinstance(where, bool) else where)
    try:
        if "://" not in folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StrategyError(
            f"cache_runtime_context cannot use {folder}: {error.strerror}. Name another folder."
        ) from None
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if folder != current:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()  # JAX looks for the folder only at its first compilation.
