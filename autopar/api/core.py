"""`StepCore`: the inner interface of a `Step`, on which `check`, `Engine` and serving build."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from autopar.api.validate import check_axes
from autopar.errors import warn
from autopar.options.strategy import offloaded
from autopar.planner.search import plan_call
from autopar.step.compiled import CompiledStep
from autopar.tracing import trees
from autopar.tracing.call import Call
from autopar.tracing.function import trace_call
from autopar.tracing.request import Request
from autopar.tracing.shardings import check_shardings, own_mesh
from autopar.tracing.signature import Signature
from autopar.tracing.step import tracer


@dataclasses.dataclass(frozen=True, eq=False)
class StepCore:
    """A request, and a `CompiledStep` for each set of argument types that it has met.

    Attributes:
        bound: The instance, if the function is a method. It comes before a call's arguments.
    """

    request: Request
    signature: Signature
    bound: tuple[Any, ...] = ()
    cache: dict[Hashable, CompiledStep] = dataclasses.field(default_factory=dict)

    def with_request(self, request: Request) -> "StepCore":
        """The same arguments under another mesh or strategy, with nothing planned yet."""
        return StepCore(request, self.signature, self.bound)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], tracks: bool = False) -> Call:
        return Call(self.signature, (*self.bound, *args), kwargs, tracks)

    def lower(self, /, *args: Any, **kwargs: Any) -> CompiledStep:
        """What these arguments would run. Shapes are enough."""
        return self.lower_call(self.call(args, kwargs))

    def lower_call(self, call: Call) -> CompiledStep:
        key = call.key
        compiled = self.cache.get(key)
        if compiled and (placement := compiled.other_placement(call.leaves)):
            key = key, placement
            compiled = self.cache.get(key)
        if compiled is None:
            self.cache[key] = compiled = self.plan_call(call)[0]
            self._note_offloads(call, compiled)
        return compiled

    def _note_offloads(self, call: Call, compiled: CompiledStep) -> None:
        """The next call has the offloaded state in the host's memory, and needs no other plan."""
        asked, chosen = (offloaded(x.request.strategy) for x in (self, compiled))
        if "optimizer" in chosen and "optimizer" not in asked:
            warn(
                "Nothing else fits, so each array that the step replaces and the model does not "
                "read, such as the optimizer's state or an average of the weights, stays in the "
                "host's memory. To compute with one, fetch it with ap.on_mesh."
            )
        leaves = compiled.execution.boundary.leaves
        self.cache.setdefault(call.in_memories([x.is_on_host for x in leaves]).key, compiled)

    def plan_call(self, call: Call, finalists: int = 0) -> list[CompiledStep]:
        request = self.request
        if request.is_open and request.roles:
            # Later calls may have weights that lie on stages, so the first one's mesh stays.
            first = next((step.request.mesh for step in self.cache.values()), None)
            request = request.on_own_mesh(first or own_mesh(call.leaves, request.roles))
            check_shardings(request.shardings, request.mesh)
            check_axes(request, self.signature)
        return plan_call(request, tracer(call), finalists)

    def eval_shape(self, call: Call) -> Any:
        values = call.values()
        traced, result = trace_call(self.request.fn, call, values, self.request.mesh)
        types = ([value.struct() for value in side] for side in (traced.program.outputs, values))
        with trees.tracking_objects():
            return result.structure.build(result.leaves(*types))[0][0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with trees.tracking_objects(), jax.disable_jit(False):
            call = self.call(args, kwargs, tracks=True).with_data()
            compiled = self.lower_call(call)
            compiled.warn_once()
            return compiled.result.structure.build(compiled(call), inner=False)[0][0]
