"""Checks the options of `parallelize` against each other, before there are any arguments."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autopar.api.build import for_parallelize
from autopar.errors import ArgumentError, BatchError, MeshError, StrategyError, warn
from autopar.ir.program import Program
from autopar.layout.constraint import Layout
from autopar.layout.mesh import (
    FSDP_AXIS,
    SEQUENCE_AXIS,
    as_mesh,
    require_roles,
    role_axes,
    role_size,
    with_roles,
    with_users_roles,
)
from autopar.options.choice import Choice, as_results, sections_of
from autopar.options.sections import given_fields
from autopar.options.strategy import SINGLE_PROGRAM, Strategy, as_strategy, offloaded
from autopar.planner.weights import merge_patterns
from autopar.tracing.batch import splits_batch
from autopar.tracing.jit_options import JitOptions
from autopar.tracing.request import Request
from autopar.tracing.shardings import check_shardings, stand_in_mesh
from autopar.tracing.signature import Signature


def make_request(
    fn: Callable[..., Any],
    mesh: Any,
    strategy: Any,
    shardings: Mapping[str, Layout],
    passes: Sequence[Callable[[Program], Program]],
    choice: Choice | str | os.PathLike[str] | None,
    roles: Mapping[str, str],
    results: str | None,
    jit: JitOptions,
) -> Request:
    require_roles(roles)
    if callable(passes) or not all(map(callable, passes)):
        raise ArgumentError(f"passes must be a list of functions, but is {passes!r}.")
    if choice is not None and not isinstance(choice, Choice | str | os.PathLike):
        raise ArgumentError(f"choice must be an ap.Choice or a file's path, but is {choice!r}.")
    own = stand_in_mesh(shardings) if mesh is None else with_users_roles(as_mesh(mesh), roles)
    strategy = as_strategy(strategy)
    fn, build = for_parallelize(fn, strategy.build)
    strategy = dataclasses.replace(strategy, build=build)
    request = Request(
        fn,
        own,
        strategy,
        shardings,
        tuple(passes),
        mesh is None,
        roles=roles,
        results=as_results(results),
        jit=jit,
    )
    _refuse_others_options(request.strategy)
    if mesh is None and choice is None and jit.mesh is not None:
        request = request.on_own_mesh(as_mesh(jit.mesh))
    check_shardings(shardings, request.mesh)
    if choice is not None:
        request = _following(request, choice if isinstance(choice, Choice) else Choice.load(choice))
        check_shardings(request.shardings, request.mesh)
    auto = request.strategy.auto
    if request.is_open and auto.enable is False:
        raise MeshError(
            "With Auto(enable=False), parallelize needs a mesh, such as ap.make_mesh(dp=8)."
        )
    devices = None if auto.enable is False else auto.devices
    if not request.is_open and devices not in (None, request.mesh.size):
        raise MeshError(
            f"Auto.devices is {auto.devices}, but the mesh {request.mesh} has {request.mesh.size}. "
            "Give just one of them."
        )
    section = strategy.offload
    is_empty = section.enable and section.optimizer is None and section.activations is None
    if is_empty and choice is None and not (request.is_open or auto.fill_in):
        warn("On a given mesh, Offload() offloads nothing. Set optimizer=True or activations=True.")
    return request


def _refuse_others_options(strategy: Strategy) -> None:
    if strategy.amp.enable:
        raise StrategyError(
            "Strategy.amp needs ap.Engine, since a finished step has taken its gradient already. "
            "In your own step, wrap the loss: "
            f'jax.value_and_grad(ap.amp(loss_fn, dtype="{strategy.amp.dtype}")).'
        )
    if offloaded(strategy) and strategy.pipeline.executor == SINGLE_PROGRAM:
        raise StrategyError(
            'Strategy.offload needs the executor "jobs", since the single program holds all its '
            "values on the devices. Leave one of them out."
        )
    if strategy.pipeline.generation_batch_size > 1:
        raise StrategyError(
            "Pipeline.generation_batch_size is for ap.Generator. A step takes micro_batch_size."
        )
    if (merge := strategy.gradient_merge).enable:
        raise StrategyError(
            "Strategy.gradient_merge needs ap.Engine, which keeps the gradients between calls. In "
            "your own step, wrap the optimizer: "
            f"optax.MultiSteps(tx, {merge.k_steps}, use_grad_mean={merge.avg})."
        )


def _following(request: Request, choice: Choice) -> Request:
    """What the user gave beside a choice must agree with it."""
    if not request.is_open and with_roles(request.mesh, {}) != with_roles(choice.mesh, {}):
        raise MeshError(f"The mesh is {request.mesh!r}, but the choice is for {choice.mesh!r}.")
    if with_users_roles(choice.mesh, request.roles) != choice.mesh:
        raise MeshError(f"roles is {request.roles}, but the choice is for the mesh {choice.mesh}.")
    sections = sections_of(choice.strategy)
    own = request.strategy.pipeline
    if "executor" in given_fields(own):  # The planner does not choose it.
        sections["pipeline"] = dataclasses.replace(sections["pipeline"], executor=own.executor)
    if not offloaded(choice.strategy):  # It changes nothing else that a choice decides.
        sections["offload"] = request.strategy.offload
    for name, chosen in sections.items():
        given = getattr(request.strategy, name)
        fields = set(given_fields(given))
        if name == "recompute" and given.enable:
            fields.add("level")
        for field in sorted(fields):
            if (own := getattr(given, field)) not in (None, getattr(chosen, field)):
                raise StrategyError(
                    f"strategy.{name}.{field} is {own!r}, but in the choice it is "
                    f"{getattr(chosen, field)!r}. Change one of them, or leave it out of strategy."
                )
    shardings = merge_patterns(request.shardings, choice.shardings)
    return request.with_choice(Choice(choice.mesh, Strategy(**sections), shardings, choice.results))


def check_axes(request: Request, signature: Signature) -> None:
    mesh, strategy = request.mesh, request.strategy
    needs_batch = splits_batch(mesh, strategy.pipeline) or role_size(mesh, SEQUENCE_AXIS) > 1
    if needs_batch and not signature.has_batch:
        raise BatchError(
            f"The mesh {mesh} or the strategy splits the batch, but the function has no parameter "
            "named `batch`. Say which arguments hold examples with batch_argnums or batch_argnames."
        )
    if strategy.sharding.enable and not role_axes(mesh, FSDP_AXIS, SEQUENCE_AXIS):
        raise StrategyError(
            f"Strategy.sharding splits the state over fsdp or cp, which the mesh {mesh} lacks. "
            "Name the data-parallel axis fsdp, as in ap.make_mesh(fsdp=8), or give it that role."
        )
