"""`parallelize`, and the `Step` that it returns."""

import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax

from autopar.api.ahead_of_time import LoweredStep
from autopar.api.core import StepCore
from autopar.api.validate import check_axes, make_request
from autopar.errors import ArgumentError, require_count, require_function
from autopar.ir.program import Program
from autopar.layout.constraint import Layout
from autopar.layout.mesh import ProcessMesh
from autopar.options.choice import Choice
from autopar.options.strategy import Strategy
from autopar.report.plan import Plan
from autopar.report.profile import Profile
from autopar.step import init, packing
from autopar.step.compiled import CompiledStep
from autopar.step.tune import keep_fastest, profile
from autopar.tracing import trees
from autopar.tracing.call import Call
from autopar.tracing.jit_options import JitOptions, refuse_others
from autopar.tracing.signature import Names, Numbers, Signature


class Step:
    """A parallelized function. Each new set of argument shapes is planned and compiled once.

    It comes from `parallelize`.
    """

    def __init__(self, core: StepCore) -> None:
        functools.update_wrapper(self, core.request.fn, updated=())
        self._core = core
        self._packers: dict[Hashable, packing.Packer] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What `jax.jit` of the function gives on one device, to rounding."""
        return self._core(*args, **kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What a call would do. Takes `ShapeDtypeStruct`s too, and needs no devices."""
        return self._core.lower(*args, **kwargs).plan

    def compile(self, *args: Any, **kwargs: Any) -> dict[str, jax.stages.Compiled]:
        """Every executable that a call runs, by name. The call itself then compiles nothing."""
        return self._core.lower(*args, **kwargs).executor.executables

    def lower(self, *args: Any, **kwargs: Any) -> LoweredStep:
        """As for `jax.jit`: the step for these types of arguments, to `compile()` ahead of time."""
        call = self._core.call(args, kwargs)
        return LoweredStep(self._core, call, self._core.lower_call(call))

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The result's shapes and dtypes. It plans nothing, and changes no argument."""
        return self._core.eval_shape(self._core.call(args, kwargs))

    def clear_cache(self) -> None:
        """Forgets the plans and their executables."""
        self._core.cache.clear()
        self._packers.clear()

    def tune(self, *args: Any, candidates: int = 3, steps: int = 3, **kwargs: Any) -> Plan:
        """Times the planner's best few on copies of these arguments, and keeps the fastest.

        Args:
            args: As for a call. Nothing is donated or updated.
            candidates: How many plans to compile and time.
            steps: How many steps to time of each, after one to warm up.
            kwargs: As for a call.

        Returns:
            The plan that calls like this one will now follow. Its `runners_up` have their times.
        """
        require_count("candidates", candidates, ArgumentError)
        require_count("steps", steps, ArgumentError)
        with jax.disable_jit(False):
            call = self._core.call(args, kwargs).with_data()
            plans = self._core.plan_call(call, candidates)[:candidates]
        self._core.cache[call.key] = fastest = keep_fastest(plans, call.leaves, steps)
        self._packers.pop(call.key, None)
        return fastest.plan

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Times each job of one step, after one to warm up. Nothing is donated or updated."""
        with jax.disable_jit(False):
            call = self._core.call(args, kwargs).with_data()
            return profile(self._core.lower_call(call), call.leaves)

    def place(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The arguments in the order given, laid out as the plan wants them.

        NNX objects are moved in place. Nothing is deleted.
        """
        call = self._core.call(args, kwargs).with_data()
        leaves = call.with_refs(self._core.lower_call(call).place(call.leaves))
        trees.update_objects(call.objects, call.structure, leaves)
        return call.with_static(call.structure.around(leaves, call.objects))[
            len(self._core.bound) :
        ]

    def init(self, make_args: Callable[..., Any], *example_args: Any, source: Any = None) -> Any:
        """What `make_args` returns, with each device computing only its own shards of it.

        Args:
            make_args: Creates the step's first argument, or its first few as a tuple. If it has
                parameters, it gets `source`, or else `example_args`.
            example_args: The step's remaining arguments, for planning. Shapes are enough.
            source: A pytree of arrays to make the state from, such as `open_safetensors` gives.
        """

        def plan_for(state: Any) -> tuple[Call, CompiledStep]:
            args = (*(state if type(state) is tuple else (state,)), *example_args)
            call = self._core.call(
                args[: self._core.signature.most_positional(len(self._core.bound))], {}
            )
            return call, self._core.lower_call(call)

        return init.create_state(make_args, example_args, source, plan_for)

    def pack(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The arguments as whole-mesh arrays, for `packed`. Those in place are not copied."""
        call = self._core.call(args, kwargs).with_data()
        leaves = self._packer(call).pack(call.leaves)
        return call.with_static(call.structure.around(leaves, ()))[len(self._core.bound) :]

    def packed(self, *args: Any, **kwargs: Any) -> Any:
        """The step as one program, from packed arguments to packed results.

        It can be called inside `jax.jit` and `lax.scan`. The batch, scalars and small results are
        ordinary arrays.
        """
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=packing.is_packed)
        call = self._core.call(*jax.tree.unflatten(tree, map(packing.type_of, leaves)))
        packer = self._packer(call)
        given = zip(call.arguments, (*self._core.bound, *args, *kwargs.values()), strict=True)
        dynamic = [value for argument, value in given if not argument.is_static]
        paths = [call.path(i) for i in range(len(call.leaves))]
        return packer.run(jax.tree.leaves(dynamic, is_leaf=packing.is_packed), paths)

    def unpack(self, tree: Any) -> Any:
        """Packed arguments or results as ordinary arrays on their stages.

        Nothing is copied, except for what belongs in the host's memory.
        """
        return packing.unpack(tree)

    def _packer(self, call: Call) -> packing.Packer:
        if call.objects:
            raise ArgumentError(
                "The packed step cannot update NNX objects in place. Pass their state from "
                "nnx.split, and use nnx.merge inside the step."
            )
        if call.key not in self._packers:
            core, request = self._core, self._core.request
            if not request.is_single_program:
                if request.is_open or request.strategy.auto.fill_in or call.key in core.cache:
                    request = core.lower_call(call).request  # Keep to what the planner chose.
                core = core.with_request(request.as_single_program())
            self._packers[call.key] = packing.Packer(core.lower_call(call))
        return self._packers[call.key]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        bound = copy.copy(self)
        bound._core = dataclasses.replace(self._core, bound=() if instance is None else (instance,))
        return bound


def core_of(step: Step) -> StepCore:
    return step._core


def parallelize(
    fn: Callable[..., Any] | None = None,
    mesh: ProcessMesh | jax.sharding.Mesh | None = None,
    *,
    strategy: Strategy | Mapping[str, Any] | None = None,
    shardings: Mapping[str, Layout] | None = None,
    batch_argnums: Numbers = None,
    batch_argnames: Names = None,
    static_argnums: Numbers = (),
    static_argnames: Names = (),
    donate_argnums: Numbers = (),
    donate_argnames: Names = (),
    passes: Sequence[Callable[[Program], Program]] = (),
    choice: Choice | str | os.PathLike[str] | None = None,
    roles: Mapping[str, str] | None = None,
    results: str | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    compiler_options: Mapping[str, Any] | None = None,
    keep_unused: bool = False,
    filter: bool = False,
    mutate: bool | None = None,
    **others: Any,
) -> Any:
    """Runs `fn` on a mesh of devices, with the numbers of `jax.jit(fn)` on one.

    Without `fn` it is a decorator: `@parallelize(mesh=mesh)`.

    Args:
        fn: Any function that `jax.jit` accepts, usually a whole training step. NNX objects among
            its arguments are updated in place, as under `nnx.jit`.
        mesh: The devices. The names of its axes carry roles: see `make_mesh`. With `None`, the
            planner chooses it, and all of the strategy and shardings that is not given.
        strategy: Micro-batches, their schedule, what `fsdp` splits, and what is recomputed.
        shardings: Glob patterns over dotted leaf paths, each with a `PartitionSpec` or a list of
            placements. The first match wins, and the other leaves follow by propagation.
        batch_argnums: The arguments whose leaves hold examples along dimension 0. The default is
            the parameter named `batch`.
        batch_argnames: The same by name.
        static_argnums: As for `jax.jit`.
        static_argnames: As for `jax.jit`.
        donate_argnums: The arguments whose memory the step may reuse. A call deletes them.
        donate_argnames: The same by name.
        passes: Functions from `Program` to `Program`, run in order on the traced step, before it
            is split in any way. See `autopar.extend`.
        choice: An earlier `plan.choice`, or the file that its `save` wrote. It skips the search.
        roles: The roles of axes that have names of their own, as in `{"data": "dp"}`. With no
            `mesh`, they are axes of the mesh that the arguments lie on, or of the ambient one.
        results: With `"stages"`, a pipeline's results stay on their stages. With `"mesh"` they
            lie on the whole mesh, still split, so that `jax.jit` takes them. The default is the
            first, unless the planner chose the stages unasked.
        in_shardings: As for `jax.jit`. With no `mesh`, theirs is the mesh.
        out_shardings: As for `jax.jit`.
        compiler_options: As for `jax.jit`, for each program of the step.
        keep_unused: Whether arguments that the step does not read are put on the mesh too.
        filter: Whether each leaf that is no array is static, as under `eqx.filter_jit`.
        mutate: Whether NNX arguments change in place, as under `nnx.jit` and by default. With
            `False` they stay as they were, as under `jax.jit`.
        others: The remaining options of `jax.jit` and `jax.pmap` are refused, with a remedy.

    Returns:
        A `Step`.

    >>> import numpy as np
    >>> step = parallelize(lambda w, batch: (batch @ w).sum(), ProcessMesh([0, 1], ["dp"]))
    >>> float(step(np.ones((3, 2)), np.ones((4, 3))))
    24.0
    """
    refuse_others(others, [*inspect.signature(parallelize).parameters][:-1])
    jit = JitOptions(in_shardings, out_shardings, compiler_options, bool(keep_unused))
    flattening = trees.Flattening(bool(filter), None if mutate is None else bool(mutate))

    def wrap(fn: Callable[..., Any]) -> Step:
        require_function(fn, " As a decorator, write @ap.parallelize(mesh=mesh).")
        request = make_request(
            fn, mesh, strategy, shardings or {}, passes, choice, roles or {}, results, jit
        )
        signature = Signature(
            fn,
            flattening,
            batch=(batch_argnums, batch_argnames),
            static=(static_argnums, static_argnames),
            donate=(donate_argnums, donate_argnames),
        )
        check_axes(request, signature)
        return Step(StepCore(request, signature))

    return wrap if fn is None else wrap(fn)
