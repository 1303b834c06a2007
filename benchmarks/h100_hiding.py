"""Compiles offloading and collective matmuls for 8 H100s, with no GPU, as `benchmarks.h100` does.

The model is the plain 8B Llama, with a sequence of 8,192 tokens for each replica. Nothing is run.
"""

import argparse
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.compiler.jobs.memory import peak_parts
from autopar.compiler.jobs.programs import JobProgram
from autopar.ir.program import PINNED
from autopar.runtime.compile import buffer_type, jit_job
from autopar.runtime.compiler_options import options_for
from benchmarks import hlo
from benchmarks.h100 import PORTABLE, eight_h100s
from benchmarks.plain_llama import LLAMA_8B, OPTIMIZER, PlainLlama
from benchmarks.published import LENGTH
from benchmarks.report import show
from tests.oracle import training

_MEGATRON = dict.fromkeys(["*.[qkv]", "*.gate", "*.up"], P(None, "tp"))
_MEGATRON |= dict.fromkeys(["*.o", "*.down"], P("tp"))


def compile_job(job: JobProgram) -> Any:
    """A described device has no kinds of memory, so the types carry them on an abstract mesh."""
    types = []
    for value in job.program.inputs:
        like = buffer_type(value, job.program.attrs[value])
        mesh, kind = like.sharding.mesh.abstract_mesh, PINNED if value.is_on_host else "device"
        types.append(
            like.update(sharding=NamedSharding(mesh, like.sharding.spec, memory_kind=kind))
        )
    jitted = jax.jit(
        jit_job(job, False).__wrapped__, donate_argnums=range(job.donated), keep_unused=True
    )
    return jitted.lower(*types).compile(options_for("gpu", job.program, None))


def _offloaded(fn: Any, types: Any, names: Sequence[str]) -> tuple[Any, int, int]:
    """The plan; the jobs' buffers with XLA's temporaries; and XLA's figure for the host."""
    strategy = {
        "offload": dict.fromkeys(names, True) or None,
        "auto": {"hardware": "h100"},
        "build": PORTABLE,
    }
    step = ap.parallelize(fn, ap.make_mesh(fsdp=8), strategy=strategy, donate_argnums=(0, 1))
    plan = step.plan(*types)
    jobs = [job for job in plan._execution.jobs if job.program.ops]
    memory = {job: compile_job(job).memory_analysis() for job in jobs}
    peak = peak_parts(plan._execution, lambda job: memory[job].temp_size_in_bytes).sum()
    return plan, peak, sum(found.host_output_size_in_bytes for found in memory.values())


def offloading(model: PlainLlama) -> Iterator[list[object]]:
    peaks = []
    for names in (), ("optimizer",), ("activations",), ("optimizer", "activations"):
        plan, peak, on_host = _offloaded(model.step, model.types(8, LENGTH), names)
        peaks.append(peak)
        saved = f"{(peaks[0] - peak) / on_host:.0%}" if on_host else ""
        sizes = (nbytes / 1e9 for nbytes in (peak, plan.peak_bytes, on_host))
        yield [" and ".join(names) or "nothing", *sizes, saved, plan.estimate.seconds]


def large_states(model: PlainLlama) -> Iterator[list[object]]:
    """Steps whose optimizer's state outweighs their activations."""
    like, adamw = functools.partial(jax.ShapeDtypeStruct, dtype="float32"), optax.adamw(0.01)
    params = [{"w": like((4096, 4096)), "b": like((4096,))}] * 32
    batch = dict.fromkeys("xy", like((16, 4096)))
    optimizers = {
        "AdamW": adamw,
        "clipping": OPTIMIZER,
        "apply_if_finite": optax.apply_if_finite(adamw, 3),
        "MultiSteps": optax.MultiSteps(adamw, 2),
    }
    steps = {"8B at 256 tokens": (model.step, model.types(8, 256))}
    for name, tx in optimizers.items():
        types = params, jax.eval_shape(tx.init, params), batch
        steps[f"32 dense layers, {name}"] = training(tx), types
    for name, (fn, types) in steps.items():
        before = _offloaded(fn, types, ())[1]
        _, after, on_host = _offloaded(fn, types, ["optimizer"])
        yield [name, before / 1e9, after / 1e9, on_host / 1e9, f"{(before - after) / on_host:.0%}"]


def collective_matmuls(model: PlainLlama) -> Iterator[list[object]]:
    layouts = {"tensor": _MEGATRON, "sequence": _MEGATRON | {"batch.*": P(None, "tp")}}
    for name, shardings in layouts.items():
        for flag in (False, None):
            strategy = {
                "auto": {"hardware": "h100"},
                "build": PORTABLE | {"collective_matmul": flag},
            }
            step = ap.parallelize(
                model.loss, ap.make_mesh(tp=8), strategy=strategy, shardings=shardings
            )
            (compiled,) = step.compile(*model.types(2, LENGTH)[::2]).values()
            yield [name, str(flag), *hlo.overlapped(compiled.as_text(), by_matmuls=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100_hiding", description=__doc__)
    parser.add_argument("--unrolled", action="store_true", help="offload from unrolled layers")
    model = dataclasses.replace(LLAMA_8B, is_scanned=not parser.parse_args().unrolled)
    with eight_h100s():
        headings = "offloaded", "peak", "predicted", "on the host", "saved of that", "predicted s"
        show("A step under fsdp=8, in GB on a device", headings, offloading(model))
        headings = "step", "peak", "offloaded", "on the host", "saved of that"
        show("Offloading a state that outweighs the activations", headings, large_states(model))
        headings = "layouts", "collective_matmul", "beside a matmul", "collectives"
        rows = collective_matmuls(dataclasses.replace(LLAMA_8B, depth=2))
        show("The forward pass of two layers under tp=8, on 2 sequences", headings, rows)


if __name__ == "__main__":
    main()
