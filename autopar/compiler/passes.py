"""The order of the passes: read the two lists at the end, `STAGING` and `LOWERING`, first.

The functions before them only hand each pass what it needs from the `Context`. To add a pass, write
a function from `Program` to `Program` in the folder of its subject, and give it a line in a list.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

from autopar.compiler.attention import canonicalize_and_fuse, choose_kernels
from autopar.compiler.context import Context, Pass
from autopar.compiler.exchanges import bind_exchanges
from autopar.compiler.experts.calls import unsort_experts
from autopar.compiler.host_memory import keep_on_host, without_offloads
from autopar.compiler.jobs.programs import fuse_jobs
from autopar.compiler.jobs.scheduling import fit_to_stages
from autopar.compiler.jobs.split_backward import split_backward, split_backward_scans
from autopar.compiler.microbatch.accumulators import (
    accumulate_in_place,
    merge_accumulators,
    transpose_gradients,
    widen_accumulators,
)
from autopar.compiler.microbatch.inexact import average_micro_batches
from autopar.compiler.microbatch.own_slices import (
    chunks,
    own_slices,
    split_again,
    unroll_over_slices,
)
from autopar.compiler.microbatch.split import loop_once, split_micro_batches
from autopar.compiler.offload import offload_activations
from autopar.compiler.prepare import prepare, regrouped
from autopar.compiler.remat.keep import keep_activations
from autopar.compiler.remat.prices import remat_to_shares
from autopar.compiler.remat.residuals import choose_residuals, choose_scan_residuals, remat_layers
from autopar.compiler.spmd.buckets import coalesce
from autopar.compiler.spmd.collective_matmul import overlap_with_matmuls
from autopar.compiler.spmd.fsdp import regathers
from autopar.compiler.spmd.insert_reshards import LayoutOptions, distribute
from autopar.compiler.stages.assign import assign_stages
from autopar.compiler.stages.conds import split_conds
from autopar.compiler.stages.manual import find_targets
from autopar.compiler.tiling.select import tile_large_values
from autopar.cost.oversized import tile_sizes
from autopar.errors import CouplingError
from autopar.ir.dataflow import dependents
from autopar.ir.edit import prune
from autopar.ir.program import Program, Value
from autopar.ir.scans import without_unused_stacks
from autopar.ir.verify import Form
from autopar.layout.mesh import EXPERT_AXIS, PIPELINE_AXIS, TENSOR_AXIS, role_size
from autopar.options.hardware import is_cpu
from autopar.options.strategy import (
    hardware_for,
    memory_limit,
    offloaded,
    overlaps_matmuls,
    state_roles,
)
from autopar.schedules.modes import AUTO
from autopar.schedules.schedule import can_fuse_last


def _prepare(c: Context) -> Program:
    program = prepare(c.request, c.step)
    c.policy.check(program)
    return program


def _average(c: Context) -> Program:
    """Under `exact=False`: loops over a trace of one micro-batch, and averages the results."""
    assert c.whole_batch is not None
    traces = prune(c.program), prune(prepare(c.request, c.whole_batch))
    return average_micro_batches(*traces, c.boundary, c.step.micro_batches, c.step.replicas)


def _unroll(c: Context) -> Program:
    return unroll_over_slices(c.program, c.boundary.batch(c.program))


def _regroup(c: Context) -> Program:
    parts, has_stages = c.step.micro_batches * c.step.replicas, len(c.schedule.placement) > 1
    return regrouped(c.program, c.boundary, parts, has_stages)


def _has_loops(c: Context) -> bool:
    return not c.whole_batch and (c.step.micro_batches > 1 or len(c.schedule.placement) > 1)


def _split_own_slices(c: Context) -> Program:
    """Annotates the slices that a step takes of its batch, where the replicas divide them."""
    mesh = c.request.mesh
    constraints = (leaf.constraint for leaf in c.boundary.leaves if leaf.holds_examples)
    rows = (x.only(mesh.dim_names).dims_mapping[0] for x in constraints if x and x.dims_mapping)
    if (replicas := mesh.axis_size(*(axes := next(rows, ())))) == 1:
        return c.program
    found = chunks(c.program, c.boundary.batch(c.program))
    slices = {value for value in found if value.shape[0] % replicas == 0}
    return split_again(c.program, slices, axes)[0] if slices else c.program


def _canonicalize(c: Context) -> Program:
    return canonicalize_and_fuse(c.program, c.strategy, c.request.mesh, c.step.micro_batches)


def _split(c: Context) -> Program | Context:
    """One micro-batch needs a loop only if stages, remat or offloads must find the model's ops."""
    program, count = c.program, c.step.micro_batches

    def split(program: Program, seeds: Sequence[Value]) -> Context:
        program, couplings = split_micro_batches(program, seeds, count, c.step.replicas)
        return dataclasses.replace(c, program=program, couplings=couplings)

    if count > 1:
        slices = own_slices(program, c.boundary.batch(program))
        parts = count * c.step.replicas
        if slices and all(x in program.producers and x.shape[0] % parts == 0 for x in slices):
            with contextlib.suppress(CouplingError):  # They may be single examples after all.
                return split(*split_again(program, slices, ()))
        return split(program, c.boundary.batch(program))
    has_stages = len(c.schedule.placement) > 1 or find_targets(program, c.request.mesh)
    if has_stages or c.policy.has_matmuls or _offloads_activations(c):
        return loop_once(program, c.boundary.kinds(program).batch)
    return program


def _assign_stages(c: Context) -> Context:
    options, mesh = c.strategy.pipeline, c.request.mesh
    program, stages = assign_stages(c.program, c.boundary, mesh, c.schedule.placement, options)
    schedule = fit_to_stages(c.schedule, options, program, stages.placement)
    return dataclasses.replace(c, program=program, stages=stages, schedule=schedule)


def _remat(c: Context) -> Program:
    """Copies forward ops into backward: as each stage's budget needs, or else by the level."""
    return (remat_to_shares if any(c.policy.shares) else remat_layers)(c.program, c.policy)


def _keep_activations(c: Context) -> Program:
    return keep_activations(c.program, c.step.micro_batches)


def _suits_xla_cpu(c: Context) -> bool:
    """Whether to accumulate gradients transposed, which spares XLA:CPU a copy.

    Not under `fsdp`, whose reduce-scatters want a gradient's dimensions in their order.
    """
    roles = state_roles(c.strategy, c.request.mesh)
    return is_cpu(hardware_for(c.strategy)) and role_size(c.request.mesh, *roles) == 1


def _fuse_last_jobs(c: Context) -> Program:
    """Joins the last segment's forward and backward jobs, if one always follows the other."""
    if _offloads_activations(c):
        return c.program
    if c.strategy.pipeline.schedule_mode == AUTO or can_fuse_last(c.schedule):
        return fuse_jobs(c.program, len(c.stages.placement) - 1)
    return c.program


def _split_backward_scans(c: Context) -> Program:
    """It comes before `distribute`, since the stacks that it adds need layouts."""
    return split_backward_scans(c.program, c.schedule)


def _in_branch(c: Context) -> bool:
    return c.request.is_single_program and c.stages.meshes != (c.request.mesh,)


def _bind_exchanges(c: Context) -> Program:
    return bind_exchanges(c.program, hardware_for(c.strategy), _in_branch(c))


def _unsort_experts(c: Context) -> Program:
    return unsort_experts(c.program, role_size(c.request.mesh, EXPERT_AXIS) > 1)


def _is_divided(c: Context) -> bool:
    return c.step.micro_batches * c.request.mesh.size > role_size(c.request.mesh, PIPELINE_AXIS)


def _distribute(c: Context) -> Program:
    sharding, state = c.strategy.sharding, c.boundary.kinds(c.step.traced.program).weights
    options = LayoutOptions(
        fsdp_stage=0 if sharding.enable is False else sharding.stage,
        micro_batches=c.step.micro_batches,
        regathers=regathers(sum(value.nbytes for value in state), memory_limit(c.strategy)),
        in_branch=_in_branch(c),
        state_roles=state_roles(c.strategy, c.request.mesh),
    )
    return distribute(c.program, c.stages, options)


def _tile(c: Context) -> Program:
    """Tiling tells activations from weights, so this finds the batch among the staged inputs."""
    sizes = tile_sizes(c.strategy.build, hardware_for(c.strategy))
    if sizes is None:
        return c.program
    traced = c.step.traced.program
    data = set(c.boundary.kinds(traced).batch)
    ports = zip(traced.inputs, c.stages.arguments, strict=True)
    batch = [c.program.inputs[i] for value, port in ports if value in data for i in port.inputs]
    return tile_large_values(c.program, dependents(c.program, batch), sizes)


def _has_collective_matmuls(c: Context) -> bool:
    return role_size(c.request.mesh, TENSOR_AXIS) > 1 and overlaps_matmuls(c.strategy)


def _collective_matmuls(c: Context) -> Program:
    is_forced = bool(c.strategy.build.collective_matmul)
    return overlap_with_matmuls(c.program, hardware_for(c.strategy), is_forced)


def _fuses_optimizer(c: Context) -> bool:
    return bool(c.strategy.build.enable and c.strategy.build.fuse_all_optimizer_ops)


def _is_single_program(c: Context) -> bool:
    return c.request.is_single_program


def _offloads_activations(c: Context) -> bool:
    return "activations" in offloaded(c.strategy) and not c.request.is_single_program


def _hosted_state(c: Context) -> list[Value]:
    state = c.boundary.optimizer_state(c.step.traced.program)
    return [c.program.inputs[i] for i in state if c.boundary.leaves[i].is_on_host]


def _has_hosted_state(c: Context) -> bool:
    return any(leaf.is_on_host for leaf in c.boundary.leaves) and not _is_single_program(c)


def _select_updates(c: Context) -> Program:
    """A `cond` needs all its operands on the device at once, which may be the whole state."""
    return split_conds(c.program, dependents(c.program, _hosted_state(c)))


def _keep_on_host(c: Context) -> Program:
    return keep_on_host(c.program, c.stages, c.boundary)


STAGING = (
    Pass("prepare", Form.TRACED, _prepare),
    Pass("drop_offloads", Form.TRACED, lambda c: without_offloads(c.program), _is_single_program),
    Pass("average_micro_batches", Form.LOOPED, _average, lambda c: c.whole_batch),
    Pass("select_updates", Form.LOOPED, _select_updates, _has_hosted_state),
    Pass("unsort_experts", Form.LOOPED, _unsort_experts, _is_divided),
    Pass("regroup", Form.LOOPED, _regroup, lambda c: not c.whole_batch),
    Pass("unroll_own_slices", Form.LOOPED, _unroll, _has_loops),
    Pass("split_own_slices", Form.LOOPED, _split_own_slices, lambda c: not c.whole_batch),
    Pass("canonicalize", Form.LOOPED, _canonicalize),
    Pass("split_micro_batches", Form.LOOPED, _split, lambda c: not c.whole_batch),
    Pass("scan_residuals", Form.LOOPED, lambda c: choose_scan_residuals(c.program, c.strategy)),
    Pass("assign_stages", Form.STAGED, _assign_stages),
)
"""From the trace to ops on stages. A search for the least recomputation runs these only once."""

LOWERING = (
    Pass("remat", Form.STAGED, _remat),
    Pass("keep_activations", Form.STAGED, _keep_activations, lambda c: c.keeps_activations),
    Pass(
        "unused_stacks",
        Form.STAGED,
        lambda c: without_unused_stacks(c.program),
        lambda c: c.couplings,
    ),
    Pass("merge_accumulators", Form.STAGED, lambda c: merge_accumulators(c.program)),
    Pass(
        "transpose_gradients", Form.STAGED, lambda c: transpose_gradients(c.program), _suits_xla_cpu
    ),
    Pass("widen_accumulators", Form.STAGED, lambda c: widen_accumulators(c.program)),
    Pass("fuse_last_jobs", Form.STAGED, _fuse_last_jobs),
    Pass("split_backward_scans", Form.STAGED, _split_backward_scans),
    Pass("distribute", Form.LAID_OUT, _distribute),
    Pass("exchanges", Form.LAID_OUT, _bind_exchanges),
    Pass("choose_kernels", Form.LAID_OUT, lambda c: choose_kernels(c.program, c.strategy)),
    Pass("tile", Form.LAID_OUT, _tile),
    Pass("split_backward", Form.LAID_OUT, lambda c: split_backward(c.program, c.schedule)),
    Pass("residuals", Form.LAID_OUT, lambda c: choose_residuals(c.program, c.policy)),
    Pass("offload", Form.LAID_OUT, lambda c: offload_activations(c.program), _offloads_activations),
    Pass("collective_matmuls", Form.LAID_OUT, _collective_matmuls, _has_collective_matmuls),
    Pass("buckets", Form.LAID_OUT, lambda c: coalesce(c.program), _fuses_optimizer),
    Pass("in_place", Form.FINISHED, lambda c: accumulate_in_place(c.program)),
    Pass("host_memory", Form.FINISHED, _keep_on_host, lambda c: not _is_single_program(c)),
)
"""From ops on stages to each device's ops, which `jobs.scheduling` then groups and orders."""
