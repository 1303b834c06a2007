"""Tells the custom calls that move data themselves along which mesh axes to do so."""

import dataclasses

from autopar.compiler.experts.routing import Experts
from autopar.ir import primitives
from autopar.ir.program import Op, Program
from autopar.layout.topology import is_distributed
from autopar.options.hardware import Hardware, is_cpu


def bind_exchanges(program: Program, hardware: Hardware, in_branch: bool) -> Program:
    """`in_branch` says that a stage's ops run in a branch, where only some collectives are safe."""
    is_ragged = _can_send_ragged(hardware) and not in_branch

    def visit(op: Op) -> Op:
        if op.regions:
            regions = tuple(r.with_ops(map(visit, r.ops)) for r in op.regions)
            return op if regions == op.regions else op.replace(regions=regions)
        if not (axes := _exchanging_axes(op)):
            return op
        box = op.params["box"]
        if isinstance(box.fn, Experts):
            fn = dataclasses.replace(box.fn, axes=axes, is_ragged=is_ragged)
        else:
            fn = dataclasses.replace(box.fn, axes=axes, can_permute=not in_branch)
        return op.replace(params={"box": dataclasses.replace(box, fn=fn, axes=axes)})

    return program.with_ops(map(visit, program.ops))


def _can_send_ragged(hardware: Hardware) -> bool:
    """XLA's kernel for GPUs needs their memory to be shared. Between hosts, JAX 0.11 raises."""
    return not is_cpu(hardware) and (bool(hardware.torus) or not is_distributed())


def _exchanging_axes(op: Op) -> tuple[str, ...]:
    """The axes that split the label which each device holds a part of, such as the experts."""
    if op.name != primitives.CUSTOM_CALL or not (box := op.params["box"]).exchange:
        return ()
    tensors = zip((*box.operands, *box.results), (*op.dist.operands, *op.dist.results), strict=True)
    held = box.exchange.held
    return next((attr.dims_mapping[own.index(held)] for own, attr in tensors if held in own), ())
