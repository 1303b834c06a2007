"""What one device runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from autopar.compiler.jobs.execution import Execution
from autopar.compiler.jobs.programs import by_round
from autopar.compiler.spmd.lower import apply_to_shards
from autopar.errors import MeshError
from autopar.ir import compat, primitives
from autopar.ir.evaluate import evaluate
from autopar.ir.printing import program_text
from autopar.ir.program import Op, Program
from autopar.ir.settings import is_wide, own_settings
from autopar.layout.mesh import ProcessMesh

SEND, RECEIVE = "send", "receive"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RankProgram:
    """The ops of one device, in the order of its jobs. Those of a loop appear once."""

    _program: Program
    _meshes: tuple[ProcessMesh, ...]

    @property
    def ops(self) -> Sequence[Op]:
        """The ops, with a `send` or a `receive` for each transfer between stages."""
        return self._program.ops

    @functools.cached_property
    def jaxpr(self) -> Any:
        """The same at the shapes of this device's shards, with the collectives spelled out.

        What the device receives follows its inputs, and what it sends follows its outputs.
        """
        program, attrs = self._program, self._program.attrs
        given = [op for op in program.ops if op.name in (RECEIVE, primitives.MICRO_BATCH)]
        sends = [op for op in program.ops if op.name == SEND]
        inputs = (*program.inputs, *(op.outputs[0] for op in given))
        outputs = (*program.outputs, *(op.inputs[0] for op in sends))
        left_out = {*given, *sends}
        local = Program(inputs, tuple(op for op in program.ops if op not in left_out), outputs)
        shards = [
            jax.core.ShapedArray(
                attrs[v].local_shape(v.shape),
                v.dtype,
                v.weak_type,
                memory_space=jax.memory.Space.Host if v.is_on_host else jax.memory.Space.Device,
            )
            for v in inputs
        ]
        sizes = {axis for m in self._meshes for axis in zip(m.dim_names, m.shape, strict=True)}
        axes = [(name, size) for name, size in sorted(sizes) if size > 1]
        if len(dict(axes)) < len(axes):
            raise MeshError(
                f"This device is in the meshes {list(self._meshes)}, which give one axis name two "
                "sizes, so its ops form no single jaxpr. Read step.compile(...) instead."
            )
        with own_settings(is_wide(program)), compat.no_ambient_mesh():
            trace = jax.make_jaxpr(lambda *xs: evaluate(local, xs, apply_to_shards), axis_env=axes)
            return trace(*shards)

    def __repr__(self) -> str:
        return program_text(self._program)


def rank_program(execution: Execution, mesh: ProcessMesh, rank: int) -> RankProgram:
    """The whole program, pruned to the ops whose mesh holds `rank`."""
    if rank not in mesh.process_ids:
        raise MeshError(f"The mesh has no device {rank!r}. Its ids are {list(mesh.process_ids)}.")
    ops = []
    for _, group in by_round(execution.jobs):
        found = [op for job in group for op in job.ops]
        if not found[0].site.in_loop:  # A round's transfers follow all its jobs.
            found.sort(key=lambda op: op.name in primitives.TRANSFERS)
        ops += [own for op in found for own in _own_part(op, rank)]
    whole, attrs = execution.program, execution.program.attrs
    inputs, outputs = (
        tuple(value for value in values if rank in attrs[value].mesh.process_ids)
        for values in (whole.inputs, whole.outputs)
    )
    own = tuple(stage for stage in execution.meshes if rank in stage.process_ids) or (mesh,)
    return RankProgram(Program(inputs, tuple(ops), outputs, tuple(attrs[v] for v in inputs)), own)


def _own_part(op: Op, rank: int) -> list[Op]:
    if op.name == primitives.RESTACK:
        return _own_share(op, rank)
    if op.name != primitives.TRANSFER:
        return [op] if rank in op.dist.mesh.process_ids else []
    ends = []
    if rank in op.dist.operands[0].mesh.process_ids:
        dist = dataclasses.replace(op.dist, results=())
        ends.append(op.replace(name=SEND, outputs=(), dist_attr=dist))
    if rank in op.dist.results[0].mesh.process_ids:
        dist = dataclasses.replace(op.dist, operands=())
        ends.append(op.replace(name=RECEIVE, inputs=(), dist_attr=dist))
    return ends


def _own_share(op: Op, rank: int) -> list[Op]:
    """A restack with just the operand that this device has, if it has the result."""
    if rank not in op.dist.results[0].mesh.process_ids:
        return []
    pairs = zip(op.inputs, op.dist.operands, strict=True)
    value, attr = next((value, attr) for value, attr in pairs if rank in attr.mesh.process_ids)
    return [op.replace(inputs=(value,), dist_attr=dataclasses.replace(op.dist, operands=(attr,)))]
