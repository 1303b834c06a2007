"""The two passes over a step's attention: one fuses it, and one fits its kernel to a device."""

import dataclasses
import math
from collections.abc import Hashable

import jax

from autopar.cost.ops import inner_work, local_shapes
from autopar.cost.oversized import oversized, tile_sizes
from autopar.ir import primitives
from autopar.ir.canonicalize import canonicalize
from autopar.ir.edit import prune
from autopar.ir.paired_scans import at_every_depth
from autopar.ir.program import Op, Program, Value
from autopar.ir.rescans import keep_across_rescans
from autopar.options.strategy import Strategy, hardware_for
from autopar.rewrites.attention.blockwise import PORTABLE
from autopar.rewrites.attention.forms import Band
from autopar.rewrites.attention.kernel_choice import Target, target_for
from autopar.rewrites.attention.kernels import Half, with_kernel
from autopar.rewrites.attention.match_backward import fuse_halves, is_forward_matmul
from autopar.rewrites.build import ATTENTION, Rewrite, attention_options, record


def canonicalize_and_fuse(program: Program, strategy: Strategy, shards: int = 1) -> Program:
    """The program canonicalized, with each attention as one forward and one backward op.

    A scan over layers also stops saving very large residuals, such as scores, for its backward
    scan, which recomputes them. `shards` is how many parts micro-batches and devices make of each.
    """
    build, hardware = strategy.build, hardware_for(strategy)
    fuses = build.enable is not False and build.fuse_dot_product_attention is not False
    sizes = tile_sizes(build, hardware)

    def fuse(body: Program) -> Program:
        body = fuse_halves(body, target=target_for(hardware), **attention_options(build))
        return keep_across_rescans(body, _forward_meaning)

    def for_tiles(body: Program) -> list[Value]:
        """The values to recompute: once a scan stacks them, no tile could shrink them.

        Whether tiles will pay is not known yet, so this asks for twice the usual growth in size.
        """
        if sizes is None:
            return []
        found = oversized(body, (), 2 * sizes.ratio)
        return [v for v in found if v.nbytes >= shards * sizes.least_bytes]

    program = canonicalize(program, keep=is_forward_matmul)
    return prune(at_every_depth(program, fuse if fuses else lambda body: body, for_tiles))


def _is_half(op: Op) -> bool:
    """Whether the op is the forward or the backward half of a fused attention."""
    return op.name == primitives.CUSTOM_CALL and isinstance(op.params["box"].fn, Half)


def _is_forward_half(op: Op) -> bool:
    return _is_half(op) and op.params["box"].fn.wanted is None


def _forward_meaning(op: Op) -> Hashable | None:
    """A key that is equal for forward halves that compute the same, whatever their kernels."""
    if not _is_forward_half(op):
        return None
    attention = op.params["box"].fn.attention
    return attention.before, attention.after, attention.precisions


def choose_kernels(program: Program, strategy: Strategy) -> Program:
    """Picks each attention's kernel for the shapes of one device's shards, and reports it."""
    target, reported = target_for(hardware_for(strategy)), set[object]()

    def visit(op: Op) -> Op:
        if op.regions:
            regions = tuple(r.with_ops(map(visit, r.ops)) for r in op.regions)
            return op if regions == op.regions else op.replace(regions=regions)
        if not _is_half(op):
            return op
        op = _for_device(op, target)
        is_first = op.origin not in reported and not op.origin.is_recomputed
        if is_first and _is_forward_half(op):
            reported.add(op.origin)
            record(_rewrite(op))
        return op

    return program.with_ops(map(visit, program.ops))


def _local(op: Op) -> list[jax.ShapeDtypeStruct]:
    """The types of one device's shards of the operands."""
    pairs = zip(local_shapes(op)[0], op.inputs, strict=True)
    return [jax.ShapeDtypeStruct(shape, value.dtype) for shape, value in pairs]


def _for_device(op: Op, target: Target) -> Op:
    """The op with its kernel. `unfit` says why only the portable one will do, if that is so."""
    box, arrays, unfit = op.params["box"], _local(op), None
    attention, whole = box.fn.attention, op.inputs[0].shape
    if any(size % shard for size, shard in zip(whole, arrays[0].shape, strict=True)):
        unfit = "the devices' shares are uneven"
    elif whole[-2] != arrays[0].shape[-2] and attention.form.band != Band():
        unfit = "the devices share the queries of a mask by position"
    half = Half(with_kernel(attention, arrays, target, unfit), box.fn.wanted)
    return op.replace(params={"box": dataclasses.replace(box, fn=half)})


def _rewrite(op: Op) -> Rewrite:
    """The entry for `plan.rewrites`. It saves the float32 scores, less the kernel's scratch."""
    attention, (q, k, *_) = op.params["box"].fn.attention, _local(op)
    kernel, lengths = attention.kernel, [value.shape[-2] for value in op.inputs[:2]]
    portable = f"the portable kernel in blocks of {attention.block}"
    name = portable if kernel.name == PORTABLE else kernel.name
    what = f"attention over {lengths[0]} x {lengths[1]} positions, with {name} ({kernel.why})"
    batch = map(max, q.shape[:-2], k.shape[:-2])
    scores = 4 * math.prod(batch) * q.shape[-2] * k.shape[-2]
    saved = max(scores - inner_work(op).scratch, 0)
    return Rewrite(ATTENTION, what, op.source, op.struct_name, saved)
