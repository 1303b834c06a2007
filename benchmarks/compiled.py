"""XLA's own figures for a step's executables, put together as the step runs them."""

from collections import Counter
from typing import Any

from autopar.compiler.jobs.memory import peak_parts
from benchmarks import hlo


def peak_bytes(step: Any, *args: Any) -> int:
    """XLA's analysis of a lone executable, or the jobs' buffers with XLA's temporaries."""
    memory = {name: found.memory_analysis() for name, found in step.compile(*args).items()}
    if len(memory) == 1:
        (only,) = memory.values()
        fresh = only.output_size_in_bytes - only.alias_size_in_bytes
        return only.argument_size_in_bytes + fresh + only.temp_size_in_bytes
    execution = step.plan(*args)._execution
    return peak_parts(execution, lambda job: memory[job.name].temp_size_in_bytes).sum(0).max()


def sent_bytes(step: Any, *args: Any) -> Counter[str]:
    """What a device sends in a step's collectives, summed over the stages, by kind."""
    execution, compiled = step.plan(*args)._execution, step.compile(*args)
    sent: Counter[str] = Counter()
    for job in (job for job in execution.jobs if job.program.ops):
        times = execution.micro_batches if job.site.in_loop else 1
        found = hlo.collective_bytes(compiled[job.name].as_text())
        sent.update({kind.replace("-", "_"): times * size for kind, size in found.items()})
    return sent


def predicted_bytes(plan: Any) -> Counter[str]:
    """The same from the plan. Sends between stages are no part of any executable."""
    sent: Counter[str] = Counter()
    for found in plan.collectives:
        kind = "collective_permute" if found.kind == "permute" else found.kind
        sent.update({} if kind == "send" else {kind: found.bytes * found.times})
    return sent
