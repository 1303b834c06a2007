"""Prints programs, types and meshes as text."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from autopar.ir import primitives
from autopar.ir.program import Constant, Op, Program, Value, is_key
from autopar.ir.site import Site
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh

_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def type_text(value: Value, attr: TensorDistAttr | None = None) -> str:
    """A value's type, with its layout if it has one: `f32[8,4]@[dp, -]`."""
    dtype = str(value.dtype)
    for long, short in _SHORT_DTYPES.items():
        dtype = dtype.replace(long, short)
    layout = f"@{attr}" if attr else ""
    return f"{dtype}[{','.join(map(str, value.shape))}]{layout}"


def mesh_text(mesh: ProcessMesh) -> str:
    """A mesh's shape and devices: `(dp=2, tp=2) 0-3`."""
    ids = mesh.process_ids
    if len(ids) > 2 and ids == tuple(range(ids[0], ids[-1] + 1)):
        return f"{mesh} {ids[0]}-{ids[-1]}"
    return f"{mesh} {','.join(map(str, ids))}"


def program_text(program: Program, *, by_site: bool = False) -> str:
    """Prints one line per op, with its layouts, mesh, role, struct name and source line.

    With `by_site`, the ops stand under headings that say when and where they run, and have only
    their roles for comments.
    """
    return "\n".join(_Printer(by_site).lines(program, has_headings=by_site))


class _Printer:
    """Numbers values `%0`, `%1`, ... in order of first appearance, across regions."""

    def __init__(self, is_brief: bool) -> None:
        self.is_brief = is_brief
        self.numbers: dict[Value, int] = collections.defaultdict(itertools.count().__next__)

    def lines(self, program: Program, has_headings: bool = False) -> Iterator[str]:
        for value in program.inputs:
            yield f"input {self._definitions([value], program)}"
        if not has_headings:
            yield from self._ops(program.ops, program)
        else:
            has_jobs = any(op.site != Site(op.site.phase) for op in program.ops)
            ops = sorted(program.ops, key=lambda x: (x.site.phase, x.site.job_order, x.site.stage))
            for site, group in itertools.groupby(ops, lambda op: op.site):
                yield f"{_site_text(site, has_jobs)}:"
                yield from (f"    {line}" for line in self._ops(group, program))
        yield f"return {self._uses(program.outputs)}"

    def _ops(self, ops: Iterable[Op], program: Program) -> Iterator[str]:
        for op in ops:
            results = f"{self._definitions(op.outputs, program)} = " if op.outputs else ""
            comment = op.role if self.is_brief else _comment(op)
            yield f"{results}{_op_name(op)}({self._uses(op.inputs)})  # {comment}"
            for region in op.regions:
                yield from (f"    {line}" for line in self.lines(region))

    def _definitions(self, values: Sequence[Value], program: Program) -> str:
        return ", ".join(f"{self._uses([v])}: {type_text(v, program.attrs.get(v))}" for v in values)

    def _uses(self, values: Sequence[Value]) -> str:
        return ", ".join(
            _constant_text(v) if isinstance(v, Constant) else f"%{self.numbers[v]}" for v in values
        )


def _site_text(site: Site, has_jobs: bool) -> str:
    loops = site.phase.loops_done
    if site.in_loop:
        job = f", stage {site.stage}, {site.kind.name.lower()} job of segment {site.segment}"
        return f"loop {loops}{job if has_jobs else ''}"
    when = f"once, after loop {loops - 1}" if loops else "once, at the start"
    return f"{when}, stage {site.stage}" if has_jobs else when


def _constant_text(constant: Constant) -> str:
    if constant.ndim or is_key(constant.dtype):
        return f"constant {type_text(constant)}"
    return str(np.asarray(constant.data))


def _op_name(op: Op) -> str:
    if "func" in op.params and op.name in primitives.RESHARDS:
        return f"{op.name}[{op.params['func'].name}]"
    return op.name


def _comment(op: Op) -> str:
    where = [mesh_text(op.dist_attr.mesh)] if op.dist_attr else []
    return " | ".join([*where, op.role, op.struct_name, op.source])
