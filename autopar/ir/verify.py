"""Checks the invariants that every pass relies on and must keep."""

import weakref
from typing import NoReturn

from autopar.errors import ProgramError
from autopar.ir import primitives
from autopar.ir.program import Constant, Op, Program, Value
from autopar.layout.attrs import fits

_verified: weakref.WeakSet[Program] = weakref.WeakSet()


def verify(program: Program) -> Program:
    """Returns `program`, or raises `ProgramError` naming the first op that breaks an invariant."""
    if program in _verified:  # A pass with nothing to do returns its program as it is.
        return program
    defined: set[Value] = set(program.inputs)
    if len(defined) != len(program.inputs):
        raise ProgramError("The program has the same value as two of its inputs.")
    for op in program.ops:
        for i, value in enumerate(op.inputs):
            if value not in defined and not isinstance(value, Constant):
                _fail(op, f"uses operand {i} before it is defined")
        if not defined.isdisjoint(op.outputs):
            _fail(op, "defines a value that is already defined")
        defined.update(op.outputs)
        for region in op.regions:
            if len(region.inputs) != len(op.inputs):
                _fail(op, f"has {len(op.inputs)} operands, but a region has {len(region.inputs)}")
            verify(region)
        if op.regions:
            _verify_regions(op)
        _verify_site(op, program)
        if program.input_attrs or op.dist_attr:
            _verify_dist_attr(op, program)
    for i, value in enumerate(program.outputs):
        if value not in defined and not isinstance(value, Constant):
            raise ProgramError(f"Output {i} of the program is never defined.")
    _verified.add(program)
    return program


def _verify_regions(op: Op) -> None:
    for region in op.regions[:1] if op.name == "while" else op.regions:
        if [v.dtype for v in region.outputs] != [v.dtype for v in op.outputs]:
            _fail(op, "has a region whose outputs are not of the types of its results")


def _verify_site(op: Op, program: Program) -> None:
    producers = program.producers
    for i, value in enumerate(op.inputs):
        producer = producers.get(value)
        if producer is None or (producer.site == op.site and producer.primitive and op.primitive):
            continue
        site = op.operand_sites(op.site)[i]
        made = producer.site.after_loop() if producer.name in primitives.MERGES else producer.site
        made = (
            made.on_stage(producer.params["to"]) if producer.name == primitives.TRANSFER else made
        )
        if made.stage != site.stage or made > site:
            _fail(op, f"runs at {op.site}, but operand {i} is made at {made}")


def _verify_dist_attr(op: Op, program: Program) -> None:
    dist = op.dist_attr
    if dist is None:
        _fail(op, "has no dist attr, though the program is laid out")
    if (len(dist.operands), len(dist.results)) != (len(op.inputs), len(op.outputs)):
        _fail(op, "needs one dist attr for each operand and result")
    for attr in (*dist.operands, *dist.results):
        if attr.mesh is dist.mesh or attr.mesh == dist.mesh:
            continue
        if not set(attr.mesh.process_ids) <= set(dist.mesh.process_ids):
            _fail(op, f"runs on {dist.mesh!r}, but has a tensor on {attr.mesh!r}")
        if op.name not in primitives.RESHARDS | primitives.TRANSFERS:
            _fail(op, "spans several meshes, which only a reshard may")
    for i, (value, wanted) in enumerate(zip(op.inputs, dist.operands, strict=True)):
        if isinstance(value, Constant):
            if not wanted.is_replicated:
                _fail(op, f"takes operand {i} as {wanted}, but constants are replicated")
        elif (given := program.attrs.get(value)) is not wanted and given != wanted:
            _fail(op, f"takes operand {i} as {wanted!r}, but it is {given!r}")
    for value, attr in zip(op.outputs, dist.results, strict=True):
        if attr.ndim != value.ndim or (not attr.is_replicated and not fits(attr, value.shape)):
            _fail(op, f"gives a result of shape {value.shape} the layout {attr}")


def _fail(op: Op, problem: str) -> NoReturn:
    raise ProgramError(f"{op.source}: {op.name} {problem}.")
