"""The options that make XLA overlap an executable's traffic with its compute.

Most are those of NVIDIA's and Google's published MaxText recipes. The user's own setting of any of
them wins, whether it is in `compiler_options` or in the environment.
"""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from autopar.ir import compat, primitives
from autopar.ir.program import Op, Program
from autopar.layout.mesh import FSDP_AXIS, SEQUENCE_AXIS, role_axes
from autopar.resharding.functions import changed_axes

CompilerOptions = Mapping[str, Any] | None

_GPU = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Without this, `ragged_all_to_all` raises on GPUs that cannot read each other's memory.
    "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
}
# These move a layer's collectives to the iteration before or after. XLA renamed the first two.
# The recipes' double buffering is left out: with it, XLA overrates a long step's memory, and
# the compiled step sends a quarter more.
_GPU_SCANS = {
    "xla_gpu_enable_pipelined_all_gather": True,
    "xla_gpu_enable_pipelined_reduce_scatter": True,
    "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_reduce_scatter": "COLLECTIVE_PIPELINING_MODE_ON",
}
_GPU_HOST_SCANS = {
    "xla_gpu_enable_pipelined_host_offloading": True,
    # In a CUDA graph, a layer's copies and its matmuls run one after another.
    "xla_gpu_enable_command_buffer": "",
}
_TPU = dict.fromkeys(
    [
        "xla_enable_async_all_gather",
        "xla_tpu_data_parallel_opt_different_sized_ops",
        "xla_tpu_enable_async_collective_fusion",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
        "xla_tpu_enable_async_collective_fusion_multiple_steps",
        "xla_tpu_enable_data_parallel_all_reduce_opt",
        "xla_tpu_overlap_compute_collective_tc",
    ],
    True,
)


def options_for(platform: str, program: Program | None, given: CompilerOptions) -> dict[str, Any]:
    """The user's options, and the recipes' for the rest. `program` is a job's, if this is a job."""
    flags = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    taken = {*re.findall(r"--(?:no)?(\w+)", flags), *(given or ())}
    own = (option for option in _recommended(platform, program) if option[0] not in taken)
    return {**dict(option for option in own if _is_known(*option)), **(given or {})}


def _recommended(platform: str, program: Program | None) -> Iterator[tuple[str, Any]]:
    if platform == "tpu":
        yield from _TPU.items()
    if platform != "gpu":
        return
    yield from _GPU.items()
    in_scans = (
        [o for op in program.ops if op.name == "scan" for o in op.inner_ops()] if program else []
    )
    if any(map(_moves_weights, in_scans)):
        yield from _GPU_SCANS.items()
    if any(op.name in (primitives.FETCH, primitives.OFFLOAD) for op in in_scans):
        yield from _GPU_HOST_SCANS.items()


def _moves_weights(op: Op) -> bool:
    if op.name != primitives.RESHARD or op.params["func"].kind != "all_gather":
        return False
    axes = changed_axes(op.dist.operands[0], op.dist.results[0])
    return not {*axes}.isdisjoint(role_axes(op.dist.mesh, FSDP_AXIS, SEQUENCE_AXIS))


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA adds and drops options with each release, and refuses to compile with an unknown one."""
    try:
        with compat.no_ambient_mesh():
            jax.jit(lambda x: x).lower(np.float32(0)).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
