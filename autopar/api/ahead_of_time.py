"""`step.lower(...).compile()`, as scripts written for `jax.jit` use it."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from autopar.api.core import StepCore
from autopar.compiler.jobs.execution import Execution
from autopar.cost.ops import local_bytes
from autopar.errors import ArgumentError
from autopar.ir.program import Value
from autopar.step.compiled import CompiledStep
from autopar.tracing.call import Call


@dataclasses.dataclass(frozen=True)
class MemoryAnalysis:
    """The bytes on the fullest device, under the names that XLA gives them for one program."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int
    temp_size_in_bytes: int
    generated_code_size_in_bytes: int
    peak_memory_in_bytes: int


class LoweredStep:
    """A step that is planned for one set of argument types. It comes from `Step.lower`."""

    def __init__(self, core: StepCore, call: Call, planned: CompiledStep) -> None:
        self._core, self._planned = core, planned
        self._arguments, self._static, self._key = call.arguments, call.static, call.key

    def compile(self, compiler_options: Mapping[str, Any] | None = None) -> "ExecutableStep":
        """Compiles the step's programs. `compiler_options` add to those of `parallelize`."""
        planned = (
            self._planned.with_options(compiler_options) if compiler_options else self._planned
        )
        return ExecutableStep(self, planned)


class ExecutableStep:
    """A compiled step. As under `jax.jit`, a call leaves out the static arguments."""

    def __init__(self, lowered: LoweredStep, planned: CompiledStep) -> None:
        self._lowered, self._planned = lowered, planned
        self._executables: Mapping[str, Any] = planned.executor.executables
        self._core = dataclasses.replace(lowered._core, cache={lowered._key: planned})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lowered, positional = self._lowered, list(args)
        named = zip(lowered._arguments, lowered._static, strict=True)
        for i, (argument, value) in enumerate(named, -len(self._core.bound)):
            if argument.is_static and argument.is_keyword:
                kwargs[argument.name] = value
            elif argument.is_static and i >= 0:
                positional.insert(i, value)
        if self._core.call(positional, kwargs).key != lowered._key:
            raise ArgumentError(
                "These arguments differ in structure, shape or dtype from those that the step was "
                "lowered for. Call the step itself, or lower it again."
            )
        return self._core(*positional, **kwargs)

    def as_text(self) -> str:
        """The HLO of each program, one after another."""
        return "\n".join(compiled.as_text() or "" for compiled in self._executables.values())

    def cost_analysis(self) -> dict[str, float]:
        """XLA's figures, such as `flops`, summed over a step's jobs on the busiest device."""
        if len(self._executables) == 1:
            return next(iter(self._executables.values())).cost_analysis()
        totals: dict[Any, Any] = collections.defaultdict(collections.Counter)
        calls = (x.job for x in self._planned.execution.instructions if not x.is_transfer)
        for job, count in collections.Counter(calls).items():
            if compiled := self._executables.get(job.name):
                costs = {name: count * cost for name, cost in compiled.cost_analysis().items()}
                for device in job.program.ops[0].dist.mesh.process_ids:
                    totals[device].update(costs)
        return dict(max(totals.values(), key=lambda total: total["flops"], default={}))

    def memory_analysis(self) -> Any:
        """XLA's own if the step is one program. Else what passes between jobs is the plan's."""
        each = [compiled.memory_analysis() for compiled in self._executables.values()]
        if len(each) == 1:
            return each[0]
        held, results, aliased = _boundary_bytes(self._planned.execution)
        memory = self._planned.plan.estimate.memory
        between = memory["gradients"] + memory["activations"]
        temporaries = between + max((x.temp_size_in_bytes for x in each), default=0)
        code = sum(x.generated_code_size_in_bytes for x in each)
        peak = held + results - aliased + temporaries
        return MemoryAnalysis(held, results, aliased, temporaries, code, peak)


def _boundary_bytes(execution: Execution) -> tuple[int, ...]:
    """On the device with most arguments: their bytes, the results', and those updated in place."""
    attrs, boundary = execution.program.attrs, execution.boundary
    reused = [i for i in boundary.aliases if i is not None and boundary.leaves[i].donated]
    sides = execution.arguments, execution.results, [execution.arguments[i] for i in reused]

    def held(arrays: Sequence[Sequence[Value]], device: int) -> int:
        local = (v for parts in arrays for v in parts if device in attrs[v].mesh.process_ids)
        return sum(local_bytes(value, attrs[value]) for value in local)

    firsts = (stage.process_ids[0] for stage in execution.stages)
    return max(tuple(held(side, device) for side in sides) for device in firsts)
